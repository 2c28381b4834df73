"""The discrete-continuous (DISCO) convolution on the sphere and its transpose, on tiles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo as eager

from lite.collectives.primitives import all_to_all, reduce_scatter, spans
from lite.errors import MisconfigurationException, import_extra

from .mesh import SPATIAL, Grid, check_layer
from .rings import Rings, Taps


class _TiledDisco(nn.Module):
    _transposed: bool

    def __init__(self, layer: Any, grid: Grid) -> None:
        super().__init__()
        harmonics = import_extra("torch_harmonics", "harmonics")
        serial = harmonics.DiscreteContinuousConvTransposeS2 if self._transposed else harmonics.DiscreteContinuousConvS2
        check_layer(self, layer, serial, grid)
        self.grid, self.weight, self.bias, self.groups = grid, layer.weight, layer.bias, layer.groups
        self.in_shape, self.out_shape = (layer.nlat_in, layer.nlon_in), (layer.nlat_out, layer.nlon_out)
        for axis, *lengths in zip(SPATIAL, self.in_shape, self.out_shape, strict=True):
            if min(lengths) < grid.size(axis):
                raise MisconfigurationException(
                    f"A layer from {self.in_shape} to {self.out_shape} is too small for {grid}. Use a smaller grid."
                )
        # The basis is indexed by a row of the sphere with fewer longitudes and a point of the other.
        self._width = max(layer.nlon_in, layer.nlon_out)
        row, point = layer.psi_row_idx.cpu(), layer.psi_col_idx.cpu()
        rows = (row, point // self._width) if self._transposed else (point // self._width, row)
        # Not buffers: a cast of the model would round them, and they are needed on the CPU only.
        self._taps = Taps(layer.psi_ker_idx.cpu(), *rows, point % self._width, layer.psi_vals.cpu().double())
        self._rings: dict[tuple[torch.device, torch.dtype], Rings] = {}

    def _check(self, tile: Tensor) -> None:
        own = [len(self._own(axis, length)) for axis, length in zip(SPATIAL, self.in_shape, strict=True)]
        expected = (self.weight.size(1) * self.groups, *own)
        if tile.shape[1:] != expected:
            raise MisconfigurationException(
                f"{type(self).__name__} expects tile ({self.grid.rank('h')}, {self.grid.rank('w')}) of a field of "
                f"{self.in_shape} to have shape (batch, {', '.join(map(str, expected))}), but got {tuple(tile.shape)}. "
                "Pass `grid.split(x)`."
            )

    def _own(self, axis: str, length: int) -> range:
        return spans(length, self.grid.size(axis))[self.grid.rank(axis)]

    @eager
    def _contract(self, tile: Tensor, apply: Callable[[Rings, Tensor], Tensor]) -> Tensor:
        """Apply the basis to each channel of each sample: the only step in which tiles need each other."""
        grid, fields = self.grid, tile.flatten(0, 1)
        if grid.size("w") > 1:
            fields = all_to_all(fields, 0, -1, grid.group("w"))
        fields = fields.to(torch.promote_types(tile.dtype, torch.float32))  # FFTs need it
        rings = self._rings_like(fields)
        fields = apply(rings, fields)
        if grid.size("h") > 1:
            fields = reduce_scatter(fields, -2, grid.group("h"), start=rings.start, length=self.out_shape[0])
        elif rings.rows < self.out_shape[0]:
            fields = nn.functional.pad(fields, (0, 0, rings.start, self.out_shape[0] - rings.start - rings.rows))
        fields = fields.to(tile.dtype)
        if grid.size("w") > 1:
            fields = all_to_all(fields, -1, 0, grid.group("w"))
        return fields.reshape(*tile.shape[:2], *fields.shape[1:])

    def _rings_like(self, fields: Tensor) -> Rings:
        key = (fields.device, fields.dtype)
        if key not in self._rings:
            with torch.inference_mode(False):  # they are kept, and training may follow
                own = self._own("h", self.in_shape[0])
                self._rings[key] = Rings(self._taps, own, self.weight.size(2), self._width, fields)
        return self._rings[key]

    def _biased(self, tile: Tensor) -> Tensor:
        return tile if self.bias is None else tile + self.bias.view(-1, 1, 1)

    def extra_repr(self) -> str:
        channels = f"{self.weight.size(1) * self.groups}, {self.weight.size(0)}"
        return f"{channels}, in_shape={self.in_shape}, out_shape={self.out_shape}, groups={self.groups}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rings": {}, "_compiled_call_impl": None}  # a copy may be on another grid


class TiledDiscoConv(_TiledDisco):
    """A `torch_harmonics.DiscreteContinuousConvS2` on tiles. It takes over that layer's parameters and their names."""

    _transposed = False

    def forward(self, tile: Tensor) -> Tensor:
        self._check(tile)
        responses = self._contract(tile, lambda rings, fields: rings.analyse(fields, self.out_shape[1]))
        weight = self.weight.flatten(1).unflatten(0, (self.groups, -1))
        mixed = weight @ responses.reshape(len(tile), self.groups, weight.size(2), responses.shape[-2:].numel())
        return self._biased(mixed.flatten(1, 2).unflatten(2, responses.shape[-2:]))


class TiledDiscoConvTranspose(_TiledDisco):
    """A `torch_harmonics.DiscreteContinuousConvTransposeS2` on tiles, with that layer's parameters and their names."""

    _transposed = True

    def forward(self, tile: Tensor) -> Tensor:
        self._check(tile)
        channels, inputs, functions = self.weight.shape
        weight = self.weight.transpose(1, 2).reshape(self.groups, -1, inputs)
        mixed = weight @ tile.flatten(2).unflatten(1, (self.groups, inputs))
        return self._biased(
            self._contract(mixed.reshape(len(tile), channels, functions, *tile.shape[2:]), Rings.synthesise)
        )
