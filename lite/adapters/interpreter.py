"""Python's own global hooks, for signals and forks, and `multiprocessing`'s private side."""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import IO

from torch.utils.data._utils.worker import _worker_loop

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = (
    ("multiprocessing.spawn", "_inheriting"),
    ("multiprocessing.process.BaseProcess", "_config"),
    ("multiprocessing.process.BaseProcess", "_target"),
    "torch.utils.data._utils.worker._worker_loop",
    ("multiprocessing.reduction.ForkingPickler", "dispatch_table"),
)


@contextmanager
def handling_signals(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler(number)` on these signals for a while. Python allows that on the main thread only."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            previous_handlers[number] = signal.signal(number, lambda received, frame: handler(received))
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous or signal.SIG_DFL)  # None stands for a handler that C code installed


def signals_as_they_arrive() -> Iterator[int] | None:
    """The numbers of the signals that Python handles, at once, for a thread to read.

    None if that cannot be had: outside the main thread, or where an event loop already listens.
    """
    if threading.current_thread() is not threading.main_thread():
        return None
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    previous = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    if previous != -1:
        signal.set_wakeup_fd(previous)
        os.close(read_end)
        os.close(write_end)
        return None
    return iter(lambda: os.read(read_end, 1)[0], None)


def reset_signals(numbers: Iterable[int]) -> None:
    """A forked rank inherits its caller's handlers, which are not meant for it."""
    for number in numbers:
        signal.signal(number, signal.SIG_DFL)


def before_every_fork(action: Callable[[], object]) -> None:
    """Call `action` in the parent, whoever forks."""
    os.register_at_fork(before=action)


def after_every_fork(action: Callable[[], object]) -> None:
    """Call `action` first thing in every forked child. A loader's `worker_init_fn` is the user's, and comes late."""
    os.register_at_fork(after_in_child=action)


def in_forked_loader_workers(action: Callable[[], object]) -> None:
    """Call `action` in every DataLoader worker that is forked, before its loop. It must be a module's function."""

    def after_fork(action: Callable[[], object]) -> None:
        if getattr(multiprocessing.current_process(), "_target", None) is _worker_loop:
            action()

    multiprocessing.util.register_after_fork(action, after_fork)


def send_to_spawned_processes(passenger: object) -> None:
    """Have `passenger` pickled with every process that `multiprocessing` spawns, or has its fork server start.

    It is the counterpart of `after_every_fork`. Each new process copies this table from the current one.
    """
    multiprocessing.current_process()._config["lite"] = passenger  # type: ignore[attr-defined]


def is_importing_main_module() -> bool:
    """Whether this process was spawned and still imports the script. `multiprocessing` has no public way to ask."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def pickle_for_spawned_process(content: object, file: IO[bytes]) -> None:
    """Pickle as `multiprocessing` does, so that queues and locks travel, but copy tensors.

    torch's reducers would move them to shared memory, where all ranks would update one copy.
    """
    pickler = ForkingPickler(file)
    reducers = pickler.dispatch_table.items()
    pickler.dispatch_table = {kind: reducer for kind, reducer in reducers if not kind.__module__.startswith("torch")}
    pickler.dump(content)
