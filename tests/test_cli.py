import argparse
import json
import os
import signal

import pytest
import safetensors.torch
import torch
from torch import nn

import lite
from lite import LightningLite, MisconfigurationException
from lite.adapters.environment import COMMAND_LINE
from lite.cli import main
from lite.runtime.stops import unsaved_stop_line
from lite.strategies import DDPStrategy
from tests.conformance.scenarios import Net, adamw
from tests.launch.preloaded import run_python, started
from tests.launch.test_failures import processes_in
from tests.launch.test_machines import free_port
from tests.support import ROOT, assert_close, run_script, wait_until, write_script

SCRIPT = """
    import os, pathlib, sys, time
    import torch
    from lite import LightningLite
    from lite.strategies import BMUFStrategy, register_strategy

    register_strategy("-".join(["my", "own"]), BMUFStrategy)
    lite = LightningLite(accelerator="cpu")
    lite.launch()
    with lite.autocast():
        lite.print(lite.world_size, type(lite.strategy).__name__, torch.is_autocast_enabled("cpu"), sys.argv[1:])
    lite.barrier()
    if "fail" in sys.argv:
        assert lite.global_rank == 0, "attempt " + os.environ["TORCHELASTIC_RESTART_COUNT"]
    if sys.argv[1] == "train":
        saver = lite.autosave("saves", {"model": torch.nn.Linear(1, 1)}, every=10**6)
        while True:
            saver.step()
            pathlib.Path("training").touch()
            time.sleep(0.01)
    lite.barrier()
"""


@pytest.fixture(scope="module")
def restarted_job(tmp_path_factory):
    flags = ["--devices", "2", "--strategy", "my-own", "--precision", "bf16", "--max-restarts=1"]
    script = write_script(tmp_path_factory.mktemp("job"), SCRIPT)
    return run_python("-m", "lite", "run", *flags, script, "--devices", "fail", check=False)


def test_run_fills_in_what_the_script_left_unset_even_with_a_name_that_it_registers(restarted_job):
    assert restarted_job.stdout.startswith("2 BMUFStrategy True ['--devices', 'fail']\n")


def test_run_restarts_and_then_prints_the_cause_last(restarted_job):
    assert restarted_job.returncode == 1 and restarted_job.stdout.endswith("AssertionError: attempt 1\n")


def test_run_without_flags_leaves_the_devices_and_the_last_word_to_the_script(tmp_path):
    script = write_script(tmp_path, SCRIPT.replace('accelerator="cpu"', '"cpu", "ddp", devices=2'))
    assert run_python("-m", "lite", "run", script, "a").stdout == "2 DDPStrategy False ['a']\n"
    script = write_script(tmp_path, "raise KeyError('the cause')")
    result = run_python("-m", "lite", "run", script, check=False)
    assert result.returncode == 1 and result.stdout.endswith("KeyError: 'the cause'\n")


@pytest.mark.parametrize(
    ("fault", "code", "last_line"),
    [
        ("sys.exit(200)", 200, "Rank 1 exited with code 200."),
        (
            "os.kill(os.getpid(), signal.SIGTERM)",
            1,
            f"Rank 1 was killed by signal 15: SIGTERM\n{unsaved_stop_line(15)}",
        ),
    ],
)
def test_run_does_not_blame_a_rank_that_it_stopped_itself(fault, code, last_line, tmp_path):
    source = f"""
        import os, pathlib, signal, sys, time
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
            pathlib.Path("ready").touch()
            time.sleep(100)
        while not pathlib.Path("ready").exists():
            time.sleep(0.01)
        {fault}
    """
    result = run_python("-m", "lite", "run", "--devices=2", write_script(tmp_path, source), cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (code, f"{last_line}\n")


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_to_run_reaches_the_ranks(number, tmp_path):
    with started("-m", "lite", "run", "--devices=2", write_script(tmp_path, SCRIPT), "train", cwd=tmp_path) as job:
        wait_until((tmp_path / "training").exists)
        job.send_signal(number)
        assert job.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
        wait_until(lambda: not processes_in(tmp_path), 10)
    assert len(list(tmp_path.glob("saves/step-*"))) == (number == signal.SIGUSR1)


def test_run_listens_on_loopback_only(tmp_path):
    source = """
        import os, pathlib
        port = f":{int(os.environ['MASTER_PORT']):04X}"
        rows = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/net/{name}")]
        print([row[1].removesuffix(port) for row in rows if row[1].endswith(port) and row[3] == "0A"])
    """
    assert run_python("-m", "lite", "run", write_script(tmp_path, source)).stdout == "['0100007F']\n"


@pytest.mark.parametrize(
    ("name", "flag", "same", "other"),
    [("devices", "2", [0, 1], 3), ("precision", "bf16", "bf16-mixed", 16), ("strategy", "ddp", DDPStrategy(), "dp")],
)
def test_a_flag_that_contradicts_the_script(name, flag, same, other):
    os.environ[COMMAND_LINE] = json.dumps({name: flag})
    LightningLite("cpu", **{name: same})
    with pytest.raises(MisconfigurationException, match=f"`lite run --{name} {flag}` contradicts"):
        LightningLite("cpu", **{name: other})


def test_a_contradiction_that_every_rank_finds_gets_one_line(tmp_path):
    script = write_script(tmp_path, SCRIPT.replace('accelerator="cpu"', '"cpu", devices=3'))
    result = run_python("-m", "lite", "run", "--devices=2", script, check=False)
    line = "lite: `lite run --devices 2` contradicts `devices=3` in the script. Remove one of the two.\n"
    assert (result.returncode, result.stdout) == (2, line)


def test_a_mistyped_strategy_gets_one_line(tmp_path):
    result = run_python("-m", "lite", "run", "--strategy=dd", write_script(tmp_path, SCRIPT), check=False)
    (line,) = result.stdout.splitlines()
    assert result.returncode == 2 and line.startswith("lite: ") and "Did you mean 'ddp'" in line and "my-own" in line
    os.environ[COMMAND_LINE] = json.dumps({"strategy": "dpp"})
    with pytest.raises(MisconfigurationException, match="Did you mean"):
        LightningLite("cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["run"], "required: script ("),
        (["run", "absent.py"], "no script at absent.py"),
        (["run", "--devices", "many", "examples/digits.py"], "not a valid choice"),
        (["run", "--num-nodes", "2", "examples/digits.py"], "needs `--node-rank`"),
        (["run", "--max-restarts", "x", "examples/digits.py"], "invalid int"),
        (["run", "--num-nodes", "4:2", "examples/digits.py"], "a range such as 2:4"),
        (["run", "--num-nodes", "2:4", "examples/digits.py"], "needs `--main-address`"),
        (["doctor", "folder"], "from several machines"),
        (["run", "--precision", "fp16", "examples/digits.py"], "Did you mean '16'"),
        (["run", "--strategy", "single_device", "--devices", "2", "examples/digits.py"], "contradicts"),
        (["export", "foo://x", "out"], "Cannot open foo://x"),
        (["export", "README.md", "out.safetensor"], "Did you mean"),
        (["export", "absent", "out"], "no checkpoint at absent"),
        (["export", "README.md", "out"], "not a whole checkpoint"),
        (["export", "README.md", "README.md"], "would overwrite"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(arguments))
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("flag", "shown"), [("--version", f"lite {lite.__version__}"), ("--help", "doctor")])
def test_help_and_version(flag, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([flag])
    assert shown in capsys.readouterr().out


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("torch ", "Devices: cpu", "ddp_spawn", "processes: ok"))


def test_doctor_under_a_launcher(tmp_path):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with started("-m", "lite", "doctor", tmp_path / "absent", env=job | {"RANK": 1}) as other:
        result = run_python("-m", "lite", "doctor", tmp_path, env=job | {"RANK": 0}, check=False)
        assert other.wait(60) == result.returncode == 1
    expected = ["2 processes on 1 machine", "interface lo", "the same on all ranks", "GB/s", "rank(s) 1 (cannot write"]
    assert all(text in result.stdout for text in expected) and not list(tmp_path.iterdir()), result.stdout


def test_run_refuses_to_be_one_of_several_on_a_machine(capsys):
    os.environ.update(SLURM_NTASKS="2", SLURM_PROCID="0", SLURM_STEP_ID="0")
    assert main(["run", __file__]) == 2 and "2 times on each machine" in capsys.readouterr().err


@pytest.mark.parametrize("sharded", [False, True])
def test_export(sharded, tmp_path, capsys):
    model, path = Net(), str(tmp_path / "c")
    model.blocks[1].linear.weight = model.blocks[0].linear.weight
    optimizer = adamw(model)
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    LightningLite("cpu").save({"net": model, "optimizer": optimizer, "step": 1}, path, sharded=sharded)
    for name, read in {"w.safetensors": safetensors.torch.load_file, "w.pt": torch.load}.items():
        assert main(["export", path, str(tmp_path / name)]) == 0
        assert_close(dict(read(tmp_path / name)), dict(model.state_dict()))
    LightningLite("cpu").save({"a": model, "b": nn.Linear(1, 1)}, path, sharded=sharded)
    assert main(["export", path, str(tmp_path / "w.pt")]) == 2 and "one of: a, b" in capsys.readouterr().err
    assert main(["export", path, str(tmp_path / "w.pt"), "--key", "b"]) == 0
    assert list(torch.load(tmp_path / "w.pt")) == ["weight", "bias"]


def test_export_of_a_nested_model_beside_pickled_objects(tmp_path, capsys):
    path, out = str(tmp_path / "step-000000001.ckpt"), str(tmp_path.parent / f"{tmp_path.name}.pt")
    torch.save({"state": {"model": nn.Linear(1, 1).state_dict()}, "options": argparse.Namespace()}, path)
    assert main(["export", str(tmp_path), out]) == 2 and "step-000000001.ckpt" in capsys.readouterr().err
    assert main(["export", path, out]) == 2 and "--trust" in capsys.readouterr().err
    assert main(["export", path, out, "--trust"]) == 0 and list(torch.load(out)) == ["weight", "bias"]


def test_run_passes_the_arguments_on_as_typed(tmp_path):
    script, arguments = write_script(tmp_path, "import sys; print(sys.argv[1:])"), ["--", "$$a", "${local_rank}", "--"]
    assert run_python("-m", "lite", "run", script, *arguments).stdout == f"{arguments}\n"


def test_ranks_with_different_settings_get_an_error(tmp_path):
    source = SCRIPT.replace('accelerator="cpu"', '"cpu", precision=32 * (1 + int(os.environ["RANK"]))')
    script = write_script(tmp_path, source)
    job = {"WORLD_SIZE": 2, "MASTER_PORT": free_port()}
    with started(script, "a", env=job | {"RANK": 1, "LOCAL_RANK": 1}) as other:
        result = run_python(script, "a", env=job | {"RANK": 0, "LOCAL_RANK": 0}, check=False)
        assert other.wait(60) == 1
    assert result.returncode == 1 and "different settings" in result.stdout and "64-true" in result.stdout


def test_a_reader_that_leaves_early_is_no_error_to_report(tmp_path):
    torch.save({"step": 1}, tmp_path / "saved")
    source = f"""
        import os, sys
        from lite.cli import main

        reading, writing = os.pipe()
        os.close(reading)
        os.dup2(writing, sys.stdout.fileno())
        main(["inspect", {str(tmp_path / "saved")!r}])
    """
    result = run_script(write_script(tmp_path, source), check=False)
    assert (result.returncode, result.stdout) == (141, "")
