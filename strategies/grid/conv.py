"""An ordinary convolution on tiles."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from lite.collectives.primitives import fetch, spans
from lite.errors import MisconfigurationException, invalid_choice

from .mesh import SPATIAL, Grid, check_layer


class Reach(NamedTuple):
    """How the kernel moves along one axis."""

    extent: int
    stride: int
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
        return [
            range(part[0] * self.stride - self.before, part[-1] * self.stride - self.before + self.extent)
            for part in spans(outputs, len(held))
        ]


class TiledConv2d(nn.Module):
    """Maps a tile of `conv`'s input to a tile of its output. It takes over `conv`'s parameters, under their names.

    The axes in `periodic` wrap around, whatever `conv`'s padding mode: "w" suits a field of latitudes and longitudes.
    """

    def __init__(self, conv: nn.Conv2d, grid: Grid, *, periodic: str | Sequence[str] = ()) -> None:
        super().__init__()
        check_layer(self, conv, nn.Conv2d, grid)
        periodic = [periodic] if isinstance(periodic, str) else periodic
        for axis in set(periodic) - set(SPATIAL):
            raise invalid_choice("periodic", axis, SPATIAL)
        self.grid, self.weight, self.bias = grid, conv.weight, conv.bias
        self.stride, self.dilation, self.groups = conv.stride, conv.dilation, conv.groups
        self._reaches = {}
        for at, axis in enumerate(SPATIAL):
            extent = conv.dilation[at] * (conv.kernel_size[at] - 1) + 1
            if isinstance(conv.padding, str):
                padding = ((extent - 1) // 2, extent // 2) if conv.padding == "same" else (0, 0)
            else:
                padding = (conv.padding[at], conv.padding[at])
            mode = "circular" if axis in periodic else conv.padding_mode
            self._reaches[axis] = Reach(extent, conv.stride[at], *padding, mode)
        self._description = f"{conv.extra_repr()}{f', periodic={tuple(periodic)}' if periodic else ''}"

    def forward(self, tile: Tensor) -> Tensor:
        # The second exchange includes the first one's halo, which brings the corners.
        for dim, (axis, reach) in enumerate(self._reaches.items(), -2):
            if self.grid.size(axis) > 1:
                tile = fetch(tile, dim, self.grid.group(axis), reach.needed, reach.mode, tuple(reach[:4]))
            elif reach.before or reach.after:
                sides = (0, 0, reach.before, reach.after) if axis == "h" else (reach.before, reach.after, 0, 0)
                tile = F.pad(tile, sides, "constant" if reach.mode == "zeros" else reach.mode)
        return F.conv2d(tile, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)

    def extra_repr(self) -> str:
        return self._description
