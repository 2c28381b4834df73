"""The share of a loss that a transformers model has computed from `labels`, as a mean over those that it counts."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lite.adapters.tensors import never_compiled
from lite.collectives.channel import Channel
from lite.data.uneven import BatchTracker
from lite.errors import MisconfigurationException
from lite.integrations.transformers_plans import pretrained_models
from lite.nested import walk
from lite.runtime.job import Job
from lite.tensors.host_copy import HostCopy
from lite.train.labelled_calls import LabelledCall, ModelCalls, call_behind

_USE_WEIGHT = (
    "Loop over `lite.accumulate(...)` with `weight=`, a function from a batch to the number that its loss is a mean of."
)
_NOT_IN_THE_BATCH = "its `labels` are not those of the batch, so the window's other batches cannot be counted ahead"
_NO_MULTIPLE = (
    "the script's loss is not the same multiple of the model's in all batches of a step, so it is no mean over labels"
)
#: So many of a batch's calls are remembered. torch.compile makes a graph for each number, so it gets fewer.
_CALLS = 64
_COMPILED_CALLS = 3
#: Slopes count as equal if they differ by at most so many rounding errors.
_ROUNDINGS = 8


class LabelCounts(NamedTuple):
    """How many labels count in each of this rank's batches of a step, and in those of all ranks."""

    #: None for a filler.
    own: list[float | None]
    total: float
    #: In a step that is checked, each batch's slope: the derivative of the script's loss by the model's own.
    slopes: defaultdict[int, Any] | None


class LabelWeights:
    """Notes the calls with `labels` since a batch was handed out, and gives the batch its share by them."""

    def __init__(self, job: Job, tracker: BatchTracker) -> None:
        self._job = job
        self._tracker = tracker
        #: Set while `forward_backward` evaluates. Otherwise a call without gradients, as a teacher's, does not count.
        self.is_evaluating = False
        self._watches = False
        self._copy: HostCopy | None = None
        #: The call behind the current loss, as `applies` has found it.
        self._call = LabelledCall(None, None)
        self._trains_on_own_loss = True
        self._steps = 0
        self._unchecked: list[defaultdict[int, Any]] = []

    def watch(self, module: nn.Module) -> None:
        mesh = self._job.mesh
        if self._job.in_step and mesh.index("pipeline") == mesh.size("pipeline") - 1:  # other stages have no loss
            for model in pretrained_models(module):
                ModelCalls(model, self._counts_calls, self._note_call, self.start_copy)
                self._watches = True

    def _counts_calls(self) -> bool:
        return torch.is_grad_enabled() or self.is_evaluating

    def _note_call(self, call: LabelledCall) -> None:
        most = _COMPILED_CALLS if torch.compiler.is_compiling() else _CALLS
        self._tracker.labelled_call = (*(self._tracker.labelled_call or ()), call)[-most:]

    def start_copy(self, labels: Any) -> None:
        """Send labels to the host ahead of the forward, so that the backward need not wait for that forward."""
        if self._watches and isinstance(labels, Tensor) and labels.is_cuda:
            self._copy = HostCopy(labels)

    def _labels_on_host(self) -> Tensor:
        labels: Tensor = self._call.labels
        return self._copy.read() if self._copy is not None and self._copy.source is labels else labels.cpu()

    def applies(self, loss: Tensor, rescale: bool | None, is_whole_step: bool = False) -> bool:
        """Whether labels weight this loss. With `rescale=True`, samples do where labels cannot be counted.

        Args:
            loss: Labels weight it only if it holds the loss that a model has computed from them.
            rescale: As in `backward`.
            is_whole_step: Whether the step has no other batch on any rank, so that every way to count gives 1.
        """
        calls = self._tracker.labelled_call
        if calls is None or rescale is False:
            return False
        call = call_behind(loss, calls, self._trains_on_own_loss)
        if loss.grad_fn is not None:
            self._trains_on_own_loss = call is not None
        if call is None:
            return False
        if call.rule is None and rescale is None and not is_whole_step:
            raise self._refusal(
                call.doubt, "If it is a mean over samples, call `lite.backward(loss, rescale=True)`. " + _USE_WEIGHT
            )
        self._call = call
        return call.rule is not None

    @property
    def has_divisor(self) -> bool:
        return self._call.divisor is not None

    def count(self, batches: Sequence[Any], sizes: Sequence[int], position: int) -> LabelCounts:
        """Count a step's labels, together with the other data-parallel ranks.

        Args:
            batches: This rank's batches of the step.
            sizes: Their numbers of real samples, which is 0 for a filler.
            position: That of the batch that the model has just had.
        """
        call = self._call
        assert call.rule is not None
        labels = self._labels_on_host()
        counts = (
            [call.rule.counted(labels)] if len(batches) == 1 else _counts_ahead(call, labels, batches, sizes, position)
        )
        own = [count if size else None for count, size in zip(counts, sizes, strict=True)]
        total = self._channel().reduce("a backward on a loss from `labels`", sum(filter(None, own)), operator.add)
        if math.isnan(total):
            raise self._refusal(_NOT_IN_THE_BATCH)
        if torch.is_grad_enabled() and call.rule.needs_proof(labels):
            self._steps += 1
            if self._steps.bit_count() == 1:  # the check waits for the device, so it comes ever more rarely
                self._unchecked.append(defaultdict(float))
                return LabelCounts(own, total, self._unchecked[-1])
        return LabelCounts(own, total, None)

    def _channel(self) -> Channel:
        mesh = self._job.mesh
        return self._job.collectives(mesh.group(*mesh.data_axes)).channel if mesh.data_count > 1 else Channel()

    def share(self, loss: Tensor, counts: LabelCounts, position: int) -> float:
        """The factor for the current loss. The strategy averages over the shares of the data, which it undoes."""
        call = self._call
        assert call.rule is not None
        count = counts.own[position]
        if count is not None and count != call.rule.counted(self._labels_on_host()):
            raise self._refusal(_NOT_IN_THE_BATCH)
        if not count:
            return 0.0
        if call.divisor is not None:  # the loss is a sum over that, which may be the count of all ranks or of this one
            count = min(float(call.divisor), counts.total)
        share = count * self._job.mesh.data_count / counts.total
        if (slopes := counts.slopes) is not None:

            def add_slope(gradient: Tensor | None) -> None:
                if gradient is not None:
                    slopes[position] += gradient.detach().sum() / share

            call.on_gradient(loss, add_slope)
        return share

    def after_step(self) -> None:
        while self._unchecked:
            self._check_slopes(list(self._unchecked.pop().values()))

    @never_compiled
    def _check_slopes(self, slopes: list[Tensor]) -> None:
        """Shares by labels add up to one mean only if all batches have one slope, as in `loss / k + penalty`.

        A preference loss has another for each batch, and so has a loss times its sequence's length or reward.
        """
        own = [(float(slope), torch.finfo(slope.dtype).eps) for slope in slopes if slope.isfinite()]
        found = self._channel().reduce("a step on a loss from `labels`", own, operator.add)
        if not all(math.isclose(slope, found[0][0], rel_tol=_ROUNDINGS * eps) for slope, eps in found):
            raise self._refusal(_NO_MULTIPLE, f"{_USE_WEIGHT} For a preference loss that is the number of pairs.")

    def _refusal(self, reason: str, advice: str = _USE_WEIGHT) -> MisconfigurationException:
        return MisconfigurationException(
            f"On rank {self._job.cluster.global_rank} a model was called with `labels`, but Lite cannot tell how much "
            f"its loss counts: {reason}. {advice}"
        )


def _counts_ahead(
    call: LabelledCall, labels: Tensor, batches: Sequence[Any], sizes: Sequence[int], position: int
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
        if not all(path in others for others in arrays):
            continue
        # PEFT puts an ignored label in front for each token of a learned prompt.
        may_have_prompt = path == ("labels",) and labels.ndim == array.ndim == 2
        prompt = max(labels.shape[1] - array.shape[1], 0) if may_have_prompt else 0
        if array.ndim == 0 or (*array.shape[:-1], array.shape[-1] + prompt) != labels.shape:
            continue
        column = [torch.as_tensor(others[path]).cpu() for others in arrays]
        if prompt:
            column = [F.pad(part, (prompt, 0), value=rule.ignored) for part in column]
        if column[position].eq(labels).all():
            candidates.append([rule.counted(part) for part in column])
            if path == ("labels",):
                return candidates[-1]
        elif column[position].eq(labels != rule.ignored).all():
            candidates.append([rule.counted(torch.where(mask.bool(), 0, rule.ignored)) for mask in column])
    if candidates:  # in a batch without padding, the inputs and the mask fit too
        return max(candidates, key=sum) if call.is_input else min(candidates, key=sum)
    return list(sizes) if labels.ndim == 1 else [math.nan] * len(batches)
