"""The parallelism along the mesh's "shard" axis: FSDP2, which splits the rows of every weight over the ranks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lite.adapters.nn import parameter_table
from lite.adapters.patches import ignoring_warning
from lite.adapters.tensors import is_view
from lite.errors import MisconfigurationException
from lite.handles import Entry, plain_name
from lite.nested import map_leaves
from lite.runtime.job import Job
from lite.tensors.aliases import StaleViews, refuse_tying_by_data
from lite.tensors.pages import release_freed_memory

from ..common.gathering import refuse_renormalizing
from ..common.hooks import GradientHooks
from ..common.placeholders import drop_values
from ..common.replicas import copy_from_rank_zero
from ..common.sharding import refusal, refuse_sparse
from .adapter import FSDPUnit, Holder, spread_like
from .axes import GRADIENT_AXES, strategy_name
from .expert import SpreadExperts
from .layout import own_box
from .modules import layer_names, layers_in
from .no_shard import NoShardUnit, holders_of
from .output_weights import output_weights
from .parameters import Engine, ShardedParameter
from .references import Reference
from .sharded_tensor import USE_WHOLE_WEIGHTS, Shard, shard_patches
from .shared_memory import use_shared_memory
from .subjobs import job_along
from .tensor import Templates
from .unit import Unit
from .unused_parameters import UnusedParameters
from .wrapping import cut_into_units


@dataclass(frozen=True)
class ShardOptions:
    #: Whether a block's weights are freed between its forward and its backward.
    reshard_after_forward: bool
    cpu_offload: bool


def check_shardable(module: nn.Module, job: Job) -> None:
    strategy = strategy_name(job)
    refuse_sparse(module, strategy)
    refuse_renormalizing(module)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if isinstance(tensor, (DTensor, Reference)):
            raise refusal(strategy, f"shard {name} a second time, for another model. Set both up as one module")
        if tensor.is_meta:
            raise MisconfigurationException(
                f"{name} is on the meta device and has no values. Leave out `move_to_device=False`."
            )
    refuse_tying_by_data(module, job.device)


def apply_sharding(
    root: Entry,
    blocks: Collection[nn.Module],
    mesh: DeviceMesh,
    options: ShardOptions,
    split: Templates,
    experts: SpreadExperts | None,
    job: Job,
) -> dict[nn.Module, Engine]:
    """Shard rank 0's weights, with one unit at a time on the device. Return the units' engines, the root's last.

    Args:
        root: The module around the script's model.
        blocks: The layers that become units of their own.
        mesh: The "shard" axis, after the "replicate" axis if there is one.
        options: How the weights are kept.
        split: The weights that the tensor and expert axes split first.
        experts: Each of their layers is a unit too, on a mesh of its own.
        job: The job.
    """
    # The model itself is no block: the root's hooks serve all its methods, and a block's only `forward`.
    expert_layers = [] if experts is None else experts.layers
    inside_experts = layers_in(expert_layers)
    dense_blocks = [block for block in blocks if block is not root.module and block not in inside_experts]
    cut = cut_into_units(root, [*dense_blocks, *expert_layers])
    _refuse_unshardable(root.module, set(cut.whole).intersection(split))
    root.tied = nn.ParameterList(cut.tied)
    holders = holders_of(root)
    take_from_rank_zero([*cut.whole, *root.buffers()], job)
    for module, originals in cut.sharded.items():
        take_from_rank_zero(originals, job)
        parameters = [_own_part(original, split, holders) for original in originals]
        if experts is None or module not in expert_layers:
            shard_module(module, parameters, mesh, options, is_root=module is root)
        elif experts.axis.data_mesh is not None:
            shard_module(module, parameters, experts.axis.data_mesh, options, False, experts.axis.fsdp_placement)
        for original in originals:
            drop_values(original)
        del parameters
        release_freed_memory()
    use_shared_memory([module for module in cut.sharded if module not in expert_layers], job)
    unsharded = {layer: NoShardUnit(layer) for layer in expert_layers if not isinstance(layer, FSDPModule)}
    return {**unsharded, **engines_of([module for module in cut.sharded if module not in unsharded])}


def split_without_fsdp(root: Entry, split: Templates, job: Job) -> dict[nn.Module, Engine]:
    """In place of `apply_sharding`, where all ranks have the same samples."""
    holders = holders_of(root)
    for parameter in split:
        take_from_rank_zero([parameter], job)
        _own_part(parameter, split, holders)
        drop_values(parameter)
    take_from_rank_zero(
        [tensor for tensor in (*root.parameters(), *root.buffers()) if not isinstance(tensor, DTensor)], job
    )
    release_freed_memory()
    return {root: NoShardUnit(root)}


def shard_module(
    module: nn.Module,
    parameters: Collection[nn.Parameter],
    mesh: DeviceMesh,
    options: ShardOptions,
    is_root: bool,
    placement: Callable[[nn.Parameter], Any] | None = None,
) -> None:
    """Make `module` a unit with these of its parameters. `placement` says how one is split, if not by rows."""
    pins_memory = mesh.device_type == "cuda"
    fully_shard(
        module,
        mesh=mesh,
        reshard_after_forward=options.reshard_after_forward and not is_root,
        shard_placement_fn=placement,
        offload_policy=CPUOffloadPolicy(pin_memory=pins_memory) if options.cpu_offload else OffloadPolicy(),
        ignored_params=set(module.parameters()) - set(parameters),
    )


def engines_of(modules: Sequence[nn.Module]) -> dict[nn.Module, Engine]:
    """For the modules that `fully_shard` was applied to, the root last."""
    *blocks, root = modules
    for block in blocks:
        block.register_forward_hook(_without_views, prepend=True)  # before FSDP's
    FSDPUnit(root).become_root()
    for module in modules:
        _make_gathered_parameters(module)
    return {module: FSDPUnit(module) for module in modules}


def make_units(
    model: nn.Module,
    engines: dict[nn.Module, Engine],
    originals: Mapping[str, nn.Parameter],
    stale_views: StaleViews,
    job: Job,
) -> list[Unit]:
    """Take charge of a model that has been spread.

    Args:
        model: The script's model.
        engines: Those of its units, the root's last.
        originals: The parameters that it had before, by their plain names.
        stale_views: Those of the model.
        job: The job.
    """
    job.patches.hold(shard_patches)
    # The root does not need that hook: it stays gathered, and `finish_sync` gets its gradients.
    job.patches.hold(ignoring_warning(r"FSDP2-wrapped module \(FSDPEntry\) returned a view"))
    names = {id(shard): plain_name(name) for name, shard in model.named_parameters()}
    paths = layer_names(model)
    model_name = job.channel.order.name_model()
    *_, root = engines.values()
    hooks = GradientHooks(job.collectives())
    unused = UnusedParameters(job_along(job, *GRADIENT_AXES))
    units = []
    for module, engine in engines.items():
        parameters = []
        for record in engine.parameters:
            name = names[id(record.shard)]
            record.holders = [(layer, key) for layer, key in record.holders if layer in paths]  # not `root.tied`
            parameters.append(ShardedParameter(name, record, originals[name], engine, root, stale_views, job))
        unit_name = f"{paths[module]} of {model_name}" if paths.get(module) else model_name
        units.append(Unit(unit_name, module, engine, parameters, hooks, unused, job))
    units[-1].output_weights = output_weights(model, units[-1].parameters, job)
    _refuse_direct_calls(model, units[-1])
    _refuse_copies(model)
    return units


def _own_part(original: nn.Parameter, split: Templates, holders: Mapping[nn.Parameter, list[Holder]]) -> nn.Parameter:
    """Where the tensor axis splits a parameter, put this rank's part in its layers."""
    if original not in split:
        return original
    local = own_box(split[original]).of(original.detach()).clone(memory_format=torch.contiguous_format)
    part = nn.Parameter(spread_like(split[original], local), original.requires_grad)
    for layer, key in holders[original]:
        parameter_table(layer)[key] = part
    return part


def _refuse_unshardable(model: nn.Module, parameters: set[nn.Parameter]) -> None:
    for name, parameter in model.named_parameters():
        if parameter in parameters:
            raise MisconfigurationException(
                f"{name} is in `tensor_plan`, but FSDP cannot shard a {parameter.dtype} parameter beside the others of "
                "its unit. Give the trained parameters one dtype, or leave this layer out of the plan."
            )


def take_from_rank_zero(tensors: Sequence[Tensor], job: Job) -> None:
    """The other ranks start from new memory: they need not read their own values, which may lie in a file."""
    for tensor in tensors:
        if tensor.layout != torch.strided:  # a sparse buffer, whose size only its own rank knows
            tensor.data = tensor.to(job.device)
        elif job.mesh.rank == 0 or type(tensor) not in (Tensor, nn.Parameter):  # a subclass may keep an alias
            tensor.data = tensor.detach().to(job.device).contiguous()
        else:
            tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype, device=job.device)
    copy_from_rank_zero(tensors, job)


def _make_gathered_parameters(module: Any) -> None:
    """FSDP makes them at the first gather, which must not happen in inference mode."""
    module.unshard()
    module.reshard()
    release_freed_memory()


def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """An in-place operation on a view, such as a ReLU after a Linear, would drop FSDP's hook for the backward."""
    return map_leaves(_with_own_memory, output)


def _with_own_memory(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) and leaf.requires_grad and is_view(leaf) else leaf


def _refuse_direct_calls(model: nn.Module, root: Unit) -> None:
    """For the calls that `route_direct_calls` does not cover. Nothing gathers the root unit's weights for them."""
    keys = {layer: key for parameter in root.parameters for layer, key in parameter.record.holders}
    for path, layer in model.named_modules():
        if layer in keys:
            layer.register_forward_pre_hook(partial(_require_gathered, plain_name(path), keys[layer]))


def _require_gathered(path: str, key: str, layer: nn.Module, args: Any) -> None:
    if isinstance(parameter_table(layer).get(key), Shard):
        raise MisconfigurationException(
            f"{path or 'The original model'} was called directly, and its sharded weights are gathered only "
            "inside the methods of the model that `setup` returned. Make the call in one of those or inside "
            f"`whole_weights`, add the class {type(layer).__name__} to `auto_wrap_policy`, or use `strategy='ddp'`."
        )


def _refuse_copies(model: nn.Module) -> None:
    """`copy` and `pickle` look for these on the instance first."""
    for layer in model.modules():
        if any(isinstance(parameter, DTensor) for parameter in layer.parameters()):
            vars(layer).update(__deepcopy__=refuse_copy, __reduce_ex__=refuse_copy)


def refuse_copy(*_: Any) -> NoReturn:
    raise MisconfigurationException(
        "Each rank holds only part of the weights, so the model cannot be copied or pickled. "
        f"{USE_WHOLE_WEIGHTS} For the weights alone, call `full_state_dict(model)`."
    )
