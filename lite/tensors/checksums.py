"""The checksum that tells whether a tensor has changed, or is the same on two ranks, to the last bit."""

from collections.abc import Mapping
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lite.collectives.packing import to_bytes

Key = TypeVar("Key")

#: A tensor is read in chunks of this many words, which bounds the memory for the products.
_CHUNK = 1 << 20
_WORD_OF_SIZE = {1: torch.uint8, 2: torch.int16}
#: Any large odd number. It makes the order of the chunks count.
_CHUNK_FACTOR = 0x2545F4914F6CDD1D


def checksum(tensor: Tensor) -> Tensor:
    """A 64-bit integer on the tensor's device, computed without waiting for that device.

    Each word of the tensor is multiplied by a random factor for its position, and the products wrap around. So any
    change of a value shows, and so do values that have changed places. Strides and the kind of device do not.
    """
    words = to_bytes(tensor).view(_WORD_OF_SIZE.get(tensor.itemsize, torch.int32)) if tensor.numel() else tensor.long()
    factors = _factors(tensor.device)
    total = factors.new_zeros(())
    for chunk in words.flatten().split(_CHUNK):
        total = total * _CHUNK_FACTOR + (chunk * factors[: len(chunk)]).sum()
    return total


def checksums(tensors: Mapping[Key, Tensor]) -> dict[Key, int]:
    """One for each tensor. The host waits for the device once, not once per tensor."""
    totals = [checksum(tensor) for tensor in tensors.values()]
    numbers = torch.stack([total.to(totals[0].device) for total in totals]).tolist() if totals else []
    return dict(zip(tensors, numbers, strict=True))


@cache
def _factors(device: torch.device) -> Tensor:
    """The same in every process, and odd. They come from a generator of their own, so no random stream moves."""
    bits = np.random.PCG64(0).random_raw(_CHUNK) | np.uint64(1)
    return torch.from_numpy(bits.view(np.int64)).to(device)
