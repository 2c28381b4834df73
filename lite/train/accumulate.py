"""Cutting a pass into windows, whose gradients add up to those of one large batch over all ranks."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from lite.data.iterables import IterablePass
from lite.data.keys import mixed
from lite.data.lengths import Lengths
from lite.data.listeners import BatchIdentity
from lite.data.loader import LiteDataLoader
from lite.data.moving import Mover
from lite.data.passes import Pass, Request, counts_its_samples
from lite.data.regrouped import RegroupedPass
from lite.data.rounds import overfull_window
from lite.data.shares import WindowShares, planned_shares
from lite.errors import CollectiveError, MisconfigurationException
from lite.train.accumulation import Accumulation, WindowState
from lite.train.window import Window


class Windows:
    """What `accumulate` returns. Each iteration is one pass over the loader."""

    def __init__(
        self,
        loader: Iterable[Any],
        steps: int,
        weight: Callable[[Any], Any] | None,
        owner: Accumulation,
        samples: int | None,
        lengths: Any,
        max_tokens: int | None,
    ) -> None:
        self._loader = loader
        checked = None
        if lengths is not None:
            if samples is None:
                raise MisconfigurationException(
                    "`lengths` changes the number of batches in a window, so pass `samples`, the window's size over "
                    "all ranks, in place of `steps`."
                )
            if not isinstance(loader, LiteDataLoader):
                raise MisconfigurationException(
                    f"`lengths` needs the loader that `setup_dataloaders` returned, but got a {type(loader).__name__}. "
                    "Put wrappers such as `tqdm` around `accumulate(...)`."
                )
            checked = Lengths(lengths, max_tokens, loader._reader.loader, owner.job, across_ranks=owner.synchronous)
        elif max_tokens is not None:
            raise MisconfigurationException("`max_tokens` bounds the batches that `lengths` makes. Pass `lengths` too.")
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
        owner = self.owner
        job = owner.job
        loops = owner.loops
        ranks_agree = self._ranks_agree(current)
        owner.has_regrouped |= self.lengths is not None
        handed_out = current.as_handed_out
        by_plan = ranks_agree and self.weight is None
        # The weights travel during the first forward, since only the backward needs them.
        overlaps = ranks_agree and self.weight is not None and job.loop_channel.size > 1
        on_total = None if self.weight is None else owner.count_weight
        has_shares = self._has_shares(current)
        may_count_labels = self.weight is None and (has_shares or job.mesh.data_count > 1)
        with owner.looping():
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
                        batches = handed_out.regroup(batches, current)
                planned = planned_shares(handed_out, job.mesh.data_count) if by_plan else None
                if planned is None:
                    meeting = WindowShares(batches, handed_out, self.weight, job, on_total)
                    if overlaps:
                        owner.meeting = meeting
                    else:
                        meeting.wait()
                if job.reproducible:
                    self._announce_window(current)
                shares: Callable[[int], float] = meeting.share if planned is None else planned.__getitem__
                steps = handed_out.window
                state = WindowState(batches, handed_out, steps, shares, number, has_shares, may_count_labels)
                owner.open_window(state)
                try:
                    yield Window(state, owner, current, mover, self.steps, self.samples)
                finally:
                    owner.leave_window(state)
                if overlaps:
                    meeting.wait()  # also where there was no backward
                current.handed = current.window.stop
                handed_out.handed = steps.stop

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
