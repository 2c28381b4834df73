"""Batch normalization with the statistics of all ranks' real samples, on any device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lite.adapters import batch_norm as patches
from lite.adapters.tensors import never_compiled
from lite.collectives.ops import Collectives
from lite.data.listeners import BatchIdentity
from lite.runtime.job import Job


class SharedStatistics:
    """Takes over the batch normalization of SyncBatchNorm layers, and with `reproducible=True` that of all layers.

    Args:
        job: The run, whose mesh says which ranks have different samples.
        batches: Gives the batches that the script is working on, the latest first.
    """

    def __init__(self, job: Job, batches: Callable[[], list[BatchIdentity]]) -> None:
        self._job = job
        self._batches = batches
        #: The ranks with different samples. None while torch's own code is in place.
        self._group: dist.ProcessGroup | None = None
        #: The group of the SyncBatchNorm whose forward is running.
        self._layers_group: dist.ProcessGroup | None = None

    def start(self) -> None:
        """Called on all ranks. It lasts until the job ends."""
        if self._group is not None:
            return
        mesh = self._job.mesh
        # On a grid, the ranks that share a sample have different pixels of it.
        self._group = mesh.group(*(axis.name for axis in mesh.axes if axis.name not in mesh.model_axes))
        self._job.cleanup.callback(setattr, self, "_group", None)
        self._job.cleanup.enter_context(patches.replaced_batch_norm(self._batch_norm_like))
        self._job.cleanup.enter_context(patches.replaced_sync_batch_norm(self._sync_forward_like))

    def _sync_forward_like(self, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @never_compiled
        def forward(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
            if not layer.training:
                return original(layer, input)
            self._layers_group = layer.process_group or self._group
            try:
                return patches.plain_batch_norm_forward(layer, input)
            finally:
                self._layers_group = None

        return forward

    def _batch_norm_like(self, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @never_compiled
        def batch_norm(
            input: Tensor,
            running_mean: Tensor | None,
            running_var: Tensor | None,
            weight: Tensor | None = None,
            bias: Tensor | None = None,
            training: bool = False,
            momentum: float = 0.1,
            eps: float = 1e-5,
        ) -> Tensor:
            batch = next(iter(self._batches()), None)
            group = self._group_for(batch) if training else None
            if group is None:
                return original(input, running_mean, running_var, weight, bias, training, momentum, eps)
            ranks = self._job.collectives(group)
            is_filler = batch is not None and batch.is_filler
            return normalize_over_ranks(input, running_mean, running_var, weight, bias, momentum, eps, ranks, is_filler)

        return batch_norm

    def _group_for(self, batch: BatchIdentity | None) -> dist.ProcessGroup | None:
        """The ranks whose samples form one batch with this rank's, or None for this rank alone."""
        if self._job.reproducible and batch is not None and batch.regrouped:
            self._job.say_once(
                "despite `reproducible=True`, BatchNorm sees one batch per rank at a time, not the whole window. Keep "
                "the batch size times the process count the same, or make one such round hold the window."
            )
        if self._layers_group is not None or not self._job.reproducible:
            return self._layers_group
        if batch is None:
            self._job.say_once(
                "despite `reproducible=True`, BatchNorm uses each rank's own statistics outside a loop over a loader "
                "from `setup_dataloaders`. A SyncBatchNorm shares them anywhere."
            )
        return self._group if batch is not None and batch.in_step else None


class _SumOverRanks(torch.autograd.Function):
    """Each rank's loss depends on the sum, so the backward is the same sum, and can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, ranks: Collectives) -> Tensor:
        ctx.ranks = ranks
        total: Tensor = ranks.all_reduce({"BatchNorm's statistics": own}, "sum").popitem()[1]
        return total.to(own.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(gradient, ctx.ranks), None


def _sum_over_ranks(own: Tensor, ranks: Collectives) -> Tensor:
    total: Tensor = _SumOverRanks.apply(own, ranks)  # type: ignore[no-untyped-call]
    return total


def normalize_over_ranks(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    ranks: Collectives,
    is_filler: bool,
) -> Tensor:
    """What `F.batch_norm` gives in training, for this rank's part of the batch of all `ranks`."""
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    count, total, squares = _sum_over_ranks(_own_sums(values, is_filler), ranks)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            # One sample in all has no variance, and plain PyTorch refuses it. Here the estimate stays as it is.
            unbiased = torch.where(count > 1, variance * count / (count - 1), running_var)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    per_channel = [1, -1, *[1] * (inputs.ndim - 2)]
    scale = (variance + eps).rsqrt().to(values.dtype)
    if weight is not None:
        scale = scale * weight
    outputs: Tensor = (values - mean.to(values.dtype).view(per_channel)) * scale.view(per_channel)
    if bias is not None:
        outputs = outputs + bias.view(per_channel)
    return outputs.to(inputs.dtype)


def _own_sums(values: Tensor, is_filler: bool) -> Tensor:
    """Per channel: how many values this rank has, their sum, and the sum of their squares."""
    other_dimensions = [0, *range(2, values.ndim)]
    if is_filler or not values.numel():
        nothing = values[:0].sum(other_dimensions).double()  # tied to the inputs, so that this rank joins the backward
        return torch.stack([nothing] * 3)
    variance, mean = torch.var_mean(values, other_dimensions, correction=0)
    # In float32, a large mean would drown the variance in the sum of squares.
    mean = mean.double()
    count = torch.full_like(mean, values.numel() // values.shape[1])
    return torch.stack([count, count * mean, count * (variance.double() + mean.square())])
