"""`DDPStrategy`."""

import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lite.errors import invalid_choice
from lite.handles import ModelHandle, OptimizerHandle
from lite.strategy import Strategy
from lite.train.registry import Registry

from ..common.replicas import check_same_model
from .adapter import IGNORED
from .factory import DDPFactory
from .model import DDPModel
from .optimizer import ReplicatedOptimizer


class DDPStrategy(Strategy):
    """Every rank holds the whole model and optimizer, and the gradients are averaged in the backward.

    Args:
        start_method: How the ranks start: "popen", "spawn" or "fork".
        process_group_backend: By default NCCL for CUDA tensors and gloo for the rest.
        timeout: How long a rank may wait for the others. It replaces the job's.
        ddp_comm_hook: Reduces a bucket of gradients in place of the all-reduce, as in torch's `register_comm_hook`.
        ddp_comm_state: The hook's first argument. Its data is saved with the model.
        **kwargs: Passed to torch's `DistributedDataParallel`.
    """

    needs_group = True
    synchronous = True
    _model_class = DDPModel

    def __init__(
        self,
        *,
        start_method: str | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_state: object = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(start_method=start_method, process_group_backend=process_group_backend, timeout=timeout)
        known = list(inspect.signature(DistributedDataParallel).parameters)[1:]
        for name in kwargs.keys() - known:
            raise invalid_choice("DDPStrategy keyword", name, known)
        self.comm_hook = ddp_comm_hook
        self.comm_state = ddp_comm_state
        self.ddp_kwargs = kwargs
        self._forget_job()

    def validate(self) -> None:
        self._forget_job()

    def _forget_job(self) -> None:
        self._factory: DDPFactory | None = None
        self._ddp_models: Registry[DDPModel] = Registry()
        self._ddp_optimizers: Registry[ReplicatedOptimizer] = Registry()

    def setup_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        module = self.place(module, move_to_device)
        ignored = self._ignored_names(module)
        sends_buffers = self.ddp_kwargs.get("broadcast_buffers") is not False and self.ddp_kwargs.get("init_sync", True)
        check_same_model(module, self.job, ignored if sends_buffers else dict(module.named_buffers()))
        if self._factory is None:
            self._factory = DDPFactory(self.job, self.ddp_kwargs, self.comm_hook, self.comm_state)
        return self._model_class(module, self.job, self._factory, self._ddp_models, ignored)

    def _ignored_names(self, module: nn.Module) -> list[str]:
        return list(getattr(module, IGNORED, ()))

    def setup_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        handle = ReplicatedOptimizer(optimizer, self.job, self._ddp_models)
        self._ddp_optimizers.add(handle)
        return handle

    def backward(
        self, loss: Tensor, models: Sequence[ModelHandle], chosen: ModelHandle | None, *args: Any, **kwargs: Any
    ) -> None:
        for model in models:
            assert isinstance(model, DDPModel)
            model.follow_changes(loss)
            if model.finds_unused_parameters:
                loss = model.hooks.reaching_the_same_hooks(loss)
        super().backward(loss, models, chosen, *args, **kwargs)
        # Newest first, since one that the script has dropped is collected at a different moment on each rank.
        for optimizer in reversed(self._ddp_optimizers.alive()):
            optimizer.after_backward()


class DDPSpawnStrategy(DDPStrategy):
    """`DDPStrategy` with `start_method="spawn"`."""

    start_method = "spawn"
