"""Refuses, in the first steps, code that would give another result on tiles than on the whole field."""

import sys
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lite.adapters.tensors import in_backward, never_compiled
from lite.errors import MisconfigurationException
from lite.tensors.graphs import graph_nodes
from lite.tensors.operators import tensors_in

from ..common.optimizer_methods import memory_of
from .adapter import Operation, watching_operations
from .cuts import Cut, dims_worked_along, moved, neighbour_dims

_BACKWARDS = 3
#: A job that only evaluates must come to its full speed too.
_CALLS_WITHOUT_GRADIENTS = 32
#: Applied to each tile's share of a sum, these give shares of their result.
_LINEAR = {"add", "sub", "rsub", "neg", "mul", "div", "clone", "where", "masked_fill", "nan_to_num"}
_SUMS = {"sum", "nansum", "mm", "bmm", "addmm", "baddbmm", "dot"}
_REDUCTION_SUM = 2  # torch's number for `reduction="sum"`


class _Origin(NamedTuple):
    """What is known about a tensor that was computed from tiles."""

    cuts: frozenset[Cut] = frozenset()
    #: The axes along which it is a reduction of this rank's tile.
    reduced: frozenset[str] = frozenset()
    #: The operator after which the tiles' reductions no longer add up, such as a mean.
    statistic: str = ""
    #: Why it is not what one process would compute. That matters only if it is trained on or gathered.
    mistake: str = ""


class TileCheck:
    """Follows the tiles through torch's operators, from `grid.split` to the backward. It changes no value."""

    def __init__(self) -> None:
        #: How many more backward passes are checked.
        self.backwards_left = 0
        self.is_running = False
        self._calls_without_gradients = 0
        self._origins = WeakIdKeyDictionary()
        #: The tensors that were made to be filled, since the last collective.
        self._blanks = WeakIdKeyDictionary()
        self._undo = ExitStack()
        self._thread = threading.current_thread()

    def start_afresh(self) -> None:
        self.backwards_left = _BACKWARDS
        self._calls_without_gradients = 0

    @never_compiled
    def start(self) -> None:
        """Called before a split and before a call of a model."""
        if in_backward() or threading.current_thread() is not self._thread:
            return
        self._calls_without_gradients += not torch.is_grad_enabled()
        if not torch.is_grad_enabled() and self._calls_without_gradients > _CALLS_WITHOUT_GRADIENTS:
            self.stop()
        elif not self.is_running:
            self.is_running = True
            if "torch._dynamo" in sys.modules:  # compiled code would hide its operators
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._undo.enter_context(watching_operations(self._follow))

    def stop(self) -> None:
        self.is_running = False
        self._undo.close()

    def before_backward(self, loss: Tensor) -> Collection[str]:
        """Refuse a wrong loss. Returns the axes along which it is known to be a tile's share."""
        self.stop()
        self.backwards_left = max(self.backwards_left - 1, 0)
        origin: _Origin = self._origins.get(loss, _Origin())
        self._origins.clear()
        if origin.mistake:
            raise _refusal(origin.mistake)
        if origin.statistic:
            raise _refusal(
                f"the loss comes from `{origin.statistic}` over one tile, so the tiles' losses do not add up to the "
                "whole one. Write a mean as `terms.sum() / whole_count`, and apply anything else after `grid.sum`"
            )
        return origin.reduced | {cut.axis for cut in origin.cuts}

    @never_compiled
    def mark_as_cut(self, tile: Tensor, source: Tensor, dims: Mapping[str, int]) -> None:
        """`tile` comes from `source`, and is cut along these dimensions, by axis."""
        origin = self._origins.get(source, _Origin())
        cuts = {cut for cut in origin.cuts if cut.axis not in dims}
        self._origins[tile] = origin._replace(cuts=frozenset(cuts | {Cut.of(tile, *item) for item in dims.items()}))

    @never_compiled
    def join(self, part: Tensor, axis: str, primitive: Callable[[Tensor], Tensor]) -> Tensor:
        """Gather or sum along an axis, unless `part` is wrong."""
        origin = self._origins.get(part, _Origin())
        if origin.mistake:
            raise _refusal(origin.mistake)
        whole = primitive(part)
        self._origins[part] = origin  # the collective has cleared it
        self._origins.pop(whole, None)
        rest = _Origin(frozenset(cut for cut in origin.cuts if cut.axis != axis), origin.reduced - {axis})
        if rest.cuts or rest.reduced:
            self._origins[whole] = rest
        return whole

    def _follow(self, operation: Operation, output: Any) -> None:
        tiles = {tensor: self._origins[tensor] for tensor in tensors_in(operation.arguments) if tensor in self._origins}
        name = operation.name
        if operation.is_collective:  # from here on the script, or a primitive, sees to the other tiles
            self._blanks.clear()
            for tile in tiles:
                del self._origins[tile]
            return
        if not tiles:
            return
        if name.endswith("_like") or name.startswith("new_"):
            self._blanks[output] = None
            return
        for position, result in enumerate(tensors_in(output)):
            if in_backward() or (position and "norm" in name):  # a norm also returns its statistics
                self._origins[result] = _Origin()
            else:
                self._origins[result] = _origin_of(result, operation, tiles)
        if name == "copy":
            self._mark_base(output)

    def _mark_base(self, view: Tensor) -> None:
        """Tiles were written into a part of a larger tensor, as circular padding does."""
        origin = self._origins[view]
        for base in self._blanks:
            if base.ndim == view.ndim and memory_of([base]) == memory_of([view]):
                cuts = frozenset(Cut.of(base, cut.axis, cut.dim) for cut in origin.cuts)
                self._origins[base] = origin._replace(cuts=cuts)


def _origin_of(result: Tensor, operation: Operation, tiles: dict[Tensor, _Origin]) -> _Origin:
    name, arguments = operation.name, operation.arguments
    cuts: set[Cut] = set()
    reduced = set[str]().union(*(origin.reduced for origin in tiles.values()))
    statistic = max(origin.statistic for origin in tiles.values())
    mistake = max(origin.mistake for origin in tiles.values())
    if reduced and not _keeps_shares(operation, tiles):
        statistic = statistic or name
    if reduced and name in ("add", "sub") and any(_is_whole_term(term, tiles) for term in tensors_in(arguments)):
        mistake = "a term that is added to a tile's share would count once per tile. Add it to `grid.sum(share)`"
    for tile, origin in tiles.items():
        if any(cut.dim in neighbour_dims(name, arguments, tile, result) for cut in origin.cuts):
            raise _refusal(_needs_neighbours(name))
        along = dims_worked_along(name, arguments, tile, result)
        crossed = {cut for cut in origin.cuts if cut.dim in along}
        cuts.update(moved(origin.cuts - crossed, name, arguments, tile, result))
        if not crossed or (name == "cat" and len(tiles) < len(arguments["tensors"])):  # that joins a halo
            continue
        reduced.update(cut.axis for cut in crossed)
        if name in _SUMS or arguments.get("reduction") == _REDUCTION_SUM:
            continue
        if "keepdim" in arguments or not result.ndim:
            statistic = statistic or name
        else:
            mistake = mistake or _needs_neighbours(name)
    if operation.is_pointwise and _are_cut_differently(tiles):
        mistake = mistake or _needs_neighbours(name)
    if _spreads_a_reduction(tiles):
        mistake = mistake or (
            f"`{name}` applies `{statistic or 'sum'}` over one tile to that tile, as a norm over space does. For the "
            "whole field's, write `grid.replicate(grid.sum(tile.sum(...)) / whole_count)`"
        )
    return _Origin(frozenset(cuts), frozenset(reduced), statistic, mistake)


def _keeps_shares(operation: Operation, tiles: dict[Tensor, _Origin]) -> bool:
    shares = [tensor for tensor in tensors_in(operation.arguments) if tensor in tiles and tiles[tensor].reduced]
    if operation.name == "div":
        return all(share is not operation.arguments["other"] for share in shares)
    if operation.name == "mul":
        return len(shares) == 1
    return operation.name in _LINEAR or not (operation.is_pointwise or "reduction" in operation.arguments)


def _is_whole_term(term: Tensor, tiles: dict[Tensor, _Origin]) -> bool:
    """Such as a penalty on the weights. The backward can tell only those that come from a gather or a sum."""
    if term in tiles or not term.requires_grad:
        return False
    return not any(hasattr(node, "flow") for node in graph_nodes(term))


def _are_cut_differently(tiles: dict[Tensor, _Origin]) -> bool:
    """As a tile and its transpose are."""
    places = [{(cut.axis, cut.dim) for cut in origin.cuts} for origin in tiles.values()]
    axes = {axis for axis, _ in set().union(*places)}
    return len(set().union(*places)) > max(len(axes), *map(len, places))


def _spreads_a_reduction(tiles: dict[Tensor, _Origin]) -> bool:
    reduced = {axis for origin in tiles.values() for axis in origin.reduced}
    return any(cut.axis in reduced for origin in tiles.values() for cut in origin.cuts)


def _needs_neighbours(name: str) -> str:
    return (
        f"`{name}` works along a dimension that the grid has cut, and would miss the entries of the other tiles. Use "
        "`TiledConv2d` for a convolution. Build any other layer from `halo_exchange` and `grid.sum`, or apply it "
        "between `grid.gather` and `grid.split`"
    )


def _refusal(mistake: str) -> MisconfigurationException:
    return MisconfigurationException(f"On rank {dist.get_rank()}, {mistake}.")
