"""One pass over an IterableDataset."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any

from lite.data.keys import mixed
from lite.data.passes import END, SPLIT_BY_SCRIPT, STEP, Pass, Request, Split
from lite.data.rounds import BATCH_ROOM, Ending, Ledger, Place, Reading, from_readings, in_rounds
from lite.data.stream_state import Trail, fingerprint, state_keeper
from lite.errors import CollectiveError
from lite.seed import CommonGenerators, PrivateGenerators, borrowed_generators, random_state

if TYPE_CHECKING:
    from lite.data.streams import Collated, StreamReader


class StreamPass(Pass):
    """One pass over a stream. A resumed one finds its place at the first `next`."""

    def __init__(self, reader: "StreamReader", trail: Trail, position: dict[str, Any] | None, request: Request) -> None:
        super().__init__()
        self.key = request.key
        self.drops = reader.loader.drop_last
        self.guessed = not reader.counts or reader.loader.batch_size is None
        self._samples = request.samples
        #: The rounds of a stream that is dealt out.
        self._ledger = Ledger()
        self._reader = reader
        self._saved = position
        self._trail = trail
        #: The order's state and the global generators at `iter`, and the generators at the first `next`.
        self._start = reader.snapshot()
        self._random = random_state()
        self._at_first_next: dict[str, Any] | None = None
        #: How many batches have been read since the stream's start, and how many of them before this pass.
        self._read = 0
        self._skipped = 0
        self._ended = False
        #: For a stream that is dealt out, which has to shuffle alike on all ranks, and with `reproducible=True`.
        self._common: CommonGenerators | None = None
        self._earlier = None if position is None else position.get("earlier")
        if position is not None:
            reader.pass_lengths.append(0)
            self._take_over(position)
            return
        if self.key is not None:
            self._common = self._keyed_generators(self.key.key)
        elif reader.split in (Split.BY_LITE, Split.UNDECIDED):
            self._common = self._rank_zeros_generators()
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
            with borrowed_generators():
                batches = reader.from_position(self._saved, self._read)
        if self._at_first_next is None and not self._read:
            self._at_first_next = random_state() if self._common is None else self._common.state
        batches = self._reading(batches)
        if self.key is not None:
            if self._saved is not None and self._saved.get("common") is not None:
                self._common = PrivateGenerators(self._saved["common"])
            self._common = self._common or self._keyed_generators(self.key.key)
            batches = _read_under(self._common, batches)
        if reader.split is Split.UNDECIDED:
            with self._common.in_use() if self._common is not None and self.key is None else nullcontext():
                first = list(islice(batches, 1))
            reader.decide_split(first, self._start["generators"])
            batches = chain(first, batches)
        if reader.split is not Split.BY_LITE and self.key is None:
            self._common = None
        self.in_step = reader.split is not Split.NONE or reader.job.cluster.world_size == 1
        if reader.split is Split.BY_LITE:
            if self._common is None and self._saved is not None and self._saved.get("common") is not None:
                self._common = CommonGenerators(self._saved["common"])
            self._common = self._common or self._rank_zeros_generators()
            self.batches = self._noting_sizes(self._taking_turns(batches, self._common))
        elif reader.split is Split.BY_SCRIPT:
            self.batches = self.in_lockstep(self._noting_sizes(batches), reader.job)
        else:
            self.batches = self._noting_sizes(batches)

    def _noting_sizes(self, batches: Iterator["Collated"]) -> Iterator[Any]:
        for batch, size, _ in batches:
            self._sizes.append(size)
            yield batch

    def size(self, step: int) -> int:
        return self.filler_size if super().is_filler(step) else self._sizes[step]

    def _keyed_generators(self, key: int) -> CommonGenerators:
        is_own = self._reader.split is Split.BY_SCRIPT
        return PrivateGenerators.seeded(mixed(key, self._reader.job.mesh.data_index if is_own else 0))

    def _rank_zeros_generators(self) -> CommonGenerators:
        return CommonGenerators(self._reader.job.channel.broadcast(STEP, random_state()))

    def _reading(self, batches: Iterator[Any]) -> Iterator["Collated"]:
        reader = self._reader
        reader.at_end = False
        if self.grad_enabled or state_keeper(reader.loader) is not None:
            batches = self._trail.marking(batches, reader.loader, self._read)
        own_number = len(reader.pass_lengths) - 1
        for batch in batches:
            self._read += 1
            reader.pass_lengths[own_number] = self._read
            yield reader.latest._replace(batch=batch)
        reader.pass_lengths[own_number] += 1
        self._ended = reader.at_end = True

    def _taking_turns(self, batches: Iterator[Any], common: CommonGenerators) -> Iterator[Any]:
        mesh = self._reader.job.mesh
        rounds = in_rounds(batches, mesh.data_count, self._samples, lambda collated: collated.size)
        drops_rounds = self.drops and self._samples is None
        for step in count():
            with common.in_use() if self.key is None else nullcontext():
                one_round, sizes = next(rounds, ([], []))
            self._check_same_round(one_round, step)
            if not one_round or (len(one_round) < mesh.data_count and drops_rounds):
                return
            self._ledger.add(sizes, mesh.data_index)
            readings: list[Reading | None] = [
                self.reading(batch, step) if self.guessed else Reading(size, 0) for batch, size, _ in one_round
            ]
            readings += [None] * (mesh.data_count - len(one_round))
            self.latest_uneven = from_readings(readings, mesh.data_index)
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
        if reader.split is Split.BY_SCRIPT:
            return Place(start, start).among(mesh.data_index, mesh.data_count)
        return Place(start, start)

    def _batches_before(self, step: int) -> int:
        return self._ledger.batches_before[step] if self._ledger else step

    def limits(self) -> list[str]:
        reader = self._reader
        limits = []
        if reader.split is Split.BY_SCRIPT or (not self.in_step and self.grad_enabled):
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
        read = min(self._read, self._skipped + self._batches_before(steps))
        now = reader.between_passes()
        if read < self._read or not read:  # the stream's own state is ahead of the script, or from the pass before
            now["stream"] = None
        return {
            "start": self._start,
            "random": self._random,
            "earlier": self._earlier,
            "first_next": self._at_first_next,
            "common": None if self._common is None else self._common.state,
            "now": now,
            "trail": self._trail.saved(),
            "read": read,
            "ended": self._ended and read == self._read,
            "batch_size": reader.loader.batch_size or 1,
            "split": reader.split is Split.BY_SCRIPT,
            "shards": reader.job.mesh.data_count,
        }


def _read_under(generators: CommonGenerators, batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with generators.in_use():
            batch = next(batches, END)
        if batch is END:
            return
        yield batch
