"""Merging one value per rank along a binary tree, so that a rank talks to three others at most, however many there are.

gloo's own collectives with a payload go round a ring or to every rank. Its sends and receives do not, but a wait for
one cannot be interrupted, and somebody has to pass the values on while the script works. So a thread does both.
"""

import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lite.collectives.packing import HEADER_BYTES, block_for, stated_length

T = TypeVar("T")
#: Every message begins with a block of this size. A longer one follows it whole.
_BLOCK_BYTES = 128
#: Up to four ranks none has more than two neighbours, so that the same traffic has room for a dict of metrics.
_FEW_RANKS = 4
_BLOCK_BYTES_FOR_FEW = 320
#: gloo chooses among several interfaces by the tag's remainder, which is 0 for both, up to 16 interfaces.
_TAG = 720720
_UNUSED_TAG = 2 * _TAG


def neighbours(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children. A subtree is a range of ranks that begins with its root, so order is kept."""
    parent = None
    subtree = range(size)
    while True:
        below = subtree[1:]
        middle = (len(below) + 1) // 2
        halves = [half for half in (below[:middle], below[middle:]) if half]
        if subtree.start == rank:
            return parent, [half.start for half in halves]
        parent = subtree.start
        subtree = next(half for half in halves if rank in half)


class Tree:
    """This rank's place in the tree of a gloo group. Its methods block, so they are for a `TreeThread`'s thread."""

    def __init__(self, group: dist.ProcessGroup, parent: int | None, children: list[int]) -> None:
        self._group = group
        self._parent = parent
        self._children = children
        self._block_bytes = _BLOCK_BYTES if group.size() > _FEW_RANKS else _BLOCK_BYTES_FOR_FEW

    def fold(self, own: T, merge: Callable[[T, T], T]) -> T:
        """Merge all ranks' values in rank order. Every rank gets the result that the root has worked out."""
        from_children = [self._expect(child) for child in self._children]
        total = own
        for receive in from_children:
            total = merge(total, pickle.loads(receive()))
        pickled = pickle.dumps(total, pickle.HIGHEST_PROTOCOL)
        if self._parent is not None:
            receive = self._expect(self._parent)
            self._send(pickled, [self._parent])
            pickled = receive()
            total = pickle.loads(pickled)
        self._send(pickled, self._children)
        return total

    def disconnect(self) -> None:
        """End every wait in the group, here and on the neighbours. gloo does that when a receive times out."""
        parents = [] if self._parent is None else [self._parent]
        for rank in parents + self._children:
            with suppress(RuntimeError):
                self._group.recv([_as_tensor(bytearray(1))], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _expect(self, sender: int) -> Callable[[], bytes]:
        """Start to receive a message, and return the function that waits for it."""
        block = bytearray(self._block_bytes)
        work = self._group.recv([_as_tensor(block)], sender, _TAG)

        def receive() -> bytes:
            work.wait()
            length = stated_length(block)
            if HEADER_BYTES + length <= self._block_bytes:
                return bytes(block[HEADER_BYTES : HEADER_BYTES + length])
            whole = bytearray(length)
            self._group.recv([_as_tensor(whole)], sender, _TAG).wait()
            return bytes(whole)

        return receive

    def _send(self, message: bytes, receivers: list[int]) -> None:
        parts = [block_for(message, self._block_bytes)]
        if HEADER_BYTES + len(message) > self._block_bytes:
            parts.append(bytearray(message))
        works = [self._group.send([_as_tensor(part)], rank, _TAG) for rank in receivers for part in parts]
        for work in works:
            work.wait()


class TreeThread:
    """The thread that does one channel's work in the tree, one task after the other."""

    def __init__(self, rank: int, size: int) -> None:
        self._parent, self._children = neighbours(rank, size)
        self._tasks: SimpleQueue[tuple[Callable[[Tree], Any], list[Tree], Future[Any]] | None] = SimpleQueue()
        #: Holds the tree only during a task: a group's threads end when the last reference to it goes.
        self._busy_with: list[Tree] = []
        self._thread = threading.Thread(target=self._serve, name="lite-meetings", daemon=True)
        self._thread.start()
        _running.add(self)

    def start(self, group: dist.ProcessGroup, task: Callable[[Tree], T]) -> Future[T]:
        """Run `task` in the thread."""
        result: Future[T] = Future()
        self._tasks.put((task, [Tree(group, self._parent, self._children)], result))
        return result

    def retire(self) -> None:
        """The thread ends after the tasks that it has."""
        self._tasks.put(None)

    def stop(self) -> None:
        """The thread ends now."""
        self.retire()
        for _ in range(100):
            self._thread.join(0.02)
            if not self._thread.is_alive():
                return
            for tree in self._busy_with.copy():
                tree.disconnect()

    def _serve(self) -> None:
        while self._run_next_task():
            pass
        _running.discard(self)

    def _run_next_task(self) -> bool:
        queued = self._tasks.get()
        if queued is None:
            return False
        task, self._busy_with, result = queued
        try:
            value = task(self._busy_with[0])
        except Exception as error:
            self._busy_with.pop().disconnect()  # the ranks beyond the neighbours must not wait in vain
            result.set_exception(error)
        else:
            self._busy_with.clear()
            result.set_result(value)
        return True


def _as_tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


_running: set[TreeThread] = set()


def stop_tree_threads() -> None:
    """A thread that comes back from gloo while Python shuts down aborts the process."""
    for thread in list(_running):
        thread.stop()
