"""What a stage has in place of the results of the layers that it skips.

The model's code between its layers computes on absent tensors as usual, so shapes, dtypes and random draws come out as
on the stage that has the values. But whatever is computed from one is absent too. So if a stage's result needs a value
that was not sent to it, the result is absent, and is refused.
"""

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, NoReturn

import torch
from torch import Tensor

from lite.adapters.tensors import without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.nested import map_leaves
from lite.tensors.operators import (
    DESCRIPTIONS,
    FACTORIES,
    LIKE_ANOTHER,
    READS,
    SHAPE_QUERIES,
    operation_name,
    tensors_in,
    written_by,
)

from ...common.placeholders import Placeholder, new_placeholder
from .adapter import write_unnoticed

WITHOUT_VALUES = {*DESCRIPTIONS, *SHAPE_QUERIES, "__hash__", "grad"}
#: Through these, values would reach Python, or the shape of a result.
_READS = {*READS, "nonzero", "argwhere", "unique", "masked_select"}
#: The stage that has the value does these.
_IGNORED = {"requires_grad_", "requires_grad=", "retain_grad"}
WRITE_OUTSIDE = "Write to it outside `step`, in `with lite.whole_weights(model):`."
_PLAIN = (Number, str, type(None), torch.dtype, torch.device)


class ValuesNeeded(MisconfigurationException):
    """The script has read the values of an absent tensor."""


class AbsentTensor(Tensor):
    """It has no memory until it is used, and then holds NaN, so that what gets past this class is not plausible."""

    #: What it was computed from, in the words of an error.
    origin: str
    #: Whether it is a weight, or shares the memory of one. A write to it would be lost.
    is_weight = False

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operation = operation_name(func)
        with without_subclass_overrides():
            if operation in WITHOUT_VALUES:
                return func(*args, **kwargs)
            if operation in _IGNORED:
                return args[0]
            operands = list(tensors_in((args, kwargs)))
            absent = [operand for operand in operands if isinstance(operand, AbsentTensor)]
            gives_only_its_form = operation in LIKE_ANOTHER and not isinstance(args[0], AbsentTensor)
            if not absent or operation in FACTORIES or gives_only_its_form:
                return func(*args, **kwargs)
            origin = absent[0].origin
            if operation in _READS:
                cause = f"the code outside the model's layers reads values that depend on {origin}"
                raise ValuesNeeded(str(cannot_be_cut(cause)))
            for operand in absent:
                _give_memory(operand)
            with torch.no_grad():
                result = func(*args, **kwargs)
            for target in written_by(func, args, kwargs):
                if isinstance(target, AbsentTensor) and target.is_weight:
                    raise cannot_be_cut(f"`step` writes to {target.origin}", WRITE_OUTSIDE)
                mark_absent(target, origin)
            return map_leaves(lambda leaf: _marked_result(leaf, operands, origin), result)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"AbsentTensor(shape={tuple(self.shape)}, computed on another stage from {self.origin})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def absent_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device, origin: str) -> Tensor:
    tensor = torch.full((), _filler(dtype), dtype=dtype, device=device).expand(shape).detach()
    mark_absent(tensor, origin)
    return tensor


def fill_in(absent: Tensor, received: Tensor) -> None:
    """Make it an ordinary tensor with these values, in place: the model may use it again, under any of its names."""
    mark_present(absent)
    absent.detach_()
    absent.data = received.detach()
    if received.requires_grad:
        with write_unnoticed(absent):
            _Arrival.apply(absent, received)  # type: ignore[no-untyped-call]


def mark_absent(tensor: Tensor, origin: str) -> None:
    """Make an ordinary tensor absent, in place."""
    if type(tensor) is Tensor:
        tensor.__class__ = AbsentTensor
        vars(tensor)["origin"] = origin


def mark_present(tensor: Tensor | None) -> None:
    if isinstance(tensor, AbsentTensor):
        del tensor.origin
        tensor.__class__ = Tensor  # type: ignore[assignment]


def absent_value(cause: str, advice: str = "") -> Tensor:
    """A placeholder for any object, which refuses every use."""
    return new_placeholder(torch.empty(1, device="cpu"), str(cannot_be_cut(cause, advice)), kind=_AbsentValue)


def without_values(results: Any, arguments: list[Any]) -> Any:
    """A layer's results in a form that can be pickled. `arguments` has the leaves of those of its call."""
    positions = {id(leaf): position for position, leaf in enumerate(arguments)}
    return map_leaves(
        lambda leaf: leaf if isinstance(leaf, _PLAIN) else _Result(leaf, positions.get(id(leaf))), results
    )


def absent_results(described: Any, arguments: list[Any], device: torch.device, origin: str) -> Any:
    """What the layer returns on a stage that skips it: the reverse of `without_values`."""

    def make(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return leaf if leaf.type == "cpu" else device
        if not isinstance(leaf, _Result):
            return leaf
        if leaf.position is not None:
            return arguments[leaf.position]
        if leaf.form is None:
            return absent_value(f"an object that is neither a tensor nor a container is needed from {origin}")
        shape, dtype, is_cpu = leaf.form
        return absent_tensor(shape, dtype, torch.device("cpu") if is_cpu else device, origin)

    return map_leaves(make, described)


def cannot_be_cut(cause: str, advice: str = "") -> MisconfigurationException:
    advice = advice or (
        "Only the arguments of a stage's first block reach it from the stage before. Pass the value from block to "
        "block, move the cut with `pipeline_cuts`, or use the mesh's `shard` axis in place of `pipeline`."
    )
    return MisconfigurationException(
        f"This model cannot run as a pipeline: on rank {torch.distributed.get_rank()}, {cause}. {advice}"
    )


class _Result:
    """Describes a tensor or another object. It is no dataclass or tuple, since `map_leaves` would look inside those."""

    def __init__(self, value: Any, position: int | None) -> None:
        #: Set if the layer has returned one of its arguments, such as a cache, which every stage has.
        self.position = position
        self.form = (value.shape, value.dtype, value.is_cpu) if isinstance(value, Tensor) else None


class _AbsentValue(Placeholder):
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise MisconfigurationException(self.lite_placeholder)


class _Arrival(torch.autograd.Function):
    """Leads a tensor's gradient to the leaf whose memory it shares. Unlike a leaf, it may be changed in place."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _filler(dtype: torch.dtype) -> float:
    return torch.nan if dtype.is_floating_point else 0


def _give_memory(tensor: Tensor) -> None:
    if tensor.layout == torch.strided and not any(tensor.stride()):
        tensor.data = torch.full(tensor.shape, _filler(tensor.dtype), dtype=tensor.dtype, device=tensor.device)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _marked_result(leaf: Any, operands: list[Tensor], origin: str) -> Any:
    if not isinstance(leaf, Tensor) or any(leaf is operand for operand in operands):
        return leaf
    if type(leaf) is not Tensor:  # it has met a weight that is split, so it is inside one of the stage's own layers
        raise cannot_be_cut(f"a layer needs {origin}")
    result = leaf.detach()  # a view could not be filled in later
    weights = [operand for operand in operands if isinstance(operand, AbsentTensor) and operand.is_weight]
    vars(result)["is_weight"] = any(_memory(weight) == _memory(result) for weight in weights)
    mark_absent(result, origin)
    return result
