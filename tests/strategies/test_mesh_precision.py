"""A precision does on a mesh what it does on one device, also for a model from `init_module`."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from lite.strategies import MeshStrategy
from lite.strategies.mesh import sharding
from tests.conformance.mesh_models import slow_but
from tests.support import assert_close, on_ranks

COORDINATES = torch.linspace(0, 1000, 128)[None]
MESHES = {
    "fsdp": lambda: "fsdp",
    "tensor": partial(MeshStrategy, tensor=2, tensor_plan={"blocks.*": "colwise_gather_output"}),
    "pipeline": partial(MeshStrategy, pipeline=2),
}


class Field(nn.Module):
    """As a hub model, it has bf16 weights and float32 frequencies. Each weight is large enough to go into a file."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(128, 256), nn.Linear(256, 128)]).bfloat16()
        self.register_buffer("frequencies", torch.linspace(1, 2, 128, dtype=torch.float32))

    def forward(self, x):
        x = (x * self.frequencies).sin().to(self.blocks[0].weight.dtype)
        for block in self.blocks:
            x = block(x)
        return x


def build(context):
    torch.manual_seed(0)
    with context:
        return Field()


def train(lite, net):
    model, optimizer = lite.setup(net, torch.optim.AdamW(net.parameters(), lr=1e-5))
    for window in lite.accumulate([COORDINATES] * 3, 1):
        lite.forward_backward(window, lambda x: model(x).float().square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@pytest.mark.parametrize("mesh", slow_but(MESHES, "fsdp"))
def test_a_mixed_precision_rounds_no_input_and_trains_in_float32(mesh):
    plain = build(nullcontext()).float()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-5)
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            loss = plain(COORDINATES).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def run(lite):
        return [train(lite, build(context)) for context in (nullcontext(), lite.init_module())]

    expected = plain.state_dict()
    for weights in on_ranks(run, strategy=MESHES[mesh](), precision="bf16-mixed")[0]:
        assert {value.dtype for value in weights.values()} == {torch.float32}
        # The tensor axis rounds its sums in another order, which turns a few updates around.
        errors = torch.cat([(weights[name] - value).abs().flatten() for name, value in expected.items()])
        assert errors.quantile(0.99) < 1e-6


@pytest.mark.parametrize("mesh", slow_but(MESHES, "fsdp"))
def test_a_true_precision_keeps_the_float32_buffers_of_a_model_in_its_dtype(mesh):
    def run(lite):
        return [train(lite, build(context)) for context in (nullcontext(), lite.init_module())]

    for weights in on_ranks(run, strategy=MESHES[mesh](), precision="bf16-true")[0]:
        assert_close(weights["frequencies"], Field().frequencies)
        assert weights["blocks.0.weight"].dtype == torch.bfloat16


def test_weights_that_the_precision_converts_stay_in_files(monkeypatch):
    def take_from_rank_zero(tensors, job, original=sharding.take_from_rank_zero):
        in_memory.extend(tensor.untyped_storage().resizable() for tensor in tensors if tensor.ndim == 2)
        original(tensors, job)

    def run(lite):
        lite.setup(build(lite.init_module()))
        return in_memory

    in_memory = []
    monkeypatch.setattr(sharding, "take_from_rank_zero", take_from_rank_zero)
    assert on_ranks(run, strategy="fsdp", precision="bf16-mixed") == [[False, False]] * 2
