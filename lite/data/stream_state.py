"""What a checkpoint keeps of a stream, and trials on copies of the stream that show how far that can be trusted.

A stream's own states go wrong in two ways. Some lose samples, such as those in a shuffle buffer. And some stick: once
loaded, they apply to every later pass as well. Hugging Face's streams do both.
"""

import copy
import hashlib
import io
import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lite.adapters.random import not_intercepted
from lite.collectives.packing import to_bytes
from lite.data.passes import END
from lite.data.splits import length_of
from lite.runtime.processes import guarded_workers
from lite.seed import RandomState, borrowed_generators, random_state, set_random_state

#: How many batches after a landmark are remembered.
_EVIDENCE = 2
#: Landmarks come after 1, 2, 4, ... batches, and then at this interval.
_INTERVAL = 256
#: The longest list among the attributes of a stream that a checkpoint keeps.
_LONGEST_LIST = 100_000


@dataclass
class Landmark:
    """A stream's state at some point of a pass, and what came next. A resume can check the one against the other."""

    read: int
    state: Any
    #: The next batches' fingerprints, and the global generators under which each was read.
    batches: list[bytes | None] = field(default_factory=list)
    random: list[RandomState] = field(default_factory=list)


@dataclass
class Trail:
    """The landmarks of one pass: its start, and the latest one that has all its evidence."""

    start: Landmark | None = None
    recent: Landmark | None = None

    @classmethod
    def from_saved(cls, saved: dict[str, Any] | None) -> "Trail":
        return cls(**{name: Landmark(**fields) for name, fields in (saved or {}).items()})

    def saved(self) -> dict[str, Any]:
        return {name: asdict(landmark) for name, landmark in vars(self).items() if landmark is not None}

    def evidence(self) -> dict[int, tuple[bytes | None, RandomState]]:
        """By a batch's number in the pass, its fingerprint and the global generators under which it was read."""
        return {
            number: seen
            for landmark in filter(None, (self.start, self.recent))
            for number, seen in enumerate(zip(landmark.batches, landmark.random, strict=True), landmark.read)
        }

    def marking(self, batches: Iterator[Any], loader: DataLoader[Any], read: int) -> Iterator[Any]:
        """The same `Collated` batches, of which `read` have gone before."""
        unfinished = [self.start] if self.start is not None and len(self.start.batches) == read < _EVIDENCE else []
        skipped = read
        while True:
            is_due = read % _INTERVAL == 0 or (read < _INTERVAL and read.bit_count() == 1)
            if is_due and read > skipped:
                unfinished.append(Landmark(read, own_state(loader)))
            random = random_state() if unfinished else {}
            collated = next(batches, END)
            if collated is END:
                return
            read += 1
            mark = fingerprint(collated.batch) if unfinished else None
            for landmark in unfinished:
                landmark.batches.append(mark)
                landmark.random.append(random)
            if unfinished and len(unfinished[0].batches) == _EVIDENCE:
                finished = unfinished.pop(0)
                if finished is not self.start:
                    self.recent = finished
            yield collated


def state_keeper(loader: DataLoader[Any]) -> Any:
    """The object whose `state_dict` knows the position, if any. Workers read copies, which are out of reach."""
    candidates = [loader, loader.dataset] if loader.num_workers == 0 else [loader]
    for candidate in candidates:
        if hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict"):
            return candidate
    return None


def own_state(loader: DataLoader[Any]) -> Any:
    keeper = state_keeper(loader)
    return None if keeper is None else copy.deepcopy(keeper.state_dict())


def load_own_state(loader: DataLoader[Any], state: Any) -> None:
    state_keeper(loader).load_state_dict(copy.deepcopy(state))


def counters(stream: Any) -> dict[str, Any]:
    """Those attributes of a stream that may count its epochs, or be shuffled in place."""

    def is_plain(value: Any) -> bool:
        if type(value) is list and len(value) <= _LONGEST_LIST:
            return all(type(item) in (int, str) for item in value)
        return type(value) is int

    return {name: copy.copy(value) for name, value in getattr(stream, "__dict__", {}).items() if is_plain(value)}


class Trials:
    """Questions about a stream, answered by reading a few batches of copies. The stream itself is not touched."""

    def __init__(self, loader: DataLoader[Any], batch_size: int | None = None) -> None:
        """`batch_size` is the one with which the batches to compare with were read."""
        self._loader = loader
        if state_keeper(loader) is not loader and loader.batch_size is not None:
            size = batch_size or loader.batch_size
            self._loader = DataLoader(
                loader.dataset,
                size,
                collate_fn=loader.collate_fn,
                drop_last=loader.drop_last,
                num_workers=loader.num_workers,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
            )

    def are_possible(self) -> bool:
        try:
            self._copy()
        except Exception:  # it holds an open file or a connection
            return False
        return True

    def is_erratic(self) -> bool:
        """Whether two copies give different batches under the same generators. False if that cannot be tried."""
        held = getattr(self._loader.dataset, "__dict__", {}).values()
        try:
            if any((length_of(value) or 0) > _LONGEST_LIST for value in held):
                return False  # a copy may not fit into memory
            return _first(self._copy(), 1) != _first(self._copy(), 1)
        except Exception:
            return False

    def confirms(self, landmark: Landmark, state: Any) -> bool:
        """Whether the stream, with `state` unless that is None, gives the batches that followed the landmark."""
        found = []
        with _unnoticed():
            batches = _open(self._copy(state))
            for random in landmark.random:
                set_random_state(random)
                found += [fingerprint(batch) for batch in islice(batches, 1)]
        return found == landmark.batches

    def is_exact(self, state: Any, read: int, landmark: Landmark) -> bool:
        """Whether `state` leads to the batches that come after the first `read`, by way of a confirmed landmark."""
        expected = _first(self._copy(landmark.state), _EVIDENCE, skip=read - landmark.read)
        return _first(self._copy(state), _EVIDENCE) == expected

    def replay_reaches(self, landmark: Landmark, random: RandomState) -> bool:
        """Whether reading from the start, under these global generators, leads to the landmark's state."""
        trial = self._copy()
        with _unnoticed():
            set_random_state(random)
            batches = _open(trial)
            next(islice(batches, landmark.read, landmark.read), None)
            reached = own_state(trial)
        return _first(self._copy(reached), _EVIDENCE) == _first(self._copy(landmark.state), _EVIDENCE)

    def sticks(self, state: Any) -> bool:
        """Whether a state from mid-pass decides where the pass after the next one starts, too."""
        trial = self._copy(state)
        return _first(trial, 1) == _first(trial, 1)

    def goes_on_after_break(self) -> bool:
        """Whether a new iterator continues where the last one stopped, rather than starting over."""
        trial = self._copy()
        return _first(trial, 1) + _first(trial, 1) == _first(self._copy(), 2)

    def antidote(self, state: Any, pristine: Any) -> Any:
        """A state that undoes `state`, which sticks. None if neither an empty one nor the stream's very first does."""
        stuck = _first(self._copy(state), 1)
        candidates: list[Any] = [{}, pristine]
        for candidate in candidates:
            with suppress(Exception):  # few streams accept an empty state
                trial = self._copy(state)
                load_own_state(trial, candidate)
                if _first(trial, 1) != stuck:
                    return candidate
        return None

    def _copy(self, state: Any = None) -> DataLoader[Any]:
        collate_fn = self._loader.collate_fn  # shared, since it may hold a tokenizer or a model
        trial = copy.deepcopy(self._loader, {id(collate_fn): collate_fn})
        if state is not None:
            load_own_state(trial, state)
        return trial


@contextmanager
def _unnoticed(seed: int | None = None) -> Iterator[None]:
    """A trial leaves no trace in the generators, nor a library's warning about a state that may never be used."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # Inside a step, `reproducible=True` would give the draws that step's numbers.
        with borrowed_generators(seed), not_intercepted():
            yield
    finally:
        logging.disable(level)


def _open(loader: DataLoader[Any]) -> Iterator[Any]:
    with guarded_workers():
        return iter(loader)


def _first(loader: DataLoader[Any], count: int, skip: int = 0) -> list[bytes | None]:
    """The fingerprints of a new iterator's first batches after `skip`, each read under the same random numbers."""
    found: list[bytes | None] = []
    with _unnoticed(seed=0):
        batches = _open(loader)
        next(islice(batches, skip, skip), None)
    for _ in range(count):
        with _unnoticed(seed=0):
            found += [fingerprint(batch) for batch in islice(batches, 1)]
    return found


class _ByValue(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # A tensor's own pickle holds its address, which differs between the ranks.
        return to_bytes(value.to_dense().cpu()).numpy().tobytes() if isinstance(value, Tensor) else None


def fingerprint(batch: Any) -> bytes | None:
    """A hash of a batch's content, or None for a batch that cannot be pickled."""
    buffer = io.BytesIO()
    try:
        _ByValue(buffer).dump(batch)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return hashlib.sha256(buffer.getvalue()).digest()
