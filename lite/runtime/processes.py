"""Operating-system chores that keep child processes from outliving, starving or hanging one another."""

import ctypes
import functools
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from lite.adapters.gloo import wait_for_idle_workers
from lite.adapters.interpreter import (
    after_every_fork,
    before_every_fork,
    in_forked_loader_workers,
    send_to_spawned_processes,
)
from lite.runtime.stops import UnsavedStopHandler

#: The signals on which a job may save before it stops.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
#: The exit codes of a rank that has stopped in good order on one of them.
STOP_CODES = tuple(128 + number for number in STOP_SIGNALS)
_OMP_PAUSE_HARD = 2
_PR_SET_PDEATHSIG = 1
_THREADS_AT_IMPORT = torch.get_num_threads()
_PID_AT_IMPORT = os.getpid()
_starting = threading.local()


def usable_cores() -> frozenset[int]:
    """Those that a launcher or `taskset` has bound this process to."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """How many `usable_cores` there are without hyper-threads, which is how torch counts."""
    groups = set()
    for core in usable_cores():
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        groups.add(siblings.read_text() if siblings.exists() else str(core))
    return len(groups)


def threads_per_rank(ranks_on_cores: int, under_mpi: bool = False) -> int:
    """An even share of this process's cores among the ranks that run on them, unless the user has chosen a count."""
    current = torch.get_num_threads()
    if current != _THREADS_AT_IMPORT or "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return current
    # MKL, whose default torch takes, lowers it when it sees MPI's variables.
    cores = physical_cores() if under_mpi else min(current, len(usable_cores()))
    return max(1, cores // ranks_on_cores)


def release_thread_pools() -> bool:
    """End OpenMP's worker threads, for which a forked child would wait forever. False if that cannot be done."""
    maps = Path("/proc/self/maps")
    if not maps.exists():
        return False
    libraries = {line.split(maxsplit=5)[-1] for line in maps.read_text().splitlines() if "libgomp" in line}
    try:
        return all(ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_HARD) == 0 for library in libraries)
    except (OSError, AttributeError):
        return False


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Set these variables for a while. None unsets one."""

    def assign(variables: dict[str, str | None]) -> None:
        for name, value in variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Garbage collections in here pass over the objects that exist already."""
    # A forked child's heap is frozen, and asking would walk all of it.
    freezes = os.getpid() == _PID_AT_IMPORT and not gc.get_freeze_count()
    if freezes:
        gc.freeze()
    try:
        yield
    finally:
        if freezes:
            gc.unfreeze()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def exit_now(code: int) -> NoReturn:
    """Exit without waiting for threads or exit handlers, which may be stuck on a peer that is gone."""
    flush_output()
    os._exit(code)


def kill_group(pid: int) -> None:
    """Kill a rank that we started, and everything that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def parent_death_signal(number: int) -> Callable[[], object]:
    """A function that asks Linux to send its caller this signal (0: none) when the parent ends."""
    if sys.platform != "linux":
        return lambda: None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, number)


@contextmanager
def blocked_signals(numbers: Iterable[int]) -> Iterator[None]:
    """This thread, and the processes that it starts in here, leave these signals pending."""
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


@contextmanager
def guarded_workers() -> Iterator[None]:
    """Loader workers started in here end with their parent, and take stop signals from it alone.

    torchrun and SLURM signal whole process groups; a worker that died of it would fail the step before the save.
    """
    if sys.platform != "linux":  # only there can a worker tell who sent a signal
        yield
        return
    watch_forks()
    send_to_spawned_processes(_SpawnGuard())
    _starting.rank_pid = os.getpid()
    # `multiprocessing`'s resource tracker starts with the first queue, inherits this, and ignores SIGTERM by itself.
    with blocked_signals([signal.SIGUSR1]):
        try:
            yield
        finally:
            _starting.rank_pid = None


class _SpawnGuard:
    """Is pickled right before a process is spawned, and unpickled first thing in that process."""

    def __reduce__(self) -> tuple[Any, ...]:
        if getattr(_starting, "rank_pid", None) is None:  # a fork server that started for a loader passes its mask on
            return signal.pthread_sigmask, (signal.SIG_UNBLOCK, STOP_SIGNALS)
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # so a worker is safe while it still imports
        return _guard_worker, (os.getpid(),)


@functools.cache
def watch_forks() -> None:
    """Called by the process's first job. Python cannot take these hooks back."""
    before_every_fork(wait_for_idle_workers)
    after_every_fork(_guard_forked_process)
    in_forked_loader_workers(_guard_other_worker)


def _guard_forked_process() -> None:
    gc.freeze()  # a child that collected a process group of its parent's would wait for threads that it does not have
    UnsavedStopHandler.uninstall(STOP_SIGNALS)  # a child is not the job
    rank_pid = getattr(_starting, "rank_pid", None)
    _starting.rank_pid = None  # what the worker starts in turn is its own affair
    _starting.is_guarded = rank_pid is not None
    if rank_pid is not None:
        _guard_worker(rank_pid)


def _guard_other_worker() -> None:
    """One of a loader that was not set up, in a job that saves on a signal."""
    if sys.platform == "linux" and not _starting.is_guarded and callable(signal.getsignal(signal.SIGUSR1)):
        _guard_worker(os.getppid())


def _guard_worker(rank_pid: int) -> None:
    parent = os.getppid()  # the rank, or its fork server

    def watch() -> None:
        while os.getppid() == parent and os.path.exists(f"/proc/{rank_pid}"):
            received = signal.sigtimedwait(STOP_SIGNALS, 0.5)
            if received is not None and (received.si_signo, received.si_pid) == (signal.SIGTERM, rank_pid):
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=watch, name="lite-parent-watch", daemon=True).start()
