"""Makes what every tile computes alike count once in the weights' gradients.

The strategy sums those gradients over the tiles. That is right for a weight applied to a tile. A weight applied to a
whole tensor, such as a head on the gathered output, gets its full gradient on every rank, which must be divided first.
The primitives' nodes in the autograd graph show which is which, along each axis by itself.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lite.collectives.channel import Channel
from lite.collectives.primitives import Flow
from lite.errors import CollectiveError, MisconfigurationException

from .adapter import is_ddp_sink, is_reentrant_checkpoint, ones_like_result
from .mesh import SPATIAL, Grid, joined_since_last_asked, tile_check_of

Node = Any
#: Each node's inputs by their position. The inputs come before the nodes that use them, so the loss comes last.
Graph = dict[Node, dict[int, Node]]
#: A node and the position of one of its inputs.
Edge = tuple[Node, int]


class Kind(Enum):
    """What a node's result is along one axis."""

    TILE = auto()
    WHOLE = auto()
    #: No primitive lies behind it. It comes from weights and data only, and is what its users take it for.
    UNDECIDED = auto()
    #: A loss that adds a whole term to a tile's share. No weight may scale it, nor may it be summed over the tiles.
    BOTH = auto()


class GradientDivider:
    """Divides the gradients that every tile computes in full by the number of tiles.

    Args:
        grid: It lives as long as this grid.
        tiles: The ranks that share this one's samples.
    """

    def __init__(self, grid: Grid, tiles: Channel) -> None:
        self._grid = grid
        self._tiles = tiles
        #: The axes along which a loss with no primitive behind it has been a share.
        self._seen_shares: set[str] = set()
        #: What the last loss was along each axis with several tiles.
        self._last_kinds: dict[str, Kind] = {}

    def start_afresh(self) -> None:
        """A new model brings new losses, and new chances for a mistake."""
        self._seen_shares.clear()
        tile_check_of(self._grid).start_afresh()

    def shares_of_last_loss(self) -> int:
        """How many ranks' values of it add up to the whole loss."""
        if Kind.BOTH in self._last_kinds.values():
            raise MisconfigurationException(
                "Lite cannot tell the value of a loss that adds a tile's share to a whole term. Pass the "
                "share through `grid.sum`."
            )
        return math.prod(self._grid.size(axis) for axis, kind in self._last_kinds.items() if kind is not Kind.WHOLE)

    def whole_value(self, value: float) -> float:
        """A closure returns the last loss, or else the sum of its shares, which is the same on all tiles."""
        values = self._tiles.meet("optimizer.step(closure)", value)
        return value if len(set(values)) == 1 else sum(values) / len(values) * self.shares_of_last_loss()

    @contextmanager
    def dividing(self, loss: Tensor, trained: set[int]) -> Iterator[None]:
        """Surrounds the backward of `loss`. `trained` has the ids of the tensors in the optimizers."""
        hooks = []
        for node, divisors in self._divisors(loss, trained).items():
            hooks.append(node.register_hook(partial(_divide, divisors)))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _divisors(self, loss: Tensor, trained: set[int]) -> dict[Node, dict[int, int]]:
        """For each node that needs it, by what to divide the gradient of each input."""
        grid = self._grid
        joined = joined_since_last_asked(grid)
        was_followed = tile_check_of(grid).is_running
        known_shares = tile_check_of(grid).before_backward(loss)
        graph = _graph(loss)
        if any(map(is_reentrant_checkpoint, graph)):
            raise MisconfigurationException(
                "A reentrant checkpoint hides from the grid which weights are applied to tiles and which to whole "
                "tensors. Pass `use_reentrant=False`."
            )
        if not graph:
            return {}
        root = next(reversed(graph))

        @cache  # the tiles meet only if they have to, and then once
        def losses() -> Tensor:
            values = self._tiles.meet("backward", loss.detach().abs().sum().item())
            return torch.tensor(values, dtype=torch.float64, device="cpu").view(grid.size("h"), grid.size("w"))

        divisors: dict[Node, dict[int, int]] = defaultdict(dict)
        for dim, axis in enumerate(SPATIAL):
            if grid.size(axis) == 1:
                continue
            flows = _flows_along(graph, grid.group(axis))
            kinds = _kinds(graph, flows, axis)
            if kinds[root] is Kind.WHOLE:
                self._check_same(losses(), dim, loss.dtype)
            elif kinds[root] is Kind.UNDECIDED:
                if axis in known_shares:
                    self._seen_shares.add(axis)
                elif (joined or axis not in self._seen_shares) and self._is_whole(
                    losses(), dim, joined and was_followed
                ):
                    kinds[root] = Kind.WHOLE
            self._last_kinds[axis] = kinds[root]
            for node, position in _full_gradients_of_weights(graph, flows, kinds, trained):
                divisors[node][position] = divisors[node].get(position, 1) * grid.size(axis)
        for node, inputs in graph.items():
            for position, source in inputs.items():
                leaf = getattr(source, "variable", None)
                if leaf is not None and not _is_weight(leaf, trained):  # no mean takes the loss's factor out again
                    divisors[node][position] = divisors[node].get(position, 1) * self._tiles.size
        return divisors

    def _is_whole(self, losses: Tensor, dim: int, seems_whole: bool) -> bool:
        """For a loss with no primitive in its graph, as from a head on a frozen body. Shares differ between tiles."""
        axis = SPATIAL[dim]
        if not (losses.isfinite().all() and losses.any()):  # as for a filler, which shows nothing
            return axis not in self._seen_shares
        if losses.diff(dim=dim).any():
            if seems_whole and axis not in self._seen_shares:
                raise MisconfigurationException(
                    f"This loss follows a gather or a sum of tiles that have no gradient, and differs along {axis!r}. "
                    "Its graph does not tell whether it is a tile's share. If so, pass it through `grid.sum`. A whole "
                    "loss must be the same on all tiles, so give its dropout the same random numbers."
                )
            self._seen_shares.add(axis)
            return False
        if axis in self._seen_shares:
            raise MisconfigurationException(
                f"This loss is equal on the tiles along {axis!r}, where an earlier one was a tile's share. Its graph "
                "does not tell which it is. Pass a share through `grid.sum`. For a whole loss, gather tiles that "
                "have a gradient: `grid.gather(tile.requires_grad_())`."
            )
        return True

    def _check_same(self, losses: Tensor, dim: int, dtype: torch.dtype) -> None:
        """A tile without a gradient leaves no trace in the graph, but it does in the loss."""
        tolerance = max(1e-3, 4 * torch.finfo(dtype).eps)  # GPUs may round differently from each other
        if losses.isfinite().all() and not losses.amin(dim).allclose(losses.amax(dim), rtol=tolerance, atol=1e-12):
            table = self._tiles.table([f"{value:.6g}" for value in losses.flatten().tolist()])
            raise CollectiveError(
                f"The loss comes from a gathered or summed tensor, but differs along {SPATIAL[dim]!r}:{table}\n"
                "After `grid.gather` or `grid.sum` the ranks must compute the same, with the same random numbers. Go "
                "back to the tiles through `grid.split` or `grid.replicate`, and add a tile's term as `grid.sum(term)`."
            )


def _graph(loss: Tensor) -> Graph:
    """Walks with a list of its own, since a model can be deeper than Python's stack."""
    graph: Graph = {}
    if loss.grad_fn is None:
        return graph
    pending = [_source(loss.grad_fn, loss.output_nr)]
    while pending:
        node = pending[-1]
        inputs = {}
        for position, (source, output) in enumerate(node.next_functions):
            if source is not None:
                inputs[position] = _source(source, output)
        unseen = [source for source in inputs.values() if source not in graph]
        if unseen:
            pending += unseen
        else:
            graph.setdefault(pending.pop(), inputs)
    return graph


def _source(node: Node, output: int) -> Node:
    """The node behind one of DDP's outputs. In DDP's own node, tiles and whole tensors would seem to meet."""
    while is_ddp_sink(node) and node.next_functions[output][0] is not None:
        node, output = node.next_functions[output]
    return node


def _flows_along(graph: Graph, group: dist.ProcessGroup) -> dict[Node, Flow]:
    """The nodes of the primitives that span this group's ranks."""
    ranks = set(dist.get_process_group_ranks(group))
    flows = {}
    for node in graph:
        flow = getattr(node, "flow", None)
        if isinstance(flow, Flow) and ranks <= set(flow.ranks):
            flows[node] = flow
    return flows


def _kinds(graph: Graph, flows: dict[Node, Flow], axis: str) -> dict[Node, Kind]:
    """Work forward from the primitives. Raises where a tile and a whole tensor are mixed up."""
    used_as_tile: set[Node] = set()
    for node, flow in flows.items():
        if not flow.takes_whole:
            used_as_tile.update(graph[node].values())
    kinds: dict[Node, Kind] = {}
    for node, inputs in graph.items():
        given = {kinds[source] for source in inputs.values()}
        if Kind.BOTH in given or {Kind.TILE, Kind.WHOLE} <= given:
            if node in used_as_tile or node in flows or (len(inputs) > 1 and not _adds_losses(node)):
                raise _mixed(axis, f"a whole tensor meets a tile in `{node.name()}`")
            kinds[node] = Kind.BOTH
        elif node in flows:
            kinds[node] = _kind_after_primitive(flows[node], given, axis)
        elif Kind.WHOLE in given:
            kinds[node] = Kind.WHOLE
        elif Kind.TILE in given or node in used_as_tile:
            kinds[node] = Kind.TILE
        else:
            kinds[node] = Kind.UNDECIDED
    return kinds


def _kind_after_primitive(flow: Flow, given: set[Kind], axis: str) -> Kind:
    if flow.takes_whole and Kind.TILE in given:
        raise _mixed(axis, "a tile is split again")
    if not flow.takes_whole and Kind.WHOLE in given:
        raise _mixed(axis, "a whole tensor is used as a tile")
    return Kind.WHOLE if flow.gives_whole else Kind.TILE


def _adds_losses(node: Node) -> bool:
    """Whether the node makes one number, and hands each input its gradient as it is, or negated, as a sum does."""
    if not callable(node):  # a custom function
        return False
    one = ones_like_result(node)
    if one.numel() != 1:
        return False
    with torch.enable_grad():
        factors = [factor for factor in node(one) if factor is not None]
    return all(not factor.requires_grad and bool(factor.abs().eq(1).all()) for factor in factors)


def _full_gradients_of_weights(
    graph: Graph, flows: dict[Node, Flow], kinds: dict[Node, Kind], trained: set[int]
) -> Iterator[Edge]:
    """The edges where a gradient that is the same on all ranks enters a weight, or joins a tile's share.

    It works backward from the loss, as the gradients do.
    """
    full_gradients: dict[Node, list[Edge]] = defaultdict(list)  # by the node that they flow into
    gets_a_share: set[Node] = set()
    for node, inputs in reversed(graph.items()):
        leaf = getattr(node, "variable", None)
        summed_over_tiles = node in gets_a_share or _is_weight(leaf, trained)
        if node in flows:
            passes_full = flows[node].takes_whole
        elif kinds[node] is not Kind.UNDECIDED:
            passes_full = kinds[node] is Kind.WHOLE
        elif summed_over_tiles:
            yield from full_gradients[node]
            passes_full = False
        else:
            passes_full = bool(full_gradients[node])
        for position, source in inputs.items():
            if passes_full:
                full_gradients[source].append((node, position))
            else:
                gets_a_share.add(source)


def _is_weight(leaf: object, trained: set[int]) -> bool:
    return isinstance(leaf, nn.Parameter) or id(leaf) in trained


def _divide(divisors: dict[int, int], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    divided = list(gradients)
    for position, divisor in divisors.items():
        gradient = gradients[position]
        if gradient is not None:
            divided[position] = gradient / divisor
    return tuple(divided)


def _mixed(axis: str, what: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"On rank {dist.get_rank()}, {what} (along {axis!r}), so the gradients would be wrong. A result "
        "of `grid.gather` or `grid.sum` goes back to the tiles through `grid.split` or `grid.replicate`, and a "
        "tile's share of a loss becomes whole through `grid.sum`."
    )
