"""How much each batch of a window counts, over all ranks."""

import math
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lite.adapters.tensors import never_compiled
from lite.collectives.meetings import joined_runs
from lite.data.passes import Pass, counts_its_samples
from lite.errors import CollectiveError, MisconfigurationException
from lite.nested import attributes, count_samples, walk
from lite.runtime.job import Job


def planned_shares(current: Pass, data_count: int) -> list[float] | None:
    """The same as `WindowShares` by samples, without a meeting. None if this rank does not know the others' sizes."""
    total = 0
    for step in current.window:
        round_total = current.round_total(step)
        if round_total is None:
            return None
        total += round_total
    return [current.real_size(step) * data_count / (total or 1) for step in current.window]


class _Summary(NamedTuple):
    """What some consecutive ranks know about a window. It does not grow with their number."""

    #: The windows' lengths, each with the number of consecutive ranks that have it.
    lengths: list[tuple[int, int]]
    total: float
    #: Without `weight=`: each sample count that occurs, with the other counts that could be meant.
    counts: frozenset[tuple[float, tuple[int, ...]]]
    #: The error about the first weight that is not allowed.
    problem: str


def _add_summaries(earlier: tuple[Any, ...], later: tuple[Any, ...]) -> tuple[Any, ...]:
    """They travel as plain tuples, which are smaller."""
    first = _Summary(*earlier)
    second = _Summary(*later)
    lengths = joined_runs(first.lengths, second.lengths)
    return lengths, first.total + second.total, first.counts | second.counts, first.problem or second.problem


class WindowShares:
    """The factor for each batch's mean loss. Every rank makes one, which starts a meeting; `wait` ends it.

    Args:
        batches: This rank's window.
        current: The pass that they are from.
        weight: Gives a batch's weight. Without it, the samples are counted.
        job: The ranks.
        on_total: Is called once, with the window's weight over all ranks.
    """

    def __init__(
        self,
        batches: list[Any],
        current: Pass,
        weight: Callable[[Any], Any] | None,
        job: Job,
        on_total: Callable[[float], None] | None,
    ) -> None:
        self._job = job
        self._on_total = on_total
        self._shares: list[float] | None = None
        self._weights: list[float] = []
        #: For each batch, the other sample counts that could be meant.
        self._rivals: list[tuple[int, ...]] = []
        for step, batch in zip(current.window, batches, strict=True):
            others = _other_counts(batch, current, step) if current.guessed else []
            is_filler = current.is_filler(step)
            self._weights.append(current.real_size(step) if is_filler or weight is None else _number(weight(batch)))
            self._rivals.append(() if is_filler else tuple(others))
        self._collect = job.loop_channel.post_reduce("accumulate", self._own_summary(weight is None), _add_summaries)

    def share(self, position: int) -> float:
        """The factor for one of the window's batches."""
        return (self._shares or self.wait())[position]

    @never_compiled
    def wait(self) -> list[float]:
        """All factors. Raises on all ranks if the windows do not fit together."""
        if self._shares is None:
            summary = _Summary(*self._collect())
            self._check(summary)
            # The strategy averages over the shares of the data, which the factor undoes.
            data_count = self._job.mesh.data_count
            self._shares = [value * data_count / summary.total if value else 0.0 for value in self._weights]
            if self._on_total is not None:
                self._on_total(summary.total)
        return self._shares

    def _own_summary(self, counts_samples: bool) -> tuple[Any, ...]:
        job = self._job
        problem = ""
        if not all(0 <= value < math.inf for value in self._weights):
            rank = job.cluster.global_rank
            problem = f"`weight` must be finite and not negative, but gave {self._weights} on rank {rank}."
        total = sum(self._weights) if counts_its_samples(job) else 0
        counts = frozenset(zip(self._weights, self._rivals, strict=True) if counts_samples else ())
        return [(1, len(self._weights))], total, counts, problem

    def _check(self, summary: _Summary) -> None:
        channel = self._job.loop_channel
        if summary.problem:
            raise MisconfigurationException(summary.problem)
        if len(summary.lengths) > 1:
            lines = [f"{length} batches" for ranks, length in summary.lengths for _ in range(ranks)]
            raise CollectiveError(
                f"The ranks' windows differ in length:{channel.table(lines)}\n"
                "Pass `shard=False` to `setup_dataloaders` for data that is already split."
            )
        counts = sorted(summary.counts)
        others = _other_reading(counts)
        if others is not None:
            raise MisconfigurationException(
                f"`accumulate` cannot tell how much each batch of this window counts: over all ranks they may hold "
                f"{[int(count) for count, _ in counts]} or {list(map(int, others))} samples. Pass `weight=`, a "
                "function from a batch to what its loss is a mean of, or use `drop_last=True` for zipped loaders."
            )


def _other_counts(batch: Any, current: Pass, step: int) -> list[int]:
    """What else than the length of its first array may be the number of samples that a batch's loss is a mean of."""
    parts = current.part_sizes(step)
    expected = current.expected_size(step)
    if len(parts) > 1:
        return parts
    if current.size(step) == expected:
        return []
    shapes = [leaf.shape for _, leaf in walk(batch) if isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim]
    if not shapes:  # for a class of the script's own, the length of its first array is as good a guess as 1
        return parts or (
            [count_samples(attributes(batch))] if attributes(batch) and not isinstance(batch, Sized) else []
        )
    if len(shapes[0]) < 2:
        return []
    # Time may come first. Then the second dimension is the loader's batch size, or as long as the labels.
    first, second = shapes[0][:2]
    labels = [shape[0] for shape in shapes if len(shape) == 1]
    if first in labels:
        return []
    longer_than_a_batch = expected is not None and second <= expected < first
    as_the_loader_says = parts == [second]
    return [second] if second in labels or longer_than_a_batch or as_the_loader_says else []


def _other_reading(batches: list[tuple[float, tuple[int, ...]]]) -> list[float] | None:
    """Other counts that could be meant, if they would change the shares. Each batch has its count and the rivals."""
    total = sum(value for value, _ in batches)
    for position in range(max((len(others) for _, others in batches), default=0)):
        counts = [others[position] if position < len(others) else value for value, others in batches]
        other_total = sum(counts)
        pairs = zip(batches, counts, strict=True)
        if not all(math.isclose(value * other_total, count * total) for (value, _), count in pairs):
            return counts
    return None


def _number(weight: Any) -> float:
    try:
        return float(weight)
    except (TypeError, ValueError, RuntimeError):
        raise MisconfigurationException(
            f"`weight` must return one number for a batch, such as a mask's `.sum()`, but gave {weight!r:.80}."
        ) from None
