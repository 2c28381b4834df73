"""Finding, on the CPU, the calls at which the host would wait for a GPU.

    with device_waits() as waits:
        train_one_step()
    assert waits == []  # or else entries such as "tolist at lite/train/fingerprints.py:53"

All tensors are on the CPU here, so a rule says which would be on the device: those from before the block, and all that
is computed from one. Scalars, bytes and flags from before, such as Adam's counts and generator states, are the host's.
"""

import sys
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lite.tensors.operators import tensors_in, written_by

ROOT = Path(__file__).parent.parent
#: "Made" is for `torch.zeros` and its like, whose `device=` cannot be told apart here.
DEVICE, HOST, MADE = "device", "host", "made"


@contextmanager
def device_waits():
    """Yields a list, which gets an entry for each read of a device's value and each blocking copy to the device."""
    counter = _Counter()
    with ExitStack() as stack:
        for name in ("tolist", "numpy", "cpu"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, counter.reading(name)))
        stack.enter_context(mock.patch.object(torch.Tensor, "to", counter.moving(torch.Tensor.to)))
        stack.enter_context(mock.patch.object(torch, "tensor", counter.filling(torch.tensor)))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cpu", property(counter.is_on_host)))
        stack.enter_context(counter)
        yield counter.waits


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        self._places = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor comes back with its local tensors
        kwargs = kwargs or {}
        is_from_python = func is torch.ops.aten.lift_fresh.default
        places = {HOST} if is_from_python else set(map(self._place, tensors_in((args, kwargs))))
        if DEVICE in places and _needs_values(func, args):
            self._note(func.overloadpacket.__name__)
        result = func(*args, **kwargs)
        place = DEVICE if DEVICE in places else HOST if places == {HOST} else MADE
        for tensor in (*tensors_in([result]), *written_by(func, args, kwargs)):
            self._put(tensor, place)
        return result

    def is_on_host(self, tensor):
        """For `is_cpu`, so that code takes the branch that it would take on a GPU."""
        return self._place(tensor) != DEVICE

    def reading(self, name):
        original = getattr(torch.Tensor, name)

        def read(tensor, *args, **kwargs):
            if self._place(tensor) != DEVICE:
                return original(tensor, *args, **kwargs)
            self._note(name)
            result = original(tensor, *args, **kwargs)
            return self._put(result.clone(), HOST) if name == "cpu" else result

        return read

    def moving(self, original):
        def to(tensor, *args, **kwargs):
            result = original(tensor, *args, **kwargs)
            target = kwargs.get("device", args[0] if args else None)
            if isinstance(target, str) and target == "cpu":
                return result.cpu()
            if not isinstance(target, torch.device) or self._place(tensor) != HOST:
                return result
            if not kwargs.get("non_blocking"):
                self._note("a blocking copy")
            return self._put(result.clone(), DEVICE)

        return to

    def filling(self, original):
        def tensor(*args, **kwargs):
            result = original(*args, **kwargs)
            if isinstance(kwargs.get("device"), torch.device):  # code that means the host says "cpu"
                self._note("a blocking copy")
                self._put(result, DEVICE)
            return result

        return tensor

    def _place(self, tensor):
        if not _has_memory(tensor):
            return DEVICE
        from_before = DEVICE if tensor.ndim and tensor.dtype not in (torch.uint8, torch.bool) else MADE
        return self._places.get(tensor.untyped_storage(), from_before)

    def _put(self, tensor, place):
        if _has_memory(tensor):
            self._places[tensor.untyped_storage()] = place
        return tensor

    def _note(self, what):
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or frame.f_globals.get("__name__", "").startswith("torch."):
            frame = frame.f_back
        self.waits.append(f"{what} at {frame.f_code.co_filename.removeprefix(f'{ROOT}/')}:{frame.f_lineno}")


def _has_memory(tensor):
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _needs_values(func, args):
    """Whether the operator's result, or its shape, depends on its arguments' values."""
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
