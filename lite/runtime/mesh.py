"""How the ranks are arranged. Nothing else in Lite does arithmetic on ranks."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lite.adapters.gloo import one_worker_per_group
from lite.runtime.groups import make_groups_of, make_own_group


@dataclass(frozen=True)
class Axis:
    """One direction of the mesh, and what differs between the ranks along it."""

    name: str
    size: int
    #: Whether the ranks along it get different samples.
    splits_data: bool
    #: Whether the ranks along it hold different weights.
    splits_weights: bool
    #: Whether torch's DTensors are spread along it.
    has_dtensors: bool = False


def replicate_axis(size: int) -> Axis:
    """Copies of the model, each with samples of its own."""
    return Axis("replicate", size, splits_data=True, splits_weights=False)


def shard_axis(size: int) -> Axis:
    """Ranks with samples of their own that each hold a part of every weight."""
    return Axis("shard", size, splits_data=True, splits_weights=True)


@dataclass(frozen=True)
class Mesh:
    """The job's ranks as a grid with named axes, seen from one rank. Along the last axis the ranks are consecutive.

    An axis that the mesh does not have counts as one of size 1, so code may ask for any name.
    """

    axes: tuple[Axis, ...]
    rank: int = 0
    #: How long a rank may wait in one of the mesh's groups, in seconds.
    timeout: float = 1800.0
    _groups: dict[tuple[int, ...], dist.ProcessGroup] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Mesh, (self.axes, self.rank, self.timeout)  # a group belongs to the process that made it

    @cached_property
    def world_size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def seen_from(self, rank: int) -> "Mesh":
        """The same arrangement, with answers for another rank."""
        return Mesh(self.axes, rank, self.timeout)

    # Along axes

    def size(self, *names: str) -> int:
        """The number of ranks along these axes together."""
        return math.prod(axis.size for axis in self.axes if axis.name in names)

    def index(self, *names: str) -> int:
        """This rank's position along these axes, counted from 0."""
        return self.ranks_along(*names).index(self.rank)

    def ranks_along(self, *names: str) -> list[int]:
        """This rank and those that differ from it only along these axes, in ascending order."""
        lines = self._lines(names)
        holds_this_rank = (lines == self.rank).any(axis=1)
        ranks: list[int] = lines[holds_this_rank][0].tolist()
        return ranks

    def group(self, *names: str) -> dist.ProcessGroup:
        """The process group of `ranks_along(*names)`. All ranks of the job make the first call for it together."""
        if self.size(*names) == self.world_size:
            assert dist.group.WORLD is not None
            return dist.group.WORLD
        key = tuple(position for position, axis in enumerate(self.axes) if axis.name in names and axis.size > 1)
        if key not in self._groups:
            members = self._lines(names).tolist()
            with self.making_groups():
                own_group = make_groups_of(members, self.timeout) if key else make_own_group(self.timeout)
            assert own_group is not None
            self._groups[key] = own_group
        return self._groups[key]

    def making_groups(self) -> AbstractContextManager[None]:
        """Surrounds the making of the mesh's groups, torch's default one included."""
        return one_worker_per_group() if any(axis.has_dtensors for axis in self.axes) else nullcontext()

    def device_mesh(self, device_type: str, *dimensions: str | tuple[str, ...]) -> DeviceMesh:
        """torch's view of these axes, which come in the mesh's order. All ranks make the first call together.

        A tuple of axes becomes one dimension, which has the name of the first.
        """
        merged = [(dimension,) if isinstance(dimension, str) else dimension for dimension in dimensions]
        names = tuple(axes[0] for axes in merged)
        # Made from groups, it keeps the job's backend and timeout, and does not look at the machine's GPUs.
        groups = [self.group(*axes) for axes in merged]
        if len(names) == 1:
            return DeviceMesh.from_group(groups[0], device_type, mesh_dim_names=names)
        members = self.ranks_along(*(name for axes in merged for name in axes))
        ranks = torch.tensor(members, device="cpu").view([self.size(*axes) for axes in merged])
        return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=names)

    # Data

    @cached_property
    def data_axes(self) -> tuple[str, ...]:
        """The axes along which the samples differ."""
        return tuple(axis.name for axis in self.axes if axis.splits_data)

    @cached_property
    def same_data_axes(self) -> tuple[str, ...]:
        """The axes along which the ranks work on the same samples."""
        return tuple(axis.name for axis in self.axes if not axis.splits_data)

    @cached_property
    def data_count(self) -> int:
        """Into how many shares the data is split."""
        return self.size(*self.data_axes)

    @cached_property
    def data_index(self) -> int:
        """Which share of the data this rank gets."""
        return self.index(*self.data_axes)

    @cached_property
    def same_data_ranks(self) -> list[int]:
        """The ranks that get the same samples as this one, itself included."""
        return self.ranks_along(*self.same_data_axes)

    @cached_property
    def data_leaders(self) -> list[int]:
        """For each share of the data in turn, the first rank that gets it."""
        return self.seen_from(0).ranks_along(*self.data_axes)

    @cached_property
    def leads_data(self) -> bool:
        """True on one rank of each data-parallel shard."""
        return self.rank == self.same_data_ranks[0]

    @cached_property
    def model_axes(self) -> tuple[str, ...]:
        """The tensor, context and pipeline axes: their ranks split the model, and get the same samples whole."""
        return tuple(axis.name for axis in self.axes if axis.splits_weights and not axis.splits_data)

    @cached_property
    def counted_ranks(self) -> list[int]:
        """One rank of each data-parallel shard that has the model's outputs: the last stage's first."""
        first_of_last_stage = self.seen_from(0).ranks_along("pipeline")[-1]
        return self.seen_from(first_of_last_stage).ranks_along(*self.data_axes)

    # Weights

    @cached_property
    def same_weights_ranks(self) -> list[int]:
        """The ranks that hold the same weights, or the same parts of them, as this one, itself included."""
        return self.ranks_along(*(axis.name for axis in self.axes if not axis.splits_weights))

    def _lines(self, names: tuple[str, ...]) -> np.ndarray:
        """All ranks, with one row for each set of those that differ only along these axes."""
        ranks = np.arange(self.world_size).reshape([axis.size for axis in self.axes])
        chosen = [position for position, axis in enumerate(self.axes) if axis.name in names]
        others = [position for position in range(len(self.axes)) if position not in chosen]
        return ranks.transpose(*others, *chosen).reshape(-1, self.size(*names))
