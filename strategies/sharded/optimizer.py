"""Step and state of an optimizer of which each rank runs the part for its own parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from lite.adapters.tensors import in_backward
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, OptimizerHandle
from lite.runtime.job import Job

from ..common.adapter import observing
from ..common.optimizer_methods import memory_of
from ..common.replicas import ExtraParameters, check_same_optimizer
from ..common.sharding import entries_of_all_ranks, refusal
from .model import ShardedModel
from .partition import NAME, Partition, owner_of, partition_of, without_placeholders


class ShardedOptimizer(OptimizerHandle):
    """The script's own optimizer takes the step. It skips the parameters whose gradients went to another rank.

    OSS would build a second optimizer from `defaults`, which fails for AdamW and loses hooks and state.
    """

    sharded = True

    def __init__(self, optimizer: Optimizer, job: Job) -> None:
        super().__init__(optimizer, job)
        self._partitions: list[Partition] = []
        self._ownerless = self.parameters()  # frozen so far, or not known to be in their final place
        self._newcomers = ExtraParameters(job)
        self._steps = 0

    @property
    def exchanges_in_step(self) -> bool:  # type: ignore[override]
        """Apart from the new weights, whose broadcast is announced."""
        if any(parameter.requires_grad or parameter.grad is not None for parameter in self._ownerless):
            return True
        return any(partition.has_local_gradients for partition in self._partitions)

    def attach(self, model: ModelHandle) -> None:
        assert isinstance(model, ShardedModel)
        model.follow_changes()
        self._assign_owners([parameter for parameter in self._ownerless if id(parameter) in model.names], [model])
        super().attach(model)

    def after_linking(self) -> None:
        """A parameter that is in no model, or came into one after `setup`, starts from rank 0's values too."""
        if self.models:  # before that, its model's `setup` may be still to come
            alike = set[Tensor]().union(*(model.first_parameters for model in self._sharded_models()))
            self._newcomers.update(self, lambda parameter: parameter not in alike)

    def add_param_group(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)
        self._ownerless += self.optimizer.param_groups[-1]["params"]

    def finish_sync(self) -> None:
        if in_backward() and self.job.mesh.world_size > 1:
            raise refusal(NAME, "step an optimizer inside the backward: the gradients have not reached their owners")
        if self._ownerless:
            self._assign_owners(self._ownerless, self.models)
        for partition in self._partitions:
            partition.finish()

    def gradients(self) -> list[Tensor]:
        with without_placeholders(self._partitions):
            return super().gradients()

    def before_clipping(self, parameters: list[Tensor]) -> None:
        own = set(map(id, self.parameters()))
        if any(id(parameter) in own for parameter in parameters):
            self.finish_sync()

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if closure is None:
            with without_placeholders(self._partitions):
                result = super().step(**kwargs)
        else:
            self.job.channel.meet("optimizer.step")  # the closure's backward communicates
            result = self._step_with(closure, kwargs)
        self._steps += 1
        for partition in self._partitions:
            partition.gradients_used()
            partition.broadcast()
        for model in self._sharded_models():
            model.buffers.after_step()
        return result

    def _step_with(self, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        """The optimizer sees no placeholders. The closure, which is the script's code, does."""
        with ExitStack() as removed:

            def evaluate() -> Any:
                removed.close()
                loss = closure()
                removed.enter_context(without_placeholders(self._partitions))
                return loss

            removed.enter_context(without_placeholders(self._partitions))
            return super().step(evaluate, **kwargs)

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only an owner has the state for its weights. So if the method changes any, the owners send theirs out."""
        if self.job.mesh.world_size == 1:
            return method(*args, **kwargs)
        name = f"{type(self.optimizer).__name__}.{getattr(method, '__name__', 'method')}"
        result = self.share_changes(name, lambda: method(*args, **kwargs))
        return _SharedBlock(self, name, result) if isinstance(result, AbstractContextManager) else result

    def share_changes(self, name: str, action: Callable[[], Any]) -> Any:
        """Run `action`. The ranks meet only if it changes weights, so a harmless one may run on one rank alone."""
        parameters = [parameter for partition in self._partitions for parameter in partition.parameters]
        addresses = [parameter.data_ptr() for parameter in parameters]
        gradient_memory = memory_of(self.gradients())
        read: set[int] = set()
        written: set[int] = set()

        def observe(operation: str, taken: list[Tensor], changed: list[Tensor]) -> None:
            if operation not in ("zero_", "_foreach_zero_", "detach"):
                read.update(memory_of(taken))
            written.update(memory_of(changed))

        steps_before = self._steps
        weight_memory = memory_of(parameters)
        with without_placeholders(self._partitions), observing(observe):
            result = action()
        took_a_step = self._steps != steps_before
        was_replaced = addresses != [parameter.data_ptr() for parameter in parameters]
        if not (took_a_step or was_replaced or written & weight_memory):
            return result
        if read & gradient_memory and not took_a_step:
            raise refusal(NAME, f"run `{name}`: it moves weights by their gradients, and each rank has only some")
        self.job.channel.meet(f"{name}, which changes weights under {NAME!r},")
        for partition in self._partitions:
            partition.broadcast()
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for partition in self._partitions:
            partition.wait_for_sent()
        super().zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        if self.job.mesh.world_size == 1:
            return super().state_dict()
        raise MisconfigurationException(
            f"Under {NAME!r} each rank holds only part of the optimizer's state, so `state_dict()` has no whole to "
            "return. Save the optimizer itself on every rank, as in `save({'optimizer': optimizer}, path)`."
        )

    def state(self) -> dict[str, Any]:
        packed = self.optimizer.state_dict()
        owners = self._owners(packed)
        # Rank 0 speaks for the parameters without an owner.
        own = {
            index: entry
            for index, entry in packed["state"].items()
            if (owners.get(index) or 0) == self.job.mesh.data_index
        }
        entries = entries_of_all_ranks(own, self.job.channel)
        return packed | {"state": {index: entries[index] for index in (*owners, *entries) if index in entries}}

    def load_state(self, state: dict[str, Any]) -> None:
        owners = self._owners(state)
        kept = (None, self.job.mesh.data_index)
        own = {index: entry for index, entry in state["state"].items() if owners.get(index) in kept}
        super().load_state({**state, "state": own})
        _explain_missing_state(self.optimizer)

    def _sharded_models(self) -> list[ShardedModel]:
        return [model for model in self.models if isinstance(model, ShardedModel)]

    def _owners(self, packed: dict[str, Any]) -> dict[Any, int | None]:
        indices = [index for group in packed["param_groups"] for index in group["params"]]
        return dict(zip(indices, map(owner_of, self.parameters()), strict=False))

    def _assign_owners(self, candidates: list[Tensor], models: Iterable[ModelHandle]) -> None:
        """Give each parameter that trains an owner, for good. Another optimizer may have done so already."""
        ready = [parameter for parameter in candidates if parameter.requires_grad or parameter.grad is not None]
        if not ready:
            return
        homes = {key: model for model in models if isinstance(model, ShardedModel) for key in model.names}
        kinds: dict[tuple[ShardedModel | None, torch.dtype], list[Tensor]] = {}
        for parameter in ready:
            if partition_of(parameter) is None:
                kinds.setdefault((homes.get(id(parameter)), parameter.dtype), []).append(parameter)
        for (model, _), parameters in kinds.items():
            # Owners go by position, so a rank with another order would send its gradients to the wrong one.
            known = {} if model is None else model.names
            names = [known.get(id(parameter), f"parameter {index}") for index, parameter in enumerate(parameters)]
            check_same_optimizer(zip(names, parameters, strict=True), self.job)
            hooks = self._newcomers.hooks if model is None else model.hooks
            created = Partition(parameters, names, self.job, model, self.window, hooks.averaged)
            self._partitions.append(created)
            if model is not None:
                model.partitions.append(created)
        for parameter in ready:
            partition = partition_of(parameter)
            if partition is not None and partition not in self._partitions:
                self._partitions.append(partition)
            if owner_of(parameter) != self.job.mesh.data_index:
                self.optimizer.state.pop(parameter, None)
        _explain_missing_state(self.optimizer)
        assigned = set(map(id, ready))
        self._ownerless = [parameter for parameter in self._ownerless if id(parameter) not in assigned]


class _SharedBlock:
    """A method's context manager, such as one that swaps in averaged weights, changes them on the way in and out."""

    def __init__(self, optimizer: ShardedOptimizer, name: str, block: AbstractContextManager[Any]) -> None:
        self._optimizer = optimizer
        self._name = name
        self._block = block

    def __enter__(self) -> Any:
        return self._optimizer.share_changes(self._name, self._block.__enter__)

    def __exit__(self, *error: Any) -> Any:
        if error[0] is not None:  # the other ranks may not be coming
            return self._block.__exit__(*error)
        return self._optimizer.share_changes(self._name, lambda: self._block.__exit__(*error))


class _StateElsewhere(MisconfigurationException, KeyError):
    """Still a KeyError, for code that catches one."""

    __str__ = MisconfigurationException.__str__


class _Unowned(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise _StateElsewhere(
            f"Under {NAME!r} this parameter's {key!r} is on another rank. Read only the entries that `optimizer.state` "
            "has, or use `strategy='ddp'`."
        )


class _State(defaultdict[Tensor, Any]):
    def __missing__(self, parameter: Tensor) -> Any:
        partition = partition_of(parameter)
        is_here = partition is None or partition.owners[parameter] == partition.job.mesh.data_index
        self[parameter] = {} if is_here else _Unowned()
        return self[parameter]


def _explain_missing_state(optimizer: Optimizer) -> None:
    """Make `optimizer.state` tell a script that asks for another rank's part why it is not there."""
    has_inner = any(isinstance(value, Optimizer) for value in vars(optimizer).values())  # they may share the dict
    if type(optimizer.state) is defaultdict and not has_inner:
        optimizer.state = _State(dict, optimizer.state)
