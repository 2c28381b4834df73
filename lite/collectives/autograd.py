"""Gathers whose backward sums over the ranks. They need only a torch process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lite.collectives.packing import exchange_bytes, from_bytes, to_bytes


def _own_sum(gradient: Tensor, group: dist.ProcessGroup | None, start: int, length: int, dim: int) -> Tensor:
    total = gradient.clone(memory_format=torch.contiguous_format)  # autograd may share the incoming gradient
    dist.all_reduce(total, group=group)
    return total.narrow(dim, start, length)


class AllGatherGrad(torch.autograd.Function):
    """Stack every rank's tensor along a new first axis. Each input's gradient is the sum of all ranks'."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        ctx.group = group
        parts = exchange_bytes(to_bytes(tensor), [tensor.nbytes] * dist.get_world_size(group), group)
        return torch.stack([from_bytes(part, tensor.dtype, tensor.shape) for part in parts])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _own_sum(gradient, ctx.group, dist.get_rank(ctx.group), 1, 0)[0], None


class Joined(torch.autograd.Function):
    """Tie an already gathered tensor to this rank's part of it, which begins at `start` along `dim`."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, whole: Tensor, group: dist.ProcessGroup | None, start: int, dim: int) -> Tensor:
        ctx.place = (group, start, own.shape[dim], dim)
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _own_sum(gradient, *ctx.place), None, None, None, None
