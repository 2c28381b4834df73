"""The parts of a training step, and a stopwatch for them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from time import perf_counter

import torch


class Phase(StrEnum):
    """A part of a step. Its value names its row in the table, and its ranges in the trace."""

    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    WAITING = "waiting for other ranks"
    OPTIMIZER = "optimizer"
    CHECKPOINTS = "checkpoints"
    REST = "rest of the loop"
    PROFILER = "the profiler itself"


#: These include all that happens inside them, waits too.
_WHOLE = (Phase.CHECKPOINTS, Phase.PROFILER)


class Stopwatch:
    """Adds each moment of the thread that makes it to the innermost phase that is open."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = dict.fromkeys(Phase, 0.0)
        self._device = device
        self._thread = threading.current_thread()
        self._open = [Phase.REST]
        self._since = perf_counter()

    @property
    def is_between_phases(self) -> bool:
        return threading.current_thread() is self._thread and len(self._open) == 1

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        if threading.current_thread() is not self._thread or self._open[-1] in _WHOLE:
            yield
            return
        self._lap()
        self._open.append(phase)
        try:
            with torch.profiler.record_function(phase.value):
                yield
        finally:
            self._lap()
            self._open.pop()

    def _lap(self) -> None:
        if self._device.type == "cuda":  # or its kernels would count for whatever phase waits for them
            torch.cuda.current_stream(self._device).synchronize()
        now = perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now
