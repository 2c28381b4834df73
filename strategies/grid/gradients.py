"""Makes what every tile computes alike count once in the weights' gradients.

The strategy sums those gradients over the tiles. That is right for a weight applied to a tile. A weight applied to a
whole tensor, such as a head on the gathered output, gets its full gradient on every rank, which must be divided first.
The primitives' nodes in the autograd graph show which is which, along each axis by itself.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lite.collectives.channel import Channel
from lite.collectives.primitives import Flow
from lite.errors import CollectiveError, MisconfigurationException

from .mesh import SPATIAL, Grid

Node = Any
#: Each node's inputs by their position, with the inputs before the nodes that use them.
Graph = dict[Node, dict[int, Node]]
_TERMS = ("AddBackward0", "SubBackward0")


class Kind(Enum):
    TILE = 1
    WHOLE = 2
    #: No primitive lies behind it. It comes from weights and data only, and is what its users take it for.
    OPEN = 3
    #: A loss that adds a whole term to a tile's share. No weight may scale it, nor may it be summed over the tiles.
    BOTH = 4


class Tally:
    """Lives as long as the grid. `tiles` is the meeting place of the ranks that share this one's samples."""

    def __init__(self, grid: Grid, tiles: Channel) -> None:
        self._grid, self._tiles = grid, tiles
        self._shares: set[tuple[str, int]] = set()  # the forms of graph whose loss has differed along an axis

    @contextmanager
    def once(self, loss: Tensor, trained: set[int]) -> Iterator[None]:
        """Surrounds the backward of `loss`. `trained` has the ids of the tensors in the optimizers."""
        hooks = [node.register_hook(partial(_divide, it)) for node, it in self._divisors(loss, trained).items()]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _divisors(self, loss: Tensor, trained: set[int]) -> dict[Node, dict[int, int]]:
        grid, graph = self._grid, _graph(loss)
        joined, grid._joined = grid._joined, False
        divisors: dict[Node, dict[int, int]] = defaultdict(dict)

        @cache
        def losses() -> Tensor:
            values = self._tiles.meet("backward", loss.detach().abs().sum().item())
            return torch.tensor(values, dtype=torch.float64, device="cpu").view(grid.size("h"), grid.size("w"))

        for dim, axis in enumerate(SPATIAL):
            if grid.size(axis) == 1 or not graph:
                continue
            ranks, root = set(dist.get_process_group_ranks(grid.group(axis))), next(reversed(graph))
            flows = {node: it for node in graph if (it := _flow(node)) is not None and ranks <= set(it.ranks)}
            kinds = _kinds(graph, flows, axis)
            if kinds[root] is Kind.WHOLE:
                self._check_same(losses(), dim, loss.dtype)
            elif kinds[root] is Kind.OPEN and joined and self._never_differs(graph, losses, dim):
                kinds[root] = Kind.WHOLE
            for node, position in _full_gradients_of_weights(graph, flows, kinds, trained):
                divisors[node][position] = divisors[node].get(position, 1) * len(ranks)
        return divisors

    def _never_differs(self, graph: Graph, losses: Callable[[], Tensor], dim: int) -> bool:
        """A gather of tiles without gradients, as under a head on a frozen body, shows only in the loss's value."""
        form = (SPATIAL[dim], hash(tuple(node.name() for node in graph)))
        if form not in self._shares and losses().isfinite().all() and losses().diff(dim=dim).any():
            self._shares.add(form)  # from now on, shares that happen to be equal are still shares
        return form not in self._shares

    def _check_same(self, losses: Tensor, dim: int, dtype: torch.dtype) -> None:
        """A tile without a gradient leaves no trace in the graph, but it does in the loss."""
        tolerance = max(1e-3, 4 * torch.finfo(dtype).eps)  # GPUs may round differently from each other
        if losses.isfinite().all() and not losses.amin(dim).allclose(losses.amax(dim), tolerance, 1e-12):
            table = self._tiles.table([f"{value:.6g}" for value in losses.flatten().tolist()])
            raise CollectiveError(
                f"The loss comes from a gathered or summed tensor, but differs along {SPATIAL[dim]!r}:{table}\n"
                "After `grid.gather` or `grid.sum` the ranks must compute the same, with the same random numbers. Go "
                "back to the tiles through `grid.split` or `grid.replicate`, and add a tile's term as `grid.sum(term)`."
            )


def _graph(loss: Tensor) -> Graph:
    graph: Graph = {}
    pending = [] if loss.grad_fn is None else [_source(loss.grad_fn, loss.output_nr)]
    while pending:
        node = pending[-1]
        inputs = {at: _source(*edge) for at, edge in enumerate(node.next_functions) if edge[0] is not None}
        if waiting := [it for it in inputs.values() if it not in graph]:
            pending += waiting
        else:
            graph.setdefault(pending.pop(), inputs)
    return graph


def _source(node: Node, output: int) -> Node:
    """DDP may pass all of a model's outputs, tiles and whole ones, through one node that does nothing to them."""
    while node.name() == "_DDPSinkBackward" and node.next_functions[output][0] is not None:
        node, output = node.next_functions[output]
    return node


def _flow(node: Node) -> Flow | None:
    flow = getattr(node, "flow", None)
    return flow if isinstance(flow, Flow) else None


def _kinds(graph: Graph, flows: dict[Node, Flow], axis: str) -> dict[Node, Kind]:
    tiles = {it for node, flow in flows.items() if not flow.takes_whole for it in graph[node].values()}
    kinds: dict[Node, Kind] = {}
    for node, inputs in graph.items():
        given = {kinds[it] for it in inputs.values()}
        if Kind.BOTH in given or {Kind.TILE, Kind.WHOLE} <= given:
            if node in tiles or node in flows or (len(inputs) > 1 and not _adds_losses(node)):
                raise _mixed(axis, f"a whole tensor meets a tile in `{node.name()}`")
            kinds[node] = Kind.BOTH
        elif node in flows:
            if (Kind.TILE if flows[node].takes_whole else Kind.WHOLE) in given:
                raise _mixed(
                    axis, "a tile is split again" if Kind.TILE in given else "a whole tensor is used as a tile"
                )
            kinds[node] = Kind.WHOLE if flows[node].gives_whole else Kind.TILE
        elif Kind.WHOLE in given:
            kinds[node] = Kind.WHOLE
        else:
            kinds[node] = Kind.TILE if Kind.TILE in given or node in tiles else Kind.OPEN
    return kinds


def _adds_losses(node: Node) -> bool:
    return node.name() in _TERMS and math.prod(node._input_metadata[0].shape) == 1


def _full_gradients_of_weights(
    graph: Graph, flows: dict[Node, Flow], kinds: dict[Node, Kind], trained: set[int]
) -> Iterator[tuple[Node, int]]:
    """The edges where a gradient that is the same on all ranks enters a weight, or joins a tile's share."""
    full: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    shared: set[Node] = set()
    for node, inputs in reversed(graph.items()):
        leaf = getattr(node, "variable", None)
        is_share = node in shared or isinstance(leaf, nn.Parameter) or id(leaf) in trained
        if kinds[node] is Kind.OPEN and is_share:
            yield from full[node]
        if node in flows:
            passes_full = flows[node].takes_whole
        else:
            passes_full = kinds[node] is Kind.WHOLE or (kinds[node] is Kind.OPEN and bool(full[node]) and not is_share)
        for position, source in inputs.items():
            if passes_full:
                full[source].append((node, position))
            else:
                shared.add(source)


def _divide(divisors: dict[int, int], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(it / divisors[at] if it is not None and at in divisors else it for at, it in enumerate(gradients))


def _mixed(axis: str, what: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"On rank {dist.get_rank()}, {what} (along {axis!r}), so the gradients would be wrong. A result "
        "of `grid.gather` or `grid.sum` goes back to the tiles through `grid.split` or `grid.replicate`, and a "
        "tile's share of a loss becomes whole through `grid.sum`."
    )
