"""Passes over whatever else a script gives `accumulate`: its own batches, or a loader's behind tqdm, zip or cycle."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lite.data.keys import PassKey, mixed, sample_keys
from lite.data.listeners import BatchIdentity
from lite.data.loops import OpenLoops
from lite.data.passes import END, STEP, Pass, one_per_share
from lite.data.rounds import Place
from lite.errors import MisconfigurationException
from lite.nested import attributes, count_samples
from lite.runtime.job import Job


class IterablePass(Pass):
    """It watches the loaders' passes to learn which of its batches are fillers, and how large they are."""

    def __init__(self, batches: Iterable[Any], job: Job, loops: OpenLoops) -> None:
        super().__init__()
        self._job = job
        self._loops = loops
        #: With `reproducible=True`, the batches of the window in hand, as their loaders have announced them.
        self._identities: dict[int, BatchIdentity] = {}
        #: The loaders' passes that have handed out more than one batch for one of the iterable's.
        self._out_of_pace: set[Pass] = set()
        self._postponed: list[Callable[[], None]] = []
        self._borrowed_fillers: set[int] = set()
        #: Whether a source has handed out a filler, and whether one has arrived here with its own tensors.
        self._filler_is_around = False
        self._fillers_are_recognised = False
        #: For the steps that `accumulate` has yet to weigh: each source's real samples, and the first one's settings.
        self._source_sizes: dict[int, list[int]] = {}
        self._expected_sizes: dict[int, int | None] = {}
        self.batches = self.counting(self.in_lockstep(self._watching(batches), job))

    def is_filler(self, step: int) -> bool:
        return step in self._borrowed_fillers or super().is_filler(step)

    def counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A batch whose class hides its arrays has the size that its loader has counted."""
        for step, batch in enumerate(batches):
            sizes = self._source_sizes.get(step, [])
            self._sizes.append(sizes[0] if len(sizes) == 1 and sizes[0] and attributes(batch) else count_samples(batch))
            yield batch

    def identify_window(self) -> None:
        """Give keys to the window's batches that no loader has announced. Every rank calls this."""
        steps = self.window
        job = self._job
        known = {step: self._identities[step] for step in steps if step in self._identities}
        own_key = None if len(known) == len(steps) else self._loops.script_seed.next_key()
        replies = job.loop_channel.meet(STEP, (own_key, [self.real_size(step) for step in steps]))
        keys = [key for key, _ in replies if key is not None]
        self._identities = known
        if not keys:
            self.key = PassKey(mixed(known[steps.start].step_key), 0, None, 0)
            return
        self.key = PassKey(mixed(keys[0]), 0, None, 0)
        if job.mesh.data_count > 1:
            job.say_once(
                "despite `reproducible=True`, the batches given to `accumulate` do not come straight from a loader "
                "that is set up, so their random numbers follow their order in the window, rank after rank."
            )
        sizes_by_share = [sizes for _, sizes in one_per_share(replies, job)]
        position = 0
        for offset, step in enumerate(steps):
            for data_index, sizes in enumerate(sizes_by_share):
                if data_index == job.mesh.data_index:
                    own_keys = sample_keys(keys[0], Place(0, position), self.size(step))
                    self._identities[step] = BatchIdentity(own_keys, keys[0])
                position += sum(sizes[offset : offset + 1])

    def identity(self, batch: Any, step: int, first_step: int, regrouped: bool = False) -> BatchIdentity:
        if step not in self._identities:
            return super().identity(batch, step, first_step, regrouped)
        step_key = self._identities[first_step].step_key
        own = self._identities[step]
        return BatchIdentity(own.sample_keys, step_key, self.is_filler(step), own.in_step, regrouped, batch)

    def expected_size(self, step: int) -> int | None:
        return self._expected_sizes.pop(step, None)

    def part_sizes(self, step: int) -> list[int]:
        return self._source_sizes.pop(step, [])

    def _watching(self, batches: Iterable[Any]) -> Iterator[Any]:
        before = self._counts()
        unplaced_filler = False
        for step, batch in enumerate(self._reading(batches)):
            new = self._counts() - before
            moved = list(new)
            self._out_of_pace.update(source for source in moved if new[source] > 1)
            fillers = [source.is_filler(source.handed - 1) for source in moved]
            self._filler_is_around |= any(fillers)
            keeps_pace = bool(moved) and self._out_of_pace.isdisjoint(moved)
            if keeps_pace:
                self._expected_sizes[step] = moved[0].expected_size(moved[0].handed - 1)
                self._source_sizes[step] = [source.real_size(source.handed - 1) for source in moved]
                if self._job.reproducible and moved[0] in self._loops.announced:
                    self._identities[step] = self._loops.announced[moved[0]]
            is_marked = self._loops.tracker.holds_filler(batch)
            self._fillers_are_recognised |= is_marked
            is_filler = all(fillers) if keeps_pace else is_marked
            if is_filler:
                self._borrowed_fillers.add(step)
            elif self._filler_is_around and not keeps_pace and not self._fillers_are_recognised:
                # A prefetcher is one batch ahead, so its filler may yet arrive.
                if unplaced_filler or not moved:
                    raise _lost_filler()
                unplaced_filler = True
            yield batch
            before = self._counts()
        if unplaced_filler and not self._fillers_are_recognised:
            raise _lost_filler()

    def close(self, ended: bool) -> None:
        super().close(ended)
        self._loops.announce_end(self, ended)

    def finish(self) -> None:
        """The script is done with the last window. Only now have the loaders behind the iterable ended for it."""
        for action in self._postponed:
            action()

    def _reading(self, batches: Iterable[Any]) -> Iterator[Any]:
        items = iter(batches)
        while True:
            self._loops.postponed = self._postponed
            try:
                batch = next(items, END)
                if batch is not END:
                    self._loops.catch_up()
            finally:
                self._loops.postponed = None
            if batch is END:
                return
            yield batch

    def _counts(self) -> Counter[Pass]:
        """How many batches each of the loaders' passes has handed out."""
        return Counter({current: current.handed for current in self._loops.passes.copy()})


def _lost_filler() -> MisconfigurationException:
    return MisconfigurationException(
        "The iterable given to `accumulate` buffers and changes a loader's batches, so Lite cannot tell which of them "
        "is this rank's filler. Pass the loader itself, use a generator with `while True: yield from loader` in place "
        "of `itertools.cycle`, or give the loader `drop_last=True`."
    )
