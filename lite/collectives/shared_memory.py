"""Summing CPU tensors through shared memory, for ranks on one machine.

Each rank owns a slice of every chunk and adds the ranks' values in rank order, so all get identical bits, whatever
the tensor's layout. Ranks wait on pipes: they sleep rather than spin, and a dead peer shows as the end of a pipe.
Neither the memory nor the pipes have a name, so nothing is left behind.
"""

import mmap
import os
import select
import weakref

import torch
from torch import Tensor

from lite.collectives.channel import Channel
from lite.errors import CollectiveError

FOLDER = "/dev/shm"
_SLOT_BYTES = 4 << 20  # per rank
_CALL = "backward"


class SharedMemory:
    """Construct on every rank. Raises OSError on all of them where the memory cannot be had."""

    def __init__(self, channel: Channel) -> None:
        assert channel.watchdog is not None
        self.channel, self.watchdog = channel, channel.watchdog
        self._peers = [rank for rank in range(channel.size) if rank != channel.rank]
        self._open: list[int] = []
        weakref.finalize(self, _close_all, self._open)
        offered: list[int] = []
        try:
            offers = channel.meet("setup", channel.together("setup", lambda: self._offer(offered)))
            channel.together("setup", lambda: self._accept(offers))
        finally:
            _close_all(offered)

    def _offer(self, offered: list[int]) -> dict[int | str, tuple[str, int]]:
        """Make a pipe from each peer and, on rank 0, the memory. Peers open them through /proc."""
        descriptors: dict[int | str, int] = {}
        if not hasattr(os, "O_TMPFILE"):
            raise OSError("it needs Linux")
        for peer in self._peers:
            reader, descriptors[peer] = os.pipe()
            self._open.append(reader)
            offered.append(descriptors[peer])
        self._readers = list(self._open)
        if self.channel.rank == 0:
            descriptors["memory"] = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
            offered.append(descriptors["memory"])
            os.posix_fallocate(descriptors["memory"], 0, _SLOT_BYTES * self.channel.size)  # fail now, not by SIGBUS
        return {key: (f"/proc/{os.getpid()}/fd/{fd}", os.fstat(fd).st_ino) for key, fd in descriptors.items()}

    def _accept(self, offers: list[dict[int | str, tuple[str, int]]]) -> None:
        def reopen(path: str, inode: int, flags: int) -> int:
            if os.stat(path).st_ino != inode:
                raise OSError("the ranks do not see each other's processes")
            self._open.append(os.open(path, flags))
            return self._open[-1]

        self._writers = [reopen(*offers[peer][self.channel.rank], os.O_WRONLY) for peer in self._peers]
        memory = mmap.mmap(reopen(*offers[0]["memory"], os.O_RDWR), _SLOT_BYTES * self.channel.size)
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(self.channel.size, _SLOT_BYTES)

    def sum_(self, flat: Tensor, factor: float = 1.0) -> None:
        """Replace `flat` with `factor` times its sum over the ranks."""
        rank, size = self.channel.rank, self.channel.size
        slots = self._slots.view(flat.dtype)
        width = slots.shape[1] // size
        # cells[a][b] carries rank a's values for the slice that b owns; cells[b][b] carries b's result.
        cells = slots[:, : width * size].unflatten(1, (size, width))
        tag = flat.nbytes.to_bytes(8, "little")
        for chunk in flat.split(width * size):
            slices = chunk.tensor_split(size)
            for peer in self._peers:
                cells[rank, peer, : len(slices[peer])].copy_(slices[peer])
            self._barrier(tag)
            own = slices[rank]
            terms = [own if source == rank else cells[source, rank, : len(own)] for source in range(size)]
            result = cells[rank, rank, : len(own)]
            torch.add(terms[0], terms[1], out=result)
            for term in terms[2:]:
                result += term
            torch.mul(result, factor, out=own)
            self._barrier(tag)
            for peer in self._peers:
                torch.mul(cells[peer, peer, : len(slices[peer])], factor, out=slices[peer])

    def _barrier(self, tag: bytes) -> None:
        with self.watchdog.waiting(_CALL, "memory"):
            try:
                for writer in self._writers:
                    os.write(writer, tag)
            except BrokenPipeError:
                raise self.watchdog.lost_peer(_CALL) from None
            for peer, reader in zip(self._peers, self._readers, strict=True):
                poller = select.poll()
                poller.register(reader, select.POLLIN)
                while not poller.poll(200):
                    self.watchdog.check()
                answer = os.read(reader, len(tag))
                if not answer:
                    raise self.watchdog.lost_peer(_CALL)
                if answer != tag:
                    raise CollectiveError(
                        f"Ranks {self.channel.rank} and {peer} are exchanging the gradients of different models. "
                        "Every rank must call `backward` for the same models in the same order."
                    )


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
