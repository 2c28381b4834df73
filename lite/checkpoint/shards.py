"""The sharded form: a folder in which each rank writes its own pieces, through torch.distributed.checkpoint.

The shards go into a subfolder with a fresh name. Replacing the index file, which names that subfolder, commits them.
"""

import io
import math
import operator
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from lite.checkpoint.files import DamagedCheckpoint, Location, draft_target, read_file, write_file
from lite.errors import MisconfigurationException
from lite.nested import map_leaves, walk
from lite.pieces import Piece, Span, Stored

INDEX = "index.pt"
_SHARDS = re.compile(r"shards-[0-9a-f]{12}")
_MARK = "_lite_shards"


def prepare_folder(where: Location) -> tuple[str, str]:
    """Return the folder to write into and the name for the shards. A new folder is written as a draft."""
    names = where.names()
    foreign = [name for name in names if not _SHARDS.fullmatch(name) and draft_target(name) != INDEX]
    if where.fs.isfile(where.path) or (foreign and not (INDEX in names and any(map(_SHARDS.fullmatch, names)))):
        raise MisconfigurationException(
            f"{where.shown} exists and is not a sharded checkpoint, so it is kept. Choose another path."
        )
    where.parent.make_folder()
    draft = where.draft()
    folder = draft if where.local and not where.fs.exists(where.path) else where
    folder.make_folder()
    return folder.url, f"shards-{uuid.uuid4().hex[:12]}"


def write_folder(
    content: Any,
    spans: list[list[Span]],
    where: Location,
    prepared: tuple[str, str],
    group: dist.ProcessGroup | None,
) -> None:
    """Called on all ranks of `group`. `spans` says who supplies each piece."""
    rank, folder = 0 if group is None else group.rank(), Location(prepared[0])
    shards, pieces = folder.child(prepared[1]), _named_pieces(content)
    own = {name: it for (name, it), row in zip(pieces.items(), spans, strict=True) if any(s.rank == rank for s in row)}
    writer = _LocalWriter(shards.path) if where.local else FsspecWriter(shards.url, sync_files=False)
    try:
        written = _save(writer, own, group)
    except BaseException:
        if rank == 0:
            with suppress(OSError):
                (shards if folder.path == where.path else folder).remove()
        raise
    if rank != 0:
        return
    shards.sync()
    entries = iter([_entry(piece, written.get(name, [])) for name, piece in pieces.items()])
    index = {
        "shards": shards.name,
        "content": map_leaves(lambda x: next(entries) if isinstance(x, Piece) else x, content),
    }
    _check_files(index["content"], shards, where)  # ranks without a shared file system would have written elsewhere
    write_file(index, folder.child(INDEX))
    if folder.path != where.path:
        folder.move_to(where)
    for name in where.names():
        if _SHARDS.fullmatch(name) and name != shards.name:
            where.child(name).remove()


def read_folder(where: Location, weights_only: bool) -> Any:
    """The checkpoint's content, with a `Stored` for each sharded tensor. DCP's pickled metadata is never opened."""
    if INDEX not in where.names():
        raise DamagedCheckpoint(f"{where.shown} is a folder without {INDEX}, so it is not a whole Lite checkpoint.")
    index = read_file(where.child(INDEX), weights_only, lazily=False)
    if not isinstance(index, dict) or not {"shards", "content"} <= index.keys():
        raise DamagedCheckpoint(f"{where.shown} is not a Lite checkpoint: its {INDEX} is something else.")
    shards = where.child(index["shards"])
    _check_files(index["content"], shards, where)

    def stored(leaf: Any) -> Any:
        return Stored(leaf["shape"], leaf["dtype"], partial(_read_range, shards, leaf)) if _is_entry(leaf) else leaf

    return map_leaves(stored, index["content"], _is_entry)


def _save(writer: Any, pieces: dict[str, Piece], group: dist.ProcessGroup | None) -> dict[str, list[Any]]:
    """On rank 0, return DCP's write results for each tensor."""
    written: dict[str, list[Any]] = {}
    finish = writer.finish

    def noting(metadata: Any, results: list[list[Any]]) -> None:  # not every torch version returns the places
        for result in chain.from_iterable(results):
            written.setdefault(result.index.fqn, []).append(result)
        finish(metadata, results)

    writer.finish = noting
    warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)  # said on one process, needlessly
    try:
        dcp.save({}, storage_writer=writer, planner=_Planner(pieces), process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank}: {cause}") from None
    return written


class _LocalWriter(dcp.FileSystemWriter):
    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save hides the cause, which would not reach the other ranks
            raise error.__context__ or error from None


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__()
        self._items: list[WriteItem] = []
        self._data: dict[Any, Tensor] = {}
        for name, piece in pieces.items():
            used = 0
            for offsets, sizes in _boxes(tuple(piece.shape), piece.start, piece.start + len(piece.data)):
                box = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                about = TensorWriteData(box, TensorProperties(dtype=piece.dtype), piece.shape)
                self._items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=about))
                self._data[name, box.offsets] = piece.data[used : used + math.prod(sizes)].view(sizes)
                used += math.prod(sizes)

    def create_local_plan(self) -> SavePlan:
        self.plan = SavePlan(self._items, planner_data={})
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._data[write_item.index.fqn, write_item.index.offset]


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cut a range of flattened elements into boxes (offsets and sizes), which is what DCP stores."""
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        rows = 0 if inside else (stop - start) // row
        end = start + rows * row if rows else min(stop, (index + 1) * row)
        if rows:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
        else:
            for offsets, sizes in _boxes(shape[1:], inside, end - index * row):
                yield (index, *offsets), (1, *sizes)
        start = end


def _named_pieces(content: Any) -> dict[str, Piece]:
    pieces: dict[str, Piece] = {}
    for path, leaf in walk(content):
        if isinstance(leaf, Piece):
            name = ".".join(map(str, path))
            pieces[f"{name}#{len(pieces)}" if name in pieces else name] = leaf
    return pieces


def _entry(piece: Piece, results: list[Any]) -> dict[str, Any]:
    """Where a tensor's boxes lie: first element, element count, file, byte offset and byte length."""
    strides = torch.empty(piece.shape, device="meta").stride()
    places = {sum(map(operator.mul, it.index.offset, strides)): it.storage_data for it in results}
    boxes = [
        (first, end - first, places[first].relative_path, places[first].offset, places[first].length)
        for first, end in pairwise([*sorted(places), piece.shape.numel()])
    ]
    return {_MARK: boxes, "shape": tuple(piece.shape), "dtype": piece.dtype}


def _is_entry(value: Any) -> bool:
    return isinstance(value, dict) and _MARK in value


def _check_files(content: Any, shards: Location, where: Location) -> None:
    needed: dict[str, int] = {}
    for _, leaf in walk(content, _is_entry):
        for _, _, name, offset, length in leaf[_MARK] if _is_entry(leaf) else ():
            needed[name] = max(needed.get(name, 0), offset + length)
    present = shards.names()
    for name, size in needed.items():
        if name not in present or shards.fs.size(shards.child(name).path) < size:
            raise DamagedCheckpoint(
                f"{where.shown} is not a whole checkpoint: {shards.name}/{name} is missing or truncated. "
                "The sharded form needs a file system that all ranks share."
            )


def _read_range(shards: Location, entry: dict[str, Any], start: int, stop: int) -> Tensor:
    result = torch.empty(stop - start, dtype=entry["dtype"], device="cpu")
    for first, count, name, offset, length in entry[_MARK]:
        low, high = max(start, first), min(stop, first + count)
        if low < high:
            raw = shards.fs.cat_file(f"{shards.path}/{name}", offset, offset + length)
            try:
                box = torch.load(io.BytesIO(raw), "cpu", weights_only=True)
            except Exception as error:
                raise DamagedCheckpoint(
                    f"{shards.shown}/{name} is damaged at byte {offset}. The state may be partly loaded."
                ) from error
            result[low - start : high - start] = box.reshape(-1)[low - first : high - first]
    return result
