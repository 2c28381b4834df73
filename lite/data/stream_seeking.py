"""Opening an IterableDataset at its start or at a saved position."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from lite.adapters.data import replaced_attributes, workers_owned_by
from lite.data.keys import mixed
from lite.data.order import Order
from lite.data.passes import END
from lite.data.reader import Reader
from lite.data.stream_state import (
    Landmark,
    Trail,
    Trials,
    counters,
    fingerprint,
    load_own_state,
    own_state,
    state_keeper,
)
from lite.data.uncollated import Uncollated
from lite.data.workers import iterates_plainly
from lite.errors import MisconfigurationException
from lite.integrations.datasets import shuffle_states
from lite.nested import count_samples
from lite.runtime.job import Job
from lite.runtime.processes import guarded_workers
from lite.seed import RandomState, borrowed_generators, generators_checksum, random_state, set_random_state

#: Of so many passes, a checkpoint keeps the lengths.
_MOST_PASSES = 1000


class Collated(NamedTuple):
    """A batch on its way from the loader's `collate_fn`."""

    batch: Any
    size: int
    #: For a worker's first batch: whether it has drawn from the global generators, which are the worker's own.
    drew: bool = False
    #: The fingerprints of its samples, while the ranks compare those.
    marks: tuple[bytes | None, ...] = ()
    #: Its samples, where they are to be regrouped. The batch then serves to compare the ranks and to resume.
    uncollated: Uncollated | None = None
    #: The same samples, collated under this shard's own random numbers, if `collate_fn` draws any.
    own_batch: Any = None


class _Counter:
    """Stands in for a loader's `collate_fn` and `worker_init_fn`, to count the samples whatever a batch's class is."""

    def __init__(self, stream: "SeekableStream") -> None:
        loader = stream.loader
        self._keeps_samples = stream.keeps_samples
        self._marks = stream.may_overlap.share_memory_() if loader.num_workers else stream.may_overlap
        self._collate_fn = loader.collate_fn
        self._worker_init_fn = loader.worker_init_fn
        self._is_batched = loader.batch_size is not None
        self._generators_at_start: tuple[int, ...] | None = None
        #: The data-parallel shard for which each batch is collated a second time, or 0 for none.
        self.shard = stream.collating_shard

    def start_worker(self, worker_id: int) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)
        self._generators_at_start = generators_checksum()

    def __call__(self, samples: Any) -> Collated:
        size = len(samples) if self._is_batched else None
        marks = tuple(map(fingerprint, samples if self._is_batched else [samples])) if self._marks else ()
        uncollated = Uncollated(samples).copy() if self._keeps_samples else None
        batch, own_batch = self._collated_twice(samples) if self.shard else (self._collate_fn(samples), None)
        drew = self._generators_at_start is not None and self._generators_at_start != generators_checksum()
        self._generators_at_start = None
        return Collated(batch, count_samples(batch) if size is None else size, drew, marks, uncollated, own_batch)

    def _collated_twice(self, samples: Any) -> tuple[Any, Any]:
        """The batch under the generators that the ranks have in common and, if that drew, under this shard's own."""
        before = generators_checksum()
        spare = None
        with suppress(MisconfigurationException):  # samples that cannot be copied are collated once
            spare = Uncollated(samples).copy()
        batch = self._collate_fn(samples)
        if spare is None or generators_checksum() == before:
            self.shard = 0
            return batch, None
        with borrowed_generators(mixed(before, self.shard)):
            return batch, self._collate_fn(list(spare.samples))


class SeekableStream(Reader):
    """A loader of an IterableDataset on one rank. It knows nothing of the others."""

    def __init__(self, loader: DataLoader[Any], job: Job) -> None:
        # Workers that stay would go on counting if the script used its own loader.
        self.loader = copy.copy(loader) if loader.persistent_workers else loader
        #: A subclass with an `__iter__` of its own must get the batches as they are, so their sizes are guessed.
        self.counts = iterates_plainly(loader)
        #: Whether the ranks still compare their samples. It is a tensor, so that workers can see it change.
        self.may_overlap = torch.tensor(False, device="cpu")
        #: Whether the next pass brings each batch's samples along.
        self.keeps_samples = False
        #: As `_Counter.shard`, for the next pass.
        self.collating_shard = 0
        #: That of the latest pass.
        self.counter = _Counter(self)
        #: How many batches each pass has asked the stream for.
        self.pass_lengths: list[int] = []
        self._first_random: RandomState | None = None
        self._first_counters = counters(loader.dataset)
        self.job = job
        self.order = Order(loader, loader.dataset)
        #: Whether the last pass was read to its end.
        self.at_end = True
        #: The stream's state before Lite first used it, and one that Lite has loaded and no pass has used yet.
        self._pristine: Any = None
        self._loaded: Any = None
        #: To be loaded before the next pass, because the state that the last one resumed from sticks.
        self._antidote: Any = None
        self._is_known_to_replay = False

    def snapshot(self) -> dict[str, Any]:
        """The generators of loader and stream and, for a stream without a `state_dict`, the counters that changed."""
        now = counters(self.loader.dataset) if state_keeper(self.loader) is None else {}
        changed = {name: value for name, value in now.items() if value != self._first_counters.get(name)}
        return self.order.snapshot() | {"counters": changed}

    def _restore_snapshot(self, snapshot: dict[str, Any]) -> None:
        self.order.restore(snapshot)
        for name, value in snapshot.get("counters", {}).items():
            setattr(self.loader.dataset, name, copy.copy(value))

    def earlier_passes(self) -> dict[str, Any] | None:
        """What it takes to bring persistent workers, whose state is out of reach, to the start of the next pass."""
        if not self.loader.persistent_workers:
            return None
        self._first_random = self._first_random or random_state()
        return {"random": self._first_random, "lengths": self.pass_lengths[:_MOST_PASSES]}

    def restore(self, state: dict[str, Any]) -> None:
        self._restore_snapshot(state["order"])
        if state.get("stream") is not None and state_keeper(self.loader) is not None:
            self.state_at_start()
            load_own_state(self.loader, state["stream"])
            self._loaded = state["stream"]
            self._antidote = None
            self.at_end = state.get("at_end", True)

    def require_repeatable(self) -> None:
        """Called at a save: a refusal at the resume would come after all of the run's work."""
        needs_replay = state_keeper(self.loader) is None or shuffle_states(self.loader.dataset)
        if needs_replay and not self._is_known_to_replay and Trials(self.loader).is_erratic():
            raise self._other_batches()
        self._is_known_to_replay = True

    def _check_replayable(self, position: dict[str, Any]) -> None:
        before = position["batch_size"]
        now = self.loader.batch_size or 1
        if before != now and (position["read"] * before % now or self.loader.num_workers > 1):
            raise MisconfigurationException(
                f"The stream was saved after {position['read']} batches of {before}, which batches of {now} cannot "
                "skip exactly. Keep the batch size, or give the stream an exact `state_dict` and `load_state_dict`."
            )

    def state_at_start(self) -> Any:
        state = None
        if state_keeper(self.loader) is self.loader.dataset:  # a loader would start its workers to answer
            with suppress(AttributeError):  # a stream may have no state before its first pass
                state = own_state(self.loader)
        if self._pristine is None:
            self._pristine = state
        return state

    def iterate(self) -> Iterator[Any]:
        counter = self.counter = _Counter(self)
        borrowed = {"collate_fn": counter, "worker_init_fn": counter.start_worker} if self.counts else {}
        with (
            guarded_workers(),
            workers_owned_by(self.loader, self.keeps_samples),
            replaced_attributes(self.loader, borrowed),
        ):
            return map(_as_collated, iter(self.loader))

    def from_start(self) -> Iterator[Any]:
        """A new pass's batches. A state that was loaded between passes must not decide where it starts."""
        loaded = self._loaded
        self._loaded = None
        if loaded is None:
            return self.iterate()
        if not self.at_end:
            self._forget_position(loaded)
            return self.iterate()
        return self._past_the_end(self.iterate(), loaded)

    def _forget_position(self, loaded: Any) -> None:
        """The saved run had left its pass early. Its next one started over, unless this stream never does."""
        trials = Trials(self.loader)
        if not trials.are_possible() or trials.goes_on_after_break():
            return
        self._plan_antidote(loaded)
        if self._antidote is None:
            with borrowed_generators():
                next(self.iterate(), None)  # uses the position up
        self._take_antidote()

    def _past_the_end(self, batches: Iterator[Any], loaded: Any) -> Iterator[Any]:
        """With the state from an epoch's end, streams start over, or are empty once, or stay empty."""
        before = random_state()
        first = next(batches, END)
        if first is END:
            self._plan_antidote(loaded)
            self._take_antidote()
            batches = self.iterate()
            set_random_state(before)
        else:
            yield first
        yield from batches

    def _take_antidote(self) -> None:
        if self._antidote is not None:
            load_own_state(self.loader, self._antidote)
            self._antidote = None

    def _plan_antidote(self, state: Any) -> None:
        trials = Trials(self.loader)
        if trials.are_possible() and trials.sticks(state):
            self._antidote = trials.antidote(state, self._pristine)

    def from_position(self, position: dict[str, Any], read: int) -> Iterator[Any]:
        """The batches after the first `read`: through the stream's own state where that is exact, else by replay."""
        self._loaded = None
        if position["ended"]:
            self.restore(position["now"])
            self.at_end = True
            return iter(())
        trail = Trail.from_saved(position.get("trail"))
        start = self._best_start(position, trail)
        batches = None
        if start is not None and start.read:
            self._plan_antidote(start.state)
            load_own_state(self.loader, start.state)
            batches = self.iterate()
            if not _comes_to(batches, range(start.read, position["read"]), trail):
                batches = None
                start = trail.start
        if batches is None:
            self._check_replayable(position)
            if start is not None and start.state is not None:
                load_own_state(self.loader, start.state)
            batches = self._replayed(position, read, trail)
        self.order.restore(position["now"]["order"])
        return batches

    def _best_start(self, position: dict[str, Any], trail: Trail) -> Landmark | None:
        """The latest point up to the position from which the stream is shown to go on exactly. None for its start."""
        if state_keeper(self.loader) is None:
            return None
        state = position["now"]["stream"]
        unchecked = None if state is None else Landmark(position["read"], state)
        trials = Trials(self.loader, position["batch_size"])
        is_resized = position["batch_size"] != (self.loader.batch_size or 1)
        recent = trail.recent
        if not trials.are_possible():  # the stream itself shows whether it comes from a landmark to the same batches
            landmark = recent if recent is not None and recent.read <= position["read"] else trail.start
            if landmark is not None and not is_resized:
                return landmark
            return None if shuffle_states(self.loader.dataset) else self._on_trust(unchecked)
        if unchecked is not None and "trail" not in position:  # the first release saved no batches to compare with
            is_reached = not is_resized and trials.replay_reaches(unchecked, position["random"])
            return None if is_reached else self._on_trust(unchecked)
        if recent is not None and recent.read <= position["read"] and self._is_usable(recent, trials):
            if state is not None and trials.is_exact(state, position["read"], recent):
                return unchecked
            if not is_resized:
                return recent
        if trail.start is not None:
            # The state from before a pass may be that of the last one's end, and then the stream is better without it.
            for candidate in (trail.start.state, None):
                if trials.confirms(trail.start, candidate):
                    return Landmark(0, candidate)
        if shuffle_states(self.loader.dataset):  # its own state would lose the samples in its buffer
            raise self._other_batches()
        return self._on_trust(unchecked)

    def _on_trust(self, saved: Landmark | None) -> Landmark | None:
        if saved is not None:
            self.job.say_once(
                "the stream goes on from its own `state_dict`. It has no saved batches that it gives again, so Lite "
                "cannot check that it resumes exactly."
            )
        return saved

    def _is_usable(self, landmark: Landmark, trials: Trials) -> bool:
        if not trials.confirms(landmark, landmark.state):
            return False
        return not trials.sticks(landmark.state) or trials.antidote(landmark.state, self._pristine) is not None

    def _replayed(self, position: dict[str, Any], read: int, trail: Trail) -> Iterator[Any]:
        """Read up to the position again. Persistent workers that give other batches first repeat the earlier passes."""
        earlier = position.get("earlier") or {"random": position["random"], "lengths": []}
        self._first_random = earlier["random"]
        if read != position["read"]:
            self._check_resized(position, trail)
            trail = Trail()
        for length in [*earlier["lengths"][len(self.pass_lengths) - 1 :], None]:
            self._restore_snapshot(position["start"])
            set_random_state(earlier["random"])
            asked = count()
            batches: Iterator[Any] = (batch for batch, _ in zip(self.iterate(), asked, strict=False))
            if position.get("first_next") is not None:
                set_random_state(position["first_next"])
            if position.get("first_next") is not None and not read:  # the order may be drawn with the first batch
                batches = chain(list(islice(batches, 1)), batches)
            if _comes_to(batches, range(read), trail):
                self.pass_lengths[: len(earlier["lengths"]) + 1] = [*earlier["lengths"], read]
                return batches
            if length is not None:
                deque(islice(batches, max(0, length - next(asked))), maxlen=0)
        raise self._other_batches()

    def _check_resized(self, position: dict[str, Any], trail: Trail) -> None:
        """The saved batches have another size than the loader's, so a copy has to give them."""
        trials = Trials(self.loader, position["batch_size"])
        if trail.start is None or self.loader.num_workers or state_keeper(self.loader) or not trials.are_possible():
            return
        self._restore_snapshot(position["start"])
        set_random_state(position["random"])
        if not trials.confirms(trail.start, None):
            raise self._other_batches()

    def _other_batches(self) -> MisconfigurationException:
        return MisconfigurationException(
            f"On rank {self.job.cluster.global_rank}, the stream does not give the batches again that it gave before, "
            "so a resume would repeat some samples and lose others. Use the same data and `num_workers`, and "
            "shuffle with a seeded generator that the stream keeps as an attribute, or give it an exact `state_dict` "
            "and `load_state_dict`. To start the stream afresh at a resume, leave the loader out of the state."
        )


def _as_collated(item: Any) -> Collated:
    return item if isinstance(item, Collated) else Collated(item, count_samples(item))


def _comes_to(batches: Iterator[Any], numbers: range, trail: Trail) -> bool:
    """Read past the batches of these numbers. False as soon as one is not the one that the saved run saw."""
    evidence = trail.evidence()
    for number in numbers:
        mark, random = evidence.get(number, (None, None))
        if random is not None:
            set_random_state(random)
        collated = next(batches, END)
        if collated is END:
            return not evidence
        if mark is not None and fingerprint(collated.batch) != mark:
            return False
    return True
