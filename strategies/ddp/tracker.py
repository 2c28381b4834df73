"""Which gradients DDP has all-reduced, and which are still this rank's own."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from ..common.adapter import after_this_backward
from ..common.parameter_changes import has_new_node
from . import adapter
from .buckets import BucketViews


class GradientTracker:
    """Hooks the parameters where DDP does, and so sees each backward that DDP sees.

    DDP all-reduces a gradient only if a forward has *prepared* it for that, and so misses a second backward. It never
    sees a gradient that the script assigns, as from `autograd.grad`, or any after the model was cast or moved.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel | None,
        parameters: list[Tensor],
        views: BucketViews | None,
        before_all_reduce: Callable[[], None],
    ) -> None:
        self._before_all_reduce = before_all_reduce
        self._ddp = ddp
        self._parameters = parameters
        self._views = views
        with torch.inference_mode(False), torch.enable_grad():
            self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        hook = _on_each_backward(weakref.ref(self))
        for node in self._nodes:
            node.register_prehook(hook)
        #: Grows with each backward that reaches the parameters.
        self.count = 0
        #: Autograd's id of the last such backward.
        self.backward_id: int | None = None
        #: Whether DDP will all-reduce the next backward's gradients.
        self.is_prepared = False
        #: Whether a gradient has arrived that no all-reduce has taken along.
        self.has_local = False
        self._count_at_first_forward = 0
        self._asked_since_forward = False
        self._were_assigned = False
        self._last_gradient: weakref.ref[Tensor] | None = None

    def __del__(self) -> None:
        if self._views is not None and self._ddp is not None:  # a DDP that lives on would write to freed buckets
            adapter.retire(self._ddp)

    def begin_backward(self) -> None:
        assert self._ddp is not None
        self.backward_id = adapter.backward_id()
        self.count += 1
        if self.is_prepared:
            self._before_all_reduce()
            if self._views is not None:
                self._views.before_all_reduce()
        # DDP is still waiting when the inner backward of a reentrant checkpoint begins or ends.
        is_reduced = self.is_prepared or adapter.is_waiting_for_gradients(self._ddp)
        self.is_prepared = False
        self.has_local = not is_reduced  # an all-reduce takes the earlier gradients along
        if is_reduced and self._views is not None:
            after_this_backward(self._end_backward)

    def _end_backward(self) -> None:
        assert self._ddp is not None and self._views is not None
        if not adapter.is_waiting_for_gradients(self._ddp):
            self._views.after_all_reduce()

    def after_forward(self, *, has_prepared: bool) -> None:
        if self._asked_since_forward:
            self._count_at_first_forward = self.count
            self._asked_since_forward = False
        if has_prepared:
            self.is_prepared = True
            self.backward_id = None  # a checkpoint repeats the forward inside the backward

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


def _on_each_backward(reference: "weakref.ref[GradientTracker]") -> Callable[[Any], None]:
    """A hook that does nothing for all but the first gradient of a backward, and keeps no dropped model alive."""

    def hook(_: Any) -> None:
        tracker = reference()
        if tracker is not None and tracker.backward_id != adapter.backward_id():
            tracker.begin_backward()

    return hook
