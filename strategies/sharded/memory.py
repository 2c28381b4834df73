"""What stands in for ShardedDataParallel on one machine: it has no hook for another way to send gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lite.collectives.shared_memory import SharedMemory, Topic

from ..common.sharding import refusal
from .adapter import Owners, all_trainable

#: Gradients wait until there are this many bytes for each rank, so that all owners have something to add at once.
_BUCKET_BYTES = 4 << 20
_RULE = "Under 'ddp_sharded' the loss must depend on the same parameters on every rank, in the same order"
_ADVICE = "Let no rank skip a `backward` or a step, or use `strategy='ddp_find_unused_parameters_true'`."


class SharedMemoryReducer:
    """As `FairscaleReducer`, through shared memory. OSS still picks the owners and lays out their weights.

    Args:
        owners: The parameters and their owners.
        memory: That of the same ranks.
        names: By id, the names of the parameters that have one.
    """

    def __init__(self, owners: Owners, memory: SharedMemory, names: dict[int, str]) -> None:
        self.owners = owners.by_parameter
        self.parameters = list(self.owners)
        self.hooks: list[Any] = []
        self._memory = memory
        self._weights = owners.flat_weights()
        self._names = [names.get(id(weight), f"parameter {index}") for index, weight in enumerate(self.parameters)]
        self._model_name = memory.name_model()
        self._weights_topic = Topic("optimizer.step", f"the weights of {self._model_name}", _RULE, _ADVICE)
        self._ready: list[int] = []
        self._ready_bytes = 0
        self.hook_present_nodes()

    def hook_present_nodes(self) -> None:
        with all_trainable(self.parameters):
            self.nodes = [get_gradient_edge(parameter).node for parameter in self.parameters]

    def safe_to_reduce(self, gradient: Tensor) -> Tensor:
        """Any gradient is, since the average goes into a new tensor."""
        return gradient

    def mark_ready(self, index: int) -> None:
        """Send this parameter's gradient after autograd has added to it. The earlier ones are complete by now."""
        if self._ready_bytes >= _BUCKET_BYTES * self._memory.size:
            self.send_ready()
        self._ready.append(index)
        self._ready_bytes += self.parameters[index].nbytes

    def send_ready(self) -> None:
        # An exception may have ended the backward before a gradient was there.
        indices = sorted(index for index in self._ready if self.parameters[index].grad is not None)
        self._ready = []
        self._ready_bytes = 0
        if indices:
            self._average_on_owners(indices)

    def wait(self) -> None:
        self.send_ready()

    def put_off_waiting(self) -> None:
        """It never waits by itself at the end of a backward."""

    def resume_waiting(self) -> None:
        """See `put_off_waiting`."""

    def broadcast_weights(self) -> None:
        self._memory.gather_(self._weights_topic, self._weights)

    def _average_on_owners(self, indices: list[int]) -> None:
        memory = self._memory
        parameters = [self.parameters[index] for index in indices]
        terms: list[list[Tensor]] = [[] for _ in range(memory.size)]
        for parameter in parameters:
            terms[self.owners[parameter]].append(_flat_gradient(parameter))
        names = ", ".join(self._names[index] for index in indices)
        topic = Topic("backward", f"the gradients of {self._model_name}: {names}", _RULE, _ADVICE)
        owned = [parameter for parameter in parameters if self.owners[parameter] == memory.rank]
        means = [torch.empty_like(parameter, memory_format=torch.contiguous_format) for parameter in owned]
        memory.sum_for_owners(topic, terms, [mean.view(-1) for mean in means], 1 / memory.size)
        for parameter in parameters:
            parameter.grad = None
        for parameter, mean in zip(owned, means, strict=True):
            parameter.grad = mean


def _flat_gradient(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    assert gradient is not None
    if gradient.layout != torch.strided:
        raise refusal("ddp_sharded", "reduce sparse gradients")
    return gradient.detach().reshape(-1)
