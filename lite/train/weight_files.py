"""Building a model without holding it in memory: its weights wait for `setup` in mapped temporary files.

They are ordinary CPU tensors, so every constructor, initializer and loader does exactly what it does without Lite.
On the meta device they would have no values, and only `reset_parameters` could guess them afterwards.

- A weight that is mapped from a checkpoint stays there.
- One that is computed from a checkpoint, as by a change of dtype, goes into the file that a machine's ranks share.
- Any other is about to be initialized, so it gets a file of its own.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from lite.adapters.nn import on_new_parameter
from lite.adapters.tensors import has_storage, without_function_overrides
from lite.collectives.packing import to_bytes
from lite.errors import MisconfigurationException
from lite.integrations.transformers_hub import loading_in_one_thread
from lite.pieces import is_dense
from lite.runtime.job import Job
from lite.strategy import Strategy
from lite.tensors.operators import DESCRIPTIONS, operation_name, tensors_in
from lite.tensors.pages import release_file_pages, release_freed_memory
from lite.train.machine_file import MachineFile

_SMALLEST = 64 << 10  # a process may have only so many mappings
_COPIES = {Tensor.clone, Tensor.to, Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double}


class WeightFiles:
    """One job's temporary files. It does nothing unless the strategy shards the weights over several ranks."""

    def __init__(self, job: Job, strategy: Strategy) -> None:
        self._job = job
        self._strategy = strategy
        self._is_in_use = False
        self._machine_file = MachineFile(job)
        #: The storages that have a file to themselves.
        self._own: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def building(self, empty: bool) -> AbstractContextManager[None]:
        """Surrounds a construction. With `empty` the initializers are skipped, so zeros need not be written."""
        self._is_in_use = self._strategy.shards_weights and self._job.launched and self._job.cluster.world_size > 1
        return self._moving_weights(empty) if self._is_in_use else nullcontext()

    @contextmanager
    def converting(self) -> Iterator[None]:
        """Surrounds the precision's conversion in `setup`."""
        # A copy that has a history would be taken for an activation, and stay in memory.
        with torch.no_grad(), self._moving_weights(empty=True) if self._is_in_use else nullcontext():
            yield

    def finish(self) -> None:
        """All ranks have what they have built so far. A file's space is free once no tensor lies in it."""
        self._machine_file.close()

    @contextmanager
    def _moving_weights(self, empty: bool) -> Iterator[None]:
        if _is_in_memory(folder := _folder()):
            self._job.say_once(f"`init_module` keeps weights in {folder}, which is in memory. Point TMPDIR to a disk.")
        mover = _Mover(self, empty)
        with loading_in_one_thread(), on_new_parameter(mover.registering), mover:
            yield

    def is_from_checkpoint(self, storage: UntypedStorage) -> bool:
        return _is_mapped(storage) and storage not in self._own

    def move_out(self, tensor: Tensor, is_loaded: bool, empty: bool) -> None:
        values = tensor.data
        if values.nbytes < _SMALLEST or tensor.grad_fn is not None or _is_mapped(values.untyped_storage()):
            return
        data = to_bytes(values.contiguous())
        try:
            mapped = self._machine_file.store(data, _folder()) if is_loaded else self._in_own_file(data, empty)
        except OSError as error:
            raise MisconfigurationException(
                f"`init_module` could not keep the weights in {_folder()}: {error.strerror}. Point TMPDIR to a disk "
                "with room for the model: once for loaded weights, and once per process for others."
            ) from error
        tensor.data = mapped.view(values.dtype).view(values.shape)
        del values, data
        release_freed_memory()

    def _in_own_file(self, data: Tensor, empty: bool) -> Tensor:
        with tempfile.NamedTemporaryFile(dir=_folder(), prefix="lite-weights-") as file:
            if empty and not data.max():
                file.truncate(len(data))  # takes no space
            else:
                file.write(data.numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, shared=True, size=len(data), dtype=torch.uint8, device="cpu")
        self._own.add(mapped.untyped_storage())
        return mapped


class _Mover(TorchFunctionMode):
    """Moves each new parameter into a file, and drops a file's pages from memory after every operation on them."""

    def __init__(self, files: WeightFiles, empty: bool) -> None:
        super().__init__()
        self._files = files
        self._empty = empty
        #: The storages in memory whose values were computed from a checkpoint's.
        self._loaded: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def registering(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        with without_function_overrides():
            if parameter is None or not has_storage(parameter) or not _is_plain(parameter.data):
                return
            storage = parameter.untyped_storage()
            if self._files.is_from_checkpoint(storage):
                # `setup` reads it, and the checkpoint stays mapped until its last weight is dropped.
                weakref.finalize(storage, release_file_pages, storage.data_ptr(), storage.nbytes()).atexit = False
            elif type(parameter) is nn.Parameter or storage in self._loaded:  # a quantized weight has a subclass
                self._files.move_out(parameter, storage in self._loaded, self._empty)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if operation_name(func) in DESCRIPTIONS:
            return result
        operands = _storages_in((args, kwargs))
        mapped = list(filter(_is_mapped, operands))
        is_loaded = any(storage in self._loaded or self._files.is_from_checkpoint(storage) for storage in operands)
        # `deepcopy` and `to` make parameters without registering them.
        if func in _COPIES and mapped and _is_plain(result):
            self._files.move_out(result, is_loaded, self._empty)
        if is_loaded:
            self._loaded.update(storage for storage in _storages_in(result) if not _is_mapped(storage))
        for storage in mapped:
            release_file_pages(storage.data_ptr(), storage.nbytes())
        return result


def _storages_in(value: Any) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if _is_plain(tensor)]


def _is_plain(value: Any) -> bool:
    return is_dense(value) and value.is_cpu and has_storage(value)


def _is_mapped(storage: UntypedStorage) -> bool:
    """True for memory that torch has not allocated, which for a weight is nearly always a file's."""
    return not storage.resizable()


def _folder() -> str:
    """/tmp is often in memory, and /var/tmp by convention is not."""
    return os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir())


def _is_in_memory(folder: str) -> bool:
    with suppress(OSError):
        device = os.stat(folder).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        mounts = Path("/proc/self/mountinfo").read_text().splitlines()
        return any(line.split()[2] == number and " - tmpfs " in line for line in mounts)
    return False
