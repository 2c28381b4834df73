"""Gives each data-parallel shard random numbers of its own, although the script has seeded all ranks alike.

Inside a pass, torch's generators differ between the shards. Python's and NumPy's differ only while samples load, since
a loop uses them for choices that all ranks must share. Rank 0 draws what plain PyTorch would.

A rank may leave an evaluation before the others, so nothing here communicates after the start of one.
"""

import random
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lite.data.keys import mixed
from lite.data.passes import END, START, STEP, Pass
from lite.data.shard_seeds import ShardSeeds
from lite.runtime.job import Job
from lite.seed import (
    TORCH_GENERATORS,
    RandomState,
    changed_generators,
    generators_checksum,
    random_state,
    set_random_state,
    shard_of_seed,
)


class Report(NamedTuple):
    """What a rank tells the others about its generators."""

    is_separated: bool
    torch_seed: int
    python: int
    numpy: int


def compare_generators(job: Job, seeds: ShardSeeds, shuffles: bool) -> list[Report]:
    """Each rank's report. A sampler or stream that splits the data must shuffle alike, also inside another pass."""
    own = (
        seeds.common is not None or bool(shard_of_seed(torch.initial_seed())),
        torch.initial_seed(),
        *generators_checksum()[1:],
    )
    reports = [Report(*fields) for fields in job.channel.meet(START, own)]
    if shuffles and any(report.is_separated for report in reports):
        _adopt_rank_zeros(job, _seeded_by_lite())
        seeds.restore(None)
    return reports


class ShardGenerators:
    """The global generators during one pass.

    Args:
        reports: From `compare_generators`. They show what the script has seeded by rank, which is left alone. Without
            them, as for a loader that one rank may iterate alone, all generators are taken to be common.
    """

    def __init__(self, job: Job, seeds: ShardSeeds, current: Pass, reports: list[Report] | None) -> None:
        self._job = job
        self._seeds = seeds
        self._shard = job.mesh.data_index
        self._first_step = current.steps_before
        self._has_compared = reports is not None
        self._follows_rank_zero = reports is not None and current.grad_enabled
        reports = reports or []
        self._common = {name for name in ("python", "numpy") if len({getattr(one, name) for one in reports}) <= 1}
        torch_seeds = {report.torch_seed for report in reports}
        is_by_lite = any(shard_of_seed(seed) is not None for seed in torch_seeds)
        self._separates = is_by_lite or len(torch_seeds) < job.mesh.data_count
        # A prefetching thread must not exchange the generators beside the loop.
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._for_loading = self._common if self._is_main_thread else set()
        #: The common generators while a batch loads, and the checksums of those that the first loads with.
        self._kept: RandomState = {}
        self._loading: tuple[int, ...] = ()
        seeds.notice_seeding()

    def separate(self) -> None:
        if self._separates:
            self._seeds.separate(self._shard)

    def leave(self) -> None:
        """The script has left the pass, or it was one that the ranks need not end together."""
        if self._is_main_thread and threading.current_thread() is threading.main_thread():
            self._seeds.rejoin(self._shard)

    def end_training(self) -> None:
        """All ranks have trained on the pass to its end, and take rank 0's generators."""
        if not self._is_main_thread:
            return
        job = self._job
        common = self._seeds.common
        state, first_common = job.channel.broadcast(
            STEP, None if job.channel.rank else (random_state(job.device), common)
        )
        names = _seeded_by_lite()
        if self._has_compared:
            names |= self._common
        elif common is None or first_common is None or changed_generators(common, first_common):
            names = set()  # the script has seeded by rank
        set_random_state({name: state[name] for name in names & state.keys()}, job.device)
        self._seeds.restore(None)

    # Loading in the main process

    def feed(self, indices: Iterator[Any]) -> Iterator[Any]:
        """The same indices. The sampler draws them under the common generators, and the dataset loads them after."""
        for step, batch in enumerate(indices, self._first_step):
            if self._for_loading and (self._shard or not self._follows_rank_zero):
                self._kept = {name: state for name, state in random_state().items() if name in self._for_loading}
            if self._for_loading and self._shard:
                self._seed_from_kept(self._shard, step)
            if step == self._first_step:
                self.separate()
                self._loading = generators_checksum()[1:]
            yield batch

    def _seed_from_kept(self, *parts: object) -> None:
        """One number is drawn at once, since a fresh state would pass for the script's own seeding."""
        seed = mixed(self._kept, *parts)
        if "python" in self._kept:
            random.seed(seed)
            random.random()
        if "numpy" in self._kept:
            np.random.seed(seed % 2**32)
            np.random.random()

    def loaded(self, batches: Iterator[Any], loads_here: bool) -> Iterator[Any]:
        """The same batches. If the first draws from Python or NumPy, those are made common again after each."""
        batch = next(batches, END)
        self.separate()
        if not (loads_here and self._for_loading and self._loading_draws()):
            set_random_state(self._kept)
            self._for_loading = set()
        while batch is not END:
            if self._for_loading and self._follows_rank_zero:
                _adopt_rank_zeros(self._job, self._for_loading)
            elif self._for_loading:
                self._seed_from_kept()
            yield batch
            batch = next(batches, END)

    def _loading_draws(self) -> bool:
        drew = bool(self._loading) and self._loading != generators_checksum()[1:]
        return any(self._job.channel.meet(STEP, drew)) if self._follows_rank_zero else drew


def _seeded_by_lite() -> set[str]:
    return set() if shard_of_seed(torch.initial_seed()) is None else set(TORCH_GENERATORS)


def _adopt_rank_zeros(job: Job, names: set[str]) -> None:
    state = job.channel.broadcast(STEP, None if job.channel.rank else random_state(job.device))
    if job.channel.rank:
        set_random_state({name: state[name] for name in names & state.keys()}, job.device)
