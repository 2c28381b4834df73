"""Opening a map-style dataset at its start or at a saved position."""

from typing import Any

import torch
from torch.utils.data import BatchSampler

from lite.adapters.data import workers_are_running
from lite.data.dealer import Deal
from lite.data.dealt_loader import DealtLoader
from lite.data.indexed_pass import IndexedPass
from lite.data.lengths import Lengths
from lite.data.passes import Pass, Request, Split
from lite.data.rounds import BATCH_ROOM, Ledger, Plan
from lite.data.splits import datasets_differ, draws_from_all
from lite.data.uncollated import refuse_own_iteration
from lite.data.workers import WorkerGenerators, iterates_plainly
from lite.errors import MisconfigurationException
from lite.seed import borrowed_generators


class IndexedReader(DealtLoader):
    """Opens passes over a loader that has a sampler."""

    #: Whether the run that was saved had started its persistent workers.
    _wake_workers = False
    #: The generators of persistent workers come from the last pass that trained, or else from a checkpoint.
    _workers: dict[str, Any] | None = None

    def __len__(self) -> int:
        self._follow_batch_size()
        plan = self._shortened_plan()
        return len(self.loader) if plan is None else plan.steps(drops=True)

    def _shortened_plan(self) -> Plan | None:
        """Under `drop_last`, a last round that only the script's DistributedSampler has filled is dropped too."""
        return self.dealer.unpadded_plan() if self.cuts_padding and self.dealer.drops_batches else None

    def between_passes(self) -> dict[str, Any]:
        """With the global generators, this decides the next pass."""
        return {
            "order": self.order.snapshot(),
            "workers_running": workers_are_running(self.loader),
            "workers": self._workers,
        }

    def note_training(self, current: Pass) -> None:
        if isinstance(current, IndexedPass) and current.workers is not None and self.loader.persistent_workers:
            self._workers = current.workers.after(current.trained, starts_epoch=True)

    def restore(self, state: dict[str, Any]) -> None:
        self.order.restore(state["order"])
        self._wake_workers = state["workers_running"]
        self._workers = state.get("workers")

    def restore_generators(self, position: dict[str, Any]) -> None:
        """Other loaders may share them, and use them before this one goes on."""
        self.order.set_generators(position["generators"])

    def check_resumable(self, position: dict[str, Any]) -> None:
        if position["split"] or self.is_split:
            self.require_same_count(position)
        elif position.get("batches") != self.dealer.batches or position.get("length") != self.dataset_length:
            raise MisconfigurationException(
                f"The loader was saved in mid-epoch with {position.get('length')} samples and has "
                f"{self.dataset_length} now, or another kind of sampler. Use the same data, or leave the loader out of "
                "the state."
            )

    def sample_count(self) -> int:
        """The number of samples in a pass, over all ranks. Raises TypeError where only the pass can tell."""
        source = self.order.source
        plan = self._shortened_plan()
        if plan is not None:
            return int(plan.end)
        if self.loader.batch_size is None:  # only a BatchSampler says how many samples its batches hold
            source = getattr(source, "sampler", None)
        return len(source) * (self.job.mesh.data_count if self.dealer.keeps_a_part else 1)

    def open(self, number: int, position: dict[str, Any] | None, request: Request) -> Pass:
        """Pass `number`, from its start or from a saved position."""
        self._follow_batch_size()
        evaluates = not torch.is_grad_enabled()
        deal = Deal(window=request.samples, avoids_fillers=self.dealer.deals and evaluates)
        # An evaluation keeps its padding, since scripts gather its results in equal sizes.
        deal.cuts_padding = self.cuts_padding and (not evaluates or self.dealer.drops_batches)
        deal.cuts_padding |= self.is_split and self.dealer.unbatched  # the repeat is a whole filler
        deal.compares = self.split is Split.UNDECIDED and self._compare_datasets(position)
        self._plan_regrouping(deal, request.lengths)
        if position is not None:
            position = position | {"generators": self.order.generators()}
            self.restore(position["start"])
            deal.skip, samples = self._used(position)
            deal.drained = position["drained"]
            deal.ledger = Ledger(deal.skip, samples)
        deal.key = None if request.key is None else request.key.key
        self.order.advance(number if request.key is None else request.key.epoch)
        self._start_workers_as_saved(deal)
        workers = None
        if self.loader.num_workers and deal.key is None:
            saved = None if evaluates else self._workers
            layout = [self.loader.num_workers, self.job.mesh.data_index, self.job.mesh.data_count]
            workers = WorkerGenerators(layout, saved if position is None else position.get("workers"))
            deal.feed = workers.feed if iterates_plainly(self.loader) else iter
        return IndexedPass(self, deal, self.between_passes(), position, workers)

    def _plan_regrouping(self, deal: Deal, lengths: Lengths | None) -> None:
        """The dealer regroups a window before it loads, if it knows all lengths and all ranks' samples."""
        if lengths is None:
            return
        knows_window = (self.dealer.deals and lengths.across_ranks) or self.job.loop_channel.size == 1
        deal.lengths = lengths
        deal.uncollated = lengths.function is not None or self.dealer.batches or not knows_window
        if deal.uncollated and not iterates_plainly(self.loader):
            raise refuse_own_iteration(self.loader)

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

    def _start_workers_as_saved(self, deal: Deal) -> None:
        """Workers draw a seed when they start. In the run that was saved they were running already."""
        if self._wake_workers and self.loader.persistent_workers and not workers_are_running(self.loader):
            generators = self.order.generators()
            with borrowed_generators():
                self.iterate(Deal(empty=True, key=deal.key, uncollated=deal.uncollated))
            self.order.set_generators(generators)

    def _follow_batch_size(self) -> None:
        """A script that grows its batches does so on the loader's BatchSampler."""
        batching = self.loader.batch_sampler
        if self.loader.batch_size is not None and type(batching) is BatchSampler:
            self.dealer.per_step = batching.batch_size
            self.dealer.drops = batching.drop_last
