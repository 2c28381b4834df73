"""gloo's worker threads, which go on for a moment after a collective has ended."""

import os
import time
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lite.adapters import PrivateNames
from lite.adapters.patches import patched

PRIVATE_NAMES: PrivateNames = (
    "torch.distributed.distributed_c10d.ProcessGroupGloo._Options._devices",
    "torch.distributed.distributed_c10d.ProcessGroupGloo._Options._threads",
    "torch.distributed.distributed_c10d.ProcessGroupGloo._Options._timeout",
)

WORKER_NAME = "pt_gloo_runloop"
_LONGEST_WAIT_SECONDS = 2


def wait_for_idle_workers() -> None:
    """Call this before a fork. It does nothing outside Linux, or under torch 2.9, whose workers have no name.

    A worker enters Python to free a finished collective's tensors, and takes the lock on Python's list of threads for
    that. Under Python 3.11, a child that is forked at that moment waits for the lock for ever.
    """
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while _any_worker_runs() and time.monotonic() < deadline:
        time.sleep(0.001)


def _any_worker_runs() -> bool:
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended
            _, is_worker, fields = (task / "stat").read_bytes().partition(f"({WORKER_NAME}) ".encode())
            if is_worker and not fields.startswith(b"S"):  # for "sleeping"
                return True
    return False


def one_worker_per_group() -> AbstractContextManager[None]:
    """The gloo groups that are made inside get one worker instead of two.

    After a collective, a worker notes its name in a string that the group's workers share without a lock. A long name,
    as those of DTensor's collectives are, lives on the heap. So two workers that finish together corrupt it, and the
    process crashes later. torch's functions that make groups pass no options to gloo, so its class is replaced.
    """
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
