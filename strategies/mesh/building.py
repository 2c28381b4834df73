"""Building a model without holding it in memory: its weights wait for `setup` in mapped temporary files.

They are ordinary CPU tensors, so every constructor, initializer and loader does exactly what it does without Lite.
On the meta device they would have no values, and only `reset_parameters` could guess them afterwards.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lite.adapters.nn import on_new_parameter
from lite.adapters.tensors import has_storage, without_function_overrides
from lite.collectives.packing import to_bytes
from lite.errors import MisconfigurationException
from lite.runtime.job import Job

_LIBC = ctypes.CDLL(None)
_SMALLEST = 64 << 10  # a process may have only so many mappings
_COPIES = {Tensor.clone, Tensor.to, Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double}
#: The storages that lie in these temporary files.
_in_files: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def release_freed_memory() -> None:
    """glibc keeps the pages of freed tensors, and cannot fit the next aligned tensor of that size into them."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


@contextmanager
def weights_in_files(job: Job, empty: bool) -> Iterator[None]:
    """With `empty`, the initializers are skipped, so weights that are all zero need not be written."""
    # /tmp is often in memory, and /var/tmp by convention is not.
    folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir())
    if _is_in_memory(folder):
        job.say_once(f"`init_module` keeps weights in {folder}, which is in memory. Point TMPDIR to a disk.")
    files = _Files(folder, empty)
    with on_new_parameter(files.registering), files:
        yield


class _Files(TorchFunctionMode):
    """Moves each new parameter into a file, and drops its pages from memory after every operation on it."""

    def __init__(self, folder: str, empty: bool) -> None:
        super().__init__()
        self._folder = folder
        self._empty = empty

    def registering(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if type(parameter) is nn.Parameter:
            with without_function_overrides():
                self._move_out(parameter)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        storages = [operand.untyped_storage() for operand in (*args, *kwargs.values()) if _is_plain(operand)]
        # `deepcopy` and `to` make parameters without registering them. Their source may be a mapped checkpoint.
        if func in _COPIES and not all(storage.resizable() for storage in storages):
            self._move_out(result)
        for storage in filter(_in_files.__contains__, storages):  # the file keeps the content
            _LIBC.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)
        return result

    def _move_out(self, tensor: Tensor) -> None:
        if not _is_plain(tensor) or tensor.nbytes < _SMALLEST or tensor.grad_fn is not None:
            return
        storage = tensor.untyped_storage()
        if not storage.resizable():  # it is in a file already: one of these, or a checkpoint that was mapped
            return
        data = to_bytes(tensor.detach().contiguous())
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder, prefix="lite-weights-") as file:
                if self._empty and not data.max():
                    file.truncate(len(data))  # takes no space
                else:
                    file.write(data.numpy().data)
                file.flush()
                mapped = torch.from_file(file.name, shared=True, size=len(data), dtype=torch.uint8, device="cpu")
        except OSError as error:
            raise MisconfigurationException(
                f"`init_module` could not keep the weights in {self._folder}: {error.strerror}. Point TMPDIR to a "
                "disk with room for the model once per process."
            ) from error
        tensor.data = mapped.view(tensor.dtype).view(tensor.shape)
        _in_files.add(mapped.untyped_storage())
        release_freed_memory()


def _is_plain(value: Any) -> bool:
    dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized
    return dense and value.is_cpu and has_storage(value)


def _is_in_memory(folder: str) -> bool:
    with suppress(OSError):
        device = os.stat(folder).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        mounts = Path("/proc/self/mountinfo").read_text().splitlines()
        return any(line.split()[2] == number and " - tmpfs " in line for line in mounts)
    return False
