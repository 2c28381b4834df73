"""This rank's place among the tiles, and the moves between whole tensors and their tiles."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lite.collectives import all_sum, gather, replicate, split
from lite.errors import MisconfigurationException, invalid_choice

from .adapter import changes_forward
from .tile_check import TileCheck

AXES = ("data", "h", "w")
SPATIAL = ("h", "w")


class Grid:
    """This rank's place on the axes "data", "h" and "w". A script gets it as `lite.strategy.grid`.

    Args:
        mesh: A mesh with those axes. Without one it is a grid of one tile.
        groups: The process group of each axis. The default is the mesh's.
    """

    def __init__(self, mesh: DeviceMesh | None = None, groups: Mapping[str, dist.ProcessGroup] | None = None) -> None:
        self.mesh = mesh
        if groups is None:
            groups = {} if mesh is None else {axis: mesh.get_group(axis) for axis in AXES}
        self._groups = groups
        self._joined = False
        self._check = TileCheck()

    def group(self, axis: str) -> dist.ProcessGroup:
        """The ranks that differ from this one only along an axis.

        Args:
            axis: "data", "h" or "w".
        """
        if not self._has_group(axis):
            raise MisconfigurationException("This grid has no process groups. Call `.launch()` first, or use `run()`.")
        return self._groups[axis]

    def rank(self, axis: str) -> int:
        """This rank's position along an axis, counted from 0.

        Args:
            axis: "data", "h" or "w".
        """
        return self._groups[axis].rank() if self._has_group(axis) else 0

    def size(self, axis: str) -> int:
        """The number of ranks along an axis.

        Args:
            axis: "data", "h" or "w".
        """
        return self._groups[axis].size() if self._has_group(axis) else 1

    def split(self, x: Tensor, h: int | None = -2, w: int | None = -1) -> Tensor:
        """This rank's tile of a whole tensor. The first ranks get one more entry, as in `torch.tensor_split`.

        Args:
            x: The same on all ranks that share a sample.
            h: The dimension to cut along the axis "h", or None to leave that axis out.
            w: The same for "w".
        """
        cuts = self._cuts(x, h, w)
        if self._check.backwards_left:
            self._check.start()
        tile = x
        for axis, dim in cuts.items():
            tile = split(tile, dim, self.group(axis))
        if self._check.is_running and cuts:
            self._check.mark_as_cut(tile, x, cuts)
        return tile

    def gather(self, tile: Tensor, h: int | None = -2, w: int | None = -1) -> Tensor:
        """The whole tensor, on every rank that holds a tile of it.

        Args:
            tile: This rank's tile.
            h: The dimension that is cut along the axis "h", or None to leave that axis out.
            w: The same for "w".
        """
        self._joined = True
        cuts = self._cuts(tile, h, w)
        whole = tile
        for axis, dim in reversed(cuts.items()):
            whole = self._join(whole, axis, partial(gather, dim=dim))
        return whole

    def sum(self, share: Tensor, axes: str | Sequence[str] = SPATIAL) -> Tensor:
        """The sum of the tiles' shares, on every rank that holds one.

        Args:
            share: This rank's term, of the same shape on all tiles.
            axes: "h", "w" or both.
        """
        if share.ndim > 0:  # a single number without a gradient is a count, or is summed for a log
            self._joined = True
        for axis in self._cut_axes(axes):
            share = self._join(share, axis, all_sum)
        return share

    def replicate(self, x: Tensor, axes: str | Sequence[str] = SPATIAL) -> Tensor:
        """A whole tensor that may be combined with a tile, such as a field's mean that each tile subtracts.

        Args:
            x: The same on all ranks along `axes`.
            axes: "h", "w" or both.
        """
        for axis in self._cut_axes(axes):
            x = replicate(x, self.group(axis))
        return x

    def _join(self, part: Tensor, axis: str, primitive: Callable[..., Tensor]) -> Tensor:
        join = partial(primitive, group=self.group(axis))
        return self._check.join(part, axis, join) if self._check.is_running else join(part)

    def _has_group(self, axis: str) -> bool:
        if axis not in AXES:
            raise invalid_choice("axis", axis, AXES)
        return axis in self._groups

    def _cut_axes(self, axes: str | Sequence[str]) -> list[str]:
        """Those with more than one rank."""
        return [axis for axis in spatial_axes("axes", axes) if self.size(axis) > 1]

    def _cuts(self, x: Tensor, h: int | None, w: int | None) -> dict[str, int]:
        """Each axis along which `x` is cut, with the dimension of the cut."""
        if not isinstance(x, Tensor):
            raise MisconfigurationException(f"The grid splits and gathers tensors, but got a {type(x).__name__}.")
        dims = {axis: dim for axis, dim in (("h", h), ("w", w)) if dim is not None}
        distinct = {dim % x.ndim for dim in dims.values() if -x.ndim <= dim < x.ndim}
        if len(distinct) < len(dims):
            raise MisconfigurationException(
                f"`h={h}` and `w={w}` must be different dimensions of a tensor of shape {tuple(x.shape)}. "
                "Pass None for an axis that the tensor does not have."
            )
        return {axis: dim for axis, dim in dims.items() if self.size(axis) > 1}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}={self.size(axis)}" for axis in AXES)
        return f"Grid({sizes})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Grid":
        """A copy of a tiled model, for an average of weights say, works on the same tiles."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Groups cannot leave their process, so an unpickled model works on whole inputs."""
        return Grid, ()


def tile_check_of(grid: Grid) -> TileCheck:
    return grid._check


def as_tile(grid: Grid, output: Tensor, source: Tensor) -> Tensor:
    """A tiled layer's output, which is cut as `grid.split` cuts."""
    if grid._check.is_running:
        grid._check.mark_as_cut(output, source, grid._cuts(output, -2, -1))
    return output


def joined_since_last_asked(grid: Grid) -> bool:
    """Whether tiles were gathered or summed. A loss's graph does not show that if they had no gradient."""
    joined = grid._joined
    grid._joined = False
    return joined


def spatial_axes(argument: str, axes: str | Sequence[str]) -> list[str]:
    """The user's one name or several, checked."""
    names = [axes] if isinstance(axes, str) else list(axes)
    for name in names:
        if name not in SPATIAL:
            raise invalid_choice(argument, name, SPATIAL)
    return names


def check_layer(tiled: nn.Module, layer: object, serial_class: Any, grid: object) -> None:
    """Refuse a `layer` that `tiled` could not compute from its weight and bias alone."""
    name = type(tiled).__name__
    if not isinstance(layer, serial_class) or not isinstance(grid, Grid):
        raise MisconfigurationException(
            f"`{name}` takes a {serial_class.__name__} and `lite.strategy.grid`, but got a {type(layer).__name__} and "
            f"a {type(grid).__name__}."
        )
    if not isinstance(layer.weight, nn.Parameter) or nn.parameter.is_lazy(layer.weight):
        raise MisconfigurationException(
            f"`{name}` needs a layer whose weight is a plain parameter. Run a lazy layer once first, and apply "
            "parametrizations such as weight norm to the tiled layer."
        )
    if changes_forward(layer, serial_class):
        raise MisconfigurationException(
            f"`{name}` computes a plain {serial_class.__name__}, and would drop this {type(layer).__name__}'s own "
            "forward or hooks. Tile a plain layer, and add the rest around it."
        )
