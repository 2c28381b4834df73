"""Running operators without computing them.

torch's fake tensors give the shapes of each operator's results. The model and Lite do not get those, which are of a
subclass and have no storage to resize or share, but ordinary CPU tensors whose pages nothing touches. These are called
fake here too. Small tensors that do not depend on a weight are really computed, so code that looks at token ids,
positions or labels takes the path of a real run.
"""

import inspect
import mmap
import os
import sys
from collections.abc import Iterator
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
from lite.tensors.operators import FACTORIES, map_tensors, tensors_in, written_by

from .adapter import NEEDS_VALUES, by_name, fake_mode, grouped_product, result_count, without_dispatch_modes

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
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class ValuesNeeded(MisconfigurationException):
    """The model has read values that depend on its weights."""


class _Outcome(NamedTuple):
    """A call on torch's fake tensors."""

    results: Any
    #: By its id, the position of each operand. A result may be one of them.
    positions: dict[int, int]
    is_small: bool
    flops: int


#: It saves a look at the long lists of an optimizer's step.
_NO_RESULTS = _Outcome(None, {}, is_small=False, flops=0)
#: By the description of a call. None for one that needs values.
_outcomes: dict[tuple[Any, str], _Outcome | None] = {}


def is_fake(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _FAKE)


def mark_fake(tensor: Tensor) -> None:
    setattr(tensor.untyped_storage(), _FAKE, True)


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
    operands = list(tensors_in((args, kwargs)))
    has_values = name in FACTORIES or not any(map(is_fake, operands))
    outcome = _cached_outcome(operator, args, kwargs) if has_values or result_count(operator) else _NO_RESULTS
    if has_values and (outcome is None or outcome.is_small):
        return operator(*args, **kwargs), 0
    if outcome is None:
        _refuse_read_by_model(str(operator))
        if name == "equal":  # this may be of two whole weights
            return True, 0
        return operator(*map_tensors(torch.zeros_like, args), **kwargs), 0
    for tensor in written_by(operator, args, kwargs):
        mark_fake(tensor)

    def made(result: Tensor) -> Tensor:
        position = outcome.positions.get(id(result))
        return _untouched_like(result) if position is None else operands[position]

    results = map_tensors(made, outcome.results)
    if name == "topk" and results[1].numel() <= _MOST_INTEGERS:
        results = results[0], _even_choices(args[0], results[1], by_name(operator, args, kwargs).get("dim", -1))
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


def _cached_outcome(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Outcome | None:
    forms = map_tensors(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), (args, kwargs))
    call = operator, f"{forms} {torch.get_default_dtype()}"  # as text, 1 and 1.0 differ and two NaNs do not
    if call not in _outcomes:
        _outcomes[call] = _outcome(operator, args, kwargs)
    return _outcomes[call]


def _outcome(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Outcome | None:
    name = _name(operator)
    with without_dispatch_modes(), fake_mode():
        args, kwargs = map_tensors(_empty_like, (args, kwargs))
        try:
            results = (grouped_product if name == "_grouped_mm" else operator)(*args, **kwargs)
        except NEEDS_VALUES:
            return None
    operands = list(tensors_in((args, kwargs)))
    positions = {id(operand): position for position, operand in enumerate(operands)}
    sized = tensors_in(results if name in FACTORIES else (results, operands))
    is_small = all(
        tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS) for tensor in sized
    )
    return _Outcome(results, positions, is_small, _flops(operator, args, kwargs, results))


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


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")


def _untouched_like(form: Tensor) -> Tensor:
    """What this module calls a fake tensor, for one of torch's."""
    if form.nbytes < _LARGEST_ALLOCATION:
        tensor = _empty_like(form)
    else:
        pages = mmap.mmap(-1, form.nbytes, mmap.MAP_PRIVATE | _NO_RESERVE)
        tensor = torch.frombuffer(pages, dtype=form.dtype).as_strided(form.shape, form.stride()).detach()
    if form.numel() <= _MOST_ZEROS:
        tensor.zero_()
    mark_fake(tensor)
    return tensor


def _even_choices(scores: Tensor, indices: Tensor, dimension: int) -> Tensor:
    """Indices for a `topk` that choose all entries equally often, as a router does at best."""
    choices = torch.arange(indices.numel(), device="cpu") % scores.shape[dimension]
    return choices.view(indices.movedim(dimension, -1).shape).movedim(-1, dimension).contiguous()


def _masks_as_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    """The shape of `tensor[mask]` is known if the mask has values."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool and not is_fake(index):
            plain += index.nonzero().unbind(1)
        else:
            plain.append(index)
    return plain
