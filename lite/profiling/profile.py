"""One rank's profile. It wraps Lite's own methods, so a run without it has no line to pass."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from lite.adapters.patches import patched
from lite.checkpoint import AutoSaver, Checkpoints
from lite.collectives.wait_tracker import WaitTracker
from lite.data.loader import LiteDataLoader
from lite.data.passes import END
from lite.errors import is_success
from lite.loggers.padding import Padding
from lite.profiling.phases import Phase, Stopwatch
from lite.profiling.report import Measured, table
from lite.profiling.trace import Trace
from lite.train.training import Training
from lite.wrappers import LiteModule

#: The first steps connect, allocate and compile.
_WARM_UP_STEPS = 2
_TRACED_STEPS = 5
#: The phases in which an engine may wait for the other ranks.
_HIDE_WAITS = (Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER, Phase.REST)

_METHODS: list[tuple[type, str, Phase]] = [
    (LiteModule, "__call__", Phase.FORWARD),
    (Training, "backward", Phase.BACKWARD),
    (torch.Tensor, "backward", Phase.BACKWARD),
    (Training, "clip", Phase.OPTIMIZER),
    (Training, "step", Phase.OPTIMIZER),
    (Checkpoints, "save", Phase.CHECKPOINTS),
    (AutoSaver, "_save", Phase.CHECKPOINTS),
]


class Profile:
    """Times the steps after the warm-up, traces the first of them, and prints the table when the job ends.

    Args:
        training: The job's.
        folder: Where each rank's trace goes.
    """

    def __init__(self, training: Training, folder: Path) -> None:
        self._training = training
        self._job = training.job
        self._folder = folder
        self._stopwatch = Stopwatch(self._job.device)
        self._padding = Padding(may_wait=True)
        self._trace: Trace | None = None
        #: The steps after the warm-up.
        self._steps = -_WARM_UP_STEPS
        #: The stopwatch's readings at the trace's end and at the last step. What follows that is no part of a step.
        self._traced_seconds: dict[Phase, float] = {}
        self._seconds: dict[Phase, float] = {}
        self._has_stepped = False
        self._job.cleanup.enter_context(self._wrapping_methods())
        self._job.cleanup.push(self._at_end)

    @contextmanager
    def _wrapping_methods(self) -> Iterator[None]:
        with ExitStack() as patches:
            for owner, name, phase in _METHODS:
                patches.enter_context(patched(owner, name, partial(self._timed, phase)))
            patches.enter_context(patched(LiteDataLoader, "_run", self._timed_passes))
            patches.enter_context(patched(WaitTracker, "waiting", self._timed_waits))
            self._training.step_listeners.append(self._note_step)
            patches.callback(self._training.step_listeners.remove, self._note_step)
            yield

    def _timed(self, phase: Phase, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return method(*args, **kwargs)
            with self._stopwatch.timing(phase):
                result = method(*args, **kwargs)
            self._count_step()
            return result

        return timed

    def _timed_passes(self, open_pass: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
        def timed(items: Any) -> Iterator[Any]:
            with closing(items):
                while (item := self._timed(Phase.DATA, next)(items, END)) is not END:
                    with self._stopwatch.timing(Phase.PROFILER):
                        self._padding.count(item)
                    yield item

        return lambda *args, **kwargs: timed(self._timed(Phase.DATA, open_pass)(*args, **kwargs))

    def _timed_waits(self, waiting: Callable[..., Any]) -> Callable[..., AbstractContextManager[None]]:
        @contextmanager
        def timed(*args: Any, **kwargs: Any) -> Iterator[None]:
            with self._stopwatch.timing(Phase.WAITING), waiting(*args, **kwargs):
                yield

        return timed

    def _note_step(self, models: object) -> None:
        self._has_stepped = True

    def _count_step(self) -> None:
        """A trace begins and ends between phases, so that it holds only whole ones."""
        if not (self._has_stepped and self._stopwatch.is_between_phases):
            return
        self._has_stepped = False
        self._steps += 1
        if self._steps == 0:
            self._trace = Trace(self._job.device)
        elif self._steps <= _TRACED_STEPS:
            self._traced_seconds = dict(self._stopwatch.seconds)
        if self._steps == _TRACED_STEPS and self._trace is not None:
            with self._stopwatch.timing(Phase.PROFILER):
                self._trace.stop()
        if self._steps in (0, _TRACED_STEPS):  # the profiler takes a while, and longer on some ranks
            with self._stopwatch.timing(Phase.PROFILER):
                self._job.loop_channel.meet("the profile")
        if self._steps == 0:
            self._stopwatch.seconds = dict.fromkeys(Phase, 0.0)
        self._seconds = dict(self._stopwatch.seconds)

    def _at_end(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._trace is not None and self._steps < _TRACED_STEPS:
            self._trace.stop()
        if not (is_success(error) or self._job.ending.stop_signal):  # the other ranks may be anywhere
            return
        ranks = self._job.loop_channel.meet("the end of the profile", self._measure())
        if None in ranks:
            self._job.say_once(f"there is no profile, since the run had fewer than {_WARM_UP_STEPS + 1} steps.")
            return
        heading = f"profile of {self._steps} steps, after {_WARM_UP_STEPS} to warm up:"
        self._job.say_once("\n".join([heading, *table(ranks, self._job), f"  Each rank's trace is in {self._folder}."]))

    def _measure(self) -> Measured | None:
        if self._trace is None or self._steps < 1:
            return None
        rank = self._job.cluster.global_rank
        seconds = dict(self._seconds)
        del seconds[Phase.PROFILER]
        seconds[Phase.CHECKPOINTS] = self._stopwatch.seconds[Phase.CHECKPOINTS]  # the last step's save included
        waits = self._trace.write(self._folder / f"rank-{rank}.json.gz")
        for phase in _HIDE_WAITS:
            waited = seconds[phase] * min(waits[phase] / self._traced_seconds[phase], 1.0) if waits[phase] else 0.0
            seconds[phase] -= waited
            seconds[Phase.WAITING] += waited
        per_step = {phase: total / self._steps for phase, total in seconds.items()}
        return Measured(rank, per_step, _peak_bytes(self._job.device), self._padding.share)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
