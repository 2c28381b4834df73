"""Notes what a rank would launch on NCCL, and refuses at once what torch's NCCL backend would.

It listens at the dispatcher, which every collective passes, DDP's and DTensor's too.
"""

import functools
import inspect
import math
import pickle
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lite.runtime.launch import in_place
from lite.tensors.operators import tensors_in
from tests.strict_nccl.placement import is_on_host
from tests.strict_nccl.replay import Collective, NCCLFault, Transfer

WITH_GLOO = "cpu:gloo,cuda:nccl"
#: What the groups really are that would have NCCL. Those that are gloo's alone are called "gloo".
_STAND_IN = "cpu:gloo"
_OPERATORS = """
    broadcast_ allreduce_ allreduce_coalesced_ reduce_ allgather_ _allgather_base_ allgather_coalesced_
    allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_
    gather_ scatter_ alltoall_ alltoall_base_ barrier send recv_ recv_any_source_
"""
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_UNSUPPORTED_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_BITWISE = [int(op) for op in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)]
#: What NaN counts as in each reduction that drops it.
_NEUTRAL = {int(dist.ReduceOp.MIN): math.inf, int(dist.ReduceOp.MAX): -math.inf}


@contextmanager
def acting_as_nccl(name, folder):
    """`name` is the backend's, as the job sees it. The ranks' launches go to files in `folder`."""
    backend = _Backend(name, folder)
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("c10d", "IMPL"))
        for operator in _OPERATORS.split():
            listener = functools.partial(backend.launch, getattr(torch.ops.c10d, operator).default)
            library.impl(operator, listener, "BackendSelect", with_keyset=True)
        stack.enter_context(mock.patch.object(in_place, "backend_for", lambda *_: _STAND_IN))
        stack.enter_context(mock.patch.object(c10d, "_get_split_source", lambda _: None))
        stack.enter_context(mock.patch.object(torch.cuda.nccl, "version", tuple))  # torch logs it with an error
        for owner, attribute, wrapper in (
            (c10d, "_new_process_group_helper", backend.new_group),
            (dist, "get_backend", backend.name_of),
            (dist, "batch_isend_irecv", backend.fuse),
            (dist.Work, "wait", backend.wait),
        ):
            stack.enter_context(mock.patch.object(owner, attribute, _around(getattr(owner, attribute), wrapper)))
        yield


def read_launches(folder):
    launches = {}
    for path in Path(folder).iterdir():
        own = launches[int(path.name)] = []
        with path.open("rb") as file:
            while file.peek(1):
                own.append(pickle.load(file))
    return launches


class _Backend:
    def __init__(self, name, folder):
        self._name = name
        self._folder = folder
        self._works = set()
        #: The transfers of the `batch_isend_irecv` that is running.
        self._fused = None

    def name_of(self, original, group=None):
        return self._name if original(group) == _STAND_IN else original(group)

    def new_group(self, original, *args, **kwargs):
        """torch splits the default group once that has a device. NCCL then needs every rank, members or not."""
        call = inspect.signature(original).bind(*args, **kwargs).arguments
        members = list(call["global_ranks_in_group"])
        connects_now = call.pop("device_id", None) is not None
        if not members:
            group, store = _served_by_gloo(*original(**call))
            group.bound_device_id = torch.device("cpu", 0)
            return group, store
        is_member = dist.get_rank() in members
        has_nccl = call["backend"] == _STAND_IN
        if dist.group.WORLD.bound_device_id is not None and (has_nccl or not is_member):
            self._note(Collective("a split", "0", list(range(dist.get_world_size())), _where()))
        elif is_member and has_nccl and connects_now:
            self._note(Collective("a start", call["group_name"], members, _where()))
        return _served_by_gloo(*original(**call))

    def launch(self, operator, keyset, *args):
        call = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        name = operator.overloadpacket.__name__
        group = dist.ProcessGroup.unbox(call["process_group"])
        if not self._goes_to_nccl(name, group, list(tensors_in(args))):
            return operator.redispatch(keyset & _BELOW, *args)
        _refuse_what_nccl_lacks(name, call)
        if "reduce_op" in call and call["reduce_op"].op() in _NEUTRAL:
            for tensor in filter(torch.is_floating_point, tensors_in(args)):
                tensor.data.masked_fill_(tensor.isnan(), _NEUTRAL[call["reduce_op"].op()])
        self._note_call(name, group, call)
        result = operator.redispatch(keyset & _BELOW, *args)
        work = result[-1] if isinstance(result, tuple) else result
        self._works.add(dist.Work.unbox(work))
        return result

    def fuse(self, original, operations):
        self._fused = []
        works = original(operations)
        transfers, self._fused = self._fused, None
        if transfers:
            self._note(transfers)
        return works

    def wait(self, original, work, *timeout):
        if timeout and work in self._works:
            raise NCCLFault(f"A wait with a timeout stalls the host, and aborts NCCL when it runs out, at {_where()}.")
        self._works.discard(work)  # it holds its tensors, and they their graphs
        return original(work, *timeout)

    def _goes_to_nccl(self, name, group, tensors):
        if c10d.get_backend(group) != _STAND_IN:
            return False
        sides = {is_on_host(tensor) for tensor in tensors if tensor.numel()} or set(map(is_on_host, tensors))
        if True in sides and (False in sides or self._name != WITH_GLOO):
            raise NCCLFault(f"{name} gets a CPU tensor where one on the device is due, at {_where()}.")
        return True not in sides

    def _note_call(self, name, group, call):
        members = dist.get_process_group_ranks(group)
        if name not in ("send", "recv_"):
            self._note(Collective(name, group.group_name, members, _where()))
            return
        ends = (dist.get_rank(), members[call["dst"]]) if name == "send" else (members[call["src"]], dist.get_rank())
        transfer = Transfer(group.group_name, *ends, call["tag"], call["tensors"][0].nbytes, _where())
        if self._fused is None:
            self._note([transfer])
        else:
            self._fused.append(transfer)

    def _note(self, launch):
        with Path(self._folder, str(dist.get_rank())).open("ab") as file:
            pickle.dump(launch, file)


def _served_by_gloo(group, store):
    """torch leaves a group's default backend unset where it is given by device."""
    if isinstance(group, dist.ProcessGroup):
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    return group, store


def _refuse_what_nccl_lacks(name, call):
    lacks = []
    if name == "recv_any_source_":
        lacks.append("a receive from any rank")
    if "reduce_op" in call and call["reduce_op"].op() in _BITWISE:
        lacks.append("bitwise reductions")
    for tensor in tensors_in(call):
        if tensor.layout != torch.strided or tensor.dtype in _UNSUPPORTED_DTYPES:
            lacks.append(f"{tensor.layout} tensors of {tensor.dtype}")
        elif not any(tensor.is_contiguous(memory_format=form) for form in _formats(tensor)):
            lacks.append("tensors that are not contiguous")
    if lacks:
        raise NCCLFault(f"NCCL does not support {lacks[0]}, which {name} gets at {_where()}.")


def _formats(tensor):
    with_channels_last = {4: [torch.channels_last], 5: [torch.channels_last_3d]}
    return [torch.contiguous_format, *with_channels_last.get(tensor.ndim, [])]


def _around(original, wrapper):
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


def _where():
    """The innermost line of Lite, an engine or the test."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch", "tests.strict_nccl")):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"
