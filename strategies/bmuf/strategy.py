"""`BMUFStrategy`."""

import math
from collections.abc import Iterable

from torch import nn
from torch.optim import LBFGS, Optimizer

from lite.errors import MisconfigurationException, check_count
from lite.handles import ModelHandle, OptimizerHandle
from lite.strategy import Strategy
from lite.train.registry import Registry

from ..common.replicas import broadcast_state, check_same_model, copy_from_rank_zero
from .merging import BufferMerger, differing
from .model import BMUFModel
from .optimizer import BlockSettings, BMUFOptimizer


class BMUFStrategy(Strategy):
    """Block momentum (Chen and Huo, 2016), for slow links: the ranks step alone, and merge weights once per block.

    docs/bmuf.md gives the formulas.

    Args:
        block_steps: The optimizer steps in a block.
        block_momentum: How much of the last block's update is repeated, from 0 to below 1. By default 1 - 1/ranks.
        block_lr: The factor on the ranks' mean progress in a block.
        nesterov: Whether the block momentum is Nesterov's.
        warmup_steps: The steps before the first block, in which gradients are averaged.
        sync: The names of buffers to copy from rank 0. Other floating-point buffers are averaged.
        start_method: How the ranks start: "popen", "spawn" or "fork".
        process_group_backend: By default NCCL for CUDA tensors and gloo for the rest.
    """

    def __init__(
        self,
        block_steps: int = 10,
        block_momentum: float | None = None,
        block_lr: float = 1.0,
        nesterov: bool = False,
        warmup_steps: int = 0,
        sync: Iterable[str] = (),
        *,
        start_method: str | None = None,
        process_group_backend: str | None = None,
    ) -> None:
        super().__init__(start_method=start_method, process_group_backend=process_group_backend)
        check_count("block_steps", block_steps)
        check_count("warmup_steps", warmup_steps, least=0)
        if block_momentum is not None and not (_is_number(block_momentum) and 0 <= block_momentum < 1):
            raise MisconfigurationException(f"`block_momentum={block_momentum!r}` must be at least 0 and below 1.")
        if not (_is_number(block_lr) and 0 < block_lr < math.inf):
            raise MisconfigurationException(f"`block_lr={block_lr!r}` must be a positive number.")
        if not isinstance(nesterov, bool):
            raise MisconfigurationException(f"`nesterov={nesterov!r}` must be True or False.")
        names = tuple(sync) if isinstance(sync, Iterable) and not isinstance(sync, str) else None
        if names is None or not all(isinstance(name, str) for name in names):
            raise MisconfigurationException(f"`sync={sync!r}` must list names of buffers, as in `['bn.running_mean']`.")
        self.block_steps = block_steps
        self.block_momentum = block_momentum
        self.block_lr = block_lr
        self.nesterov = nesterov
        self.warmup_steps = warmup_steps
        self.sync = names

    def validate(self) -> None:
        self._models: Registry[BMUFModel] = Registry()
        self._optimizers: Registry[BMUFOptimizer] = Registry()
        self._buffers = BufferMerger(self.sync, self.job)

    def setup_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        model = BMUFModel(self.place(module, move_to_device), self.job)
        check_same_model(model.module, self.job)
        broadcast_state(model.module, self.job)
        self._buffers.known_names.update(model.buffers())
        self._models.add(model)
        return model

    def setup_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        if isinstance(optimizer, LBFGS):
            raise MisconfigurationException(
                "LBFGS decides by its own gradients how often to call the closure, so under BMUF the ranks would fall "
                "out of step. Use another optimizer, or `strategy='ddp'`."
            )
        return BMUFOptimizer(optimizer, self.job, self._settings, self._buffers, self._optimizers)

    def synchronize(self) -> None:
        """End the current block now, so that all ranks hold the same model. Every rank calls this."""
        models = self._models.numbered()
        optimizers = self._optimizers.numbered()
        # The garbage collector frees a dropped model at a different moment on each rank.
        model_rows, optimizer_rows = zip(
            *self.job.channel.meet("synchronize", (set(models), set(optimizers))), strict=True
        )
        for number in sorted(set.intersection(*optimizer_rows)):
            optimizers[number].end_block()
        for number in sorted(set.intersection(*model_rows)):
            self._buffers.merge(models[number].buffers())
            # Weights that were loaded without their optimizer are each rank's own, and belong to no block.
            parameters = dict(models[number].module.named_parameters())
            copy_from_rank_zero(differing("synchronize", parameters, self.job).values(), self.job)

    def _settings(self) -> BlockSettings:
        momentum = 1 - 1 / self.job.mesh.data_count if self.block_momentum is None else self.block_momentum
        return BlockSettings(self.block_steps, momentum, self.block_lr, self.nesterov, self.warmup_steps)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
