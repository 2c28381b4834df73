"""The ranks as a data x h x w mesh, and the moves between whole tensors and their tiles."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lite.collectives import all_sum, gather, replicate, split
from lite.errors import MisconfigurationException, invalid_choice

AXES = ("data", "h", "w")
SPATIAL = ("h", "w")


def own_group(rows: Tensor, timeout: timedelta) -> dist.ProcessGroup:
    """Make a group of each row of ranks, and return the one that this rank is in."""
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(rows.tolist(), timeout=timeout)[0]
    return group


def build_mesh(ranks: Tensor, device_type: str, timeout: timedelta) -> DeviceMesh:
    """The groups are made here, since those of `init_device_mesh` would not have the job's timeout."""
    groups = [own_group(ranks.movedim(dim, -1).flatten(0, 1), timeout) for dim in range(len(AXES))]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=AXES)


class Grid:
    """This rank's place on the axes "data", "h" and "w". Without a mesh it is a grid of one tile."""

    def __init__(self, mesh: DeviceMesh | None = None) -> None:
        self.mesh = mesh
        self._groups = {} if mesh is None else {axis: mesh.get_group(axis) for axis in AXES}
        # Whether tiles were joined since the last backward, which its graph does not show if they had no gradient.
        self._joined = False

    def group(self, axis: str) -> dist.ProcessGroup:
        """The ranks that differ from this one only along `axis`."""
        if _checked(axis) not in self._groups:
            raise MisconfigurationException("This grid has no process groups. Call `.launch()` first, or use `run()`.")
        return self._groups[axis]

    def rank(self, axis: str) -> int:
        return self._groups[axis].rank() if _checked(axis) in self._groups else 0

    def size(self, axis: str) -> int:
        return self._groups[axis].size() if _checked(axis) in self._groups else 1

    def split(self, x: Tensor, h: int | None = -2, w: int | None = -1) -> Tensor:
        """This rank's tile of a whole tensor. `h` and `w` are the dimensions to cut; None leaves that axis out."""
        for group, dim in self._cuts(x, h, w):
            x = split(x, dim, group)
        return x

    def gather(self, tile: Tensor, h: int | None = -2, w: int | None = -1) -> Tensor:
        """The whole tensor, on every rank that holds a tile of it."""
        self._joined = True
        for group, dim in reversed(self._cuts(tile, h, w)):
            tile = gather(tile, dim, group)
        return tile

    def sum(self, share: Tensor, axes: str | Sequence[str] = SPATIAL) -> Tensor:
        """The sum of the tiles' shares, on every rank that holds one."""
        self._joined |= share.ndim > 0  # a single number without a gradient is a count, or is summed for a log
        for group in self._along(axes):
            share = all_sum(share, group)
        return share

    def replicate(self, x: Tensor, axes: str | Sequence[str] = SPATIAL) -> Tensor:
        """A whole tensor made fit to combine with a tile, such as a field's mean that each tile subtracts."""
        for group in self._along(axes):
            x = replicate(x, group)
        return x

    def _along(self, axes: str | Sequence[str]) -> Iterator[dist.ProcessGroup]:
        for axis in [axes] if isinstance(axes, str) else axes:
            if axis not in SPATIAL:
                raise invalid_choice("axes", axis, SPATIAL)
            if self.size(axis) > 1:
                yield self.group(axis)

    def _cuts(self, x: Tensor, h: int | None, w: int | None) -> list[tuple[dist.ProcessGroup, int]]:
        if not isinstance(x, torch.Tensor):
            raise MisconfigurationException(f"The grid splits and gathers tensors, but got a {type(x).__name__}.")
        dims = {axis: dim for axis, dim in zip(SPATIAL, (h, w), strict=True) if dim is not None}
        if len({dim % x.ndim for dim in dims.values() if -x.ndim <= dim < x.ndim}) < len(dims):
            raise MisconfigurationException(
                f"`h={h}` and `w={w}` must be different dimensions of a tensor of shape {tuple(x.shape)}. "
                "Pass None for an axis that the tensor does not have."
            )
        return [(group, dim) for axis, dim in dims.items() for group in self._along(axis)]

    def __repr__(self) -> str:
        return f"Grid({', '.join(f'{axis}={self.size(axis)}' for axis in AXES)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Grid":
        """A copy of a tiled model, for an average of weights say, works on the same tiles."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Groups cannot leave their process, so an unpickled model works on whole inputs."""
        return Grid, ()


def check_layer(owner: object, layer: object, kind: Any, grid: object) -> None:
    name = type(owner).__name__
    if not isinstance(layer, kind) or not isinstance(grid, Grid):
        raise MisconfigurationException(
            f"`{name}` takes a {kind.__name__} and `lite.strategy.grid`, but got a {type(layer).__name__} and a "
            f"{type(grid).__name__}."
        )
    if not isinstance(layer.weight, torch.nn.Parameter) or torch.nn.parameter.is_lazy(layer.weight):
        raise MisconfigurationException(
            f"`{name}` needs a layer whose weight is a plain parameter. Run a lazy layer once first, and apply "
            "parametrizations such as weight norm to the tiled layer."
        )
    overrides = any(getattr(type(layer), it, 0) is not getattr(kind, it, 0) for it in ("forward", "_conv_forward"))
    if overrides or layer._forward_hooks or layer._forward_pre_hooks:
        raise MisconfigurationException(
            f"`{name}` computes a plain {kind.__name__}, and would drop this {type(layer).__name__}'s own forward or "
            "hooks. Tile a plain layer, and add the rest around it."
        )


def _checked(axis: str) -> str:
    if axis not in AXES:
        raise invalid_choice("axis", axis, AXES)
    return axis
