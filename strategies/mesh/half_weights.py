"""Gathering weights in half precision under a mixed precision, while shards and gradients stay in float32.

Autocast rounds the weights of linear layers and convolutions anyway, so rounding them before they travel changes no
result. That holds only while the model does nothing else with them. So such a weight sees each operation on it. At any
other use it takes its float32 values at once, and is gathered in float32 from then on.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.tensors import in_backward, never_compiled, run_while_tracing, without_subclass_overrides
from lite.collectives.order import Topic
from lite.precision import compute_dtype, is_mixed
from lite.runtime.job import Job
from lite.tensors.operators import operation_name, tensors_in

from .adapter import FSDPParameter, FSDPUnit, compiled_only_inline, is_compiler_looking, local_tensor
from .layout import gather
from .operations import ON_THE_GRADIENT, WITHOUT_VALUES
from .parameters import ShardedParameter
from .references import set_own_class
from .unit import Unit

_FORWARDS = {layer.forward for layer in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}
#: Under autocast these round the weights that they get.
_PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d", "multi_head_attention_forward"}
_NO_USES = WITHOUT_VALUES | ON_THE_GRADIENT
_ADVICE = (
    "Under a mixed precision the ranks gather this weight in float32 as soon as the model uses it outside autocast's "
    "products. Make that use on all ranks, or use `strategy='ddp'`."
)


class HalfWeight(nn.Parameter):
    """The class of a gathered weight while it holds rounded values. `torch.compile` traces its check."""

    owner: "weakref.ref[ShardedParameter]"

    def __new__(cls, *args: Any) -> Any:
        """A copy is an ordinary parameter."""
        return nn.Parameter(*args)

    @classmethod
    @compiled_only_inline  # a graph of its own would run with this check still on
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operation = _name_of(func)
        if operation == "dtype" and _is_in_forward_code():
            return torch.float32  # a model may cast other tensors to it
        with without_subclass_overrides():
            if operation in _NO_USES or _is_exact(operation, types, (args, kwargs)):
                return func(*args, **kwargs)
        return _run_in_float32(func, args, kwargs)


def gather_in_half_precision(units: Sequence[Unit], job: Job) -> None:
    """Choose the weights that autocast would round. None of the units is gathered."""
    # Before torch 2.10 a gradient has its weight's dtype, and FSDP needs one for all gradients of a unit.
    if not (is_mixed(job.precision) and hasattr(Tensor, "grad_dtype")):
        return
    for unit in units:
        if not isinstance(unit.engine, FSDPUnit) or unit.engine.converts_dtypes:
            continue
        with without_subclass_overrides():
            for parameter in filter(_is_rounded_by_autocast, unit.parameters):
                _gather_as(parameter, compute_dtype(job.precision))
                set_own_class(parameter.gathered, HalfWeight)
                vars(parameter.gathered)["owner"] = weakref.ref(parameter)


@never_compiled
def keep_in_float32(weights: Sequence[Tensor]) -> None:
    """For gathered weights. A graph that has used the rounded values keeps their memory, which FSDP no longer frees."""
    for weight in weights:
        parameter = weight.owner() if isinstance(weight, HalfWeight) else None
        if parameter is None or not parameter.engine.is_gathered:
            continue
        parameter.job.channel.announce(Topic("forward", f"{parameter.name} in float32", _ADVICE))
        set_own_class(weight, nn.Parameter)
        del vars(weight)["owner"]
        with without_subclass_overrides():
            _gather_as(parameter, torch.float32, gather(parameter.shard, parameter.job.device))


@run_while_tracing
def _name_of(func: Any) -> str:
    return operation_name(func)


def _is_in_forward_code() -> bool:
    """False for the compiler itself and for a backward, which need to know what the memory holds."""
    if torch.compiler.is_dynamo_compiling():
        return True
    is_recomputation = torch.is_grad_enabled()
    return (is_recomputation or not in_backward()) and not is_compiler_looking()


def _is_exact(operation: str, types: Any, arguments: Any) -> bool:
    """Whether autocast would round the weights in the same way, and no other subclass needs to see the operation."""
    if operation not in _PRODUCTS or not all(kind in (HalfWeight, Tensor) for kind in types):
        return False
    weights = [tensor for tensor in tensors_in(arguments) if isinstance(tensor, HalfWeight)]
    return _is_autocast_on(weights[0].device.type, weights[0].dtype)


@run_while_tracing
def _is_autocast_on(device_type: str, dtype: torch.dtype) -> bool:
    return torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == dtype


@never_compiled
def _run_in_float32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """This breaks a compiled graph. A backward goes on with the values that its forward had."""
    tensors = list(tensors_in((args, kwargs)))
    if not (in_backward() or is_compiler_looking()):
        keep_in_float32(tensors)
    if not any(isinstance(tensor, HalfWeight) for tensor in tensors):
        return func(*args, **kwargs)
    with without_subclass_overrides():
        return func(*args, **kwargs)


def _is_rounded_by_autocast(parameter: ShardedParameter) -> bool:
    is_plain = type(local_tensor(parameter.shard)) is Tensor and not hasattr(parameter.gathered, "device_mesh")
    holders = parameter.record.holders
    is_in_products = all(type(layer).forward in _FORWARDS and key in ("weight", "bias") for layer, key in holders)
    return is_plain and is_in_products and parameter.dtype == torch.float32


def _gather_as(parameter: ShardedParameter, dtype: torch.dtype, values: Tensor | None = None) -> None:
    """`values` are for a parameter that is gathered just now."""
    assert isinstance(parameter.record, FSDPParameter)
    parameter.record.gather_as(dtype, values)
    parameter.writes.follow_new_memory()
    if values is not None:
        parameter.writes.after_gather()
