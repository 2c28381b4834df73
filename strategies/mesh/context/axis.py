"""The ranks of the context axis, and how tokens travel between them.

Gradients are averaged along this axis, as along `shard`. So the gradient of a rank's own tokens is kept N times too
large: the backward of a gather adds up the N ranks' gradients of the whole tensor.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lite.adapters.tensors import in_backward, never_compiled
from lite.collectives.channel import Channel
from lite.collectives.order import Topic
from lite.runtime.job import Job

from ..subjobs import job_along
from ..tensor.draws import OwnDraws

_CALL = "a block whose tokens are split along the context axis"
_ADVICE = "All ranks along the context axis must run the same blocks, and read the same outputs of blocks."


class ContextAxis:
    """The ranks that share each sequence. All ranks of the job make it together.

    Args:
        job: The whole job.
    """

    def __init__(self, job: Job) -> None:
        self.job = job_along(job, "context")
        self.mesh = job.mesh.device_mesh(job.device.type, "context")
        self.size = self.mesh.size()
        self.index = self.mesh.get_local_rank()
        self.draws = OwnDraws(self.mesh)
        self._channel = Channel(self.mesh.get_group(), job.channel.watchdog, job.device)

    def bounds(self, length: int, index: int) -> tuple[int, int]:
        """Where a rank's tokens begin, and their number. The first ranks take what is left over."""
        per_rank, left_over = divmod(length, self.size)
        return per_rank * index + min(index, left_over), per_rank + (index < left_over)

    def can_split(self, length: int) -> bool:
        """Models take a single token for a step of decoding, so each rank needs two."""
        return length >= 2 * self.size

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int], subject: str) -> Tensor:
        """Send each rank its number of rows in turn. The backward sends the gradients back."""
        arrived: Tensor = _AllToAll.apply(rows, self, sent, received, subject)  # type: ignore[no-untyped-call]
        return arrived

    def summed(self, term: Tensor, subject: str) -> Tensor:
        """The sum of the ranks' terms, on all of them."""
        one_each = [1] * self.size
        return self.all_to_all(term.expand(self.size, *term.shape), one_each, one_each, subject).sum(0)

    def used_in_parts(self, whole: Tensor) -> Tensor:
        """The same tensor, for a block that uses all of it on its own tokens. The backward completes its gradient."""
        return _UsedInParts.apply(whole, self) if whole.requires_grad else whole  # type: ignore[no-untyped-call]

    @never_compiled
    def send(self, rows: Tensor, sent: list[int], received: list[int], subject: str) -> Tensor:
        """`all_to_all`, without a backward."""
        # Only among these ranks: those with other samples have other lengths and masks, and so make other calls.
        self.job.channel.announce(Topic("backward" if in_backward() else "forward", subject, _ADVICE))
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        group = self._channel.group
        aliases = arrived.detach(), rows.detach().contiguous()  # the backend may hold them, but not their graphs
        work = dist.all_to_all_single(*aliases, received, sent, group=group, async_op=True)
        self._channel.wait(_CALL, work)
        return arrived


@dataclass(frozen=True)
class Split:
    """Sequences of one length, cut into one run of tokens for each rank."""

    axis: ContextAxis
    length: int
    #: Whose tokens they are. Collectives that had the same subject in all blocks would need a meeting in each.
    block: str = field(default="the model", compare=False)

    @cached_property
    def lengths(self) -> list[int]:
        return [self.axis.bounds(self.length, index)[1] for index in range(self.axis.size)]

    @cached_property
    def start(self) -> int:
        return self.axis.bounds(self.length, self.axis.index)[0]

    @property
    def own_length(self) -> int:
        return self.lengths[self.axis.index]

    def narrowed(self, whole: Tensor, dimension: int) -> Tensor:
        """A view of this rank's tokens."""
        return whole.narrow(dimension, self.start, self.own_length)

    def gathered(self, part: Tensor, dimension: int, subject: str) -> Tensor:
        """All ranks' tokens."""
        rows = part.movedim(dimension, 0)
        return self.from_all(rows.expand(self.axis.size, *rows.shape), subject).movedim(0, dimension)

    def from_all(self, for_each: Tensor, subject: str) -> Tensor:
        """From (ranks, own tokens, ...) to (all tokens, ...): each rank gets what the others have for it."""
        sent = [self.own_length] * self.axis.size
        return self.axis.all_to_all(for_each.flatten(0, 1), sent, self.lengths, f"{subject} of {self.block}")

    def to_owners(self, rows: Tensor, subject: str) -> Tensor:
        """The reverse of `from_all`."""
        received = [self.own_length] * self.axis.size
        arrived = self.axis.all_to_all(rows, self.lengths, received, f"{subject} of {self.block}")
        return torch.unflatten(arrived, 0, (self.axis.size, -1))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, axis: ContextAxis, sent: list[int], received: list[int], subject: str
    ) -> Tensor:
        context.axis = axis
        context.way_back = received, sent, f"the gradient of {subject}"
        return axis.send(rows, sent, received, subject)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.axis.all_to_all(gradient, *context.way_back), None, None, None, None


class _UsedInParts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, axis: ContextAxis) -> Tensor:
        context.axis = axis
        return whole.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.axis.summed(gradient, "the gradient of a block's argument") / context.axis.size, None
