"""Windows of batches whose gradients add up to those of one large batch over all ranks."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lite.data.loader import LiteDataLoader
from lite.data.passes import Pass, PlainPass
from lite.errors import CollectiveError, MisconfigurationException
from lite.handles import graph_nodes
from lite.job import Job
from lite.nested import move


class Window:
    """The batches of one optimizer step. While one is out, `backward` scales the loss by its share."""

    def __init__(
        self, batches: list[Any], shares: list[float], current: Pass, job: Job, device: torch.device | None
    ) -> None:
        self._batches, self._shares, self._pass, self._job, self._device = batches, shares, current, job, device
        self._first_step = current.handed

    @property
    def samples(self) -> int:
        """The number of real samples on this rank."""
        steps = range(self._first_step, self._first_step + len(self))
        return sum(self._pass.size(step) for step in steps if not self._pass.is_filler(step))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        job = self._job
        try:
            for position, (batch, share) in enumerate(zip(self._batches, self._shares, strict=True), 1):
                self._pass.handed = self._first_step + position
                job.loss_weight, job.mid_window = share, position < len(self._batches)
                yield batch if self._device is None else move(batch, self._device)
        finally:
            job.loss_weight, job.mid_window = None, False


class Windows:
    """What `accumulate` returns. Each iteration is one pass over the loader."""

    def __init__(self, loader: Iterable[Any], steps: int, weight: Callable[[Any], Any] | None, job: Job) -> None:
        self._loader, self._steps, self._weight, self._job = loader, steps, weight, job
        self._manual: Iterator[Window] | None = None

    def __len__(self) -> int:
        return math.ceil(len(self._loader) / self._steps)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Window]:
        return _windows(self._loader, self._steps, self._weight, self._job)

    def __next__(self) -> Window:
        self._manual = self._manual or iter(self)
        return next(self._manual)


def _windows(loader: Iterable[Any], steps: int, weight: Callable[[Any], Any] | None, job: Job) -> Iterator[Window]:
    wrapped = loader if isinstance(loader, LiteDataLoader) else None
    current = PlainPass(loader, job) if wrapped is None else wrapped._begin()
    try:
        while not current.exhausted:
            # The whole window is read first: each share needs the total.
            batches = list(islice(current.batches, steps))
            current.fetched, current.exhausted = current.handed + len(batches), len(batches) < steps
            if batches:
                shares = _shares(batches, current, weight, job)
                job.unscaled_window = True
                yield Window(batches, shares, current, job, None if wrapped is None else wrapped.device)
                current.handed = current.fetched
        if wrapped is not None:
            wrapped._complete(current)
    finally:
        current.leave()
        job.loss_weight, job.mid_window, job.unscaled_window = None, False, False


def _shares(batches: list[Any], current: Pass, weight: Callable[[Any], Any] | None, job: Job) -> list[float]:
    weights = [
        0.0 if current.is_filler(step) else current.size(step) if weight is None else _number(weight(batch))
        for step, batch in enumerate(batches, current.handed)
    ]
    channel = job.loop_channel
    replies = channel.meet("accumulate", (job.shard_index, weights))
    for rank, (_, row) in zip(channel.ranks, replies, strict=True):
        if not all(0 <= value < math.inf for value in row):
            raise MisconfigurationException(f"`weight` must be finite and not negative, but gave {row} on rank {rank}.")
    if len({len(row) for _, row in replies}) > 1:
        lines = [f"{len(row)} batches" for _, row in replies]
        raise CollectiveError(
            f"The ranks' windows differ in length:{channel.table(lines)}\n"
            "Pass `shard=False` to `setup_dataloaders` for data that is already split."
        )
    total = sum(sum(row) for row in dict(replies).values())
    # The strategy averages over the shards, which the factor undoes.
    return [value * job.shard_count / total if value else 0.0 for value in weights]


def _number(weight: Any) -> float:
    try:
        return float(weight)
    except (TypeError, ValueError, RuntimeError):
        raise MisconfigurationException(
            f"`weight` must return one number for a batch, such as a mask's `.sum()`, but gave {weight!r:.80}."
        ) from None


@contextmanager
def without_nan(loss: Tensor) -> Iterator[None]:
    """For a batch of weight 0, whose mean may be 0/0. Its backward still has to run, to keep the ranks in step."""

    def clean(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(it if it is None or it.is_sparse else it.nan_to_num(0, 0, 0) for it in gradients)

    hooks = [node.register_prehook(clean) for node in graph_nodes(loss)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
