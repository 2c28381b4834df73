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
#: In Lite's entry: the configurations of the models of transformers and PEFT, by their dotted paths.
PRETRAINED = "pretrained"

#: A checkpoint has the lowest version that can describe it, so that older releases open it where they can.
FIRST_VERSION = 1
#: A sharded checkpoint with a chunk that is not one range of its tensor's flattened elements.
BOXES_VERSION = 2
NEWEST_VERSION = BOXES_VERSION

_RANGES = "_lite_shards"
_BOXES = "_lite_boxes"


class Span(NamedTuple):
    """The bytes of a data file that hold one `torch.save`."""

    file: str
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


#: A sharded tensor on disk: where each of its boxes lies.
Chunks = dict[Box, Span]


def make_entry(shape: torch.Size, dtype: torch.dtype, chunks: Chunks) -> dict[str, Any]:
    """What stands in the index for a tensor that lies in the shards."""
    ranges = []
    boxes = []
    for box, span in sorted(chunks.items()):
        ranges.append((box.flat_start(shape), box.numel(), *span))
        boxes.append((box.offsets, box.sizes, *span))
    if any(start is None for start, *_ in ranges):
        return {_BOXES: boxes, "shape": tuple(shape), "dtype": dtype}
    return {_RANGES: ranges, "shape": tuple(shape), "dtype": dtype}


def is_entry(value: Any) -> bool:
    return isinstance(value, dict) and (_RANGES in value or _BOXES in value)


def entry_version(entry: Mapping[str, Any]) -> int:
    return BOXES_VERSION if _BOXES in entry else FIRST_VERSION


def entry_chunks(entry: Mapping[str, Any]) -> Chunks:
    chunks = {}
    for offsets, sizes, *span in entry.get(_BOXES, ()):
        chunks[Box(tuple(offsets), tuple(sizes))] = Span(*span)
    for start, count, *span in entry.get(_RANGES, ()):
        (box,) = boxes_of_range(entry["shape"], start, start + count)  # a range was always written as one box
        chunks[box] = Span(*span)
    return chunks
