"""The factor that `backward` gives a loss: its batch's share of the step."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lite.data.loops import OpenLoops
from lite.data.passes import Pass
from lite.data.shares import WindowShares
from lite.errors import MisconfigurationException
from lite.integrations import torchmetrics
from lite.runtime.job import Job
from lite.train.label_weights import LabelCounts, LabelWeights
from lite.train.rescale import FIRST_STEPS, PlainCalls, Rescaler


@dataclass(eq=False)
class WindowState:
    """A window's batches and their shares, and which of them the script has."""

    batches: list[Any]
    #: The pass whose steps they are, and those steps.
    handed_out: Pass
    steps: range
    #: From a batch's position to its share by samples or by `weight=`. It may wait for the other ranks.
    shares: Callable[[int], float]
    #: Its place among the windows of its pass, and whether any of those can have a share other than 1.
    number: int
    has_shares: bool
    may_count_labels: bool
    label_counts: LabelCounts | None = None
    #: The batch that was handed out last: its position, its share by labels, and whether a `backward` has run since.
    position: int = 0
    share_by_labels: float | None = None
    is_used: bool = False

    @property
    def share(self) -> float:
        return self.shares(self.position) if self.share_by_labels is None else self.share_by_labels

    @property
    def continues(self) -> bool:
        return self.position + 1 < len(self.batches)

    def sizes(self) -> list[int]:
        """The number of real samples in each batch."""
        return list(map(self.handed_out.real_size, self.steps))


class Accumulation:
    """Where the script stands in its windows. It is the one owner of the weight that `backward` applies."""

    def __init__(self, job: Job, synchronous: bool) -> None:
        self.job = job
        #: Whether all ranks step on the same gradients, so that it does not matter which of them has a sample.
        self.synchronous = synchronous
        self.loops = OpenLoops()
        self.rescaler = Rescaler(job, self.loops.tracker)
        self.labels = LabelWeights(job, self.loops.tracker)
        self.plain_calls = PlainCalls(self._plain_factor, self.rescaler.note_exchange)
        #: The window whose batch `backward` is about.
        self._current: WindowState | None = None
        #: Whether more batches follow in the window.
        self.continues = False
        #: The windows that have a batch out, the latest last. There are several under `zip`.
        self._entered: list[WindowState] = []
        #: The window that `accumulate` has handed out last, until a `backward` has had one of its weights.
        self._unweighted: WindowState | None = None
        #: The sum of what `weight=` has given, over all ranks and all windows so far. It is usually a count of tokens.
        self.total_weight = 0.0
        #: The meeting of an open window whose weights may still be on their way.
        self.meeting: WindowShares | None = None
        #: False in the run that `lite check` compares with, which shows what regrouping by length changes.
        self.follows_lengths = True
        self.has_regrouped = False
        #: How many loops over windows the script is in.
        self._open_windows = 0
        self._last_factor: float | None = None
        self._is_distributed = job.in_step and job.cluster.world_size > 1

    @contextmanager
    def setting_up(self, module: nn.Module) -> Iterator[None]:
        """Surrounds the setup of a model, in which an engine may run a backward of its own."""
        self.plain_calls.paused = True
        try:
            yield
        finally:
            self.plain_calls.paused = False
        self.rescaler.add_model(module)
        self.labels.watch(module)
        torchmetrics.integrate(self.job)
        if self.job.in_step and self.job.mesh.data_count > 1:
            self.job.patches.hold(self.plain_calls)

    def note_exchange(self, data: Any, op: str = "gather") -> None:
        """The script calls one of Lite's collectives: a gather, or the reduction of that name."""
        if self._is_distributed and op in ("gather", "sum", "mean"):
            self.rescaler.note_exchange(data, op)

    @property
    def is_filler(self) -> bool:
        return self.loops.tracker.is_filler

    @property
    def is_evaluating(self) -> bool:
        return self.labels.is_evaluating

    def expect_labels(self, labels: Any) -> None:
        self.labels.start_copy(labels)

    def note_divisor(self, name: str) -> None:
        """The script gives its model the number to divide the loss by."""
        self.rescaler.note_divisor(name)

    def count_weight(self, total: float) -> None:
        self.total_weight += total

    def wait_for_total(self) -> None:
        """Make `total_weight` include the open window, also before its first `backward`."""
        if self.meeting is not None:
            self.meeting.wait()

    @contextmanager
    def looping(self) -> Iterator[None]:
        """Surrounds a loop over windows."""
        self._open_windows += 1
        try:
            yield
        finally:
            self._open_windows -= 1
            self._unweighted = self.meeting = None

    def open_window(self, window: WindowState) -> None:
        self._unweighted = window
        self.rescaler.sign_of_weighting = None
        if self._is_distributed:
            self.loops.tracker.forget_read_ahead()

    def note_second_loop(self, window: WindowState) -> None:
        if window is self._unweighted:
            self.rescaler.sign_of_weighting = "it has looked at the window's batches beforehand, as if to count tokens"

    def enter_batch(self, window: WindowState, position: int) -> None:
        """Make one of a window's batches the current one."""
        if window in self._entered:
            self._entered.remove(window)
        self._entered.append(window)
        self._current = window
        window.position = position
        window.share_by_labels = None
        window.is_used = False
        self.continues = window.continues
        tracker = self.loops.tracker
        tracker.labelled_call = None
        if self._is_distributed:
            tracker.enter(window, window.handed_out, window.steps[position], self.job)
            if self._unweighted is None:
                tracker.forget_exchanges()

    def leave_window(self, window: WindowState) -> None:
        """The batch of a window around this one, if there is one, is the current batch again."""
        if window in self._entered:
            self._entered.remove(window)
        self.loops.tracker.leave(window)
        self._current = self._entered[-1] if self._entered and not self._entered[-1].is_used else None
        self.continues = self._current is not None and self._current.continues

    def begin_backward(self, loss: Tensor, rescale: bool | None) -> float | None:
        """Called by every `lite.backward`. Returns the factor for the loss, or None for none."""
        self.loops.note_update()
        if self._is_distributed:
            self.loops.tracker.note_update()
        self.rescaler.has_backward = True
        weight = None
        if self._current is not None:
            weight = self.share_of(loss, rescale)
            self._use_batch(loss, weight, rescale)
        elif self._is_distributed and not self._open_windows and rescale is not False:
            weight = self._bare_factor(loss, rescale)  # a loss beside a window, such as a penalty, has none
        if rescale is False:
            self._unweighted = weight = None
        self._last_factor = weight
        return weight

    def share_of(self, loss: Tensor, rescale: bool | None) -> float:
        """The share of the window's current batch. Without `weight=`, the labels that a model counts decide it."""
        window = self._entered[-1]
        is_whole_step = len(window.batches) == 1 and self.job.mesh.data_count == 1
        if window.may_count_labels and self.labels.applies(loss, rescale, is_whole_step):
            window.has_shares = True
            if window.label_counts is None:  # counting waits for the other ranks
                window.label_counts = self.labels.count(window.batches, window.sizes(), window.position)
            window.share_by_labels = self.labels.share(loss, window.label_counts, window.position)
            if self.labels.has_divisor:
                self.rescaler.forget_signs(loss)
        return window.share

    def _bare_factor(self, loss: Tensor, rescale: bool | None) -> float | None:
        """For a backward outside a window, on several ranks."""
        factor = self.rescaler.factor(loss, rescale)
        sources = self.loops.tracker.in_use
        if not sources or self.job.mesh.data_count == 1 or not self.labels.applies(loss, rescale):
            return factor
        if rescale is None and any(source.updates <= FIRST_STEPS for source in sources):
            self.rescaler.refuse_own_weighting(loss)
        is_real = factor != 0
        return self.labels.share(loss, self.labels.count([None], [is_real], 0), 0)

    def _use_batch(self, loss: Tensor, weight: float, rescale: bool | None) -> None:
        window = self._entered[-1]
        if rescale is None and window.has_shares:
            if window.number >= FIRST_STEPS:  # a script that weights its loss has shown so by now
                self.loops.tracker.forget_exchanges()
            self.rescaler.refuse_own_weighting(loss)
        if len(self._entered) > 1 and rescale is not False:
            self._check_one_share(weight)
        for entered in self._entered:
            entered.is_used = True
        self._unweighted = None

    def _plain_factor(self, loss: Tensor) -> float | None:
        """For `loss.backward()`. In a window it has no weight, and the step is refused unless another backward had."""
        self.rescaler.has_backward = True
        if self._unweighted is not None and self.loops.tracker.labelled_call is not None:
            self._unweighted.has_shares |= self._unweighted.may_count_labels
        if self._open_windows or not (self.rescaler.is_training or self.loops.tracker.labelled_call):
            return None
        self.loops.tracker.note_update()
        self._last_factor = self._bare_factor(loss, None)
        return self._last_factor

    def closure_weight(self) -> float:
        """The factor that `backward` has just given a closure's loss, if that is the loss of the current batch."""
        has_batch = self._current is not None if self._open_windows else self.loops.tracker.in_use
        return self._last_factor if has_batch and self._last_factor is not None else 1.0

    def after_step(self) -> None:
        """Called after every optimizer step on a model that is set up."""
        self.loops.note_update()
        self._last_factor = self.rescaler.sign_of_weighting = self.loops.tracker.labelled_call = None
        self.labels.after_step()
        if self._is_distributed:
            self.rescaler.after_step(is_in_window=self._open_windows > 0)
        if self._unweighted is not None and self._unweighted.number == 0 and self._unweighted.has_shares:
            raise MisconfigurationException(
                f"On rank {self.job.cluster.global_rank}, a window was stepped on without its weights. `accumulate` "
                "applies them only to a `lite.backward` inside `for batch in window`. If the script weights its "
                "losses itself, call `lite.backward(loss, rescale=False)`."
            )

    def _check_one_share(self, share: float) -> None:
        shares = [window.share for window in self._entered if not window.is_used]
        if not all(math.isclose(other, share) for other in shares):
            raise MisconfigurationException(
                f"On rank {self.job.cluster.global_rank}, this `backward` is inside the windows of several "
                f"`accumulate` calls, whose batches have different shares: {shares}. Loop over one window after the "
                "other, each with its own `backward`, or pass `accumulate(zip(a, b), weight=...)` one iterable."
            )
