"""Importing Lite changes nothing in Python or torch, and a job that returns takes its patches back."""

import json
from types import SimpleNamespace

import pytest

from lite.adapters.patches import Patches, patched
from tests.launch.preloaded import run_python
from tests.support import ROOT

GROUP_TABLES = {
    f"torch.distributed.distributed_c10d.{name}"
    for name in ("_pg_backend_config", "_pg_group_ranks", "_pg_map", "_pg_names", "_pg_to_tag", "_tags_to_pg")
}


def changes(folder, *strategies):
    run_python(ROOT / "tests/global_state.py", *strategies, cwd=folder)
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def test_the_import_changes_nothing_and_a_job_takes_its_patches_back(tmp_path):
    found = changes(tmp_path, "single_device", "ddp")
    assert "exit handlers" in found.pop("bare-launch") and found.pop("ddp-inside")  # the comparison can fail
    assert {moment: names for moment, names in found.items() if names and "inside" not in moment} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", ["fsdp", "tensor", "pipeline", "grid", "dp", "ddp_sharded", "bmuf", "rpc", "deepspeed_stage_3"]
)
def test_so_does_a_job_on_an_engine(strategy, tmp_path):
    found = changes(tmp_path, strategy)
    assert found[f"{strategy}-caller"] == []
    if strategy != "dp":  # which has no ranks
        # A mesh's groups last as long as the ranks, since its models may still be used.
        assert set(found[f"{strategy}-rank"]) <= (GROUP_TABLES if strategy in ("tensor", "pipeline", "grid") else set())


def test_jobs_share_a_patch_until_the_last_releases_it():
    owner = SimpleNamespace(value=1)

    def doubled():
        return patched(owner, "value", lambda value: 2 * value)

    first, second = Patches(), Patches()
    first.hold(doubled)
    first.hold(doubled)
    second.hold(doubled)
    first.release()
    assert owner.value == 2
    second.release()
    assert owner.value == 1
    first.renew()
    assert owner.value == 2
    first.release()
    assert owner.value == 1


def test_a_patch_on_an_inherited_attribute_leaves_no_copy_behind():
    class Child(SimpleNamespace):
        pass

    with patched(Child, "__repr__", lambda original: lambda self: "patched"):
        assert repr(Child()) == "patched"
    assert "__repr__" not in vars(Child)


def test_another_librarys_later_patch_stays():
    owner = SimpleNamespace(value="torch's")
    with patched(owner, "value", lambda value: "Lite's"):
        owner.value = "theirs"
    assert owner.value == "theirs"
