"""Keeps the gradient of an unused tensor None on its way back to another rank.

Distributed autograd sends zeros in its place, on which weight decay and momentum would move the weights. So each
message has one more tensor, whose gradient says which of the others got one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lite.nested import map_leaves, walk


class Message(NamedTuple):
    """A part's arguments or output, as they travel."""

    data: Any
    #: A number for each tensor in `data` that needs a gradient. None if there is no such tensor.
    flags: Tensor | None


@torch.enable_grad()
def pack(data: Any) -> Message:
    tensors = needing_gradients(data)
    if not tensors:
        return Message(data, None)
    flags, *sent = _Send.apply(*tensors)  # type: ignore[no-untyped-call]
    return Message(_replaced(data, tensors, sent), flags)


@torch.enable_grad()
def unpack(message: Message) -> Any:
    if message.flags is None:
        return message.data
    tensors = needing_gradients(message.data)
    received = _Receive.apply(message.flags, *tensors)  # type: ignore[no-untyped-call]
    return _replaced(message.data, tensors, received)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return torch.zeros(len(tensors)), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, flags: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(gradient if flag else None for flag, gradient in zip(flags.tolist(), gradients, strict=True))


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flags: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return torch.tensor([float(gradient is not None) for gradient in gradients]), *gradients


def needing_gradients(data: Any) -> list[Tensor]:
    return list(dict.fromkeys(leaf for _, leaf in walk(data) if isinstance(leaf, Tensor) and leaf.requires_grad))


def _replaced(data: Any, old: list[Tensor], new: Any) -> Any:
    replacements = dict(zip(map(id, old), new, strict=True))
    return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), data)
