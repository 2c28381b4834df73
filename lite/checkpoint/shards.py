"""The sharded form: a folder in which each rank writes its own pieces, through torch.distributed.checkpoint.

The shards go into a subfolder with a fresh name. Replacing the index file, which names that subfolder, commits them.
"""

import re
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from lite.checkpoint.archive import DamagedCheckpoint, Share, damaged, read_file
from lite.checkpoint.chunks import ChunkReader
from lite.checkpoint.format import (
    FIRST_VERSION,
    KEY,
    Span,
    entry_chunks,
    entry_version,
    is_entry,
    make_entry,
)
from lite.checkpoint.storage import Kind, Location, final_name, reading, with_checksums, write_file, writing
from lite.errors import MisconfigurationException
from lite.nested import map_leaves, walk
from lite.pieces import Layout, Piece, Stored

INDEX = "index.pt"
_SHARDS = re.compile(r"shards-[0-9a-f]{12}")


class UnfinishedCheckpoint(FileNotFoundError):
    """A remote folder whose first save never got to its index. On a disk, such a folder does not appear at all."""


class Destination(NamedTuple):
    """Where the ranks write. Rank 0 chooses it for all."""

    #: The checkpoint's folder, or a temporary one if there is no checkpoint yet.
    folder_url: str
    shards_name: str


def prepare_folder(where: Location) -> Destination:
    """Make the folder to write into, unless the path holds something that is not a sharded checkpoint."""
    with writing(where):
        names = where.names()
        holds_checkpoint = INDEX in names and any(_SHARDS.fullmatch(name) for name in names)
        if where.kind() is Kind.FILE or not (holds_checkpoint or _are_leftovers(names)):
            raise MisconfigurationException(
                f"{where.shown} exists and is not a sharded checkpoint, so it is kept. Choose another path."
            )
        where.parent.make_folder()
        folder = where
        if where.local:
            temporary = where.temporary()
            folder = temporary if where.kind() is Kind.NOTHING else where
        shards = folder.child(f"shards-{uuid.uuid4().hex[:12]}")
        (folder if where.local else shards).make_folder()
    return Destination(folder.url, shards.name)


def _are_leftovers(names: list[str]) -> bool:
    return all(_SHARDS.fullmatch(name) or final_name(name) == INDEX for name in names)


def write_folder(
    content: Any,
    layouts: list[Layout],
    where: Location,
    destination: Destination,
    group: dist.ProcessGroup | None,
) -> None:
    """Called on all ranks of `group`. `layouts` says who supplies which box of each piece in `content`."""
    from lite.adapters.checkpoint import Chunk, write_chunks  # slow to import, and reading does not need it

    rank = 0 if group is None else group.rank()
    folder = Location(destination.folder_url)
    is_temporary = folder.path != where.path
    shards = folder.child(destination.shards_name)
    pieces = _named_pieces(content)

    own_chunks = []
    for (name, piece), layout in zip(pieces.items(), layouts, strict=True):
        own_chunks += [Chunk(name, piece.shape, box.offsets, piece.parts[box]) for box in layout.boxes[rank]]
    try:
        with with_checksums():
            spans = write_chunks(own_chunks, shards.path, None if where.local else shards.url, group)
    except BaseException:
        if rank == 0:
            with suppress(Exception):
                (folder if is_temporary else shards).remove()
        raise
    if rank != 0:
        return
    shards.sync()

    entries: list[dict[str, Any]] = []
    for (name, piece), layout in zip(pieces.items(), layouts, strict=True):
        if layout.tied_to is None:
            chunks = {box: Span(*spans[name, box.offsets]) for boxes in layout.boxes for box in boxes}
            entries.append(make_entry(piece.shape, piece.dtype, chunks))
        else:
            entries.append(entries[layout.tied_to])
    described = _with_entries(content, entries)
    index = {"shards": shards.name, "content": described}
    open_index(index, folder)  # ranks without a shared file system would have written elsewhere

    write_file(index, folder.child(INDEX))
    if is_temporary:
        folder.move_to(where)
    for name in where.names():
        if _SHARDS.fullmatch(name) and name != shards.name:
            where.child(name).remove()


def read_folder(where: Location, weights_only: bool, share: Share | None) -> Any:
    """The checkpoint's content, with a `Stored` for each sharded tensor. DCP's pickled metadata is never opened."""
    content, reader = open_index(read_file(index_of(where), weights_only), where)
    if share is not None:
        reader.verify(share)
    return content


def index_of(where: Location) -> Location:
    """The folder's index file. Raises if it has none."""
    with reading(where):
        names = where.names()
    if INDEX in names:
        return where.child(INDEX)
    if not where.local and _are_leftovers(names):
        raise UnfinishedCheckpoint(f"There is no checkpoint at {where.shown}: the save to it did not finish.")
    raise DamagedCheckpoint(f"{where.shown} is a folder without {INDEX}, so it is damaged or not a Lite checkpoint.")


def open_index(index: Any, where: Location, more_entries: Any = None) -> tuple[Any, ChunkReader]:
    """The content that an index describes, and the reader of its tensors and of those in `more_entries`."""
    if not isinstance(index, dict) or not {"shards", "content"} <= index.keys():
        raise DamagedCheckpoint(f"{where.shown} is not a Lite checkpoint: its {INDEX} is something else.")
    reader = ChunkReader(where.child(index["shards"]), where)
    stored: dict[int, Stored] = {}  # tied weights share one entry

    def open_entry(leaf: Any) -> Any:
        if not is_entry(leaf):
            return leaf
        if id(leaf) not in stored:
            stored[id(leaf)] = reader.stored(leaf["shape"], leaf["dtype"], entry_chunks(leaf))
        return stored[id(leaf)]

    try:
        content = map_leaves(open_entry, index["content"], is_entry)
        map_leaves(open_entry, more_entries, is_entry)
    except ValueError as error:
        raise damaged(where, f"its {INDEX} places a chunk outside its tensor") from error
    reader.check_sizes()
    return content, reader


def remove_checkpoint(where: Location) -> None:
    """Remove a checkpoint of either form, so that a kill leaves it whole or absent."""
    if where.kind() is Kind.FOLDER:
        if where.local:
            temporary = where.temporary()
            where.move_to(temporary)
            where = temporary
        else:
            where.child(INDEX).remove()
    where.remove()


def _named_pieces(content: Any) -> dict[str, Piece]:
    """The pieces in order, under the names that torch.distributed.checkpoint would give them."""
    pieces: dict[str, Piece] = {}
    for path, leaf in walk(content):
        if isinstance(leaf, Piece):
            name = ".".join(map(str, path))
            if name in pieces:  # {"a.b": ...} beside {"a": {"b": ...}}
                name = f"{name}#{len(pieces)}"
            pieces[name] = leaf
    return pieces


def _with_entries(content: Any, entries: list[dict[str, Any]]) -> Any:
    """The content with an entry in place of each piece, and the format version that they need."""
    remaining = iter(entries)
    described = map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Piece) else leaf, content)
    version = max(map(entry_version, entries), default=FIRST_VERSION)
    if version > FIRST_VERSION:
        described = {**described, KEY: {**described.get(KEY, {}), "version": version}}
    return described
