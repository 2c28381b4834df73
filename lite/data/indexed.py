"""Opening passes over a map-style dataset."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from lite.adapters.data import replaced_attributes, workers_are_running, workers_owned_by
from lite.data.augmentation import Findings, seeded_parts
from lite.data.batcher import Batcher
from lite.data.dealer import Deal, Dealer
from lite.data.indexed_pass import IndexedPass
from lite.data.order import Order
from lite.data.passes import Pass, Request, Split
from lite.data.rebuild import check_rebuildable, rebuild
from lite.data.rounds import BATCH_ROOM, Ledger
from lite.data.splits import datasets_differ, draws_from_all, knows_ranks, length_of, padding_sampler
from lite.data.workers import WorkerGenerators, iterates_plainly, reporting_parts
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.runtime.processes import guarded_workers
from lite.seed import borrowed_generators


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
        deal.needs_pairs = request.needs_pairs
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
