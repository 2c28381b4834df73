"""Windows of batches whose gradients add up to those of one large batch over all ranks."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

from torch import Tensor, nn

from lite.data.iterables import IterablePass
from lite.data.keys import mixed
from lite.data.lengths import Lengths
from lite.data.listeners import BatchIdentity
from lite.data.loader import LiteDataLoader
from lite.data.loops import OpenLoops
from lite.data.moving import Mover
from lite.data.passes import Pass, Request, counts_its_samples
from lite.data.regrouped import RegroupedPass
from lite.data.rounds import overfull_window
from lite.data.shares import WindowShares, planned_shares
from lite.errors import CollectiveError, MisconfigurationException
from lite.integrations import torchmetrics
from lite.runtime.job import Job
from lite.train.label_weights import LabelCounts, LabelWeights
from lite.train.rescale import FIRST_STEPS, PlainCalls, Rescaler

#: A batch's share of its window, or a function that waits for the other ranks' weights and returns it.
Share = float | Callable[[], float]


def _settled(share: Share) -> float:
    return share() if callable(share) else share


@dataclass
class _BatchInUse:
    share: Share
    step: int
    continues: bool
    #: Whether a `backward` has run since it was handed out.
    used: bool = False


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
        #: The batch that `backward` is about, or None outside a window.
        self._current: _BatchInUse | None = None
        #: Whether more batches follow in the window.
        self.continues = False
        #: The batch that each window has handed out, the latest last. There are several under `zip`.
        self._batches: dict[Window, _BatchInUse] = {}
        #: The window that `accumulate` has handed out last, until a `backward` has had one of its weights.
        self._unweighted: Window | None = None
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

    def open_window(self, window: "Window") -> None:
        self._unweighted = window
        self.rescaler.sign_of_weighting = None
        if self._is_distributed:
            self.loops.tracker.forget_read_ahead()

    def note_second_loop(self, window: "Window") -> None:
        if window is self._unweighted:
            self.rescaler.sign_of_weighting = "it has looked at the window's batches beforehand, as if to count tokens"

    def enter_batch(self, window: "Window", share: Share, current: Pass, step: int, continues: bool) -> None:
        self._batches.pop(window, None)
        self._batches[window] = self._current = _BatchInUse(share, step, continues)
        self.loops.tracker.labelled_call = None
        self.continues = continues
        if self._is_distributed:
            self.loops.tracker.enter(window, current, step, self.job)
            if self._unweighted is None:
                self.loops.tracker.forget_exchanges()

    def leave_window(self, window: "Window") -> None:
        """The batch of a window around this one, if there is one, is the current batch again."""
        self._batches.pop(window, None)
        self.loops.tracker.leave(window)
        outer = next(reversed(self._batches.values()), None)
        self._current = None if outer is None or outer.used else outer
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
        window, batch = next(reversed(self._batches.items()))
        is_whole_step = len(window) == 1 and self.job.mesh.data_count == 1
        if window.may_count_labels and self.labels.applies(loss, rescale, is_whole_step):
            window.has_shares = True
            batch.share = window.share_by_labels(loss, batch.step)
            if self.labels.has_divisor:
                self.rescaler.forget_signs(loss)
        return _settled(batch.share)

    def _bare_factor(self, loss: Tensor, rescale: bool | None) -> float | None:
        """For a backward outside a window, on several ranks."""
        factor = self.rescaler.factor(loss, rescale)
        sources = self.loops.tracker.in_use
        if not sources or self.job.mesh.data_count == 1 or not self.labels.applies(loss, rescale):
            return factor
        if rescale is None and any(source.updates <= FIRST_STEPS for source in sources):
            self.rescaler.refuse_own_weighting(loss)
        is_filler = factor == 0
        return self.labels.share(loss, self.labels.count([None], [not is_filler], 0), 0, is_filler)

    def _use_batch(self, loss: Tensor, weight: float, rescale: bool | None) -> None:
        window = next(reversed(self._batches))
        if rescale is None and window.has_shares:
            if window.number >= FIRST_STEPS:  # a script that weights its loss has shown so by now
                self.loops.tracker.forget_exchanges()
            self.rescaler.refuse_own_weighting(loss)
        if len(self._batches) > 1 and rescale is not False:
            self._check_one_share(weight)
        for batch in self._batches.values():
            batch.used = True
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
        shares = [_settled(batch.share) for batch in self._batches.values() if not batch.used]
        if not all(math.isclose(other, share) for other in shares):
            raise MisconfigurationException(
                f"On rank {self.job.cluster.global_rank}, this `backward` is inside the windows of several "
                f"`accumulate` calls, whose batches have different shares: {shares}. Loop over one window after the "
                "other, each with its own `backward`, or pass `accumulate(zip(a, b), weight=...)` one iterable."
            )


class Window:
    """The batches of one optimizer step. While one is out, `backward` scales the loss by its share."""

    def __init__(
        self,
        batches: list[Any],
        shares: Sequence[Share],
        current: Pass,
        cutter: "_Cutter",
        mover: Mover | None,
        number: int,
        has_shares: bool,
    ) -> None:
        self._batches = batches
        self._shares = shares
        self._source = current
        self._pass = current.as_handed_out
        self._cutter = cutter
        self._owner = cutter.owner
        self._mover = mover
        self._steps = self._pass.window
        self._regrouped = cutter.samples is not None and len(batches) > 1
        self._was_iterated = False
        #: Its place among the windows of its pass, and whether any of those can have a share other than 1.
        self.number = number
        self.has_shares = has_shares
        self.may_count_labels = cutter.weight is None and (has_shares or cutter.owner.job.mesh.data_count > 1)
        self._label_counts: LabelCounts | None = None

    @property
    def samples(self) -> int:
        """The number of real samples on this rank."""
        return sum(self._pass.real_size(step) for step in self._steps)

    @property
    def windows_before(self) -> int:
        """How many windows of the epoch lay before the position from which its pass resumed."""
        source = self._source
        if self._cutter.samples is None:
            return math.ceil(source.rounds_before / self._cutter.steps)
        if source.guessed:  # its places count no samples
            return math.ceil(source.rounds_before / len(source.window))
        return source.place(0).round_start // self._cutter.samples

    def share(self, position: int) -> float:
        """The factor for one batch's mean loss. It may wait for the other ranks."""
        return _settled(self._shares[position])

    def share_by_labels(self, loss: Tensor, step: int) -> float:
        """The factor for the batch that a model has just had. The first call waits for the other ranks."""
        labels = self._owner.labels
        position = step - self._steps.start
        if self._label_counts is None:
            self._label_counts = labels.count(self._batches, list(map(self._pass.real_size, self._steps)), position)
        return labels.share(loss, self._label_counts, position, self._pass.is_filler(step))

    def _enter(self, position: int) -> None:
        """Make one of its batches the current one."""
        continues = position + 1 < len(self._batches)
        self._owner.enter_batch(self, self._shares[position], self._pass, self._steps[position], continues)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        current = self._pass
        steps = self._steps
        mover = self._mover
        loops = self._owner.loops
        if self._was_iterated:
            self._owner.note_second_loop(self)
        self._was_iterated = True
        try:
            for step, batch in zip(steps, self._batches, strict=True):
                self._source.handed = self._source.window.stop  # a regrouped batch may have samples of any step
                current.handed = step + 1
                self._enter(step - steps.start)
                if loops.listeners:
                    loops.announce(self._source, current.identity(batch, step, steps.start, self._regrouped))
                if mover is None:
                    yield batch
                else:
                    is_last = step + 1 == steps.stop
                    yield mover.move(batch, None if is_last else self._batches[step + 1 - steps.start])
        finally:
            self._owner.leave_window(self)


class Windows:
    """What `accumulate` returns. Each iteration is one pass over the loader."""

    def __init__(
        self,
        loader: Iterable[Any],
        steps: int,
        weight: Callable[[Any], Any] | None,
        owner: Accumulation,
        samples: int | None = None,
        lengths: Any = None,
        max_tokens: int | None = None,
    ) -> None:
        self._loader = loader
        checked = _checked_lengths(lengths, max_tokens, loader, samples, owner)
        # The generators must not refer to this object: with `_manual` that would be a cycle, which is freed late.
        self._cutter = _Cutter(steps, samples, checked if owner.follows_lengths else None, weight, owner)
        #: For a script that calls `next` on this object itself.
        self._manual: Iterator[Window] | None = None

    def __len__(self) -> int:
        samples = self._cutter.samples
        if samples is None:
            return math.ceil(len(self._loader) / self._cutter.steps)  # type: ignore[arg-type]
        if not isinstance(self._loader, LiteDataLoader):
            raise TypeError("Only a loader that is set up knows how many windows of `samples` it has.")
        try:
            windows = self._loader._reader.sample_count() / samples
        except TypeError:  # `list` and `tqdm` ask for a length too, and pass over this kind of error only
            raise TypeError(
                "The number of windows of `samples` is not known before the pass, since the loader's batch sampler or "
                "stream does not say how many samples it has. Divide their number by `samples`, or use `steps=`."
            ) from None
        return math.floor(windows) if self._loader.drop_last else math.ceil(windows)

    def __iter__(self) -> Iterator[Window]:
        if isinstance(self._loader, LiteDataLoader):
            return self._loader._run(self._cutter.of_loader, Request(self._cutter.samples, self._cutter.lengths))
        return self._cutter.of_iterable(self._loader)

    def __next__(self) -> Window:
        self._manual = self._manual or iter(self)
        return next(self._manual)


def _checked_lengths(
    lengths: Any, max_tokens: int | None, loader: Any, samples: int | None, owner: Accumulation
) -> Lengths | None:
    if lengths is None:
        if max_tokens is not None:
            raise MisconfigurationException("`max_tokens` bounds the batches that `lengths` makes. Pass `lengths` too.")
        return None
    if samples is None:
        raise MisconfigurationException(
            "`lengths` changes the number of batches in a window, so pass `samples`, the window's size over all "
            "ranks, in place of `steps`."
        )
    if not isinstance(loader, LiteDataLoader):
        raise MisconfigurationException(
            f"`lengths` needs the loader that `setup_dataloaders` returned, but got a {type(loader).__name__}. Put "
            "wrappers such as `tqdm` around `accumulate(...)`."
        )
    return Lengths(lengths, max_tokens, loader._reader.loader, owner.job, across_ranks=owner.synchronous)


@dataclass(frozen=True)
class _Cutter:
    """Cuts a pass into windows."""

    steps: int
    samples: int | None
    lengths: Lengths | None
    weight: Callable[[Any], Any] | None
    owner: Accumulation

    def of_iterable(self, batches: Iterable[Any]) -> Iterator[Window]:
        current = IterablePass(batches, self.owner.job, self.owner.loops)
        try:
            yield from self.of_loader(current, None)
            current.finish()
        finally:
            current.close(ended=current.exhausted)

    def of_loader(self, current: Pass, mover: Mover | None) -> Generator[Window, None, None]:
        job = self.owner.job
        loops = self.owner.loops
        ranks_agree = self._ranks_agree(current)
        self.owner.has_regrouped |= self.lengths is not None
        handed_out = current.as_handed_out
        by_plan = ranks_agree and self.weight is None
        # The weights travel during the first forward, since only the backward needs them.
        overlaps = ranks_agree and self.weight is not None and job.loop_channel.size > 1
        on_total = None if self.weight is None else self.owner.count_weight
        has_shares = self._has_shares(current)
        with self.owner.looping():
            for number in count():
                if current.exhausted or current.outdated:
                    return
                # The whole window is read first: each share needs the total.
                with loops.fetching() if loops.listeners else nullcontext():
                    batches = self._read(current)
                current.window = range(current.handed, current.handed + len(batches))
                if not batches:
                    return
                if isinstance(handed_out, RegroupedPass):
                    with loops.fetching() if loops.listeners else nullcontext():
                        batches = handed_out.regroup(batches, current)
                shares: Sequence[Share] | None = planned_shares(handed_out, job.mesh.data_count) if by_plan else None
                if shares is None:
                    meeting = WindowShares(batches, handed_out, self.weight, job, on_total)
                    if overlaps:
                        self.owner.meeting = meeting
                        shares = [partial(meeting.share, position) for position in range(len(batches))]
                    else:
                        shares = meeting.wait()
                if job.reproducible:
                    self._announce_window(current)
                window = Window(batches, shares, current, self, mover, number, has_shares)
                self.owner.open_window(window)
                try:
                    yield window
                finally:
                    self.owner.leave_window(window)
                if overlaps:
                    meeting.wait()  # also where there was no backward
                current.handed = current.window.stop
                handed_out.handed = handed_out.window.stop

    def _has_shares(self, current: Pass) -> bool:
        if self.steps > 1 or self.samples is not None:
            return True
        job = self.owner.job
        if not job.in_step or job.mesh.data_count == 1:
            return False
        ending = current.ending()
        return self.weight is not None or ending is None or ending.pattern is not None

    def _ranks_agree(self, current: Pass) -> bool:
        """Whether all ranks cut their windows alike. Checked once for a pass, so that its windows need no meeting."""
        channel = self.owner.job.loop_channel
        has_common_plan = current.interleaved and not current.is_uncollated
        regrouping = self.lengths and (self.lengths.checksum if has_common_plan else 0)
        replies = channel.meet("accumulate", (self.samples, regrouping, self.steps, self.weight is None))
        if len({samples for samples, *_ in replies}) > 1:
            lines = [f"samples={samples}" for samples, *_ in replies]
            raise CollectiveError(f"`accumulate` needs the same `samples` on all ranks:{channel.table(lines)}")
        if len({reply[1] for reply in replies}) > 1:
            lines = ["no `lengths`" if reply[1] is None else f"checksum {reply[1]:08x}" for reply in replies]
            raise CollectiveError(
                f"`accumulate` needs the same `lengths` and `max_tokens` on all ranks:{channel.table(lines)}"
            )
        return len(set(replies)) == 1

    def _read(self, current: Pass) -> list[Any]:
        """The next window's batches."""
        if self.samples is not None:
            return self._read_samples(current, self.samples)
        batches = list(islice(current.batches, self.steps))
        current.exhausted = len(batches) < self.steps
        return batches

    def _read_samples(self, current: Pass, samples: int) -> list[Any]:
        batches: list[Any] = []
        held = 0
        has_fillers = False
        for step, batch in enumerate(current.batches, current.handed):
            batches.append(batch)
            total = current.round_total(step)
            if total is None:
                total, has_fillers = self._count_round(current.real_size(step))
            held += total
            if held > samples and not has_fillers:
                raise overfull_window(samples, held - total, held)
            if held > samples:
                self.owner.job.say_once(
                    f"the ranks' own data ends unevenly, so an epoch's last windows may exceed `samples={samples}`."
                )
            if held >= samples:
                return batches
        current.exhausted = True
        return [] if current.drops else batches

    def _count_round(self, own_size: int) -> tuple[int, bool]:
        """The real samples over all ranks, and whether some rank has none."""
        job = self.owner.job
        counted = own_size if counts_its_samples(job) else 0
        return job.loop_channel.reduce("accumulate", (counted, own_size == 0), _add_counts)

    def _announce_window(self, current: Pass) -> None:
        """What the script draws before the window's first batch is the same on all ranks too."""
        if isinstance(current, IterablePass):
            current.identify_window()
        first_step = current.window.start
        step_key = current.identity(None, first_step, first_step).step_key
        self.owner.loops.announce(current, BatchIdentity((), mixed(step_key)))


def _add_counts(earlier: tuple[int, bool], later: tuple[int, bool]) -> tuple[int, bool]:
    return earlier[0] + later[0], earlier[1] or later[1]
