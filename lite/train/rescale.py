"""Who weights a loss, and by how much, in a step in which the ranks' batches differ in size.

Refusals come in a loop's first steps where those show the cause, and only if the loop has such a step or may have one.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.backward import around_backward, autograd_clock, before_collectives, is_made_before
from lite.adapters.tensors import in_backward
from lite.data.uneven import BatchTracker, Exchange, Source
from lite.errors import MisconfigurationException
from lite.nested import walk
from lite.runtime.job import Job
from lite.tensors.graphs import graph_nodes

#: For so many steps of a loop, Lite looks for signs that the script weights its own loss.
FIRST_STEPS = 4
_OWN_AGAIN = "lite: where the backward is back at this rank's samples"
_REPLAYS = "the loop replays a loader's batches, as with `list(loader)` or `itertools.cycle`"
_USE_WINDOWS = (
    "Loop over `lite.accumulate(...)`, with `weight=` where a loss is no mean over samples, or give the loader "
    "`drop_last=True`. `lite.backward(loss, rescale=False)` leaves a loss as it is."
)
_USE_BACKWARD = "Call `lite.backward(loss)`, or give the loader `drop_last=True`."


class Rescaler:
    """Gives a loss outside `accumulate` its share, and notices that the script may have done so itself."""

    def __init__(self, job: Job, tracker: BatchTracker) -> None:
        self._job = job
        self._tracker = tracker
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: What the script has done since its last step that only makes sense if it weights its own loss.
        self.sign_of_weighting: str | None = None
        #: Autograd's clock when a model that was given the number to divide by has returned.
        self._divided_at = 0
        #: Whether a backward has run since the last step.
        self.has_backward = False
        self._looks_for_cycle = True

    def add_model(self, module: nn.Module) -> None:
        self._modules.add(module)
        self._tracker.ended = None
        self._looks_for_cycle = True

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
            ended = tracker.ended
            if ended is not None and (not ended.updates or (ended.stepped and ended.may_be_kept)):
                raise self._refusal(_REPLAYS)
            return None
        uneven = next((source.uneven for source in sources if source.uneven is not None), None)
        is_early = any(source.updates <= FIRST_STEPS for source in sources)
        if uneven is None and not (is_early and any(source.may_be_uneven for source in sources)):
            return None
        if any(source.first_batches > 1 for source in sources):
            raise self._refusal("the loop reads ahead, or takes several batches for one `backward`")
        if self._looks_for_cycle and any(source.updates == 2 and source.may_be_kept for source in sources):
            self._looks_for_cycle = False  # it takes a search of all objects
            if tracker.has_cycled_pass():
                raise self._refusal(_REPLAYS)
        if len(sources) > 1 and self._shares_differ(sources, rescale):
            raise self._refusal("it follows batches of several loaders, whose shares differ")
        if rescale is None:
            self.refuse_own_weighting(loss)
        if uneven is not None and uneven.doubtful and rescale is None:
            raise self._refusal(
                "the loader does not collate them, and their first dimension may not count samples",
                f"With `rescale=True` each batch counts equally. {_USE_WINDOWS}",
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

    def _refusal(self, reason: str, advice: str = _USE_WINDOWS) -> MisconfigurationException:
        return MisconfigurationException(
            f"The ranks' batches differ in size in some steps, or may do so, but on rank "
            f"{self._job.cluster.global_rank} Lite cannot tell how much this loss counts: {reason}. "
            f"{advice}"
        )

    def after_step(self, is_in_window: bool) -> None:
        """Gradients that no backward has made, as from `autograd.grad`, have not had their share."""
        has_backward = self.has_backward
        self.has_backward = False
        fresh = self._tracker.note_update(is_step=True)
        if has_backward or is_in_window or self._job.mesh.data_count == 1:
            return
        weights = (weight for module in self._modules for weight in module.parameters())
        if any(source.may_be_uneven for source in fresh) and any(weight.grad is not None for weight in weights):
            raise self._refusal("its gradients were assigned, not made by a backward", _USE_BACKWARD)

    def note_exchange(self, data: Any, op: str) -> None:
        """The script calls a collective, perhaps to learn the number that it divides its loss by.

        `op` is "sum", "mean" or "gather" for Lite's. For torch's it is "total" or, in a named group, "other".
        """
        tracker = self._tracker
        if op != "other" and tracker.has_overlooked_filler:
            # A mean of the ranks' means is an estimate with or without a filler, and a gather may be of anything.
            tracker.report_filler(refuses=op == "sum" or tracker.rows_with_repeats in _lengths(data))
        # After a gather, the script may cut the padding off.
        if op in ("sum", "total", "mean") and tracker.has_overlooked_padding:
            tracker.report_padding(refuses=op != "mean")
        if isinstance(data, Tensor) and data.numel() > 2:  # an engine's, most often, which must not crowd out a count
            return
        tracker.exchanges.append(Exchange(data, op in ("sum", "total"), autograd_clock()))
        del tracker.exchanges[:-16]  # a script without a loader never clears them

    def note_divisor(self, name: str) -> None:
        self.sign_of_weighting = f"the model was given `{name}`"
        self._divided_at = autograd_clock()

    def forget_signs(self, loss: Tensor) -> None:
        """For a divisor that Lite knows. If the loss is as the model returned it, that explains all signs."""
        if is_made_before(loss, self._divided_at):
            self.sign_of_weighting = None
            self._tracker.forget_exchanges()

    def refuse_own_weighting(self, loss: Tensor) -> None:
        """Raise if the script may have weighted a loss. What it exchanged after making the loss is no part of that."""
        sign = self.sign_of_weighting
        for exchange in self._tracker.exchanges:
            most = 2 if exchange.is_sum else 1  # a sum may travel with its count
            if not is_made_before(loss, exchange.clock) and _numbers(exchange.data, most):
                sign = "the ranks exchanged a number before it was complete, and it may have been divided by that"
        if sign is not None:
            raise MisconfigurationException(
                f"On rank {self._job.cluster.global_rank}, the script may have weighted this loss itself: {sign}. "
                "If it has, call `lite.backward(loss, rescale=False)`. If the loss is a mean over its own batch, pass "
                "`rescale=True`, and Lite gives it its share. `forward_backward` always takes such a mean: give "
                "`accumulate` a `weight=`, and count for your logs after the call."
            )


def _numbers(data: Any, most: int = 1) -> list[Any]:
    """The numbers in what the ranks exchange, but for those in tensors of more than `most`."""
    numbers = []
    for _, leaf in walk(data):
        if isinstance(leaf, Tensor) and leaf.numel() <= most:
            numbers += leaf.flatten().tolist()
        else:
            numbers.append(leaf)
    return [number for number in numbers if isinstance(number, Real) and not isinstance(number, bool)]


def _counts(numbers: list[Any]) -> list[Any]:
    """Those that may count something. A loss or an accuracy does not."""
    return [number for number in numbers if isinstance(number, Integral) or (number > 1 and number % 1 == 0)]


def _lengths(data: Any) -> list[int]:
    """The numbers of samples that a collective's data may be about. A list of one item is how an object travels."""
    leaves = [leaf for _, leaf in walk(data, lambda value: isinstance(value, list))]
    lengths = [len(leaf) for leaf in leaves if getattr(leaf, "ndim", 0) or (isinstance(leaf, list) and len(leaf) > 1)]
    return lengths + _counts(_numbers([leaf for leaf in leaves if not isinstance(leaf, list)]))


def scaled(loss: Tensor, factor: float) -> Tensor:
    wide = loss.float() if loss.itemsize < 4 else loss  # half precision cannot hold the loss scale
    return wide * factor


def note_work_for_other_ranks(own_input: Tensor, own_output: Tensor) -> None:
    """Between these, gradients belong to other ranks' samples too, so `without_nan` must not hide an overflow."""
    node: Any = own_output.grad_fn
    if node is not None:
        node.metadata[_OWN_AGAIN] = own_input.grad_fn


@contextmanager
def without_nan(loss: Tensor) -> Iterator[None]:
    """For a batch of weight 0, whose mean may be 0/0. Its backward still has to run, to keep the ranks in step."""

    def clean(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(
            gradient if gradient is None or gradient.is_sparse else gradient.nan_to_num(0, 0, 0)
            for gradient in gradients
        )

    hooks = [node.register_prehook(clean) for node in graph_nodes(loss, _OWN_AGAIN)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


@dataclass(eq=False)
class PlainCalls:
    """The patch through which `loss.backward()` counts as `lite.backward(loss)`, and torch's collectives as Lite's."""

    #: Is told of a backward, and returns the factor for its loss, if there is one.
    weigh: Callable[[Tensor], float | None]
    #: Is told of a collective.
    note_exchange: Callable[[Any, str], None]
    #: Set while Lite or an engine runs a backward of its own.
    paused: bool = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with around_backward(self._backward), before_collectives(self.note_exchange):
            yield

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        losses = list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]
        is_the_scripts = losses and isinstance(losses[0], Tensor) and not (self.paused or in_backward())
        factor = self.weigh(losses[0]) if is_the_scripts else None
        if factor is None:
            backward(tensors, *args, **kwargs)
            return
        with torch.enable_grad():
            losses = [loss * factor for loss in losses]
        with without_nan(losses[0]) if factor == 0 else nullcontext():
            backward(losses, *args, **kwargs)
