"""Regrouping a rank's own samples of a window after they have been loaded, where no common plan can do it before."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lite.data.augmentation import Loose
from lite.data.grouping import plan_rounds, split_further
from lite.data.keys import mixed
from lite.data.lengths import BatchPositions, Lengths
from lite.data.passes import END, Pass, as_filler
from lite.data.rounds import BATCH_ROOM, Place
from lite.data.uncollated import Uncollated
from lite.nested import map_leaves
from lite.runtime.job import Job
from lite.seed import borrowed_generators, generators_checksum

#: So high that a plan has as few batches as its bound allows.
_PROHIBITIVE_COST = 1e12


class RegroupedPass(Pass):
    """The batches that the script gets of a pass that loads uncollated samples.

    That pass keeps its own steps, and with them its position, so a checkpoint is the same as without `lengths`.
    """

    guessed = False

    def __init__(self, lengths: Lengths, loader: DataLoader[Any], job: Job) -> None:
        super().__init__()
        self._lengths = lengths
        self._collate_fn: Callable[[Any], Any] = loader.collate_fn
        self._pins = loader.pin_memory and job.device.type == "cuda"
        self._job = job
        self._sort_keys = BatchPositions()
        #: Those of the current window's steps.
        self._places: dict[int, Place] = {}
        self._ends_in_padding: int | None = None
        #: The latest batch and its size, which a filler repeats.
        self._latest: tuple[Any, int] = (END, 0)

    def is_filler(self, step: int) -> bool:
        return not self._sort_keys[step]

    def ends_in_padding(self, step: int) -> bool:
        return step == self._ends_in_padding

    def place(self, step: int) -> Place:
        return self._places[step]

    def sort_keys(self, step: int) -> np.ndarray:
        return np.array(self._sort_keys[step], dtype=np.int64)

    def regroup(self, loaded: list[Uncollated], source: Pass) -> list[Any]:
        """The batches of the window that `source` has just read. All ranks call this, and get equally many."""
        self.key = source.key
        self.in_step = source.in_step
        real = {step: part for step, part in zip(source.window, loaded, strict=True) if not source.is_filler(step)}
        samples = [sample for part in real.values() for sample in part.samples]
        positions = _joined(source.place(step).positions(source.size(step)) for step in real)
        sort_keys = positions if source.interleaved else _joined(self._in_turns(source, step) for step in real)
        start = source.place(source.window.start).round_start
        groups, count = self._groups(list(real.values()))
        self.window = range(len(self._sizes), len(self._sizes) + count)
        fillers = [np.arange(0)] * (count - len(groups))
        self._places = {}
        has_padding = any(map(source.ends_in_padding, real))
        batches = []
        with self._own_generators(source.number, start):
            for step, group in zip(self.window, groups + fillers, strict=True):
                if len(group):
                    self._latest = self._collated([samples[offset] for offset in group]), len(group)
                elif self._latest[0] is END:
                    self._latest = self._collated(list(loaded[0].samples[:1])), 1
                batch, size = self._latest
                batches.append(batch if len(group) else as_filler(batch))
                self._sizes.append(size)
                self._sort_keys.append(sort_keys[group])
                self._places[step] = Place(start, start, scattered=positions[group].tolist() or None)
                if has_padding and len(samples) - 1 in group:
                    self._ends_in_padding = step
        return batches

    def _in_turns(self, source: Pass, step: int) -> np.ndarray:
        """Sort keys for a pass in which whole batches take turns."""
        return (step * self._job.mesh.data_count + self._job.mesh.data_index) * BATCH_ROOM + np.arange(
            source.size(step)
        )

    @contextmanager
    def _own_generators(self, pass_number: int, window_start: int) -> Iterator[None]:
        """The ranks collate different amounts, so their draws must not move generators that they have in common."""
        seed = (torch.initial_seed(), pass_number) if self.key is None else self.key.key
        with borrowed_generators(mixed(seed, window_start, self._job.mesh.data_index)):
            before = None if self.key is None else generators_checksum()
            yield
            if before is not None and generators_checksum() != before:
                self._job.say_once(f"despite `reproducible=True`, {Loose.COLLATE.value}.")

    def _groups(self, parts: list[Uncollated]) -> tuple[list[np.ndarray], int]:
        """The offsets of each batch's samples, in the order of loading, and how many batches all ranks run."""
        of_parts = [self._lengths.of_samples(part.samples) if part.lengths is None else part.lengths for part in parts]
        if not of_parts:
            return [], self._common_count(0, 0, math.inf)
        lengths = np.concatenate(of_parts)
        largest = max(len(part) * part.max(initial=0) for part in of_parts)
        budget = self._lengths.budget(largest, lengths.sum(), len(parts))
        groups = [own for own, _ in plan_rounds(lengths, budget)]
        count = len(groups)
        if self._job.loop_channel.size > 1:
            fewest = [own for own, _ in plan_rounds(lengths, budget._replace(fixed_cost=_PROHIBITIVE_COST))]
            count = self._common_count(len(fewest), len(groups), len(lengths))
            groups = split_further(groups if len(groups) <= count else fewest, lengths, count)
        return [np.sort(group) for group in groups], count

    def _common_count(self, needed: int, wished: int, samples: float) -> int:
        """As many batches as any rank wishes for, unless another would then need a filler."""
        own = (needed, wished, -samples)
        needed, wished, negated = self._job.loop_channel.reduce("accumulate", own, _largest_of_each)
        return int(max(needed, min(wished, -negated), 1))

    def _collated(self, samples: list[Any]) -> Any:
        batch = self._collate_fn(samples)
        return map_leaves(_pinned, batch) if self._pins else batch


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.arange(0), *parts])


def _largest_of_each(earlier: tuple[Any, ...], later: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(max, earlier, later))


def _pinned(leaf: Any) -> Any:
    """As the loader does, it leaves a batch class of the script's own to that class's method."""
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
