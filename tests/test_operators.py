"""Which tensors an operation writes, and the checksum that tells whether it has."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lite.tensors import checksums
from lite.tensors.checksums import checksum
from lite.tensors.operators import is_elementwise, written_by

LIBRARY = torch.library.Library("lite_operators", "DEF")
LIBRARY.define("update(Tensor gradient, Tensor(a!) weight, Tensor(b!)? state=None) -> ()")


@torch.library.impl(LIBRARY, "update", "CPU")
def _update(gradient, weight, state=None):
    for tensor in (weight, state):
        if tensor is not None:
            tensor.numpy()[:] -= gradient.numpy()


CALLS = {
    "add": lambda a, b, c: a + b,
    "add_": lambda a, b, c: a.add_(b),
    "out": lambda a, b, c: torch.add(a, b, out=c),
    "two outs": lambda a, b, c: torch.aminmax(a[None], dim=0, out=(b, c)),
    "+=": lambda a, b, c: a.__iadd__(b),
    "**=": lambda a, b, c: a.__ipow__(3),
    "inplace": lambda a, b, c: F.hardtanh(b, inplace=True),
    "init": lambda a, b, c: nn.init.constant_(c, 7),
    "foreach": lambda a, b, c: torch._foreach_add_([a, b], [c, c]),
    "max_norm": lambda a, b, c: F.embedding(torch.tensor([0]), b, max_norm=1.0),
    "sort": lambda a, b, c: a.sort(),
    "requires_grad_": lambda a, b, c: a.requires_grad_(False),
    "fused": lambda a, b, c: torch._fused_sgd_(
        [a], [b], [c], weight_decay=0, momentum=0.9, lr=1, dampening=0, nesterov=False, maximize=False,
        is_first_step=False, grad_scale=torch.tensor(2.0),
    ),
    "custom": lambda a, b, c: torch.ops.lite_operators.update(a, b),
    "custom by name": lambda a, b, c: torch.ops.lite_operators.update.default(a, state=c, weight=b),
}  # fmt: skip


class Recording:
    def __init__(self):
        super().__init__()
        self.written = []

    def record(self, func, types, args=(), kwargs=None):
        self.written += written_by(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class Functions(Recording, TorchFunctionMode):
    __torch_function__ = Recording.record


class Operators(Recording, TorchDispatchMode):
    __torch_dispatch__ = Recording.record


@pytest.mark.parametrize("mode", [Functions, Operators])
@pytest.mark.parametrize("call", CALLS)
def test_the_tensors_that_count_as_written_are_those_that_change(call, mode):
    tensors = [torch.arange(2.0, 6.0).view(2, 2) * factor for factor in (1, 2, 5)]
    before = [tensor.clone() for tensor in tensors]
    with mode() as recording:
        CALLS[call](*tensors)
    declared = [any(tensor.is_set_to(written) for written in recording.written) for tensor in tensors]
    assert declared == [not torch.equal(tensor, earlier) for tensor, earlier in zip(tensors, before, strict=True)]


def test_elementwise_operations():
    assert all(map(is_elementwise, ["mul_", "__neg__", "__rsub__", "__eq__", "__iadd__", "_foreach_lerp_", "copy_"]))
    assert not any(map(is_elementwise, ["sum", "max", "__getitem__", "__matmul__", "normal_", "view", "update"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int8])
def test_the_checksum_sees_what_a_sum_does_not(dtype, monkeypatch):
    monkeypatch.setattr(checksums, "_ROW", 8)
    monkeypatch.setattr(checksums, "_factors", checksums._factors.__wrapped__)
    values = torch.arange(-8, 8).view(4, 4).to(dtype)
    variants = [values, -values, values.T, values.flip(0), values.flip(1), values.roll(2, 0), values * 0]
    assert len({checksum(variant).item() for variant in variants}) == len(variants)
    assert checksum(values.T.contiguous().T) == checksum(values)
    assert checksum(values[:0]) == 0


def test_the_checksum_sees_the_last_bit_of_a_large_tensor():
    values = torch.randn(1100, 1000, generator=torch.Generator().manual_seed(0))
    before = checksum(values)
    values[-1, -1] = values[-1, -1].nextafter(torch.tensor(9.0))
    assert checksum(values) != before
