"""The two ways in which a meeting travels: straight to every rank, or merged along a tree.

Either begins with blocks of one size, whatever the call. So ranks in different calls still understand each other.
"""

import functools
import pickle
from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lite.collectives.packing import HEADER_BYTES, block_for, short_digest, stated_length
from lite.collectives.tree import Tree

#: What a rank sends in a direct exchange, to all others together. For two ranks, a dict of metrics fits.
_DIRECT_BYTES = 4096
_SMALLEST_BLOCK_BYTES = 512
#: A longer message is not passed on from rank to rank, which copies it each time.
_LONGEST_FORWARDED_BYTES = 1 << 16

Pickled = bytes | memoryview


class Caller(NamedTuple):
    """What explains a meeting that has gone wrong, about one rank."""

    call: str
    line: str
    #: How many optimizer steps the rank has finished, where the ranks should agree on that.
    steps: int | None
    #: The name of the function that merges the messages, or "" if they are listed.
    merge: str
    #: Why its message could not be pickled, if so.
    failure: str | None

    @property
    def purpose(self) -> tuple[str, str]:
        """What must be the same on all ranks."""
        return self.call, self.merge


class Mismatch(NamedTuple):
    """The outcome of a meeting in which the ranks' calls differ, or a message could not be sent."""

    callers: list[Caller]


class Run(NamedTuple):
    """Consecutive ranks with the same message."""

    ranks: int
    #: The pickled message, or its length if it has to follow in an exchange of its own.
    content: bytes | int


# Straight to every rank


class DirectExchange:
    """One all-to-all, which takes a single hop. It is for two ranks, and for groups that have no `TreeThread`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, caller: Caller, message: bytes) -> None:
        self._size = group.size()
        self._block_bytes = max(_SMALLEST_BLOCK_BYTES, _DIRECT_BYTES // (self._size - 1))
        fields = pickle.dumps(tuple(caller), pickle.HIGHEST_PROTOCOL)  # a plain tuple is quicker
        #: The length of the pickled caller, then the caller, and then the message.
        self.envelope = block_for(fields, HEADER_BYTES + len(fields)) + message
        block = block_for(self.envelope, self._block_bytes)
        sent = torch.frombuffer(block * self._size, dtype=torch.uint8).to(device)
        self._received: Tensor = torch.empty_like(sent)
        self.work = dist.all_to_all_single(self._received, sent, group=group, async_op=True)

    def envelopes(self) -> list[Pickled | int]:
        """Once `work` has ended: each rank's envelope, or its length if it did not fit."""
        found: list[Pickled | int] = []
        for block in self._received.cpu().view(self._size, self._block_bytes).numpy():
            length = stated_length(block.data)
            end = HEADER_BYTES + length
            found.append(block[HEADER_BYTES:end].tobytes() if end <= self._block_bytes else length)
        return found


def open_envelopes(envelopes: list[Pickled]) -> list[Pickled] | Mismatch:
    """The pickled messages of a direct exchange."""
    callers = []
    messages = []
    for envelope in envelopes:
        end = HEADER_BYTES + stated_length(envelope)
        callers.append(Caller(*pickle.loads(envelope[HEADER_BYTES:end])))
        messages.append(envelope[end:])
    if len({caller.purpose for caller in callers}) > 1 or any(caller.failure for caller in callers):
        return Mismatch(callers)
    return messages


# Along the tree


def list_along_tree(caller: Caller, message: bytes, tree: Tree) -> list[Run] | Mismatch:
    """All ranks' messages. Equal ones travel once, so a meeting in which the ranks agree stays small."""
    content = message if len(message) <= _LONGEST_FORWARDED_BYTES else len(message)
    outcome = merge_along_tree(caller, [(1, content)], joined_runs, tree)
    return outcome if isinstance(outcome, Mismatch) else [Run(*run) for run in outcome]


def merge_along_tree(caller: Caller, own: Any, merge: Callable[[Any, Any], Any], tree: Tree) -> Any:
    """All ranks' values merged into one, or a `Mismatch`.

    The values travel with a digest of the call. Only if those differ do the ranks say where they are.
    """

    def merge_alike(earlier: tuple[bytes, Any] | None, later: tuple[bytes, Any] | None) -> tuple[bytes, Any] | None:
        if earlier is None or later is None or earlier[0] != later[0]:
            return None
        return earlier[0], merge(earlier[1], later[1])

    marked = None if caller.failure else (_digest(caller.purpose), own)
    agreed = tree.fold(marked, merge_alike)
    return Mismatch(tree.fold([caller], add)) if agreed is None else agreed[1]


def joined_runs(earlier: list[tuple[int, Any]], later: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """Each list has pairs of a number of consecutive ranks and their value. Equal neighbours become one pair."""
    last_ranks, last_content = earlier[-1]
    first_ranks, first_content = later[0]
    if last_content != first_content:
        return earlier + later
    return [*earlier[:-1], (last_ranks + first_ranks, last_content), *later[1:]]


@functools.lru_cache(maxsize=256)
def _digest(purpose: tuple[str, str]) -> bytes:
    return short_digest("\n".join(purpose))
