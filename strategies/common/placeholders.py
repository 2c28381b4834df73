"""Tensors that stand for weights or gradients which an engine holds elsewhere.

A placeholder answers for its shape, dtype, device and `requires_grad`. Anything that needs or changes its values
raises the message that it was given, so that it reaches neither a trained weight nor a file.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from lite.adapters.tensors import tensor_without_memory, without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.tensors.operators import (
    CONVERSIONS,
    DESCRIPTIONS,
    FACTORIES,
    LIKE_ANOTHER,
    SHAPE_QUERIES,
    operation_name,
    tensors_in,
)

from .adapter import before_data_assignment


class _Absence(NamedTuple):
    message: str
    shape: torch.Size
    allowed: Collection[str]
    real_class: type[Tensor]


class Placeholder(Tensor):
    """Made by `new_placeholder`, or in place by `seal`."""

    _absence: _Absence

    @property
    def lite_placeholder(self) -> str:
        """Why the values cannot be used. The core, which does not import this class, looks for this attribute."""
        return self._absence.message

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operation = operation_name(func)
        placeholder = _first_placeholder([args, kwargs])
        if placeholder is None or operation in DESCRIPTIONS or operation in placeholder._absence.allowed:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        comes_first = bool(args) and args[0] is placeholder
        if comes_first and (operation in SHAPE_QUERIES or operation in FACTORIES):  # an engine may have emptied it
            return func(_stand_in(placeholder), *args[1:], **kwargs)
        if not comes_first and operation in LIKE_ANOTHER and len(args) > 1:
            return func(args[0], _stand_in(placeholder), *args[2:], **kwargs)
        if operation == "detach":  # so `state_dict()` still gives names and shapes
            return new_placeholder(placeholder, placeholder.lite_placeholder)
        if operation == "data" and type(placeholder) is Placeholder:
            return placeholder
        if comes_first and operation in CONVERSIONS:  # as in `model.to(device)` for a model that is there already
            empty = torch.empty(0, dtype=placeholder.dtype, device=placeholder.device)
            if func(empty, *args[1:], **kwargs) is empty:
                return placeholder
        if operation == "data=" and args[0] is args[1]:
            return None
        placeholder._refuse()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by the few operations that do not ask `__torch_function__`, such as `torch.tensor`."""
        placeholder = _first_placeholder([args, kwargs])
        assert placeholder is not None
        placeholder._refuse()

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self._refuse()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._refuse()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return self._refuse() if format_spec else repr(self)

    def _refuse(self) -> NoReturn:
        raise MisconfigurationException(self._absence.message)


def new_placeholder(
    like: Tensor,
    message: str,
    shape: Sequence[int] | None = None,
    allowed: Collection[str] = (),
    kind: type[Placeholder] = Placeholder,
) -> Tensor:
    """A placeholder without memory, which needs no gradient. It can be a parameter's `grad` or a `state_dict` entry.

    Args:
        like: Gives the dtype, the device and the default shape.
        message: What the error says: the cause, and what to do.
        shape: The shape of the absent values.
        allowed: Further operations that it lets through, by their `operation_name`.
        kind: Its class.
    """
    size = torch.Size(like.shape if shape is None else shape)
    placeholder: Placeholder = tensor_without_memory(kind, size, dtype=like.dtype, device=like.device)
    placeholder._absence = _Absence(message, size, allowed, Tensor)
    return placeholder


def seal(
    tensor: Tensor,
    message: str,
    shape: Sequence[int] | None = None,
    allowed: Collection[str] = (),
    mixins: tuple[type, ...] = (),
) -> None:
    """Turn a tensor into a placeholder in place, so that every reference to it is one. Its data is left alone.

    It stays an instance of its class, such as `nn.Parameter`, and keeps its attributes. An engine can use it again
    after `unseal`, or inside `without_subclass_overrides()`.

    Args:
        tensor: A tensor or a parameter. If it is a placeholder already, it takes the new arguments.
        message: What the error says: the cause, and what to do.
        shape: The shape of the absent values, if the tensor's own is another.
        allowed: Further operations that reach the real tensor, by their `operation_name`.
        mixins: Classes that come before the placeholder's own.
    """
    size = torch.Size(tensor.shape if shape is None else shape)
    unseal(tensor)
    vars(tensor)["_absence"] = _Absence(message, size, allowed, type(tensor))
    tensor.__class__ = _sealed_class(type(tensor), *mixins)


def unseal(tensor: Tensor) -> None:
    """Undo `seal`. Any other tensor is left as it is."""
    if isinstance(tensor, Placeholder):
        tensor.__class__ = vars(tensor).pop("_absence").real_class


def drop_values(tensor: Tensor, device: torch.device | None = None) -> None:
    """Free an unsealed tensor's memory and keep its shape. What gets past a seal then reads NaN, not stale weights."""
    filler = torch.nan if tensor.is_floating_point() or tensor.is_complex() else 0
    tensor.data = tensor.new_full((), filler, device=device).expand(tensor.shape)


def guarded_data_assignment() -> AbstractContextManager[None]:
    """A patch for jobs with placeholders or shards: it refuses `plain.data = those`. The next read would crash."""
    return before_data_assignment(_refuse_data_without_memory)


def _refuse_data_without_memory(target: Tensor, source: Tensor) -> None:
    if type(target) not in (Tensor, nn.Parameter):
        return
    if isinstance(source, Placeholder):
        source._refuse()
    if hasattr(source, "device_mesh"):  # a `DTensor`, whose class takes a second to import
        raise MisconfigurationException(
            "This rank holds only a shard of the tensor, which cannot become the `.data` of a plain one. Put this code "
            "inside `with lite.whole_weights(model):` on every rank, or use `strategy='ddp'`."
        )


@cache
def _sealed_class(real_class: type[Tensor], *mixins: type) -> type[Tensor]:
    if real_class is Tensor and not mixins:
        return Placeholder
    return type(f"Placeholder{real_class.__name__}", (*mixins, Placeholder, real_class), {})


def _first_placeholder(value: Any) -> Placeholder | None:
    return next((tensor for tensor in tensors_in(value) if isinstance(tensor, Placeholder)), None)


def _stand_in(placeholder: Placeholder) -> Tensor:
    element = torch.empty((), dtype=placeholder.dtype, device=placeholder.device)
    return element.expand(placeholder._absence.shape)
