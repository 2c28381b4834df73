"""The wrapper that `setup_dataloaders` returns."""

import operator
import os
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lite.data.gather import gather_results
from lite.data.indexed import IndexedReader
from lite.data.loops import OpenLoops
from lite.data.moving import Mover, can_be_read_early, mover_for
from lite.data.passes import END, STEP, Pass, Request, Split
from lite.data.position import Position
from lite.data.regrouped import RegroupedPass
from lite.data.shard_generators import ShardGenerators, compare_generators
from lite.data.streams import StreamReader
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.seed import changed_generators, generators_checksum, pl_worker_init_function, random_state, set_random_state

HandOut = Callable[[Pass, Mover | None], Iterator[Any]]
#: For how many batches a loader looks whether loading draws random numbers.
_WATCHED_BATCHES = 3


class LiteDataLoader:
    """Gives this rank its share of each batch, on its device. The original's attributes stay readable.

    `setup_dataloaders` makes it, and describes the arguments.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        job: Job,
        loops: OpenLoops,
        replace_sampler: bool,
        move_to_device: bool,
        shard: bool | None,
    ) -> None:
        if shard not in (None, True, False):
            raise MisconfigurationException(f"`shard={shard!r}` must be True, False or None.")
        self._job = job
        self._loops = loops
        self._moves = move_to_device
        self._can_be_read_early = can_be_read_early(loader)
        reader_class = StreamReader if isinstance(loader.dataset, IterableDataset) else IndexedReader
        self._reader = reader_class(loader, job, replace_sampler, shard)
        self._position = Position(self._reader, job, loops, on_all_ranks=replace_sampler)
        #: The pass that `is_filler` and `gather` are about.
        self._pass: Pass | None = None
        self._watched_batches = 0
        self._loading_draws = False
        #: Is shown the next pass's batches before they leave the host. The progress bar sets it.
        self._onlooker: Callable[[Any], None] | None = None
        self._seed_workers()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}

    @property
    def epoch(self) -> int:
        """The number of passes that have run to their end."""
        return self._position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._position.epoch = epoch

    @property
    def device(self) -> torch.device | None:
        """Where batches are moved to; None with `move_to_device=False`."""
        return self._job.device if self._moves else None

    @property
    def is_filler(self) -> bool:
        """Whether the current batch only keeps this rank in step with the others, and must not count."""
        current = self._pass
        if current is None:
            return False
        self._loops.tracker.repeating = None
        current = current.as_handed_out
        return not current.has_ended and current.handed > 0 and current.is_filler(current.handed - 1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_reader" not in vars(self):
            raise AttributeError(name)
        return getattr(self._reader.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:  # the loader is what reads a setting such as `collate_fn`
            setattr(self._reader.loader, name, value)

    def __len__(self) -> int:
        return len(self._reader)

    def __iter__(self) -> Iterator[Any]:
        return self._run(self._batches, Request())

    def gather(self, results: Any) -> Any:
        """All ranks' per-sample results in the global order, each once and without fillers. Every rank calls this.

        Args:
            results: Inside the loop, the current batch's results; after it, the whole pass's. A tensor, an array, a
                list with one item per sample, or dicts and tuples of those.
        """
        if self._pass is None:
            raise MisconfigurationException("`loader.gather` joins the results of a pass. Iterate the loader first.")
        self._loops.tracker.repeating = None
        self._loops.tracker.has_overlooked_padding = False
        return gather_results(results, self._pass.as_handed_out, self._job)

    def state_dict(self) -> dict[str, Any]:
        """This rank's position in the data, as of the last backward or optimizer step. It never communicates."""
        return self._position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position, so that training continues with the next batch. An evaluation still gets all data.

        Args:
            state: What `state_dict` returned.
        """
        self._position.load_state_dict(state)

    def _run(
        self, hand_out: HandOut, request: Request, reopens: bool = False, after_load: bool = False
    ) -> Iterator[Any]:
        """Open a pass now, and return an iterator over what `hand_out` makes of it: batches or windows.

        A plain loader draws its workers' seed at `iter`, not at the first `next`. `zip` shows the difference.
        """
        items = self._one_pass(hand_out, request, reopens)
        current = next(items)
        current.iterator = weakref.ref(items)
        current.follows_load = after_load
        return items

    def _one_pass(self, hand_out: HandOut, request: Request, reopens: bool) -> Iterator[Any]:
        with self._loops.fetching():
            current = self._open(request, reopens)
        mover = mover_for(self._job.device) if self._moves else None
        ran_out = False
        shard = None
        try:
            yield current  # to `_run`. From here on, dropping the iterator closes the pass
            if not current.outdated:
                if mover is not None and self._can_be_read_early and not current.is_uncollated:
                    current.batches = mover.looking_ahead(current.batches)  # beneath all that counts batches
                with self._loops.fetching():
                    shard = self._begin(current)
                items = hand_out(current, mover)
                watch = self._job.ending.watch_pass
                yield from items if watch is None else watch(self, items, current.in_step)
                ran_out = not current.outdated
        finally:
            if mover is not None:
                mover.close()
            self._loops.close(current, ran_out)
            # A loop that takes each batch from a new pass has yet to train on this one's.
            if not ran_out and not (current.is_waiting and self._position.progress.use.mixes_passes):
                self._leave(current, shard)
            if not ran_out and self._pass is current:
                self._give_way(current)
        if current.outdated:  # the script took its iterator before it loaded
            yield from self._run(hand_out, request, after_load=True)
        elif self._position.is_empty_peek(current):
            yield from self._run(hand_out, request, reopens=True)
        else:
            current.exhausted = True
            self._loops.after_last_batch(partial(self._end, current, shard))

    def _end(self, current: Pass, shard: ShardGenerators | None) -> None:
        self._position.end(current)
        if shard is not None and current is self._position.progress.training:
            shard.end_training()
        elif shard is not None:
            self._leave(current, shard)
            current.visit.seen = random_state(self._job.device)

    def _leave(self, current: Pass, shard: ShardGenerators | None) -> None:
        """The generators are common between passes, but not while another loop goes on."""
        if shard is not None and not self._loops.is_beside_a_loop(current):
            shard.leave()

    def _give_way(self, peek: Pass) -> None:
        """After a peek from inside a loop, `gather` is about that loop. An iterator kept after a peek is no loop."""
        for outer in reversed(self._loops.passes):
            is_loop = outer.handed > 1 or outer.handed == peek.handed == 1
            if is_loop and outer.visit.loader is peek.visit.loader:
                self._pass = outer
                return

    def _batches(self, current: Pass, mover: Mover | None) -> Iterator[Any]:
        loops = self._loops
        has_peers = self._job.cluster.world_size > 1
        batches = current.batches
        onlooker, self._onlooker = self._onlooker, None
        while True:
            if loops.listeners:
                with loops.fetching():
                    batch = next(batches, END)
            else:
                batch = next(batches, END)
            if batch is END:
                return
            if onlooker is not None:
                onlooker(batch)
            if mover is not None:
                batch = mover.move(batch)
            step = current.handed
            current.handed = step + 1
            if has_peers:
                loops.tracker.hand_out(current, batch, self._job)
            if self._pass is not current:  # the loop's body has run over this loader too
                self._pass = current
            if loops.listeners:
                loops.announce(current, current.identity(batch, step, step))
            yield batch
            if current.outdated:
                return

    def _open(self, request: Request, reopens: bool) -> Pass:
        """What happens at `iter`."""
        self._loops.catch_up()
        self._seed_workers()
        if self._shares_samples:
            self._adopt_generators()
        current = self._position.open(request, reopens)
        if request.lengths is not None and current.is_uncollated:
            current.regrouped = RegroupedPass(request.lengths, self._reader.loader, self._job)
        return current

    def _begin(self, current: Pass) -> ShardGenerators | None:
        """What happens at the first `next`."""
        job = self._job
        self._pass = current
        self._position.before_first_batch(current)
        if self._shares_samples:
            self._adopt_generators()
        shard = None
        if job.mesh.data_count > 1 and self._reader.split is not Split.NONE and not job.reproducible:
            seeds = self._loops.generators.shards
            reports = compare_generators(job, seeds, not current.is_resumed) if self._reader.communicates else None
            shard = ShardGenerators(job, seeds, current, reports)
        loads_here = shard is not None and current.feed_through(shard.feed)
        current.begin()
        batches = current.batches
        if shard is not None:
            batches = shard.loaded(batches, loads_here)
        if self._shares_samples:
            batches = self._loaded_alike(batches)
        if job.reproducible:
            batches = self._naming_limits(current, batches)
        current.batches = self._following(current, batches, shard)
        return shard

    def _following(self, current: Pass, batches: Iterator[Any], shard: ShardGenerators | None) -> Iterator[Any]:
        """The same batches, each announced to the job before it is read. A steady training step needs no notice."""
        loops = self._loops
        generators = loops.generators
        batch = next(batches, END)
        generators.after_first_batch(current.visit, loops.is_inside_step(current))
        while batch is not END:
            yield batch
            if not current.trained or loops.last_read is not current.visit or generators.is_watching:
                loops.note_read(self._position.progress, current)
                if shard is not None:
                    shard.separate()  # another pass may have ended meanwhile
            if current.trained and (self._loading_draws or self._watched_batches < _WATCHED_BATCHES):
                batch = self._load_watched(batches)
            else:
                batch = next(batches, END)

    def _load_watched(self, batches: Iterator[Any]) -> Any:
        """A batch comes again if a save precedes its update, and must then be augmented alike."""
        generators = self._loops.generators
        before = random_state(generators.device)
        batch = next(batches, END)
        if not self._loading_draws:
            self._watched_batches += 1
            self._loading_draws = bool(changed_generators(before, random_state(generators.device)))
        if self._loading_draws and batch is not END and generators.before_loading is None:
            generators.before_loading = before
        return batch

    def _naming_limits(self, current: Pass, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            for limit in current.limits():
                self._job.say_once(f"despite `reproducible=True`, {limit}.")
            yield batch

    @property
    def _shares_samples(self) -> bool:
        """Whether other ranks load the same samples, under generators that no key keeps alike."""
        return self._job.in_step and not self._job.reproducible and len(self._job.mesh.same_data_ranks) > 1

    def _loaded_alike(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            yield batch
            self._adopt_generators()

    def _adopt_generators(self) -> None:
        """Ranks that share a sample must augment it alike, but their generators drift apart on unequal tiles."""
        mesh = self._job.mesh
        leader, *followers = mesh.same_data_ranks
        is_leader = mesh.rank == leader
        digest = hash((mesh.data_index, *generators_checksum()))
        # Where nothing has drifted, each leader's term cancels its followers', and no state has to travel.
        term = digest * len(followers) if is_leader else -digest
        if self._job.channel.reduce(STEP, term, operator.add) != 0:
            set_random_state(self._job.channel.meet(STEP, random_state() if is_leader else None)[leader])

    def _seed_workers(self) -> None:
        loader = self._reader.loader
        is_ours = getattr(loader.worker_init_fn, "func", None) is pl_worker_init_function
        is_wanted = loader.worker_init_fn is None and os.environ.get("PL_SEED_WORKERS") == "1"
        if not (is_ours or is_wanted):
            return
        # Ranks that must see the same samples need the same random numbers.
        if isinstance(self._reader, StreamReader) and self._reader.is_read_alike:
            rank = 0
        elif self._job.in_step:
            rank = self._job.mesh.data_index
        else:
            rank = self._job.cluster.global_rank
        loader.worker_init_fn = partial(pl_worker_init_function, rank=rank)
