"""Every private name of DeepSpeed that Lite uses, and every patch. The other files speak only this vocabulary."""

import importlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters import PrivateNames
from lite.adapters.patches import patched
from lite.adapters.storage import weak_storage
from lite.adapters.tensors import never_compiled, without_subclass_overrides

from ..common.adapter import hook_tables
from ..common.gathering import EngineHooks

_OFFLOAD = "deepspeed.runtime.zero.parameter_offload"
_LINEAR = "deepspeed.runtime.zero.linear"
_REDUCE_STAGE_3_BUCKET = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
_TRACE_MODE = "_PartitionedParameterCoordinator__trace_mode"
#: How stage 3's hooks on the layers reach the parameters.
_COORDINATOR_CALLS = ("reset_step", "trace_prologue", "fetch_sub_module", "release_sub_module", "release_and_reset_all")
#: What the engine imports on first use.
_LATE_IMPORTS = (
    "deepspeed.runtime.zero.stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.module_inject.auto_ep_comm",
    "deepspeed.compile.z3_eager_fallback",
    "deepspeed.runtime.quantization.config",
)
#: What stage 3 sets on each layer.
_LAYER_ATTRIBUTES = (
    *("ds_id", "ds_recompute_parameters", "ds_grads_remaining", "ds_external_parameters", "all_parameters"),
    *("_original_parameters", "_external_params", "pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"),
)
#: What the stages set on a parameter, besides the names that start with "ds_".
_PARAMETER_ATTRIBUTES = {
    *("all_gather", "all_gather_coalesced", "partition", "partition_gradients", "reduce_gradients_at_owner", "item"),
    *("aligned_size", "padding_size", "partition_numel", "convert_to_zero_parameters", "nvme_swapper"),
    *("is_external_param", "_z3_optimizer", "_zero_optimizer", "_hp_mapping", "_dp_group", "_index_in_param_group"),
    *("get_full_hp_param", "get_full_hp_grad", "set_full_hp_param", "set_full_hp_grad"),
    *("grad_accum", "param_idx_in_group", "group_id", "cpu_data", "load_hp_checkpoint_state"),
}
#: Stage 3 sets this attribute of a parameter whenever its values come or go.
STATUS = "ds_status"
_PIN = -1  # counts as a layer that is using the parameter; the engine numbers its own from 0

_USED_ATTRIBUTES = {
    "deepspeed.runtime.engine.DeepSpeedEngine": ("allreduce_gradients", "_forward_epilogue", "zero_use_cpu_optimizer"),
    "deepspeed.utils.z3_leaf_module:set_z3_leaf_module": ("_z3_leaf",),
    "deepspeed.runtime.zero.utils": ("LOCAL_RANK",),
    "deepspeed.runtime.zero.partition_parameters.Init": (
        *("_zero_init_param", "_all_gather", "_partition", "all_gather", "partition", STATUS, "ds_tensor", "ds_shape"),
        *("ds_numel", "ds_zero_partition_rank", "ds_active_sub_modules"),
    ),
    f"{_OFFLOAD}.DeepSpeedZeRoOffload": (
        *("ds_inflight_param_registry", "ds_z3_leaf_module", "pre_bwd_fn", "post_bwd_fn", "_external_params"),
    ),
    f"{_OFFLOAD}.ZeROOrderedDict": ("_in_forward",),
    "deepspeed.runtime.zero.partitioned_param_coordinator.PartitionedParameterCoordinator": (
        *(*_COORDINATOR_CALLS, _TRACE_MODE, "_clear_trace_structures"),
    ),
    "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer": (
        *("_link_all_hp_params", "_relink_hp_params_optimizer_state", "_wait_for_offload_copies", "reset_cpu_buffers"),
        *("reduce_ipg_grads", "update_lp_params", "backward_epilogue", "single_partition_of_fp32_groups"),
        *("parallel_partitioned_bit16_groups", "round_robin_bit16_groups", "round_robin_bit16_offsets"),
        *("averaged_gradients", "all_grad_tensors", "partition_gradients", "_offload_partition_only_param_ids"),
        *("_offload_accumulated_param_ids", "overlap_comm", "cpu_offload", "bit16_groups_flat", "grad_position"),
        *("compute_grad_norm", "check_grad_overflow", "_grad_acc_hooks", "setup_buckets"),
    ),
    "deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3": (
        *(_REDUCE_STAGE_3_BUCKET, "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition", "get_param_id"),
        *("empty_partition_cache", "fp32_partitioned_groups_flat", "fp16_partitioned_groups_flat", "fp16_groups"),
        *("grad_position", "_offload_copied_param_ids", "reset_cpu_buffers", "_grad_acc_hooks", "_leaf_module_hooks"),
        *("_get_norm_groups", "check_overflow"),
    ),
    "torch.utils.hooks.RemovableHandle": ("hooks_dict_ref",),
    "torch.optim.lr_scheduler.LRScheduler": ("_wrapped_by_lr_sched",),
    "torch.nn.Module": ("_parameters",),
    "enum.Enum": ("_name_",),
}
PRIVATE_NAMES: PrivateNames = (
    *_LATE_IMPORTS,
    *((owner, name) for owner, names in _USED_ATTRIBUTES.items() for name in names),
    f"{_OFFLOAD}.FWD_MODULE_STACK",
    f"{_LINEAR}.zero3_linear_wrap",
    "deepspeed.accelerator.real_accelerator.ds_accelerator",
    "deepspeed.comm.torch.build_shm_op",
    "deepspeed.runtime.zero.config.DeepSpeedZeroConfig",
    "deepspeed.utils.groups._WORLD_GROUP",
    "torch._C._EnableTorchFunction",
    "torch._C._is_torch_function_enabled",
)


# Raw access. The script meets placeholders for what the engine holds elsewhere, and the engine must not.


def with_raw_access(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a call into the engine. Inside it, a parameter's `.data` and `.grad` are what torch holds."""

    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        with without_subclass_overrides():
            if not torch.is_inference_mode_enabled():
                return function(*args, **kwargs)
            with torch.inference_mode(False), torch.no_grad():  # what it gathers may serve a later backward
                return function(*args, **kwargs)

    return call


def has_raw_access() -> bool:
    return not torch._C._is_torch_function_enabled()


def without_raw_access() -> AbstractContextManager[Any]:
    """For the script's code, where the engine calls it."""
    return torch._C._EnableTorchFunction()


def weak_view(tensor: Tensor) -> Callable[[], Tensor | None]:
    """A weak reference to a tensor's memory. It gives the tensor back for as long as any other view of it exists."""
    memory = weak_storage(tensor.untyped_storage())
    empty = tensor.new_empty(0)
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def view() -> Tensor | None:
        storage = memory()
        return None if storage is None else empty.set_(storage, *geometry)

    return view


# Starting


def choose_accelerator(deepspeed: Any, device_type: str) -> None:
    """The package keeps its first choice for the process. With that forgotten, it reads `DS_ACCELERATOR` again."""
    if deepspeed.get_accelerator().device_name() != device_type:
        deepspeed.accelerator.real_accelerator.ds_accelerator = None
        deepspeed.get_accelerator()


def import_the_rest() -> None:
    """Before a fork, or every rank would do it again."""
    for name in _LATE_IMPORTS:
        importlib.import_module(name)


def is_schedulers_step(optimizer: Optimizer, step: Any) -> bool:
    """Whether this is only the wrapper with which one of torch's schedulers notes the optimizer's steps."""
    return hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step


def parse_zero_section(deepspeed: Any, section: dict[str, Any]) -> None:
    """Raises ValueError. The engine itself would do so only once the ranks are running."""
    deepspeed.runtime.zero.config.DeepSpeedZeroConfig(**section)


def is_connected(deepspeed: Any) -> bool:
    return deepspeed.utils.groups._WORLD_GROUP is dist.group.WORLD


def connect(deepspeed: Any, cleanup: ExitStack) -> None:
    """Put the package on the job's process group, until `cleanup` is closed."""
    # Patch: on CPU the backend compiles a shared-memory op, which needs a compiler and serves only inference.
    with patched(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda _: lambda: None):
        deepspeed.init_distributed(dist_init_required=False, verbose=False)
    # Patch: the engine would make a group of its own, without Lite's timeout, and still use it in the next job.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    cleanup.callback(setattr, deepspeed.utils.groups, "_WORLD_GROUP", None)
    cleanup.enter_context(patched(importlib.import_module(_OFFLOAD).ZeROOrderedDict, "__getitem__", _borrowing))
    # An engine that partitions a model itself, without Lite, replaces this function for the whole process.
    cleanup.callback(setattr, torch.nn.functional, "linear", torch.nn.functional.linear)


def pin_device_index(index: int, cleanup: ExitStack) -> None:
    """Patch: while it trains, stage 3 reads LOCAL_RANK as its GPU's index. It is all that this module asks of `os`."""
    module = importlib.import_module("deepspeed.runtime.zero.utils")
    environ = {"LOCAL_RANK": str(index)}
    cleanup.enter_context(patched(module, "os", lambda os: SimpleNamespace(**vars(os) | {"environ": environ})))


# Stage 3's parameters. Their data is empty, except while the engine has gathered it from the ranks' partitions.


def is_partitioned(parameter: Any) -> bool:
    return isinstance(parameter, nn.Parameter) and hasattr(parameter, "ds_tensor")


def is_gathered(parameter: Any) -> bool:
    return parameter.ds_status._name_ == "AVAILABLE"  # type: ignore[no-any-return]  # an enum's `name` is slow


def full_shape(parameter: Any) -> torch.Size:
    return torch.Size(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


def own_partition(parameter: Any) -> tuple[Tensor, int]:
    """This rank's partition without its padding, and where it starts among the parameter's flattened elements."""
    size = parameter.ds_tensor.ds_numel
    start = min(size * parameter.ds_zero_partition_rank, parameter.ds_numel)
    return parameter.ds_tensor.detach()[: min(size, parameter.ds_numel - start)], start


def is_view_of_partition(parameter: Any) -> bool:
    """On one rank, a gather may copy nothing."""
    return parameter.data_ptr() == parameter.ds_tensor.data_ptr()  # type: ignore[no-any-return]


def new_partitioner(deepspeed: Any, config: dict[str, Any], before_release: Callable[[Any], None]) -> Any:
    """The object that gathers and releases the parameters that it has partitioned, for the engine or for Lite."""
    partitioner = deepspeed.zero.Init(config_dict_or_path=config)
    plain_release = partitioner._partition

    def release_with_hook(parameters: list[Tensor], has_been_updated: bool, free_data: bool) -> None:
        for parameter in parameters:
            before_release(parameter)
        plain_release(parameters, has_been_updated=has_been_updated)

    # Patch: the engine has no such hook, and layers call these two outside its other work.
    partitioner._partition = with_raw_access(release_with_hook)
    partitioner._all_gather = with_raw_access(partitioner._all_gather)
    return partitioner


def linear_that_releases() -> AbstractContextManager[None]:
    """Patch: torch's `linear` saves a view of the gathered weight, which would keep it in memory until the backward.

    The engine's own saves the parameter. The engine installs it only if it partitions the model itself, and then for
    all weights, though it is wrong for complex ones.
    """
    engine_linear = importlib.import_module(_LINEAR).zero3_linear_wrap

    def choosing(plain_linear: Any) -> Any:
        def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
            return (engine_linear if is_partitioned(weight) else plain_linear)(input, weight, bias)

        return linear

    return patched(torch.nn.functional, "linear", choosing)


def partition(partitioner: Any, parameter: Any) -> None:
    """Split rank 0's values. `zero.Init` does so after a layer's constructor, and loses what is written later."""
    partitioner._zero_init_param(parameter)


def gather(parameters: Sequence[Any]) -> None:
    """On all ranks. The public `GatheredParameters` is a context that also releases what was gathered before it."""
    if parameters:
        parameters[0].all_gather(list(parameters))


def finish_prefetch(parameter: Any) -> bool:
    """Whether the engine was gathering the values ahead of their use. If so, they are there now."""
    is_on_its_way = parameter.ds_status._name_ == "INFLIGHT"
    if is_on_its_way:
        with_raw_access(parameter.ds_hooks.prefetches[parameter].wait)()
    return is_on_its_way  # type: ignore[no-any-return]


def is_in_engine(parameter: Any) -> bool:
    return hasattr(parameter, "ds_hooks")


def release(parameter: Any) -> None:
    """Drop the gathered values, unless a layer is using them."""
    if not parameter.ds_active_sub_modules:
        parameter.partition()


def pin(parameter: Any) -> None:
    """Keep the engine from releasing a gathered parameter."""
    parameter.ds_active_sub_modules.add(_PIN)


def unpin(parameter: Any) -> None:
    parameter.ds_active_sub_modules.discard(_PIN)


def is_in_leaf_module(parameter: Any) -> bool:
    """The engine gathers and reduces all parameters of a leaf module, such as a mixture of experts, used or not."""
    return hasattr(parameter, "ds_z3_leaf_module")


def is_leaf_module(layer: nn.Module) -> bool:
    return getattr(layer, "_z3_leaf", False)


def is_parameter_attribute(name: str) -> bool:
    """Whether the engine has set this attribute. Most hold closures, which a pickle would try to take along."""
    return name.startswith("ds_") or name in _PARAMETER_ATTRIBUTES


# Stage 3's layers


def has_engine(layer: nn.Module) -> bool:
    """Whether an engine gathers this layer's parameters. One without any may be in several models."""
    return "pre_bwd_fn" in vars(layer) and bool(layer._parameters)


class Stage3Hooks:
    """An engine's hooks and attributes on a model's layers. Without them a layer runs and pickles as a plain one.

    Args:
        module: The model.
        start: Starts the engine, and returns it. The hooks that it registers count as the engine's.
    """

    def __init__(self, module: nn.Module, start: Callable[[], Any]) -> None:
        self._layers = list(module.modules())
        self._hooks = EngineHooks(table for layer in self._layers for table in hook_tables(layer))
        self._engine = start()
        self._hooks.note_additions()
        self._put_back = ExitStack()
        self._is_off = False
        #: For each parameter that is being gathered ahead of its use, something to `wait()` for.
        self.prefetches = self._engine.module.ds_inflight_param_registry
        #: The parameters that the model's methods have used directly. The engine gathers them for every call.
        self.used_directly: dict[int, Tensor] = self._engine.module._external_params
        offload = getattr(self._engine.optimizer, "parameter_offload", self._engine.optimizer)
        self._coordinator = offload.get_param_coordinator()
        for name in _COORDINATOR_CALLS:
            setattr(self._coordinator, name, with_raw_access(getattr(self._coordinator, name)))
        for parameter in module.parameters():
            vars(parameter)["ds_hooks"] = self
        self._leave_the_stack([self._engine.module])  # or the model could never be freed

    def _leave_the_stack(self, layers: Iterable[nn.Module]) -> None:
        """Patch: take layers off the global stack of running ones."""
        running = importlib.import_module(_OFFLOAD).FWD_MODULE_STACK
        leaving = set(layers)
        running[:] = [layer for layer in running if layer not in leaving]
        if not running:  # the engine needs some layer down there, on which to note the parameters that a model returns
            bottom = nn.Module()
            vars(bottom)["_external_params"] = weakref.WeakValueDictionary()
            running.append(bottom)

    def abandon_forward(self) -> None:
        """After an exception the hooks would go on as if the interrupted layers were running."""
        self._engine._forward_epilogue()
        self._leave_the_stack(self._engine.module.modules())

    def forget_trace(self) -> None:
        """The engine prefetches by a trace. It notices other layers than it traced, but fails on other weights."""
        self._coordinator._clear_trace_structures()
        setattr(self._coordinator, _TRACE_MODE, getattr(self._coordinator, _TRACE_MODE).__class__.INVALID)

    def release_all(self) -> None:
        self._engine.optimizer.empty_partition_cache()

    def take_off(self) -> None:
        if self._is_off:
            return
        self._is_off = True
        self._hooks.take_off()
        self._put_back.callback(self._hooks.put_on)
        for attributes in map(vars, self._layers):
            taken = {name: attributes.pop(name) for name in _LAYER_ATTRIBUTES if name in attributes}
            self._put_back.callback(attributes.update, taken, _parameters=attributes["_parameters"])
            attributes["_parameters"] = dict(attributes["_parameters"].items())  # the engine's table gathers on access

    def put_back(self) -> None:
        self._is_off = False
        self._put_back.close()


def _borrowing(get: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Patch for a layer that uses a weight of another. The engine notes that only if it has to gather the weight just
    then. Otherwise the backward would lack it.
    """
    running = importlib.import_module(_OFFLOAD).FWD_MODULE_STACK

    def get_parameter(table: Any, name: str) -> Any:
        parameter = get(table, name)
        is_watched = not torch.compiler.is_compiling() and table._in_forward and is_in_engine(parameter)
        if is_watched and not parameter.ds_active_sub_modules:
            running[-1]._external_params[id(parameter)] = parameter
            parameter.ds_active_sub_modules.add(running[-1].ds_id)
            parameter.ds_hooks.forget_trace()
            finish_prefetch(parameter)
            parameter.ds_hooks.prefetches.pop(parameter, None)
        return parameter

    return get_parameter


# Gradients and master weights


class Zero:
    """The ZeRO optimizer of an engine. It keeps fp32 master weights in flat tensors, a part of them on each rank."""

    #: Whether gradients may stay local over several backward passes.
    can_wait = False
    _bucket_reducer: str

    def __init__(self, engine: Any, masters: list[Tensor], weights: list[Tensor]) -> None:
        self._engine = engine
        self._zero = engine.optimizer
        self._masters = masters
        #: Each flat master that has memory of its own, with the same elements as the model computes with them.
        self.copies = []
        for master, own in zip(masters, weights, strict=True):
            if master.dtype == own.dtype and master.device == own.device == engine.device:
                master.data = own.data  # Patch: a second copy would only cost memory and time.
            else:
                self.copies.append((master.detach(), own.detach()))
        # Patch: the garbage collector cannot see through a parameter's gradient hooks, so these would keep a dropped
        # model in memory. They live as long as this object instead.
        self._gradient_hooks = []
        for handle in (*self._zero._grad_acc_hooks, *getattr(self._zero, "_leaf_module_hooks", ())):
            hooks = handle.hooks_dict_ref()
            self._gradient_hooks.append(with_raw_access(hooks[handle.id]))
            hooks[handle.id] = weakref.proxy(self._gradient_hooks[-1])

    def positions(self) -> Iterator[tuple[nn.Parameter, Tensor, int]]:
        """Each parameter, its flat master, and where in there it starts. Under stages 1 and 2 that may lie outside."""
        raise NotImplementedError

    def before_each_bucket(self, check: Callable[[], None]) -> AbstractContextManager[None]:
        """Patch, since no hook runs before the reductions in the middle of a backward."""

        def checked(reduce_bucket: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            check()
            return reduce_bucket(*args, **kwargs)

        return patched(self._zero, self._bucket_reducer, lambda original: partial(checked, original))

    @with_raw_access
    def finish_backward(self) -> None:
        """What `engine.backward` does after autograd. It would run autograd too, and for this engine only."""
        self._engine.allreduce_gradients()
        self._zero.backward_epilogue()

    def gradients(self) -> list[Tensor]:
        """What the next step will use and the next backward will add to."""
        raise NotImplementedError

    @with_raw_access
    def discard_gradients(self) -> None:
        self._zero.zero_grad()
        if self._engine.zero_use_cpu_optimizer():
            self._zero.reset_cpu_buffers()

    @with_raw_access
    def step(self) -> None:
        self._engine.step()

    def state_replaced(self) -> None:
        """Called when the optimizer's state has new tensors."""

    def copy_masters_to_weights(self) -> None:
        """On all ranks: what a step does at its end."""
        for master, weights in self.copies:
            weights.copy_(master)


class GroupedZero(Zero):
    """Stages 1 and 2 flatten each parameter group, and cut it into one run per rank."""

    _bucket_reducer = "reduce_ipg_grads"

    def __init__(self, engine: Any) -> None:
        zero = engine.optimizer
        own_runs = [runs[engine.global_rank] for runs in zero.parallel_partitioned_bit16_groups]
        super().__init__(engine, zero.single_partition_of_fp32_groups, own_runs)
        zero._link_all_hp_params()
        #: The whole weights of each group, of which its parameters are views.
        self.flat_weights: list[Tensor] = zero.bit16_groups_flat
        self.can_wait = not (zero.partition_gradients or zero.overlap_comm)
        # Patch: the engine would skip a step whose gradients are not finite. That is up to Lite's loss scale.
        zero.compute_grad_norm = zero.check_grad_overflow = False

    def positions(self) -> Iterator[tuple[nn.Parameter, Tensor, int]]:
        groups = zip(self._zero.round_robin_bit16_groups, self._zero.round_robin_bit16_offsets, strict=True)
        for master, (parameters, offsets) in zip(self._masters, groups, strict=True):
            run_start = self._engine.global_rank * len(master)
            for parameter, offset in zip(parameters, offsets, strict=True):
                yield parameter, master, offset - run_start

    def finish_backward(self) -> None:
        self._zero.setup_buckets()  # if no backward has
        super().finish_backward()
        if self._zero.cpu_offload:  # add to what `gradients` gives out, not to the engine's second copy of it
            self._zero._offload_accumulated_param_ids.update(self._zero.grad_position)
            self._zero._offload_partition_only_param_ids.update(self._zero.grad_position)

    def gradients(self) -> list[Tensor]:
        if self._zero.cpu_offload:
            self._zero._wait_for_offload_copies()
            return [master.grad for master in self._masters if master.grad is not None]
        groups = [group for group in self._zero.averaged_gradients.values() if group]
        return [gradient for group in groups for gradient in group]

    def discard_gradients(self) -> None:
        """The engine's `zero_grad` keeps the gradients that it has reduced already."""
        super().discard_gradients()
        zero = self._zero
        zero.averaged_gradients.clear()
        zero.all_grad_tensors.clear()
        if zero.cpu_offload:
            zero._offload_accumulated_param_ids.clear()
            zero._offload_partition_only_param_ids.clear()

    def state_replaced(self) -> None:
        self._zero._relink_hp_params_optimizer_state()

    def copy_masters_to_weights(self) -> None:
        self._zero.update_lp_params()


class PartitionedZero(Zero):
    """Stage 3 cuts each parameter into one run per rank, and flattens the runs."""

    _bucket_reducer = _REDUCE_STAGE_3_BUCKET

    def __init__(self, engine: Any) -> None:
        zero = engine.optimizer
        super().__init__(engine, zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat)
        buffers = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        held: list[Any] = [parameter for parameter, _, _ in self.positions()]
        self._gradients = [buffers[parameter.ds_id][: len(own_partition(parameter)[0])] for parameter in held]
        # Patch: as under stages 1 and 2, no step is skipped. The norm serves nothing else, since Lite clips.
        zero._get_norm_groups = lambda: [torch.zeros(())]
        zero.check_overflow = lambda: None

    def positions(self) -> Iterator[tuple[nn.Parameter, Tensor, int]]:
        zero = self._zero
        for master, parameters in zip(self._masters, zero.fp16_groups, strict=True):
            for parameter in parameters:
                _, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
                yield parameter, master, offset

    def gradients(self) -> list[Tensor]:
        self._zero._offload_copied_param_ids.clear()  # they may be changed, so an offloaded step must copy them again
        return self._gradients
