"""What comes back from a checkpoint, and what a load or a save leaves alone."""

import pytest
import torch
from torch import nn
from torch.optim import Adamax, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torchmetrics import SumMetric

from lite import LightningLite, MisconfigurationException
from tests.conformance.scenarios import Net, prepare
from tests.support import assert_close, on_ranks

both_forms = pytest.mark.parametrize("sharded", [False, True])
sharded_weights = pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return self.value.state_dict() if isinstance(self.value, nn.Module) else {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_loading_only_the_weights_keeps_the_scripts_seed(tmp_path):
    lite = LightningLite("cpu")
    model, optimizer = prepare(lite)
    lite.save({"model": model, "optimizer": optimizer}, tmp_path / "c")
    seeded = torch.manual_seed(7).get_state()
    lite.load(tmp_path / "c", {"model": model})
    assert torch.equal(torch.get_rng_state(), seeded)


@both_forms
def test_each_rank_gets_its_own_objects_back(tmp_path, sharded):
    def state(rank):
        metric = SumMetric()
        metric.persistent(True)
        metric.update(rank + 1)
        return {"own": Holder(torch.arange(50_000).roll(rank)), "same": Holder(torch.ones(50_000)), "metric": metric}

    def run(lite):
        lite.save(state(lite.global_rank), tmp_path / "c", sharded=sharded)
        lite.load(tmp_path / "c", restored := state(5))
        assert_close(restored["own"].value, state(lite.global_rank)["own"].value)
        return restored["metric"].sum_value.item()

    assert on_ranks(run) == [1, 2]
    if not sharded:
        objects = torch.load(tmp_path / "c", weights_only=True)["_lite"]["ranks"][1]["objects"]
        assert objects["['same']"] == {}


@sharded_weights
def test_a_submodule_of_a_sharded_model(tmp_path, strategy):
    def run(lite):
        model, _ = prepare(lite)
        lite.save({"block": model.blocks[0]}, tmp_path / "c")
        lite.load(tmp_path / "c", {"block": model.blocks[1]})
        with pytest.raises(MisconfigurationException, match="shard or an empty placeholder"):
            lite.save({"holder": Holder(model.head)}, tmp_path / "c")
        return lite.full_state_dict(model.blocks[1]), lite.full_state_dict(model.head)

    torch.manual_seed(0)
    plain = Net()
    assert_close(on_ranks(run, strategy=strategy)[1], (plain.blocks[0].state_dict(), plain.head.state_dict()))


def test_another_kind_of_scheduler_is_refused(tmp_path):
    lite = LightningLite("cpu")
    _, optimizer = prepare(lite)
    lite.save({"scheduler": StepLR(optimizer, 3)}, tmp_path / "c")
    with pytest.raises(MisconfigurationException, match="another kind of scheduler"):
        lite.load(tmp_path / "c", {"scheduler": CosineAnnealingLR(optimizer, 10)})


@pytest.mark.parametrize(("source", "target"), [(Adamax, AdamW), (AdamW, Adamax)])
def test_another_optimizer_with_the_same_settings_is_refused(tmp_path, source, target):
    lite, model = LightningLite("cpu"), nn.Linear(2, 1)
    optimizer = source(model.parameters())
    model(torch.ones(2)).backward()
    optimizer.step()
    lite.save({"optimizer": optimizer}, tmp_path / "c")
    with pytest.raises(MisconfigurationException, match=f"another kind of optimizer than {target.__name__}"):
        lite.load(tmp_path / "c", {"optimizer": target(model.parameters())})


def test_a_sharded_save_keeps_the_users_files(tmp_path):
    lite, state = LightningLite("cpu"), {"model": nn.Linear(2, 2)}
    lite.save(state, tmp_path / "c", sharded=True)
    (tmp_path / "c" / "shards-notes.txt").write_text("mine")
    lite.save(state, tmp_path / "c", sharded=True)
    assert (tmp_path / "c" / "shards-notes.txt").read_text() == "mine"
    (tmp_path / "index.pt").write_text("mine")
    with pytest.raises(MisconfigurationException, match="so it is kept"):
        lite.save(state, tmp_path, sharded=True)


def test_a_damaged_shard_is_named(tmp_path):
    lite = LightningLite("cpu")
    lite.save({"model": nn.Linear(2, 2)}, tmp_path / "c", sharded=True)
    (shard,) = tmp_path.glob("c/shards-*/*.distcp")
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(MisconfigurationException, match=f"is damaged: in .*{shard.name}"):
        lite.load(tmp_path / "c")


def test_odd_paths(tmp_path):
    lite = LightningLite("cpu")
    lite.save({"step": 1}, tmp_path / "a::b[1]")
    assert [path.name for path in tmp_path.iterdir()] == ["a::b[1]"] and lite.load(tmp_path / "a::b[1]") == {"step": 1}
    for path, cause in ((f"{tmp_path}/new/", "is a folder"), ("memory://r[1]/a", "pattern"), ("foo://a", "foo")):
        with pytest.raises((OSError, MisconfigurationException), match=cause):
            lite.save({"step": 1}, path)


def test_a_filter_reaches_each_ranks_own_state(tmp_path):
    def run(lite):
        state = {"own": Holder(torch.full((100_000,), lite.global_rank))}
        lite.save(state, tmp_path / "c", filter={"own": lambda name, value: False})

    on_ranks(run)
    assert (tmp_path / "c").stat().st_size < 100_000
