"""`DDPShardedStrategy`."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lite.errors import import_extra
from lite.handles import ModelHandle, OptimizerHandle
from lite.integrations.torchao import is_low_bit_optimizer
from lite.strategy import Strategy

from ..common.placeholders import guarded_data_assignment
from ..common.probe import StepScope, step_fits
from ..common.replicas import broadcast_state, check_same_model
from ..common.sharding import refusal, refuse_sparse
from .clipping import clip_norm
from .model import ShardedModel
from .optimizer import ShardedOptimizer
from .partition import NAME


class DDPShardedStrategy(Strategy):
    """Every rank holds the whole weights. A parameter's gradient and optimizer state are on one rank, its owner.

    The engine is fairscale's OSS and ShardedDataParallel.

    Args:
        start_method: How the ranks start: "popen", "spawn" or "fork".
        process_group_backend: By default NCCL for CUDA tensors and gloo for the rest.
        timeout: How long a rank may wait for the others. It replaces the job's.
    """

    needs_group = True
    synchronous = True

    def validate(self) -> None:
        import_extra("fairscale", "fairscale")  # here, so that forked ranks inherit it

    def setup_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        module = self.place(module, move_to_device)
        check_same_model(module, self.job)
        refuse_sparse(module, NAME)
        broadcast_state(module, self.job)
        return ShardedModel(module, self.job)

    def setup_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        if is_low_bit_optimizer(optimizer):
            raise refusal(NAME, f"save the quantized state of torchao's {type(optimizer).__name__}")
        if not step_fits(optimizer, StepScope.TENSOR, self.job, NAME):
            name = type(optimizer).__name__
            raise refusal(NAME, f"run {name}: its step needs all gradients at once, and each rank has only some")
        self.job.patches.hold(guarded_data_assignment)
        return ShardedOptimizer(optimizer, self.job)

    def torch_clipping(
        self, function: Any, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if function is nn.utils.clip_grad.clip_grad_norm_:
            return clip_norm(self.job, original, tensors, *args, **kwargs)
        return original(tensors, *args, **kwargs)  # by value, each owner clips its own


class DDPSpawnShardedStrategy(DDPShardedStrategy):
    """`DDPShardedStrategy` with `start_method="spawn"`."""

    start_method = "spawn"
