"""Which batches the script is working on, and whether they are fillers or differ in size between the ranks."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lite.data.passes import Pass
from lite.data.rounds import Ending, Uneven
from lite.errors import MisconfigurationException
from lite.integrations import torchmetrics
from lite.nested import walk
from lite.runtime.job import Job


@dataclass(eq=False)
class Source:
    """A pass over a loader, as the updates see it. An update is a backward or an optimizer step."""

    #: What was known at its first batch, and how many it has handed out.
    ending: Ending | None
    batches: int = 0
    #: How its latest batch counts, if the ranks' differ, and whether any of its steps has been uneven.
    uneven: Uneven | None = None
    was_uneven: bool = False
    #: How many batches it has handed out with gradients on since the last update.
    new_batches: int = 0
    #: How many updates have found new batches, and how many the first one found.
    updates: int = 0
    first_batches: int = 0
    #: Whether an optimizer has stepped on one of its batches.
    stepped: bool = False


class Exchange(NamedTuple):
    """A collective that the script has called."""

    data: Any
    is_sum: bool
    #: Autograd's clock at the time.
    clock: int


class BatchTracker:
    """One per LightningLite. Loaders tell it of each batch, if the job has several ranks."""

    def __init__(self) -> None:
        self._sources: dict[Pass, Source] = {}
        #: The sources of the batches that the latest update has trained on, and of those before.
        self.in_use: list[Source] = []
        self.previously_in_use: list[Source] = []
        #: The last pass, if it had an uneven step and is over. The script may have kept its batches.
        self.ended: Source | None = None
        #: The script's collectives since it got its latest batch.
        self.exchanges: list[Exchange] = []
        #: The layers that normalize over this rank's batch alone.
        self.batch_norms: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: For each open pass or window, whether its batch is a filler. The one that has handed out last comes last.
        self._is_filler: dict[object, bool] = {}
        self._filler_tensors = WeakIdKeyDictionary()
        #: The pass that has given this rank a filler, until the script trains, or shows that it knows of fillers.
        self.unknown_filler: weakref.ref[Pass] | None = None

    def hand_out(self, current: Pass, batch: Any, job: Job) -> None:
        """A loader gives the script its latest batch."""
        step = current.handed - 1
        is_filler = current.is_filler(step)
        self.set_filler(current, is_filler, job)
        if is_filler:
            self.unknown_filler = weakref.ref(current)
            self._filler_tensors.update((leaf, True) for _, leaf in walk(batch) if isinstance(leaf, Tensor))
        uneven = current.uneven(step) if job.mesh.data_count > 1 else None
        if not torch.is_grad_enabled():
            return
        if current not in self._sources:
            self._sources[current] = Source(current.ending())
        source = self._sources[current]
        source.batches += 1
        source.new_batches += 1
        source.uneven = uneven
        source.was_uneven |= uneven is not None
        self.ended = None
        self.exchanges.clear()

    def close(self, current: Pass) -> None:
        """The script's loop over a pass is over."""
        self.forget_filler(current)
        source = self._sources.pop(current, None)
        if source is None:
            return
        self.in_use = [other for other in self.in_use if other is not source]
        if current.handed == source.new_batches == 1 and not self._sources:  # as after `next(iter(loader))`
            self.in_use = [source]
        elif source.was_uneven:
            source.stepped = False
            self.ended = source

    def note_update(self, is_step: bool = False) -> None:
        """The script trains, on the batches that were handed out since it last did."""
        self.unknown_filler = None
        fresh = [source for source in list(self._sources.values()) if source.new_batches]
        if fresh:
            self.previously_in_use = self.in_use
            self.in_use = fresh
        for source in fresh:
            source.first_batches = source.first_batches or source.new_batches
            source.new_batches = 0
            source.updates += 1
        if is_step:
            self.exchanges.clear()
            for source in self.in_use if self.ended is None else [*self.in_use, self.ended]:
                source.stepped = True

    def needs_pairs(self) -> bool:
        """Whether a batch of one sample would fail: it has no statistics."""
        return any(layer.training or layer.running_mean is None for layer in self.batch_norms)

    # Fillers

    def set_filler(self, owner: object, is_filler: bool, job: Job) -> None:
        """The script gets a batch from a pass or a window."""
        torchmetrics.integrate(job)
        self._is_filler.pop(owner, None)
        self._is_filler[owner] = is_filler
        self._tell_metrics(is_filler)

    def forget_filler(self, owner: object) -> None:
        """The script is back at the batch of the loop around this one, if there is one."""
        if self._is_filler.pop(owner, None) is not None:
            self._tell_metrics(next(reversed(self._is_filler.values()), False))

    def forget_read_ahead(self) -> None:
        """`accumulate` has read a window. What loaders have handed out for it is not yet the script's."""
        self._is_filler.clear()
        self._tell_metrics(False)
        self.unknown_filler = None
        self.exchanges.clear()

    def _tell_metrics(self, is_filler: bool) -> None:
        if torchmetrics.set_filler(is_filler):
            self.unknown_filler = None

    def holds_filler(self, batch: Any) -> bool:
        """Whether a batch has a filler's tensors, which the script may have kept and brought to `accumulate`."""
        if not self._filler_tensors:
            return False
        return any(isinstance(leaf, Tensor) and leaf in self._filler_tensors for _, leaf in walk(batch))

    def check_filler_is_known(self, job: Job, is_reduction: bool) -> None:
        """Called when the script puts the ranks' results together, other than on the way to a backward."""
        if self.unknown_filler is None or self.unknown_filler() in self._sources:
            return
        self.unknown_filler = None
        message = (
            f"The last pass over a loader had too few samples left for all ranks, so rank {job.cluster.global_rank} "
            "got a filler, a repeated sample, and the script's own metrics count it twice. Leave a batch out while "
            "`loader.is_filler` is true, or collect the results with `loader.gather`, or use torchmetrics."
        )
        if is_reduction:
            raise MisconfigurationException(message)
        job.notes.say_once(message)  # a gather may be of anything
