"""Which tensors would be on the host in a job on GPUs. All others count as the device's.

A tensor is the host's if Lite makes it from a buffer, without a device or with "cpu", or from another such tensor. Any
`torch.device` stands for the GPU, except that of a channel which meets over gloo.
"""

import functools
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from lite.collectives.channel import Channel
from lite.runtime.job import Job

HOST = torch.device("cpu")
DEVICE = torch.device("cpu")

_MAKERS = {
    torch: "empty zeros ones full tensor arange randperm frombuffer from_numpy empty_like zeros_like cat stack",
    Tensor: "new_empty new_zeros clone contiguous to cpu",
}


def on_host(tensor):
    """Declare that this tensor, with its views, would be on the CPU."""
    tensor.untyped_storage().is_on_host = True
    return tensor


def is_on_host(tensor):
    return _is_plain(tensor) and hasattr(tensor.untyped_storage(), "is_on_host")


@contextmanager
def tracking_placement():
    with ExitStack() as stack:
        for owner, names in _MAKERS.items():
            for name in names.split():
                stack.enter_context(mock.patch.object(owner, name, _placing(getattr(owner, name))))
        stack.enter_context(mock.patch.object(Tensor, "is_cpu", property(_is_cpu)))
        stack.enter_context(mock.patch.object(Job, "device", DEVICE))
        stack.enter_context(mock.patch.object(Channel, "__init__", _choosing_a_side(Channel.__init__)))
        stack.enter_context(mock.patch.object(Channel, "wait", _waiting_as_on_a_gpu(Channel.wait)))
        yield


def _is_plain(tensor):
    return type(tensor) is Tensor and tensor.layout == torch.strided


def _caller_is_in(package):
    return sys._getframe(2).f_globals.get("__name__", "").startswith(package)


def _is_cpu(tensor):
    """Lite's collectives choose their path by this. Elsewhere it chooses kernels, which must stay the CPU's."""
    return is_on_host(tensor) if _caller_is_in("lite.collectives.") else tensor.device.type == "cpu"


def _placing(maker):
    @functools.wraps(maker)
    def make(*args, **kwargs):
        result = maker(*args, **kwargs)
        if not (_caller_is_in("lite.") and _is_plain(result)):
            return result
        source = args[0][0] if maker.__name__ in ("cat", "stack") else args[0] if args else None
        belongs_on_host = _belongs_on_host(maker.__name__, source, [kwargs.get("device"), *args[1:2]])
        if result is source and belongs_on_host != is_on_host(source):
            result = result.clone()  # a move between the two sides copies
        return on_host(result) if belongs_on_host else result

    return make


def _belongs_on_host(name, source, arguments):
    for argument in arguments:
        if isinstance(argument, (str, torch.device)):
            return isinstance(argument, str) or argument is HOST
        if name == "to" and isinstance(argument, Tensor):
            return is_on_host(argument)
    return name == "cpu" or not isinstance(source, Tensor) or is_on_host(source)


def _choosing_a_side(original):
    def __init__(channel, group=None, watchdog=None, device=None):
        original(channel, group, watchdog, device)
        if group is not None and (device is DEVICE or (device is not None and "gloo" not in dist.get_backend(group))):
            channel._tree_thread = None
        else:
            channel.device = HOST

    return __init__


def _waiting_as_on_a_gpu(original):
    def wait(channel, call, work, **options):
        return original(channel, call, work, **options) if channel.device is HOST else work.wait()

    return wait
