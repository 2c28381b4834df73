"""Which batches the script is working on, and whether they are fillers or differ in size between the ranks."""

import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lite.adapters.batch_norm import replaced_batch_norm
from lite.data.passes import Pass
from lite.data.rounds import Ending, Uneven
from lite.errors import MisconfigurationException
from lite.integrations import torchmetrics
from lite.nested import walk
from lite.runtime.job import Job


@dataclass(eq=False)
class Source:
    """A pass over a loader, as the updates see it. An update is a backward or an optimizer step."""

    #: What was known at its first batch, that batch's tensors, and how many batches it has handed out.
    ending: Ending | None
    first_tensors: list[weakref.ref[Tensor]]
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

    @property
    def may_be_uneven(self) -> bool:
        return self.was_uneven or self.ending is None or self.ending.pattern is not None

    @property
    def may_be_kept(self) -> bool:
        """False once the script has let go of its first batch, which a loop that replays batches never does."""
        return not self.first_tensors or any(tensor() is not None for tensor in self.first_tensors)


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
        #: The script's collectives since it got its latest batch, and its call of a model with `labels`.
        self.exchanges: list[Exchange] = []
        self.labelled_call: Any = None
        #: For each open pass or window, the step that the script is in. The one that has handed out last comes last.
        self._steps: dict[object, tuple[Pass, int]] = {}
        #: Whether the current batch has only repeated samples.
        self.is_filler = False
        #: The tensors of fillers, for as long as the script has them.
        self._filler_tensors = WeakIdKeyDictionary()
        #: The pass that has repeated samples on this rank, until the script shows that it knows of fillers.
        self.repeating: weakref.ref[Pass] | None = None
        #: Whether it had a filler, on which the script has neither trained nor updated a metric.
        self._is_overlooked = False
        #: Whether an evaluation has ended in a sample that the script's DistributedSampler repeats.
        self.has_overlooked_padding = False
        #: How many results, one per sample, the script has with the repeats: of the batch, and later of the pass.
        self.rows_with_repeats = 0
        #: What is patched for the sake of the current batch only.
        self._patches = ExitStack()
        self._job: Job | None = None

    def hand_out(self, current: Pass, batch: Any, job: Job) -> None:
        """A loader gives the script its latest batch."""
        step = current.handed - 1
        self.enter(current, current, step, job)
        is_filler = current.is_filler(step)
        if is_filler:
            self._filler_tensors.update(dict.fromkeys(_tensors(batch)))
        if is_filler or current.ends_in_padding(step):
            self.repeating = weakref.ref(current)
            self._is_overlooked = is_filler
            self.rows_with_repeats = current.size(step)
            self.has_overlooked_padding |= not (is_filler or current.wants_padding)
        elif torch.is_grad_enabled():
            self.repeating = None
        uneven = current.uneven(step) if job.mesh.data_count > 1 else None
        if not torch.is_grad_enabled():
            return
        self.has_overlooked_padding = False
        if current not in self._sources:
            self._sources[current] = Source(current.ending(), list(map(weakref.ref, _tensors(batch))))
        source = self._sources[current]
        source.batches += 1
        source.new_batches += 1
        source.uneven = uneven
        source.was_uneven |= uneven is not None
        self.ended = self.labelled_call = None
        self.forget_exchanges()

    def close(self, current: Pass) -> None:
        """The script's loop over a pass is over."""
        self.leave(current)
        if self._job is not None:
            self._job.batch_boundary.cross(goes_on=False)
        if self.repeating == weakref.ref(current):
            self._watch_late_updates(current)
        source = self._sources.pop(current, None)
        if source is None:
            return
        self.in_use = [other for other in self.in_use if other is not source]
        if current.handed == source.new_batches == 1 and not self._sources:  # as after `next(iter(loader))`
            self.in_use = [source]
        elif source.was_uneven:
            source.stepped = False
            self.ended = source

    def note_update(self, is_step: bool = False) -> list[Source]:
        """The script trains, on the batches that were handed out since it last did. Returns their sources."""
        self._is_overlooked = self.has_overlooked_padding = False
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
        return fresh

    def forget_exchanges(self) -> None:
        self.exchanges.clear()

    def has_cycled_pass(self) -> bool:
        return any(current.is_cycled() for current in list(self._sources))

    # The current batch

    def enter(self, owner: object, current: Pass, step: int, job: Job) -> None:
        """The script gets a batch from `owner`, a pass or a window."""
        self._job = job
        job.batch_boundary.cross(goes_on=True)
        torchmetrics.integrate(job)
        job.patches.hold(self._own_patches)
        self._steps.pop(owner, None)
        self._steps[owner] = current, step
        self._follow_batch()

    def leave(self, owner: object) -> None:
        """The script is back at the batch of the loop around this one, if there is one."""
        if self._steps.pop(owner, None) is not None:
            self._follow_batch()

    def forget_read_ahead(self) -> None:
        """`accumulate` has read a window. What loaders have handed out for it is not yet the script's."""
        self._steps.clear()
        self._follow_batch()
        self.repeating = None
        self.forget_exchanges()

    def _own_patches(self) -> ExitStack:
        return self._patches

    def _follow_batch(self) -> None:
        self._patches.close()
        is_repeat = False
        if self._steps and self._job is not None:
            current, step = next(reversed(self._steps.values()))
            size = current.size(step)
            is_repeat = current.is_filler(step)
            # Where all batches are single samples, BatchNorm is left to raise. A reproducible one uses all ranks'.
            if size == 1 and (is_repeat or step == 0 or current.size(step - 1) > 1) and not self._job.reproducible:
                self._patches.enter_context(replaced_batch_norm(_taking_a_lone_sample))
            if current.ends_in_padding(step):
                is_repeat |= size == 1
                self._patches.enter_context(torchmetrics.Trimming(size, size - 1))
        self.is_filler = is_repeat
        if torchmetrics.set_filler(is_repeat):
            self._is_overlooked = False

    # Repeated samples in the script's results

    def _watch_late_updates(self, current: Pass) -> None:
        """A metric may get the whole pass's results after the loop, or its last batch from a prefetcher."""
        steps = range(current.handed)
        seen = self.rows_with_repeats = sum(map(current.size, steps))
        real = sum(current.real_size(step) - current.ends_in_padding(step) for step in steps)
        repeating = self.repeating

        def check(saw_repeat: bool) -> None:
            if self.repeating is repeating and (saw_repeat or self._is_overlooked):
                self.report_filler(refuses=True)

        self._patches.enter_context(torchmetrics.Trimming(seen, real, check))

    def holds_filler(self, batch: Any) -> bool:
        """Whether a batch has a filler's tensors, which the script may have kept and brought to `accumulate`."""
        return bool(self._filler_tensors) and any(tensor in self._filler_tensors for tensor in _tensors(batch))

    @property
    def has_overlooked_filler(self) -> bool:
        """False inside a loop that may yet train on it."""
        return self.repeating is not None and self._is_overlooked and self.repeating() not in self._sources

    def report_padding(self, refuses: bool) -> None:
        self._report(
            "a sample that the script's `DistributedSampler` repeats as padding, and a sum over the ranks counts it "
            "twice. Leave the sampler out, or collect the results with `loader.gather`. To keep the padding, pass "
            "`replace_sampler=False` to `setup_dataloaders`.",
            refuses,
        )

    def report_filler(self, refuses: bool) -> None:
        self._report(
            "a filler, a repeated sample, and the script's metrics count it twice. Leave a batch out while "
            "`loader.is_filler` is true, or collect the results with `loader.gather`, or update torchmetrics inside a "
            "loop that does not read ahead.",
            refuses,
        )

    def _report(self, repeat: str, refuses: bool) -> None:
        assert self._job is not None
        rank = self._job.cluster.global_rank
        message = f"The last pass over a loader had too few samples left for all ranks, so rank {rank} got {repeat}"
        if refuses:
            self.repeating = None
            self.has_overlooked_padding = False
            raise MisconfigurationException(message)
        self._job.notes.say_once(message)


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for _, leaf in walk(batch) if isinstance(leaf, Tensor)]


def _taking_a_lone_sample(batch_norm: Any) -> Any:
    return update_wrapper(partial(_lone_batch_norm, batch_norm), batch_norm)  # the compiler reads its name


def _lone_batch_norm(
    original: Any, input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, *args: Any, **kwargs: Any
) -> Any:
    """`F.batch_norm` on a rank that is left with one sample. That has no statistics, so the running ones serve."""
    if input.numel() != input.size(1):
        return original(input, running_mean, running_var, *args, **kwargs)
    if not torch.compiler.is_compiling():  # which cannot catch the error, and never traces a SyncBatchNorm's call
        with suppress(ValueError):  # a SyncBatchNorm has the other ranks' samples too, and raises none
            return original(input, running_mean, running_var, *args, **kwargs)
    if running_mean is None or running_var is None:  # the sample is its own mean
        return original(torch.cat([input, input]), None, None, *args, **kwargs)[:1]
    options = dict(zip(("weight", "bias", "training", "momentum", "eps"), args, strict=False)) | kwargs
    # The backward needs these statistics, and a later forward may change them.
    return original(input, running_mean.clone(), running_var.clone(), **options | {"training": False})
