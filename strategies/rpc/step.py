"""What a thread has done in one distributed autograd context, and the checks that no gradient is lost there."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.futures import Future
from torch.optim import Optimizer

from lite.errors import MisconfigurationException
from lite.tensors.graphs import graph_nodes

from ..common.placeholders import new_placeholder
from .adapter import distributed_backward
from .calls import explained
from .unused import needing_gradients

_GRADIENTS_ELSEWHERE = (
    "Under the RPC strategy, `lite.backward` leaves no gradients in `.grad`, so a plain optimizer or torch's clipping "
    "would do nothing. Make the optimizer with `lite.strategy.optimizer(optimizer_cls, [parts or modules], ...)`. To "
    "clip, pass a subclass whose `step` does it."
)


class _ThreadState(threading.local):
    """Each thread has its own, as it has its own context. Those of the agent run the parts."""

    step: "Step | None" = None
    #: Whether a part was called with gradients on, but outside a step, since the last step began.
    made_unrecorded_call = False
    #: The local tensors that the last backward reached.
    last_trained: frozenset[Tensor] = frozenset()


_thread = _ThreadState()


class RemoteCall(NamedTuple):
    rank: int
    #: The key of the part that was called.
    key: str
    #: Those that need a gradient.
    inputs: list[Tensor]
    result: Future[Any]


class Step:
    """The remote calls that a thread has made in the distributed autograd context with this id."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.calls: list[RemoteCall] = []
        self.has_gradients = False
        self._follows_unrecorded_call = _thread.made_unrecorded_call
        _thread.made_unrecorded_call = False
        self._placeholders: dict[Tensor, Tensor] = {}

    @staticmethod
    def current() -> "Step | None":
        return _thread.step

    @staticmethod
    def require(call: str) -> "Step":
        if _thread.step is None:
            raise MisconfigurationException(
                f"Under the RPC strategy, `{call}` and the forward before it belong in `with lite.strategy.step():`."
            )
        return _thread.step

    @staticmethod
    def note_unrecorded_call() -> None:
        _thread.made_unrecorded_call = True

    @contextmanager
    def active(self) -> Iterator[None]:
        _thread.step = self
        try:
            yield
        finally:
            _thread.step = None
            for tensor, placeholder in self._placeholders.items():
                if tensor.grad is placeholder:
                    tensor.grad = None

    def backward(self, loss: Tensor) -> None:
        # In these cases distributed autograd would wait for gradients that never come, and drop the rest in silence.
        if self.has_gradients:
            raise MisconfigurationException(
                "`backward` can run once in each `with lite.strategy.step():`. Add the losses up, or start a new step."
            )
        nodes = self.trace([loss], "The loss")
        if self._follows_unrecorded_call and not self.calls:
            raise MisconfigurationException(
                "A part was called before this `with lite.strategy.step():` and none inside it, so no part would get "
                "gradients. Move the forward into the step, or make it under `torch.no_grad()`."
            )
        with explained("backward"):
            distributed_backward(self.context, loss)
        self.has_gradients = True
        _thread.last_trained = frozenset(node.variable for node in nodes if hasattr(node, "variable"))
        self._mark_gradients_as_elsewhere()

    def trace(self, roots: Sequence[Tensor], subject: str) -> set[Any]:
        """The local graph behind `roots`. Distributed autograd needs every recorded call to be in it."""
        nodes = {node for root in roots for node in graph_nodes(root)}
        # The local graph ends at each call's outputs, and goes on from its inputs. So later calls come first.
        for call in reversed(self.calls):
            outputs = needing_gradients(call.result.wait())
            if any(output.grad_fn in nodes for output in outputs):
                for tensor in call.inputs:
                    nodes.update(graph_nodes(tensor))
            elif call.inputs or outputs:
                raise MisconfigurationException(
                    f"{subject} does not depend on one of this step's calls to a part on rank {call.rank}, so "
                    "gradients would be lost. Make that call under `torch.no_grad()`."
                )
        return nodes

    def _mark_gradients_as_elsewhere(self) -> None:
        """Code that finds None in `.grad` passes the parameter over in silence. A placeholder raises."""
        for tensor in _thread.last_trained:
            if tensor.grad is None:
                self._placeholders[tensor] = tensor.grad = new_placeholder(tensor, _GRADIENTS_ELSEWHERE)


def refuse_clipping_of_parts(parameters: Any) -> None:
    """A part's `parameters()` are empty, since they lie on another rank."""
    step = _thread.step
    if step is not None and step.has_gradients and step.calls and isinstance(parameters, list) and not parameters:
        raise MisconfigurationException(_GRADIENTS_ELSEWHERE)


def refuse_step_without_gradients(optimizer: Optimizer, *_: Any) -> None:
    """Runs after any optimizer's step. It catches a plain one after the `with` block, where no placeholder is left."""
    if not _thread.last_trained:
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    stepped_nothing = all(parameter.grad is None for parameter in parameters)
    if stepped_nothing and not _thread.last_trained.isdisjoint(parameters):
        raise MisconfigurationException(_GRADIENTS_ELSEWHERE)


def forget_last_backward() -> None:
    _thread.last_trained = frozenset()
