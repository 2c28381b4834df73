"""gloo groups with one worker thread instead of two.

After a collective, a worker notes its name in a string that the group's workers share without a lock. A long name, as
those of DTensor's collectives are, lives on the heap. So two workers that finish together corrupt it, and the process
crashes later. torch's functions that make groups pass no options to gloo, so its class is replaced while they run.
"""

import os
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lite.adapters import PrivateNames
from lite.adapters.patches import patched

PRIVATE_NAMES: PrivateNames = (
    "torch.distributed.distributed_c10d.ProcessGroupGloo._Options._devices",
    "torch.distributed.distributed_c10d.ProcessGroupGloo._Options._threads",
    "torch.distributed.distributed_c10d.ProcessGroupGloo._Options._timeout",
)


def one_worker_per_group() -> AbstractContextManager[None]:
    """Applies to the gloo groups that are made inside."""
    return patched(dist.distributed_c10d, "ProcessGroupGloo", lambda _: _GlooWithOneWorker)


class _GlooWithOneWorker(dist.ProcessGroupGloo):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **others: Any) -> None:
        gloo: Any = dist.ProcessGroupGloo
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        options = gloo._Options()
        options._devices = [gloo.create_device(interface=name) for name in interfaces] or [gloo.create_default_device()]
        options._threads = 1
        options._timeout = timeout
        for name, value in others.items():  # torch 2.14 passes `enable_reconfigure`
            setattr(options, name, value)
        gloo.__init__(self, store, rank, size, options)
