"""Choosing between shared memory and the process group, for the tensors that a strategy sends."""

import os
import weakref

from lite.collectives.channel import Channel
from lite.collectives.shared_memory import SharedMemory
from lite.errors import invalid_choice
from lite.runtime.job import Job

#: With this environment variable at 0, CPU ranks use the process group, as GPUs do.
SWITCH = "LITE_SHARED_MEMORY"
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
        _memories[channel] = _connect(job, explains) if _may_share(job) else None
    return _memories[channel]


def _may_share(job: Job) -> bool:
    """True if the ranks are on one machine, and none has turned shared memory off."""
    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("0", "1"):
        raise invalid_choice(SWITCH, setting, ("0", "1"))
    machine = job.cluster.node_rank if setting == "1" else None
    return job.channel.differences("setup", machine) is None and machine is not None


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
