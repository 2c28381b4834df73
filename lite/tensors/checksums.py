"""The checksum that tells whether a tensor has changed, or is the same on two ranks, to the last bit."""

from collections.abc import Mapping
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lite.collectives.packing import to_bytes

Key = TypeVar("Key")

#: A tensor is read as rows of this many words.
_ROW = 1 << 16
#: The products of one row fit into a CPU's cache. A GPU wants few and large operations.
_ROWS_AT_ONCE_ON_A_GPU = 256
_WORD_OF_SIZE = {1: torch.uint8, 2: torch.int16}
#: Any large odd number. Its powers make the order of the rows count.
_ROW_FACTOR = 0x2545F4914F6CDD1D


def checksum(tensor: Tensor) -> Tensor:
    """A 64-bit integer on the tensor's device, computed without waiting for that device.

    Each word of the tensor is multiplied by a random factor for its position, and the products wrap around. So any
    change of a value shows, and so do values that have changed places. Strides and the kind of device do not.
    """
    factors = _factors(tensor.device)
    if not tensor.numel():
        return factors.new_zeros(())
    words = to_bytes(tensor).view(_WORD_OF_SIZE.get(tensor.itemsize, torch.int32)).flatten()
    if len(words) <= _ROW:
        return (words * factors[: len(words)]).sum()
    rest = len(words) % _ROW
    rows = words[rest:].view(-1, _ROW)
    at_once = 1 if words.is_cpu else _ROWS_AT_ONCE_ON_A_GPU
    row_sums = factors.new_empty(len(rows))  # a small result after each large product would fragment the heap
    for block, sums in zip(rows.split(at_once), row_sums.split(at_once), strict=True):
        torch.sum(block * factors, 1, out=sums)
    powers = torch.full_like(row_sums, _ROW_FACTOR).cumprod(0)
    return checksum(words[:rest]) + (row_sums * powers).sum()


def checksums(tensors: Mapping[Key, Tensor]) -> dict[Key, int]:
    """One for each tensor. The host waits for the device once, not once per tensor."""
    totals = [checksum(tensor) for tensor in tensors.values()]
    numbers = torch.stack([total.to(totals[0].device) for total in totals]).tolist() if totals else []
    return dict(zip(tensors, numbers, strict=True))


@cache
def _factors(device: torch.device) -> Tensor:
    """The same in every process, and odd. They come from a generator of their own, so no random stream moves."""
    bits = np.random.PCG64(0).random_raw(_ROW) | np.uint64(1)
    return torch.from_numpy(bits.view(np.int64)).to(device)
