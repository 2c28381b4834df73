"""Whatever differs by rank returns to its rank."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import SumMetric

from lite import LightningLite, MisconfigurationException
from tests.checkpoint.test_contents import Holder
from tests.checkpoint.test_format import FIXTURES
from tests.support import assert_close, on_ranks


def values(rank):
    return {
        "tokens": 100 + 800 * rank,
        "tensor": torch.full((2,), rank),
        "large": torch.full((20_000 + rank,), float(rank)),
        "history": [0.5] * rank,
        "nested": {"same": torch.ones(50_000), "pair": (1, rank), "counts": {f"word {rank}": rank}},
        "maybe": rank or None,
    }


@pytest.mark.parametrize(("strategy", "sharded"), [("ddp", False), ("fsdp", True)])
def test_values_objects_buffers_and_models_of_a_ranks_own(tmp_path, strategy, sharded, capfd):
    def build(lite, rank):
        torch.manual_seed(0)
        model = lite.setup(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        model.module[1].running_mean.fill_(rank)
        own_model = nn.Linear(1, 1)
        nn.init.constant_(own_model.weight, rank)
        state = values(rank) | {f"rank {lite.global_rank}": rank}
        return state | {"model": model, "own": own_model, "in a list": [Holder(values(rank)), rank]}

    def run(lite):
        rank = lite.global_rank
        lite.save(build(lite, rank), tmp_path / "c", sharded=sharded)
        state = build(lite, 7)
        lite.load(tmp_path / "c", state)
        holder, number = state["in a list"]
        assert_close([{key: state[key] for key in values(0)}, holder.value], [values(rank)] * 2)
        others = [number, state[f"rank {rank}"], state["own"].weight, state["model"].module[1].running_mean[0]]
        assert [float(value) for value in others] == [rank] * 4
        assert lite.load(tmp_path / "c")["tokens"] == lite.load(tmp_path / "c", {})["tokens"] == 100 + 800 * rank

    on_ranks(run, strategy=strategy)
    if not sharded:  # what is the same is stored once
        assert (tmp_path / "c").stat().st_size < 2 * 200_000 + 4 * 80_000 + 100_000
    capfd.readouterr()
    for state in ({"tokens": 0}, {}, None):  # loaded in place, left over, and returned
        rest = LightningLite("cpu").load(tmp_path / "c", state)
        assert (state or rest)["tokens"] == 100
        assert "state['tokens'] differed between the 2 ranks that saved" in capfd.readouterr().err


def test_a_dict_of_tensors_still_goes_into_a_plain_load_state_dict(tmp_path):
    def run(lite):
        model = nn.BatchNorm1d(2)
        model.running_mean.fill_(lite.global_rank + 1)
        lite.save(model.state_dict(), tmp_path / "c")
        state = OrderedDict(nn.BatchNorm1d(2).state_dict())
        lite.load(tmp_path / "c", state)
        return state["running_mean"][0].item()

    assert on_ranks(run) == [1, 2]
    plain = nn.BatchNorm1d(2)
    plain.load_state_dict(torch.load(tmp_path / "c", weights_only=True))
    assert plain.running_mean.tolist() == [1, 1]


def test_a_state_that_has_no_place_for_the_other_ranks_values_is_refused(tmp_path):
    def run(lite):
        lite.save([torch.ones(2)], tmp_path / "same")
        lite.save([lite.global_rank], tmp_path / "c")

    with pytest.raises(MisconfigurationException, match="Put it in a dict"):
        on_ranks(run)
    assert [path.name for path in tmp_path.iterdir()] == ["same"]


def test_a_checkpoint_of_an_earlier_release():
    def run(lite):
        model = nn.ModuleDict({"linear": nn.Linear(1, 1), "total": SumMetric()})
        model["total"].persistent(True)
        state = {"model": lite.setup(model), "holder": Holder(0), "nested": {"array": np.zeros(2, int)}, "tokens": 0}
        lite.load(FIXTURES / "version-1-own-values.ckpt", state)
        return model["total"].sum_value.item(), state["holder"].value, state["nested"]["array"][0], state["tokens"]

    assert on_ranks(run) == [(1, 10, 20, 30), (2, 11, 21, 30)]
