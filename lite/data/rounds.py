"""Which samples all ranks take in each step. Every rank works this out by itself.

A sample's *position* is its place in the one order that a single process would follow. A *round* is what all ranks
take in one step.
"""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lite.errors import MisconfigurationException

#: The positions that are set aside for a batch whose size is not known beforehand.
BATCH_ROOM = 1 << 20
#: More steps than any loader's workers are ahead of the script.
_READ_AHEAD_LIMIT = 1 << 14


class Place(NamedTuple):
    """The positions of one rank's batch."""

    #: That of the round's first sample, on whichever rank it is.
    round_start: int
    #: That of the batch's first sample, and the distance to the next.
    start: int
    stride: int = 1
    #: Each sample's, for a batch that has been regrouped by length.
    scattered: Sequence[int] | None = None

    def positions(self, count: int) -> np.ndarray:
        """Those of the batch's first `count` samples."""
        if self.scattered is not None:
            return np.array(self.scattered[:count], dtype=np.int64)
        return self.start + np.arange(count) * self.stride

    def among(self, index: int, count: int) -> "Place":
        """For a place in one rank's own order: the same, if `count` such orders take turns."""
        return Place(self.round_start * count, self.start * count + index, self.stride * count)


class Uneven(NamedTuple):
    """A step in which the ranks' batches differ in size."""

    #: The factor for this rank's mean loss. The strategy averages over the ranks, so its own mean is 1.
    factor: float
    #: The factors of all data-parallel shards.
    pattern: tuple[float, ...]
    #: Whether the sizes could not be trusted, so that only fillers have been taken into account.
    doubtful: bool = False


class Ending(NamedTuple):
    """What is known beforehand of a pass in which only the last step can be uneven."""

    steps_left: float = math.inf
    #: As in `Uneven`, or None if that step is even too.
    pattern: tuple[float, ...] | None = None


def uneven_step(sizes: list[int], own_turn: int, doubtful: bool = False) -> Uneven | None:
    """From the real samples in each share of the data. None if they are all alike."""
    if min(sizes) == max(sizes) and not doubtful:
        return None
    total = sum(sizes) or 1
    factors = tuple(size * len(sizes) / total for size in sizes)
    return Uneven(factors[own_turn], factors, doubtful)


class Reading(NamedTuple):
    """A batch's size, and that of a full batch. Where the size is read off an array, it may be a length in tokens."""

    size: int
    #: None if the size cannot be trusted.
    full: int | None


def from_readings(readings: list[Reading | None], own_turn: int) -> Uneven | None:
    """`readings` has one item for each share of the data: None for a filler."""
    real = [reading for reading in readings if reading is not None]
    fulls = {reading.full for reading in real}
    doubtful = len({reading.size for reading in real}) > 1 and (None in fulls or len(fulls) > 1)
    if doubtful:
        return uneven_step([int(reading is not None) for reading in readings], own_turn, doubtful=True)
    return uneven_step([0 if reading is None else reading.size for reading in readings], own_turn)


@dataclass
class Plan:
    """The rounds of an order whose units go to the ranks in turn. A unit is a sample, unless nothing is batched."""

    #: The position at which this process took the pass up, and how many units are known to exist.
    first: int = 0
    end: float = math.inf
    own_turn: int = 0
    turns: int = 1
    per_step: int = 1
    #: The number of samples after which a round always ends, for `accumulate(samples=)`.
    window: int | None = None
    #: Whether a last round that is too small for all ranks takes samples from the one before.
    avoids_fillers: bool = False

    @cached_property
    def round_size(self) -> int:
        return self.turns * self.per_step

    def bounds(self, step: int) -> tuple[int, int]:
        """The position at which a round starts, and that at which the next one does."""
        first = self.first
        end = self.end
        if self.window is not None:
            windows, step = divmod(step, math.ceil(self.window / self.round_size))
            first += windows * self.window
            end = min(end, first + self.window)
        start = first + step * self.round_size
        stop = start + self.round_size
        if self.avoids_fillers and self.per_step > 1:
            if 0 < end - stop < self.turns:
                return start, int(end) - self.turns
            if step and 0 < end - start < self.turns:
                return int(end) - self.turns, int(end)
        return int(min(start, end)), int(min(stop, end))

    def positions(self, step: int, turn: int) -> Sequence[int]:
        """The positions of one rank's real samples in a round."""
        start, stop = self.bounds(step)
        return range(start + turn, stop, self.turns)

    def own_batch(self, step: int) -> Sequence[int]:
        """The positions of this rank's batch. A filler repeats the round's last sample."""
        own = self.positions(step, self.own_turn)
        return own or range(*self.bounds(step))[-1:]

    def own_size(self, step: int) -> int:
        """The number of this rank's real samples in a round."""
        if self.window is None and self.first + (step + 2) * self.round_size <= self.end:  # far from the end
            return self.per_step
        return len(self.positions(step, self.own_turn))

    def total(self, step: int) -> int:
        """The number of real samples in a round, over all ranks."""
        start, stop = self.bounds(step)
        return stop - start

    def uneven(self, step: int) -> Uneven | None:
        if self.first + (step + 2) * self.round_size <= self.end:  # the usual step, far from the end
            return None
        return uneven_step([len(self.positions(step, turn)) for turn in range(self.turns)], self.own_turn)

    def steps(self, drops: bool) -> int:
        """The number of rounds, once `end` is known. With `drops`, an incomplete last one is left out."""
        rounds = (self.end - self.first) / self.round_size
        return math.floor(rounds) if drops else math.ceil(rounds)

    def ending(self, drops: bool, handed: int) -> Ending:
        steps = self.steps(drops)
        uneven = self.uneven(steps - 1)
        return Ending(steps - handed, None if uneven is None else uneven.pattern)

    def horizon(self, step: int) -> int:
        """How far the order must be known before this round can be cut."""
        if self.window is None:
            return self.first + (step + (2 if self.avoids_fillers else 1)) * self.round_size
        windows = step // math.ceil(self.window / self.round_size)
        return self.first + (windows + 1) * self.window


class Ledger:
    """The rounds of a pass that is made of whole batches, noted as they come."""

    def __init__(self, batches: int = 0, samples: int = 0) -> None:
        #: How many batches and samples had gone before each round, and will have after the latest.
        self.batches_before = array("q", [batches])
        self.samples_before = array("q", [samples])
        #: For each round, the position of this rank's batch and its size, and whether it is a filler.
        self._own_starts = array("q")
        self._own_sizes = array("q")
        self._is_filler = array("b")
        #: The rounds whose batches are not all alike, until they are asked for.
        self._uneven: dict[int, Uneven] = {}

    def __len__(self) -> int:
        return len(self._own_sizes)

    def add(self, sizes: list[int], own_turn: int, turns: int) -> None:
        """Note a round from `in_rounds`. A rank without a batch of its own repeats the last one as its filler."""
        self._uneven.pop(len(self) - _READ_AHEAD_LIMIT, None)  # windows never ask for them
        uneven = uneven_step(sizes + [0] * (turns - len(sizes)), own_turn)
        if uneven is not None:
            self._uneven[len(self)] = uneven
        before = self.samples_before[-1]
        self._own_starts.append(before + sum(sizes[:own_turn]))
        self._own_sizes.append(sizes[min(own_turn, len(sizes) - 1)])
        self._is_filler.append(own_turn >= len(sizes))
        self.batches_before.append(self.batches_before[-1] + len(sizes))
        self.samples_before.append(before + sum(sizes))

    def uneven(self, step: int) -> Uneven | None:
        """It answers once for a step."""
        return self._uneven.pop(step, None)

    def is_filler(self, step: int) -> bool:
        return bool(self._is_filler[step])

    def size(self, step: int) -> int:
        return self._own_sizes[step]

    def total(self, step: int) -> int:
        return self.samples_before[step + 1] - self.samples_before[step]

    def place(self, step: int) -> Place:
        return Place(self.samples_before[step], self._own_starts[step])


def in_rounds(
    batches: Iterator[Any], turns: int, window: int | None, size_of: Callable[[Any], int]
) -> Iterator[tuple[list[Any], list[int]]]:
    """Whole batches, one for each rank at a time, with their sizes. A round also ends where a window does."""
    held = 0
    one_round: list[Any] = []
    sizes: list[int] = []
    for batch in batches:
        one_round.append(batch)
        sizes.append(size_of(batch))
        held += sizes[-1]
        if window is not None and held > window:
            raise overfull_window(window, held - sizes[-1], held)
        if len(one_round) == turns or held == window:
            yield one_round, sizes
            one_round = []
            sizes = []
        if held == window:
            held = 0
    if one_round:
        yield one_round, sizes


def overfull_window(window: int, before: int, after: int) -> MisconfigurationException:
    return MisconfigurationException(
        f"`accumulate(samples={window})` cannot cut this data's batches, and they go from {before} samples over all "
        f"ranks straight to {after}. Choose `samples` and the batch size so that whole batches fill a window, or use "
        "`steps=`. Any number works for a map-style dataset with a `batch_size` that Lite deals out."
    )
