"""Keeping what is written to a gathered weight, which FSDP would drop together with its memory.

That memory is copy-on-write from each gather on. Whatever asks for a pointer to write through ends that state: an
in-place operation, on the weight or on any alias such as `.data`, a custom operator, NumPy, or a native kernel. So the
host learns of a write without looking at values, and never waits for the device.
"""

import weakref

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lite.adapters.tensors import write_count
from lite.errors import MisconfigurationException
from lite.tensors.checksums import checksum

from .adapter import copy_on_write, is_copy_on_write, local_tensor
from .layout import is_split, own_box, plain_part


class GatheredWrites:
    """Copies this rank's rows of one gathered weight back to its shard, if anything may have written to them.

    Its methods run without the overrides of tensor subclasses.
    """

    def __init__(self, name: str, gathered: Tensor, shard: DTensor) -> None:
        self._name = name
        self._gathered = gathered
        self._shard = shard
        self._dtype = gathered.dtype
        self._is_split = is_split(gathered)
        self._own_rows = own_box(shard).within(own_box(gathered))
        #: The memory that FSDP gathers into.
        self.values = plain_part(gathered).detach()
        #: By how much all writes have changed the sum of each row. A rank keeps only its own rows, which is right
        #: only if all ranks write the same. So the replica check compares this.
        self.changes = torch.zeros(self.values.shape[:1], dtype=_sum_dtype(gathered), device=gathered.device)
        self._has_been_written = False
        #: The values from the gather, or their row sums. None unless the weight is gathered.
        self._before: Tensor | None = None
        self._version = 0

    @property
    def is_replaced(self) -> bool:
        """Whether `.data` has been assigned since the gather."""
        return not plain_part(self._gathered).is_set_to(self.values)

    def after_gather(self) -> None:
        self._version = write_count(self._gathered)
        snapshot = copy_on_write(self.values)
        # A snapshot is free until a write makes torch copy it. Compiled code asks for such a pointer in every pass.
        self._before = _row_sums(snapshot) if self._has_been_written else snapshot

    def before_free(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        if self.is_replaced or not is_copy_on_write(self.values):
            self._write_back(before if self._has_been_written else _row_sums(before))
            self._has_been_written = True
        else:
            del before
            self.values.data_ptr()  # ends copy-on-write, with no copy by now. torch cannot resize such memory
        if self._is_split and write_count(self._gathered) != self._version:
            # A view of a DTensor may be a copy, and nothing tells a write to it from one to the weight itself.
            raise MisconfigurationException(
                f"A forward wrote to {self._name}, which the tensor axis splits, and such a write can be lost. Write "
                "through its `.data`, as in `weight.data.clamp_(-1, 1)`, or outside the forward."
            )

    def note_unsynced(self, whole: Tensor) -> None:
        """The shard has been filled from whole values that may differ between the ranks."""
        self.changes += _row_sums(own_box(self._gathered).of(whole.detach())).to(self.changes)

    def _write_back(self, earlier_sums: Tensor) -> None:
        values = plain_part(self._gathered).detach()
        if values.shape != self.values.shape or values.dtype != self._dtype:
            raise MisconfigurationException(
                f"{self._name} is sharded, and cannot become a {values.dtype} tensor of shape {tuple(values.shape)}. "
                "Resize or convert the model before `setup`, or use `strategy='ddp'`."
            )
        self.changes += _row_sums(values) - earlier_sums
        rows = self._own_rows.of(values)
        shard = local_tensor(self._shard).detach()
        if rows.dtype != shard.dtype:  # under a `MixedPrecisionPolicy`, what was not written keeps its precision
            exact = shard.to(rows.device)
            rows = torch.where(rows == exact.to(rows.dtype), exact, rows)
        shard.copy_(rows)


class FormerMemory:
    """Memory that a whole weight has left behind. The script may still hold a view of it, such as its `.data`."""

    def __init__(self, name: str, storage: torch.UntypedStorage) -> None:
        self._name = name
        self._storage = weakref.ref(storage)
        self._checksum = checksum(_watched(storage))

    def check(self) -> bool:
        """Raise if it has been written to. Return whether it still exists."""
        storage = self._storage()
        if storage is None:
            return False
        if is_copy_on_write(_as_bytes(storage)):
            return True
        earlier, self._checksum = self._checksum, checksum(_watched(storage))  # `torch.save` asks for a pointer too
        if self._checksum != earlier:
            raise MisconfigurationException(
                f"The script wrote to a tensor that it had taken from {self._name} while that was whole, such as its "
                "`.data`. The weight has been sharded since, so the write did not reach the model. Take the tensor "
                "from the parameter each time, or `clone()` it if you want a copy."
            )
        return True


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _watched(storage: torch.UntypedStorage) -> Tensor:
    return copy_on_write(_as_bytes(storage))


def _sum_dtype(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype == torch.float64 else torch.float32


def _row_sums(values: Tensor) -> Tensor:
    rows = values.flatten(1) if values.ndim > 1 else values[..., None]
    return rows.sum(-1, dtype=_sum_dtype(values)).nan_to_num(0, 0, 0)
