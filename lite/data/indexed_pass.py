"""One pass over a map-style dataset."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from lite.data.augmentation import has_own_generator
from lite.data.dealer import Deal
from lite.data.dealt_loader import DealtLoader
from lite.data.lengths import LengthPlan
from lite.data.passes import END, SPLIT_BY_SCRIPT, STEP, Pass, Split, one_per_share
from lite.data.rounds import BATCH_ROOM, Ending, Place, Plan, Reading, Uneven, from_readings, uneven_step
from lite.data.splits import length_of, padding_sampler
from lite.data.uncollated import Uncollated, refuse_own_iteration
from lite.data.workers import WorkerGenerators
from lite.seed import random_state, set_random_state


class IndexedPass(Pass):
    """A loader draws random numbers at two moments: at `iter`, and at the first `next`.

    The generators are noted at both. A resumed pass draws its order again under them, and skips without loading.
    """

    def __init__(
        self,
        reader: DealtLoader,
        deal: Deal,
        start: dict[str, Any],
        position: dict[str, Any] | None,
        workers: WorkerGenerators | None,
    ) -> None:
        super().__init__()
        self.workers = workers
        self._reader = reader
        self._deal = deal
        self._start = start
        self.is_uncollated = deal.uncollated
        self._at_first_next: dict[str, Any] | None = None
        #: Whether the rounds are a batch sampler's, and whether the script's sampler makes the ranks equally long.
        self._has_ledger = False
        self._is_padded = False
        #: The rounds of all ranks, where this one can work them out by itself.
        self._rounds: Plan | None = None
        if position is None:
            self._random = random_state()
            self.batches = reader.iterate(deal)
        else:
            self._open_again(position)
        #: Workers read ahead, so with them the order is drawn at `iter` too.
        self._drawn_at_iter = deal.started

    def _open_again(self, position: dict[str, Any]) -> None:
        self._random = position["random"]
        present = {"random": random_state(), "generators": position["generators"]}
        set_random_state(self._random)
        # Workers read ahead at once, as they had when the state was taken, so their own generators follow later.
        self._deal.after_skip = partial(set_random_state, present["random"])
        self.batches = self._reader.iterate(self._deal)
        # Without this entry the two moments were one, as with workers and in the first release's states.
        self._at_first_next = position["first_next"] if "first_next" in position else self._generators()
        self._set_generators(present)

    @property
    def rounds_before(self) -> float:
        return self._deal.skip / self._reader.dealer.round_size  # the saved run may have had other batches

    def feed_through(self, feed: Callable[[Iterator[Any]], Iterator[Any]]) -> bool:
        if not self._reader.loader.num_workers:
            self._deal.feed = feed
        return not self._reader.loader.num_workers

    def begin(self) -> None:
        reader = self._reader
        deal = self._deal
        if self.workers is not None:
            self.batches = self.workers.loaded(self.batches)
        present = self._generators()
        if self._at_first_next is None:
            self._at_first_next = present
            deal.after_skip = lambda: None
        elif not deal.started:
            self._set_generators(self._at_first_next)
            deal.after_skip = partial(self._set_generators, present)
        with reader.dealing(deal):
            first = next(self.batches, END)
        batches = self.batches if first is END else chain([first], self.batches)
        if deal.lengths is not None and not deal.started:
            raise refuse_own_iteration(reader.loader)
        if not deal.started and deal.skip:  # a subclass that goes its own way can only be replayed
            next(islice(batches, deal.skip // reader.dealer.per_step - 1, None), None)
        deal.skipped()
        if not deal.started:
            dealer = reader.dealer
            deal.plan = Plan(deal.skip, own_turn=dealer.own_turn, turns=dealer.turns, per_step=dealer.per_step)
            deal.plan.end = length_of(reader.order.source) or deal.plan.end
        if reader.split is Split.UNDECIDED:
            if reader.dealer.deals:
                reader.split = Split.BY_LITE
            else:
                reader.take_as_split()
        self._describe_layout()
        if deal.lengths_ahead:
            batches = (Uncollated(part.samples, deal.lengths_ahead.popleft()) for part in batches)
        if reader.is_split and reader.communicates:
            batches = self.in_lockstep(batches, reader.job)
        self.batches = self.counting(batches) if self.guessed else batches

    def _generators(self) -> dict[str, Any]:
        return {"random": random_state(), "generators": self._reader.order.generators()}

    def _set_generators(self, states: dict[str, Any]) -> None:
        set_random_state(states["random"])
        self._reader.order.set_generators(states["generators"])

    def _describe_layout(self) -> None:
        reader = self._reader
        source = reader.order.source
        padding = padding_sampler(source) if reader.is_split else None
        self.interleaved = padding is not None or (reader.dealer.deals and reader.loader.batch_size is not None)
        self.interleaved |= isinstance(self._deal.plan, LengthPlan)
        self.drops = reader.dealer.drops
        self._has_ledger = reader.dealer.batches and self._deal.started
        self.guessed = reader.dealer.unbatched or not (self._deal.started or hasattr(source, "__len__"))
        self.guessed |= reader.dealer.batches and not self._has_ledger
        self._is_padded = padding is not None
        self.wants_padding = not reader.cuts_padding
        is_planned = reader.dealer.deals and self._deal.started and not self._has_ledger
        self._rounds = self._deal.plan if is_planned else self._deal.unpadded
        if padding is not None and self._rounds is None:
            real = len(range(padding.rank, len(padding.dataset), padding.num_replicas))  # type: ignore[arg-type]
            if real < len(padding):
                self.padded_length = len(padding) - self._deal.skip * (1 if padding is source else source.batch_size)

    def is_filler(self, step: int) -> bool:
        if self._rounds is not None:
            return not self._rounds.own_size(step)
        if self._has_ledger and self._reader.dealer.deals:
            return self._deal.ledger.is_filler(step)
        return super().is_filler(step)

    def size(self, step: int) -> int:
        if self.guessed:
            return super().size(step)
        if self._rounds is not None:
            return self._rounds.own_size(step) or 1  # a filler is one sample
        if super().is_filler(step):
            return self.filler_size
        if self._has_ledger:
            return self._deal.ledger.size(step)
        return self._deal.plan.own_size(step)

    def round_total(self, step: int) -> int | None:
        reader = self._reader
        if self.guessed or not self._deal.started:
            return None
        if self._rounds is not None:
            return self._rounds.total(step)
        if self._is_padded:
            return self.size(step) * reader.job.mesh.data_count
        if reader.dealer.deals:
            return self._deal.ledger.total(step)
        return self.size(step) if reader.job.loop_channel.size == 1 else None

    def uneven(self, step: int) -> Uneven | None:
        dealer = self._reader.dealer
        plan = self._rounds
        if plan is None:
            return self._deal.ledger.uneven(step) if self._has_ledger and dealer.deals else self.latest_uneven
        if dealer.unbatched and dealer.deals:
            if plan.bounds(step)[1] == plan.end:
                return self._last_of_ready_batches(step) if self.trained else plan.uneven(step)
            if step and self.size(step) != self.size(step - 1):
                return uneven_step([1] * plan.turns, plan.own_turn, doubtful=True)
        return plan.uneven(step)

    def ending(self) -> Ending | None:
        dealer = self._reader.dealer
        if dealer.deals:
            return dealer.ending(self._deal, self.handed)
        if self._rounds is not None:
            return self._rounds.ending(dealer.drops_batches, self.handed)
        return Ending() if self._is_padded else super().ending()

    def _last_of_ready_batches(self, step: int) -> Uneven | None:
        """A dataset may hold whole batches, of which the last is short. Only the rank that loads it sees that."""
        job = self._reader.job
        earlier = {self.size(before) for before in range(step)}
        full = earlier.pop() if len(earlier) == 1 else None
        own = None if self.is_filler(step) else Reading(self.size(step), full)
        return from_readings(one_per_share(job.channel.meet(STEP, own), job), job.mesh.data_index)

    def place(self, step: int) -> Place:
        dealer = self._reader.dealer
        if dealer.batches and step >= len(self._deal.ledger):  # a filler after this rank's own batches
            return Place(step * BATCH_ROOM, step * BATCH_ROOM)
        place = dealer.place(self._deal, step)
        if self._reader.is_split and not self._is_padded:
            # The ranks' own positions may differ, but they count the same steps.
            return Place(self._deal.skip // dealer.per_step + step, place.start, place.stride)
        return place

    def limits(self) -> list[str]:
        reader = self._reader
        limits = [finding.value for finding in reader.findings or ()]
        if self.handed > 1:
            return limits
        if (reader.is_split and not self._is_padded) or (not self.in_step and self.grad_enabled):
            limits.append(SPLIT_BY_SCRIPT)
        padding = padding_sampler(reader.order.source) if self._is_padded else None
        is_resized = padding is not None and padding.total_size != reader.dataset_length
        if padding is not None and is_resized and (padding.drop_last or self._rounds is None):
            limits.append("the script's DistributedSampler pads or cuts the data to fit the count. Leave it out")
        if not self._deal.started:
            limits.append(f"`{type(reader.loader).__name__}` samples in its own way, which does not follow the seed")
        if has_own_generator(reader.loader.dataset):
            limits.append(
                "the dataset keeps a generator of its own, whose numbers do not follow the samples. In `__getitem__`, "
                "draw from torch's, NumPy's or Python's global one"
            )
        return limits

    def _units_after(self, steps: int) -> int:
        deal = self._deal
        if self._has_ledger:
            return deal.ledger.batches_before[steps]
        if deal.plan.avoids_fillers and steps:
            return deal.plan.bounds(steps - 1)[1]
        return deal.skip + steps * self._reader.dealer.round_size

    def position(self, steps: int) -> dict[str, Any]:
        reader = self._reader
        if self.fillers_from is not None:
            steps = min(steps, self.fillers_from)
        position = {
            "start": self._start,
            "random": self._random,
            "generators": reader.order.generators(),
            "units": self._units_after(steps),
            "drained": self._deal.drained,
            "batches": reader.dealer.batches,
            "length": reader.dataset_length,
            "split": reader.is_split,
            "shards": reader.job.mesh.data_count,
        }
        if reader.dealer.batches and (self._has_ledger or not steps):
            position["samples"] = self._deal.ledger.samples_before[steps]
        if self.workers is not None:
            position["workers"] = self.workers.after(steps)
        if not self._drawn_at_iter:
            position["first_next"] = self._at_first_next
        return position
