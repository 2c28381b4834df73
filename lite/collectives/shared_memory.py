"""Exchanging CPU tensors through shared memory, for ranks on one machine.

Every exchange is a series of rounds: each rank writes into its slot, waits at the barrier, and reads the others'. The
rounds use three sets of slots in turn, so what one round leaves in them can still be read at the end of the next.
Values are added in rank order, so the bits depend neither on the rank that adds nor on a tensor's layout.
"""

import mmap
import os
import uuid
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from lite.collectives.channel import Channel
from lite.collectives.pipes import Barrier, OpenFile, close_all

FOLDER = "/dev/shm"
_TURNS = 3
#: A rank has one slot for each turn, which makes 4 MB.
_SLOT_BYTES = 1344 << 10
#: While a rank would read no more than this, it adds up whole tensors itself, which saves a round.
_SMALL_BYTES = 256 << 10
_CACHE_LINE_BYTES = 64


class _Offer(NamedTuple):
    #: For each peer, the writing end of its pipe to this rank.
    pipes: dict[int, OpenFile]
    #: The first rank makes the memory.
    memory: OpenFile | None
    #: The cores that the rank may run on.
    cores: set[int]


class _Piece(NamedTuple):
    """The part of a tensor that travels in one round."""

    #: The tensor's position in its list.
    position: int
    in_tensor: slice
    in_cell: slice


class SharedMemory:
    """Construct on every rank. Raises OSError on all of them where the memory cannot be had.

    All tensors are contiguous CPU tensors of one dimension that need no gradient. Their lengths and their dtype are
    the same on all ranks.

    Args:
        channel: The ranks that share the memory.
        processes: How many of the job's ranks run on this machine.
    """

    def __init__(self, channel: Channel, processes: int | None = None) -> None:
        self.rank = channel.rank
        self.size = channel.size
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._barrier = Barrier(channel, channel.broadcast("setup", f"memory {uuid.uuid4().hex}"))
        offered: list[int] = []
        try:
            own_offer = channel.together("setup", lambda: self._offer(offered))
            offers = channel.meet("setup", own_offer)
            slots = channel.together("setup", lambda: self._accept(offers, processes or self.size))
        finally:
            close_all(offered)
        # Making a view costs as much as adding two small tensors.
        self._slot_starts = lru_cache(maxsize=256)(partial(_slot_starts, slots))
        self._cells = lru_cache(maxsize=None)(partial(_cells, slots))

    def sum_(self, call: str, flat: Tensor, factor: float = 1.0) -> None:
        """Replace a tensor with its sum over the ranks.

        Args:
            call: The name of the call.
            flat: This rank's term.
            factor: The sum is multiplied by this.
        """
        dtype = flat.dtype
        if dtype is torch.float16:  # the sum may overflow where the mean does not
            flat.mul_(factor)
            factor = 1.0
        size = flat.nbytes
        if size * self.size > _SMALL_BYTES:
            self._sum_in_slices(call, flat, factor)
            return
        terms = self._slot_starts(self._turn(), dtype, flat.numel())
        terms[self.rank].copy_(flat)
        self._barrier.wait(call, size)
        _add_up(terms, flat, factor)

    def sum_for_owners(
        self, call: str, terms: Sequence[Sequence[Tensor]], results: Sequence[Tensor], factor: float = 1.0
    ) -> None:
        """Give each rank the sums of the tensors that it owns. With one tensor for each, this is a reduce-scatter.

        Args:
            call: The name of the call.
            terms: For each rank, this rank's terms of that rank's tensors. There is at least one tensor.
            results: One for each of `terms[rank]`, which may be the same tensors.
            factor: The sums are multiplied by this.
        """
        tensors = [tensor for owned in terms for tensor in owned]
        dtype = tensors[0].dtype
        size = sum(tensor.nbytes for tensor in tensors)
        if dtype is torch.float16 and factor != 1:  # as in `sum_`
            terms = [[tensor * factor for tensor in owned] for owned in terms]
            factor = 1.0
        width = self._cell_width(dtype)
        for pieces in zip_longest(*(_rounds(owned, width) for owned in terms), fillvalue=[]):
            cells = self._cells(self._turn(), dtype)
            for peer in self._peers:
                for piece in pieces[peer]:
                    cells[self.rank][peer][piece.in_cell].copy_(terms[peer][piece.position][piece.in_tensor])
            self._barrier.wait(call, size)
            for piece in pieces[self.rank]:
                arrived = [row[self.rank][piece.in_cell] for row in cells]
                own = terms[self.rank][piece.position][piece.in_tensor]
                # The result may have the memory of this rank's term, which the first addition would overwrite.
                arrived[self.rank] = own if self.rank < 2 else arrived[self.rank].copy_(own)
                _add_up(arrived, results[piece.position][piece.in_tensor], factor)

    def gather_(self, call: str, parts: Sequence[Tensor]) -> None:
        """Fill each part from its rank. With parts of one length, this is an all-gather.

        Args:
            call: The name of the call.
            parts: One for each rank, of any lengths.
        """
        dtype = parts[0].dtype
        size = sum(part.nbytes for part in parts)
        width = _SLOT_BYTES // dtype.itemsize
        for start in range(0, max(part.numel() for part in parts), width):
            slots = self._slot_starts(self._turn(), dtype, width)
            pieces = [part[start : start + width] for part in parts]
            own = pieces[self.rank]
            slots[self.rank][: own.numel()].copy_(own)
            self._barrier.wait(call, size)
            for peer in self._peers:
                pieces[peer].copy_(slots[peer][: pieces[peer].numel()])

    def _sum_in_slices(self, call: str, flat: Tensor, factor: float) -> None:
        """Each rank adds up one slice of every chunk, and the others fetch the results one round later."""
        dtype = flat.dtype
        chunks = [chunk.tensor_split(self.size) for chunk in flat.split(self._cell_width(dtype) * self.size)]
        cells = self._cells(self._turn(), dtype)
        for last_chunk, chunk in pairwise([None, *chunks, None]):
            last_cells = cells
            cells = self._cells(self._turn(), dtype)
            if chunk is not None:
                for peer in self._peers:
                    cells[self.rank][peer][: chunk[peer].numel()].copy_(chunk[peer])
            self._barrier.wait(call, flat.nbytes)
            if chunk is not None:
                own = chunk[self.rank]
                terms = [row[self.rank][: own.numel()] for row in cells]
                terms[self.rank] = own
                total = terms[_first_peer(self.rank)]
                _add_up(terms, total, 1.0)
                torch.mul(total, factor, out=own)
            if last_chunk is not None:
                for peer in self._peers:
                    total = last_cells[_first_peer(peer)][peer][: last_chunk[peer].numel()]
                    torch.mul(total, factor, out=last_chunk[peer])

    def _turn(self) -> int:
        """Which set of slots the coming round uses."""
        return self._barrier.count % _TURNS

    def _cell_width(self, dtype: torch.dtype) -> int:
        return self._cells(0, dtype)[0][0].numel()

    def _offer(self, offered: list[int]) -> _Offer:
        """Make the pipes and, on the first rank, the memory. Peers open them through /proc."""
        if not hasattr(os, "O_TMPFILE"):
            raise OSError("it needs Linux")
        memory = None
        if self.rank == 0:
            descriptor = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
            offered.append(descriptor)
            os.posix_fallocate(descriptor, 0, _TURNS * self.size * _SLOT_BYTES)  # fail now, not by SIGBUS
            memory = OpenFile.of(descriptor)
        return _Offer(self._barrier.offer(offered), memory, os.sched_getaffinity(0))

    def _accept(self, offers: list[_Offer], processes: int) -> Tensor:
        """The slots' bytes, by turn and rank."""
        cores = set[int]().union(*(offer.cores for offer in offers))
        self._barrier.accept([offer.pipes for offer in offers], spins=processes <= len(cores))
        assert offers[0].memory is not None
        descriptor = offers[0].memory.open(os.O_RDWR)
        try:
            memory = mmap.mmap(descriptor, _TURNS * self.size * _SLOT_BYTES)
        finally:
            os.close(descriptor)
        with torch.inference_mode(False):
            return torch.frombuffer(memory, dtype=torch.uint8).view(_TURNS, self.size, _SLOT_BYTES)


def _first_peer(rank: int) -> int:
    """A rank's sum overwrites this peer's term, which the first addition reads anyway. That saves memory traffic."""
    return 1 if rank == 0 else 0


def _slot_starts(slots: Tensor, turn: int, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
    """The first elements of each rank's slot."""
    with torch.inference_mode(False):  # the views are kept
        return slots[turn].view(dtype)[:, :length].unbind()


def _cells(slots: Tensor, turn: int, dtype: torch.dtype) -> list[tuple[Tensor, ...]]:
    """Each slot cut into one cell for every rank: `cells[writer][reader]`."""
    ranks = slots.shape[1]
    cell_bytes = _SLOT_BYTES // ranks // _CACHE_LINE_BYTES * _CACHE_LINE_BYTES
    with torch.inference_mode(False):
        return [slot[: ranks * cell_bytes].view(dtype).view(ranks, -1).unbind() for slot in slots[turn]]


def _rounds(tensors: Sequence[Tensor], width: int) -> Iterator[list[_Piece]]:
    """The tensors laid end to end, and cut into cells of `width` elements."""
    pieces = []
    filled = 0
    for position, tensor in enumerate(tensors):
        start = 0
        while start < tensor.numel():
            length = min(tensor.numel() - start, width - filled)
            pieces.append(_Piece(position, slice(start, start + length), slice(filled, filled + length)))
            start += length
            filled += length
            if filled == width:
                yield pieces
                pieces = []
                filled = 0
    if pieces:
        yield pieces


def _add_up(terms: Sequence[Tensor], result: Tensor, factor: float) -> None:
    torch.add(terms[0], terms[1], out=result)
    for term in terms[2:]:
        result.add_(term)
    if factor != 1:
        result.mul_(factor)
