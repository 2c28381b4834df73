"""A model whose gradients are reduced to their owners."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, plain_name
from lite.runtime.job import Job

from ..common.buffers import BufferSync
from ..common.hooks import GradientHooks, refuse_unwatched_hooks
from ..common.parameter_changes import ParameterSnapshot, renew_autograd_node
from ..common.replicas import (
    average_gradients,
    by_position,
    check_same_model,
    copy_from_rank_zero,
)
from .gradients import is_elsewhere
from .partition import NAME, Partition, changed_form, partition_of, without_placeholders


class ShardedModel(ModelHandle):
    """Hooks on the parameters reduce the gradients, so a forward prepares nothing.

    A parameter gets its owner from an optimizer that is set up. Until then every rank gets its average.
    """

    def __init__(self, module: nn.Module, job: Job) -> None:
        super().__init__(module, job)
        self.partitions: list[Partition] = []
        #: By id, the name of every parameter that the model has had.
        self.names: dict[int, str] = {}
        self.buffers = BufferSync(module, job)
        self.hooks = GradientHooks(job.collectives())
        self._list_parameters()
        #: The parameters that took rank 0's values at `setup`.
        self.first_parameters = set(self._snapshot.parameters)

    def _list_parameters(self) -> None:
        self._snapshot = ParameterSnapshot(self.module)
        self.buffers.find_buffers()
        self.hooks.watch({plain_name(name): parameter for name, parameter in self._snapshot.named.items()})
        self.names |= {id(parameter): plain_name(name) for name, parameter in self._snapshot.named.items()}

    def follow_changes(self) -> None:
        """Take note of parameters that the script has resized, added or removed. Every rank calls this."""
        if resized := list(self._snapshot.resized().values()):
            if any(map(partition_of, resized)):
                raise changed_form()
            check_same_model(self.module, self.job, own_buffers=dict(self.module.named_buffers()))
            copy_from_rank_zero(resized, self.job)  # each rank drew its own new rows
            for parameter in resized:
                renew_autograd_node(parameter)
        if resized or self._snapshot.is_outdated():
            self._list_parameters()
            for partition in self.partitions:
                partition.follow_new_nodes()

    def _ownerless(self) -> dict[str, Tensor]:
        if sum(len(partition.parameters) for partition in self.partitions) == len(self.names):
            return {}  # the usual case: all have an owner
        return {
            name: parameter
            for name, parameter in self._snapshot.named.items()
            if parameter.grad is not None and partition_of(parameter) is None
        }

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self.hooks.expects_backward = True
            if self._snapshot.resized():
                self.follow_changes()
        return super().call(self.buffers.before_call(function), args, kwargs)

    def before_backward(self, loss: Tensor) -> None:
        self.hooks.expects_backward = True
        self.buffers.before_backward()
        self.follow_changes()
        for partition in self.partitions:
            partition.waits_by_itself = False

    def after_backward(self) -> None:
        for partition in self.partitions:
            partition.end_backward()
        if self.syncs:
            average_gradients(self._ownerless(), self.job)

    def finish_sync(self) -> None:
        for partition in self.partitions:
            partition.finish()
        average_gradients(self._ownerless(), self.job)

    def gradients(self) -> list[Tensor]:
        with without_placeholders(self.partitions):
            return super().gradients()

    def before_clipping(self, parameters: list[Tensor]) -> None:
        own = [parameter for parameter in parameters if id(parameter) in self.names]
        average_gradients(by_position(parameter for parameter in own if partition_of(parameter) is None), self.job)

    def before_outside_step(self, optimizer: Optimizer) -> None:
        if self.job.mesh.world_size == 1:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(map(partition_of, parameters)):
            raise MisconfigurationException(
                f"Under {NAME!r} this {type(optimizer).__name__} would move only the weights whose gradients this rank "
                "holds. Pass it to `setup` and call `step` on the optimizer that comes back, or use `strategy='ddp'`."
            )
        refuse_unwatched_hooks(parameters)
        average_gradients(by_position(parameters), self.job)
        self.buffers.after_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for partition in self.partitions:
            partition.wait_for_sent()
        super().zero_grad(set_to_none)

    def private_state(self) -> dict[str, Any]:
        elsewhere = [
            self.names[id(parameter)] for parameter in self._snapshot.parameters if is_elsewhere(parameter.grad)
        ]
        with without_placeholders(self.partitions):
            state = super().private_state()
        local = [self.names[id(parameter)] for partition in self.partitions for parameter in partition.local()]
        return (state and state | {"local": local, "elsewhere": elsewhere}) | self.buffers.private_state()

    def load_private_state(self, state: dict[str, Any]) -> None:
        super().load_private_state(state)
        self.buffers.load_private_state(state)
        if "local" in state:
            local = set(state["local"])
            for partition in self.partitions:
                partition.set_local(lambda parameter: self.names[id(parameter)] in local)
        elsewhere = set(state.get("elsewhere", ()))
        for partition in self.partitions:
            names = [self.names[id(parameter)] for parameter in partition.parameters]
            partition.mark_as_elsewhere(index for index, name in enumerate(names) if name in elsewhere)

    def standalone(self) -> nn.Module:
        return copy.deepcopy(self.module)  # pickle would write a whole flat buffer for each of its views
