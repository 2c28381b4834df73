"""Other tensors on a weight's memory, which stay behind when an engine moves the weight."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lite.adapters.storage import WeakStorage, copy_on_write, is_copy_on_write, weak_storage
from lite.adapters.tensors import has_storage, without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.tensors.checksums import checksum


class StaleViews:
    """The memory that one model's weights have left, for as long as the script has a view of it, such as a `.data`.

    In plain PyTorch a write to it would change the model. Here it cannot, so it raises.
    """

    def __init__(self) -> None:
        self._memories: list[_FormerMemory] = []

    def add(self, name: str, reference: WeakStorage) -> None:
        """The weight of this name no longer lies in that memory."""
        storage = reference()
        if storage is not None:
            self._memories.append(_FormerMemory(name, storage))

    @contextmanager
    def watching(self, module: nn.Module, device: torch.device) -> Iterator[None]:
        """Around code that may move the weights. A move to the job's `device` leaves copies in plain PyTorch too."""
        before = {name: weak_storage(storage) for name, storage in _storages(module) if storage.device == device}
        yield
        seen = {storage for _, storage in _storages(module)}
        for name, reference in before.items():
            storage = reference()
            # A mapped file would have to be read whole at every check.
            if storage is not None and storage not in seen and _notice_writes(storage):
                seen.add(storage)
                self.add(name, reference)

    def check(self) -> None:
        """Raise if any of it has been written to, and free what the script has let go of."""
        changed = [memory.name for memory in self._memories if memory.has_changed()]
        self._memories = [memory for memory in self._memories if memory.is_still_viewed()]
        if changed:
            raise MisconfigurationException(
                f"The script wrote to a tensor that it had taken from {changed[0]} earlier, such as its `.data`. The "
                "weight has been sharded or moved since, so the write did not reach the model. Take the tensor from "
                "the parameter each time, or `clone()` it if you want a copy."
            )


class _FormerMemory:
    """It holds the memory from one check to the next, since the script may write and then drop its view."""

    def __init__(self, name: str, storage: UntypedStorage) -> None:
        self.name = name
        self._storage: Any = storage
        self._take_checksum()

    def _take_checksum(self) -> None:
        self._checksum = checksum(_as_bytes(self._storage))
        _notice_writes(self._storage)

    def has_changed(self) -> bool:
        if is_copy_on_write(_as_bytes(self._storage)) and self._storage.resizable():
            return False
        earlier = self._checksum
        self._take_checksum()  # `torch.save` asks for a pointer too
        return bool(self._checksum != earlier)

    def is_still_viewed(self) -> bool:
        reference = weak_storage(self._storage)
        del self._storage
        self._storage = reference()
        return self._storage is not None


def refuse_tying_by_data(module: nn.Module, device: torch.device) -> None:
    """For an engine that gives each parameter memory of its own, which would untie those of `a.data = b.data`."""
    owners: dict[tuple[UntypedStorage, Any], tuple[str, bool]] = {}
    with without_subclass_overrides():
        for name, weight in module.named_parameters():
            if _has_memory(weight) and weight.device == device:
                place = weight.untyped_storage(), weight.storage_offset() * weight.itemsize
                first, is_trained = owners.setdefault(place, (name, weight.requires_grad))
                if first != name and (is_trained or weight.requires_grad):
                    raise MisconfigurationException(
                        f"{name} and {first} are two parameters on the same memory, as after `a.data = b.data`, and "
                        "sharding would untie them. Give both layers one parameter, as in `head.weight = "
                        "embedding.weight`, `clone()` one if they should not be tied, or use `strategy='ddp'`."
                    )


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and has_storage(tensor) and tensor.numel() > 0


def _storages(module: nn.Module) -> Iterator[tuple[str, UntypedStorage]]:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        with without_subclass_overrides():
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            storage = local.untyped_storage() if _has_memory(local) else None
        if storage is not None:
            yield name, storage


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _notice_writes(storage: UntypedStorage) -> bool:
    """Make the memory copy-on-write, if that can tell of all writes. It cannot where NumPy or a file has it too."""
    if storage.resizable():
        with suppress(RuntimeError):
            copy_on_write(_as_bytes(storage))
            return True
    return False
