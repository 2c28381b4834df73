"""Collectives that count each data-parallel shard once, although tensor and pipeline ranks repeat it."""

from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup

from lite.collectives.channel import Channel
from lite.collectives.ops import Collectives
from lite.runtime.job import Job


def once_per_shard(
    job: Job, call: str, collective: Callable[[Collectives], Any], group: ProcessGroup | None, needs_gradients: bool
) -> Any:
    """Run a collective among one rank of each shard, and return its result on all ranks.

    Args:
        job: All of its ranks make this call.
        call: The collective's name.
        collective: Makes the call among the ranks that it is given.
        group: If the script names one, each of its ranks counts.
        needs_gradients: A gradient must reach every rank's own input, so each joins its peers in the other shards.
    """
    mesh = job.mesh
    if group is not None or not (mesh.model_axes and job.in_step):
        return collective(job.collectives(group))
    if needs_gradients:
        return collective(_across_shards(job))
    channel = job.channel
    channel.meet(call)  # before some ranks go off into a smaller group
    peers = _across_shards(job)
    counts = mesh.rank in mesh.counted_ranks
    result = channel.together(call, lambda: collective(peers) if counts else None)
    return channel.broadcast(call, result, mesh.counted_ranks[0])


def _across_shards(job: Job) -> Collectives:
    """The ranks that hold the same part of the model as this one, and other data."""
    mesh = job.mesh
    if mesh.data_count == 1:
        return Collectives(Channel(), None, job.device)
    return job.collectives(mesh.group(*mesh.data_axes))
