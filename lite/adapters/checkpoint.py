"""The private side of torch.distributed.checkpoint (DCP), which writes the sharded form. It is slow to import."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from lite.adapters import PrivateNames
from lite.adapters.patches import ignoring_warning

PRIVATE_NAMES: PrivateNames = (
    # The only writer for remote file systems.
    "torch.distributed.checkpoint._fsspec_filesystem.FsspecWriter",
    ("torch.distributed.checkpoint._fsspec_filesystem.FsspecWriter", "path"),
    ("torch.distributed.checkpoint._fsspec_filesystem.FsspecWriter", "fs"),
    # Where a chunk was written. Lite keeps that in its own index, since DCP's is a pickle.
    ("torch.distributed.checkpoint.filesystem._StorageInfo", "relative_path"),
    ("torch.distributed.checkpoint.filesystem._StorageInfo", "offset"),
    ("torch.distributed.checkpoint.filesystem._StorageInfo", "length"),
    # How the metadata is pickled, for reading it without running it.
    "torch.distributed.checkpoint.metadata.TensorProperties.__getstate__",
)

# Copying ahead would synchronise the thread's current GPU, which in a background thread is GPU 0 on every rank.
_OPTIONS: dict[str, Any] = {"per_thread_copy_ahead": 0}


class Chunk(NamedTuple):
    """A box of a tensor that this rank writes."""

    name: str
    full_shape: torch.Size
    offsets: tuple[int, ...]
    values: Tensor


#: The bytes that hold a `torch.save` of a chunk: their file, offset and length.
Span = tuple[str, int, int]
#: By a tensor's name and a chunk's offsets.
Spans = dict[tuple[str, tuple[int, ...]], Span]


def write_chunks(chunks: Sequence[Chunk], path: str, url: str | None, group: dist.ProcessGroup | None) -> Spans:
    """Called on all ranks of `group`, each with its own chunks. The first rank gets the spans of them all.

    `url` leads to the file system of a remote `path`, which must exist already.
    """
    writer: Any = _LocalWriter(path, **_OPTIONS) if url is None else _remote_writer(path, url)
    spans: Spans = {}
    finish = writer.finish

    def note_spans(metadata: Any, results: list[list[Any]]) -> None:
        for rank_results in results:
            for result in rank_results:
                stored = result.storage_data
                key = (result.index.fqn, tuple(result.index.offset))
                spans[key] = (stored.relative_path, stored.offset, stored.length)
        finish(metadata, results)

    writer.finish = note_spans  # not every torch version returns the spans from `save`
    try:
        with ignoring_warning("torch.distributed is disabled")():  # said on one process, needlessly
            dcp.save({}, storage_writer=writer, planner=_Planner(chunks), process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        rank = min(error.failures)
        cause, _ = error.failures[rank]
        raise OSError(f"rank {rank}: {cause}") from None
    return spans


class Entry(NamedTuple):
    """A tensor, or another value, in a folder that DCP's own planner wrote."""

    #: Its keys in the nested state.
    path: tuple[Any, ...]
    shape: torch.Size
    #: None for a value that is no tensor, which has one chunk.
    dtype: torch.dtype | None
    #: The offsets, sizes and span of each chunk.
    chunks: list[tuple[tuple[int, ...], tuple[int, ...], Span]]


def read_entries(raw_metadata: bytes) -> list[Entry]:
    """What a folder's metadata lists. It is a pickle, but nothing that it names is imported or called."""
    metadata = _InertUnpickler(io.BytesIO(raw_metadata)).load()
    spans = {}
    for index, stored in metadata.storage_data.items():
        spans[index.fqn, tuple(index.offset or ())] = (stored.relative_path, stored.offset, stored.length)
    entries = []
    for name, described in metadata.state_dict_metadata.items():
        keys = tuple((metadata.planner_data or {}).get(name, (name,)))
        if not hasattr(described, "chunks"):
            entries.append(Entry(keys, torch.Size(), None, [((), (), spans[name, ()])]))
            continue
        boxes = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in described.chunks if chunk.sizes.numel()]
        chunks = [(offsets, sizes, spans[name, offsets]) for offsets, sizes in boxes]
        entries.append(Entry(keys, described.size, described.properties.dtype, chunks))
    return entries


class _Fields:
    """Stands for any of DCP's records."""

    #: The index of a value that is no tensor has none.
    offset = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # `TensorProperties` pickles its fields as a tuple.
        vars(self).update(state if isinstance(state, dict) else {"dtype": state[0]})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = vars(torch).get(name) if module == "torch" else None
        return known if isinstance(known, torch.dtype) or known is torch.Size else type(name, (_Fields,), {})


def _remote_writer(path: str, url: str) -> Any:
    writer: Any = FsspecWriter(url, sync_files=False, **_OPTIONS)
    writer.path = path  # it would append file names to the URL, which is wrong for a chained one
    writer.fs.mkdir = lambda path: None  # s3fs would create a bucket that it cannot see

    def rename(source: str, target: str) -> None:
        """For the small metadata. adlfs would start a copy, and remove its source without waiting for it."""
        storage = writer.fs.fs
        storage.pipe_file(target, storage.cat_file(source))
        storage.rm_file(source)

    writer.fs.rename = rename
    return writer


class _LocalWriter(dcp.FileSystemWriter):
    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save hides the cause, which would not reach the other ranks
            raise error.__context__ or error from None


class _Planner(dcp.DefaultSavePlanner):
    """Writes the given chunks, where DCP's own planner would look for them in a state dict."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        super().__init__()
        self._chunks = {(chunk.name, chunk.offsets): chunk for chunk in chunks}

    def create_local_plan(self) -> SavePlan:
        self.plan = SavePlan([_write_item(chunk) for chunk in self._chunks.values()], planner_data={})
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._chunks[write_item.index.fqn, tuple(write_item.index.offset or ())].values


def _write_item(chunk: Chunk) -> WriteItem:
    box = ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.values.shape)
    description = TensorWriteData(box, TensorProperties(dtype=chunk.values.dtype), chunk.full_shape)
    return WriteItem(MetadataIndex(chunk.name, chunk.offsets), WriteItemType.SHARD, tensor_data=description)
