"""Counting an optimizer's steps into blocks, and merging its parameters at the end of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lite.errors import MisconfigurationException
from lite.handles import OptimizerHandle
from lite.runtime.job import Job
from lite.train.registry import Registry

from ..common.hooks import GradientHooks
from ..common.optimizer_methods import call_with_reduced_gradients
from ..common.replicas import average_gradients, by_position, copy_from_rank_zero
from .merging import BufferMerger, differing
from .model import BMUFModel


@dataclass(frozen=True)
class BlockSettings:
    steps: int
    momentum: float
    lr: float
    nesterov: bool
    warmup_steps: int


class BMUFOptimizer(OptimizerHandle):
    """Each optimizer counts its own blocks and merges its own parameters, which it knows by their index.

    Every collective here begins with a meeting of its own, so the core need not hold one before each step.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        job: Job,
        settings: Callable[[], BlockSettings],
        buffers: BufferMerger,
        optimizers: "Registry[BMUFOptimizer]",
    ) -> None:
        super().__init__(optimizer, job)
        self._settings = settings  # a script may change the strategy's attributes between blocks
        self._buffers = buffers
        self._optimizers = optimizers
        self._steps = 0
        self._hooks = GradientHooks(job.collectives())
        self._hooks.expects_backward = True
        self._restart()
        optimizers.add(self)

    def _restart(self) -> None:
        self._position = 0  # steps since the last merge
        self._shared: dict[int, Tensor] = {}  # W
        self._velocity: dict[int, Tensor] = {}  # V
        self._trained: set[int] = set()  # the parameters that were not frozen throughout this block
        self._loads = self._count_loads()

    def _bmuf_models(self) -> list[BMUFModel]:
        return [model for model in self.models if isinstance(model, BMUFModel)]

    def _count_loads(self) -> int:
        return sum(model.loads for model in self._bmuf_models())

    def _follow_changes(self) -> None:
        """Loaded or resized weights are a new start, not a step that block momentum should repeat."""
        if self._loads != self._count_loads():
            self._restart()
        parameters = self.parameters()
        for index in list(self._shared):
            if index >= len(parameters) or parameters[index].shape != self._shared[index].shape:
                del self._shared[index]
                self._velocity.pop(index, None)
                self._trained.discard(index)

    # Warm-up

    @property
    def _warming_up(self) -> bool:
        return self._steps < self._settings().warmup_steps and not self._position

    def after_linking(self) -> None:
        """Gradient hooks see the mean only for as long as the gradients are averaged."""
        self._hooks.watch(by_position(self.parameters()) if self._warming_up else {})

    def finish_sync(self) -> None:
        if not self._warming_up or self.job.mesh.world_size == 1:
            return
        parameters = self.parameters()
        own = {
            index: parameter.grad.sparse_dim()
            for index, parameter in enumerate(parameters)
            if parameter.grad is not None
        }
        sparse_dims: dict[int, int] = {}
        for row in self.job.channel.meet("BMUF's warm-up", own):
            sparse_dims.update(row)
        for index in sparse_dims:  # a rank may not have used every parameter that the others have
            gradient = parameters[index].grad
            parameters[index].grad = torch.zeros_like(parameters[index]) if gradient is None else gradient.to_dense()
        average_gradients({f"parameter {index}": parameters[index] for index in sparse_dims}, self.job)
        for index, dims in sparse_dims.items():
            gradient = parameters[index].grad
            if dims and gradient is not None:
                parameters[index].grad = gradient.to_sparse(dims)

    def before_clipping(self, parameters: list[Tensor]) -> None:
        if self._warming_up and set(map(id, parameters)) & set(map(id, self.parameters())):
            self.finish_sync()

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._warming_up:
            return call_with_reduced_gradients(self, partial(method, *args, **kwargs))
        return method(*args, **kwargs)

    # Blocks

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        self._follow_changes()
        trained = {
            index: parameter
            for index, parameter in enumerate(self.parameters())
            if parameter.requires_grad or parameter.grad is not None
        }
        new = {index: parameter for index, parameter in trained.items() if index not in self._shared}
        if new:
            self._adopt(new)
        result = super().step(closure, **kwargs)
        if self._warming_up:
            for index, parameter in trained.items():
                self._shared[index].copy_(parameter.detach())
        else:
            self._position += 1
            self._trained.update(trained)
        self._steps += 1
        if self._steps == self._settings().warmup_steps:
            self.after_linking()
        if self._position >= self._settings().steps:
            self.end_block()
        if self._position == 0:
            for model in self._bmuf_models():
                self._buffers.merge(model.buffers())
        return result

    def _adopt(self, parameters: dict[int, Tensor]) -> None:
        """W is taken at a parameter's first step, so that whatever the script did to it after `setup` counts."""
        for other in self._optimizers:
            other.release(set(map(id, parameters.values())))
        copy_from_rank_zero(differing("the first BMUF step", parameters, self.job).values(), self.job)
        self._shared.update({index: parameter.detach().clone() for index, parameter in parameters.items()})

    def release(self, parameter_ids: set[int]) -> None:
        """Another optimizer is about to step these."""
        self._follow_changes()
        for index, parameter in enumerate(self.parameters()):
            if id(parameter) not in parameter_ids:
                continue
            if index in self._trained:
                raise MisconfigurationException(
                    "Under BMUF, two optimizers cannot step the same parameter within one block. Give each its own "
                    "parameters, or call `lite.strategy.synchronize()` before changing from one to the other."
                )
            self._shared.pop(index, None)

    @torch.no_grad()
    def end_block(self) -> None:
        self._follow_changes()
        if self._position == 0:
            return
        settings = self._settings()
        parameters = self.parameters()
        shared = {index: _widened(self._shared[index]) for index in self._trained}
        own_gains = {index: _widened(parameters[index]) - start for index, start in shared.items()}
        velocity = {}
        for index, mean_gain in self.job.collectives().all_reduce(own_gains).items():
            gain = mean_gain.to(parameters[index].device)
            old = self._velocity[index] if index in self._velocity else torch.zeros_like(gain)
            new = settings.momentum * old + settings.lr * gain
            update = new - settings.momentum * (new - old) if settings.nesterov else new
            parameters[index].copy_(shared[index] + update)
            velocity[index] = new
        self._shared = {index: self._shared[index].copy_(parameters[index]) for index in self._trained}
        self._velocity = velocity
        self._position = 0
        self._trained = set()

    # State

    def private_state(self) -> dict[str, Any]:
        """W and V are the same everywhere, so rank 0 alone keeps them. Its optimizer's state is the plain one."""
        self._follow_changes()
        block = {"steps": self._steps, "position": self._position, "trained": sorted(self._trained)}
        if self.job.mesh.data_index > 0:
            return block | {"optimizer": self.state(), "shared": list(self._shared), "velocity": list(self._velocity)}
        return block | {"shared": dict(self._shared), "velocity": dict(self._velocity)}

    def load_private_state(self, state: dict[str, Any]) -> None:
        self._restart()
        self._steps = state.get("steps", 0)
        self._position = state.get("position", 0)
        self.after_linking()
        if not state:
            return
        if "optimizer" in state:
            self.load_state(state["optimizer"])
        self._trained = set(state["trained"])
        parameters = self.parameters()
        self._shared = {index: torch.empty_like(parameters[index]) for index in sorted(state["shared"])}
        self._velocity = {index: _widened(torch.empty_like(parameters[index])) for index in sorted(state["velocity"])}
        for name, tensors in (("shared", self._shared), ("velocity", self._velocity)):
            if self.job.mesh.data_index == 0:
                for index, tensor in tensors.items():
                    tensor.copy_(state[name][index])
            copy_from_rank_zero(tensors.values(), self.job)


def _widened(tensor: Tensor) -> Tensor:
    """Half precision would lose a block's small differences."""
    return tensor.float() if tensor.itemsize < 4 else tensor
