"""The output of a block: it has the whole sequence's shape, but holds only this rank's tokens until it is read.

The next block takes those tokens as they are. Any other code, of the model, a hook or a pipeline, gets the true values.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lite.adapters.tensors import never_compiled, tensor_without_memory
from lite.nested import map_leaves

from ..adapter import NO_TORCH_FUNCTION
from ..axis_group import with_backward
from .axis import Split

_SUBJECT = "the hidden states"
_aten = torch.ops.aten
_ALIASES = (_aten.detach.default, _aten.alias.default)
#: These are aliases if the shape stays, as in `hidden[:, 0:]`.
_RESHAPES = (_aten.view.default, _aten.slice.Tensor)


@dataclass
class _Values:
    """What a `SplitTensor` shares with its aliases."""

    tensor: Tensor
    split: Split
    #: Along which `tensor` has only this rank's tokens. None once it has been gathered.
    dimension: int | None

    def whole(self) -> Tensor:
        if self.dimension is not None:
            self.tensor = self.split.gathered(self.tensor, self.dimension, _SUBJECT).contiguous()
            self.dimension = None
        return self.tensor


class SplitTensor(Tensor):
    """The first operation on it gathers all tokens, so all ranks of the axis must make that one."""

    held: _Values
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, held: _Values) -> "SplitTensor":
        shape = list(held.tensor.shape)
        if held.dimension is not None:
            shape[held.dimension] = held.split.length
        tensor: SplitTensor = tensor_without_memory(cls, shape, dtype=held.tensor.dtype, device=held.tensor.device)
        tensor.held = held
        return tensor

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _ALIASES or (func in _RESHAPES and _keeps_shape(func, *args)):
            return cls(args[0].held)
        if func is _aten.new_empty.default:  # it needs only the dtype and the device
            return func(args[0].held.tensor, *args[1:], **(kwargs or {}))
        if func is _aten.nan_to_num.default:  # only the ranks with a filler batch clean their gradients
            held = args[0].held
            return cls(replace(held, tensor=func(held.tensor, *args[1:], **(kwargs or {}))))
        args, kwargs = map_leaves(lambda leaf: leaf.held.whole() if isinstance(leaf, cls) else leaf, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SplitTensor(shape={tuple(self.shape)})"  # one rank may print by itself

    def tolist(self) -> Any:
        return self.held.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def is_still_split(tensor: Any, dimension: int) -> bool:
    return isinstance(tensor, SplitTensor) and tensor.held.dimension == dimension


def as_plain(leaf: Any) -> Any:
    """An ordinary tensor in place of a `SplitTensor`."""
    return leaf.clone() if isinstance(leaf, SplitTensor) else leaf


def as_whole(part: Tensor, split: Split, dimension: int) -> Tensor:
    """The `SplitTensor` of which `part` is this rank's tokens."""

    def backward(gradient: Tensor) -> Tensor:
        if is_still_split(gradient, dimension):  # it stands for the same tensor on all ranks
            return own_part(gradient, split, dimension) * split.axis.size
        terms = split.to_owners(as_plain(gradient).movedim(dimension, 0), f"the gradient of {_SUBJECT}")
        return terms.sum(0).movedim(0, dimension)

    return with_backward(part, lambda part: SplitTensor(_Values(part.detach(), split, dimension)), backward)


def own_part(whole: Tensor, split: Split, dimension: int) -> Tensor:
    """This rank's tokens of any tensor. They do not keep the others in memory."""
    was_split = is_still_split(whole, dimension)

    def forward(whole: Any) -> Any:
        if was_split:
            return whole.held.tensor.detach()
        return split.narrowed(whole, dimension).clone(memory_format=torch.contiguous_format)

    def backward(gradient: Tensor) -> Tensor:
        whole = as_whole(gradient / split.axis.size, split, dimension)
        return whole if was_split else as_plain(whole)

    return with_backward(whole, forward, backward)


def _keeps_shape(func: Any, tensor: Tensor, *args: Any) -> bool:
    return bool(func(torch.empty(tensor.shape, device="meta"), *args).shape == tensor.shape)
