"""Every mesh, each axis alone included, resumes into itself in a new job, with optimizers that have state."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lite.strategies import MeshStrategy, ModelParallelStrategy
from tests.conformance.plain import Plain
from tests.support import assert_close, on_ranks

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-3, amsgrad=True),
    "fused": partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.01, eps=1e-3),  # it has state before `setup`
    "adafactor": torch.optim.Adafactor,  # its state has other shapes than the weights
}
FORMS = {"file": False, "folder": True}


class Block(nn.Module):
    """The rows of `down` and of the bias do not divide by 2, and a rank's half of `up` does not divide again."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(7, 14)
        self.down = nn.Linear(14, 7)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.scale * self.down(torch.tanh(self.up(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def parallelize(model, mesh):
    if mesh["tensor_parallel"].size() > 1:
        styles = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
        parallelize_module(model, mesh["tensor_parallel"], styles)
    if mesh["data_parallel"].size() > 1:
        for block in model.blocks:
            fully_shard(block, mesh=mesh["data_parallel"], ignored_params={block.scale})
    return model


def strategy_for(axes):
    sizes = dict.fromkeys(axes.split("-"), 2)
    if sizes.pop("by_hand", None):
        return ModelParallelStrategy(parallelize, sizes.get("shard", 1), sizes.get("tensor", 1))
    return MeshStrategy(**{"shard": 1} | sizes, tensor_plan=PLAN if "tensor" in sizes else None)


def prepare(lite, name, seed):
    torch.manual_seed(seed)
    net = Net()
    return dict(zip(("model", "optimizer"), lite.setup(net, OPTIMIZERS[name](net.parameters())), strict=True))


def train(lite, model, optimizer):
    """Every rank has the same batch."""
    batch = torch.linspace(-1, 1, 28).view(4, 7)
    for _ in range(2):
        if isinstance(lite, Plain):
            model(batch).square().mean().backward()
        else:
            for window in lite.accumulate([batch], 1):
                lite.forward_backward(window, lambda x: model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


def save_halfway(lite, folder):
    results = {}
    for name in OPTIMIZERS:
        state = prepare(lite, name, seed=0)
        train(lite, **state)
        for form, sharded in {} if isinstance(lite, Plain) else FORMS.items():
            lite.save(state, folder / f"{name}-{form}", sharded=sharded)
        results[name] = train(lite, **state)
    return results


def resume(lite, folder, form):
    results = {}
    for name in OPTIMIZERS:
        state = prepare(lite, name, seed=1)
        lite.load(folder / f"{name}-{form}", state)
        results[name] = train(lite, **state)
    return results


AXES = ("replicate", "shard", "tensor", "pipeline")
SLOW = ["replicate", "shard", "by_hand-shard", "by_hand-tensor", "by_hand-shard-tensor"]
SLOW += map("-".join, itertools.combinations(AXES, 2))


@pytest.mark.parametrize(
    "axes",
    ["tensor", "pipeline", *(pytest.param(axes, marks=pytest.mark.slow) for axes in SLOW)],
)
def test_a_mesh_resumes_into_itself(axes, tmp_path):
    devices = 2 ** len(set(axes.split("-")) & set(AXES))
    expected = save_halfway(Plain(), None)
    straight = on_ranks(save_halfway, tmp_path, strategy=strategy_for(axes), devices=devices)[0]
    assert_close(straight, expected, 1e-5)

    def in_both_forms(lite):
        return [resume(lite, tmp_path, form) for form in FORMS]

    for resumed in on_ranks(in_both_forms, strategy=strategy_for(axes), devices=devices):
        assert_close(resumed, [straight] * 2)


def test_rows_that_two_axes_split_keep_their_order_in_results_and_state(tmp_path):
    """They divide evenly here, so no shape would show a mix-up."""

    def run(lite):
        torch.manual_seed(0)
        net = Net()
        for block in net.blocks:
            block.up, block.down = nn.Linear(7, 16), nn.Linear(16, 7)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        model, optimizer = lite.setup(net, optimizer)
        train(lite, model, optimizer)
        weight = net.blocks[0].up.weight.detach()
        results = [(weight * 2).tolist(), torch._foreach_mul([weight, weight], 3)[1].tolist()]
        if isinstance(lite, Plain):
            return torch.tensor(results), optimizer.state_dict()["state"]
        lite.save({"optimizer": optimizer}, tmp_path / "state")
        return torch.tensor(results), lite.load(tmp_path / "state")["optimizer"]["state"]

    assert_close(on_ranks(run, strategy=strategy_for("shard-tensor"), devices=4), [run(Plain())] * 4, 1e-5)
