"""The names and versions that stored checkpoints depend on. docs/checkpoints.md describes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lite.pieces import Box, boxes_of_range

#: The key of Lite's own entry in a checkpoint.
KEY = "_lite"
#: In older checkpoints, among what only one rank knows about an object: its whole state, where that is not rank 0's.
OWN_STATE = "own_state"
#: The same for a model: the entries of the metrics inside it.
OWN_ENTRIES = "own_entries"

#: A checkpoint has the lowest version that can describe it, so that older releases open it where they can.
FIRST_VERSION = 1
#: A sharded checkpoint with a chunk that is not one range of its tensor's flattened elements.
BOXES_VERSION = 2
NEWEST_VERSION = BOXES_VERSION

_RANGES = "_lite_shards"
_BOXES = "_lite_boxes"


class StoredChunk(NamedTuple):
    """A box of a tensor, and the bytes that hold a `torch.save` of it."""

    box: Box
    file: str
    offset: int
    length: int


def make_entry(shape: torch.Size, dtype: torch.dtype, chunks: list[StoredChunk]) -> dict[str, Any]:
    """What stands in the index for a tensor that lies in the shards."""
    ranges = []
    boxes = []
    for box, *place in sorted(chunks):
        ranges.append((box.flat_start(shape), box.numel(), *place))
        boxes.append((box.offsets, box.sizes, *place))
    if any(start is None for start, *_ in ranges):
        return {_BOXES: boxes, "shape": tuple(shape), "dtype": dtype}
    return {_RANGES: ranges, "shape": tuple(shape), "dtype": dtype}


def is_entry(value: Any) -> bool:
    return isinstance(value, dict) and (_RANGES in value or _BOXES in value)


def entry_version(entry: Mapping[str, Any]) -> int:
    return BOXES_VERSION if _BOXES in entry else FIRST_VERSION


def entry_chunks(entry: Mapping[str, Any]) -> list[StoredChunk]:
    chunks = []
    for offsets, sizes, *place in entry.get(_BOXES, ()):
        chunks.append(StoredChunk(Box(tuple(offsets), tuple(sizes)), *place))
    for start, count, *place in entry.get(_RANGES, ()):
        (box,) = boxes_of_range(entry["shape"], start, start + count)  # a range was always written as one box
        chunks.append(StoredChunk(box, *place))
    return chunks
