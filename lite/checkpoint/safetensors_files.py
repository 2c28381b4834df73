"""Safetensors files: reading parts of their tensors, and writing them one tensor at a time."""

import json
import os
import weakref
from collections.abc import Mapping
from functools import cache
from typing import IO, Any

import torch
from torch import Tensor

from lite.checkpoint.archive import damaged
from lite.checkpoint.shards import INDEX
from lite.checkpoint.storage import Kind, Location, local_file, reading
from lite.collectives.packing import to_bytes
from lite.errors import MisconfigurationException, import_extra
from lite.integrations.transformers_hub import WEIGHTS, WEIGHTS_INDEX
from lite.pieces import Box, Piece, Stored, is_dense, whole
from lite.tensors.pages import release_file_pages, release_freed_memory

SUFFIX = ".safetensors"
#: A file begins with the length of its header in this many bytes, and the header is padded to a multiple of it.
_LENGTH_BYTES = 8
#: The first bytes of what `torch.save` writes, and of what it wrote before version 1.6.
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


# Reading


def holds_safetensors(where: Location, kind: Kind) -> bool:
    """Whether it is such a file or a hub folder of them. `save` writes torch's format under any name."""
    with reading(where):
        if kind is Kind.FOLDER:
            names = where.names()
            return INDEX not in names and (WEIGHTS in names or WEIGHTS_INDEX in names)
        if not where.shown.lower().endswith(SUFFIX):
            return False
        return where.fs.cat_file(where.path, start=0, end=4) not in _TORCH_STARTS


def read_safetensors(where: Location, kind: Kind) -> dict[str, Stored]:
    """The tensors of a file or a hub folder, unread. The format has no checksums, so only sizes are verified."""
    if kind is Kind.FILE:
        return _OpenFile(where).tensors()
    with reading(where):
        names = where.names()
        if WEIGHTS in names:  # transformers prefers it too
            return _OpenFile(where.child(WEIGHTS)).tensors()
        index = where.child(WEIGHTS_INDEX).read_bytes()
    try:
        file_names = dict(json.loads(index)["weight_map"])
        needed = sorted(set(file_names.values()))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(where, f"its {WEIGHTS_INDEX} cannot be read") from error
    tensors: dict[str, Stored] = {}
    for name in needed:
        if name not in names:
            raise damaged(where, f"{name} is missing")
        tensors |= _OpenFile(where.child(name)).tensors()
    if absent := sorted(file_names.keys() - tensors.keys()):
        raise damaged(where, f"{file_names[absent[0]]} lacks {absent[0]}")
    return tensors


class _OpenFile:
    """Stays the same file for as long as one of its tensors is unread, even if a save replaces it."""

    def __init__(self, where: Location) -> None:
        self._where = where
        self._library = import_extra("safetensors", "safetensors")
        with local_file(where) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def mapped(self) -> Any:
        """A context in which the library reads it. The pages that were read leave memory afterwards."""
        return self._library.safe_open(f"/dev/fd/{self._descriptor}", "pt")

    def tensors(self) -> dict[str, Stored]:
        try:
            with self.mapped() as file:
                return {name: _InFile(self, name, file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        except self._library.SafetensorError as error:
            raise damaged(self._where, str(error)) from None


class _InFile(Stored):
    """A tensor of which any box can be read by itself."""

    def __init__(self, file: _OpenFile, name: str, mapped: Tensor) -> None:
        super().__init__(mapped.shape, mapped.dtype, {})
        self._file = file
        self._name = name

    def read_into(self, parts: Mapping[Box, Tensor]) -> None:
        with self._file.mapped() as file:
            for box, part in parts.items():
                part.copy_(file.get_slice(self._name)[tuple(map(slice, box.offsets, box.ends))])


# Writing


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
