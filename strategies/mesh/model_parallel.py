"""Fabric's strategy for scripts that spread the model themselves."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from lite.errors import MisconfigurationException
from lite.handles import Entry, plain_name, uncompiled
from lite.pieces import Piece
from lite.runtime.cluster import Cluster
from lite.runtime.job import Job
from lite.runtime.mesh import Axis
from lite.train.unset_weights import is_marked

from ..common.placeholders import drop_values
from ..common.replicas import copy_from_rank_zero
from .adapter import hook_tables, sharded_modules
from .axes import arrange, check_sizes, fit_sizes
from .expert import ExpertPlan
from .no_shard import NoShardUnit
from .parameters import Engine
from .sharding import engines_of, shard_module
from .strategy import MeshStrategy
from .subjobs import job_along
from .tensor import ModelCopy, ModelTrial, TensorAxis
from .wrapping import shardable


class ModelParallelStrategy(MeshStrategy):
    """The script's function applies torch's `parallelize_module` and `fully_shard`, and Lite runs what it has built.

    Args:
        parallelize_fn: Called in `setup` with the model and a `DeviceMesh` whose axes are "data_parallel" and
            "tensor_parallel". It returns the model. Weights that it leaves out of `fully_shard` form one more unit.
        data_parallel_size: The number of ranks with different samples. "auto" is the number of machines.
        tensor_parallel_size: The number of ranks that share their samples. "auto" is the number on one machine.
            If only one of the sizes is "auto", it is what the other leaves.
        save_distributed_checkpoint: Whether `save` writes a folder of shards where the script does not say.
        process_group_backend: By default NCCL on CUDA, and gloo elsewhere.
        timeout: Replaces the job's.
        start_method: "popen", "spawn" or "fork".
    """

    def __init__(
        self,
        parallelize_fn: Callable[[Any, DeviceMesh], Any],
        data_parallel_size: int | str = "auto",
        tensor_parallel_size: int | str = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        *,
        start_method: str | None = None,
    ) -> None:
        super().__init__(start_method=start_method, process_group_backend=process_group_backend, timeout=timeout)
        if not callable(parallelize_fn):
            raise MisconfigurationException(
                f"`parallelize_fn={parallelize_fn!r}` must be a function of model and mesh."
            )
        given = {"data_parallel_size": data_parallel_size, "tensor_parallel_size": tensor_parallel_size}
        self.fabric_sizes: dict[str, Any] = {name: -1 if size == "auto" else size for name, size in given.items()}
        check_sizes(self.fabric_sizes)
        self.parallelize_fn = parallelize_fn
        self.saves_sharded = save_distributed_checkpoint

    def axes(self, cluster: Cluster) -> tuple[Axis, ...]:
        sizes = dict(self.fabric_sizes)
        if set(sizes.values()) == {-1}:
            sizes["data_parallel_size"] = cluster.num_nodes
        data, tensor = fit_sizes(sizes, cluster.world_size).values()
        return arrange({"shard": data, "tensor": tensor})

    @property
    def device_mesh(self) -> DeviceMesh:
        """What `parallelize_fn` gets. All ranks ask for it together the first time."""
        if not self.job.launched:
            raise MisconfigurationException(
                "The device mesh exists only once the processes run. Call `.launch()` first."
            )
        return self._connected().fabric_mesh

    def _plan_for(self, module: nn.Module) -> None:
        """The function takes the place of a plan."""

    def _experts_of(self, module: nn.Module) -> ExpertPlan:
        return {}

    def _parallelize(
        self, module: nn.Module, tensor: object, expert_plan: object, sequences: object
    ) -> tuple[dict[nn.Module, Engine], ModelTrial | None]:
        job = self.job
        originals = set(module.parameters())
        _start_alike(module, job)
        whole = ModelCopy(module) if job.mesh.size("tensor") > 1 else None
        own_hooks = _hook_keys(module)
        self._run_function(module)
        trial = None if whole is None else self._trial(module, whole, _hook_keys(module) - own_hooks)

        engines = self._engines(Entry(module, job))
        for original in originals.difference(module.parameters()):
            drop_values(original)
        return engines, trial

    def _run_function(self, module: nn.Module) -> None:
        outline = _outline(module)
        result = self.parallelize_fn(module, self.device_mesh)
        if result is not module and uncompiled(result) is module:
            module.compile()
        elif result is not module:
            raise MisconfigurationException(
                f"`parallelize_fn` must change the model in place and return it, but it gave {type(result).__name__}."
            )
        changed = sorted(name for name, _ in set(outline.items()) ^ set(_outline(module).items()))
        if changed:
            raise MisconfigurationException(
                f"`parallelize_fn` has added, removed, resized or untied the parameter {changed[0]}. Make such changes "
                "before `setup`. torch's styles untie weights, so tie them again after `parallelize_module`."
            )

    def _trial(self, module: nn.Module, whole: ModelCopy, new_hooks: set[int]) -> ModelTrial | None:
        placements = _tensor_placements(module)
        if not placements:
            return None
        axis = TensorAxis(self.device_mesh["tensor_parallel"], job_along(self.job, "tensor"))
        trial = ModelTrial(whole, ModelCopy(module, new_hooks), placements, axis, "`parallelize_fn`")
        trial.take_over_dropout(module)
        return trial

    def _engines(self, root: Entry) -> dict[nn.Module, Engine]:
        """Those of the function's units, and one for a root around them, so that every method of the model gathers."""
        blocks = sharded_modules(root)
        inside = {parameter for block in blocks for parameter in block.parameters()}
        outside = [parameter for parameter in root.parameters() if parameter not in inside]
        for tensor in (*root.parameters(), *root.buffers()):
            if not isinstance(tensor, DTensor):
                tensor.data = tensor.to(self.job.device)
        if not blocks and self.job.mesh.size("shard") == 1:
            return {root: NoShardUnit(root)}
        shard_module(root, shardable(outside), self.device_mesh["data_parallel"], self._shard_options(), is_root=True)
        return engines_of([*blocks, root])


def _outline(module: nn.Module) -> dict[str, torch.Size]:
    return {plain_name(name): parameter.shape for name, parameter in module.named_parameters()}


def _hook_keys(module: nn.Module) -> set[int]:
    """Of all hooks but FSDP's, which a copy with plain weights cannot use."""
    hooks = [entry for layer in module.modules() for table in hook_tables(layer) for entry in table.items()]
    fsdps = {key for key, hook in hooks if getattr(hook, "__module__", "").startswith(fsdp.__name__)}
    return {key for key, _ in hooks} - fsdps  # a key is also in the table that says whether its hook takes keywords


def _tensor_placements(module: nn.Module) -> dict[str, Placement]:
    """How the function has laid weights along the tensor axis, by their names."""
    placements = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        axes = (weight.device_mesh.mesh_dim_names or ()) if isinstance(weight, DTensor) else ()
        if isinstance(weight, DTensor) and "tensor_parallel" in axes:
            placements[plain_name(name)] = weight.placements[axes.index("tensor_parallel")]
    return placements


def _start_alike(module: nn.Module, job: Job) -> None:
    """Give all ranks rank 0's values, with one tensor at a time on the device. Unset weights have none to give."""
    tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.layout == torch.strided]
    unset = [isinstance(tensor, nn.Parameter) and is_marked(Piece.all_of(tensor)) for tensor in tensors]
    for tensor, *on_ranks in zip(tensors, *job.channel.meet("setup", unset), strict=True):
        if not all(on_ranks):
            values = tensor.detach().to(job.device)
            copy_from_rank_zero([values], job)
            tensor.data.copy_(values)
