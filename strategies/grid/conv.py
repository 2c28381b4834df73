"""An ordinary convolution on tiles."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from lite.collectives.primitives import fetch
from lite.collectives.routing import spans
from lite.errors import MisconfigurationException

from .mesh import SPATIAL, Grid, as_tile, check_layer, spatial_axes

_DIMS = {"h": -2, "w": -1}


class Reach(NamedTuple):
    """How the kernel moves along one axis."""

    #: How many entries the dilated kernel covers.
    extent: int
    stride: int
    #: The padding at each end, and what fills it.
    before: int
    after: int
    mode: str

    def needed(self, held: list[range]) -> list[range]:
        """The input that each rank needs for its tile of the output, which is cut as `grid.split` would cut it."""
        length = held[-1].stop
        outputs = (self.before + length + self.after - self.extent) // self.stride + 1
        if outputs < len(held):
            raise MisconfigurationException(
                f"An axis of {length} gives the convolution {max(outputs, 0)} outputs, too few for {len(held)} tiles. "
                "Use a smaller grid, or gather the field before this layer."
            )
        if self.mode == "reflect" and max(self.before, self.after) >= length:
            raise MisconfigurationException(f"An axis of {length} is too short to reflect. Use less padding.")
        needed = []
        for part in spans(outputs, len(held)):
            first_window = part[0] * self.stride - self.before
            last_window = part[-1] * self.stride - self.before
            needed.append(range(first_window, last_window + self.extent))
        return needed


class TiledConv2d(nn.Module):
    """Maps a tile of a convolution's input to a tile of its output.

    Args:
        conv: The serial layer. This one takes over its parameters, under their names.
        grid: `lite.strategy.grid`.
        periodic: The axes that wrap around, whatever the padding mode. "w" suits latitudes and longitudes.
    """

    def __init__(self, conv: nn.Conv2d, grid: Grid, *, periodic: str | Sequence[str] = ()) -> None:
        super().__init__()
        check_layer(self, conv, nn.Conv2d, grid)
        periodic = spatial_axes("periodic", periodic)
        self.grid = grid
        self.weight = conv.weight
        self.bias = conv.bias
        self.stride = conv.stride
        self.dilation = conv.dilation
        self.groups = conv.groups
        self._reaches = {axis: _reach(conv, position, axis in periodic) for position, axis in enumerate(SPATIAL)}
        self._description: str = conv.extra_repr()
        if periodic:
            self._description += f", periodic={tuple(periodic)}"

    def forward(self, tile: Tensor) -> Tensor:
        source = tile
        # The second exchange includes the first one's halo, which brings the corners.
        for axis, reach in self._reaches.items():
            if self.grid.size(axis) > 1:
                halo = (reach.extent, reach.stride, reach.before, reach.after)
                tile = fetch(tile, _DIMS[axis], self.grid.group(axis), reach.needed, reach.mode, halo)
            elif reach.before or reach.after:
                sides = (0, 0, reach.before, reach.after) if axis == "h" else (reach.before, reach.after, 0, 0)
                tile = F.pad(tile, sides, "constant" if reach.mode == "zeros" else reach.mode)
        output = F.conv2d(tile, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)
        return as_tile(self.grid, output, source)

    def extra_repr(self) -> str:
        return self._description


def _reach(conv: nn.Conv2d, position: int, periodic: bool) -> Reach:
    extent = conv.dilation[position] * (conv.kernel_size[position] - 1) + 1
    if not isinstance(conv.padding, str):
        before = after = conv.padding[position]
    elif conv.padding == "same":
        before = (extent - 1) // 2
        after = extent // 2
    else:
        before = after = 0
    return Reach(extent, conv.stride[position], before, after, "circular" if periodic else conv.padding_mode)
