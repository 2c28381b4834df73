"""The exchanges among the ranks of the tensor axis, each with its backward."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from lite.adapters.backward import unnoticed
from lite.adapters.nn import parameter_table
from lite.adapters.tensors import write_count
from lite.collectives.order import Topic
from lite.runtime.job import Job

from ...common.transport import shared_memory_of
from ..adapter import arrived
from ..axis_group import AxisGroup, with_backward


class TensorAxis(AxisGroup):
    """The ranks that each compute a part of a layer. They make it together.

    The exchanges take and give plain tensors, which spares each operation DTensor's dispatch. Under `torch.compile`
    they go through DTensor, which the compiler knows.

    Args:
        mesh: torch's view of the axis.
        job: The job along it.
    """

    call = "a layer that is split along the tensor axis"
    advice = (
        "Ranks along the tensor axis must run the same layers on the same samples. Take the same path through the "
        "model on all of them, and let none skip a `backward`."
    )

    def __init__(self, mesh: DeviceMesh, job: Job) -> None:
        super().__init__(mesh, job)
        self._memory = shared_memory_of(job) if job.device.type == "cpu" else None
        #: The latest input of a colwise layer, what tells whether it is still the same, and `used_in_parts` of it.
        self._shared: tuple[Tensor, tuple[int, bool], Tensor] | None = None

    def used_in_parts(self, tensor: Tensor) -> Tensor:
        """The same whole tensor, for work of which each rank does a part. The backward adds up their gradients."""
        if isinstance(tensor, DTensor):
            return completed(tensor.redistribute(self.mesh, [Replicate()]).to_local(grad_placements=[Partial()]))
        if torch.compiler.is_compiling():
            return self._spread(tensor, Replicate()).to_local(grad_placements=[Partial()])
        return with_backward(tensor, Tensor.detach, self.summed) if tensor.requires_grad else tensor

    def shared_input(self, tensor: Tensor) -> Tensor:
        """`used_in_parts`, with one exchange for layers in a row that take one input, such as queries and keys."""
        if torch.compiler.is_compiling() or not tensor.requires_grad or tensor.is_inference():
            return self.used_in_parts(tensor)
        state = (write_count(tensor), torch.is_grad_enabled())
        if self._shared is None or self._shared[0] is not tensor or self._shared[1] != state:
            self._shared = tensor, state, self.used_in_parts(tensor)
        return self._shared[2]

    def summed(self, part: Tensor) -> Tensor:
        """The sum of the ranks' results."""
        if torch.compiler.is_compiling():
            return self._spread(part, Partial()).full_tensor()
        self._shared = None
        return with_backward(part, self._add_up, self.used_in_parts)

    def joined(self, part: Tensor, dimension: int, length: int) -> Tensor:
        """The ranks' results side by side, which makes them `length` long in this dimension."""
        dimension %= part.ndim
        if not torch.compiler.is_compiling():
            forward = partial(self._put_together, dimension=dimension, length=length)
            return with_backward(part, forward, partial(self.own_part, dimension=dimension))
        shape = [*part.shape[:dimension], length, *part.shape[dimension + 1 :]]
        strides = torch.empty(shape, device="meta").stride()
        return self._spread(part, Shard(dimension), shape=torch.Size(shape), stride=strides).full_tensor()

    def own_part(self, whole: Tensor, dimension: int) -> Tensor:
        """The reverse of `joined`."""
        dimension %= whole.ndim
        if torch.compiler.is_compiling():
            return self._spread(whole, Replicate()).redistribute(self.mesh, [Shard(dimension)]).to_local()
        length = whole.shape[dimension]

        def forward(whole: Tensor) -> Tensor:
            part = whole.narrow(dimension, *self.bounds(length, self.index))
            return part.clone(memory_format=torch.contiguous_format)

        return with_backward(whole, forward, partial(self.joined, dimension=dimension, length=length))

    def split_weight(self, layer: nn.Module, key: str, placement: Placement) -> None:
        """Make a layer's parameter, if it has this one, a DTensor. Each rank takes its part, so nothing is sent."""
        weight = parameter_table(layer).get(key)
        if weight is not None:
            part = distribute_tensor(weight.detach(), self.mesh, [placement], src_data_rank=None)
            parameter_table(layer)[key] = nn.Parameter(part, weight.requires_grad)

    def _add_up(self, part: Tensor) -> Tensor:
        """`summed`, without a backward."""
        self._announce(f"a sum of {part.numel()} values")
        total = part.detach().clone(memory_format=torch.contiguous_format)
        if self._memory is not None:
            self._memory.sum_(self.call, total.view(-1))
        else:
            alias = total.detach()  # the backend may hold it for a while, and `total` is about to get a graph
            with unnoticed():
                self._channel.wait(self.call, dist.all_reduce(alias, group=self._channel.group, async_op=True))
        return total

    def _put_together(self, part: Tensor, dimension: int, length: int) -> Tensor:
        """`joined`, without a backward."""
        _, longest = self.bounds(length, 0)
        padded = part.new_empty(self.size, *part.shape[:dimension], longest, *part.shape[dimension + 1 :])
        self._announce(f"joining {padded.numel()} values")
        padded[self.index].narrow(dimension, 0, part.shape[dimension]).copy_(part.detach())
        if self._memory is not None:
            self._memory.gather_(self.call, padded.flatten(1).unbind())
        else:
            with unnoticed():
                work = dist.all_gather(list(padded), padded[self.index], group=self._channel.group, async_op=True)
            self._channel.wait(self.call, work)
        lengths = [self.bounds(length, index)[1] for index in range(self.size)]
        return torch.cat([row.narrow(dimension, 0, own) for row, own in zip(padded, lengths, strict=True)], dimension)

    def _announce(self, subject: str) -> None:
        self.job.channel.announce(Topic(self.call, subject, self.advice))

    def _spread(self, tensor: Tensor, placement: Any, **form: Any) -> DTensor:
        return DTensor.from_local(tensor, self.mesh, [placement], run_check=False, **form)


def completed(tensor: Tensor) -> Tensor:
    """An ordinary tensor. DTensor returns a view that may not be changed in place, of a result still on its way."""
    return _Completed.apply(tensor)  # type: ignore[no-any-return, no-untyped-call]


class _Completed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return arrived(tensor).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient
