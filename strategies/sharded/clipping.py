"""torch's `clip_grad_norm_` on gradients that lie on different ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from lite.errors import MisconfigurationException
from lite.runtime.job import Job

from .gradients import gradient_elsewhere, is_elsewhere
from .partition import NAME, Partition, owner_of, partition_of, without_placeholders


def clip_norm(
    job: Job,
    original: Callable[..., Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`clip_grad_norm_` by the norm over all ranks. A single parameter's is its owner's business."""
    if isinstance(parameters, Tensor) and is_elsewhere(parameters.grad):
        return gradient_elsewhere(parameters.real, shape=())
    partitions = set() if isinstance(parameters, Tensor) else set(filter(None, map(partition_of, parameters)))
    if not partitions:
        return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    with without_placeholders(partitions):
        norms = _norms_by_rank(parameters, partitions, float(norm_type), job)
        total = get_total_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), norm_type, error_if_nonfinite)
        total = total.to(parameters[0].device, parameters[0].dtype.to_real())
        clip_grads_with_norm_(parameters, max_norm, total, foreach)
    return total


def _norms_by_rank(parameters: list[Tensor], partitions: set[Partition], norm_type: float, job: Job) -> list[float]:
    owners = list(map(owner_of, parameters))
    # Rank 0 counts the gradients without an owner, which all ranks have.
    counted = [weight for weight, owner in zip(parameters, owners, strict=True) if (owner or 0) == job.mesh.rank]
    norm = get_total_norm([weight.grad for weight in counted if weight.grad is not None], norm_type).item()
    given = set(parameters)
    gave_all = all(weight.grad is None or weight in given for part in partitions for weight in part.parameters)
    outline = hash(tuple(-1 if owner is None else owner + 1 for owner in owners))
    outlines, complete, norms = zip(*job.channel.meet("clip_grad_norm_", (outline, gave_all, norm)), strict=True)
    # The ranks may pick different parameters, such as those with state, as long as each picks all of its own.
    if len(set(outlines)) > 1 and not all(complete):
        raise MisconfigurationException(
            f"The ranks gave `clip_grad_norm_` different parameters. Under {NAME!r} each gradient lies on one "
            "rank, so pass the same parameters on every rank, or use `clip_gradients`."
        )
    return list(norms)
