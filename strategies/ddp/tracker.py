"""Which gradients DDP has all-reduced, and which are still this rank's own."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..common.parameter_changes import has_new_node


class GradientTracker:
    """Hooks the parameters where DDP does, and so sees the gradients that DDP sees.

    DDP all-reduces a gradient only if a forward has *prepared* it for that, and so misses a second backward. It never
    sees a gradient that the script assigns, as from `autograd.grad`, or any after the model was cast or moved.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        with torch.inference_mode(False), torch.enable_grad():
            self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        for position, node in enumerate(self._nodes):
            node.register_hook(partial(_record, weakref.ref(self), position))
        #: How many gradients have arrived so far.
        self.count = 0
        #: Whether DDP will all-reduce the next backward's gradients.
        self.is_prepared = False
        #: Whether a gradient has arrived that no all-reduce has taken along.
        self.has_local = False
        #: The positions of the parameters whose next gradient DDP will all-reduce.
        self._awaited: set[int] = set()
        self._count_at_first_forward = 0
        self._asked_since_forward = False
        self._were_assigned = False
        self._last_gradient: weakref.ref[Tensor] | None = None

    def record(self, position: int) -> None:
        if position not in self._awaited:
            self.has_local = True
        elif self.is_prepared:  # the first of a backward whose all-reduce takes the earlier gradients along
            self.has_local = False
        self.is_prepared = False
        self._awaited.discard(position)
        self.count += 1

    def after_forward(self, *, has_prepared: bool) -> None:
        if self._asked_since_forward:
            self._count_at_first_forward = self.count
            self._asked_since_forward = False
        if has_prepared:
            self.is_prepared = True
            self._awaited = set(range(len(self._nodes)))

    def after_all_reduce(self) -> None:
        """No gradient is local any more, and one that arrives before the next forward will be."""
        self.has_local = False
        if not self.is_prepared:
            self._awaited.clear()

    def is_cut_off(self) -> bool:
        """Whether autograd has a new node for some parameter, whose gradients then pass DDP by."""
        return any(map(has_new_node, self._parameters, self._nodes))

    def were_assigned(self) -> bool:
        """Whether the present gradients came another way than through autograd's nodes."""
        self._asked_since_forward = True
        gradient = next((parameter.grad for parameter in self._parameters if parameter.grad is not None), None)
        if gradient is None:
            return False
        is_new = self._last_gradient is None or self._last_gradient() is not gradient
        self._were_assigned = self.count == self._count_at_first_forward and (is_new or self._were_assigned)
        self._last_gradient = weakref.ref(gradient)
        return self._were_assigned


def _record(reference: "weakref.ref[GradientTracker]", position: int, *_: Any) -> None:
    tracker = reference()
    if tracker is not None:
        tracker.record(position)
