"""Putting the ranks' per-sample results back into the global order."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lite.data.passes import Pass
from lite.errors import CollectiveError, MisconfigurationException
from lite.nested import children, map_leaves, rebuilt, show_path
from lite.runtime.job import Job

_ARRAYS = (Tensor, np.ndarray)


@dataclass(frozen=True)
class _Share:
    """One rank's results, and the batches that they are about."""

    rank: int
    results: Any
    sizes: list[int]
    fillers: list[bool]
    #: For each real sample, a number that sorts it into the global order.
    positions: np.ndarray
    #: How many of those the script's own DistributedSampler has added. They come last in that order.
    repeats: int


def gather_results(results: Any, current: Pass, job: Job) -> Any:
    """Join the results of the current batch, or after the loop those of the whole pass."""
    try:
        return _gather(results, current, job, whole_pass=not current.in_loop)
    except MisconfigurationException:
        if not current.has_ended:
            # After a `break` the script may or may not hold the iterator, so the number of results decides.
            with suppress(MisconfigurationException):
                return _gather(results, current, job, whole_pass=current.in_loop)
        raise


def _gather(results: Any, current: Pass, job: Job, whole_pass: bool) -> Any:
    first_step = 0 if whole_pass else max(0, current.handed - 1)
    steps = range(first_step, current.handed)
    has_peers = job.loop_channel.size > 1
    own = _Share(
        job.cluster.global_rank,
        map_leaves(_own_storage, results) if has_peers else results,
        [current.size(step) for step in steps],
        [current.is_filler(step) for step in steps],
        np.concatenate([np.arange(0), *map(current.sort_keys, steps)]),
        sum(map(current.ends_in_padding, steps)),
    )
    shares = [own]
    if has_peers:
        # Ranks that work on the same samples have one entry between them.
        shares = list(dict(job.channel.meet("loader.gather", (job.mesh.data_index, own))).values())
    values = [share.results for share in shares]
    try:
        return _Merger(shares, current).merge(values, ())
    except MisconfigurationException:
        if current.guessed:  # a loader that does not batch may yield single samples as well as ready-made batches
            singles = [replace(one, sizes=[1] * len(one.sizes), positions=np.unique(one.positions)) for one in shares]
            with suppress(MisconfigurationException):
                return _Merger(singles, current).merge(values, ())
        raise


def _own_storage(leaf: Any) -> Any:
    """A view would be pickled with all of its storage."""
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


class _Merger:
    """Its methods take `values`, one for each rank, and `filled`, those of the ranks that have real samples."""

    def __init__(self, shares: list[_Share], current: Pass) -> None:
        self.ranks = [share.rank for share in shares]
        self.scope = "the current batch" if current.in_loop else "the pass"
        self.known = current.result_forms
        #: For each rank, how many samples it has seen, and how many of them count, and which those are.
        self.seen = [sum(share.sizes) for share in shares]
        self.real = [len(share.positions) for share in shares]
        self.counted = [np.flatnonzero(~np.repeat(np.array(share.fillers, bool), share.sizes)) for share in shares]
        order = np.argsort(np.concatenate([share.positions for share in shares]), kind="stable")
        #: Takes the ranks' real results, one rank after the other, into the global order.
        self.order = order[: len(order) - sum(share.repeats for share in shares)]

    def merge(self, values: list[Any], path: tuple[Any, ...]) -> Any:
        # A rank that had nothing but a filler may have no results to show their structure.
        filled = [value for value, count in zip(values, self.real, strict=True) if count] or values
        model = filled[0]
        if isinstance(model, (list, tuple)):
            columns = self._columns(values, filled, path)
            if columns is not None:
                return columns
            items = [item for value in self._trimmed(values, path) for item in value]
            ordered = [items[index] for index in self.order]
            return tuple(ordered) if isinstance(model, tuple) else ordered
        if isinstance(model, _ARRAYS) and model.ndim:
            return self._arrays(self._trimmed(values, path), model, path)
        if children(model) is not None:
            return self._by_key(values, filled, path)
        if model is None:
            return None
        raise MisconfigurationException(
            f"`loader.gather` needs one result per sample, but results{show_path(path)} is a single value. "
            "Use `all_reduce` or `all_gather` for one value per rank."
        )

    def _columns(self, values: list[Any], filled: list[Any], path: tuple[Any, ...]) -> Any:
        """A sequence merged as a collated batch, or None if its items are samples.

        With n items of length n it could be either. Then the pass's earlier batches decide, if they can.
        """
        model = filled[0]
        per_sample = self._fits(values)
        if not (model and all(isinstance(item, _ARRAYS) or children(item) is not None for item in model)):
            return None
        as_columns = (path, type(model[0]), "columns", len(model))
        as_samples = (path, type(model[0]), "samples", _length(model[0]))
        try:
            columns = self._by_key(values, filled, path)
        except (MisconfigurationException, CollectiveError):
            if not per_sample:
                raise
            self.known.add(as_samples)
            return None
        if not per_sample:
            self.known.add(as_columns)
        elif as_columns not in self.known:
            rows = isinstance(model, list) and all(isinstance(item, (list, tuple)) for item in model)
            if rows or as_samples in self.known:
                return None
            _refuse_square(model, path)
        return columns

    def _by_key(self, values: list[Any], filled: list[Any], path: tuple[Any, ...]) -> Any:
        keys = [[key for key, _ in children(value) or ()] for value in filled]
        if any(set(row) != set(keys[0]) for row in keys):
            kind = "keys" if isinstance(filled[0], Mapping) else "items"
            raise CollectiveError(f"The ranks' results{show_path(path)} have different {kind}: {keys}.")
        items = [dict(children(value) or ()) for value in values]
        merged = []
        for key in keys[0]:
            column = [of_rank.get(key, []) for of_rank in items]
            merged.append((key, self.merge(column, (*path, key))))
        return rebuilt(filled[0], merged)

    def _fits(self, values: list[Any]) -> bool:
        """Whether each rank's value has one item per sample."""
        return all(_length(value) in counts for value, *counts in zip(values, self.real, self.seen, strict=True))

    def _trimmed(self, values: list[Any], path: tuple[Any, ...]) -> list[Any]:
        """The values without the results of fillers."""
        for rank, value, real, seen in zip(self.ranks, values, self.real, self.seen, strict=True):
            if _length(value) not in (real, seen):
                raise MisconfigurationException(
                    f"`loader.gather` got {_length(value)} results{show_path(path)} on rank {rank}, but {self.scope} "
                    f"had {real} samples there. Pass one result per sample: the current batch's inside the loop, "
                    "or all of them after it."
                )
        return [_picked(value, counted) for value, counted in zip(values, self.counted, strict=True) if len(counted)]

    def _arrays(self, parts: list[Any], model: Any, path: tuple[Any, ...]) -> Any:
        forms = [(str(part.dtype), tuple(part.shape[1:])) for part in parts]
        if len(set(forms)) > 1:
            raise CollectiveError(
                f"The ranks' results{show_path(path)} differ in dtype or in shape per sample: {forms}. "
                "Pad them to one shape, or pass a list with one item per sample."
            )
        if not parts:
            return model[:0]
        if isinstance(model, np.ndarray):
            return np.concatenate(parts)[self.order]
        return torch.cat(parts)[torch.from_numpy(self.order)]


def _picked(value: Any, counted: np.ndarray) -> Any:
    if len(value) == len(counted) or counted[-1] < len(counted):  # there are no fillers, or they come last
        return value[: len(counted)]
    return value[counted] if isinstance(value, _ARRAYS) else [value[index] for index in counted]


def _refuse_square(results: Any, path: tuple[Any, ...]) -> None:
    """A pair is taken for columns. More arrays of one form are as likely to be samples."""
    forms = {(str(item.dtype), tuple(item.shape)) if isinstance(item, _ARRAYS) else None for item in results}
    if isinstance(results, list) and len(results) > 2 and len(forms) == 1 and None not in forms:
        raise MisconfigurationException(
            f"`loader.gather` cannot tell whether results{show_path(path)}, a list of {len(results)} arrays of that "
            "same length, holds samples or columns. Stack samples into one array, or pass columns as a tuple."
        )


def _length(value: Any) -> int:
    return len(value) if hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 else 0
