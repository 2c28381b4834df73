"""A parameter that stage 3 has partitioned. It is a placeholder, except while the engine has gathered it.

Two rules make the gathered values behave as a plain weight does, however the script reaches them:

- Whenever the engine releases them, the rank's partition takes its part of them.
- If the script still has a view of them then, such as `.data`, that memory goes on being the weight's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.tensors import without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.handles import plain_name
from lite.pieces import Stored, take, whole
from lite.runtime.job import Job
from lite.tensors.operators import operation_name, tensors_in

from ..common.placeholders import seal, unseal
from . import adapter
from .parameters import GradientGuard, ManagedParameter, WeightHistory, layout_of, managed_of, with_mixin
from .runtime import starting

_ALLOWED_WHEN_ABSENT = {
    *("grad", "requires_grad=", "requires_grad_", "backward"),
    *("register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
}


class _Status:
    """Has no `__get__`, so the engine reads the attribute at full speed."""

    def __set__(self, parameter: Any, status: Any) -> None:
        parameter.__dict__[adapter.STATUS] = status
        if adapter.is_gathered(parameter) == isinstance(parameter, _Absent):
            parameter._lite_managed.status_changed()


_Gathered = type("_Gathered", (GradientGuard,), {adapter.STATUS: _Status()})


class _Absent:
    """Comes before the placeholder's class, and takes on what that would refuse but can be done."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[misc]
        except MisconfigurationException:
            absent = [tensor for tensor in tensors_in([args, kwargs]) if isinstance(tensor, _Absent)]
            # The engine hands out a parameter while it is being gathered ahead.
            if any(map(adapter.finish_prefetch, absent)):
                return func(*args, **kwargs)
            result = managed_of(absent[0]).without_values(func, args, kwargs)
            if result is NotImplemented:
                raise
            return result


class PartitionedParameter(ManagedParameter):
    """Partitions a whole parameter, on all ranks, from rank 0's values."""

    def __init__(self, parameter: nn.Parameter, name: str, job: Job, partitioner: Any) -> None:
        if job.mesh.rank != 0 and not parameter.untyped_storage().resizable():
            _leave_file(parameter)
        parameter.data = parameter.data.to(job.device).contiguous()
        #: The whole values while they are not gathered, if the script may still have a view of them.
        self.kept: Tensor | None = parameter.data
        adapter.partition(partitioner, parameter)
        super().__init__(parameter, name, job)
        self.layout = layout_of(self.kept)
        self.history = WeightHistory(job)
        self.on_release: Callable[[], None] = lambda: None
        self.guard()

    def guard(self) -> None:
        self.unguard()
        self.parameter.__class__ = with_mixin(_Gathered, self._own_class)
        self.status_changed()

    def unguard(self) -> None:
        unseal(self.parameter)
        super().unguard()

    # Gathers and releases

    def status_changed(self) -> None:
        if not adapter.is_gathered(self.parameter):
            message = (
                f"Under DeepSpeed stage 3 each rank holds only part of {self.name}, outside the forward of its own "
                "layer. Put this code inside `with lite.whole_weights(model):` on every rank. To save, use `lite.save` "
                "on the model itself or `lite.full_state_dict(model)`. `strategy='ddp'` keeps the weights whole."
            )
            seal(self.parameter, message, adapter.full_shape(self.parameter), _ALLOWED_WHEN_ABSENT, (_Absent,))
            drop_unreferenced([self])
            return
        unseal(self.parameter)
        if self.kept is not None:
            self.parameter.data = self.kept
            self.kept = None
        elif adapter.is_view_of_partition(self.parameter):  # the engine moves its partitions, and a view would stay
            self.parameter.data = self.parameter.data.clone()

    # Values

    @property
    def values(self) -> Tensor | None:
        """The whole weight, if this rank has it."""
        return self.parameter.data if adapter.is_gathered(self.parameter) else self.kept

    def fits_engine(self) -> bool:
        return not adapter.is_gathered(self.parameter) or super().fits_engine()

    def update_partition(self, values: Tensor | Stored | None) -> None:
        if values is not None:
            self.require_fit()
            partition, start = adapter.own_partition(self.parameter)
            partition.copy_(take(values, start, start + len(partition)))

    def load(self, value: Tensor | Stored) -> None:
        """Each rank takes its own part, so `load_state_dict` works on any layer, with no communication."""
        adapter.finish_prefetch(self.parameter)
        if self.values is not None:
            self.values.copy_(whole(value) if isinstance(value, Stored) else value.detach())
        if self.fits_engine():
            self.update_partition(value)
        if not adapter.is_gathered(self.parameter):
            self.history.clear()
            if isinstance(value, Tensor):  # all ranks read a stored one together
                self.history.add(value.detach())

    def without_values(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an operation that works on the partitions alone, or NotImplemented."""
        parameter = self.parameter
        operation = operation_name(func)
        if not args or args[0] is not parameter:
            return NotImplemented
        if operation == "data":
            return parameter.detach()
        if operation == "copy_":
            if args[1] is not parameter:
                self.load(args[1].expand(parameter.shape))
            return parameter
        return NotImplemented


def partition_all(module: nn.Module, config: dict[str, Any], job: Job) -> list[PartitionedParameter]:
    """Partition the parameters that are still whole, with one at a time in memory, and give all their names."""
    with starting(job) as deepspeed:
        partitioner = adapter.new_partitioner(deepspeed, config, before_release)
    if config["zero_optimization"].get("memory_efficient_linear", True):
        job.patches.hold(adapter.linear_that_releases)
    partitioned = []
    for name, parameter in module.named_parameters():
        managed = managed_of(parameter) or PartitionedParameter(parameter, name, job, partitioner)
        managed.name = plain_name(name)
        partitioned.append(managed)
    drop_unreferenced(partitioned)
    return partitioned


def _leave_file(parameter: nn.Parameter) -> None:
    """Rank 0's values are about to arrive. In a mapped checkpoint they would take memory until all of it is dropped."""
    view = adapter.weak_view(parameter.data)
    parameter.data = torch.empty_like(parameter.data)
    if (still_used := view()) is not None:
        parameter.data = still_used


def before_release(parameter: Tensor) -> None:
    managed = managed_of(parameter)
    if managed is not None and adapter.is_gathered(parameter):
        managed.require_fit()
        managed.kept = parameter.data
        managed.history.add(managed.kept)
        managed.on_release()


def drop_unreferenced(parameters: Sequence[PartitionedParameter]) -> None:
    """Update the partitions from the kept values, and free those of which no view is left. They may share memory."""
    views = {}
    with without_subclass_overrides(), torch.inference_mode(False):
        for managed in parameters:
            if managed.kept is not None:
                managed.update_partition(managed.kept)
                views[managed] = adapter.weak_view(managed.kept)
                managed.kept = None
        for managed, view in views.items():
            managed.kept = view()
