"""Choosing between shared memory and the process group, for the tensors that a strategy sends."""

import weakref
from typing import Any

from lite.collectives.channel import Channel
from lite.collectives.shared_memory import SharedMemory, Topic
from lite.runtime.job import Job

#: One for each group of ranks, which all models and engines share. None where the group has to do without.
_memories: "weakref.WeakKeyDictionary[Channel, SharedMemory | None]" = weakref.WeakKeyDictionary()


def shared_memory_of(job: Job, *, explains: bool = False) -> SharedMemory | None:
    """The memory that these ranks share for CPU tensors, or None on all of them. They make the first call together.

    Args:
        job: The job, or that of the ranks along some of the mesh's axes.
        explains: Whether the user is told if ranks on one machine have to do without.
    """
    channel = job.channel
    if channel.size == 1:
        return None
    if channel not in _memories:
        _memories[channel] = _connect(job, explains) if _is_on_one_machine(job) else None
    return _memories[channel]


def differing_messages(topic: Topic, message: Any, job: Job) -> list[Any] | None:
    """As `Channel.differences`. Ranks that share memory already find out there that they agree, which is far quicker.

    Args:
        topic: What the ranks compare.
        message: Plain data with an exact `repr`, such as names and counts.
        job: The job, or that of some of its ranks.
    """
    channel = job.channel
    memory = _memories.get(channel)
    if memory is not None and memory.all_equal(topic, repr(message).encode()):
        return None
    return channel.differences(topic.subject, message)


def _is_on_one_machine(job: Job) -> bool:
    cluster = job.cluster
    if cluster.num_nodes == 1:
        return True
    if job.channel.size > cluster.local_size:
        return False
    return len(set(job.channel.meet("setup", cluster.node_rank))) == 1


def _connect(job: Job, explains: bool) -> SharedMemory | None:
    try:
        return SharedMemory(job.channel, job.cluster.local_size)
    except OSError as error:
        if explains:
            job.say_once(
                "gradients go through gloo, which is slower, since shared memory in /dev/shm cannot be used "
                f"({error.strerror or error}). It needs 4 MB per process."
            )
        return None
