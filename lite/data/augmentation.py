"""For `reproducible=True`: loading each sample under generators of its own, in whichever process that happens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, default_convert

from lite.adapters.data import show_dataset_in_worker
from lite.data.keys import mixed
from lite.data.order import GENERATORS
from lite.seed import borrowed_generators, generators_checksum, seed_generators

_WRAPPERS_DEEP = 4


class Keyed(NamedTuple):
    """What the sampler yields for one batch, with a key for each sample."""

    indices: Any
    keys: list[int]


class Loose(Enum):
    """Draws that cannot follow the samples."""

    COLLATE = "the loader's `collate_fn` draws random numbers for a batch as a whole. Draw them in `__getitem__`"
    GETITEMS = (
        "the dataset's `__getitems__` draws random numbers for a batch as a whole. Let it return a list of samples"
    )


class Findings:
    """What workers have noticed. It is in shared memory, since they have no other way back."""

    def __init__(self) -> None:
        self._flags = torch.zeros(len(Loose), dtype=torch.bool, device="cpu")

    def share(self) -> None:
        self._flags.share_memory_()

    def add(self, finding: Loose) -> None:
        self._flags[list(Loose).index(finding)] = True

    def __iter__(self) -> Iterator[Loose]:
        return (finding for finding, found in zip(Loose, self._flags.tolist(), strict=True) if found)


class _Loaded(NamedTuple):
    """On the way from the dataset to `collate_fn`."""

    samples: Any
    key: int


class DatasetStandIn(Dataset[Any]):
    """Takes the place of the user's dataset inside the loader's iterator."""

    def __init__(self, dataset: Any) -> None:
        self.original = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return len(self.original)

    def __getitems__(self, indices: Any) -> Any:
        load_batch = getattr(self.original, "__getitems__", None)
        return load_batch(indices) if load_batch else [self.original[index] for index in indices]


class SeededDataset(DatasetStandIn):
    """Loads each sample under generators that are seeded with its key."""

    def __init__(self, dataset: Any, findings: Findings) -> None:
        super().__init__(dataset)
        self._findings = findings
        #: Whether the dataset's `__getitems__` has drawn numbers, and so is asked for one sample at a time.
        self._batch_draws = False

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, Keyed):
            return self.original[index]
        with borrowed_generators(index.keys[0]):
            return _Loaded(self.original[index.indices], index.keys[0])

    def __getitems__(self, batch: Any) -> Any:
        load_batch = getattr(self.original, "__getitems__", None)
        if not isinstance(batch, Keyed):  # a loader subclass with a sampler of its own
            return super().__getitems__(batch)
        batch_key = batch.keys[0] if batch.keys else 0
        with borrowed_generators():
            if load_batch:
                return _Loaded(self._load_together(load_batch, batch, batch_key), batch_key)
            return _Loaded(_one_by_one(self.original.__getitem__, batch), batch_key)

    def _load_together(self, load_batch: Callable[[Any], Any], batch: Keyed, batch_key: int) -> Any:
        if not self._batch_draws:
            samples, drew = _watched(load_batch, batch.indices, batch_key)
            if not drew:
                return samples
        singles = _one_by_one(lambda index: load_batch([index]), batch)
        self._batch_draws = all(isinstance(single, list) and len(single) == 1 for single in singles)
        if self._batch_draws:
            return [sample for (sample,) in singles]
        self._findings.add(Loose.GETITEMS)
        seed_generators(batch_key)
        return load_batch(batch.indices)


def _one_by_one(load: Callable[[Any], Any], batch: Keyed) -> list[Any]:
    samples = []
    for index, key in zip(batch.indices, batch.keys, strict=True):
        seed_generators(key)
        samples.append(load(index))
    return samples


def _watched(function: Callable[[Any], Any], argument: Any, key: int) -> tuple[Any, bool]:
    """The function's result under generators seeded with `key`, and whether it drew from them."""
    seed_generators(key)
    before = generators_checksum()
    result = function(argument)
    return result, generators_checksum() != before


@dataclass(frozen=True)
class _SeededCollate:
    collate_fn: Callable[[Any], Any]
    findings: Findings
    #: Whether it gets a batch of samples. Without batching it gets one, and its draws follow that.
    batches: bool

    def __call__(self, loaded: Any) -> Any:
        if not isinstance(loaded, _Loaded):
            return self.collate_fn(loaded)
        if self.collate_fn in (default_collate, default_convert):
            return self.collate_fn(loaded.samples)
        with borrowed_generators():
            batch, drew = _watched(self.collate_fn, loaded.samples, mixed(loaded.key))
        if drew and self.batches:
            self.findings.add(Loose.COLLATE)
        return batch


@dataclass(frozen=True)
class StartWorker:
    """Runs the user's `worker_init_fn`, which finds the user's own dataset in `get_worker_info()`."""

    worker_init_fn: Callable[[int], None] | None
    #: The workers of any shard but the first get seeds of their own, since the ranks may have been seeded alike.
    shard: int = 0

    def __call__(self, worker_id: int) -> None:
        show_dataset_in_worker(lambda dataset: dataset.original if isinstance(dataset, DatasetStandIn) else dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)
        if self.shard:
            seed_generators(mixed(torch.initial_seed(), worker_id, self.shard))


def seeded_parts(loader: DataLoader[Any], collate_fn: Callable[[Any], Any], findings: Findings) -> dict[str, Any]:
    """The attributes that a loader borrows while it makes its iterator."""
    if loader.num_workers:
        findings.share()
    return {
        "dataset": SeededDataset(loader.dataset, findings),
        "collate_fn": _SeededCollate(collate_fn, findings, loader.batch_sampler is not None),
        "worker_init_fn": StartWorker(loader.worker_init_fn),
    }


def has_own_generator(holder: Any, depth: int = 0) -> bool:
    """Whether a dataset, or a dataset or transform inside it, keeps a generator for itself."""
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, GENERATORS) and value is not torch.default_generator:
            return True
        is_part = isinstance(value, Dataset) or (callable(value) and not isinstance(value, type))
        if is_part and depth < _WRAPPERS_DEEP and has_own_generator(value, depth + 1):
            return True
    return False
