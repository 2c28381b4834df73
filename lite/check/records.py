"""What each rank writes down about each optimizer step."""

import pickle
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Subject(StrEnum):
    """What is compared, with causes before their effects."""

    SAMPLES = "samples"
    START = "weights before the step"
    SETTINGS = "optimizer settings"
    LOSS = "loss"
    GRADIENTS = "gradients"
    WEIGHTS = "weights"


class Excerpt(NamedTuple):
    """Some elements of a tensor. All ranks and runs choose the same ones, and a rank keeps those that it holds."""

    shape: tuple[int, ...]
    #: Which of the chosen elements these are.
    slots: np.ndarray
    values: np.ndarray
    #: The relative rounding error of the tensor's dtype.
    epsilon: float


Excerpts = dict[str, Excerpt]


class Counts(NamedTuple):
    """What it takes to count the tokens in one of a batch's tensors, whichever value turns out to be the padding."""

    elements: int
    rows: int
    frequent_values: dict[float, int]


@dataclass
class Batch:
    """A batch that is not a filler."""

    #: The loader's key for each sample.
    keys: list[int]
    #: A checksum of each sample's values. They can be compared only between batches of the same `form`.
    checksums: list[int]
    #: The shapes of a sample's tensors, which padding changes. None if the samples cannot be told apart.
    form: tuple[tuple[int, ...], ...] | None
    counts: dict[str, Counts]


@dataclass
class Loss:
    """One backward."""

    value: float
    weight: float
    #: Those of the latest batch.
    counts: dict[str, Counts]


@dataclass(frozen=True)
class RankInfo:
    """The rank that wrote a record, and its job."""

    rank: int
    processes: int
    data_index: int
    data_count: int
    #: Which part of each sample this rank computes. The parts' losses add up.
    tile: int
    strategy: str
    synchronous: bool
    device: str
    half_precision: bool


@dataclass
class RankStep:
    """One rank's view of one optimizer step, with the batches and losses since the step before."""

    #: Set when the step is over.
    info: RankInfo = field(init=False)
    batches: list[Batch] = field(default_factory=list)
    #: Whether a loader that is set up has handed out anything yet.
    has_loader: bool = False
    #: Whether `accumulate` has regrouped samples by their lengths.
    has_regrouped: bool = False
    #: The batch count of each loader that is set up, or 0 if it has none.
    loader_lengths: list[int] = field(default_factory=list)
    #: The first dimensions of the models' inputs, added up.
    input_rows: int = 0
    losses: list[Loss] = field(default_factory=list)
    weights_before: Excerpts = field(default_factory=dict)
    optimizer_state: Excerpts = field(default_factory=dict)
    #: Empty where the engine keeps the gradients in flat buffers. The norm is known there too.
    gradients: Excerpts = field(default_factory=dict)
    gradient_norm: float | None = None
    optimizer: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    weights: Excerpts = field(default_factory=dict)
    buffers: Excerpts = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """All ranks' records of one step, in rank order."""

    ranks: list[RankStep]

    @property
    def job(self) -> RankInfo:
        return self.ranks[0].info

    @property
    def shares(self) -> list[RankStep]:
        """One rank for each share of the data."""
        by_index: dict[int, RankStep] = {}
        for rank in self.ranks:
            by_index.setdefault(rank.info.data_index, rank)
        return list(by_index.values())

    @property
    def batches(self) -> list[Batch]:
        return [batch for share in self.shares for batch in share.batches]

    @property
    def sample_count(self) -> int:
        return sum(len(batch.keys) for batch in self.batches)

    @property
    def losses(self) -> list[Loss]:
        """Each loss that counts, once. Tensor-parallel ranks repeat one, and a pipeline has it on one stage only."""
        by_part = {(rank.info.data_index, rank.info.tile): rank.losses for rank in self.ranks if rank.losses}
        return [loss for losses in by_part.values() for loss in losses if loss.weight]

    @property
    def loss(self) -> float | None:
        """The number whose gradient the step follows."""
        if not self.losses:
            return None
        return sum(loss.value * loss.weight for loss in self.losses) / self.job.data_count


def count_steps(folder: Path, rank: int) -> int:
    return len(list(folder.glob(f"step-*-{rank}")))


def write_step(folder: Path, number: int, record: RankStep) -> None:
    draft = folder / f"draft-{record.info.rank}"  # the rank may be killed in the middle, if another one fails
    draft.write_bytes(pickle.dumps(record))
    draft.rename(folder / f"step-{number}-{record.info.rank}")


def read_steps(folder: Path) -> list[Step]:
    """The steps that all ranks have completed."""
    steps: list[Step] = []
    while True:
        written = [pickle.loads(path.read_bytes()) for path in folder.glob(f"step-{len(steps) + 1}-*")]
        if not written or len(written) < written[0].info.processes:
            return steps
        steps.append(Step(sorted(written, key=lambda record: record.info.rank)))
