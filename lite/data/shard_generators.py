"""Gives each data-parallel shard random numbers of its own, although the script has seeded all ranks alike.

Inside a pass, torch's generators differ between the shards. Python's and NumPy's differ only while samples load, since
a loop uses them for choices that all ranks must share. Rank 0 draws what plain PyTorch would.
"""

import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lite.data.keys import mixed
from lite.data.passes import END, START, STEP
from lite.runtime.job import Job
from lite.seed import (
    TORCH_GENERATORS,
    RandomState,
    generators_checksum,
    random_state,
    set_random_state,
    shard_of_seed,
    shard_seed,
)

_NAMES = ("torch", "python", "numpy")


class ShardGenerators:
    """The global generators during one pass. All ranks make it together, before the first batch.

    A generator that the script has seeded by rank is left alone.
    """

    def __init__(self, job: Job, first_step: int) -> None:
        self._job = job
        self._shard = job.mesh.data_index
        self._step = first_step
        checksums = job.channel.meet(START, generators_checksum())
        self._common = {name for name, *sums in zip(_NAMES, *checksums, strict=True) if len(set(sums)) == 1}
        # Python's and NumPy's, if they are common. A prefetching thread must not exchange them beside the loop.
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._for_loading = self._common - {"torch"} if self._is_main_thread else set()
        is_alike = checksums[job.channel.rank][0] == checksums[0][0]
        self._separates = self._shard > 0 and (is_alike or shard_of_seed(torch.initial_seed()) is not None)
        #: The common generators while a batch loads, and the checksums of those that it loads with.
        self._kept: RandomState | None = None
        self._loading: tuple[int, ...] = ()

    def separate(self) -> None:
        """Give this shard torch generators of its own, unless it has them."""
        if not self._separates or shard_of_seed(torch.initial_seed()) == self._shard:
            return
        device = self._job.device
        state = random_state(device)
        seed = shard_seed(
            self._shard,
            mixed(self._shard, *(state[name].numpy().tobytes() for name in state if name in TORCH_GENERATORS)),
        )
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)

    def rejoin(self) -> None:
        """The pass has run to its end, and all ranks take rank 0's generators."""
        if self._is_main_thread:
            _adopt_rank_zeros(self._job, self._common - {"torch"}, with_torch=True)

    # Loading in the main process

    def feed(self, indices: Iterator[Any]) -> Iterator[Any]:
        """The same indices. The sampler draws them under the common generators, and the dataset loads them after."""
        for step, batch in enumerate(indices, self._step):
            if step == self._step:
                self.separate()
            if self._for_loading and self._shard:
                self._seed_for_loading(step)
            if step == self._step:
                self._loading = generators_checksum()[1:]
            yield batch

    def _seed_for_loading(self, step: int) -> None:
        self._kept = random_state()
        seed = mixed(self._kept["python"], self._kept["numpy"], self._shard, step)
        if "python" in self._for_loading:
            random.seed(seed)
        if "numpy" in self._for_loading:
            np.random.seed(seed % 2**32)

    def loaded(self, batches: Iterator[Any], loads_here: bool) -> Iterator[Any]:
        """The same batches. If the first draws from Python or NumPy, all ranks follow rank 0 there after each."""
        batch = next(batches, END)
        self.separate()
        if not loads_here:
            self._for_loading = set()
        if self._for_loading:
            drew = bool(self._loading) and self._loading != generators_checksum()[1:]
            if not any(self._job.channel.meet(STEP, drew)):
                set_random_state({name: self._kept[name] for name in self._for_loading if self._kept})
                self._for_loading = set()
        while batch is not END:
            if self._for_loading:
                _adopt_rank_zeros(self._job, self._for_loading, with_torch=False)
            yield batch
            batch = next(batches, END)


def before_shuffle(job: Job) -> None:
    """A sampler or stream that splits the data itself must shuffle alike on all ranks, also inside another pass."""
    state = job.channel.broadcast(START, torch.get_rng_state().numpy().tobytes() if job.channel.rank == 0 else b"")
    if shard_of_seed(torch.initial_seed()) is not None:
        torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _adopt_rank_zeros(job: Job, names: set[str], with_torch: bool) -> None:
    """`with_torch` adds torch's generators, if it was Lite that had set them apart."""
    state = job.channel.broadcast(STEP, random_state(job.device) if job.channel.rank == 0 else None)
    if with_torch and shard_of_seed(torch.initial_seed()) is not None:
        names = names.union(TORCH_GENERATORS)
    if job.channel.rank:
        set_random_state({name: state[name] for name in names & state.keys()}, job.device)
