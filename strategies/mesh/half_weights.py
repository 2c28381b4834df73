"""Gathering weights in half precision under a mixed precision, while shards and gradients stay in float32.

Autocast rounds the weights of linear layers and convolutions anyway, so rounding them before they travel changes no
result. That holds only while the model does nothing else with them. So the first call of each kind is watched, and a
weight that gets any other use takes its float32 values at once, and is gathered in float32 from then on.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lite.adapters.tensors import never_compiled, run_while_tracing, without_function_overrides
from lite.collectives.order import Topic
from lite.precision import compute_dtype, is_mixed
from lite.runtime.job import Job
from lite.tensors.operators import operation_name, tensors_in

from .adapter import FSDPParameter, FSDPUnit, local_tensor
from .layout import gather
from .operations import ON_THE_GRADIENT, WITHOUT_VALUES
from .parameters import ShardedParameter
from .unit import Unit

_FORWARDS = {layer.forward for layer in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}
#: Under autocast these round the weights that they get.
_PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d", "multi_head_attention_forward"}
#: A model that asks for a weight's dtype may cast other tensors to it, so that counts as a use.
_NO_USES = (WITHOUT_VALUES | ON_THE_GRADIENT) - {"dtype"}
_ADVICE = (
    "Under a mixed precision the ranks gather this weight in float32 as soon as the model uses it outside autocast's "
    "products. Make that use on all ranks, or use `strategy='ddp'`."
)


class HalfWeights:
    """The weights of one model that are gathered in half precision.

    Args:
        units: The model's units, the root last. None of them is gathered.
        job: The job.
    """

    def __init__(self, units: Sequence[Unit], job: Job) -> None:
        self._job = job
        self._half: set[ShardedParameter] = set()
        self._watched_kinds: set[tuple[str, bool, bool]] = set()
        # Before torch 2.10 a gradient has its weight's dtype, and FSDP needs one for all gradients of a unit.
        if not (is_mixed(job.precision) and hasattr(Tensor, "grad_dtype")):
            return
        for unit in units:
            if not isinstance(unit.engine, FSDPUnit) or unit.engine.converts_dtypes:
                continue
            with without_function_overrides():
                chosen = list(filter(_is_rounded_by_autocast, unit.parameters))
                for parameter in chosen:
                    _gather_as(parameter, compute_dtype(job.precision))
            self._half.update(chosen)
            if chosen and unit is not units[-1]:
                unit.module.register_forward_pre_hook(partial(self._before_block, chosen))

    def watching(self, function: Callable[..., Any], module: nn.Module) -> AbstractContextManager[Any]:
        """Surrounds a call of the model, or of one of its methods."""
        if not self._half or torch.compiler.is_compiling() or _Watching.has_met_compiler:
            return nullcontext()
        kind = (getattr(function, "__name__", "forward"), torch.is_grad_enabled(), module.training)
        if kind in self._watched_kinds:
            return nullcontext()
        self._watched_kinds.add(kind)
        forms = {id(form): parameter for parameter in self._half for form in (parameter.gathered, parameter.original)}
        return _Watching(partial(self._before_operation, forms))

    def _before_operation(self, forms: dict[int, ShardedParameter], operation: str, arguments: Any) -> None:
        if operation not in _NO_USES and not (operation in _PRODUCTS and self._is_autocast_on()):
            self.keep_in_float32([forms[id(tensor)] for tensor in tensors_in(arguments) if id(tensor) in forms])

    def _before_block(self, parameters: list[ShardedParameter], *_: Any) -> None:
        """The script may call a block by itself, where nothing is watched."""
        if not self._is_autocast_on():
            self.keep_in_float32(parameters)

    def _is_autocast_on(self) -> bool:
        device_type = self._job.device.type
        has_dtype = torch.get_autocast_dtype(device_type) == compute_dtype(self._job.precision)
        return has_dtype and torch.is_autocast_enabled(device_type)

    @never_compiled
    def keep_in_float32(self, parameters: Sequence[ShardedParameter]) -> None:
        """A graph that has used the rounded values keeps their memory, which FSDP no longer frees."""
        for parameter in parameters:
            if parameter not in self._half or not parameter.engine.is_gathered:
                continue
            self._job.channel.announce(Topic("forward", f"{parameter.name} in float32", _ADVICE))
            self._half.remove(parameter)
            with without_function_overrides():
                _gather_as(parameter, torch.float32, gather(parameter.shard, self._job.device))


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


class _Watching(TorchFunctionMode):
    #: Compiled code relies on the dtypes that it was traced with. Its cache is the process's, and so is this.
    has_met_compiler = False

    def __init__(self, before_operation: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._before_operation = before_operation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            _stop_watching()
        elif not _Watching.has_met_compiler:
            self._before_operation(operation_name(func), (args, kwargs))
        return func(*args, **kwargs)


@run_while_tracing
def _stop_watching() -> None:
    _Watching.has_met_compiler = True
