"""One pass over a loader, and keeping ranks with unequal data in step."""

import gc
import itertools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from lite.data.generators import LoaderUse, Visit
from lite.data.keys import PassKey, mixed, sample_keys
from lite.data.lengths import Lengths
from lite.data.listeners import BatchIdentity
from lite.data.rounds import Ending, Place, Reading, Uneven, from_readings
from lite.nested import count_samples, map_leaves
from lite.runtime.job import Job

#: What `next` returns in place of a batch when there is none left.
END: Any = object()
#: The names of the calls in which the ranks meet.
START = "iter(loader)"
STEP = "next(loader)"
SPLIT_BY_SCRIPT = (
    "the script splits the data itself, so a sample's place, and with it its random numbers, depend on the process "
    "count. Give `setup_dataloaders` all of the data"
)


class Split(Enum):
    """Who divides a loader's data among the ranks."""

    #: Lite: the ranks take turns in one common order.
    BY_LITE = auto()
    #: The script. Lite only keeps the ranks in step.
    BY_SCRIPT = auto()
    #: Nobody that Lite knows of, and the loader never communicates.
    NONE = auto()
    #: The first pass will show whether the script does.
    UNDECIDED = auto()


@dataclass(frozen=True)
class Request:
    """What the script asks of a new pass."""

    #: The number of samples in each window, for `accumulate(samples=)`.
    samples: int | None = None
    #: What to regroup each window by.
    lengths: Lengths | None = None
    #: With `reproducible=True`, what the pass's random numbers follow from.
    key: PassKey | None = None


class Pass:
    """The batches of one pass, and what is known about each. Steps count from where this process took it up."""

    #: Whether the ranks' samples alternate in the global order. Otherwise whole batches do.
    interleaved = False
    #: Whether `size` is a guess from the batch's shape.
    guessed = True
    #: How many samples this rank gets, if the last of them is a repeat by the script's own DistributedSampler.
    padded_length: int | None = None
    #: Whether the script has asked for that repeat, by `replace_sampler=False`.
    wants_padding = False
    #: Whether all ranks take its steps together.
    in_step = True
    #: Whether an incomplete last window of `accumulate(samples=)` is left out.
    drops = False
    #: Whether it loads `Uncollated` samples, which `regrouped` makes into batches.
    is_uncollated = False
    regrouped: "Pass | None" = None

    def __init__(self) -> None:
        self.batches: Iterator[Any] = iter(())
        #: Whether the script still holds its iterator, and whether that has run to its end.
        self.in_loop = True
        self.has_ended = False
        #: Which of its loader's passes this is.
        self.number = 0
        self.key: PassKey | None = None
        self.grad_enabled = torch.is_grad_enabled()
        #: How many batches the script has been given.
        self.handed = 0
        #: How many it had been given when it last trained on one. 0 for a pass that does not train.
        self.trained = 0
        #: The steps that `accumulate` has read ahead, and whether that has hit the end.
        self.window = range(0)
        self.exhausted = False
        #: Whether a load has moved the loader, so that this pass's iterator has to start again.
        self.outdated = False
        #: Its part in the job's random numbers.
        self.visit = Visit(LoaderUse(), self.grad_enabled)
        #: The first step at which this rank has only a filler.
        self.fillers_from: int | None = None
        self.filler_size = 0
        #: For the round that was read last: how its batches count, if they differ.
        self.latest_uneven: Uneven | None = None
        #: How `gather` has read the sequences among the results so far.
        self.result_forms: set[Any] = set()
        self._sizes = array("q")
        self._first_size = 0

        # The rest is what `Position` and `Progress` know about it.
        #: How many batches it had handed out at the last update, whether that used them or not.
        self.seen = 0
        #: Whether it has run to its end, or a pass that it is zipped with has.
        self.is_over = False
        #: Its place among the job's passes, the job's clock at its `iter` and first `next`, and the updates before it.
        self.serial = 0
        self.opened_at = 0
        self.first_read_at: int | None = None
        self.updates_at_open = 0
        #: Its place among its loader's passes with gradients on, if none of them had trained before it.
        self.early_index: int | None = None
        #: How many loads its loader had had, and whether the last made it take the place of an earlier pass.
        self.loads = 0
        self.follows_load = False
        #: Whether it goes on from a loaded position, and after how many steps; or gets a whole epoch instead.
        self.is_resumed = False
        self.steps_before = 0
        self.replaces_rest = False
        #: Whether an update was taken to use a newer pass over its loader in its place.
        self.passed_over = False
        #: For loops that read ahead or replay: how many batches its first update found, whether those were all of
        #: them, how many updates came after its end, and a weak reference to the script's iterator.
        self.first_batches = 0
        self.was_read_whole = False
        self.late_updates = 0
        self.iterator: Callable[[], Any] = lambda: None

    @property
    def as_handed_out(self) -> "Pass":
        """The pass whose steps are the batches that the script gets."""
        return self.regrouped or self

    @property
    def rounds_before(self) -> float:
        """How many batches of each rank lay before the position from which it resumed."""
        return self.steps_before

    @property
    def is_waiting(self) -> bool:
        """Whether it has handed out a batch that no update has followed."""
        return not self.is_over and max(self.handed, self.window.stop) > self.seen

    def is_cycled(self) -> bool:
        """`itertools.cycle` would show in the counts only after an epoch, so this looks who holds the iterator."""
        iterator = self.iterator()
        return iterator is not None and any(type(holder) is itertools.cycle for holder in gc.get_referrers(iterator))

    def begin(self) -> None:
        """Called at the first `next`, which is when a plain loader draws its order. Makes `batches` ready."""

    def close(self, ended: bool) -> None:
        """The loop is over. Letting go of the batches ends the workers, as it does for a plain loader."""
        self.in_loop = False
        self.has_ended = ended
        self.batches = iter(())
        if self.regrouped is not None:
            self.regrouped.close(ended)

    def feed_through(self, feed: Callable[[Iterator[Any]], Iterator[Any]]) -> bool:
        """Let each batch's indices pass through `feed` just before they load. False unless this process loads them."""
        return False

    def is_filler(self, step: int) -> bool:
        return self.fillers_from is not None and step >= self.fillers_from

    def ends_in_padding(self, step: int) -> bool:
        """Whether the batch's last sample is a repeat by the script's own DistributedSampler."""
        return self.padded_length is not None and step * self.size(0) + self.size(step) == self.padded_length

    def size(self, step: int) -> int:
        """The number of samples in this rank's batch, a filler's too."""
        return self._sizes[step]

    def real_size(self, step: int) -> int:
        """The number of samples that count in this rank's batch."""
        return 0 if self.is_filler(step) else self.size(step)

    def round_total(self, step: int) -> int | None:
        """The number of real samples over all ranks, if this rank knows it without asking."""
        return None

    def uneven(self, step: int) -> Uneven | None:
        """How the batches of the step that was just read count, if the ranks' differ in size."""
        return self.latest_uneven

    def ending(self) -> Ending | None:
        """What is known of its uneven steps beforehand. None if any step may be one."""
        return None if self.in_step else Ending()

    def reading(self, batch: Any, step: int) -> Reading:
        """The size of a batch that was just read. A guess is trusted unless it is larger than the first batch."""
        if not self.guessed:
            return Reading(self.size(step), 0)
        size = count_samples(batch)
        self._first_size = self._first_size or size
        return Reading(size, self._first_size if size <= self._first_size else None)

    def place(self, step: int) -> Place:
        """Where this rank's samples are in the order of one process."""
        return Place(step, step)

    def sort_keys(self, step: int) -> np.ndarray:
        """What sorts the batch's real samples into the global order. The ranks' order settles any ties."""
        size = self.real_size(step)
        return self.place(step).positions(size) if self.interleaved else np.full(size, step)

    def identity(self, batch: Any, step: int, first_step: int, regrouped: bool = False) -> BatchIdentity:
        """What listeners are told of a batch. `first_step` is that of its window, or else `step`."""
        size = self.size(step)
        keys = range(size) if self.key is None else sample_keys(self.key.key, self.place(step), size)
        step_key = first_step if self.key is None else mixed(self.key.key, self.place(first_step).round_start)
        return BatchIdentity(keys, step_key, self.is_filler(step), self.in_step, regrouped, batch)

    def limits(self) -> list[str]:
        """What keeps this pass from being the same on any number of processes and workers."""
        return []

    def expected_size(self, step: int) -> int | None:
        """What the loader's settings say of the batch's size, as a check on a guess."""
        return None if self.guessed else self.size(step)

    def part_sizes(self, step: int) -> list[int]:
        """For a batch made of several loaders' batches, the real samples in each. It is asked once for a step."""
        return []

    def position(self, steps: int) -> dict[str, Any]:
        """What it takes to go on after this many steps."""
        return {"exhausted": True}

    def counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches, whose sizes are noted."""
        for batch in batches:
            self._sizes.append(count_samples(batch))
            yield batch

    def in_lockstep(self, batches: Iterator[Any], job: Job) -> Iterator[Any]:
        """Go on, with a filler, for as long as any rank has a batch."""
        channel = job.loop_channel
        last = END
        last_size = None
        step = 0
        while True:
            batch = next(batches, END) if self.fillers_from is None else END
            reading = self.reading(batch, step) if batch is not END and channel.size > 1 else None
            # Nothing here names the rank, so that ranks with batches of one size send one message between them.
            replies = channel.meet(STEP, (batch is not END, batch is END and last is END, reading and tuple(reading)))
            suppliers = [rank for rank, (has_batch, *_) in enumerate(replies) if has_batch]
            if not suppliers:
                return
            if channel.size > 1:
                readings = [fields and Reading(*fields) for *_, fields in one_per_share(replies, job)]
                self.latest_uneven = from_readings(readings, job.mesh.data_index)
            if any(has_nothing for _, has_nothing, *_ in replies):  # a rank without any batch borrows its filler
                borrowed = channel.broadcast(STEP, batch, source=suppliers[0])
                if last is END:
                    last = borrowed
            if batch is not END:
                last = batch
                last_size = None if reading is None else reading.size
            elif self.fillers_from is None:
                self.fillers_from = step
                self.filler_size = last_size or replies[suppliers[0]][2][0]
                last = as_filler(last)
            step += 1
            yield last


def one_per_share(replies: list[Any], job: Job) -> list[Any]:
    """Of a meeting of the loop's ranks, one reply for each share of the data."""
    return replies if len(replies) == 1 else [replies[rank] for rank in job.mesh.data_leaders]


def counts_its_samples(job: Job) -> bool:
    """Whether this rank adds its samples to a sum over the loop's ranks. Those with the same samples count once."""
    return job.mesh.leads_data or not job.in_step


def as_filler(batch: Any) -> Any:
    """Fillers are known by their tensors' identity, so they must not share those with the batch that they repeat."""
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, batch)
