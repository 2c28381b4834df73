"""Running operators without computing them.

torch's fake tensors give the shapes of each operator's results. The model and Lite do not get those, which are of a
subclass and have no storage to resize or share, but ordinary CPU tensors whose pages nothing touches. These are called
fake here too. Small tensors that do not depend on a weight are really computed, so code that looks at token ids,
positions or labels takes the path of a real run.
"""

import inspect
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lite.adapters.patches import patched
from lite.adapters.tensors import without_function_overrides
from lite.collectives.stack import user_line
from lite.errors import MisconfigurationException
from lite.tensors.operators import written_by

from .adapter import NEEDS_VALUES, grouped_product, new_fake_mode, schema_of, without_dispatch_modes

_FAKE = "lite_is_fake"
#: The most elements of a result that is really computed.
_MOST_FLOATS = 1 << 16
_MOST_INTEGERS = 1 << 22
#: A fake tensor of up to so many elements holds zeros, for Lite's own checks to read.
_MOST_ZEROS = 64
#: Linux refuses one allocation that exceeds the machine's memory, unless it is mapped with MAP_NORESERVE.
_LARGEST_ALLOCATION = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
#: They look at no values, though their schemas do not say so.
_WITHOUT_VALUES = {"is_set_to", "is_same_size", "_lazy_clone", "_unsafe_view", "unsafe_split", "resize_", "set_"}
#: They take only a shape, a dtype or a device from their tensor.
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "empty_like", "zeros_like", "ones_like", "full_like"}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class ValuesNeeded(MisconfigurationException):
    """The model has read values that depend on its weights."""


class _Form(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class _Number(NamedTuple):
    """A number with its type, since 1 and 1.0 are equal but may give different dtypes."""

    kind: type
    value: float


class _Operand(NamedTuple):
    """A result that is one of the operator's own tensors."""

    position: int


class _Outcome(NamedTuple):
    results: Any
    is_small: bool
    flops: int


def is_fake(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _FAKE)


def mark_fake(tensor: Tensor) -> None:
    setattr(tensor.untyped_storage(), _FAKE, True)


def tensors_among(value: Any) -> list[Tensor]:
    """The tensors in an operator's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value if isinstance(item, (Tensor, list, tuple)) for tensor in tensors_among(item)]
    return []


def by_name(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_schema(operator).arguments, args, strict=False)) | kwargs


def run_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, int]:
    """Its results, which are fake unless they are small and all operands have values, and its floating-point work."""
    name = _name(operator)
    if _reads_no_values(operator):
        results = operator(*args, **kwargs)
        if name == "_lazy_clone" and is_fake(args[0]):
            mark_fake(results)
        return results, 0
    if name == "index" and is_fake(args[0]):
        args = args[0], _masks_as_indices(args[1])
    operands = tensors_among((args, *kwargs.values()))
    has_values = name in _FACTORIES or not any(map(is_fake, operands))
    if not has_values:
        for tensor in written_by(operator, args, kwargs):
            mark_fake(tensor)
        if not _schema(operator).result_count:
            return None, 0
    outcome = _outcome(operator, _described(args), _described(tuple(kwargs.items())), torch.get_default_dtype())
    if has_values and (outcome is None or outcome.is_small):
        return operator(*args, **kwargs), 0
    if outcome is None:
        _refuse_read_by_model(str(operator))
        if name == "equal":  # this may be of two whole weights
            return True, 0
        return operator(*_replaced(args, Tensor, torch.zeros_like), **kwargs), 0
    for argument in _schema(operator).written:
        for tensor in tensors_among(by_name(operator, args, kwargs).get(argument)):
            mark_fake(tensor)
    results = _replaced(outcome.results, (_Form, _Operand), lambda result: _made(result, operands))
    if name == "topk" and results[1].numel() <= _MOST_INTEGERS:
        results = results[0], _even_choices(by_name(operator, args, kwargs), results[1].shape)
    return results, outcome.flops


@contextmanager
def refusing_reads() -> Iterator[None]:
    """These two methods reach a tensor's memory without an operator."""

    def guarded(method: Any) -> Any:
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with without_function_overrides():
                if is_fake(tensor):
                    _refuse_read_by_model(f"Tensor.{method.__name__}")
            return method(tensor, *args, **kwargs)

        return read

    with patched(Tensor, "tolist", guarded), patched(Tensor, "numpy", guarded):
        yield


_schema = cache(schema_of)


@cache
def _name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


@cache
def _reads_no_values(operator: Any) -> bool:
    return (
        torch.Tag.inplace_view in operator.tags
        or operator.namespace == "profiler"
        or _name(operator) in _WITHOUT_VALUES
    )


def _refuse_read_by_model(operation: str) -> None:
    """Lite's own checks and torch's initializers get zeros. A model that did would take a path that no run takes."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "torch.nn.init":
            return
        if not (module.startswith(("torch.", "lite.planning.")) or frame.f_code.co_name == "__torch_function__"):
            break
        frame = frame.f_back
    if not module.startswith("lite."):
        raise ValuesNeeded(
            f"The model cannot run on fake tensors: `{operation}` at {user_line(frame)} needs values that only a real "
            "run has. Plan a version of the model without that line, or measure with `lite run --profile`."
        )


def _described(value: Any) -> Any:
    """An argument as a key for the cache."""
    if isinstance(value, Tensor):
        return _Form(value.shape, value.stride(), value.dtype)
    if isinstance(value, (list, tuple)):
        return tuple(map(_described, value))
    if isinstance(value, (float, bool)):
        return _Number(type(value), math.nan if math.isnan(value) else value)  # a NaN is only found as the same object
    return value


def _replaced(value: Any, kinds: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kinds):
        return replace(value)
    if isinstance(value, (list, tuple)):
        return type(value)(_replaced(item, kinds, replace) for item in value)
    return value


@cache
def _outcome(operator: Any, args: Any, keywords: Any, default_dtype: torch.dtype) -> _Outcome | None:
    """What torch's fake tensors make of a call, or None if it needs values."""
    operands: list[Tensor] = []

    def as_argument(part: _Form | _Number) -> Any:
        if isinstance(part, _Number):
            return part.value
        operands.append(torch.empty_strided(part.shape, part.stride, dtype=part.dtype, device="cpu"))
        return operands[-1]

    def as_result(tensor: Tensor) -> _Form | _Operand:
        positions = [position for position, operand in enumerate(operands) if operand is tensor]
        return _Operand(positions[0]) if positions else _Form(tensor.shape, tensor.stride(), tensor.dtype)

    with without_dispatch_modes(), _fake_mode():
        args, keywords = _replaced((args, keywords), (_Form, _Number), as_argument)
        try:
            results = _SHAPE_FUNCTIONS.get(_name(operator), operator)(*args, **dict(keywords))
        except NEEDS_VALUES:
            return None
    sized = tensors_among(results) + ([] if _name(operator) in _FACTORIES else operands)
    is_small = all(
        tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS) for tensor in sized
    )
    return _Outcome(_replaced(results, Tensor, as_result), is_small, _flops(operator, args, dict(keywords), results))


_fake_mode = cache(new_fake_mode)


def _grouped_product(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch's shape function for the experts' product takes only bf16, though the kernel takes any float."""
    return grouped_product(left.bfloat16(), right.bfloat16(), *args, **kwargs).to(left.dtype)


_SHAPE_FUNCTIONS = {"_grouped_mm": _grouped_product}


def _flops(operator: Any, args: Any, kwargs: dict[str, Any], results: Any) -> int:
    """Those of products, convolutions and attention. torch's table lacks the CPU's attention and grouped products."""
    name = _name(operator)
    if name.startswith(_ATTENTION):
        arguments = by_name(operator, args, kwargs)
        products = 5 if name.endswith("backward") else 2
        return int(2 * products * arguments["query"].numel() * arguments["key"].shape[-2])
    if name == "_grouped_mm":
        return int(2 * args[0].numel() * args[1].shape[-1])
    formula = flop_registry.get(getattr(torch.ops.aten, name.removesuffix("_"), None))
    return 0 if formula is None else int(formula(*args, **kwargs, out_val=results))


def _made(result: _Form | _Operand, operands: list[Tensor]) -> Tensor:
    if isinstance(result, _Operand):
        return operands[result.position]
    elements = math.prod(result.shape)
    if elements * result.dtype.itemsize < _LARGEST_ALLOCATION:
        tensor = torch.empty_strided(result.shape, result.stride, dtype=result.dtype, device="cpu")
    else:
        pages = mmap.mmap(-1, elements * result.dtype.itemsize, mmap.MAP_PRIVATE | _NO_RESERVE)
        tensor = torch.frombuffer(pages, dtype=result.dtype).as_strided(result.shape, result.stride).detach()
    if elements <= _MOST_ZEROS:
        tensor.zero_()
    mark_fake(tensor)
    return tensor


def _even_choices(arguments: dict[str, Any], shape: torch.Size) -> Tensor:
    """The indices of a `topk` that chooses all entries equally often, as a router does at best."""
    scores: Tensor = arguments["self"]
    dimension: int = arguments.get("dim", -1)
    rows = torch.empty(shape, dtype=torch.int64, device="cpu").movedim(dimension, -1).shape
    choices = torch.arange(math.prod(rows), device="cpu") % scores.shape[dimension]
    return choices.view(rows).movedim(-1, dimension).contiguous()


def _masks_as_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    """The shape of `tensor[mask]` is known if the mask has values."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool and not is_fake(index):
            plain += index.nonzero().unbind(1)
        else:
            plain.append(index)
    return plain
