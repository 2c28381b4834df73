"""Passes over an IterableDataset, and how the ranks share them."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lite.data.keys import mixed
from lite.data.overlap import Overlap
from lite.data.passes import END, SPLIT_BY_SCRIPT, STEP, Pass, Request, Split
from lite.data.rounds import BATCH_ROOM, Ending, Ledger, Place, Reading, from_readings, in_rounds
from lite.data.splits import unclear_split
from lite.data.stream_seeking import Collated, SeekableStream
from lite.data.stream_state import Landmark, Trail, fingerprint, own_state, state_keeper
from lite.data.uncollated import refuse_own_iteration
from lite.errors import CollectiveError, MisconfigurationException
from lite.integrations.datasets import shuffle_states
from lite.nested import attributes
from lite.runtime.job import Job
from lite.seed import CommonGenerators, PrivateGenerators, RandomState, borrowed_generators, random_state

#: How many batches a position may lie behind the latest read.
_REMEMBERED_READS = 256


class StreamReader(SeekableStream):
    """Opens passes over a stream. To deal one out, every rank reads all of it and keeps the batches of its turn."""

    def __init__(self, loader: DataLoader[Any], job: Job, replace_sampler: bool, shard: bool | None) -> None:
        super().__init__(loader, job)
        self.shard = shard
        if job.cluster.world_size == 1 or not job.in_step or (shard is None and not replace_sampler):
            self.split = Split.NONE
        elif shard is None:
            self.split = Split.UNDECIDED
            self.may_overlap.fill_(True)
        else:
            self.split = Split.BY_LITE if shard else Split.BY_SCRIPT

    def __len__(self) -> int:
        if self.split is not Split.BY_LITE:
            return len(self.loader)
        rounds = len(self.loader) / self.job.mesh.data_count
        return math.floor(rounds) if self.loader.drop_last else math.ceil(rounds)

    @property
    def communicates(self) -> bool:
        """Whether all ranks open each pass together."""
        return self.split is not Split.NONE

    @property
    def is_read_alike(self) -> bool:
        """Whether all ranks' workers need the same random numbers."""
        return bool(self.shard) or (self.job.reproducible and not self.is_split)

    def between_passes(self) -> dict[str, Any]:
        """With the global generators, this decides the next pass."""
        split_for = self.job.mesh.data_count if self.is_split else None
        return {
            "order": self.snapshot(),
            "stream": own_state(self.loader),
            "at_end": self.at_end,
            "split_for": split_for,
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if self.split is Split.UNDECIDED and state.get("split_for") == self.job.mesh.data_count:
            self.split = Split.BY_SCRIPT

    def restore_generators(self, position: dict[str, Any]) -> None:
        """Other loaders may share them, and use them before this one goes on."""
        self.order.set_generators(position["now"]["order"]["generators"])

    def check_resumable(self, position: dict[str, Any]) -> None:
        if "read" not in position:
            raise MisconfigurationException("The saved loader had a map-style dataset, and this one has a stream.")
        if position["split"]:
            self.require_same_count(position)
        if position["now"]["stream"] is None:
            self._check_replayable(position)

    def sample_count(self) -> int:
        """The number of samples in a pass, over all ranks. Raises TypeError where only the pass can tell."""
        shares = self.job.mesh.data_count if self.is_split else 1
        return len(self.loader.dataset) * shares  # type: ignore[arg-type]

    def open(self, number: int, position: dict[str, Any] | None, request: Request) -> Pass:
        """A pass from the stream's start, or from a saved position."""
        self.keeps_samples = request.lengths is not None
        if self.keeps_samples and not self.counts:
            raise refuse_own_iteration(self.loader)
        self._take_antidote()
        if position is not None and self.split is Split.UNDECIDED:
            if position["split"]:
                self.split = Split.BY_SCRIPT
            elif position["shards"] > 1 and position["read"]:
                self.split = Split.BY_LITE
        may_split_itself = self.split in (Split.UNDECIDED, Split.BY_SCRIPT)
        collates_alike = not (self.loader.num_workers or self.keeps_samples or self.job.reproducible)
        may_draw = self.loader.batch_size is not None and self.loader.collate_fn is not default_collate
        self.collating_shard = self.job.mesh.data_index if may_split_itself and collates_alike and may_draw else 0
        return StreamPass(self, position, request)

    def decide_split(self, first: list[Collated], own_generators: dict[str, Any]) -> None:
        """Compare the ranks' first batches, if any. The stream is split if they differ, and not by chance."""
        mark = fingerprint(first[0].batch) if first else b""
        workers_drew = bool(first) and first[0].drew and not self.is_read_alike
        generators = self.job.mesh.data_index if workers_drew else -1, fingerprint(own_generators)
        replies = self.job.channel.meet(STEP, (mark, generators, tuple(shuffle_states(self.loader.dataset))))
        marks, chances, shuffles = map(set, zip(*replies, strict=True))
        if None in marks:
            raise unclear_split("The stream's batches cannot be pickled and compared")
        if len(shuffles) > 1:
            raise unclear_split("The ranks shuffle their streams under different seeds")
        if len(marks) > 1 and len(chances) > 1:
            raise unclear_split("The ranks' streams differ, but they or their workers also have generators that differ")
        if len(marks) > 1:
            self.split = Split.BY_SCRIPT
            self.job.say_once(
                "the stream starts with different batches on the ranks, so it is taken as already split "
                "(`shard=False`). Unless you pass that, Lite stops the run if the ranks turn out to share samples."
            )
        elif first:
            self.split = Split.BY_LITE
            self.counter.shard = 0
            self.job.say_once(
                "the stream starts with the same batch on every rank, so its batches are dealt out (`shard=True`)."
            )


class StreamPass(Pass):
    """One pass over a stream. A resumed one finds its place at the first `next`."""

    def __init__(self, reader: StreamReader, position: dict[str, Any] | None, request: Request) -> None:
        super().__init__()
        self.key = request.key
        self.drops = reader.loader.drop_last
        self.guessed = not reader.counts or reader.loader.batch_size is None
        self._samples = request.samples
        self.is_uncollated = request.lengths is not None
        #: The rounds of a stream that is dealt out.
        self._ledger = Ledger()
        self._reader = reader
        self._saved = position
        self._trail = Trail(start=Landmark(0, reader.state_at_start()))
        #: The order's state and the global generators at `iter`, and the generators at the first `next`.
        self._start = reader.snapshot()
        self._random = random_state()
        self._at_first_next: RandomState | None = None
        #: How many batches have been read since the stream's start, and how many of them before this pass.
        self._read = 0
        self._skipped = 0
        self._ended = False
        self._overlap = Overlap()
        #: For a stream that is dealt out, which has to shuffle alike on all ranks, and with `reproducible=True`.
        self._common: CommonGenerators | None = None
        #: Their state before each of the latest reads, since a batch that no update has followed is read again.
        self._common_before: dict[int, RandomState] = {}
        self._earlier = None if position is None else position.get("earlier")
        if position is not None:
            reader.pass_lengths.append(0)
            self._take_over(position)
            return
        if self.key is not None:
            self._common = self._keyed_generators(self.key.key)
        elif reader.split in (Split.BY_LITE, Split.UNDECIDED):
            self._common = CommonGenerators(self._rank_zeros_generators())
        if self._common is not None:
            self._random = self._common.state
        with nullcontext() if self._common is None else self._common.in_use():
            self._earlier = reader.earlier_passes()
            reader.pass_lengths.append(0)
            self.batches = reader.from_start()

    def _take_over(self, position: dict[str, Any]) -> None:
        self._start = position["start"]
        self._random = position["random"]
        self._at_first_next = position.get("first_next")
        batch_size = self._reader.loader.batch_size or 1
        self._read = self._skipped = position["read"] * position["batch_size"] // batch_size
        self._trail = Trail.from_saved(position.get("trail") if position["batch_size"] == batch_size else None)

    def begin(self) -> None:
        reader = self._reader
        batches = self.batches
        if self._saved is not None:
            reader.keeps_samples = self.is_uncollated
            with borrowed_generators():
                batches = reader.from_position(self._saved, self._read)
        if self._at_first_next is None and not self._read:
            self._at_first_next = random_state() if self._common is None else self._common.state
        batches = self._reading(batches)
        saved_common = (self._saved or {}).get("common")
        if self.key is not None:
            if saved_common is not None:
                self._common = PrivateGenerators(saved_common)
            self._common = self._common or self._keyed_generators(self.key.key)
            batches = _read_under(self._common, batches)
        if reader.split is Split.UNDECIDED:
            first = list(self._in_common(islice(batches, 1)))
            reader.decide_split(first, self._start["generators"])
            batches = chain(first, batches)
        if reader.split is Split.BY_LITE:
            reader.may_overlap.fill_(False)
            self._common = self._common or CommonGenerators(saved_common or self._rank_zeros_generators())
            batches = self._taking_turns(batches)
        elif self.key is None:
            # It may shuffle as it goes and keep every Nth sample, so it must not see the shard's own generator.
            shuffles_alike = reader.is_split and not reader.loader.num_workers
            self._common = CommonGenerators(saved_common or random_state()) if shuffles_alike else None
            batches = self._in_common(batches)
        self.batches = self._noting_sizes(batches)
        if reader.is_split:
            self.batches = self.in_lockstep(self.batches, reader.job)
            if reader.may_overlap:
                self.batches = self._refusing_overlap(self.batches)

    def _in_common(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches, read under any generators that the ranks share. With a key, they are already."""
        return batches if self._common is None or self.key is not None else _read_under(self._common, batches)

    def _noting_sizes(self, batches: Iterator[Collated]) -> Iterator[Any]:
        for collated in batches:
            self._sizes.append(collated.size)
            self._overlap.add(collated.marks)
            if self.is_uncollated:
                yield collated.uncollated
            elif collated.own_batch is not None and self._reader.is_split:
                yield collated.own_batch
            else:
                yield collated.batch

    def _refusing_overlap(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Streams that differ may be shuffles of the same samples, each under its rank's own seed."""
        reader = self._reader
        for step, batch in enumerate(batches, 1):
            if step.bit_count() == 1:
                self._overlap.refuse_if_shared(reader.job)
            yield batch
        self._overlap.refuse_if_shared(reader.job)
        if self._saved is None:
            reader.may_overlap.fill_(False)

    def reading(self, batch: Any, step: int) -> Reading:
        """A loader subclass has batched an unknown number of samples. In a class of its own, the arrays show that."""
        is_batched = self._reader.loader.batch_size is not None
        return super().reading((attributes(batch) or batch) if self.guessed and is_batched else batch, step)

    def size(self, step: int) -> int:
        return self.filler_size if super().is_filler(step) else self._sizes[step]

    def _keyed_generators(self, key: int) -> CommonGenerators:
        return PrivateGenerators.seeded(mixed(key, self._reader.job.mesh.data_index if self._reader.is_split else 0))

    def _rank_zeros_generators(self) -> RandomState:
        return self._reader.job.channel.broadcast(STEP, random_state())

    def _reading(self, batches: Iterator[Any]) -> Iterator[Collated]:
        reader = self._reader
        reader.at_end = False
        if self.grad_enabled or state_keeper(reader.loader) is not None:
            batches = self._trail.marking(batches, reader.loader, self._read)
        own_number = len(reader.pass_lengths) - 1
        for collated in batches:
            self._read += 1
            reader.pass_lengths[own_number] = self._read
            yield collated
            if self._common is not None:
                self._common_before[self._read] = self._common.state
                self._common_before.pop(self._read - _REMEMBERED_READS, None)
        reader.pass_lengths[own_number] += 1
        self._ended = reader.at_end = True

    def _taking_turns(self, batches: Iterator[Any]) -> Iterator[Any]:
        mesh = self._reader.job.mesh
        rounds = self._in_common(in_rounds(batches, mesh.data_count, self._samples, lambda collated: collated.size))
        drops_rounds = self.drops and self._samples is None
        for step in count():
            one_round, sizes = next(rounds, ([], []))
            self._check_same_round(one_round, step)
            if not one_round or (len(one_round) < mesh.data_count and drops_rounds):
                return
            self._ledger.add(sizes, mesh.data_index, mesh.data_count)
            if self.guessed:
                readings: list[Reading | None] = [self.reading(collated.batch, step) for collated in one_round]
                self.latest_uneven = from_readings(readings + [None] * (mesh.data_count - len(sizes)), mesh.data_index)
            else:
                self.latest_uneven = self._ledger.uneven(step)
            yield one_round[min(mesh.data_index, len(one_round) - 1)]

    def _check_same_round(self, one_round: list[Any], step: int) -> None:
        """Where only the first batch spoke for dealing, later ones are compared too, at growing intervals."""
        compares = self._reader.shard is None and step & (step - 1) == 0 and bool(one_round)
        mark = fingerprint(one_round[-1].batch) if compares else None
        replies = self._reader.job.channel.meet(STEP, (len(one_round), mark))
        counts = [length for length, _ in replies]
        if len(set(counts)) > 1:
            raise CollectiveError(
                f"The stream is dealt out, but its length differs between the ranks (after {step} steps they read "
                f"{counts} more batches). If each rank has a stream of its own, pass `shard=False`."
            )
        if len(set(replies)) > 1:
            raise CollectiveError(
                f"The ranks' streams began alike but differ at step {step}, so dealing them out may lose samples. Pass "
                "`shard=False` to `setup_dataloaders` if each rank has its own samples, and `shard=True` if only "
                "their random augmentation differs."
            )

    def is_filler(self, step: int) -> bool:
        return self._ledger.is_filler(step) if self._ledger else super().is_filler(step)

    def ending(self) -> Ending | None:
        return Ending() if self._reader.split is Split.BY_LITE and self.drops else super().ending()

    def place(self, step: int) -> Place:
        reader = self._reader
        mesh = reader.job.mesh
        room = reader.loader.batch_size or BATCH_ROOM
        start = (self._skipped + self._batches_before(step)) * room
        if self._ledger:
            return Place(start, start + mesh.data_index * room)
        if reader.is_split:
            return Place(start, start).among(mesh.data_index, mesh.data_count)
        return Place(start, start)

    def _batches_before(self, step: int) -> int:
        return self._ledger.batches_before[step] if self._ledger else step

    def limits(self) -> list[str]:
        reader = self._reader
        limits = []
        if reader.is_split or (not self.in_step and self.grad_enabled):
            limits.append(SPLIT_BY_SCRIPT)
        if reader.loader.num_workers:
            limits.append(
                "a stream that workers read has an order and random numbers that depend on how many they are. Keep "
                "`num_workers` and `batch_size` the same, or use `num_workers=0`"
            )
        return limits

    def expected_size(self, step: int) -> int | None:
        return self._reader.loader.batch_size

    def position(self, steps: int) -> dict[str, Any]:
        reader = self._reader
        if self._saved is not None and self._read == self._skipped and not self.handed:
            return self._saved
        reader.require_repeatable()
        read = min(self._read, self._skipped + self._batches_before(steps))
        now = reader.between_passes()
        if read < self._read or not read:  # the stream's own state is ahead of the script, or from the pass before
            now["stream"] = None
        return {
            "start": self._start,
            "random": self._random,
            "earlier": self._earlier,
            "first_next": self._at_first_next,
            "common": None if self._common is None else self._common_before.get(read, self._common.state),
            "now": now,
            "trail": self._trail.saved(),
            "read": read,
            "ended": self._ended and read == self._read,
            "batch_size": reader.loader.batch_size or 1,
            "split": reader.is_split,
            "shards": reader.job.mesh.data_count,
        }


def _read_under(generators: CommonGenerators, batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with generators.in_use():
            batch = next(batches, END)
        if batch is END:
            return
        yield batch
