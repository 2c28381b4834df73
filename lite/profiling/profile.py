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
from lite.adapters.tensors import is_profiling
from lite.checkpoint import AutoSaver, Checkpoints
from lite.collectives.wait_tracker import WaitTracker
from lite.data.loader import LiteDataLoader
from lite.data.passes import END
from lite.errors import is_success
from lite.handles import ModelHandle
from lite.loggers.base import replace_file
from lite.loggers.padding import Padding
from lite.profiling.phases import Phase, Stopwatch
from lite.profiling.report import TABLE_FILE, Measured, table
from lite.profiling.trace import Trace
from lite.train.accumulate import Windows
from lite.train.forward_backward import _MicroBatches
from lite.train.training import Training

#: The first steps connect, allocate and compile.
_WARM_UP_STEPS = 2
#: A trace grows by megabytes in each second, so it has fewer steps if they are long, and at least one.
_TRACED_STEPS = 5
_TRACED_SECONDS = 2.0
#: The phases in which an engine may wait for the other ranks.
_HIDE_WAITS = (Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER, Phase.REST)

_METHODS: list[tuple[type, str, Phase]] = [
    (_MicroBatches, "loss_of", Phase.FORWARD),
    (Training, "backward", Phase.BACKWARD),
    (torch.Tensor, "backward", Phase.BACKWARD),
    (Training, "clip", Phase.OPTIMIZER),
    (Training, "step", Phase.OPTIMIZER),
    (Checkpoints, "save", Phase.CHECKPOINTS),
    (Checkpoints, "save_pretrained", Phase.CHECKPOINTS),
    (AutoSaver, "_save", Phase.CHECKPOINTS),
]


class Profile:
    """Times the steps after the warm-up, traces the first of them, and leaves the table for `lite run` to print.

    The table is written again whenever the steps have doubled, so there is one however the run ends.

    Args:
        training: The job's.
        folder: Where the table and each rank's trace go.
    """

    def __init__(self, training: Training, folder: Path) -> None:
        self._training = training
        self._job = training.job
        self._folder = folder
        self._stopwatch = Stopwatch(self._job.device)
        self._padding = Padding(may_wait=True)
        #: None unless it is recording.
        self._trace: Trace | None = None
        self._script_profiles = False
        #: The share of each phase that went into waiting, according to the trace.
        self._hidden_waits: dict[Phase, float] = {}
        #: The peak memory before and after the trace was processed, which takes memory of its own.
        self._peak_before_trace = self._peak_after_trace = 0
        #: The steps after the warm-up.
        self._steps = -_WARM_UP_STEPS
        self._next_table = _TRACED_STEPS
        #: The stopwatch's readings at the last step. What follows that is no part of a step.
        self._seconds = dict(self._stopwatch.seconds)
        self._has_computed = True
        self._has_stepped = False
        self._model_classes: set[type] = set()
        self._patches = self._job.cleanup.enter_context(ExitStack())
        self._wrap_methods()
        self._job.cleanup.push(self._at_end)

    # Timing

    def _wrap_methods(self) -> None:
        for owner, name, phase in _METHODS:
            self._wrap(owner, name, partial(self._timed, phase))
        self._wrap(LiteDataLoader, "__iter__", self._timed_passes)
        self._wrap(Windows, "__iter__", self._timed_passes)
        self._wrap(WaitTracker, "waiting", self._timed_waits)
        self._wrap(torch.autograd.profiler.profile, "__init__", self._giving_way)
        self._training.step_listeners.append(self._note_step)
        self._patches.callback(self._training.step_listeners.remove, self._note_step)

    def _wrap(self, owner: type, name: str, make: Callable[[Any], Any]) -> None:
        self._patches.enter_context(patched(owner, name, make))

    def _timed(self, phase: Phase, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return method(*args, **kwargs)
            self._has_computed |= phase in (Phase.FORWARD, Phase.BACKWARD)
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

        return lambda source: timed(self._timed(Phase.DATA, open_pass)(source))

    def _timed_waits(self, waiting: Callable[..., Any]) -> Callable[..., AbstractContextManager[None]]:
        @contextmanager
        def timed(*args: Any, **kwargs: Any) -> Iterator[None]:
            with self._stopwatch.timing(Phase.WAITING), waiting(*args, **kwargs):
                yield

        return timed

    def _note_step(self, models: list[ModelHandle]) -> None:
        """Optimizers that step one after the other make one step."""
        self._has_stepped |= self._has_computed
        self._has_computed = False
        # A model's forward and its other methods all go through its handle, whose class is the strategy's.
        for model_class in set(map(type, self._training.models)) - self._model_classes:
            self._model_classes.add(model_class)
            self._wrap(model_class, "call", partial(self._timed, Phase.FORWARD))
        self._count_step()  # for an optimizer that is not set up, whose step is in no phase

    def _count_step(self) -> None:
        """A trace begins and ends between phases, so that it holds only whole ones."""
        if not (self._has_stepped and self._stopwatch.is_between_phases):
            return
        self._has_stepped = False
        self._steps += 1
        if self._steps == 0:
            with self._stopwatch.timing(Phase.PROFILER):
                self._begin_trace()
            self._stopwatch.seconds = dict.fromkeys(Phase, 0.0)
        self._seconds = dict(self._stopwatch.seconds)
        if self._steps == self._next_table:
            self._next_table *= 2
            with self._stopwatch.timing(Phase.PROFILER):
                self._end_trace()
                self._write_table()

    # The trace

    def _begin_trace(self) -> None:
        last_step = sum(self._stopwatch.seconds.values()) - sum(self._seconds.values())
        if not (self._script_profiles or is_profiling()):
            self._trace = Trace(self._job.device)
        # Starting takes a while, and longer on some ranks, so they meet afterwards.
        longest = max(self._job.loop_channel.meet("the profile", last_step))
        if longest * _TRACED_STEPS > _TRACED_SECONDS:
            self._next_table = max(1, int(_TRACED_SECONDS / longest))

    def _giving_way(self, init: Callable[..., None]) -> Callable[..., None]:
        """torch runs one profiler at a time, and a second one would silently empty the script's."""

        def init_and_give_way(profiler: Any, *args: Any, **kwargs: Any) -> None:
            init(profiler, *args, **kwargs)
            if not profiler.enabled:
                return
            self._script_profiles = True
            if self._trace is not None:
                self._trace.stop()
                self._trace = None

        return init_and_give_way

    def _end_trace(self) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            return
        self._peak_before_trace = _peak_bytes(self._job.device)
        trace.stop()
        waits = trace.write(self._folder / f"rank-{self._job.cluster.global_rank}.json.gz")
        self._peak_after_trace = _peak_bytes(self._job.device)
        for phase in _HIDE_WAITS:
            traced = self._stopwatch.seconds[phase]
            self._hidden_waits[phase] = min(waits[phase] / traced, 1.0) if traced else 0.0

    # The table

    def _at_end(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end_trace()
        if is_success(error) or self._job.ending.stop_signal:  # otherwise the other ranks may be anywhere
            self._write_table()

    def _write_table(self) -> None:
        ranks = self._job.loop_channel.meet("the profile's table", self._measure())
        if None in ranks or self._job.cluster.global_rank != 0:
            return
        lines = [f"Lite: profile of {self._steps} steps, after {_WARM_UP_STEPS} to warm up:", *table(ranks, self._job)]
        if self._hidden_waits:
            lines.append(f"  Each rank's trace is in {self._folder}.")
        else:
            lines.append("  The script uses torch's profiler, so there is no trace, and waits may hide in other rows.")
        replace_file(self._folder / TABLE_FILE, "\n".join(lines).encode())

    def _measure(self) -> Measured | None:
        if self._steps < 1:
            return None
        seconds = {phase: total / self._steps for phase, total in self._seconds.items()}
        del seconds[Phase.PROFILER]
        for phase, share in self._hidden_waits.items():
            seconds[Phase.WAITING] += seconds[phase] * share
            seconds[phase] *= 1 - share
        peak = _peak_bytes(self._job.device)
        if peak == self._peak_after_trace:
            peak = self._peak_before_trace
        return Measured(self._job.cluster.global_rank, seconds, peak, self._padding.share)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
