"""Methods that an optimizer's class adds, such as a schedule-free one's `eval`, run on each rank's flat parts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lite.errors import MisconfigurationException
from lite.nested import walk
from lite.tensors.operators import DESCRIPTIONS, is_elementwise, operation_name

from . import adapter
from .flat_optimizer import FlatOptimizer, copy_attributes, copy_settings
from .model import DeepSpeedModel


class MethodCall(TorchFunctionMode):
    """One call. It refuses what would come out differently on flat parts than on parameters, such as a norm or a shape.

    Args:
        method: Bound to the optimizer's wrapper.
        flat: It has the state, and its original has the settings.
        model: Its weights follow what the method writes to the master weights.
    """

    def __init__(self, method: MethodType, flat: FlatOptimizer, model: DeepSpeedModel) -> None:
        super().__init__()
        self._method = method
        self._flat = flat
        self._model = model
        self._is_on_parts = False
        #: Set from the method's first use of a tensor on. Until then it needs no other rank.
        self._changing_masters: ExitStack | None = None
        wrapper: Any = method.__self__
        #: The method's `self`.
        self._optimizer = flat.new_copy(
            [{"params": self._local_tensors(group)} for group in flat.original.param_groups],
            step=partial(self._call_wrapper, wrapper.step),
            zero_grad=partial(self._call_wrapper, wrapper.zero_grad),
        )

    def _local_tensors(self, group: dict[str, Any]) -> list[Tensor]:
        tensors = []
        for parameter in group["params"]:
            if parameter in self._flat.shards:
                tensors.append(self._flat.shards[parameter].master)
            else:  # it is frozen
                tensors.append(adapter.own_partition(parameter)[0] if adapter.is_partitioned(parameter) else parameter)
        return list(dict.fromkeys(tensors))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._enter_parts()
        try:
            with self:
                result = self._method.__func__(self._optimizer, *args, **kwargs)
        finally:
            self._leave_parts()
        if _has_vectors(result):
            raise self._refusal("returns tensors")
        return self._method.__self__ if result is self._optimizer else result

    def _enter_parts(self) -> None:
        copy_attributes(self._flat.original, self._optimizer)
        copy_settings(self._flat.original.param_groups, self._optimizer.param_groups)
        self._is_on_parts = True

    def _leave_parts(self) -> None:
        self._is_on_parts = False
        copy_attributes(self._optimizer, self._flat.original)
        copy_settings(self._optimizer.param_groups, self._flat.original.param_groups)
        if self._changing_masters is not None:
            self._model.zero.copy_masters_to_weights()
            self._changing_masters.close()
            self._changing_masters = None

    def _call_wrapper(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._leave_parts()
        try:
            return function(*args, **kwargs)
        finally:
            self._enter_parts()

    def _refusal(self, what: str) -> MisconfigurationException:
        return MisconfigurationException(
            "Under DeepSpeed an optimizer has only flat parts of the weights and of its state, and no gradients "
            f"outside `step`, but `{type(self._optimizer).__name__}.{self._method.__name__}` {what}. "
            "Use `strategy='ddp'`."
        )

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        if not self._is_on_parts or name in DESCRIPTIONS or not _has_vectors([args, kwargs]):
            return func(*args, **kwargs)
        if name == "grad" and not self._model.gradients():
            return None
        if not is_elementwise(name):
            raise self._refusal(f"uses `{name}`")
        if self._changing_masters is None:
            self._model.job.channel.meet(f"optimizer.{self._method.__name__}")
            self._changing_masters = ExitStack()
            self._changing_masters.enter_context(self._model.changing_masters())
        return func(*args, **kwargs)


def _has_vectors(data: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.ndim > 0 for _, leaf in walk(data))
