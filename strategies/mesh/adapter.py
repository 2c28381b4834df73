"""The private side of torch's FSDP2 and DTensor, and the patches that Lite applies to them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._guards import CompileContext
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_foreach_types

from lite.adapters import PrivateNames
from lite.adapters.nn import TABLES
from lite.adapters.patches import patched
from lite.adapters.tensors import Function, never_compiled, without_subclass_overrides

_FSDP = "torch.distributed.fsdp._fully_shard"
_STATE = f"{_FSDP}._fsdp_state.FSDPState"
_GROUP = f"{_FSDP}._fsdp_param_group.FSDPParamGroup"
_PARAMETER = f"{_FSDP}._fsdp_param.FSDPParam"

PRIVATE_NAMES: PrivateNames = (
    "torch.distributed.fsdp.FSDPModule._get_fsdp_state",
    f"{_FSDP}._fsdp_common.TrainingState.FORWARD",
    f"{_FSDP}._fsdp_common.TrainingState.IDLE",
    f"{_STATE}._lazy_init",
    f"{_STATE}._pre_backward",
    f"{_STATE}._root_post_backward_final_callback",
    (_STATE, "_fsdp_param_group"),
    (_STATE, "_state_ctx"),
    (_STATE, "_training_state"),
    (f"{_STATE}Context", "iter_forward_root"),
    (f"{_STATE}Context", "post_backward_final_callback_queued"),
    f"{_GROUP}._to_sharded",
    f"{_GROUP}._to_sharded_post_forward",
    f"{_GROUP}._to_unsharded",
    f"{_GROUP}._wait_all_gather_streams_on_event",
    f"{_GROUP}.is_unsharded",
    f"{_GROUP}.post_backward",
    f"{_GROUP}.post_forward",
    f"{_GROUP}.pre_backward",
    f"{_GROUP}.pre_forward",
    f"{_GROUP}.unshard",
    (_GROUP, "_all_gather_result"),
    (_GROUP, "_training_state"),
    (_GROUP, "fsdp_params"),
    (_GROUP, "reduce_grads"),
    f"{_PARAMETER}.free_unsharded_param",
    f"{_PARAMETER}.init_dtype_attrs",
    (_PARAMETER, "_module_info"),
    (_PARAMETER, "_post_load_hook_handle"),
    (_PARAMETER, "_sharded_param_data"),
    (_PARAMETER, "_unsharded_param"),
    (_PARAMETER, "all_gather_outputs"),
    (_PARAMETER, "param_dtype"),
    (_PARAMETER, "reduce_dtype"),
    (_PARAMETER, "sharded_param"),
    (f"{_FSDP}._fsdp_param.ParamModuleInfo", "shared_modules"),
    (f"{_FSDP}._fsdp_param.ParamModuleInfo", "shared_param_names"),
    ("torch.distributed.fsdp.wrap.ModuleWrapPolicy", "_module_classes"),
    "torch.distributed._composable.contract.REGISTRY_KEY",
    "torch.distributed._composable.contract.STATE_KEY",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    ("torch.distributed.tensor.placement_types._StridedShard", "split_factor"),
    "torch.distributed.tensor.DTensor._local_tensor",
    "torch.distributed.tensor.DTensor._spec",
    "torch.distributed.tensor._dtensor_spec.DTensorSpec",
    "torch.distributed.tensor._dtensor_spec.TensorMeta",
    "torch.nn.Module._call_impl",
    "torch.nn.Module._compiled_call_impl",
    ("torch.nn.Module", "_modules"),
    ("torch.nn.Module", "_forward_pre_hooks"),
    ("torch.nn.Module", "_forward_pre_hooks_with_kwargs"),
    ("torch.nn.Module", "_forward_hooks"),
    ("torch.nn.Module", "_state_dict_pre_hooks"),
    ("torch.nn.Module", "_load_state_dict_pre_hooks"),
    "torch._C._disabled_torch_function_impl",
    "torch._C._swap_tensor_impl",
    "torch._C._dynamo.eval_frame._FrameAction.SKIP",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._guards.CompileContext.try_get",
    "torch.optim.optimizer._foreach_supported_types",
    "torch.utils._foreach_utils._foreach_supported_types",
)

#: The tables in which sharding leaves hooks on a layer.
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
)
#: As a tensor subclass's `__torch_function__`, it makes operations return plain tensors.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
#: A layer, and the name under which it holds a parameter.
Holder = tuple[nn.Module, str]

# DTensor


def local_tensor(tensor: DTensor) -> Tensor:
    """This rank's part. Unlike `to_local`, this makes no view for autograd."""
    return tensor._local_tensor


def spread_like(tensor: DTensor, local: Tensor) -> DTensor:
    """A DTensor with the layout of `tensor`. `from_local` would move an offloaded part to the mesh's device."""
    spec = tensor._spec
    if spec.tensor_meta is not None and spec.tensor_meta.dtype != local.dtype:
        spec = DTensorSpec(spec.mesh, spec.placements, TensorMeta(spec.shape, spec.stride, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def replace_layout(tensor: DTensor, local: Tensor, placements: Sequence[Placement]) -> None:
    """Redistribute in place, to a local part that the caller has computed."""
    spec = tensor._spec
    tensor._spec = DTensorSpec(spec.mesh, tuple(placements), spec.tensor_meta)
    tensor._local_tensor = local


def is_strided(placement: Placement) -> bool:
    """Whether FSDP has split rows that a later axis of the mesh had split before."""
    return hasattr(placement, "split_factor")


def keep_strided(result: DTensor, operand: DTensor) -> None:
    """Mend the layout of an elementwise result. torch 2.9 calls its split a plain one, which would mix up the rows."""
    placements = operand._spec.placements
    spec = result._spec
    if any(map(is_strided, placements)) and spec.placements == placements:  # there, both kinds compare equal
        result._spec = DTensorSpec(spec.mesh, placements, spec.tensor_meta)


def arrived(tensor: Tensor) -> Tensor:
    """Wait for an exchange's result. DTensor hands it out early, in a subclass that is slow and no plain tensor."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


@contextmanager
def foreach_kernels_for(subclass: type[Tensor]) -> Iterator[None]:
    """torch's optimizers and clipping choose their quick kernels by exact type. DTensor enters itself likewise."""
    _optimizer_foreach_types.append(subclass)
    _clipping_foreach_types.append(subclass)
    try:
        yield
    finally:
        _optimizer_foreach_types.remove(subclass)
        _clipping_foreach_types.remove(subclass)


@never_compiled
def is_compiler_looking() -> bool:
    """Whether `torch.compile` is examining a tensor. Code that it traces breaks its graph here, and then gets False."""
    return CompileContext.try_get() is not None


def compiled_only_inline(function: Function) -> Function:
    """`torch.compile` traces it as a part of its caller, but never by itself, as it would after a graph break."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def converting_assigned_data(convert: Callable[[Tensor, Any], Any]) -> AbstractContextManager[None]:
    """Patch `parameter.data = value`. It asks no subclass of `value`, and crashes later if that has no memory."""

    def converting(data: Any) -> property:
        return property(data.__get__, lambda parameter, value: data.__set__(parameter, convert(parameter, value)))

    return patched(nn.Parameter, "data", converting)


def redirecting_dtensor_data(resolve: Callable[[DTensor], Tensor]) -> AbstractContextManager[None]:
    """Patch a DTensor's `data` to be that of `resolve(dtensor)`. A subclass would slow all its other operations."""

    def redirecting(data: Any) -> property:
        return property(lambda own: data.__get__(resolve(own)), lambda own, value: data.__set__(resolve(own), value))

    return patched(DTensor, "data", redirecting)


# Modules


def hook_tables(layer: nn.Module) -> list[dict[int, Any]]:
    """FSDP keeps no handles for some of its hooks, and a handle cannot put a hook back."""
    return [vars(layer)[name] for name in _HOOK_TABLES]


def surround_call(layer: nn.Module, wrapper: Callable[..., Any]) -> None:
    """A call of the layer becomes `wrapper(the_real_call, *args, **kwargs)`, around its hooks. A copy is left plain."""
    vars(layer)["_compiled_call_impl"] = partial(wrapper, layer._compiled_call_impl or layer._call_impl)


def bare_copy(layer: nn.Module) -> nn.Module:
    """A copy of a layer and its children with tables of their own and no hooks. All other attributes are shared."""
    duplicate = object.__new__(type(layer))
    nn.Module.__init__(duplicate)
    own = vars(duplicate)
    own.update({name: value for name, value in vars(layer).items() if name not in own})
    own.update({name: copy.copy(vars(layer)[name]) for name in TABLES})
    for name in ("forward", "_compiled_call_impl", *own["_parameters"]):  # they are bound to the original
        own.pop(name, None)
    for name, child in layer._modules.items():
        duplicate._modules[name] = None if child is None else bare_copy(child)
    return duplicate


def without_fsdp_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """A layer's attributes without those in which `fully_shard` keeps its state."""
    return {name: value for name, value in attributes.items() if name not in (STATE_KEY, REGISTRY_KEY)}


def policy_classes(policy: Any) -> Any:
    """The classes in torch's `ModuleWrapPolicy`. Anything else comes back as it is."""
    return getattr(policy, "_module_classes", policy)


# FSDP


class FSDPParameter:
    """FSDP's record of one parameter. Nothing public leads to the gathered parameter, or says where it is used."""

    def __init__(self, record: Any) -> None:
        self._record = record
        self.shard: Any = record.sharded_param
        #: It has memory only while its unit is gathered.
        self.gathered: nn.Parameter = record._unsharded_param
        info = record._module_info
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        self.holders: list[Holder] = [(info.module, info.param_name), *shared]
        # After a load FSDP would take whatever the layer holds for its new shard, and fail if that is no DTensor.
        record._post_load_hook_handle.remove()

    @property
    def source(self) -> Tensor:
        """What a gather reads. In torch 2.9 any `Module.to` moves a padded shard, and this with it."""
        return self._record._sharded_param_data  # type: ignore[no-any-return]

    def renew_buffer(self, shape: torch.Size, dtype: torch.dtype | None = None) -> None:
        """Point the gathered parameter to new memory. FSDP frees by resizing, which would break views of the old."""
        with torch.inference_mode(False):
            buffer = torch.empty_like(self._record.all_gather_outputs[0], dtype=dtype)
            self._record.all_gather_outputs = [buffer]
            values = buffer[: shape.numel()].view(shape)
            if isinstance(self.gathered, DTensor):
                self.gathered._local_tensor = values
            else:
                self.gathered.data = values

    def gather_as(self, dtype: torch.dtype, values: Tensor | None) -> None:
        """Give this one parameter the dtype that a `MixedPrecisionPolicy` gives a unit. Its gradient keeps the shard's.

        Args:
            dtype: That of the gathered parameter from now on.
            values: For a unit that is gathered just now.
        """
        self._record.param_dtype = None if dtype == self.shard.dtype else dtype
        self._record.init_dtype_attrs = lambda policy: None  # each `unshard()` of the module would go back to that
        shape, gradient = self.gathered.shape, self.gathered.grad
        if values is not None:
            _leave_to_pending_graphs(self.gathered)
        self.renew_buffer(shape, dtype)
        self.gathered.grad_dtype = self.shard.dtype
        self.gathered.grad = gradient
        if values is None:
            self._record.free_unsharded_param()
        else:
            self.gathered.data.copy_(values)


def _leave_to_pending_graphs(weight: Tensor) -> None:
    """Empty a weight. Graphs that have saved it keep its values and dtype, and their gradients still reach it."""
    weight.grad = None
    with torch.inference_mode(False):
        earlier = weight.new_empty(0, requires_grad=weight.requires_grad)
    torch._C._swap_tensor_impl(weight, earlier)

    def hand_over(earlier: Any) -> None:
        with without_subclass_overrides():
            weight.grad = earlier.grad if weight.grad is None else weight.grad + earlier.grad
        earlier.grad = None

    if earlier.requires_grad:
        earlier.register_post_accumulate_grad_hook(hand_over)


def sharded_modules(root: nn.Module) -> list[nn.Module]:
    """One for each of FSDP's units. `fully_shard` may have been given several modules as one."""
    by_state: dict[object, nn.Module] = {}
    for layer in root.modules():
        if isinstance(layer, FSDPModule):
            by_state.setdefault(layer._get_fsdp_state(), layer)
    return list(by_state.values())


class UnitEvents(Protocol):
    """The moments in a unit's life that FSDP offers no hooks for."""

    def before_forward(self) -> None:
        """The weights may not be gathered yet."""

    def before_gather(self) -> None:
        """The all-gather is about to be launched, perhaps ahead of its time."""

    def after_gather(self) -> None:
        """Called without the overrides of tensor subclasses, in a forward or a backward."""

    def forward_begins(self) -> None:
        """The weights are gathered."""

    def after_gradient(self, position: int) -> None:
        """In place of `after_backward`, from an engine that hands on each parameter's gradient as it arrives."""

    def after_forward(self) -> None: ...

    def before_backward(self) -> None: ...

    def after_backward(self) -> None:
        """The gradients of this backward are on the gathered parameters."""

    def before_reduce(self) -> None:
        """The unit's gradients are complete, and about to be reduced."""

    def before_free(self) -> None:
        """The gathered weights are about to be dropped."""


class FSDPUnit:
    """A module that `fully_shard` was applied to."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._state = module._get_fsdp_state()
        #: None if the module has no sharded weights of its own.
        self._group = self._state._fsdp_param_group
        #: The moment of the last write to the shards, until a gather has waited for it.
        self._written: torch.Event | None = None

    @property
    def parameters(self) -> list[FSDPParameter]:
        """They exist from the first gather on."""
        return [] if self._group is None else [FSDPParameter(record) for record in self._group.fsdp_params]

    @property
    def is_gathered(self) -> bool:
        return self._group is not None and self._group.is_unsharded

    @property
    def is_in_forward(self) -> bool:
        return self._state._training_state is TrainingState.FORWARD

    @property
    def converts_dtypes(self) -> bool:
        """Whether a `MixedPrecisionPolicy` applies. FSDP then keeps unreduced gradients in a place of its own."""
        records = [] if self._group is None else self._group.fsdp_params
        return any(record.param_dtype or record.reduce_dtype for record in records)

    def gather(self) -> None:
        self._module.unshard()

    def release(self) -> None:
        """Free the gathered weights, unless the forward runs. A backward that is still to come gathers them again."""
        if self.is_gathered and not self.is_in_forward:
            self._module.reshard()

    def after_write(self) -> None:
        """FSDP reads the shards on a stream of its own, which follows the compute stream only as a forward begins."""
        self._written = self._group.device_handle.current_stream().record_event()

    def set_reduces(self, reduces: bool) -> None:
        self._module.set_requires_gradient_sync(reduces, recurse=False)

    def stay_gathered_in_backward(self) -> None:
        """On the root, for all units."""
        self._module.set_reshard_after_backward(False)

    def become_root(self) -> None:
        """Otherwise the first block to be called would take itself for the root."""
        self._state._lazy_init()

    def begin_backward(self) -> None:
        """What FSDP does when a gradient reaches the unit's output."""
        self._state._pre_backward(None)

    def finish_backward(self) -> None:
        """On the root: what FSDP does at the end of a backward, which reduces all gradients that are still local."""
        self._state._root_post_backward_final_callback()

    def forget_pass(self) -> None:
        """After an exception FSDP believes that the pass still runs, and would not reshard."""
        self._state._training_state = TrainingState.IDLE
        self._state._state_ctx.iter_forward_root = None
        self._state._state_ctx.post_backward_final_callback_queued = False
        if self._group is not None:
            self._group._training_state = TrainingState.IDLE

    def report_to(self, events: UnitEvents) -> None:
        """Patch this one unit. Module hooks would miss the backward and the frees, and `torch.compile` traces them."""
        group = self._group
        if group is None:
            return

        def post_backward() -> None:
            events.after_backward()
            if group.reduce_grads:
                events.before_reduce()

        def unshard() -> None:
            if not group.is_unsharded and group._all_gather_result is None:
                events.before_gather()
                group._wait_all_gather_streams_on_event(self._written)
                self._written = None

        def to_sharded(original: Callable[[], None]) -> None:
            try:
                if group.is_unsharded:
                    events.before_free()
            finally:
                original()

        def to_unsharded(original: Callable[[], None]) -> None:
            if not group.is_unsharded:
                with without_subclass_overrides():  # it asks each parameter for `requires_grad`, twice per step
                    original()
                    events.after_gather()

        group.pre_forward = _between(events.before_forward, group.pre_forward, events.forward_begins)
        group.post_forward = _between(None, group.post_forward, events.after_forward)
        group.pre_backward = _between(events.before_backward, group.pre_backward)
        group.post_backward = _between(post_backward, group.post_backward)
        group.unshard = _between(unshard, group.unshard)
        group._to_sharded = partial(to_sharded, group._to_sharded)
        group._to_sharded_post_forward = partial(to_sharded, group._to_sharded_post_forward)
        group._to_unsharded = partial(to_unsharded, group._to_unsharded)


def _between(before: Any, original: Callable[..., Any], after: Any = None) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if before is not None:
            before()
        result = original(*args, **kwargs)
        if after is not None:
            after()
        return result

    return call
