"""The strategy itself."""

import gc
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters.tensors import never_compiled
from lite.errors import MisconfigurationException, MisconfigurationValueError
from lite.handles import ModelHandle, OptimizerHandle
from lite.runtime.cluster import Cluster
from lite.runtime.mesh import Axis, replicate_axis, shard_axis
from lite.strategy import Strategy
from lite.tensors.aliases import refuse_tying_by_data
from lite.train.registry import Registry

from ..common.placeholders import guarded_data_assignment
from ..common.replicas import broadcast_state, check_same_model, copy_from_rank_zero
from . import adapter
from .config import ZERO, check, for_engine, merge
from .model import DeepSpeedModel
from .optimizer import DeepSpeedOptimizer
from .parameters import is_trained
from .partitioned_model import PartitionedModel
from .runtime import check_zero_section, return_freed_memory

#: From this many elements on, a stage 3 model's memory is worth the cost of fresh pages.
_LARGE = 1 << 23


class DeepSpeedStrategy(Strategy):
    """ZeRO partitions the optimizer's state (stage 1), the gradients too (2, the default), and the weights too (3).

    Args:
        stage: 1, 2 or 3.
        offload_optimizer: Keep the optimizer's state in host memory, and step there.
        offload_parameters: Keep the weights in host memory. It needs stage 3.
        logging_batch_size_per_gpu: The batch size in DeepSpeed's own logs. It does not affect training.
        config: DeepSpeed's own config, as a dict or the path of a JSON file.
        start_method: "popen", "spawn" or "fork".
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        **options: Keys of the config's `zero_optimization`, and a few more. docs/deepspeed.md lists them.
    """

    needs_group = True
    synchronous = True

    def __init__(
        self,
        *,
        stage: int | None = None,
        offload_optimizer: bool | None = None,
        offload_parameters: bool | None = None,
        logging_batch_size_per_gpu: int | str | None = None,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        start_method: str | None = None,
        process_group_backend: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(start_method=start_method, process_group_backend=process_group_backend)
        options |= {
            "stage": stage,
            "offload_optimizer": offload_optimizer,
            "offload_parameters": offload_parameters,
            "logging_batch_size_per_gpu": logging_batch_size_per_gpu,
        }
        #: The user's config with the keywords merged in.
        self.config = merge(config, options)
        self._models: Registry[DeepSpeedModel] = Registry()

    @property
    def stage(self) -> int:
        """1, 2 or 3."""
        return int(self.config[ZERO]["stage"])

    def validate(self) -> None:
        check(self.config, self.job)
        # This imports the package in the launching process, once for all forked ranks.
        check_zero_section(for_engine(self.config, self.job, 0)[ZERO], self.job.device)

    def axes(self, cluster: Cluster) -> tuple[Axis, ...]:
        make_axis = shard_axis if self.stage == 3 else replicate_axis
        return (make_axis(cluster.world_size),)

    def engine_config(self, module: nn.Module) -> dict[str, Any]:
        """The config that an engine gets.

        Args:
            module: The model. Sizes that the script leaves unset follow its number of elements.
        """
        return for_engine(self.config, self.job, _count_elements(module))

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    def setup_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        """The engine needs the model on its device, whatever `move_to_device` says."""
        self.job.patches.hold(guarded_data_assignment)
        if any(model.trained is not None for model in self._models):
            gc.collect()  # so that all ranks find the same optimizers dropped
            for model in self._models:
                model.free_unused_engine()
        model = self._make_handle(module)
        self._models.add(model)
        return model

    def _make_handle(self, module: nn.Module) -> DeepSpeedModel:
        job = self.job
        parameters = list(module.parameters())
        check_same_model(module, job)
        if any(map(is_trained, parameters)) or any(map(adapter.has_engine, module.modules())):
            raise MisconfigurationException(
                "This model shares parameters with one that DeepSpeed runs already. Put both in one module and set "
                "that up, or use `strategy='ddp'`."
            )
        refuse_tying_by_data(module, job.device)
        if self.stage < 3 or not parameters:
            if any(map(adapter.is_partitioned, parameters)):
                raise MisconfigurationException("This model was partitioned by stage 3. Build a new one.")
            broadcast_state(module.to(job.device), job)
            return DeepSpeedModel(module, job, self.engine_config)
        self._place_buffers(module)
        if job.device.type == "cpu" and _count_elements(module) >= _LARGE:
            return_freed_memory()
        return PartitionedModel(module, job, self.engine_config)

    def _place_buffers(self, module: nn.Module) -> None:
        """The engine moves and broadcasts the parameters one by one, since together they may not fit."""
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self.job.device).contiguous()
        copy_from_rank_zero(module.buffers(), self.job)

    def setup_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        return DeepSpeedOptimizer(optimizer, self.job, self.config)

    @never_compiled
    def backward(
        self, loss: Tensor, models: Sequence[ModelHandle], chosen: ModelHandle | None, *args: Any, **kwargs: Any
    ) -> None:
        own_models = [model for model in models if isinstance(model, DeepSpeedModel)]
        if chosen is None and sum(model.is_in_training for model in own_models) > 1:
            raise MisconfigurationValueError(
                "When using multiple models with DeepSpeed, please provide the model used to perform the "
                "optimization: `backward(loss, model=model)`."
            )
        # After the loss's gradient, `backward` takes these two flags.
        retains_graph = any(args[1:3]) or bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
        with ExitStack() as stack:
            for model in own_models:
                stack.enter_context(model.around_backward(loss, retains_graph))
            super().backward(loss, models, chosen, *args, **kwargs)


def _count_elements(module: nn.Module) -> int:
    return sum(adapter.full_shape(parameter).numel() for parameter in module.parameters())
