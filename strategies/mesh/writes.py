"""Keeping what is written to a gathered weight, which FSDP would drop together with its memory.

That memory is copy-on-write from each gather on. Whatever asks for a pointer to write through ends that state: an
in-place operation, on the weight or on any alias such as `.data`, a custom operator, NumPy, or a native kernel. So the
host learns of a write without looking at values, and never waits for the device.
"""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lite.adapters.storage import copy_on_write, is_copy_on_write
from lite.adapters.tensors import write_count
from lite.errors import MisconfigurationException

from .adapter import local_tensor
from .layout import is_split, own_box, plain_part


class GatheredWrites:
    """Copies this rank's rows of one gathered weight back to its shard, if anything may have written to them.

    Its methods run without the overrides of tensor subclasses.
    """

    def __init__(self, name: str, gathered: Tensor, shard: DTensor) -> None:
        self._name = name
        self._gathered = gathered
        self._shard = shard
        self._is_split = is_split(gathered)
        self._own_rows = own_box(shard).within(own_box(gathered))
        #: The memory that FSDP gathers into.
        self.values = plain_part(gathered).detach()
        #: By how much all writes have changed the sum of each row. A rank keeps only its own rows, which is right
        #: only if all ranks write the same. So the replica check compares this.
        self.changes = torch.zeros(self.values.shape[:1], dtype=_sum_dtype(gathered), device=gathered.device)
        #: Whether a gather takes the row sums at once, in place of a snapshot.
        self._sums_early = False
        #: The values from the gather, or their row sums. None unless the weight is gathered.
        self._before: Tensor | None = None
        self._version = 0
        #: Whether the last `before_free` has written to the shard.
        self.has_written_back = False

    @property
    def is_replaced(self) -> bool:
        """Whether `.data` has been assigned since the gather."""
        return not plain_part(self._gathered).is_set_to(self.values)

    def follow_new_memory(self) -> None:
        """Lite itself has given the gathered weight other memory."""
        self.values = plain_part(self._gathered).detach()

    def after_gather(self) -> None:
        self._version = write_count(self._gathered)
        snapshot = copy_on_write(self.values)
        # A snapshot is free until a write makes torch copy it. Compiled code asks for such a pointer in every pass.
        self._sums_early = self._sums_early or not _copies_in_order(snapshot)
        self._before = _row_sums(snapshot) if self._sums_early else snapshot

    def before_free(self) -> None:
        before, self._before = self._before, None
        self.has_written_back = before is not None and (self.is_replaced or not is_copy_on_write(self.values))
        if before is None:
            return
        if self.has_written_back:
            self._write_back(before if self._sums_early else _row_sums(before))
            self._sums_early = True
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
        if values.shape != self.values.shape or values.dtype != self.values.dtype:
            raise MisconfigurationException(
                f"{self._name} is sharded, and cannot become a {values.dtype} tensor of shape {tuple(values.shape)}. "
                "Resize or convert the model before `setup`, or use `strategy='ddp'`."
            )
        self.changes += _row_sums(values) - earlier_sums
        rows = self._own_rows.of(values)
        shard = local_tensor(self._shard).detach()
        if rows.dtype != shard.dtype:  # if it is gathered in half precision, what was not written keeps its precision
            exact = shard.to(rows.device)
            rows = torch.where(rows == exact.to(rows.dtype), exact, rows)
        shard.copy_(rows)


def _copies_in_order(values: Tensor) -> bool:
    """torch makes the copy for a write on CUDA's default stream, which waits for no other."""
    return not values.is_cuda or torch.cuda.current_stream(values.device) == torch.cuda.default_stream(values.device)


def _sum_dtype(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype == torch.float64 else torch.float32


def _row_sums(values: Tensor) -> Tensor:
    rows = values.flatten(1) if values.ndim > 1 else values[..., None]
    return rows.sum(-1, dtype=_sum_dtype(values)).nan_to_num(0, 0, 0)
