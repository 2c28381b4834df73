"""Making process groups, at a cost that does not grow with their number.

Once NCCL has its device, every `new_group` is an `ncclCommSplit` of the whole job. So the groups along an axis are made
by one call, in which each rank names its own. That is the one split that `DeviceMesh` makes, and the mesh's
`DeviceMesh`es are built from the result. Left to itself, `DeviceMesh` would also split for an axis of one rank, give
the groups torch's timeout and gloo's default options, and take another path on the CPU than on GPUs.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch.distributed as dist
from torch.distributed.distributed_c10d import new_group  # torch_xla replaces `dist.new_group` with a narrower one

from lite.adapters.distributed import naming_next_group, take_group_number, without_splitting
from lite.collectives.watchdog import group_timeout


def make_groups_of(
    members: Sequence[Sequence[int]], timeout: float, backend: str | None = None
) -> dist.ProcessGroup | None:
    """Make disjoint groups, and return this rank's, if it is in one. All ranks call this together.

    Args:
        members: The ranks of each group.
        timeout: How long a rank may wait in its group, in seconds.
        backend: "gloo" for groups that only serve the CPU. By default the job's.
    """
    number = take_group_number()
    own = next((ranks for ranks in members if dist.get_rank() in ranks), None)
    if own is None:
        return None
    assert dist.group.WORLD is not None
    device = dist.group.WORLD.bound_device_id if backend is None else None
    with ExitStack() as stack:
        stack.enter_context(naming_next_group(f"{number}-{own[0]}"))
        if device is None or sum(map(len, members)) < dist.get_world_size():
            stack.enter_context(without_splitting())  # a split would wait for every rank of the job
        group: dist.ProcessGroup = new_group(
            list(own), group_timeout(timeout), backend, use_local_synchronization=True, device_id=device
        )
    return group


def make_own_group(timeout: float) -> dist.ProcessGroup:
    """A group of this rank alone, as `DeviceMesh` needs for an axis of size 1. No other rank takes part."""
    with without_splitting():
        group: dist.ProcessGroup = new_group([dist.get_rank()], group_timeout(timeout), use_local_synchronization=True)
    return group
