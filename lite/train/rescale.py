"""Who weights a loss, and by how much, in a step in which the ranks' batches differ in size.

Each refusal here comes in a loop's first steps, and only if the loop has such a step or may have one.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.backward import around_backward, autograd_clock, before_collectives, computed_since
from lite.adapters.tensors import in_backward
from lite.data.uneven import BatchTracker, Exchange, Source
from lite.errors import MisconfigurationException
from lite.handles import graph_nodes
from lite.nested import walk
from lite.runtime.job import Job

#: For so many steps of a loop, the values of the script's collectives are looked at. That may wait for a GPU.
FIRST_STEPS = 4
_USE_WINDOWS = (
    "Loop over `lite.accumulate(...)`, with `weight=` where a loss is no mean over samples, or give the loader "
    "`drop_last=True`. `lite.backward(loss, rescale=False)` leaves a loss as it is."
)


class Rescaler:
    """Gives a loss outside `accumulate` its share, and notices that the script may have done so itself."""

    def __init__(self, job: Job, tracker: BatchTracker) -> None:
        self._job = job
        self._tracker = tracker
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: What the script has done since its last step that only makes sense if it weights its own loss.
        self.sign_of_weighting: str | None = None

    def add_model(self, module: nn.Module) -> None:
        self._modules.add(module)
        self._tracker.ended = None
        if not self._job.reproducible:  # which normalizes over all ranks
            kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LazyBatchNorm1d, nn.LazyBatchNorm2d)
            self._tracker.batch_norms.update(layer for layer in module.modules() if isinstance(layer, kinds))

    @property
    def is_training(self) -> bool:
        """False where a backward serves something else, such as a saliency map."""
        has_stepped = any(source.stepped for source in self._tracker.in_use)
        return has_stepped or any(module.training for module in self._modules)

    def factor(self, loss: Tensor, rescale: bool | None) -> float | None:
        """For a `backward` outside a window. None leaves the loss as it is."""
        tracker = self._tracker
        sources = tracker.in_use
        if not sources:
            if tracker.ended is not None and (tracker.ended.stepped or not tracker.ended.updates):
                raise self._refusal("the loop over the loader is over, as with `list(loader)` or `itertools.cycle`")
            return None
        uneven = next((source.uneven for source in sources if source.uneven is not None), None)
        is_early = any(source.updates <= FIRST_STEPS for source in sources)
        if uneven is None and not (is_early and any(_may_be_uneven(source) for source in sources)):
            return None
        if any(source.first_batches > 1 for source in sources):
            raise self._refusal("the loop reads ahead, or takes several batches for one `backward`")
        if len(sources) > 1 and self._shares_differ(sources, rescale):
            raise self._refusal("it follows batches of several loaders, whose shares differ")
        if rescale is None:
            self.refuse_own_weighting(loss, is_early)
        if uneven is not None and uneven.doubtful and rescale is None:
            raise self._refusal(
                "the loader does not collate them, and their first dimension may not count samples",
                "With `rescale=True` each batch counts equally. ",
            )
        return None if uneven is None or uneven.factor == 1 else uneven.factor

    def _shares_differ(self, sources: list[Source], rescale: bool | None) -> bool:
        """Whether they do in this step or, for loaders that are read side by side, at the shortest one's end."""
        if len({source.uneven and source.uneven.pattern for source in sources}) > 1:
            return True
        if sources != self._tracker.previously_in_use:
            return False
        endings = [(one.ending.steps_left - one.batches, one.ending.pattern) for one in sources if one.ending]
        if len(endings) < len(sources):
            return rescale is None
        shortest = min(steps for steps, _ in endings)
        return len({pattern if steps == shortest else None for steps, pattern in endings}) > 1

    def _refusal(self, reason: str, advice: str = "") -> MisconfigurationException:
        return MisconfigurationException(
            f"The ranks' batches differ in size in some steps, or may do so, but on rank "
            f"{self._job.cluster.global_rank} Lite cannot tell how much this loss counts: {reason}. "
            f"{advice}{_USE_WINDOWS}"
        )

    def note_exchange(self, data: Any, is_sum: bool) -> None:
        """The script calls a collective, perhaps to learn the number that it divides its loss by."""
        exchanges = self._tracker.exchanges
        exchanges.append(Exchange(data, is_sum, autograd_clock()))
        del exchanges[:-16]  # a script without a loader never clears them

    def refuse_own_weighting(self, loss: Tensor, is_early: bool) -> None:
        """A loss that was complete before a collective cannot depend on it, so logging the loss is no sign."""
        sign = self.sign_of_weighting
        for data, is_sum, clock in self._tracker.exchanges:
            if (is_early or is_sum) and computed_since(loss, clock) and _may_be_a_count(data, is_sum):
                sign = "the ranks exchanged a count or a sum before it was computed"
        if sign is not None:
            raise MisconfigurationException(
                f"On rank {self._job.cluster.global_rank}, the script may have weighted this loss itself: {sign}. "
                "If it has, call `lite.backward(loss, rescale=False)`. If the loss is a mean over its own batch, pass "
                "`rescale=True`, and Lite gives it its share. `forward_backward` always takes such a mean: give "
                "`accumulate` a `weight=`, and count for your logs after the call."
            )


def _may_be_uneven(source: Source) -> bool:
    return source.was_uneven or source.ending is None or source.ending.pattern is not None


def _may_be_a_count(data: Any, is_sum: bool) -> bool:
    """A single number that is summed, or whole. A mean of losses or accuracies is neither."""
    for _, leaf in walk(data):
        if not isinstance(leaf, (int, float, Tensor)):
            continue
        values = torch.as_tensor(leaf)
        if values.dtype == torch.bool or values.numel() not in ((1, 2) if is_sum else (1,)):
            continue
        if is_sum or not values.is_floating_point() or bool((values > 1) & (values == values.round())):
            return True
    return False


def scaled(loss: Tensor, factor: float) -> Tensor:
    if factor == 1.0:
        return loss
    wide = loss.float() if loss.itemsize < 4 else loss  # half precision cannot hold the loss scale
    return wide * factor


@contextmanager
def without_nan(loss: Tensor) -> Iterator[None]:
    """For a batch of weight 0, whose mean may be 0/0. Its backward still has to run, to keep the ranks in step."""

    def clean(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(
            gradient if gradient is None or gradient.is_sparse else gradient.nan_to_num(0, 0, 0)
            for gradient in gradients
        )

    hooks = [node.register_prehook(clean) for node in graph_nodes(loss)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


class PlainCalls:
    """The patch through which `loss.backward()` counts as `lite.backward(loss)`, and torch's collectives as Lite's.

    Args:
        weigh: Is told of a backward, and returns the factor for its loss, if there is one.
        note_exchange: Is told of a collective.
    """

    def __init__(self, weigh: Callable[[Tensor], float | None], note_exchange: Callable[[Any, bool], None]) -> None:
        self._weigh = weigh
        self._note_exchange = note_exchange
        #: Set while Lite or an engine runs a backward of its own.
        self.paused = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        training_thread = threading.current_thread()

        def note_exchange(data: Any, is_sum: bool) -> None:
            if threading.current_thread() is training_thread:  # a save in the background has collectives of its own
                self._note_exchange(data, is_sum)

        with around_backward(self._backward), before_collectives(note_exchange):
            yield

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        losses = list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]
        is_the_scripts = losses and isinstance(losses[0], Tensor) and not (self.paused or in_backward())
        factor = self._weigh(losses[0]) if is_the_scripts else None
        if factor is None:
            backward(tensors, *args, **kwargs)
            return
        with torch.enable_grad():
            losses = [loss * factor for loss in losses]
        with without_nan(losses[0]) if factor == 0 else nullcontext():
            backward(losses, *args, **kwargs)
