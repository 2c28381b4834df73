"""What a user installs, run far from the checkout."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, run_python, write_script

# Appended to the example, so that every rank says where its modules came from.
ORIGINS = """
    import os, sys

    found = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "lite"]
    with open(f"origins{os.environ['RANK']}.txt", "w") as file:
        file.write("\\n".join(found))
"""


@pytest.fixture
def source(tmp_path):
    """A copy to build from, because setuptools leaves its folders beside the sources."""
    copy = tmp_path / "source"
    for name in ("lite", "strategies"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def as_wheel(source):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", source / "dist", source, cwd=source.parent)
    (wheel,) = (source / "dist").iterdir()
    assert wheel.name.startswith("lite_torch-") and wheel.name.endswith("-py3-none-any.whl")
    return wheel


def as_git_url(source):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add the sources"]):
        subprocess.run(["git", *author, *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def modules(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_install_is_complete_and_runs_the_digits_example(package, source, tmp_path):
    for name in [name for name in os.environ if name.startswith("GIT_")]:  # a git hook's would point at the checkout
        del os.environ[name]
    target, work = tmp_path / "target", tmp_path / "work"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]
    run_python("-m", "pip", "install", *options, "--target", target, package(source), cwd=tmp_path)
    expected = modules(source / "lite") | {"strategies" / path for path in modules(source / "strategies")}
    assert modules(target / "lite") == expected
    assert (target / "lite" / "py.typed").is_file() and (target / "bin" / "lite").is_file()
    assert sorted(path.name for path in target.iterdir() if path.suffix != ".dist-info") == ["bin", "lite"]
    shutil.rmtree(source)

    work.mkdir()
    write_script(work, "raise ImportError('a file of the user was taken for a part of Lite')", "strategies.py")
    script = write_script(work, (ROOT / "examples" / "digits.py").read_text() + ORIGINS)
    # -S skips the .pth files, through which an editable install is found.
    path = os.pathsep.join([str(target), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
    arguments = ["--accelerator", "cpu", "--devices", 2, "--epochs", 1, "--out", "digits.pt"]
    assert "Held-out accuracy" in run_python("-S", script, *arguments, cwd=work, env={"PYTHONPATH": path}).stdout
    assert "0.weight" in torch.load(work / "digits.pt")
    for rank in range(2):
        origins = [Path(line) for line in (work / f"origins{rank}.txt").read_text().splitlines()]
        assert target / "lite" / "strategies" / "ddp.py" in origins
        assert all(origin.is_relative_to(target) for origin in origins)
