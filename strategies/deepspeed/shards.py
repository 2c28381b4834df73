"""Where a rank keeps its shard of each trained parameter."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from . import adapter


@dataclass(frozen=True, eq=False)
class Shard:
    """A parameter's elements from `start` to `stop`, which lie at `offset` in a flat tensor of master weights."""

    name: str
    parameter: nn.Parameter
    master: Tensor
    offset: int
    start: int
    stop: int

    @classmethod
    def at(cls, name: str, parameter: nn.Parameter, master: Tensor, position: int) -> "Shard":
        """From one of `Zero.positions`."""
        if adapter.is_partitioned(parameter):
            partition, start = adapter.own_partition(parameter)
            return cls(name, parameter, master, position, start, start + len(partition))
        start = min(max(-position, 0), parameter.numel())
        stop = min(max(len(master) - position, 0), parameter.numel())
        return cls(name, parameter, master, max(position + start, 0), start, stop)

    def of(self, flat: Tensor) -> Tensor:
        """The same elements in any tensor that is laid out as `master` is."""
        return flat.detach()[self.offset : self.offset + self.stop - self.start]

    def on_its_own(self) -> "Shard":
        """The same elements, with a master that is a view of just them."""
        return replace(self, master=self.of(self.master).requires_grad_(), offset=0)
