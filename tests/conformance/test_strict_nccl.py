"""Each strategy and mesh keeps NCCL's rules, and gives one process's weights. A mesh joins with a line in `JOBS`."""

import functools
import itertools
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from lite import LightningLite
from lite.strategies import BMUFStrategy, GridStrategy, MeshStrategy, ModelParallelStrategy
from tests.conformance import scenarios
from tests.conformance.plain import Plain
from tests.device_waits import device_waits
from tests.strategies.grid import training as grid_training
from tests.strict_nccl import WITH_GLOO, strict_nccl
from tests.support import assert_close, on_ranks

WIDTH = 8
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 12)
        self.down = nn.Linear(12, WIDTH)

    def forward(self, hidden, scale):
        return hidden + self.down(self.up(hidden).tanh()) * scale


class Net(nn.Module):
    """In a pipeline the first and the last stage hold `head`, the last copies `gain`, and all compute `scale`."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.head.weight = self.stem.weight

    def forward(self, x):
        hidden = self.stem(x)
        scale = x.sigmoid()
        for block in self.blocks:
            hidden = block(hidden, scale)
        return self.head(hidden) * self.gain


def samples(count=23):
    """In windows of 10 the last has 3, which no mesh shares out evenly, and which is shorter than a long pipeline."""
    return torch.randn(2, count, WIDTH, generator=torch.Generator().manual_seed(1)).unbind()


def build():
    torch.manual_seed(0)
    model = Net()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def whole_run(lite, folder):
    """Train, save, load, evaluate, and use the collectives."""
    model, optimizer = lite.setup(*build())
    loader = lite.setup_dataloaders(DataLoader(TensorDataset(*samples()), 2))
    for window in lite.accumulate(loader, samples=10):
        lite.forward_backward(window, functools.partial(loss_of, model))
        lite.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer, "data": loader}
    for name, sharded in (("shards", True), ("whole.pt", False)):
        lite.save(state, folder / name, sharded=sharded)
        lite.load(folder / name, state)
    with lite.whole_weights(model), torch.no_grad():
        if lite.global_rank == 0:
            model.head.bias.zero_()
    with torch.no_grad():
        output = model(samples()[0].to(lite.device))
    assert_close(lite.all_reduce(output), output, 1e-6)
    return dict(lite.full_state_dict(model)), output.cpu()


@functools.cache
def reference():
    model, optimizer = build()
    for batch in zip(*(tensor.split(10) for tensor in samples()), strict=True):
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model.head.bias.zero_()
        return dict(model.state_dict()), model(samples()[0])


def mesh(is_slow=False, **sizes):
    plan = {"tensor_plan": PLAN} if "tensor" in sizes else {}
    name = ",".join(f"{axis}={size}" for axis, size in sizes.items())
    marks = [pytest.mark.slow] if is_slow else []
    return pytest.param(lambda: MeshStrategy(**sizes, **plan), math.prod(sizes.values()), id=name, marks=marks)


JOBS = [
    *(pytest.param(lambda name=name: name, 2, id=name) for name in ("ddp", "ddp_sharded", "fsdp")),
    *(pytest.param(lambda name=name: name, 2, id=name) for name in ("deepspeed_stage_2", "deepspeed_stage_3")),
    pytest.param(lambda: "deepspeed_stage_1", 2, id="deepspeed_stage_1", marks=pytest.mark.slow),
    mesh(replicate=2),
    mesh(tensor=2),
    *(mesh(pipeline=stages) for stages in (2, 3, 4)),
    *(
        mesh(**dict.fromkeys(axes, 2))
        for axes in itertools.combinations(("replicate", "shard", "tensor", "pipeline"), 2)
    ),
    mesh(shard=2, pipeline=3, is_slow=True),
    mesh(shard=2, tensor=2, pipeline=2, is_slow=True),
]


@pytest.mark.parametrize(("make_strategy", "devices"), JOBS)
def test_a_whole_run(make_strategy, devices, tmp_path, backend=WITH_GLOO):
    expected = reference()
    with strict_nccl(backend) as launches:
        results = on_ranks(whole_run, tmp_path, strategy=make_strategy(), devices=devices)
    assert len(launches) == devices
    for result in results:
        assert_close(result, expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("make_strategy", "devices"), [*JOBS[:3], mesh(shard=2, tensor=2), mesh(shard=2, pipeline=3)])
def test_a_whole_run_on_nccl_without_gloo(make_strategy, devices, tmp_path):
    test_a_whole_run(make_strategy, devices, tmp_path, backend="nccl")


def waits_of_a_steady_window(lite):
    """The fifth: the first two are checked in full, and the replica check follows each of the first four steps."""
    model, optimizer = lite.setup(*build())
    loader = lite.setup_dataloaders(DataLoader(TensorDataset(*samples(48)), 2))
    for number, window in enumerate(lite.accumulate(loader, samples=8)):
        with device_waits() if number == 4 else nullcontext() as waits:
            lite.forward_backward(window, functools.partial(loss_of, model))
            lite.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
        if number == 4:
            found = waits
    return found


@pytest.mark.parametrize(("make_strategy", "devices"), [mesh(pipeline=3), mesh(shard=2, pipeline=2, is_slow=True)])
def test_a_pipeline_waits_for_the_device_at_most_once_in_a_window(make_strategy, devices):
    results = on_ranks(waits_of_a_steady_window, strategy=make_strategy(), devices=devices)
    assert all(len(waits) <= 1 for waits in results), results
    assert "deferred_checks.py" in results[-1][0]


@pytest.mark.parametrize(
    ("strategy", "devices"),
    [
        ("mesh:expert=2", 2),
        pytest.param("mesh:tensor=2,expert=2", 4, marks=pytest.mark.slow),
        pytest.param("mesh:pipeline=2,expert=2", 4, marks=pytest.mark.slow),
        pytest.param("mesh:replicate=2,expert=2", 4, marks=pytest.mark.slow),
    ],
)
def test_experts(strategy, devices):
    from tests.conformance import expert_models  # it imports transformers, which ranks that are spawned do not need

    with strict_nccl():
        results = on_ranks(
            functools.partial(expert_models.trained, expert_models.mixtral), strategy=strategy, devices=devices
        )
    assert_close(results, [expert_models.train_plainly(expert_models.mixtral)] * devices, 1e-5)


def test_a_parallelize_fn():
    def shard(model, device_mesh):
        for layer in (*model.blocks, model):
            fully_shard(layer, mesh=device_mesh["data_parallel"])
        return model

    with strict_nccl():
        results = on_ranks(scenarios.separate_setup, strategy=ModelParallelStrategy(shard, 2, 1))
    assert_close(results, [scenarios.separate_setup(Plain())] * 2, 1e-5)


def test_reproducible_batch_statistics():
    def run(lite):
        return scenarios.train(lite, *scenarios.prepare(lite, model=normed), epochs=1, samples=24)

    def normed():
        return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 2))

    with strict_nccl():
        results = on_ranks(run, reproducible=True)
    assert_close(results, [LightningLite("cpu", reproducible=True).launch(run)] * 2, 1e-5)


def test_bmuf():
    with strict_nccl():
        results = on_ranks(scenarios.sgd_with_momentum, strategy=BMUFStrategy(block_steps=1, block_momentum=0))
    assert_close(results, [scenarios.sgd_with_momentum(Plain())] * 2, 1e-5)


@pytest.mark.parametrize(("h", "w"), [(2, 2), (1, 2)])
def test_a_grid(h, w):
    def run(lite):
        return [grid_training.train(lite, way) for way in ("share", "whole_in_the_middle")]

    with strict_nccl():
        results = on_ranks(run, strategy=GridStrategy(h=h, w=w), devices=4)
    assert_close(results, [run(Plain())] * 4, 1e-5)
