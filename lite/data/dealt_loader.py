"""A loader of a map-style dataset whose indices come from the dealer."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from lite.adapters.data import replaced_attributes, workers_owned_by
from lite.data.augmentation import Findings, Keyed, seeded_parts
from lite.data.dealer import Deal, Dealer
from lite.data.keys import sample_keys
from lite.data.lengths import Lengths
from lite.data.order import Order
from lite.data.passes import Split
from lite.data.reader import Reader
from lite.data.rebuild import check_rebuildable, rebuild
from lite.data.splits import knows_ranks, length_of, padding_sampler
from lite.data.uncollated import Uncollated
from lite.data.workers import iterates_plainly, reporting_parts
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.runtime.processes import guarded_workers
from lite.seed import borrowed_generators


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
        deal.unpadded = dealer.unpadded_plan(deal.skip) if deal.cuts_padding else None
        if deal.unpadded is not None:
            batches = dealer.without_padding(batches, deal.unpadded)
        if deal.uncollated and deal.lengths is not None and deal.lengths.function is None:
            batches = _noting_lengths(batches, deal.lengths, deal.lengths_ahead)
        if deal.key is not None:
            return self._with_keys(batches, deal, deal.key)
        return chain.from_iterable(deal.feed(own) for own in [batches])  # `feed` may be set after `iter`

    def _with_keys(self, batches: Iterator[Any], deal: Deal, key: int) -> Iterator[Keyed]:
        for step, indices in enumerate(batches):
            size = 1 if self._dealer.unbatched else len(indices)
            yield Keyed(indices, sample_keys(key, self._dealer.place(deal, step), size))


def _noting_lengths(batches: Iterator[Any], lengths: Lengths, noted: deque[np.ndarray]) -> Iterator[Any]:
    for indices in batches:
        noted.append(lengths.of_indices(indices))
        yield indices


class DealtLoader(Reader):
    """A loader that has a sampler, who splits its data, and how to get an iterator that follows a deal."""

    def __init__(self, loader: DataLoader[Any], job: Job, replace_sampler: bool, shard: bool | None) -> None:
        self.job = job
        self.loader = loader
        #: The loader's attribute that the dealer takes over.
        self._slot = "batch_sampler" if loader.batch_size is None and loader.batch_sampler is not None else "sampler"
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
            self.dealer.deals = True
            self.loader = rebuild(loader, self._slot, self.dealer)
            if self.loader.num_workers and not self.loader.in_order:
                self.loader.in_order = True
                job.say_once("`in_order=False` is ignored, since a dealt batch is known by its place in the order.")
        self.dealer.keeps_a_part = self.is_split
        #: Whether Lite may leave out what the script's DistributedSampler repeats.
        self.cuts_padding = replace_sampler and self.is_split

    @property
    def dataset_length(self) -> int | None:
        return length_of(self.loader.dataset)

    @property
    def communicates(self) -> bool:
        """Whether all ranks open each pass together. A DistributedSampler's ranks are equally long by themselves."""
        if self.is_split:
            return padding_sampler(self.order.source) is None
        return self.split is not Split.NONE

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
        if deal.uncollated:  # a batch is known by its place in the order
            borrowed |= {"collate_fn": Uncollated, "in_order": True}
        collate_fn = borrowed.get("collate_fn", loader.collate_fn)
        if self.findings is not None:
            borrowed |= seeded_parts(loader, collate_fn, self.findings)
        elif loader.num_workers:
            borrowed |= reporting_parts(loader, collate_fn, self.job.mesh.data_index)
        self.dealer.next_deal = deal
        self.order.key = deal.key
        try:
            with (
                workers_owned_by(loader, (self.dealer, deal.uncollated)),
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
