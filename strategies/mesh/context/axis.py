"""The ranks of the context axis, and how tokens travel between them.

Gradients are averaged along this axis, as along `shard`. So the gradient of a rank's own tokens is kept N times too
large: the backward of a gather adds up the N ranks' gradients of the whole tensor.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lite.runtime.job import Job

from ..axis_group import AxisGroup, with_backward
from ..subjobs import job_along


class ContextAxis(AxisGroup):
    """The ranks that share each sequence. All ranks of the job make it together.

    Args:
        job: The whole job.
    """

    call = "a block whose tokens are split along the context axis"
    advice = "All ranks along the context axis must run the same blocks, and read the same outputs of blocks."

    def __init__(self, job: Job) -> None:
        # Ranks with other samples have other lengths and masks, and so launch other collectives.
        super().__init__(job.mesh.device_mesh(job.device.type, "context"), job_along(job, "context"))

    def bounds(self, length: int, index: int) -> tuple[int, int]:
        """Where a rank's tokens begin, and their number. The first ranks take what is left over."""
        per_rank, left_over = divmod(length, self.size)
        return per_rank * index + min(index, left_over), per_rank + (index < left_over)

    def can_split(self, length: int) -> bool:
        """Models take a single token for a step of decoding, so each rank needs two."""
        return length >= 2 * self.size

    def summed(self, term: Tensor, subject: str) -> Tensor:
        """The sum of the ranks' terms, on all of them."""
        one_each = [1] * self.size
        return self.all_to_all(term.expand(self.size, *term.shape), one_each, one_each, subject).sum(0)

    def used_in_parts(self, whole: Tensor) -> Tensor:
        """The same tensor, for a block that uses all of it on its own tokens. The backward completes its gradient."""
        return with_backward(whole, Tensor.detach, self._mean_gradient) if whole.requires_grad else whole

    def _mean_gradient(self, gradient: Tensor) -> Tensor:
        return self.summed(gradient, "the gradient of a block's argument") / self.size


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
