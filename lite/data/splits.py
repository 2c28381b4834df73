"""Noticing that a script has split its data by rank already. Dealing it out again would lose most of it."""

import math
import operator
import os
import zlib
from collections.abc import Callable, Sized
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from lite.data.arrow_rows import ArrowRows, is_arrow_dataset
from lite.data.passes import START, one_per_share
from lite.errors import MisconfigurationException
from lite.nested import walk
from lite.runtime.job import Job
from lite.seed import borrowed_generators

_IN_MEMORY = (list, tuple, range, Tensor, np.ndarray, TensorDataset)
#: How many samples are compared: of a container in memory, and of a dataset whose own code has to run.
_GLIMPSES = 64
_LOADED_GLIMPSES = 8
#: Up to this length, containers that differ are compared whole, to see whether only their order does.
_COMPARED_WHOLE = 200_000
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
        return len(set(job.channel.meet(START, drawable))) == 1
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
        raise _unclear("Some ranks' samplers draw the same samples as rank 0's, and others draw none of them")
    # Random draws that share so little would not make up the whole dataset between them.
    if all(mostly) and _judge_on_rank_zero(own, lambda draws: len(set().union(*draws)) == dataset_length, job):
        raise _unclear("The ranks' samplers cover the dataset between them, but their parts overlap")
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


def _unclear(finding: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{finding}, so Lite cannot tell whether the script has split the data. Pass `shard=False` to "
        "`setup_dataloaders` if it has, and `shard=True` to deal out what rank 0 draws."
    )


# Datasets


def datasets_differ(dataset: Any, job: Job) -> bool:
    """Whether the ranks hold different samples. The same ones in different orders are refused."""
    length = length_of(dataset)
    indices = _subset_indices(dataset)
    members = None if indices is None else _checksum(np.sort(indices))
    order = None if indices is None else _checksum(indices)
    tables = _tables(dataset) if length else []
    glimpse = [value for table in tables for value in _glimpse(table, _GLIMPSES)]
    first_members, first_order, first_glimpse = job.channel.broadcast(START, ((length, members), order, glimpse))
    findings = [(length, members) == first_members, members is not None, order == first_order]
    findings.append(_alike(first_glimpse, glimpse))
    same_members, all_are_subsets, same_order, glimpses_alike = job.channel.reduce(START, findings, _true_in_both)
    if not same_members:
        if indices is not None and all_are_subsets:
            _refuse_overlap(indices, job)
        return True
    if same_order and glimpses_alike:
        return False
    if type(dataset) not in _IN_MEMORY and same_order:
        # Its attributes may differ without its samples doing so, as paths do between machines.
        with borrowed_generators(seed=0):
            loaded = _glimpse(dataset, _LOADED_GLIMPSES)
        if job.channel.reduce(START, _alike(job.channel.broadcast(START, loaded), loaded), operator.and_):
            return False
    if glimpses_alike or _hold_the_same(tables, job):
        raise MisconfigurationException(
            "The ranks hold the same samples in different orders, so dealing them out would lose some. Seed all ranks "
            "alike before shuffling them, or leave that to `DataLoader(shuffle=True)`. If each rank is to see all of "
            "them, pass `shard=False` to `setup_dataloaders`."
        )
    return True


def _subset_indices(dataset: Any) -> np.ndarray | None:
    """For a Subset, also of other Subsets, its samples' indices in the dataset at the bottom."""
    if not isinstance(dataset, Subset):
        return None
    indices = np.asarray(dataset.indices, dtype=np.int64)
    below = _subset_indices(dataset.dataset)
    return indices if below is None else below[indices]


def _refuse_overlap(indices: np.ndarray, job: Job) -> None:
    def overlap(by_rank: list[np.ndarray]) -> bool:
        joined = np.concatenate(one_per_share(by_rank, job))
        return len(np.unique(joined)) < len(joined)

    if _judge_on_rank_zero(np.unique(indices), overlap, job):
        raise MisconfigurationException(
            "The ranks hold different `Subset`s that overlap, as after a `random_split` with different seeds. "
            "Seed all ranks alike before splitting, or pass `shard=False` if this is intended."
        )


def _tables(dataset: Any, depth: int = 0) -> list[Any]:
    """The containers in memory that a dataset's samples come from, such as its tensors or its list of files."""
    if type(dataset) in _IN_MEMORY:
        return [dataset]
    if is_arrow_dataset(dataset):
        return [ArrowRows(dataset)]
    if depth == _WRAPPERS_DEEP or not isinstance(dataset, Sized):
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


def _hold_the_same(tables: list[Any], job: Job) -> bool:
    content = None
    if all(map(_is_small, tables)):
        content = _checksum(np.sort([value for table in tables for value in _glimpse(table, len(table) + 1)]))
    contents = job.channel.meet(START, content)
    return content is not None and len(set(contents)) == 1


def _glimpse(samples: Any, count: int) -> list[float]:
    """About `count` evenly spaced samples, with one number for each of their parts."""
    glimpse = []
    for index in range(0, len(samples), len(samples) // count + 1):
        for _, leaf in walk(samples[index]):
            number = _in_brief(leaf)
            if number is not None:
                glimpse.append(number if math.isfinite(number) else 0.0)
    return glimpse


def _in_brief(leaf: Any) -> float | None:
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


def _alike(first: list[float], other: list[float]) -> bool:
    """Machines may round differently while they prepare the same data."""
    return len(other) == len(first) and bool(np.allclose(first, other, rtol=1e-4, atol=1e-4))


def _true_in_both(earlier: list[bool], later: list[bool]) -> list[bool]:
    return list(map(operator.and_, earlier, later))


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(values.tobytes())
