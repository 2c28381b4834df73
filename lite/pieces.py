"""Tensors that are spread over the ranks, or still on disk.

Every engine shards a tensor into ranges of its flattened elements. Handles describe their state in those terms,
which is why a checkpoint from one strategy loads under any other.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lite.collectives.channel import Channel
from lite.collectives.packing import to_bytes
from lite.errors import CollectiveError
from lite.nested import map_leaves, show_path, walk


class Piece:
    """This rank's elements of a tensor, from `start` in flattened order. It may hold none, or a peer's copy."""

    def __init__(self, data: Tensor, shape: tuple[int, ...], start: int = 0) -> None:
        self.data, self.shape, self.start = data.detach().reshape(-1), torch.Size(shape), start
        self.dtype = data.dtype


class Stored:
    """A tensor in a sharded checkpoint. `read(start, stop)` fetches a range of its flattened elements."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[int, int], Tensor]) -> None:
        self.shape, self.dtype, self.read = torch.Size(shape), dtype, read


def take(value: Tensor | Stored, start: int, stop: int) -> Tensor:
    """A range of the flattened elements, cut off at the tensor's end. It may be a view: copy what you keep."""
    stop = min(stop, math.prod(value.shape))
    start = min(start, stop)
    return value.read(start, stop) if isinstance(value, Stored) else value.detach().reshape(-1)[start:stop]


def whole(data: Any) -> Any:
    """The same data with every tensor in memory of its own, on the CPU."""

    def read(leaf: Any) -> Any:
        if isinstance(leaf, Stored):
            return leaf.read(0, math.prod(leaf.shape)).view(leaf.shape)
        return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf

    return map_leaves(read, data)


@dataclass(frozen=True)
class Span:
    rank: int
    start: int
    stop: int


def owners(call: str, data: Any, channel: Channel) -> list[list[Span]]:
    """For each piece in `data`, in order, the ranks that together supply the tensor exactly once."""
    pieces = [(path, leaf) for path, leaf in walk(data) if isinstance(leaf, Piece)]
    rows = channel.meet(call, [(path, leaf.start, len(leaf.data)) for path, leaf in pieces])
    if any([path for path, _, _ in row] != [path for path, _ in pieces] for row in rows):
        lines = [f"{len(row)} sharded tensors, under {sorted({str(path[0]) for path, _, _ in row})}" for row in rows]
        raise CollectiveError(f"The ranks gave `{call}` different state:{channel.table(lines)}")
    result = []
    for (path, piece), column in zip(pieces, zip(*rows, strict=True), strict=True):
        spans, covered = [], 0
        for start, rank, length in sorted((start, rank, length) for rank, (_, start, length) in enumerate(column)):
            if length and start == covered:
                covered += length
                spans.append(Span(rank, start, covered))
        if covered != piece.shape.numel():
            raise CollectiveError(f"The ranks hold {covered} of {piece.shape.numel()} elements of {show_path(path)}.")
        result.append(spans)
    return result


def assemble(call: str, data: Any, channel: Channel, keep: bool = True) -> Any:
    """Join the pieces into CPU tensors, one at a time. Without `keep`, this rank helps and gets None for each."""
    plan = iter(owners(call, data, channel))

    def join(leaf: Any) -> Any:
        if not isinstance(leaf, Piece):
            return leaf
        full = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        for span in next(plan):
            part = full.view(-1)[span.start : span.stop]
            if span.rank == channel.rank:
                part.copy_(leaf.data)
            channel.broadcast_tensor(call, to_bytes(part), span.rank)
        return full if keep else None

    return map_leaves(join, data)
