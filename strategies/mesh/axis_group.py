"""What the tensor, context and expert axes share: a group of ranks, and collectives that have a backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lite.adapters.tensors import in_backward, never_compiled
from lite.collectives.channel import Channel
from lite.collectives.order import Topic
from lite.runtime.job import Job

from .draws import OwnDraws
from .layout import chunk_bounds


class AxisGroup:
    """The ranks along one axis.

    Args:
        mesh: torch's view of the axis.
        job: That of the ranks which must launch this axis's collectives in one order.
    """

    #: For errors: what needs the collectives, and what to do if the ranks come to different ones.
    call: str
    advice: str

    def __init__(self, mesh: DeviceMesh, job: Job) -> None:
        self.mesh = mesh
        self.job = job
        self.size = mesh.size()
        self.index = mesh.get_local_rank()
        self.draws = OwnDraws(mesh)
        self._channel = Channel(mesh.get_group(), job.channel.watchdog, job.device)

    def bounds(self, length: int, index: int) -> tuple[int, int]:
        """Where a rank's part of a dimension begins, and its length."""
        return chunk_bounds(length, self.size, index)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int], subject: str) -> Tensor:
        """Send each rank its number of rows in turn. The backward sends the gradients back."""
        forward = partial(self.send, sent=sent, received=received, subject=subject)
        backward = partial(self.all_to_all, sent=received, received=sent, subject=f"the gradient of {subject}")
        return with_backward(rows, forward, backward)

    @never_compiled
    def send(self, rows: Tensor, sent: list[int], received: list[int], subject: str) -> Tensor:
        """`all_to_all`, without a backward."""
        self.job.channel.announce(Topic("backward" if in_backward() else "forward", subject, self.advice))
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        aliases = arrived.detach(), rows.detach().contiguous()  # the backend may hold them, but not their graphs
        work = dist.all_to_all_single(*aliases, received, sent, group=self._channel.group, async_op=True)
        self._channel.wait(self.call, work)
        return arrived


def with_backward(tensor: Tensor, forward: Callable[[Any], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    """`forward(tensor)`, whose gradient goes through `backward`. The graph keeps that function, and nothing else."""
    return _WithBackward.apply(tensor, forward, backward)  # type: ignore[no-any-return, no-untyped-call]


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Callable[..., Tensor], backward: Any) -> Tensor:
        context.function = backward
        return forward(tensor)

    @staticmethod
    @never_compiled
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.function(gradient), None, None
