"""Where a tile is cut, how each of torch's operators moves the cuts, and which operators would reach across one."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

Arguments = dict[str, Any]

_RESHAPES = {"view", "unsafe_view", "reshape_alias", "squeeze", "unsqueeze"}
#: The names of their left and right factors.
_PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}


class Cut(NamedTuple):
    """A grid axis that runs along a dimension of a tensor."""

    axis: str
    #: Counted from the end, so that broadcasting leaves it as it is.
    dim: int
    #: A reshape may merge the dimension with others. The cut is then the part of the index between these strides.
    low: int
    high: int

    @staticmethod
    def of(tensor: Tensor, axis: str, dim: int) -> "Cut":
        return Cut(axis, dim % tensor.ndim - tensor.ndim, 1, tensor.size(dim))


def neighbour_dims(name: str, arguments: Arguments, tile: Tensor, result: Tensor) -> Collection[int]:
    """The dimensions along which a layer's operator needs entries that another tile may hold."""
    if name == "convolution":
        return _window_dims(arguments, list(arguments["weight"].shape[2:]), tile)
    if "kernel_size" in arguments:  # pooling, and `unfold`
        return _window_dims(arguments, _repeated(arguments["kernel_size"], _spatial_count(name)), tile)
    if "upsample" in name or "adaptive" in name:
        resized = [dim for dim in range(-_spatial_count(name), 0) if result.size(dim) != tile.size(dim)]
        return [dim for dim in resized if "nearest" not in name or result.size(dim) % tile.size(dim)]
    if "normalized_shape" in arguments:
        return range(-len(arguments["normalized_shape"]), 0)
    if "attention" in name:
        return (-2, -1)
    is_batch_norm = "batch_norm" in name and arguments.get("training", "with_update" in name)
    if is_batch_norm or "group_norm" in name or "grid_sampler" in name:
        return range(2 - tile.ndim, 0)
    return ()


def _spatial_count(name: str) -> int:
    match = re.search(r"(\d)d", name)
    return int(match[1]) if match else 2


def _repeated(values: list[int], count: int) -> list[int]:
    return values * count if len(values) == 1 else values


def _window_dims(arguments: Arguments, kernel: list[int], tile: Tensor) -> list[int]:
    """Windows stay inside a tile if they do not overlap, and the tile ends where a window does."""
    count = len(kernel)
    strides = _repeated(arguments.get("stride") or kernel, count)
    paddings = _repeated(arguments.get("padding") or [0], count)
    dilations = _repeated(arguments.get("dilation") or [1], count)
    dims = []
    for dim in range(-count, 0):
        extent = dilations[dim] * (kernel[dim] - 1) + 1
        if arguments.get("transposed"):
            fits = extent == strides[dim] and not any(arguments["output_padding"])
        else:
            fits = extent <= strides[dim] and tile.size(dim) % strides[dim] == 0
        if paddings[dim] or not fits:
            dims.append(dim)
    return dims


def dims_worked_along(name: str, arguments: Arguments, tile: Tensor, result: Tensor) -> Collection[int]:
    """The dimensions of `tile` along which any other operator combines, picks or shifts entries."""
    everything = range(-tile.ndim, 0)
    if name in _PRODUCTS:
        left, right = (arguments[key] for key in _PRODUCTS[name])
        return [dim for dim, factor in ((-1, left), (-2, right)) if factor is tile]
    if name in _RESHAPES or name in ("permute", "stack") or not tile.ndim:
        return ()
    if name in ("slice", "repeat") and result.shape == tile.shape:
        return ()
    if "pad" in name:
        amounts = arguments.get("pad") or arguments.get("padding") or ()
        return [-1 - position // 2 for position, amount in enumerate(amounts) if amount]
    if name == "unfold":
        return [arguments["dimension"] % tile.ndim - tile.ndim]
    for key in ("dim", "dims"):
        if key in arguments:
            named = [arguments[key]] if isinstance(arguments[key], int) else arguments[key]
            return [dim % tile.ndim - tile.ndim for dim in named] if named else everything
    return () if result.ndim else everything


def moved(cuts: Iterable[Cut], name: str, arguments: Arguments, tile: Tensor, result: Tensor) -> Iterator[Cut]:
    """Where those cuts of `tile` that the operator does not work along are in its result."""
    dropped = dims_worked_along(name, arguments, tile, result) if result.ndim < tile.ndim else ()
    for cut in cuts:
        if name in _RESHAPES:
            yield from _reshaped(cut, tile, result)
            continue
        if name in ("permute", "transpose", "t"):
            dim = _order(arguments, tile.ndim).index(cut.dim + tile.ndim) - tile.ndim
        elif name == "stack":
            dim = cut.dim - (cut.dim + tile.ndim < arguments["dim"] % result.ndim)
        elif name in ("index", "im2col", "embedding", "unfold"):  # they make dimensions of their own
            continue
        else:
            dim = cut.dim + sum(other > cut.dim for other in dropped)
        if dim >= -result.ndim:
            is_resized = result.size(dim) != tile.size(cut.dim)
            yield Cut.of(result, cut.axis, dim) if is_resized else cut._replace(dim=dim)


def _order(arguments: Arguments, ndim: int) -> list[int]:
    if "dims" in arguments:
        return [dim % ndim for dim in arguments["dims"]]
    order = list(range(ndim))
    first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
    order[first], order[second] = order[second], order[first]
    return order


def _reshaped(cut: Cut, tile: Tensor, result: Tensor) -> Iterator[Cut]:
    """The cut covers a range of strides of the flattened tensor, and so does each new dimension."""
    stride = math.prod(tile.shape[tile.ndim + cut.dim + 1 :])
    low, high = cut.low * stride, cut.high * stride
    stride = 1
    for dim in range(-1, -result.ndim - 1, -1):
        end = stride * result.size(dim)
        if max(low, stride) < min(high, end):
            yield Cut(cut.axis, dim, max(low, stride) // stride, min(high, end) // stride)
        stride = end
