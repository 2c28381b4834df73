"""The private side of torch that planning needs: fake tensors, the fake process group and the memory tracker."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork, _resolve_process_group
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.distributed._tools.mem_tracker import MemTracker, _MemRefType
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._redistribute import _gen_transform_infos
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = (
    "torch._C._current_autograd_node",
    "torch._C._distributed_c10d._resolve_process_group",
    "torch._C._get_dispatch_mode",
    "torch._C._TorchDispatchModeKey.FAKE",
    "torch._grouped_mm",
    "torch._ops.OpOverload._can_decompose",
    ("torch._ops.OpOverload", "_schema"),
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch.distributed._tools.mem_tracker._MemRefType.OTH",
    ("torch.distributed._tools.mem_tracker.MemTracker", "_curr_mem_snap"),
    "torch.distributed._tools.mem_tracker.MemTracker._restore_resize",
    "torch.distributed._tools.mem_tracker.MemTracker._track",
    "torch.distributed._tools.mem_tracker.MemTracker._track_resize",
    "torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache",
    "torch.distributed.tensor._redistribute._gen_transform_infos.cache_clear",
    "torch.testing._internal.distributed.fake_pg.FakeStore",
    "torch.utils._python_dispatch._disable_current_modes",
)

DispatchMode: Any = TorchDispatchMode
without_dispatch_modes = _disable_current_modes
#: What torch's fake tensors raise for an operator whose result, or its shape, depends on values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
running_node: Callable[[], Any] = torch._C._current_autograd_node
#: torch 2.9 has no such cache.
_CLEAR_NATIVE_CACHE = "_clear_DTensor_sharding_propagator_cache"
_CPU = torch.device("cpu")


def by_name(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call, as keywords."""
    return {argument.name: value for argument, value in zip(operator._schema.arguments, args, strict=False)} | kwargs


@cache
def result_count(operator: Any) -> int:
    return len(operator._schema.returns)


@cache
def is_composite(operator: Any) -> bool:
    """True for an operator that is made of others, as `reshape` is of a view and perhaps a copy."""
    return bool(operator._can_decompose())


@cache
def fake_mode() -> Any:
    return FakeTensorMode(allow_fallback_kernels=False)


def grouped_product(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's shape function for the experts' product takes only bf16, though the kernel takes any float."""
    return torch._grouped_mm(left.bfloat16(), right.bfloat16(), *args, **kwargs).to(left.dtype)


def is_in_fake_mode() -> bool:
    """DTensor uses fake tensors of its own, to find the shapes of its results."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def wraps_other_tensors(kind: Any) -> bool:
    """True for a subclass of Tensor that has operators of its own, which end in those of ordinary tensors."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


@contextmanager
def fake_process_group(rank: int, world_size: int) -> Iterator[None]:
    """This process as one rank of a job whose other ranks do not exist."""
    excepthook = sys.excepthook
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    sys.excepthook = excepthook
    try:
        yield
    finally:
        dist.destroy_process_group()


def forget_meshes() -> None:
    """DTensor's caches give out any equal mesh of an earlier job, whose groups' names now stand for other groups."""
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    _gen_transform_infos.cache_clear()
    if hasattr(torch._C, _CLEAR_NATIVE_CACHE):
        getattr(torch._C, _CLEAR_NATIVE_CACHE)()


def finished_work() -> Any:
    """What a collective operator returns beside its tensors."""
    return FakeWork().boxed()


def group_in(arguments: dict[str, Any]) -> dist.ProcessGroup:
    """The group among a collective operator's arguments."""
    if "process_group" in arguments:
        return dist.ProcessGroup.unbox(arguments["process_group"])
    group = arguments["group_name"]
    return group if isinstance(group, dist.ProcessGroup) else _resolve_process_group(group)


class LiveMemory(MemTracker):
    """The bytes of the added tensors that are still alive, by torch's tracker.

    The tracker is not entered: it would put gradient hooks on all parameters, and those change how Lite reduces.
    """

    def add(self, tensor: Tensor) -> None:
        self._track(_MemRefType.OTH, tensor)

    @property
    def total(self) -> int:
        return self._curr_mem_snap.get(_CPU, {}).get("Total", 0)

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP frees a gathered weight by resizing its storage."""
        self._track_resize()
        try:
            yield
        finally:
            self._restore_resize()
