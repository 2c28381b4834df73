"""Deals one global order out to the ranks in turn, as cards are dealt. ("Shard" is taken: it is said of weights.)

The order is the one that a plain process would draw from rank 0's random state. A unit is a sample's index or,
for a batch sampler, a whole batch. A round is what all ranks take in one step.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, count, islice
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from lite.data.drawing import end_shuffle, rank_zeros_chunk, whole_order
from lite.data.keys import mixed
from lite.data.lengths import LengthPlan, Lengths
from lite.data.order import Order
from lite.data.passes import START
from lite.data.rounds import BATCH_ROOM, Ending, Ledger, Place, Plan, in_rounds
from lite.data.splits import draws_differ, length_of, padding_sampler
from lite.errors import MisconfigurationException
from lite.runtime.job import Job

_CHUNK = 1 << 18  # indices per message, which bounds the memory for a sampler that is all but endless
_TYPICAL_BATCH = 64
_BLOCK = 4096  # indices that are drawn under one key, or turned into Python numbers at a time


@dataclass
class Deal:
    """One pass through the order."""

    #: How many units were used before the resume.
    skip: int = 0
    #: Whether the sampler has been read to its end, which may have moved its generator.
    drained: bool = False
    #: Called once the order has been drawn again up to `skip`.
    after_skip: Callable[[], None] | None = None
    #: What each batch's indices pass through on their way to the dataset.
    feed: Callable[[Iterator[Any]], Iterator[Any]] = iter
    #: Whether to check that the ranks' samplers do not split the data themselves.
    compares: bool = False
    #: Whether it yields nothing, and only serves to start the workers.
    empty: bool = False
    #: Whether the loader has asked for its first unit.
    started: bool = False
    #: What the script wishes for: windows of this many samples, and no fillers. `plan` says what it gets.
    window: int | None = None
    avoids_fillers: bool = False
    #: The `lengths` of `accumulate`. The dealer regroups each window by them, unless its samples load `uncollated`.
    lengths: Lengths | None = None
    uncollated: bool = False
    #: The lengths in each uncollated batch that has yet to arrive, where they come from a sequence.
    lengths_ahead: deque[np.ndarray] = field(default_factory=deque)
    #: With `reproducible=True`, the pass's key.
    key: int | None = None
    #: The rounds, once the deal has started: `ledger` has those of a batch sampler, and `plan` all others.
    plan: Plan = field(default_factory=Plan)
    ledger: Ledger = field(default_factory=Ledger)
    #: Whether to leave out the padding of the script's DistributedSampler, and then the rounds of all ranks' samplers.
    cuts_padding: bool = False
    unpadded: Plan | None = None

    def skipped(self) -> None:
        if self.after_skip is not None:
            self.after_skip()
        self.after_skip = None  # it runs once, and would tie the loader into a cycle


class Dealer(DistributedSampler[Any]):
    """Takes the place of the user's sampler or batch sampler, whose attributes stay readable.

    It is a DistributedSampler because scripts and libraries ask for that before they call `set_epoch`.
    """

    def __init__(self, order: Order, job: Job, loader: DataLoader[Any]) -> None:
        self.order = order
        self.job = job
        self.dataset = loader.dataset
        #: How many units a rank takes in one step, and whether an incomplete last round is dropped.
        self.per_step = loader.batch_size or 1
        self.drops = loader.drop_last
        #: Whether the units are a batch sampler's batches, and whether each is loaded by itself, with no batching.
        self.batches = loader.batch_size is None and loader.batch_sampler is not None
        self.unbatched = loader.batch_sampler is None
        #: False where each rank keeps all that its own sampler yields.
        self.deals = False
        #: Whether the other ranks keep other samples then.
        self.keeps_a_part = False
        #: Set by the loader while it opens a pass.
        self.next_deal: Deal | None = None

    @property
    def own_turn(self) -> int:
        return self.job.mesh.data_index if self.deals else 0

    @property
    def turns(self) -> int:
        """How many shares the order is dealt into."""
        return self.job.mesh.data_count if self.deals else 1

    @property
    def round_size(self) -> int:
        return self.turns * self.per_step

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "order" not in vars(self):
            raise AttributeError(name)
        source = self.order.source
        match name:  # the attributes of a DistributedSampler
            case "rank":
                return self.own_turn
            case "num_replicas":
                return self.turns
            case "epoch":
                return self.order.pinned or 0
            case "seed":
                return self.order.seed
            case "shuffle":
                return getattr(source, name, not isinstance(source, SequentialSampler))
            case "drop_last":
                return getattr(source, name, self.drops)
            case "num_samples":
                return len(self)
            case "total_size":
                return len(source)
        return getattr(source, name)

    def set_epoch(self, epoch: int) -> None:
        """From now on the order depends on the seed and `epoch` alone."""
        self.order.pin(epoch)

    def __len__(self) -> int:
        rounds, rest = divmod(len(self.order.source), self.round_size)
        if self.drops or not rest:
            return rounds * self.per_step
        return rounds * self.per_step + max(1, len(range(self.own_turn, rest, self.turns)))  # at least a filler

    def __iter__(self) -> Iterator[Any]:
        deal = self.next_deal
        if deal is None:  # not a pass of the loader, so the other ranks cannot be asked
            with self.order.seeded():
                return chain.from_iterable(self._share(list(self.order.source)))
        if deal.empty:
            return iter(())
        # As in a plain loader, the sampler's `__iter__` is called now and its first item is drawn later.
        return chain.from_iterable(self._own_stretches(deal, self._source_units(deal)))

    def place(self, deal: Deal, step: int) -> Place:
        """The positions of this rank's samples in a step."""
        if self.batches:
            place = deal.ledger.place(step)
        else:
            own = deal.plan.own_batch(step)
            start = deal.plan.bounds(step)[0]
            place = Place(start, own.start, own.step) if isinstance(own, range) else Place(start, start, scattered=own)
        mesh = self.job.mesh
        if self.keeps_a_part or (deal.compares and not self.deals):
            place = place.among(mesh.data_index, mesh.data_count)
        if self.unbatched:
            place = Place(place.round_start * BATCH_ROOM, place.start * BATCH_ROOM)
        return place

    def ending(self, deal: Deal, handed: int) -> Ending | None:
        """The last step of a pass that is dealt out sample by sample. None if only the pass itself can show it."""
        if self.batches or self.unbatched:
            return None
        length = length_of(self.order.source)
        if length is None:
            return Ending() if self.drops else None
        return replace(deal.plan, end=length).ending(self.drops, handed)

    @property
    def drops_batches(self) -> bool:
        """Whether the loader, or its batch sampler, has `drop_last`."""
        return self.drops or (self.batches and getattr(self.order.source, "drop_last", False))

    def unpadded_plan(self, skip: int = 0) -> Plan | None:
        """The rounds of the script's DistributedSampler after `skip` units, without the samples that it repeats."""
        source = self.order.source
        sampler = padding_sampler(source)
        if sampler is None or sampler.num_replicas != self.job.mesh.data_count:
            return None
        unit = source.batch_size if self.batches else 1
        real = min(len(sampler.dataset), sampler.total_size)  # type: ignore[arg-type]
        left = max(0, real - skip * unit * sampler.num_replicas)
        return Plan(0, left, sampler.rank, sampler.num_replicas, self.per_step * unit)

    def without_padding(self, batches: Iterator[Any], plan: Plan) -> Iterator[Any]:
        """This rank's batches of the script's DistributedSampler. A repeated sample stays only as a filler."""
        steps = plan.steps(self.drops_batches)
        for step, indices in enumerate(batches):
            if step < steps:
                yield indices if self.unbatched else indices[: len(plan.own_batch(step))]

    def _source_units(self, deal: Deal) -> Iterator[Any]:
        is_seeded = deal.key is not None or self.order.needs_seeding
        return self._seeded_units(deal.key) if is_seeded else iter(self.order.source)

    def _seeded_units(self, key: int | None) -> Iterator[Any]:
        """A sampler may draw as it goes, so with a key all of it is read under generators of its own."""
        with self.order.seeded():
            units = iter(self.order.source)
            block = list(islice(units, _CHUNK)) if key is None else self._next_units(units, _BLOCK)
        if key is None:
            yield from chain(block, units)
            return
        for number in count():
            yield from block
            if len(block) < _BLOCK:
                return
            with self.order.seeded(mixed(key, number)):
                block = self._next_units(units, _BLOCK)

    def _start(self, deal: Deal, units: Iterator[Any]) -> Iterator[Any]:
        """The loader asks for its first unit. Returns the same units."""
        deal.started = True
        if deal.compares:
            units = self._compared(units)
        deal.plan = Plan(deal.skip, deal.skip, self.own_turn, self.turns, self.per_step)
        return units

    @staticmethod
    def _skip(deal: Deal, units: Iterator[Any]) -> Iterator[Any]:
        """Go past the used units. A sampler draws its order at the first one, so that is always read here."""
        if deal.skip:
            next(islice(units, deal.skip - 1, None), None)
        else:
            units = chain(list(islice(units, 1)), units)
        return iter(list(units)) if deal.drained else units

    def _keep(self, deal: Deal, units: Iterator[Any]) -> Iterator[Iterable[Any]]:
        """All of this rank's own order, as one stretch."""
        deal.plan.end = math.inf
        units = self._skip(deal, units)
        deal.skipped()
        if self.batches:
            yield self._whole_batches(deal, units)
        else:
            taken = count(deal.skip)
            yield map(itemgetter(0), zip(units, taken, strict=False))
            deal.plan.end = next(taken)  # a sampler need not have a length
        deal.drained = True

    def _own_stretches(self, deal: Deal, units: Iterator[Any]) -> Iterator[Iterable[Any]]:
        """This rank's share of rank 0's order, or all of its own. In stretches, so that no code here runs per unit."""
        units = self._start(deal, units)
        if not self.deals:
            yield from self._keep(deal, units)
        elif self.batches:
            yield self._whole_batches(deal, chain.from_iterable(self._chunks(deal, units)))
        else:
            for chunk in self._chunks(deal, units):
                deal.skipped()
                deal.plan.end += len(chunk)
                yield from self._share(chunk)

    def _share(self, chunk: Sequence[Any] | Tensor) -> Iterator[list[Any]]:
        """This rank's samples of a chunk. Where all rounds are alike, one slice is far quicker than a plan for each."""
        rest = len(chunk) % self.round_size
        own = chunk[self.own_turn : len(chunk) - rest if self.drops else len(chunk) : self.turns]
        for start in range(0, len(own), _BLOCK):
            yield _as_list(own[start : start + _BLOCK])
        if 0 < rest <= self.own_turn and not self.drops:  # the last round has only a filler for this rank
            yield _as_list(chunk[-1:])

    def _whole_batches(self, deal: Deal, batches: Iterator[Any]) -> Iterator[Any]:
        own_turn = self.own_turn
        window = deal.window if self.deals else None
        for one_round, sizes in in_rounds(batches, self.turns, window, _batch_length):
            deal.skipped()
            deal.ledger.add(sizes, own_turn, self.turns)
            yield one_round[min(own_turn, len(one_round) - 1)]
        deal.skipped()  # also where no batch was left

    def cut_batches(self, deal: Deal) -> Iterator[list[Any]]:
        """This rank's batches, which need not be `per_step` of its samples after the other."""
        units = self._start(deal, self._source_units(deal))
        if deal.lengths is not None and not deal.uncollated:
            if deal.compares and not self.deals:
                raise MisconfigurationException(
                    "The ranks' samplers draw different samples, so the data seems to be split already. With "
                    "`lengths`, say so: pass `shard=False` to `setup_dataloaders`, or `shard=True` if it is not split."
                )
            deal.plan = LengthPlan(**asdict(deal.plan), lengths=deal.lengths)
        elif not self.deals and (deal.window is None or deal.compares or self.keeps_a_part):
            yield from BatchSampler(chain.from_iterable(self._keep(deal, units)), self.per_step, self.drops)
            return
        deal.plan.window = deal.window
        deal.plan.avoids_fillers = deal.window is not None or (deal.avoids_fillers and not self.drops)
        chunks = self._chunks(deal, units) if self.deals else self._own_chunks(deal, units)
        yield from self._by_plan(deal, chunks)

    def _own_chunks(self, deal: Deal, units: Iterator[Any]) -> Iterator[list[Any]]:
        units = self._skip(deal, units)
        while chunk := list(islice(units, deal.window)):
            yield chunk
        deal.drained = True

    def _by_plan(self, deal: Deal, chunks: Iterator[Any]) -> Iterator[list[Any]]:
        """This rank's batches of an order that comes in chunks."""
        plan = deal.plan
        held: Any = ()
        # The positions of the first index in `held`, and of the first that no round has taken.
        held_from = used = plan.first
        for step in count():
            horizon = plan.horizon(step)
            while plan.end < horizon:
                chunk = next(chunks, None)
                if chunk is None:
                    break
                deal.skipped()
                plan.end += len(chunk)
                rest = _as_list(held[used - held_from :])
                held = rest + _as_list(chunk) if rest else chunk
                held_from = used
            if isinstance(plan, LengthPlan) and not plan.is_planned(step) and used < plan.end:
                plan.add_window(held[used - held_from : horizon - held_from])
            start, used = plan.bounds(step)
            is_short = used - start < self.round_size if plan.window is None else plan.end < horizon
            if start == used or (self.drops and is_short):
                return
            yield _picked(held, plan.own_batch(step), held_from)

    @property
    def _chunk_size(self) -> int:
        units = _CHUNK / _TYPICAL_BATCH if self.batches else _CHUNK
        return math.ceil(units / self.round_size) * self.round_size

    def _next_units(self, units: Iterator[Any], size: int) -> list[Any]:
        chunk = islice(units, size)
        return [list(batch) for batch in chunk] if self.batches else list(chunk)

    def _compared(self, units: Iterator[Any]) -> Iterator[Any]:
        """The same units. Dealing stops if the first ones show that each rank has samples of its own."""
        first = self._next_units(units, self._chunk_size)
        indices = list(chain.from_iterable(first)) if self.batches else first
        length = length_of(self.dataset)
        # Two shuffles of all of a very large dataset may well begin with nothing in common.
        total_units = length_of(self.order.source) or math.inf
        expected_total = len(indices) * total_units / max(1, len(first))
        covers_dataset = len(first) == self._chunk_size and length is not None and expected_total > 0.75 * length
        self.deals = self.job.channel.broadcast(START, covers_dataset) or not draws_differ(indices, length, self.job)
        return chain(first, units)

    def _chunks(self, deal: Deal, units: Iterator[Any]) -> Iterator[Sequence[Any] | Tensor]:
        """Rank 0's order, in whole rounds. All ranks draw, so that equal generators stay equal."""
        source = self.order.source
        channel = self.job.channel
        if type(source) is SequentialSampler:
            yield range(len(source))[deal.skip :]
        elif type(source) is RandomSampler and not source.replacement and len(source) == len(source.data_source):
            permutation = whole_order(self.order, channel)
            if deal.drained:
                end_shuffle(self.order)
            yield permutation[deal.skip :]
            if not deal.drained:
                end_shuffle(self.order)
                deal.drained = True
        elif type(source) is WeightedRandomSampler:
            yield whole_order(self.order, channel)[deal.skip :]
        else:
            units = self._skip(deal, units)
            while True:
                chunk = rank_zeros_chunk(self._next_units(units, self._chunk_size), channel)
                deal.drained = len(chunk) < self._chunk_size
                yield chunk
                if deal.drained:
                    return


def _as_list(indices: Sequence[Any] | Tensor) -> list[Any]:
    return indices.tolist() if isinstance(indices, Tensor) else list(indices)


def _picked(indices: Any, positions: Sequence[int], first: int) -> list[Any]:
    """The indices at these positions of the order, of a stretch that begins at `first`."""
    if isinstance(positions, range):
        return _as_list(indices[positions.start - first : positions.stop - first : positions.step])
    offsets = [position - first for position in positions]
    return _as_list(indices[offsets]) if isinstance(indices, Tensor) else [indices[offset] for offset in offsets]


def _batch_length(batch: Any) -> int:
    return len(batch) if hasattr(batch, "__len__") else 1
