"""The interface that strategies implement, and the table of their names."""

import copy
import importlib
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters.nn import parameter_table
from lite.errors import MisconfigurationException, choice_name, invalid_choice
from lite.fabric.members import StrategyMembers
from lite.handles import ModelHandle, OptimizerHandle
from lite.runtime.cluster import Cluster
from lite.runtime.job import Job
from lite.runtime.mesh import Axis, replicate_axis

START_METHODS = ("popen", "spawn", "fork")


class MicroBatches(Protocol):
    """The batches of a window and the script's `step`, for a strategy to run in its own order."""

    #: Stands for the code of `step`, and stays the same from one window to the next.
    code: object

    def __len__(self) -> int:
        """The number of batches, which is the same on all ranks."""

    @property
    def is_seeded(self) -> bool:
        """Whether `take` has seeded the random generators for its batch, alike on all ranks."""

    def initialize_models(self) -> None:
        """Give values to unset weights now. A model's first call would, but only if all ranks make it at one time."""

    def take(self) -> Any:
        """The next batch."""

    def loss_of(self, batch: Any) -> Tensor:
        """Call `step` on the batch that was taken last."""

    def backward(self, position: int, loss: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Run the backward of a batch, each once and in their order. Return its loss times its share of the window.

        Args:
            position: The batch's place in the window.
            loss: What `loss_of` gave for it.
            gradient: As in `Tensor.backward`, for a rank on which the batch does not end in a number.
        """


class Strategy(StrategyMembers):
    """The base class of strategies, which spread model and optimizer over the ranks and return a handle for each.

    Args:
        start_method: 'popen' (start the script again), 'spawn' or 'fork'. The default is 'popen', or 'fork' in a
            notebook.
        process_group_backend: The default is NCCL on CUDA and gloo elsewhere.
        timeout: Replaces the job's.
    """

    #: Whether there is one process per device; otherwise one process drives them all.
    multi_process = True
    #: Whether the engine needs a process group even in a job of one process.
    needs_group = False
    #: Whether the ranks run the same loop. If not, loaders are not sharded and each rank saves by itself.
    in_step = True
    #: Whether all ranks take the same steps and so keep the same weights, which the replica check then verifies.
    synchronous = False
    #: Whether `save` writes a folder of shards where the script does not say.
    saves_sharded = False
    start_method: str | None = None
    process_group_backend: str | None = None
    timeout: timedelta | None = None
    #: The job that this strategy serves. It is set when a LightningLite takes the strategy.
    job: Job

    def __init__(
        self,
        *,
        start_method: str | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        if start_method is not None:
            self.start_method = choice_name(start_method)
            if self.start_method not in START_METHODS:
                raise invalid_choice("start_method", start_method, START_METHODS)
        self.process_group_backend = process_group_backend
        self.timeout = timeout

    def choose_devices(self, requested: list[torch.device]) -> list[torch.device]:
        """This machine's devices, given those that `accelerator` and `devices` ask for."""
        return requested

    def validate(self) -> None:
        """Refuse a job that this strategy cannot run. Called before any process starts."""

    def data_shard(self, cluster: Cluster) -> tuple[int, int]:
        """Which share of the data this rank gets, and how many shares there are. Shares ascend with the rank."""
        return (cluster.global_rank, cluster.world_size) if self.in_step else (0, 1)

    def axes(self, cluster: Cluster) -> tuple[Axis, ...]:
        """How the ranks are arranged, from the outermost axis to the innermost. The default follows `data_shard`."""
        if not self.in_step:
            return (Axis("independent", cluster.world_size, splits_data=False, splits_weights=True),)
        _, shares = self.data_shard(cluster)
        if shares == cluster.world_size:
            return (replicate_axis(shares),)
        sharing = Axis("same_data", cluster.world_size // shares, splits_data=False, splits_weights=False)
        return replicate_axis(shares), sharing

    def describe_mesh(self) -> str:
        """The sizes above 1, as in "shard=4,tensor=2"."""
        return ",".join(f"{axis.name}={axis.size}" for axis in self.job.mesh.axes if axis.size > 1)

    def gradient_layout(self) -> str:
        """What must be equal, beside the class and the process count, for a checkpoint's pending gradients to fit."""
        return ""

    def for_one_process(self) -> "Strategy":
        """A copy for `lite check`'s run on one process. If `validate` refuses it there, that run uses no engine."""
        return copy.copy(self)

    def running(self) -> AbstractContextManager[Any]:
        """Surrounds the user's code on every rank, once the process group is up."""
        return nullcontext()

    @property
    def shards_weights(self) -> bool:
        """Whether `setup_model` spreads the weights over the ranks. Until then, `init_module` keeps them in files."""
        return False

    def init_module(self, empty_init: bool | None) -> AbstractContextManager[Any]:
        """Surrounds the construction of a model. With `empty_init`, the core skips the initializers inside it."""
        return nullcontext() if self.shards_weights else self.job.device

    def whole_weights(self, module: nn.Module) -> AbstractContextManager[Any]:
        """As `ModelHandle.whole_weights`, for a module that is not set up."""
        return nullcontext()

    def setup_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        """Spread out a module that already has the precision's dtype.

        Args:
            module: The script's model, uncompiled.
            move_to_device: As the script gave it to `setup`.
        """
        return ModelHandle(self.place(module, move_to_device), self.job)

    def setup_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        """Return the handle for `optimizer`. Its models are attached afterwards, and may be set up later."""
        return OptimizerHandle(optimizer, self.job)

    def place(self, module: nn.Module, move_to_device: bool) -> nn.Module:
        """Move `module` to this rank's device, if `move_to_device` says so. Tied weights stay tied."""
        if not move_to_device:
            return module
        uses = []
        for layer in module.modules():
            table = parameter_table(layer)
            uses += [(id(parameter), table, name) for name, parameter in table.items()]
        module.to(self.job.device)
        # A move to XLA makes a new parameter for each use of a tied one, so the first takes the place of the others.
        moved: dict[int, nn.Parameter | None] = {}
        for original_id, table, name in uses:
            table[name] = moved.setdefault(original_id, table[name])
        return module

    def backward(
        self, loss: Tensor, models: Sequence[ModelHandle], chosen: ModelHandle | None, *args: Any, **kwargs: Any
    ) -> None:
        """Run the backward pass, with each model's hooks around it.

        Args:
            loss: It carries the window's weight and the loss scale already.
            models: All that are set up.
            chosen: The one that the script named, if any.
            args: For `Tensor.backward`, as `kwargs` are.
        """
        for model in models:
            model.before_backward(loss)
        loss.backward(*args, **kwargs)
        for model in models:
            model.after_backward()

    def closure_loss(self, value: float) -> float:
        """The loss of this rank's samples.

        Args:
            value: What an optimizer's closure has returned on this rank.
        """
        return value

    def torch_clipping(
        self, function: Any, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run one of torch's clipping functions. A strategy whose gradients lie on different ranks steps in here.

        Args:
            function: Such as `torch.nn.utils.clip_grad_norm_`.
            original: Its own code.
            tensors: Its first argument: a tensor or a list.
            args: Its other arguments, as `kwargs` are.
        """
        return original(tensors, *args, **kwargs)

    def forward_backward(self, batches: MicroBatches) -> Tensor:
        """Run a window's passes. The mean of the ranks' results is the window's loss.

        Args:
            batches: Its batches, none of which has been taken.
        """
        parts = []
        for position in range(len(batches)):
            parts.append(batches.backward(position, batches.loss_of(batches.take())))
        return torch.stack(parts).sum()


def _built_in(name: str, **options: Any) -> Strategy:
    strategy: Strategy = getattr(importlib.import_module("lite.strategies"), name)(**options)
    return strategy


_ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "single_device": ("SingleDeviceStrategy", {}),
    "dp": ("DataParallelStrategy", {}),
    "ddp": ("DDPStrategy", {}),
    "ddp_spawn": ("DDPSpawnStrategy", {}),
    "ddp_fork": ("DDPStrategy", {"start_method": "fork"}),
    "ddp_notebook": ("DDPStrategy", {"start_method": "fork"}),
    "ddp_find_unused_parameters_true": ("DDPStrategy", {"find_unused_parameters": True}),
    "ddp_find_unused_parameters_false": ("DDPStrategy", {"find_unused_parameters": False}),
    "ddp_sharded": ("DDPShardedStrategy", {}),
    "ddp_sharded_spawn": ("DDPSpawnShardedStrategy", {}),
    "deepspeed": ("DeepSpeedStrategy", {"stage": 2}),
    "deepspeed_stage_1": ("DeepSpeedStrategy", {"stage": 1}),
    "deepspeed_stage_2": ("DeepSpeedStrategy", {"stage": 2}),
    "deepspeed_stage_3": ("DeepSpeedStrategy", {"stage": 3}),
    "deepspeed_stage_1_offload": ("DeepSpeedStrategy", {"stage": 1, "offload_optimizer": True}),
    "deepspeed_stage_2_offload": ("DeepSpeedStrategy", {"stage": 2, "offload_optimizer": True}),
    "deepspeed_stage_3_offload": (
        "DeepSpeedStrategy",
        {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
    ),
    "fsdp": ("FSDPStrategy", {}),
    "fsdp_cpu_offload": ("FSDPStrategy", {"cpu_offload": True}),
    "mesh": ("MeshStrategy", {}),
    "bmuf": ("BMUFStrategy", {}),
    "rpc": ("RPCStrategy", {}),
}
STRATEGIES: dict[str, Callable[[], Strategy]] = {
    name: partial(_built_in, class_name, **options) for name, (class_name, options) in _ROWS.items()
}


def register_strategy(name: str, factory: Callable[..., Strategy], **options: Any) -> None:
    """Make `strategy=name` mean `factory(**options)`.

    Args:
        name: It may not be one of Lite's own.
        factory: Usually a `Strategy` subclass.
        options: The keyword arguments for `factory`.
    """
    key = choice_name(name)
    if key in _ROWS or key == "auto":
        raise MisconfigurationException(f"The strategy name {key!r} is one of Lite's own. Choose another.")
    if not callable(factory):
        raise MisconfigurationException(f"`register_strategy` takes a Strategy subclass, but got {factory!r}.")
    STRATEGIES[key] = partial(factory, **options)


def make_strategy(name: object) -> Strategy:
    key = choice_name(name)
    if key in STRATEGIES:
        return STRATEGIES[key]()
    if key.startswith("mesh:"):
        return _built_in("MeshStrategy", **_mesh_sizes(key))
    raise invalid_choice("strategy", name, STRATEGIES)


def _mesh_sizes(name: str) -> dict[str, int]:
    """The sizes in a name such as "mesh:tensor=2,pipeline=2"."""
    sizes = {}
    for entry in name.removeprefix("mesh:").split(","):
        match = re.fullmatch(r"\s*(replicate|shard|tensor|pipeline|context|expert)\s*=\s*(-?\d+)\s*", entry)
        if match is None or match[1] in sizes:
            raise MisconfigurationException(
                f"`strategy={name!r}` cannot be read at {entry!r}. Give each of replicate, shard, tensor, pipeline, "
                "context and expert at most once, as in 'mesh:tensor=2,pipeline=2'."
            )
        sizes[match[1]] = int(match[2])
    return sizes
