"""The share of a loss that a transformers model has computed from `labels`, as a mean over those that it counts."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lite.adapters.tensors import in_backward
from lite.data.uneven import BatchTracker
from lite.errors import MisconfigurationException
from lite.integrations.transformers_loss import LabelRule, UncopiedHook, label_rule, labels_in
from lite.integrations.transformers_plans import pretrained_models
from lite.nested import walk
from lite.runtime.job import Job

_USE_WEIGHT = (
    "Loop over `lite.accumulate(...)` with `weight=`, a function from a batch to the number that its loss is a mean of."
)
_NOT_IN_THE_BATCH = "its `labels` are not those of the batch, so the window's other batches cannot be counted ahead"


class _Call(NamedTuple):
    """A call with `labels`."""

    labels: Any
    #: None if Lite does not know what the loss is a mean of, and then why not.
    rule: LabelRule | None
    doubt: str
    #: `num_items_in_batch`, if the model has divided by it.
    divisor: Any = None
    #: Whether the labels are the very `input_ids`.
    is_input: bool = False


class LabelCounts(NamedTuple):
    """How many labels count in each of this rank's batches of a step, and in those of all ranks."""

    own: list[float]
    total: float


class LabelWeights:
    """Notes the calls with `labels` since a batch was handed out, and gives the batch its share by them."""

    def __init__(self, job: Job, tracker: BatchTracker) -> None:
        self._job = job
        self._tracker = tracker
        #: Set while `forward_backward` evaluates. Otherwise a call without gradients, as a teacher's, does not count.
        self.is_evaluating = False
        #: Whether the latest call has had a backward. The next call then begins another loss.
        self._is_used = False
        self._watches = False
        #: Labels on a GPU, their copy on the host, and the event that tells when that is complete.
        self._copy: tuple[Tensor, Tensor, Any] | None = None

    def watch(self, module: nn.Module) -> None:
        mesh = self._job.mesh
        if self._job.in_step and mesh.index("pipeline") == mesh.size("pipeline") - 1:  # other stages have no loss
            for model in pretrained_models(module):
                hook = partial(self._note_call, label_rule(model))
                model.register_forward_pre_hook(UncopiedHook(hook), with_kwargs=True)
                self._watches = True

    def start_copy(self, labels: Any) -> None:
        """Send labels to the host ahead of the forward, so that the backward need not wait for that forward."""
        if self._watches and isinstance(labels, Tensor) and labels.is_cuda:
            on_host = labels.to("cpu", non_blocking=True)
            self._copy = labels, on_host, torch.cuda.current_stream(labels.device).record_event()

    def _labels_on_host(self) -> Tensor:
        labels: Tensor = self._tracker.labelled_call.labels
        if self._copy is None or self._copy[0] is not labels:
            return labels.cpu()
        _, on_host, arrival = self._copy
        arrival.synchronize()
        return on_host

    def _note_call(self, rule: LabelRule, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        labels = labels_in(model, args, kwargs)
        is_compiling = torch.compiler.is_compiling()
        if labels is None or not (torch.is_grad_enabled() or self.is_evaluating) or rule.is_by_sample(labels):
            return
        if not is_compiling and in_backward():  # activation checkpointing repeats the call
            return
        labels, own_rule = rule.for_call(labels, kwargs)
        earlier = None if self._is_used else self._tracker.labelled_call
        self._is_used = False
        if own_rule is None:
            call = _Call(labels, None, f"it does not know what the loss of {rule.model} is a mean of")
        elif earlier is not None and (earlier.rule is None or earlier.labels is not labels):
            call = _Call(labels, None, "it follows several calls with different `labels`")
        else:
            divisor = kwargs.get("num_items_in_batch") if rule.takes_divisor else None
            is_input = labels is (args[0] if args else kwargs.get("input_ids"))
            call = _Call(labels, own_rule, "", divisor, is_input)
            if not is_compiling:
                self.start_copy(labels)
        self._tracker.labelled_call = call

    def applies(self, rescale: bool | None) -> bool:
        """Whether labels weight the current loss. With `rescale=True`, samples do where labels cannot be counted."""
        call = self._tracker.labelled_call
        if call is None or rescale is False:
            return False
        self._is_used = True
        if call.rule is None and rescale is None:
            raise self._refusal(
                call.doubt, "If it is a mean over samples, call `lite.backward(loss, rescale=True)`. " + _USE_WEIGHT
            )
        return call.rule is not None

    @property
    def has_divisor(self) -> bool:
        return self._tracker.labelled_call.divisor is not None

    def count(self, batches: Sequence[Any], sizes: Sequence[int], position: int) -> LabelCounts:
        """Count a step's labels, together with the other data-parallel ranks.

        Args:
            batches: This rank's batches of the step.
            sizes: Their numbers of real samples, which is 0 for a filler.
            position: That of the batch that the model has just had.
        """
        call = self._tracker.labelled_call
        labels = self._labels_on_host()
        counts = (
            [call.rule.counted(labels)] if len(batches) == 1 else _counts_ahead(call, labels, batches, sizes, position)
        )
        own = [count if size else 0 for count, size in zip(counts, sizes, strict=True)]
        total = sum(own)
        mesh = self._job.mesh
        if mesh.data_count > 1:
            channel = self._job.collectives(mesh.group(*mesh.data_axes)).channel
            total = channel.reduce("a backward on a loss from `labels`", total, operator.add)
        if math.isnan(total):
            raise self._refusal(_NOT_IN_THE_BATCH)
        return LabelCounts(own, total)

    def share(self, counts: LabelCounts, position: int, is_filler: bool) -> float:
        """The factor for the current loss. The strategy averages over the shares of the data, which it undoes."""
        call = self._tracker.labelled_call
        count = counts.own[position]
        if not is_filler and count != call.rule.counted(self._labels_on_host()):
            raise self._refusal(_NOT_IN_THE_BATCH)
        if not count:
            return 0.0
        if call.divisor is not None:  # the loss is a sum over that, which may be the count of all ranks or of this one
            count = min(float(call.divisor), counts.total)
        return count * self._job.mesh.data_count / counts.total

    def _refusal(self, reason: str, advice: str = _USE_WEIGHT) -> MisconfigurationException:
        return MisconfigurationException(
            f"On rank {self._job.cluster.global_rank} a model was called with `labels`, but Lite cannot tell how much "
            f"its loss counts: {reason}. {advice}"
        )


def _counts_ahead(
    call: _Call, labels: Tensor, batches: Sequence[Any], sizes: Sequence[int], position: int
) -> list[float]:
    """Each batch's count, from the part of the current batch that shows which of its labels count.

    That is the labels themselves, or else the padding mask from which the script has made them. Each count is
    compared with the model's `labels` when its batch comes, so a wrong choice is refused.
    """
    assert call.rule is not None
    rule = call.rule
    arrays = [{path: leaf for path, leaf in walk(batch) if isinstance(leaf, (Tensor, np.ndarray))} for batch in batches]
    candidates = []
    for path, array in arrays[position].items():
        if tuple(array.shape) != labels.shape or not all(path in others for others in arrays):
            continue
        column = [torch.as_tensor(others[path]).cpu() for others in arrays]
        if column[position].eq(labels).all():
            candidates.append([rule.counted(part) for part in column])
            if path == ("labels",):
                return candidates[-1]
        elif column[position].eq(labels != rule.ignored).all():
            candidates.append([rule.counted(torch.where(mask.bool(), 0, rule.ignored)) for mask in column])
    if candidates:  # in a batch without padding, the inputs and the mask fit too
        return max(candidates, key=sum) if call.is_input else min(candidates, key=sum)
    return list(sizes) if labels.ndim == 1 else [math.nan] * len(batches)
