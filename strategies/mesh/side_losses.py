"""Gradients that enter a unit by another way than its output, such as a side loss that a block keeps on itself.

FSDP gathers a unit for the backward when a gradient reaches its output. Any other way in would find the weights freed.
So each node of the graph is assigned to the unit in whose forward it was made, and each way into a unit gathers it.
"""

import weakref
from bisect import bisect_right
from functools import partial
from typing import Any

from torch import Tensor

from lite.adapters.tensors import in_backward, never_compiled

from ..common.adapter import next_node_number, node_number

#: At this length the older half of the record is forgotten. Each call of a unit adds two entries.
_LONGEST = 1 << 15


#: A weak reference to the engine of a unit, or None between units.
_Owner = weakref.ref[Any] | None


class NodeOwners:
    """Which unit was computing when autograd made each of its numbered nodes."""

    def __init__(self) -> None:
        self._starts = [0]
        self._owners: list[_Owner] = [None]
        self._running: list[_Owner] = [None]

    def enter(self, unit: Any) -> None:
        self._running.append(weakref.ref(unit))
        self._record()

    def leave(self) -> None:
        if len(self._running) > 1:
            self._running.pop()
        self._record()

    def leave_all(self) -> None:
        """After an exception."""
        self._running = [None]
        self._record()

    @never_compiled
    def gather_on_every_way_in(self, loss: Tensor) -> None:
        """Hook each node behind `loss` whose gradient comes from outside the node's unit."""
        starts = self._starts
        owners = self._owners
        if owners == [None]:  # no unit has run, as in a pipeline without other axes
            return
        # Each entry is a node, and the span of node numbers in which its consumer was made.
        pending: list[tuple[Any, int]] = [(loss.grad_fn, -1)]
        seen = set()
        while pending:
            node, consumer_span = pending.pop()
            if node is None:
                continue
            span = bisect_right(starts, node_number(node)) - 1
            if span != consumer_span and owners[span] is not None:
                node.register_prehook(partial(_begin_backward, owners[span]))
            if node not in seen:
                seen.add(node)
                pending += [(parent, span) for parent, _ in node.next_functions]

    def _record(self) -> None:
        start = next_node_number()
        if in_backward():  # a recomputation, which may run on a thread with numbers of its own
            return
        if start < self._starts[-1]:  # the script has moved to another thread
            self._starts = [0]
            self._owners = [None]
        if start == self._starts[-1]:  # no node was made meanwhile, as without gradients
            self._owners[-1] = self._running[-1]
            return
        self._starts.append(start)
        self._owners.append(self._running[-1])
        if len(self._starts) > _LONGEST:
            del self._starts[1 : _LONGEST // 2]
            del self._owners[1 : _LONGEST // 2]
            self._owners[0] = None


def _begin_backward(reference: Any, gradients: Any) -> None:
    unit = reference()
    if unit is not None:
        unit.begin_backward()


#: One for all models, since autograd has one numbering.
NODE_OWNERS = NodeOwners()
