"""FSDP's gathers and reductions through shared memory, by way of its hooks for custom communication.

FSDP has no such hook for the all-reduce between the copies of a model, which stays with the process group.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lite.adapters.tensors import in_backward
from lite.collectives.shared_memory import SharedMemory
from lite.errors import MisconfigurationException
from lite.runtime.job import Job

from ..common.transport import shared_memory_of
from .axes import SHARD_AXES
from .subjobs import job_along


def use_shared_memory(units: Iterable[Any], job: Job) -> None:
    """Do so if the ranks along the shard axis are CPU processes on one machine. All of them call this.

    Args:
        units: The modules that `fully_shard` was applied to.
        job: The job.
    """
    memory = shared_memory_of(job_along(job, *SHARD_AXES)) if job.device.type == "cpu" else None
    if memory is None:
        return
    for unit in units:
        unit.set_custom_all_gather(_AllGather(memory))
        unit.set_custom_reduce_scatter(_ReduceScatter(memory))


class _Communication:
    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Communication):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(self._memory.size, -1).unbind()
        parts[self._memory.rank].copy_(input_tensor)  # free where it is that part already, as FSDP makes it
        self._memory.gather_("backward" if in_backward() else "forward", parts)


class _ReduceScatter(_Communication):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        if op not in (dist.ReduceOp.AVG, dist.ReduceOp.SUM):
            raise MisconfigurationException("On the CPU, FSDP cannot scale gradients by `set_gradient_divide_factor`.")
        factor = 1 / self._memory.size if op == dist.ReduceOp.AVG else 1.0
        terms = [[part] for part in input_tensor.view(self._memory.size, -1)]
        self._memory.sum_for_owners("backward", terms, [output_tensor], factor)
