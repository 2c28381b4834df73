"""What stands in for ShardedDataParallel on one machine: it has no hook for another way to send gradients."""

import torch
from torch import Tensor

from lite.collectives.shared_memory import SharedMemory

from .adapter import Owners


class SharedMemoryReducer:
    """As `FairscaleReducer`, through shared memory. OSS still picks the owners and lays out their weights."""

    def __init__(self, owners: Owners, memory: SharedMemory) -> None:
        self._owners = owners.by_parameter
        self._weights = owners.flat_weights()
        self._memory = memory

    def safe_to_reduce(self, gradient: Tensor) -> Tensor:
        """Any gradient is, since the average goes into a new tensor."""
        return gradient

    def send(self, parameters: list[Tensor]) -> None:
        memory = self._memory
        terms: list[list[Tensor]] = [[] for _ in range(memory.size)]
        for parameter in parameters:
            assert parameter.grad is not None
            terms[self._owners[parameter]].append(parameter.grad.detach().reshape(-1))
        owned = [parameter for parameter in parameters if self._owners[parameter] == memory.rank]
        means = [torch.empty_like(parameter, memory_format=torch.contiguous_format) for parameter in owned]
        memory.sum_for_owners("backward", terms, [mean.view(-1) for mean in means], 1 / memory.size)
        for parameter in parameters:
            parameter.grad = None
        for parameter, mean in zip(owned, means, strict=True):
            parameter.grad = mean

    def wait(self) -> None:
        """`send` has waited."""

    def broadcast_weights(self) -> None:
        self._memory.gather_("optimizer.step", self._weights)
