"""Runs the ranks' launches as NCCL may: on each rank one at a time, over all communicators, and with no buffers."""

import copy
from collections import deque
from typing import NamedTuple


class NCCLFault(AssertionError):
    """What would hang, fail or give another result over NCCL."""


class Collective(NamedTuple):
    name: str
    group: str
    members: list[int]
    where: str

    def __str__(self):
        return f"{self.name} of ranks {self.members} in group {self.group}, at {self.where}"


class Transfer(NamedTuple):
    """A send or a receive. A launch of these is a list, which has several if they are fused."""

    group: str
    sender: int
    receiver: int
    tag: int
    nbytes: int
    where: str

    @property
    def route(self):
        return self.group, self.sender, self.receiver

    def __repr__(self):
        return f"a transfer from {self.sender} to {self.receiver} in group {self.group}, at {self.where}"


def replay(launches):
    """Raise unless all of them can end. `launches` has a list for each rank."""
    queues = {rank: deque(map(copy.copy, own)) for rank, own in launches.items()}
    while any(queues.values()):
        if not any(_advance(rank, queues) for rank in queues):
            lines = [f"rank {rank}: {_next(rank, queues) or 'has ended'}" for rank in sorted(queues)]
            raise NCCLFault("\n  ".join(["NCCL would hang:", *lines]))


def _next(rank, queues):
    return queues[rank][0] if queues.get(rank) else None


def _advance(rank, queues):
    """End this rank's next launch, or a part of it, if the other ranks have come to theirs."""
    launch = _next(rank, queues)
    if isinstance(launch, Collective):
        return _end_collective(launch, queues)
    return any(_end_send(send, queues) for send in launch or [] if send.sender == rank)


def _end_collective(launch, queues):
    others = [_next(member, queues) for member in launch.members]
    if not all(isinstance(other, Collective) and other[:2] == launch[:2] for other in others):
        return False
    for member in launch.members:
        queues[member].popleft()
    return True


def _end_send(send, queues):
    posted = _next(send.receiver, queues)
    receive = next((own for own in posted if own.route == send.route), None) if isinstance(posted, list) else None
    if receive is None:
        return False
    if (send.tag, send.nbytes) != (receive.tag, receive.nbytes):
        raise NCCLFault(
            f"NCCL has no tags, so {send} ({send.nbytes} bytes, tag {send.tag}) would arrive at {receive.where} "
            f"({receive.nbytes} bytes, tag {receive.tag})."
        )
    for rank, transfer in ((send.sender, send), (send.receiver, receive)):
        queues[rank][0].remove(transfer)
        if not queues[rank][0]:
            queues[rank].popleft()
    return True
