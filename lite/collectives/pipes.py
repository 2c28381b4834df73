"""A barrier for ranks on one machine.

Ranks wait on pipes: a long wait sleeps, a dead peer shows as the end of a pipe, and the system call puts the reads and
writes of shared memory in order on any processor. The pipes have no names, so nothing is left behind.
"""

import os
import select
import struct
import time
import weakref
from typing import NamedTuple

from lite.collectives.channel import Channel
from lite.errors import CollectiveError

#: What a rank sends when it comes to the barrier: how often it has come, and a size. Such a short write is atomic.
_TAG = struct.Struct("<QQ")
#: Waking a sleeping process takes longer than a small exchange, so a rank first looks this long, in seconds.
_SPIN = 300e-6


class OpenFile(NamedTuple):
    """A file that one rank holds open, as another can reach it."""

    path: str
    #: In another container, the same path leads to another process's file.
    inode: int

    @classmethod
    def of(cls, descriptor: int) -> "OpenFile":
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino)

    def open(self, flags: int) -> int:
        if os.stat(self.path).st_ino != self.inode:
            raise OSError("the ranks do not see each other's processes")
        return os.open(self.path, flags)


class Barrier:
    """Construct on every rank, then call `offer`, exchange the results, and call `accept`.

    Args:
        channel: The ranks.
        name: Identifies the barrier to the watchdogs. It is the same on all ranks.
    """

    def __init__(self, channel: Channel, name: str) -> None:
        assert channel.watchdog is not None
        #: How many times this rank has come to the barrier.
        self.count = 0
        self._watchdog = channel.watchdog
        self._name = name
        self._ranks = channel.ranks
        self._rank = channel.rank
        self._peers = [rank for rank in range(channel.size) if rank != channel.rank]
        self._readers: list[tuple[int, select.poll]] = []
        self._writers: list[int] = []
        self._spin = 0.0
        self._descriptors: list[int] = []
        weakref.finalize(self, close_all, self._descriptors)

    def offer(self, offered: list[int]) -> dict[int, OpenFile]:
        """Make a pipe from each peer, and return the writing ends.

        Args:
            offered: Gets their descriptors. Close them after `accept`, or this rank would never see a pipe end.
        """
        pipes = {}
        for peer in self._peers:
            reader, writer = os.pipe()
            self._descriptors.append(reader)
            offered.append(writer)
            poller = select.poll()
            poller.register(reader, select.POLLIN)
            self._readers.append((reader, poller))
            pipes[peer] = OpenFile.of(writer)
        return pipes

    def accept(self, offers: list[dict[int, OpenFile]], spins: bool) -> None:
        """Open the pipes to the peers.

        Args:
            offers: What `offer` has returned on each rank.
            spins: Whether each rank has a core to itself, so that looking does not hold up the one it waits for.
        """
        for peer in self._peers:
            writer = offers[peer][self._rank].open(os.O_WRONLY)
            self._descriptors.append(writer)
            self._writers.append(writer)
        self._spin = _SPIN if spins else 0.0
        self._watchdog.tracker.add_memory(self._name)

    def wait(self, call: str, size: int) -> None:
        """Return once all ranks have come with the same size. If they differ, raise on all.

        Args:
            call: The name of the call.
            size: How many bytes the collective concerns.
        """
        self.count += 1
        tag = _TAG.pack(self.count, size)
        tags = []
        with self._watchdog.tracker.waiting(call, self._name):
            try:
                for writer in self._writers:
                    os.write(writer, tag)
            except BrokenPipeError:
                raise self._watchdog.lost_peer(call) from None
            for reader, poller in self._readers:
                if not poller.poll(0):
                    self._wait_until_readable(poller)
                answer = os.read(reader, _TAG.size)
                if not answer:
                    raise self._watchdog.lost_peer(call)
                tags.append(answer)
        tags.insert(self._rank, tag)
        if len(set(tags)) > 1:
            raise self._mismatch(call, tags)

    def _wait_until_readable(self, poller: "select.poll") -> None:
        sleep_at = time.perf_counter() + self._spin
        while time.perf_counter() < sleep_at:
            if poller.poll(0):
                return
        while not poller.poll(self._watchdog.clocks.tick * 1000):
            self._watchdog.check()

    def _mismatch(self, call: str, tags: list[bytes]) -> CollectiveError:
        counts, sizes = zip(*map(_TAG.unpack, tags), strict=True)
        if len(set(counts)) > 1:
            return CollectiveError(
                f"An exception has interrupted a collective, and the ranks cannot go on in `{call}`."
            )
        table = "".join(f"\n  rank {rank}: {size} bytes" for rank, size in zip(self._ranks, sizes, strict=True))
        return CollectiveError(f"The ranks send tensors of different sizes in `{call}`:{table}")


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
