"""Safetensors files: reading parts of their tensors, and writing them one tensor at a time."""

import json
from collections.abc import Mapping
from functools import cache
from typing import IO, Any

import torch
from torch import Tensor

from lite.collectives.packing import to_bytes
from lite.errors import MisconfigurationException, import_extra
from lite.pieces import Piece, Stored, is_dense, whole
from lite.tensors.pages import release_file_pages, release_freed_memory

SUFFIX = ".safetensors"
#: A file begins with the length of its header in this many bytes, and the header is padded to a multiple of it.
_LENGTH_BYTES = 8


def header(tensors: Mapping[str, Tensor | Stored]) -> bytes:
    """The start of a file in which the values of these tensors follow in order. The library wants all at once."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + size_of(tensor)
        entries[name] = {"dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def append_values(file: IO[bytes], value: Tensor | Stored) -> None:
    """Write a tensor's values, and keep none of them in memory."""
    tensor = whole(value) if isinstance(value, Stored) else value.cpu()
    file.write(to_bytes(tensor).numpy().data)
    release_file_pages(tensor.data_ptr(), tensor.nbytes)
    del tensor
    release_freed_memory()


def write_tensors(weights: Mapping[str, Any], file: IO[bytes]) -> None:
    """Write a whole file, with one tensor in memory at a time."""
    ordered = in_file_order(weights)
    file.write(header(ordered))
    for value in ordered.values():
        append_values(file, value)


def in_file_order(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Wide dtypes come first, so that every tensor is aligned. Raises for what the format cannot hold."""
    others = [name for name, value in weights.items() if not (is_dense(value) or isinstance(value, (Stored, Piece)))]
    if others:
        raise MisconfigurationException(
            f"safetensors cannot hold {others[:8]}, which are not ordinary tensors. Use a torch file: `lite.save`, or "
            "`lite export` to a name that ends in .pt."
        )
    return dict(sorted(weights.items(), key=lambda entry: -entry[1].dtype.itemsize))


def size_of(tensor: Tensor | Stored) -> int:
    """In bytes."""
    return tensor.shape.numel() * tensor.dtype.itemsize


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    """What the library calls it."""
    library = import_extra("safetensors.torch", "safetensors")
    try:
        sample = library.save({"sample": torch.empty(0, dtype=dtype, device="cpu")})
    except Exception as error:  # its type differs between the library's versions
        raise MisconfigurationException(f"safetensors cannot hold {dtype}. Use a torch file.") from error
    return str(json.loads(sample[_LENGTH_BYTES:])["sample"]["dtype"])
