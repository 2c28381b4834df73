"""The step of an optimizer that every rank runs whole."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from lite.adapters.tensors import in_backward
from lite.handles import OptimizerHandle
from lite.runtime.job import Job
from lite.train.registry import Registry

from ..common.optimizer_methods import call_with_reduced_gradients
from ..common.replicas import ExtraParameters, local_gradients
from .model import DDPModel


class ReplicatedOptimizer(OptimizerHandle):
    """Also keeps in step the parameters that DDP does not know, such as those of no model.

    Args:
        optimizer: The script's own optimizer.
        job: The run that it belongs to.
        all_models: All of the job's models, whether or not they have parameters in this optimizer.
    """

    def __init__(self, optimizer: Optimizer, job: Job, all_models: Registry[DDPModel]) -> None:
        super().__init__(optimizer, job)
        self._all_models = all_models
        self._extra = ExtraParameters(job)
        self._communicates = job.mesh.world_size > 1

    @property
    def exchanges_in_step(self) -> bool:  # type: ignore[override]
        if not self._communicates:
            return False
        for model in self._ddp_models():
            if model.has_local_gradients:
                return True
        return bool(self._extra.parameters and local_gradients(self._extra.parameters))

    def after_linking(self) -> None:
        taken = set[int]().union(*(model.trained.keys() | model.ignored for model in self._all_models))
        self._extra.update(self, lambda parameter: id(parameter) not in taken)

    def after_backward(self) -> None:
        """Average at once, so that a script which reads or clips the gradients sees those of the whole batch."""
        if self._extra.parameters and not self.window.continues and all(model.syncs for model in self.models):
            self._extra.average()

    def before_clipping(self, parameters: list[Tensor]) -> None:
        extra = set(map(id, self._extra.parameters.values()))
        if extra and any(id(parameter) in extra for parameter in parameters):
            self._extra.average()

    def finish_sync(self) -> None:
        if in_backward():
            for model in self._ddp_models():
                model.finish_sync_of(self.parameters())
        else:
            super().finish_sync()
        self._extra.average()

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        result = super().step(closure, **kwargs)
        for model in self._ddp_models():
            model.buffers.after_step()
        return result

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.exchanges_in_step:
            return call_with_reduced_gradients(self, partial(method, *args, **kwargs))
        return method(*args, **kwargs)

    def private_state(self) -> dict[str, Any]:
        """Where the ranks' weights differ on purpose, so does their state. The checkpoint's plain one is rank 0's."""
        differs = any(model.own_parameters() for model in self._ddp_models())
        return {"optimizer": self.state()} if differs and self.job.mesh.rank > 0 else {}

    def load_private_state(self, state: dict[str, Any]) -> None:
        if "optimizer" in state:
            self.load_state(state["optimizer"])

    def _ddp_models(self) -> list[DDPModel]:
        return cast(list[DDPModel], self.models)
