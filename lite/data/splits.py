"""Finds out whether a script has split its data by rank already. Dealing it out again would lose most of it.

Data counts as split only where that is shown: by a sampler with a rank, by other lengths, or by disjoint samples.
Data that differs between the ranks in any other way is refused.
"""

import math
import operator
import os
import zlib
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from lite.data.passes import START, one_per_share
from lite.errors import MisconfigurationException
from lite.integrations.datasets import ArrowRows, is_arrow_dataset
from lite.nested import attributes, walk
from lite.runtime.job import Job
from lite.runtime.processes import guarded_workers
from lite.seed import borrowed_generators, seed_generators

_IN_MEMORY = (list, tuple, range, Tensor, np.ndarray, TensorDataset)
#: How many samples are compared: of a container in memory, and of a dataset whose own code has to run.
_GLIMPSES = 64
_LOADED_GLIMPSES = 8
#: Up to this length, containers that differ are compared whole, to see whether they share samples.
_COMPARED_WHOLE = 200_000
#: Parts that are disjoint may still have this share of equal samples, since data has duplicates.
_DUPLICATES = 0.05
_WRAPPERS_DEEP = 4


def length_of(sized: Any) -> int | None:
    """None for a dataset or sampler that has no length. A plain loader does not ask for one."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


# Samplers


def knows_ranks(source: Any) -> bool:
    """Whether the sampler, or the one inside a batch sampler, has the attributes of a DistributedSampler."""

    def knows(sampler: Any) -> bool:
        counts = [getattr(sampler, name, None) for name in ("num_replicas", "world_size")]
        return any(isinstance(count, int) and count > 1 for count in counts) and hasattr(sampler, "rank")

    return knows(source) or knows(getattr(source, "sampler", None))


def padding_sampler(source: Any) -> DistributedSampler[Any] | None:
    """The script's own DistributedSampler, if it yields as torch's does: in turn, and padded to equal lengths."""
    sampler = _inner(source)
    is_stock = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    return sampler if is_stock else None


def draws_from_all(source: Any, job: Job) -> bool:
    """Whether this is one of torch's samplers of a whole dataset, whose draws differ between ranks by chance only."""
    sampler = _inner(source)
    if type(sampler) is WeightedRandomSampler:  # weights of zero can leave each rank a part of its own
        drawable = zlib.crc32((sampler.weights > 0).cpu().numpy().tobytes())
        return not job.channel.differences(START, drawable)
    return type(sampler) in (SequentialSampler, RandomSampler)


def draws_differ(indices: list[Any], dataset_length: int | None, job: Job) -> bool:
    """Whether every other rank drew samples that rank 0 did not, except for one of padding."""
    own = {_key(index) for index in indices}
    of_rank_zero = job.channel.broadcast(START, own)
    is_same = own == of_rank_zero
    padding = 1 if len(own) > 2 else 0
    common = len(own & of_rank_zero)
    is_apart = not is_same and common <= padding
    mostly_apart = not is_same and 2 * common < len(own)
    verdicts = set() if job.mesh.data_index == 0 else {(is_same, is_apart, mostly_apart)}
    others = job.channel.reduce(START, verdicts, operator.or_)
    if not others:
        return False
    same, apart, mostly = zip(*others, strict=True)
    if all(apart):
        return True
    if any(apart) and any(same) and len(of_rank_zero) > 2:
        raise unclear_split("Some ranks' samplers draw the same samples as rank 0's, and others draw none of them")
    # Random draws that share so little would not make up the whole dataset between them.
    if all(mostly) and _judge_on_rank_zero(own, lambda draws: len(set().union(*draws)) == dataset_length, job):
        raise unclear_split("The ranks' samplers cover the dataset between them, but their parts overlap")
    return False


def _judge_on_rank_zero(own: Any, judge: Callable[[list[Any]], bool], job: Job) -> bool:
    """For a question about all ranks' indices, which are too many to send to every rank."""
    everyones = job.channel.gather(START, own)
    verdict = job.channel.together(START, lambda: everyones is not None and judge(everyones))
    return job.channel.broadcast(START, verdict)


def _inner(source: Any) -> Any:
    return source.sampler if type(source) is BatchSampler else source


def _key(index: Any) -> int | str:
    try:
        return operator.index(index)
    except TypeError:
        return repr(index)


def unclear_split(finding: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{finding}, so Lite cannot tell whether the script has split the data. Pass `shard=False` to "
        "`setup_dataloaders` if it has, and `shard=True` if all ranks have the same samples in the same order."
    )


# Datasets


def datasets_differ(loader: DataLoader[Any], job: Job) -> bool:
    """True if the ranks are shown to hold different samples, and False if they hold the same ones in one order."""
    dataset = loader.dataset
    length = length_of(dataset)
    indices = _subset_indices(dataset)
    members = None if indices is None else _checksum(np.sort(indices))
    if job.channel.differences(START, (length, members)):
        if _on_all_ranks(indices is not None, job):
            _refuse_overlap(indices, job)
        return True
    if not length:
        return False
    if indices is not None and job.channel.differences(START, _checksum(indices)):
        raise _other_order()
    tables = _tables(dataset)
    glimpse = [part for table in tables for index in _spread(len(table), _GLIMPSES) for part in _parts(table[index])]
    tables_are_alike = _on_all_ranks(_alike(_rank_zeros(glimpse, job), glimpse), job)
    samples_are_alike = tables_are_alike if _is_a_table(dataset) else _load_alike(loader, length, job)
    if samples_are_alike:  # the attributes may differ all the same, as paths do between machines
        return False
    if not tables_are_alike:
        _require_disjoint(tables, job)
        return True
    if samples_are_alike is None:
        return False
    raise unclear_split("The ranks' datasets have one length, but give different samples for the same index")


def _rank_zeros(value: Any, job: Job) -> Any:
    return job.channel.broadcast(START, value)


def _on_all_ranks(holds: bool, job: Job) -> bool:
    return job.channel.reduce(START, holds, operator.and_)


def _other_order() -> MisconfigurationException:
    return MisconfigurationException(
        "The ranks hold the same samples in different orders, so dealing them out would lose some. Seed all ranks "
        "alike before shuffling them, or leave that to `DataLoader(shuffle=True)`. If each rank is to see all of "
        "them, pass `shard=False` to `setup_dataloaders`."
    )


def _load_alike(loader: DataLoader[Any], length: int, job: Job) -> bool | None:
    """Whether the dataset's own code gives the same samples on all ranks. None if they are too random to tell."""
    for times in (2, 16):  # an augmentation may give the same twice, so a difference has to last
        loads = _load(loader, _spread(length, _LOADED_GLIMPSES), times)
        first = dict(walk(loads[:1]))
        # A path ends in the position of a sample's part, such as its label.
        varying = {path[-1] for load in loads for path, _ in set(walk([load])) ^ first.items()}
        varying = job.channel.reduce(START, varying, operator.or_)
        of_rank_zero = _rank_zeros(first, job)
        paths = [path for path in first if path in of_rank_zero and path[-1] not in varying]
        if _on_all_ranks(_alike([of_rank_zero[path] for path in paths], [first[path] for path in paths]), job):
            return _on_all_ranks(0 < len(first) == len(paths), job) or None
    return False


def _load(loader: DataLoader[Any], indices: range, times: int) -> list[list[list[float]]]:
    """The parts of these samples, so many times over."""
    # Where the script loads in workers, so does this: a file that the main process opened would be theirs too.
    probe = DataLoader(
        loader.dataset,
        batch_size=None,
        sampler=[0, *list(indices) * times],
        collate_fn=_parts_then_seed,
        num_workers=min(1, loader.num_workers),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    try:
        with borrowed_generators(), guarded_workers():
            _, *samples = probe
    except Exception:  # its indices may be no numbers. A real error shows in the pass
        return []
    return [samples[start : start + len(indices)] for start in range(0, len(samples), len(indices))]


def _parts_then_seed(sample: Any) -> list[float]:
    """Each sample but the first is thus loaded under the same global generators."""
    seed_generators(0)
    return _parts(sample)


def _require_disjoint(tables: list[Any], job: Job) -> None:
    if not _on_all_ranks(all(map(_is_small, tables)), job):
        raise unclear_split("The ranks' datasets differ, and are too large to see whether only their order does")
    rows = [np.sort([_in_brief(table[index]) for index in range(len(table))]) for table in tables]
    pairs = list(zip(_rank_zeros(rows, job), rows, strict=False))
    if _on_all_ranks(all(_alike(first, own) for first, own in pairs), job):
        raise _other_order()
    if not _on_all_ranks(job.mesh.data_index == 0 or any(_are_disjoint(*pair) for pair in pairs), job):
        raise unclear_split("The ranks' datasets differ, but their parts overlap")


def _are_disjoint(first: np.ndarray, other: np.ndarray) -> bool:
    distinct = len(np.unique(other))
    padding = 1 if distinct > 2 else 0
    return len(np.intersect1d(first, other)) <= max(padding, _DUPLICATES * distinct) and not _alike(first, other)


def _subset_indices(dataset: Any) -> np.ndarray | None:
    """For a Subset, also of other Subsets, its samples' indices in the dataset at the bottom."""
    if not isinstance(dataset, Subset):
        return None
    indices = np.asarray(dataset.indices, dtype=np.int64)
    below = _subset_indices(dataset.dataset)
    return indices if below is None else below[indices]


def _refuse_overlap(indices: Any, job: Job) -> None:
    def overlap(by_rank: list[np.ndarray]) -> bool:
        joined = np.concatenate(one_per_share(by_rank, job))
        return len(np.unique(joined)) < len(joined)

    if _judge_on_rank_zero(np.unique(indices), overlap, job):
        raise MisconfigurationException(
            "The ranks hold different `Subset`s that overlap, as after a `random_split` with different seeds. "
            "Seed all ranks alike before splitting, or pass `shard=False` if this is intended."
        )


def _is_a_table(dataset: Any) -> bool:
    """Whether no code of the script's stands between the dataset and its containers."""
    if type(dataset) is Subset:
        return _is_a_table(dataset.dataset)
    return type(dataset) in _IN_MEMORY or is_arrow_dataset(dataset)


def _tables(dataset: Any, depth: int = 0) -> list[Any]:
    """The containers in memory that a dataset's samples come from, such as its tensors or its list of files."""
    if type(dataset) in _IN_MEMORY:
        return [dataset]
    if is_arrow_dataset(dataset):
        return [ArrowRows(dataset)]
    if depth == _WRAPPERS_DEEP or length_of(dataset) is None:
        return []
    if isinstance(dataset, ConcatDataset):
        return [table for part in dataset.datasets for table in _tables(part, depth + 1)]
    tables = []
    for value in getattr(dataset, "__dict__", {}).values():
        if isinstance(value, Dataset) or is_arrow_dataset(value):
            tables += _tables(value, depth + 1)
        elif type(value) in _IN_MEMORY and _has_rows(value):
            is_below_subset = isinstance(dataset, Subset) and value is dataset.dataset
            is_own_indices = isinstance(dataset, Subset) and not is_below_subset and depth == 0
            if (is_below_subset or len(value) == len(dataset)) and not is_own_indices:
                tables.append(value)
    return tables


def _has_rows(container: Any) -> bool:
    return getattr(container, "ndim", 1) > 0 and getattr(container, "layout", torch.strided) == torch.strided


def _is_small(table: Any) -> bool:
    return table.is_small if isinstance(table, ArrowRows) else len(table) <= _COMPARED_WHOLE


def _spread(length: int, count: int) -> range:
    """About `count` evenly spaced indices."""
    return range(0, length, length // count + 1)


def _in_brief(sample: Any) -> float:
    """One number for a sample, which rounding changes only a little."""
    return sum(math.sqrt(position) * part for position, part in enumerate(_parts(sample), 1))


def _parts(sample: Any) -> list[float]:
    numbers = [_leaf_in_brief(leaf) for _, leaf in walk(attributes(sample) or sample)]
    return [number if math.isfinite(number) else 0.0 for number in numbers if number is not None]


def _leaf_in_brief(leaf: Any) -> float | None:
    if isinstance(leaf, (str, bytes, os.PathLike)):
        return float(zlib.crc32(repr(leaf).encode(errors="replace")))
    if isinstance(leaf, Real):
        return float(leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        leaf = torch.from_numpy(leaf.astype(np.float64))
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_quantized:
        return None
    values = leaf.detach().cpu().real.flatten().double()
    # A plain sum is the same for all one-hot rows, and for all normalised ones.
    return float(values @ torch.linspace(1, 2, len(values), dtype=torch.float64, device="cpu"))


def _alike(first: Any, other: Any) -> bool:
    """Machines may round differently while they prepare the same data."""
    return len(other) == len(first) and bool(np.allclose(first, other, rtol=1e-4, atol=1e-4))


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(values.tobytes())
