"""Losses whose backward needs weights that no hook of stage 3 will gather."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from lite.adapters.tensors import in_backward
from lite.tensors.graphs import graph_nodes

from ..common.adapter import next_node_number, node_number


class UnhookedNodes:
    """The engine gathers a layer's weights for one backward pass per forward. That leaves out what was computed inside
    `whole_weights`, and a graph that has been through a backward already, as for a gradient penalty.
    """

    def __init__(self) -> None:
        #: Autograd's numbers of such nodes, since the last step.
        self._numbers: list[range] = []
        self._graph_may_return = True
        self._was_traversed = False

    def add_since(self, first_number: int) -> None:
        numbers = range(first_number, next_node_number())
        if numbers:
            self._numbers.append(numbers)

    def clear(self) -> None:
        self._numbers = []
        self._was_traversed = False

    def note_release(self) -> None:
        """The engine has dropped a parameter's values."""
        if self._graph_may_return and in_backward():
            self._was_traversed = True

    def before_new_nodes(self) -> None:
        """Any node that exists by now may have been in the pass that released weights."""
        if self._was_traversed:
            self._was_traversed = False
            self._numbers = [range(next_node_number())]

    @contextmanager
    def backward(self, retains_graph: bool) -> Iterator[None]:
        """Around Lite's own backward, which alone is known to be a graph's last."""
        self._graph_may_return = retains_graph
        try:
            yield
        finally:
            self._graph_may_return = True

    def lead_to(self, loss: Tensor, parameters: Iterable[Tensor]) -> bool:
        """Whether one of these nodes is behind the loss, and takes one of the parameters."""
        self.before_new_nodes()
        if not self._numbers:
            return False
        wanted = set(map(id, parameters))
        for node in graph_nodes(loss):
            if any(node_number(node) in numbers for numbers in self._numbers):
                leaves = [getattr(parent, "variable", None) for parent, _ in node.next_functions]
                if not wanted.isdisjoint(map(id, leaves)):
                    return True
        return False
