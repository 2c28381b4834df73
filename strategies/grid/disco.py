"""The discrete-continuous (DISCO) convolution on the sphere and its transpose, on tiles."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lite.adapters.tensors import never_compiled
from lite.collectives.primitives import all_to_all, reduce_scatter
from lite.collectives.routing import spans
from lite.errors import MisconfigurationException, import_extra

from .adapter import sparse_basis, state_for_a_copy
from .mesh import SPATIAL, Grid, as_tile, check_layer
from .rings import Rings, Taps


class _TiledDisco(nn.Module):
    """A layer has two parts: the filter basis, which acts on each channel by itself, and weights that mix channels."""

    _transposed: bool

    def __init__(self, layer: Any, grid: Grid) -> None:
        super().__init__()
        harmonics = import_extra("torch_harmonics", "harmonics")
        serial = harmonics.DiscreteContinuousConvTransposeS2 if self._transposed else harmonics.DiscreteContinuousConvS2
        check_layer(self, layer, serial, grid)
        self.grid = grid
        self.weight = layer.weight
        self.bias = layer.bias
        self.groups = layer.groups
        self.in_shape = (layer.nlat_in, layer.nlon_in)
        self.out_shape = (layer.nlat_out, layer.nlon_out)
        for axis, length_in, length_out in zip(SPATIAL, self.in_shape, self.out_shape, strict=True):
            if min(length_in, length_out) < grid.size(axis):
                raise MisconfigurationException(
                    f"A layer from {self.in_shape} to {self.out_shape} is too small for {grid}. Use a smaller grid."
                )
        self._width = max(layer.nlon_in, layer.nlon_out)
        # Not buffers: a cast of the model would round them, and they are needed on the CPU only.
        self._taps = self._taps_of(layer)
        self._rings: dict[tuple[torch.device, torch.dtype], Rings] = {}

    def _taps_of(self, layer: Any) -> Taps:
        basis = sparse_basis(layer)
        row_of_point = basis.point // self._width
        return Taps(
            function=basis.function,
            row_in=basis.row if self._transposed else row_of_point,
            row_out=row_of_point if self._transposed else basis.row,
            longitude=basis.point % self._width,
            value=basis.value.double(),
        )

    def _check(self, tile: Tensor) -> None:
        height, width = self.in_shape
        expected = (self.weight.size(1) * self.groups, len(self._own("h", height)), len(self._own("w", width)))
        if tile.shape[1:] != expected:
            raise MisconfigurationException(
                f"{type(self).__name__} expects tile ({self.grid.rank('h')}, {self.grid.rank('w')}) of a field of "
                f"{self.in_shape} to have shape (batch, {', '.join(map(str, expected))}), but got {tuple(tile.shape)}. "
                "Pass `grid.split(x)`."
            )

    def _own(self, axis: str, length: int) -> range:
        return spans(length, self.grid.size(axis))[self.grid.rank(axis)]

    @never_compiled
    def _contract(self, tile: Tensor, apply: Callable[[Rings, Tensor], Tensor]) -> Tensor:
        """Apply the basis to each channel of each sample: the only step in which tiles need each other."""
        grid = self.grid
        rows_out = self.out_shape[0]
        fields = tile.flatten(0, 1)
        if grid.size("w") > 1:  # whole circles of latitude, of fewer fields
            fields = all_to_all(fields, split_dim=0, gather_dim=-1, group=grid.group("w"))
        fields = fields.to(torch.promote_types(tile.dtype, torch.float32))  # FFTs need it
        rings = self._rings_like(fields)
        fields = apply(rings, fields)
        if grid.size("h") > 1:  # what this rank's rows give may belong to the rows of its neighbours
            fields = reduce_scatter(fields, -2, grid.group("h"), start=rings.start, length=rows_out)
        elif rings.rows < rows_out:
            fields = F.pad(fields, (0, 0, rings.start, rows_out - rings.start - rings.rows))
        fields = fields.to(tile.dtype)
        if grid.size("w") > 1:
            fields = all_to_all(fields, split_dim=-1, gather_dim=0, group=grid.group("w"))
        return fields.reshape(*tile.shape[:2], *fields.shape[1:])

    def _rings_like(self, fields: Tensor) -> Rings:
        key = (fields.device, fields.dtype)
        if key not in self._rings:
            with torch.inference_mode(False):  # they are kept, and training may follow
                own_rows = self._own("h", self.in_shape[0])
                self._rings[key] = Rings(self._taps, own_rows, self.weight.size(2), self._width, fields)
        return self._rings[key]

    def _finish(self, output: Tensor, tile: Tensor) -> Tensor:
        output = output if self.bias is None else output + self.bias.view(-1, 1, 1)
        return as_tile(self.grid, output, tile)

    def extra_repr(self) -> str:
        channels = f"{self.weight.size(1) * self.groups}, {self.weight.size(0)}"
        return f"{channels}, in_shape={self.in_shape}, out_shape={self.out_shape}, groups={self.groups}"

    def __getstate__(self) -> dict[str, Any]:
        return state_for_a_copy(self) | {"_rings": {}}  # a copy may be on another grid


class TiledDiscoConv(_TiledDisco):
    """A DISCO convolution that maps a tile of its input to a tile of its output.

    Args:
        layer: A `torch_harmonics.DiscreteContinuousConvS2`. This one takes over its parameters, under their names.
        grid: `lite.strategy.grid`.
    """

    _transposed = False

    def forward(self, tile: Tensor) -> Tensor:
        self._check(tile)
        # (batch, channels, functions, rows, longitudes)
        responses = self._contract(tile, lambda rings, fields: rings.analyse(fields, self.out_shape[1]))
        tile_shape = responses.shape[-2:]
        # For each group: (its outputs, its inputs x functions) @ (its inputs x functions, points)
        weight = self.weight.flatten(1).unflatten(0, (self.groups, -1))
        mixed = weight @ responses.reshape(len(tile), self.groups, weight.size(2), tile_shape.numel())
        return self._finish(mixed.flatten(1, 2).unflatten(2, tile_shape), tile)


class TiledDiscoConvTranspose(_TiledDisco):
    """A transposed DISCO convolution that maps a tile of its input to a tile of its output.

    Args:
        layer: A `torch_harmonics.DiscreteContinuousConvTransposeS2`. This one takes over its parameters, under their
            names.
        grid: `lite.strategy.grid`.
    """

    _transposed = True

    def forward(self, tile: Tensor) -> Tensor:
        self._check(tile)
        channels, inputs, functions = self.weight.shape
        # For each group: (its outputs x functions, its inputs) @ (its inputs, points)
        weight = self.weight.transpose(1, 2).reshape(self.groups, -1, inputs)
        mixed = weight @ tile.flatten(2).unflatten(1, (self.groups, inputs))
        coefficients = mixed.reshape(len(tile), channels, functions, *tile.shape[2:])
        return self._finish(self._contract(coefficients, Rings.synthesise), tile)
