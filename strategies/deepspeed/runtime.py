"""Importing DeepSpeed and starting its engine: quietly, on Lite's device and process group, with no compiler."""

import ctypes
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lite.adapters.patches import ignoring_warning
from lite.errors import MisconfigurationException, import_extra
from lite.runtime.job import Job
from lite.runtime.processes import environment, frozen_heap

from . import adapter

_M_MMAP_THRESHOLD = -3


def load(device: torch.device) -> Any:
    """The package, set to this kind of device. Left alone, it takes a GPU whenever it sees one."""
    with environment(DS_ACCELERATOR=device.type):
        deepspeed: Any = import_extra("deepspeed", "deepspeed")
        adapter.choose_accelerator(deepspeed, device.type)
    if device.type == "cpu":  # nothing may risk starting CUDA before a fork
        adapter.import_the_rest()
    return deepspeed


def check_zero_section(section: dict[str, Any], device: torch.device) -> None:
    try:
        adapter.parse_zero_section(load(device), section)
    except ValueError as error:
        raise MisconfigurationException(f"DeepSpeed rejects the config's `zero_optimization`: {error}") from None


@contextmanager
def starting(job: Job) -> Iterator[Any]:
    """Surrounds the construction of an engine or a partitioner. Gives the package."""
    deepspeed = load(job.device)
    if not adapter.is_connected(deepspeed):
        _connect(deepspeed, job)
    level = deepspeed.logger.level
    if level == logging.WARNING:  # any other level is the user's choice
        deepspeed.logger.setLevel(logging.ERROR)
    try:
        # The engine takes the local rank for the index of its device, which `devices=[2, 3]` makes untrue.
        # Stage 3 runs a full collection, which would take most of a small model's start.
        with environment(LOCAL_RANK=str(job.device.index or 0), OMPI_COMM_WORLD_LOCAL_RANK=None), frozen_heap():
            yield deepspeed
    finally:
        if deepspeed.logger.level == logging.ERROR:
            deepspeed.logger.setLevel(level)


def return_freed_memory() -> None:
    """Make glibc give large blocks back to the system. Left alone it keeps those of up to 32 MB in a heap that stage
    3's gathered weights fragment, until a CPU rank holds about as much as under DDP.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim") and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        libc.malloc_trim(0)


def _connect(deepspeed: Any, job: Job) -> None:
    job.patches.hold(ignoring_warning(".*(all_gather_into_tensor|reduce_scatter_tensor).* is deprecated"))
    adapter.connect(deepspeed, job.cleanup)
    adapter.pin_device_index(job.device.index or 0, job.cleanup)
    # Without this, the CPU accelerator runs `numactl` to count the devices, for every bucket of gradients.
    job.cleanup.enter_context(environment(LOCAL_SIZE=str(job.cluster.local_size)))
