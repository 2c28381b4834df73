"""Checks on the values in a state: whether they have changed, and whether they hold a NaN."""

import io
import pickle
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lite.nested import walk
from lite.pieces import Piece, Stored, is_dense, whole
from lite.tensors.checksums import checksum


def state_checksum(state: Any) -> int:
    """Equal states nearly always get the same number, and others nearly never."""
    pickled = io.BytesIO()
    for path_and_leaf in walk(state):
        with suppress(pickle.PicklingError, AttributeError, TypeError):  # reported when the state is checked
            _ValuePickler(pickled).dump(path_and_leaf)
    return zlib.crc32(pickled.getbuffer())


class _ValuePickler(pickle.Pickler):
    """A tensor's own pickle holds its device and its address in memory, which say nothing about its values."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            return value.shape, value.dtype, int(checksum(value.detach()))
        if isinstance(value, torch.Generator):
            return int(checksum(value.get_state()))
        return tuple(value.shape) if isinstance(value, Piece) else None


def names_with_nan(tensors: Mapping[str, Any], device: torch.device) -> list[str]:
    """The names of those that hold a NaN, on this rank. The host waits for the device once."""
    names = []
    flags = []
    for name, value in tensors.items():
        if isinstance(value, Stored):
            value = whole(value)
        for part in value.parts.values() if isinstance(value, Piece) else [value]:
            if not is_dense(part) or part.is_meta or not part.numel() or part.itemsize == 1:
                continue
            if part.is_floating_point() or part.is_complex():
                # A norm needs no memory. A sum would make a NaN of two infinities, and XLA's maximum drops NaN.
                flags.append(torch.linalg.vector_norm(part.detach()).isnan().to(device))
                names.append(name)
    found = torch.stack(flags).tolist() if flags else []
    return [name for name, has_nan in zip(names, found, strict=True) if has_nan]
