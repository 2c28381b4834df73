"""What `.grad` is on the ranks that do not own the parameter.

Work on one gradient at a time is right if only its owner does it, and a norm over all gradients is not. So the other
ranks get a placeholder that goes along with any computation, and raises only when a value would come out of it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from lite.adapters.tensors import without_subclass_overrides
from lite.nested import map_leaves, walk
from lite.tensors.operators import DESCRIPTIONS, LIKE_ANOTHER, READS, SHAPE_QUERIES, operation_name, written_by

from ..common.placeholders import Placeholder, new_placeholder

GRADIENT_ELSEWHERE = (
    "Under 'ddp_sharded' each gradient lies on one rank, and this code needs the values of one that another rank "
    "holds. Each `.grad` can be changed by itself. To clip, or for the norm over all of them, call "
    "`lite.clip_gradients(model, optimizer, max_norm=...)`. For anything else use `strategy='ddp'`."
)
#: The result has the argument's shape and dtype, and so the same placeholder serves.
_ALIASES = {"data", "detach", "clone", "contiguous"}
#: These change no values, and the owner does them too.
_SETTINGS = {"requires_grad=", "requires_grad_", "detach_"}
#: These give Python the values, or their memory.
_READS = {*READS, "data_ptr", "storage", "untyped_storage"}
_MOVES = {"to", "cpu", "cuda"}


class GradientElsewhere(Placeholder):
    """Changing it does nothing, since the owner makes the same change. What is computed from it is of this class."""

    #: False for a result whose size depends on the values, such as `gradient[gradient > 0]`.
    _has_known_shape = True

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operation = operation_name(func)
        if (operation in _ALIASES or operation in _SETTINGS) and args:
            return args[0]
        if operation.startswith("_foreach_") and len(args[0]) > 1:
            return _for_each_tensor(func, args, kwargs)
        written = written_by(func, args, kwargs)
        if written and all(isinstance(tensor, GradientElsewhere) for tensor in written):
            return written if operation.startswith("_foreach_") or len(written) > 1 else written[0]
        absent = [leaf for _, leaf in walk([args, kwargs]) if isinstance(leaf, GradientElsewhere)]
        has_known_shape = all(leaf._has_known_shape for leaf in absent)
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        needs_shape = operation in SHAPE_QUERIES and not has_known_shape
        if written or operation in _READS or is_collective or needs_shape:
            absent[0]._refuse()
        if operation in DESCRIPTIONS or operation in SHAPE_QUERIES:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        if operation in LIKE_ANOTHER and not isinstance(args[0], GradientElsewhere):
            return super().__torch_function__(func, types, args, kwargs)
        if operation in _MOVES:
            return _moved(func, args, kwargs)
        return _computed(func, args, kwargs, absent[0].device, has_known_shape)

    def __repr__(self, *, tensor_contents: Any = None) -> NoReturn:  # type: ignore[override]
        self._refuse()


def gradient_elsewhere(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """One with the dtype and the device of `like`, and by default its shape."""
    return new_placeholder(like, GRADIENT_ELSEWHERE, shape, kind=GradientElsewhere)


def is_elsewhere(gradient: Tensor | None) -> bool:
    return type(gradient) is GradientElsewhere


def _for_each_tensor(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The lists of a `_foreach_` function mix this rank's gradients with those of others."""
    results: list[Any] = []
    for position in range(len(args[0])):
        own = [[value[position]] if isinstance(value, list | tuple) else value for value in args]
        results.extend(func(*own, **kwargs) or ())
    return results


def _moved(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """The meta device, which `_computed` uses, cannot tell where a tensor ends up."""
    emptied = [_empty(value) if isinstance(value, Tensor) else value for value in args]
    with without_subclass_overrides():
        moved = gradient_elsewhere(func(*emptied, **kwargs), args[0].shape)
    vars(moved)["_has_known_shape"] = args[0]._has_known_shape
    return moved


def _computed(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], device: torch.device, has_known_shape: bool
) -> Any:
    """Placeholders with the shapes and dtypes that the results have on the owner."""
    meta_args, meta_kwargs = map_leaves(_on_meta_device, (args, kwargs))
    try:
        result = func(*meta_args, **meta_kwargs)
    except (RuntimeError, IndexError):  # the shape depends on the values; a real mistake raises on the owner
        result = torch.empty((), device="meta")
        has_known_shape = False
    return map_leaves(partial(_as_placeholder, device, has_known_shape), result)


def _empty(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _on_meta_device(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    with without_subclass_overrides():
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")


def _as_placeholder(device: torch.device, has_known_shape: bool, leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    placeholder = gradient_elsewhere(torch.empty(0, dtype=leaf.dtype, device=device), leaf.shape)
    vars(placeholder)["_has_known_shape"] = has_known_shape
    return placeholder
