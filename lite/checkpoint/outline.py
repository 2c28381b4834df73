"""What a verified file holds, found out without running its code or reading its tensors."""

import pickle
from collections import OrderedDict
from dataclasses import dataclass
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile

import torch
from torch.serialization import StorageType

from lite.checkpoint.archive import damaged, opened_archive
from lite.checkpoint.byte_range import FileRange
from lite.checkpoint.storage import Location, reading

#: Stands for a value of which only the place is known.
UNREAD = object()


class Unopened:
    """Stands for an object of any class that the pickle names, and takes whatever it is given."""

    #: What the objects of one file were given.
    insides: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Unopened":
        cls.insides.append((arguments, keywords))
        return super().__new__(cls)

    def _take(self, *arguments: Any) -> None:
        self.insides.append(arguments)

    __setstate__ = __setitem__ = append = extend = add = _take

    def __call__(self, *arguments: Any) -> "Unopened":
        return self


@dataclass(eq=False)
class TensorOutline:
    """A tensor without its values."""

    shape: torch.Size
    dtype: torch.dtype


class Outline(NamedTuple):
    """A file's content without its values and classes."""

    #: With a `TensorOutline` for each tensor, and an `Unopened` for each object of another class.
    content: Any
    #: What those objects hold, which may be sharded tensors too.
    insides: list[Any]


def read_outline(file: IO[bytes], where: Location) -> Outline:
    with reading(where):
        try:
            with opened_archive(FileRange(file), where) as archive:
                sizes = {record.filename.partition("/")[2]: record.file_size for record in archive.infolist()}
                top_folder = archive.namelist()[0].partition("/")[0]
                with archive.open(f"{top_folder}/data.pkl") as stream:
                    outliner = _Outliner(stream, sizes)
                    return Outline(outliner.load(), outliner.insides)
        except MemoryError:
            raise damaged(where, "its pickle claims more memory than there is") from None


class _Outliner(pickle.Unpickler):
    """It imports nothing, and calls nothing but the few functions below."""

    def __init__(self, stream: IO[bytes], record_sizes: dict[str, int]) -> None:
        super().__init__(stream)
        self._record_sizes = record_sizes
        self.insides: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch":
            # torch's pickles name a tensor's dtype by a class such as `FloatStorage`.
            known = StorageType(name).dtype if name.endswith("Storage") else vars(torch).get(name)
            if isinstance(known, torch.dtype) or known is torch.Size:
                return known
        if module.startswith("torch.") and name.startswith("_rebuild_tensor"):
            return _outline_tensor
        if module.startswith("torch.") and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type(name, (Unopened,), {"__module__": module, "insides": self.insides})

    def persistent_load(self, reference: Any) -> torch.dtype:
        """In place of a storage, its dtype."""
        _, kind, key, _, count = reference
        dtype = kind if isinstance(kind, torch.dtype) else torch.uint8
        if count * dtype.itemsize > self._record_sizes.get(f"data/{key}", 0):
            raise BadZipFile(f"it claims a tensor of {count * dtype.itemsize} bytes that the file does not hold")
        return dtype


def _outline_tensor(storage_dtype: torch.dtype, offset: int, shape: tuple[int, ...], *others: Any) -> TensorOutline:
    """The newer dtypes have no storage class, and come as an argument."""
    named = [other for other in others if isinstance(other, torch.dtype)]
    return TensorOutline(torch.Size(shape), named[0] if named else storage_dtype)
