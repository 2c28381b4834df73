"""The random generators of a loader's workers. They come back with each batch, so that a resume can set them again."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from lite.data.augmentation import DatasetStandIn, StartWorker
from lite.seed import RandomState, random_state, set_random_state

#: How many batches a position may lie behind the latest one.
_REMEMBERED_BATCHES = 256


@dataclass
class _Generators:
    """A worker's global generators. torch's are bytes, since a tensor would travel through shared memory."""

    state: RandomState | None


class _Reported(NamedTuple):
    """What a worker sends. torch pins the batch inside a named tuple."""

    batch: Any
    worker: int
    generators: _Generators


class _Dataset(DatasetStandIn):
    """Takes `_Generators` in place of a batch's indices."""

    def __getitem__(self, index: Any) -> Any:
        return index if isinstance(index, _Generators) else self.original[index]

    def __getitems__(self, indices: Any) -> Any:
        return indices if isinstance(indices, _Generators) else super().__getitems__(indices)


@dataclass
class _Collate:
    collate_fn: Callable[[Any], Any]
    reported: RandomState | None = None

    def __call__(self, samples: Any) -> Any:
        if isinstance(samples, _Generators):
            if samples.state is not None:
                words = torch.frombuffer(bytearray(samples.state["torch"]), dtype=torch.uint8)
                set_random_state(samples.state | {"torch": words})
            self.reported = None
            return _Generators(None)
        batch = self.collate_fn(samples)
        state = random_state()
        state["torch"] = state["torch"].numpy().tobytes()
        has_moved = state != self.reported
        self.reported = state
        worker = get_worker_info()
        assert worker is not None
        return _Reported(batch, worker.id, _Generators(state if has_moved else None))


def iterates_plainly(loader: DataLoader[Any]) -> bool:
    """False for a subclass with an `__iter__` of its own, which must not get to see what Lite sends its workers."""
    return type(loader).__iter__ is DataLoader.__iter__


def reporting_parts(loader: DataLoader[Any], collate_fn: Callable[[Any], Any], shard: int) -> dict[str, Any]:
    """The attributes that a loader with workers borrows while it makes its iterator."""
    parts: dict[str, Any] = {"worker_init_fn": StartWorker(loader.worker_init_fn, shard)}
    if iterates_plainly(loader):
        parts |= {"dataset": _Dataset(loader.dataset), "collate_fn": _Collate(collate_fn)}
    return parts


class WorkerGenerators:
    """The workers' generators during one pass.

    Args:
        layout: The number of workers, this rank's shard and the number of shards.
        saved: What `after` has returned in an earlier pass or run. It is used if the layout is the same.
    """

    def __init__(self, layout: list[int], saved: dict[str, Any] | None) -> None:
        self._layout = layout
        self._states: dict[int, RandomState] = {}
        #: The worker that loads the pass's first batch.
        self._turn = 0
        #: One for each worker, and as many more as bring the turn to the right one.
        self._messages = []
        if saved is not None and saved["layout"] == layout:
            self._states = dict(saved["states"])
            self._turn = saved["turn"]
            self._messages = [self._states.get(worker) for worker in range(layout[0])] + [None] * self._turn
        self._recent: deque[tuple[int, int, RandomState]] = deque()

    def feed(self, indices: Iterator[Any]) -> Iterator[Any]:
        """The same indices, after the messages that set the workers' generators."""
        first = list(islice(indices, 1))  # the order is drawn at `iter`, as it is without the messages
        yield from map(_Generators, self._messages)
        yield from first
        yield from indices

    def loaded(self, reports: Iterator[Any]) -> Iterator[Any]:
        """The batches in the workers' reports."""
        batches = (report for report in reports if not isinstance(report, _Generators))
        for step, report in enumerate(batches):
            if not isinstance(report, _Reported):
                yield report
                continue
            if report.generators.state is not None:
                self._recent.append((step, report.worker, report.generators.state))
            if len(self._recent) > _REMEMBERED_BATCHES:
                _, worker, self._states[worker] = self._recent.popleft()
            yield report.batch

    def after(self, steps: int, starts_epoch: bool = False) -> dict[str, Any]:
        """What it takes to go on after this many batches: in this epoch, or with the next one's first."""
        states = self._states | {worker: state for step, worker, state in list(self._recent) if step < steps}
        turn = 0 if starts_epoch else (self._turn + steps) % self._layout[0]
        return {"layout": self._layout, "states": states, "turn": turn}
