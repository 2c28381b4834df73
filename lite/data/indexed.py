"""A map-style dataset: the reader that opens passes over it, and one pass."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from lite.adapters.data import replaced_attributes, workers_are_running, workers_owned_by
from lite.data.augmentation import Findings, Keyed, has_own_generator, seeded_parts
from lite.data.dealer import Deal, Dealer
from lite.data.keys import sample_keys
from lite.data.order import Order
from lite.data.passes import END, SPLIT_BY_SCRIPT, STEP, Pass, Request, Split, one_per_share
from lite.data.rebuild import check_rebuildable, rebuild
from lite.data.rounds import BATCH_ROOM, Ending, Ledger, Place, Plan, Reading, Uneven, from_readings, uneven_step
from lite.data.splits import datasets_differ, draws_from_all, knows_ranks, length_of, padding_sampler
from lite.data.workers import WorkerGenerators, iterates_plainly, reporting_parts
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.runtime.processes import guarded_workers
from lite.seed import borrowed_generators, random_state, set_random_state


class Batcher(BatchSampler):
    """What a loader's iterator takes each batch's indices from. Persistent workers keep it from pass to pass."""

    def __init__(self, dealer: Dealer) -> None:
        super().__init__(dealer, dealer.per_step, dealer.drops)
        self._dealer = dealer

    def __len__(self) -> int:
        return math.ceil(len(self._dealer) / self._dealer.per_step)

    def __iter__(self) -> Iterator[Any]:
        dealer = self._dealer
        deal = dealer.next_deal
        batches: Iterator[Any]
        if dealer.batches or dealer.unbatched:
            batches = iter(dealer)
        elif deal is not None and not deal.empty and (deal.window is not None or deal.avoids_fillers):
            batches = dealer.cut_batches(deal)
        else:
            batches = iter(BatchSampler(dealer, dealer.per_step, dealer.drops))
        if deal is None:
            return batches
        if deal.key is not None:
            return self._with_keys(batches, deal, deal.key)
        return chain.from_iterable(deal.feed(own) for own in [batches])  # `feed` may be set after `iter`

    def _with_keys(self, batches: Iterator[Any], deal: Deal, key: int) -> Iterator[Keyed]:
        for step, indices in enumerate(batches):
            size = 1 if self._dealer.unbatched else len(indices)
            yield Keyed(indices, sample_keys(key, self._dealer.place(deal, step), size))


class IndexedReader:
    """Opens passes over a loader that has a sampler."""

    def __init__(self, loader: DataLoader[Any], job: Job, replace_sampler: bool, shard: bool | None) -> None:
        self.job = job
        self.loader = loader
        #: Whether the run that was saved had started its persistent workers.
        self._wake_workers = False
        #: The generators of persistent workers come from the last pass that trained, or else from a checkpoint.
        self._training: Callable[[], IndexedPass | None] = _nothing
        self._saved_workers: dict[str, Any] | None = None
        has_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
        #: The loader's attribute that the dealer takes over.
        self._slot = "batch_sampler" if has_batch_sampler else "sampler"
        source = getattr(loader, self._slot)
        self.order = Order(loader, source)
        self.dealer = Dealer(self.order, job, loader)
        self.findings = Findings() if job.reproducible else None
        self.split = _requested_split(source, replace_sampler, shard)
        if self.split in (Split.BY_LITE, Split.UNDECIDED):
            check_rebuildable(loader)  # on one process too, so that it shows before the run on a cluster
        if job.cluster.world_size == 1 or not job.in_step:
            self.split = Split.NONE
        if self.split in (Split.BY_LITE, Split.UNDECIDED):
            self._start_dealing()
        self.dealer.keeps_a_part = self.split is Split.BY_SCRIPT

    def _start_dealing(self) -> None:
        self.dealer.deals = True
        self.loader = rebuild(self.loader, self._slot, self.dealer)
        if self.loader.num_workers and not self.loader.in_order:
            self.loader.in_order = True
            self.job.say_once("`in_order=False` is ignored, since a dealt batch is known by its place in the order.")

    def __len__(self) -> int:
        self._follow_batch_size()
        return len(self.loader)

    @property
    def dataset_length(self) -> int | None:
        return length_of(self.loader.dataset)

    @property
    def communicates(self) -> bool:
        """Whether all ranks open each pass together. A DistributedSampler's ranks are equally long by themselves."""
        if self.split is Split.BY_SCRIPT:
            return padding_sampler(self.order.source) is None
        return self.split is not Split.NONE

    def between_passes(self) -> dict[str, Any]:
        """With the global generators, this decides the next pass."""
        return {
            "order": self.order.snapshot(),
            "workers_running": workers_are_running(self.loader),
            "workers": self._workers_between_passes(),
        }

    def note_training(self, current: Pass) -> None:
        if isinstance(current, IndexedPass):
            self._training = weakref.ref(current)

    def _workers_between_passes(self) -> dict[str, Any] | None:
        training = self._training()
        if training is None or training.workers is None or not self.loader.persistent_workers:
            return self._saved_workers
        return training.workers.after(training.trained, starts_epoch=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_training": _nothing}

    def restore(self, state: dict[str, Any]) -> None:
        self.order.restore(state["order"])
        self._wake_workers = state["workers_running"]
        self._saved_workers = state.get("workers")
        self._training = _nothing

    def restore_generators(self, position: dict[str, Any]) -> None:
        """Other loaders may share them, and use them before this one goes on."""
        self.order.set_generators(position["generators"])

    def check_resumable(self, position: dict[str, Any]) -> None:
        if position["split"] or self.split is Split.BY_SCRIPT:
            if position["shards"] != self.job.mesh.data_count:
                raise MisconfigurationException(
                    f"The loader's data was split by the script for {position['shards']} process(es), so the rest of "
                    f"its epoch cannot be shared among {self.job.mesh.data_count}. Resume on the same count."
                )
        elif position.get("batches") != self.dealer.batches or position.get("length") != self.dataset_length:
            raise MisconfigurationException(
                f"The loader was saved in mid-epoch with {position.get('length')} samples and has "
                f"{self.dataset_length} now, or another kind of sampler. Use the same data, or leave the loader out of "
                "the state."
            )

    def sample_count(self) -> int:
        """The number of samples in a pass, over all ranks. Raises TypeError where only the pass can tell."""
        source = self.order.source
        if self.loader.batch_size is None:  # only a BatchSampler says how many samples its batches hold
            source = getattr(source, "sampler", None)
        return len(source) * (self.job.mesh.data_count if self.dealer.keeps_a_part else 1)

    def open(self, number: int, position: dict[str, Any] | None, request: Request) -> Pass:
        """Pass `number`, from its start or from a saved position."""
        self._follow_batch_size()
        evaluates = not torch.is_grad_enabled()
        deal = Deal(window=request.samples, avoids_fillers=self.dealer.deals and evaluates)
        deal.compares = self.split is Split.UNDECIDED and self._compare_datasets(position)
        if position is not None:
            position = position | {"generators": self.order.generators()}
            self.restore(position["start"])
            deal.skip, samples = self._used(position)
            deal.drained = position["drained"]
            deal.ledger = Ledger(deal.skip, samples)
        deal.key = None if request.key is None else request.key.key
        self.order.advance(number if request.key is None else request.key.epoch)
        self._start_workers_as_saved(deal.key)
        workers = None
        if self.loader.num_workers and deal.key is None:
            saved = None if evaluates else self._workers_between_passes()
            layout = [self.loader.num_workers, self.job.mesh.data_index, self.job.mesh.data_count]
            workers = WorkerGenerators(layout, saved if position is None else position.get("workers"))
            deal.feed = workers.feed if iterates_plainly(self.loader) else iter
        return IndexedPass(self, deal, position, workers)

    def _used(self, position: dict[str, Any]) -> tuple[int, int]:
        """How many units lie before a position and, for a batch sampler, how many samples."""
        source = self.order.source
        units = position["units"]
        if not self.dealer.batches or type(source) is not BatchSampler:
            return units, position.get("samples", units * BATCH_ROOM)
        samples = position.get("samples", units * source.batch_size)
        units, rest = divmod(samples, source.batch_size)  # its batch size may have changed with the process count
        if rest and samples < len(source.sampler):  # type: ignore[arg-type]
            raise MisconfigurationException(
                f"The loader was saved after {samples} samples, which batches of {source.batch_size} cannot skip "
                "exactly. Keep the BatchSampler's batch size, or give the DataLoader a `batch_size` instead."
            )
        return units + bool(rest), samples

    def iterate(self, deal: Deal) -> Iterator[Any]:
        """A new iterator of the loader, which draws from the dealer."""
        with self.dealing(deal):
            return iter(self.loader)

    @contextmanager
    def dealing(self, deal: Deal) -> Iterator[None]:
        """Let the loader draw from the dealer. A loader that was not rebuilt only borrows it."""
        loader = self.loader
        borrowed: dict[str, Any] = {}
        if type(loader.batch_sampler) is BatchSampler and loader.batch_size is not None:
            borrowed["batch_sampler"] = Batcher(self.dealer)
        elif loader.batch_size is None:
            borrowed[self._slot] = (
                Batcher(self.dealer) if deal.key is not None or iterates_plainly(loader) else self.dealer
            )
        if self.findings is not None:
            borrowed |= seeded_parts(loader, self.findings)
        elif loader.num_workers:
            borrowed |= reporting_parts(loader, self.job.mesh.data_index)
        self.dealer.next_deal = deal
        self.order.key = deal.key
        try:
            with (
                workers_owned_by(loader, self.dealer),
                replaced_attributes(loader, borrowed),
                guarded_workers(),
                nullcontext() if deal.key is None else borrowed_generators(deal.key),
            ):
                yield
        finally:
            self.dealer.next_deal = None

    def take_as_split(self) -> None:
        self.split = Split.BY_SCRIPT
        self.dealer.deals = False
        self.dealer.keeps_a_part = True
        self.job.say_once(
            "the ranks have different samples, so the data is taken as already split. Pass `shard=False` to "
            "`setup_dataloaders`, and `len(loader)` is right before the first epoch too. If the data is not split, "
            "pass `shard=True`."
        )

    def _compare_datasets(self, position: dict[str, Any] | None) -> bool:
        """Decide who splits the data. True if that is left to a comparison of what the samplers draw."""
        was_split = position is not None and position["split"]
        if was_split or datasets_differ(self.loader, self.job):
            self.take_as_split()
            return False
        if position is not None or draws_from_all(self.order.source, self.job):
            self.split = Split.BY_LITE
            return False
        return True

    def _start_workers_as_saved(self, key: int | None) -> None:
        """Workers draw a seed when they start. In the run that was saved they were running already."""
        if self._wake_workers and self.loader.persistent_workers and not workers_are_running(self.loader):
            generators = self.order.generators()
            with borrowed_generators():
                self.iterate(Deal(empty=True, key=key))
            self.order.set_generators(generators)

    def _follow_batch_size(self) -> None:
        """A script that grows its batches does so on the loader's BatchSampler."""
        batching = self.loader.batch_sampler
        if self.loader.batch_size is not None and type(batching) is BatchSampler:
            self.dealer.per_step = batching.batch_size
            self.dealer.drops = batching.drop_last


def _nothing() -> None:
    pass


def _requested_split(sampler: Any, replace_sampler: bool, shard: bool | None) -> Split:
    splits_itself = knows_ranks(sampler)
    if shard and (splits_itself or not replace_sampler):
        raise MisconfigurationException(
            "`shard=True` contradicts a sampler that splits the data itself, and `replace_sampler=False`. "
            "Leave `shard` out."
        )
    if splits_itself or shard is False:
        return Split.BY_SCRIPT
    if not replace_sampler:
        return Split.NONE
    return Split.BY_LITE if shard else Split.UNDECIDED


class IndexedPass(Pass):
    """A loader draws random numbers at two moments: at `iter`, and at the first `next`.

    The generators are noted at both. A resumed pass draws its order again under them, and skips without loading.
    """

    def __init__(
        self, reader: IndexedReader, deal: Deal, position: dict[str, Any] | None, workers: WorkerGenerators | None
    ) -> None:
        super().__init__()
        self.workers = workers
        self._reader = reader
        self._deal = deal
        self._start = reader.between_passes()
        self._at_first_next: dict[str, Any] | None = None
        #: Whether the rounds are a batch sampler's, and whether the script's sampler makes the ranks equally long.
        self._has_ledger = False
        self._is_padded = False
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
        if reader.split is Split.BY_SCRIPT and reader.communicates:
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
        padding = padding_sampler(source) if reader.split is Split.BY_SCRIPT else None
        self.interleaved = padding is not None or (reader.dealer.deals and reader.loader.batch_size is not None)
        self.in_step = reader.split is not Split.NONE or reader.job.cluster.world_size == 1
        self.drops = reader.dealer.drops
        self._has_ledger = reader.dealer.batches and self._deal.started
        self.guessed = reader.dealer.unbatched or not (self._deal.started or hasattr(source, "__len__"))
        self.guessed |= reader.dealer.batches and not self._has_ledger
        self._is_padded = padding is not None
        if padding is not None:
            skipped = self._deal.skip * (1 if padding is source else source.batch_size)
            self.limit = len(padding.dataset) - skipped * padding.num_replicas  # type: ignore[arg-type]
            if len(range(padding.rank, self.limit, padding.num_replicas)) < len(padding) - skipped:
                self.padded_length = len(padding) - skipped

    def is_filler(self, step: int) -> bool:
        if not self._reader.dealer.deals:
            return super().is_filler(step)
        if self._has_ledger:
            return self._deal.ledger.is_filler(step)
        return self._deal.started and not self._deal.plan.positions(step, self._deal.plan.own_turn)

    def size(self, step: int) -> int:
        if self.guessed:
            return super().size(step)
        if super().is_filler(step):
            return self.filler_size
        if self._has_ledger:
            return self._deal.ledger.size(step)
        return len(self._deal.plan.own_batch(step))

    def round_total(self, step: int) -> int | None:
        reader = self._reader
        if self.guessed or not self._deal.started:
            return None
        if self._is_padded:
            return self.size(step) * reader.job.mesh.data_count
        if not reader.dealer.deals:
            return self.size(step) if reader.job.loop_channel.size == 1 else None
        if self._has_ledger:
            return self._deal.ledger.total(step)
        start, stop = self._deal.plan.bounds(step)
        return stop - start

    def uneven(self, step: int) -> Uneven | None:
        dealer = self._reader.dealer
        plan = self._deal.plan
        if not dealer.deals or not self._deal.started:
            return self.latest_uneven
        if self._has_ledger:
            return self._deal.ledger.uneven(step)
        if dealer.unbatched and plan.bounds(step)[1] == plan.end:
            return self._last_of_ready_batches(step) if self.trained else plan.uneven(step)
        if dealer.unbatched and step and self.size(step) != self.size(step - 1):
            return uneven_step([1] * plan.turns, plan.own_turn, doubtful=True)
        is_full = plan.first + (step + 2) * plan.round_size <= plan.end  # the usual step, far from the end
        return None if is_full else plan.uneven(step)

    def ending(self) -> Ending | None:
        if self._reader.dealer.deals:
            return self._reader.dealer.ending(self._deal, self.handed)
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
        if self._reader.split is Split.BY_SCRIPT and not self._is_padded:
            # The ranks' own positions may differ, but they count the same steps.
            return Place(self._deal.skip // dealer.per_step + step, place.start, place.stride)
        return place

    def limits(self) -> list[str]:
        reader = self._reader
        limits = [finding.value for finding in reader.findings or ()]
        if self.handed > 1:
            return limits
        if (reader.split is Split.BY_SCRIPT and not self._is_padded) or (not self.in_step and self.grad_enabled):
            limits.append(SPLIT_BY_SCRIPT)
        if self.limit is not None and self.limit % reader.job.mesh.data_count:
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
            "split": reader.split is Split.BY_SCRIPT,
            "shards": reader.job.mesh.data_count,
        }
        if reader.dealer.batches and (self._has_ledger or not steps):
            position["samples"] = self._deal.ledger.samples_before[steps]
        if self.workers is not None:
            position["workers"] = self.workers.after(steps)
        if not self._drawn_at_iter:
            position["first_next"] = self._at_first_next
        return position
