"""What a script meets in place of a sharded weight, gradient or optimizer state.

A bare DTensor is silently wrong in holders: it pickles as one rank's rows, draws the same random numbers for each
rank's rows, and loses writes through `data` and through indexing. A `Shard` gives plain PyTorch's result or refuses.
Elementwise operations run on each rank's rows. All others run on the gathered tensor, and what they write is kept.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lite.adapters.storage import refuse_raw_writes
from lite.adapters.tensors import in_backward, never_compiled, without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.tensors.operators import LIKE_ANOTHER, is_elementwise, map_tensors, operation_name

from . import operations
from .adapter import (
    converting_assigned_data,
    foreach_kernels_for,
    is_compiler_looking,
    keep_strided,
    local_tensor,
    redirecting_dtensor_data,
    replace_layout,
)
from .layout import WholeResult, are_alike, fill, gather, is_partial, is_replicated, is_split, split_like
from .operations import Call

_GRAD: Any = Tensor.grad

USE_WHOLE_WEIGHTS = "Do this inside `with lite.whole_weights(model):`, which every rank enters."
NOT_DIFFERENTIABLE = (
    "A parameter is a shard outside the forward of its own block, and cannot be differentiated there. "
    "Compute that term in the block that owns it, use the optimizer's `weight_decay`, or use `strategy='ddp'`."
)
_OUTSIDE_THE_BLOCK = (
    "The model used a block's weights outside that block's own call, where they have not been gathered. Leave its "
    "class out of the strategy's `auto_wrap_policy`, or use `strategy='ddp'`."
)


@dataclass(frozen=True)
class _Origin:
    job: Job
    #: The `ShardedParameter` whose memory the tensor shares. Weak, so that a `state_dict()` keeps no model alive.
    owner: "weakref.ref[Any] | None" = None


class _Guarded:
    """Sends a tensor's operations through `_run`."""

    __slots__ = ()
    _origin: _Origin

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation = operation_name(func)
        if operation in operations.WITHOUT_VALUES or is_compiler_looking():
            with without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        if not all(issubclass(kind, (_Guarded, DTensor)) or kind is Tensor for kind in types):
            return NotImplemented  # such as a reference, which first says what it stands for
        return _run(Call(func, operation, tuple(args), kwargs or {}))


class Shard(_Guarded, DTensor):
    """This rank's part of a tensor. Any DTensor becomes one through `guard`."""

    __slots__ = ()

    @property
    def grad(self) -> Any:
        """FSDP asks for it in each backward, and this way is quicker than `__torch_function__`."""
        if in_backward():
            with without_subclass_overrides():
                if _GRAD.__get__(self) is None:
                    return None
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        with without_subclass_overrides() if in_backward() else nullcontext():
            _GRAD.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def to_local(self, **options: Any) -> Tensor:
        owner = _owner(self)
        if owner is not None:  # the caller may write to it
            owner.engine.release()
        with unguarded([self]):
            return DTensor.to_local(self, **options)

    def full_tensor(self, **options: Any) -> Tensor:
        result: Tensor = _run(Call(torch.clone, "full_tensor", (self,), {}))
        result.__class__ = Tensor
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(duplicate, self.requires_grad) if isinstance(self, torch.nn.Parameter) else duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_split(self):
            _refuse(self, "be pickled or saved", "To keep a run's state, pass the model and optimizer to `lite.save`.")
        return self.detach().full_tensor().__reduce_ex__(protocol)  # type: ignore[attr-defined]


class _View(_Guarded, Tensor):
    """A view of a gathered tensor. It is gathered anew for each use, and what is written to it goes to the shard."""

    source: DTensor

    def full_tensor(self) -> Tensor:
        return self.clone().as_subclass(Tensor)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().full_tensor()  # type: ignore[attr-defined, no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


@contextmanager
def shard_patches() -> Iterator[None]:
    """What a job with shards changes in torch."""
    with foreach_kernels_for(Shard), converting_assigned_data(_as_data_of), redirecting_dtensor_data(_stood_for):
        yield


def _as_data_of(parameter: Tensor, value: Any) -> Any:
    """A shard has no memory that an ordinary parameter could take over, as in `average.data = weight.data.clone()`."""
    if isinstance(value, (Shard, _View)) and not torch.overrides.has_torch_function_unary(parameter):
        return value.detach().full_tensor()  # type: ignore[attr-defined]
    return value


def stand_for(gathered: Tensor, shard: DTensor) -> None:
    """In a forward, a weight on the tensor axis is a bare DTensor. Make its `data` the shard's, which keeps writes."""
    if isinstance(gathered, DTensor):
        vars(gathered)["_lite_shard"] = weakref.ref(shard)
        refuse_raw_writes(gathered)  # it has no memory of its own


def _stood_for(tensor: DTensor) -> Tensor:
    reference = vars(tensor).get("_lite_shard")
    shard = None if reference is None else reference()
    return tensor if shard is None else shard


def guard(tensor: Any, job: Job, owner: Any = None) -> None:
    """Turn a bare DTensor into a `Shard`, in place. Anything else is left as it is."""
    if type(tensor) is DTensor:
        if owner is not None or "_origin" not in vars(tensor):
            vars(tensor)["_origin"] = _Origin(job, None if owner is None else weakref.ref(owner))
        refuse_raw_writes(tensor)
        tensor.__class__ = Shard


@contextmanager
def unguarded(tensors: Iterable[Any]) -> Iterator[None]:
    """Make the shards among these bare DTensors for a while. torch dispatches those at full speed."""
    shards = [tensor for tensor in tensors if type(tensor) is Shard]
    for shard in shards:
        shard.__class__ = DTensor  # type: ignore[assignment]
    try:
        yield
    finally:
        for shard in shards:
            shard.__class__ = Shard


@never_compiled
def _run(call: Call) -> Any:
    operation = call.operation
    first = call.args[0] if call.args else None
    tensors = call.tensors()
    if any(_whole_parameter(tensor) is not tensor for tensor in tensors):
        return call.converted(_whole_parameter)()
    if operation == "backward" or (operation == "grad" and not isinstance(first, Tensor)):
        raise MisconfigurationException(NOT_DIFFERENTIABLE)
    if operation in operations.ON_THE_GRADIENT:
        return _run_on_gradient(call)
    if operation in operations.ON_MEMORY:
        _refuse(_first_guarded(tensors), f"be resized, or hand out its memory (`{operation}`)")
    if operation == "data=":
        return _assign(*call.args)
    if operation in LIKE_ANOTHER and len(call.args) > 1 and isinstance(call.args[1], _Guarded):
        other: Any = call.args[1]
        stand_in = torch.empty((), dtype=other.dtype, device=other.device).expand(other.shape)
        return call.func(first, stand_in, *call.args[2:], **call.kwargs)
    if operations.takes_lists(operation) and len(call.args[0]) > 1 and not _are_all_split(call):
        results = [call.at_position(position)() for position in range(len(call.args[0]))]
        return None if results[0] is None else [result[0] for result in results]
    if not _can_run_on_parts(call, tensors):
        return _run_gathered(call)
    try:
        result = _run_on_parts(call, tensors)
    except NotImplementedError:  # DTensor does not know this operation
        return _run_gathered(call)
    if operation in ("norm", "sum") and isinstance(result, Shard):  # now, since one rank alone may print or log it
        return _run_gathered(Call(torch.clone, operation, (result,), {}))
    return result


def _can_run_on_parts(call: Call, tensors: list[Tensor]) -> bool:
    """Whether no rank needs anything from the others."""
    operation = call.operation
    if not are_alike(tensors):
        return False
    if operation in ("stack", "to") and all(is_partial(tensor) for tensor in tensors):
        return True  # so clipping exchanges all its norms at once
    if operation == "norm" and tensors[0].dtype is torch.bfloat16:
        return False  # each part's norm would be rounded to 8 bits, and Muon divides its step by the total
    if operations.is_total(operation, call.args, call.kwargs):
        return all(is_split(tensor) for tensor in tensors)
    if not is_elementwise(operation):
        return False
    written = call.written()
    if not all(is_split(tensor) for tensor in written):
        return False
    for tensor in tensors:
        if is_split(tensor):
            continue
        if isinstance(tensor, (DTensor, _View)) or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
        if tensor.ndim and not written:  # it may be this rank's own data, and so the result is this rank's own
            return False
    return True


def _run_on_parts(call: Call, tensors: list[Tensor]) -> Any:
    first = _first_guarded(tensors)
    written: list[Any] = call.written()
    owners = [owner for owner in map(_owner, written) if owner is not None]
    for owner in owners:
        owner.before_write()

    def own_part(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return tensor
        return split_like(written[0], tensor.expand(written[0].shape)) if tensor.ndim else tensor.as_subclass(Tensor)

    def guarded(result: Any) -> Any:
        if isinstance(result, DTensor) and is_replicated(result):
            return local_tensor(result).as_subclass(WholeResult)
        if isinstance(result, DTensor):
            keep_strided(result, first)
        is_alias = type(result) is DTensor and call.operation in ("data", "detach")
        guard(result, first._origin.job, _owner(first) if is_alias else None)
        return result

    on_parts = call.converted(own_part)
    with unguarded(tensors):
        results = on_parts()
    for owner in owners:
        owner.after_write()
    return map_tensors(guarded, results)


def _run_gathered(call: Call) -> Any:
    tensors = call.tensors()
    spread = {id(tensor): tensor for tensor in tensors if isinstance(tensor, (DTensor, _View))}
    has_plain_operands = any(type(tensor) is not WholeResult and id(tensor) not in spread for tensor in tensors)
    differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in spread.values())
    first = _first_guarded(tensors)
    owner = _owner(first)
    if differentiable and has_plain_operands and owner is not None and owner.root.is_in_forward:
        raise MisconfigurationException(_OUTSIDE_THE_BLOCK)

    job = first._origin.job
    if not all(is_replicated(tensor) for tensor in spread.values()):
        job.channel.meet(f"`{call.operation}` on {_describe(first)} (outside `whole_weights` this needs all ranks)")
    gathered = {key: _Gathered(tensor, job) for key, tensor in spread.items()}
    results = call.converted(lambda tensor: gathered[id(tensor)].values if id(tensor) in gathered else tensor)()
    for tensor in call.written():
        if id(tensor) in gathered:
            gathered[id(tensor)].write_back()

    def finished(result: Tensor) -> Tensor:
        for operand in gathered.values():
            if operand.shares_memory_with(result):
                return operand.as_view(result, differentiable)
        if differentiable:
            _refuse_backward_through(result)
        if type(result) is Tensor and not has_plain_operands:
            result.__class__ = WholeResult
        return result

    if call.operation in ("numpy", "__array__"):
        results.flags.writeable = False  # a write to it would be lost
    if differentiable and call.operation == "__setitem__" and id(call.args[0]) not in spread:
        _refuse_backward_through(call.args[0])
    return map_tensors(finished, results)


class _Gathered:
    """An operand's values as a plain tensor, and the way back for what the operation writes."""

    def __init__(self, operand: Any, job: Job) -> None:
        self._operand = operand
        self._job = job
        self._source = operand.source if isinstance(operand, _View) else operand
        if is_replicated(operand):
            self._whole = local_tensor(operand).detach()
        else:
            with torch.inference_mode(False):  # a view of it may be used outside that mode
                self._whole = gather(self._source, job.device).to(local_tensor(self._source).device)
            if is_partial(operand):  # further uses then need no all-reduce
                replace_layout(operand, self._whole, [Replicate()] * operand.device_mesh.ndim)
        self.values = self._whole
        if isinstance(operand, _View):
            layout = operand.storage_offset(), operand.shape, operand.stride()
            self.values = self._whole.new_empty(0, dtype=operand.dtype).set_(self._whole.untyped_storage(), *layout)

    def write_back(self) -> None:
        if not is_split(self._source):  # the operation has had the tensor's own memory
            return
        owner = _owner(self._source)
        if owner is not None:
            owner.before_write()
        fill(self._source, self._whole)
        if owner is not None:
            owner.after_write()

    def shares_memory_with(self, result: Tensor) -> bool:
        if not is_split(self._source) or result.layout != torch.strided:
            return False
        return result.untyped_storage() is self._whole.untyped_storage()

    def as_view(self, result: Tensor, requires_grad: bool) -> Tensor:
        if result is self.values:
            return self._operand  # type: ignore[no-any-return]
        refuse_raw_writes(result)
        view = result.as_subclass(_View)
        view.source = self._source
        view._origin = getattr(self._source, "_origin", _Origin(self._job))
        return view.requires_grad_(requires_grad and view.is_floating_point())


def _run_on_gradient(call: Call) -> Any:
    tensor = call.args[0]
    owner = _owner(tensor)
    if owner is not None and tensor is owner.shard:
        return owner.run_on_gradient(call.operation, call.args[1:], call.kwargs)
    with without_subclass_overrides():
        return call()


def _assign(target: Any, value: Tensor) -> None:
    """`target.data = value` copies, since FSDP goes on using the shard's old memory."""
    if value.shape != target.shape or value.dtype != target.dtype:
        raise MisconfigurationException(
            f"Each rank holds only part of {_describe(target)}, so it cannot become a {value.dtype} tensor of shape "
            f"{tuple(value.shape)}. Resize or convert the model before `setup`, or use `strategy='ddp'`."
        )
    with torch.no_grad():
        target.copy_(value)


def _refuse_backward_through(result: Tensor) -> None:
    """The result needs a gradient, as in plain PyTorch, but it is an error only if one arrives."""

    def refuse(gradient: Tensor) -> NoReturn:
        raise MisconfigurationException(NOT_DIFFERENTIABLE)

    if result.is_floating_point() or result.is_complex():
        zero = result.new_zeros((), requires_grad=True)
        zero.register_hook(refuse)
        result.add_(zero)


def _refuse(tensor: Any, what: str, advice: str = "") -> NoReturn:
    message = f"Each rank holds only part of {_describe(tensor)}, so it cannot {what}."
    raise MisconfigurationException(f"{message} {USE_WHOLE_WEIGHTS} {advice}".strip())


def _describe(tensor: Any) -> str:
    owner = _owner(tensor)
    return f"a tensor of shape {tuple(tensor.shape)}" if owner is None else owner.name


def _owner(tensor: Any) -> Any:
    reference = tensor._origin.owner if isinstance(tensor, _Guarded) else None
    return None if reference is None else reference()


def _whole_parameter(tensor: Tensor) -> Tensor:
    """Inside `whole_weights`, a shard that the script or an optimizer still holds stands for the whole parameter."""
    owner = _owner(tensor)
    return owner.original if owner is not None and owner.is_whole and tensor is owner.shard else tensor


def _first_guarded(tensors: list[Tensor]) -> Any:
    return next(tensor for tensor in tensors if isinstance(tensor, _Guarded))


def _are_all_split(call: Call) -> bool:
    """Whether an operation on lists has only shards, beside its numbers."""
    leading = call.args[0]
    others = [tensor for tensor in call.tensors() if tensor.ndim or isinstance(tensor, DTensor)]
    return all(is_split(tensor) for tensor in (*leading, *others)) and are_alike(others)
