"""A barrier for ranks on one machine, which also checks that all of them are in the same exchange.

Ranks wait on pipes: a long wait sleeps, a dead peer shows as the end of a pipe, and the system call puts the reads and
writes of shared memory in order on any processor. The pipes have no names, so nothing is left behind.
"""

import hashlib
import os
import select
import struct
import time
import weakref
from typing import NamedTuple

from lite.collectives.channel import Channel
from lite.collectives.status import Progress, explain_skipped_step
from lite.errors import CollectiveError

#: A `_Tag` in a pipe. A write of this size is atomic.
_TAG = struct.Struct("<QQ8sQ32s192s")
#: The ranks must agree on the first three fields.
_COMPARED_BYTES = 24
#: Waking a sleeping process takes longer than a small exchange, so a rank first looks this long, in seconds.
_SPIN = 300e-6


class _Tag(NamedTuple):
    """What a rank sends to the others when it comes to the barrier."""

    barrier_count: int
    size: int
    digest: bytes
    # For the error:
    steps: int
    call: bytes
    subject: bytes


class Topic:
    """What an exchange is about. Ranks with different topics get an error instead of each other's values.

    Args:
        call: The name under which the user knows the call.
        subject: What is exchanged, in the same words on all ranks.
        rule: Opens the error if the ranks' topics differ.
        advice: Ends that error.
    """

    def __init__(self, call: str, subject: str, rule: str, advice: str) -> None:
        self.call = call
        self.subject = subject
        self.rule = rule
        self.advice = advice
        self.texts = (call.encode(), subject.encode())
        self.digest = hashlib.blake2b(b" ".join(self.texts), digest_size=8).digest()  # a long text is sent only in part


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

    def wait(self, topic: Topic, size: int) -> None:
        """Return once all ranks have come with the same topic and size. If they differ, raise on all.

        Args:
            topic: What the exchange is about.
            size: How many bytes it concerns.
        """
        self.count += 1
        tag = _TAG.pack(self.count, size, topic.digest, self._watchdog.tracker.steps, *topic.texts)
        compared = tag[:_COMPARED_BYTES]
        answers = []
        all_agree = True
        with self._watchdog.tracker.waiting(topic.call, self._name):
            try:
                for writer in self._writers:
                    os.write(writer, tag)
            except BrokenPipeError:
                raise self._watchdog.lost_peer(topic.call) from None
            for reader, poller in self._readers:
                if not poller.poll(0):
                    self._wait_until_readable(poller)
                answer = os.read(reader, _TAG.size)
                if not answer:
                    raise self._watchdog.lost_peer(topic.call)
                answers.append(answer)
                all_agree &= answer.startswith(compared)
        if not all_agree:
            answers.insert(self._rank, tag)
            raise self._different_exchanges(answers, topic)

    def _wait_until_readable(self, poller: "select.poll") -> None:
        sleep_at = time.perf_counter() + self._spin
        while time.perf_counter() < sleep_at:
            if poller.poll(0):
                return
        while not poller.poll(self._watchdog.clocks.tick * 1000):
            self._watchdog.check()

    def _different_exchanges(self, tags: list[bytes], topic: Topic) -> CollectiveError:
        table = ""
        counts = set()
        progress = {}
        for rank, packed in zip(self._ranks, tags, strict=True):
            tag = _Tag(*_TAG.unpack(packed))
            counts.add(tag.barrier_count)
            progress[rank] = Progress(tag.steps, _text(tag.call))
            table += f"\n  rank {rank}: {_text(tag.subject)}, in `{_text(tag.call)}` ({tag.size} bytes)"
        if len(counts) > 1:
            return CollectiveError(f"An exception has interrupted an exchange, and the ranks cannot go on:{table}")
        return CollectiveError(f"{topic.rule}:{table}\n{topic.advice}{explain_skipped_step(progress)}")


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")  # it may have been cut inside a character


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
