"""The `lengths` of `accumulate`, and the rounds of a pass whose windows all ranks regroup by them."""

import math
import zlib
from array import array
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lite.data.grouping import Budget, plan_rounds
from lite.data.rounds import Plan
from lite.errors import MisconfigurationException, check_count
from lite.runtime.job import Job

#: What a batch costs whatever it holds, in tokens. On an accelerator the host launches each kernel.
_FIXED_COST_ON_CPU = 32
_FIXED_COST_ON_ACCELERATOR = 2048
#: Sharded weights are gathered for each batch, which multiplies that cost.
_SHARDED_FACTOR = 3
#: With fewer batches for each of its stages, a pipeline stands idle too long.
_BATCHES_PER_STAGE = 4


class Lengths:
    """How long a loader's samples are, and how large their batches may be. `accumulate` describes the arguments."""

    def __init__(
        self, lengths: Any, max_tokens: int | None, loader: DataLoader[Any], job: Job, across_ranks: bool
    ) -> None:
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        if loader.batch_sampler is None:
            raise MisconfigurationException(
                "`lengths` regroups samples into batches, but this loader has `batch_size=None`. Give it a "
                "`batch_size` and a `collate_fn`, and a dataset of single samples."
            )
        self._job = job
        self._max_tokens = max_tokens
        #: Whether a sample may go to another rank than it would without `lengths`.
        self.across_ranks = across_ranks
        #: Exactly one of the two is set.
        self.function: Callable[[Any], Any] | None = lengths if callable(lengths) else None
        self._column = np.empty(0) if callable(lengths) else _column(lengths, loader.dataset, job)

    @cached_property
    def longest(self) -> float:
        return float(self._column.max(initial=0))

    @cached_property
    def checksum(self) -> int:
        """Ranks that plan a window together, each by itself, must start from the same numbers."""
        return zlib.crc32(self._column.data, zlib.crc32(repr((self._max_tokens, self._job.device.type)).encode()))

    def of_indices(self, indices: Sequence[Any] | Tensor) -> np.ndarray:
        try:
            lengths: np.ndarray = self._column[np.asarray(indices, dtype=np.int64).reshape(len(indices))]
        except (IndexError, TypeError, ValueError):
            raise MisconfigurationException(
                f"On rank {self._job.cluster.global_rank}, the sampler's indices, such as {indices[0]!r:.60}, are no "
                "places in `lengths`. Pass a function from a sample to its length."
            ) from None
        return lengths

    def of_samples(self, samples: Sequence[Any]) -> np.ndarray:
        assert self.function is not None
        return _checked([self.function(sample) for sample in samples], self._job)

    def budget(self, loaders_largest: float, tokens: float, plain_batches: int) -> Budget:
        """For a window in which a rank has about this many tokens, and without `lengths` this many batches."""
        mesh = self._job.mesh
        max_tokens = self._max_tokens or loaders_largest
        stages = mesh.size("pipeline")
        if stages > 1:
            max_tokens = min(max_tokens, tokens / min(plain_batches, _BATCHES_PER_STAGE * stages))
        fixed_cost = _FIXED_COST_ON_CPU if self._job.device.type == "cpu" else _FIXED_COST_ON_ACCELERATOR
        is_sharded = any(axis.size > 1 and axis.splits_weights for axis in mesh.axes)
        return Budget(max_tokens, fixed_cost * (_SHARDED_FACTOR if is_sharded else 1))


def _column(lengths: Any, dataset: Any, job: Job) -> np.ndarray:
    if isinstance(dataset, IterableDataset):
        raise MisconfigurationException(
            "A stream's samples have no indices, so `lengths` must be a function from a sample to its length, as in "
            '`lambda sample: len(sample["input_ids"])`.'
        )
    column = _checked(lengths, job)
    if isinstance(dataset, Sized) and len(dataset) != len(column):
        raise MisconfigurationException(
            f"On rank {job.cluster.global_rank}, `lengths` has {len(column)} entries, but the loader's dataset has "
            f"{len(dataset)} samples. Take the lengths after any filter or split, in the dataset's order."
        )
    return column


def _checked(lengths: Any, job: Job) -> np.ndarray:
    """The lengths as an array. An empty sample still takes a row, and so counts as a short one."""
    try:
        values = lengths[:]  # a Hugging Face column gives a slice far quicker than its items
        numbers = np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=np.float64)
    except (TypeError, ValueError, KeyError, IndexError):
        numbers = np.array(math.nan)
    if numbers.ndim != 1 or not np.all((numbers >= 0) & (numbers < math.inf)):
        raise MisconfigurationException(
            f"On rank {job.cluster.global_rank}, `lengths` must give one finite number for each sample, and no "
            f"negative one, but gave {lengths!r:.80}. Pass a list, an array, a column or a function of a sample."
        )
    numbers[numbers == 0] = numbers[numbers > 0].min(initial=1)
    return numbers


class BatchPositions:
    """The positions of the samples in each of a rank's batches so far, packed so that a long epoch stays small."""

    def __init__(self) -> None:
        self._positions = array("q")
        self._stops = array("q", [0])

    def append(self, positions: np.ndarray) -> None:
        self._positions.extend(positions.tolist())
        self._stops.append(len(self._positions))

    def __getitem__(self, step: int) -> Sequence[int]:
        return self._positions[self._stops[step] : self._stops[step + 1]]


@dataclass
class LengthPlan(Plan):
    """Rounds whose batches hold samples from anywhere in their window. `bounds` then only counts a round's samples."""

    lengths: Lengths = field(kw_only=True)

    def __post_init__(self) -> None:
        self._own = BatchPositions()
        self._round_starts = array("q", [self.first])

    def bounds(self, step: int) -> tuple[int, int]:
        starts = self._round_starts
        return starts[step], starts[min(step + 1, len(starts) - 1)]

    def positions(self, step: int, turn: int) -> Sequence[int]:
        assert turn == self.own_turn, "a rank plans only its own batches"
        return self._own[step]

    def own_batch(self, step: int) -> Sequence[int]:
        return self._own[step] or [self._round_starts[step]]

    def horizon(self, step: int) -> int:
        assert self.window is not None
        return self.first + ((self._round_starts[step] - self.first) // self.window + 1) * self.window

    def is_planned(self, step: int) -> bool:
        return step + 1 < len(self._round_starts)

    def add_window(self, indices: Sequence[Any] | Tensor) -> None:
        lengths = self.lengths.of_indices(indices)
        plain_batches = math.ceil(len(indices) / self.round_size)
        budget = self.lengths.budget(self.per_step * self.lengths.longest, lengths.sum() / self.turns, plain_batches)
        first = self._round_starts[-1]
        for own, total in plan_rounds(lengths, budget, self.own_turn, self.turns):
            self._own.append(first + own)
            self._round_starts.append(self._round_starts[-1] + total)
