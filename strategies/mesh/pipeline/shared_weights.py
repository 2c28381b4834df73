"""Weights that several stages use.

One that is defined in several places, such as an embedding that is also the output layer, is held by each of those
stages. One that is used on a stage where it is not defined is copied there for each window.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lite.adapters.tensors import without_subclass_overrides
from lite.runtime.job import Job
from lite.tensors.checksums import checksum
from lite.tensors.operators import operation_name, tensors_in

from ...common.replicas import mark_averaged
from ..adapter import spread_like
from ..layout import clear_gradients, local_gradients, own_box, plain_part
from .absent import WITHOUT_VALUES, WRITE_OUTSIDE, cannot_be_cut
from .deferred_checks import DeferredChecks
from .links import CALL, group_of_stages
from .stages import Weight
from .weights import StageWeights

#: Parameters by the stages that hold them, under names that are the same on those.
Tied = dict[tuple[int, ...], dict[str, Tensor]]


class Ties:
    """Each stage has a copy and computes a part of its gradient. After a window all have the sum, and step alike."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stage = job.mesh.index("pipeline")
        self._groups: dict[tuple[int, ...], dist.ProcessGroup | None] = {}

    def connect(self, stages: tuple[int, ...]) -> None:
        """All ranks call this together, before these stages share a weight."""
        if stages not in self._groups:
            self._groups[stages] = group_of_stages(self._job, stages)

    @contextmanager
    def summing(self, tied: Tied) -> Iterator[None]:
        """Surrounds the backward passes of a window, at whose end the other axes have exchanged their gradients."""
        for stages, parameters in tied.items():
            if self._stage != stages[0]:  # a gradient from before the window is a sum already, and counts once
                clear_gradients(parameters.values(), set_to_none=True)
        yield
        for stages, parameters in sorted(tied.items(), key=lambda item: item[0]):
            group = self._groups[stages]
            assert group is not None
            self._sum(parameters, group)

    def _sum(self, parameters: Mapping[str, Tensor], group: dist.ProcessGroup) -> None:
        has_gradient = {name: bool(local_gradients([parameter])) for name, parameter in parameters.items()}
        reports = self._job.collectives(group).channel.meet(CALL, has_gradient)  # on the CPU, so no GPU is waited for
        for name, parameter in parameters.items():
            on_stages = [report.get(name) for report in reports]
            if None in on_stages or not any(on_stages):  # a stage may have freed a model that the script has dropped
                continue
            gradient = _local_gradient(parameter)
            total = gradient.detach().to(self._job.device).contiguous()
            dist.all_reduce(total, group=group)
            if total.data_ptr() != gradient.data_ptr():
                gradient.detach().copy_(total)
            if not isinstance(parameter, DTensor):
                mark_averaged([gradient])


class WindowCopies:
    """For one window, copies of the weights outside the blocks that this stage uses but does not hold.

    The first window of a kind gets all of them, and shows which are used. All ranks make this together.

    Args:
        stage: This stage's part of a model.
        kind: Stands for the script's `step` and the models' modes.
        job: The whole job.
    """

    def __init__(self, stage: StageWeights, kind: Any, job: Job) -> None:
        self._stage = stage
        self._kind = kind
        self._job = job
        self.weights = stage.used_elsewhere.get(kind, stage.outside_blocks)
        values = stage.copies_of({weight: weight.tensor for weight in self.weights})
        self.copies = {weight: _Copy(copy, stage.absent[weight].requires_grad) for weight, copy in values.items()}
        self._checksums = {weight: checksum(copy) for weight, copy in values.items()}

    def return_gradients(self, checks: DeferredChecks) -> None:
        """Add the copies' gradients to those of the weights, after the other axes have exchanged theirs."""
        if not self.weights:
            return
        used = {weight.name: copy.grad is not None for weight, copy in self.copies.items() if copy.is_used}
        reports = self._job.channel.meet(CALL, used)
        self.weights = [weight for weight in self.weights if any(weight.name in report for report in reports)]
        self._stage.used_elsewhere.setdefault(self._kind, self.weights)
        for weight in self.weights:
            if weight in self.copies:
                is_unchanged = checksum(self.copies[weight].data) == self._checksums[weight]
                write = f"`step` writes to {weight.name}, which stage {weight.stages[0]} holds"
                checks.add(is_unchanged, partial(cannot_be_cut, write, WRITE_OUTSIDE))
            if any(report.get(weight.name) for report in reports):
                self._add_gradient(weight)

    def _add_gradient(self, weight: Weight) -> None:
        job = self._job
        parameter = weight.tensor
        total = self.copies[weight].grad if weight in self.copies else None
        if total is None:
            total = torch.zeros(parameter.shape, dtype=parameter.dtype, device=job.device)
        # The sum over the stages, and the mean over each stage's ranks.
        total = job.collectives().all_reduce(total) * job.mesh.size("pipeline")
        if weight in self._stage.absent:
            return
        gradient = _local_gradient(parameter)
        gradient.detach().add_(own_box(parameter).of(total).to(gradient.device))
        if not isinstance(parameter, DTensor):
            mark_averaged([gradient])


class _Copy(nn.Parameter):
    is_used = False

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if operation_name(func) not in WITHOUT_VALUES:
            for leaf in tensors_in((args, kwargs)):
                if isinstance(leaf, _Copy):
                    leaf.is_used = True
        if any(kind is not _Copy and kind is not Tensor for kind in types):  # an absent tensor must see the operation
            return NotImplemented
        with without_subclass_overrides():
            return func(*args, **(kwargs or {}))


def _local_gradient(parameter: Tensor) -> Tensor:
    """This rank's values of its gradient, which begins as zeros if there is none."""
    with without_subclass_overrides():
        if parameter.grad is None:
            zeros = torch.zeros_like(plain_part(parameter))
            parameter.grad = spread_like(parameter, zeros) if isinstance(parameter, DTensor) else zeros
        return plain_part(parameter.grad)
