"""1F1B: the order of the forward and backward passes of a window's micro-batches on one stage.

It is the order of torch's `Schedule1F1B`, which does not fit here. That class gives its order out only through private
names, refuses fewer batches than stages, and drives only a `PipelineStage`. Such a stage needs a module that computes
just its part, and fixes the shapes of what it receives at the first step, so that a shorter batch hangs.

NCCL needs two neighbours to launch their transfers in one order. Where an activation and a gradient cross, which torch
fuses into one launch, the activation goes first on both sides.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lite.strategy import MicroBatches

from .forward import Handover, StageForward, StageView
from .generators import WindowGenerators, all_states, set_all_states
from .links import Link


class Links(NamedTuple):
    """A stage's connections. The first stage has none to an earlier one, and the last none to a later one."""

    from_earlier: Link | None
    to_later: Link | None
    from_later: Link | None
    to_earlier: Link | None


class _Waiting(NamedTuple):
    """A micro-batch between its forward and its backward."""

    position: int
    loss: Tensor
    received: list[Tensor]
    gradients: list[Tensor | None]


class Schedule:
    """A stage runs one forward for each stage after it, and then a backward after each further forward.

    So it never keeps the activations of more batches than there are stages.

    Args:
        batches: The window.
        view: The models.
        links: The ways to the neighbours.
        running: Surrounds each forward.
        checks: Whether the first batch's forward is checked in full.
    """

    def __init__(
        self,
        batches: MicroBatches,
        view: StageView,
        links: Links,
        running: Callable[[StageForward], AbstractContextManager[Any]],
        checks: bool,
    ) -> None:
        self._batches = batches
        self._view = view
        self._links = links
        self._running = running
        self._checks = checks
        self._device = view.job.device
        self._waiting: deque[_Waiting] = deque()
        self._losses: list[Tensor] = []
        #: The last stage's, which comes with the last gradients.
        self._loss_dtype = torch.float32
        self._generators: WindowGenerators

    def run(self) -> Tensor:
        """Return the sum of the batches' weighted losses, which is 0 before the last stage."""
        mesh = self._view.job.mesh
        later_stages = mesh.size("pipeline") - 1 - mesh.index("pipeline")
        for position in range(len(self._batches)):
            self._forward(position)
            if len(self._waiting) > later_stages:
                self._backward()
        while self._waiting:
            self._backward()
        self._finish_sending()
        if self._checks:
            self._view.checks.run()
            self._view.kept_graphs.check()
        return torch.stack(self._losses).sum().to(self._loss_dtype)

    def _forward(self, position: int) -> None:
        batch = self._batches.take()
        incoming = Handover()
        received: list[Tensor] = []
        if self._links.from_earlier is not None:
            incoming, received = self._links.from_earlier.receive()
            if position + 1 < len(self._batches):
                self._links.from_earlier.expect()
        if self._links.to_earlier is not None:
            self._links.to_earlier.send_tensors()  # the gradients that cross this activation
        self._finish_sending()
        seeded = None
        if position == 0:
            incoming.generators = incoming.generators or all_states(self._device)
            set_all_states(incoming.generators, self._device)
            self._generators = WindowGenerators(incoming.generators, self._device)
        elif not self._batches.is_seeded:
            self._generators.seed_for(position)
            seeded = all_states(self._device) if self._links.to_later is None else None

        forward = StageForward(self._view, incoming, received, checks=self._checks and position == 0)
        with self._running(forward):
            loss = forward.run(self._batches.loss_of, batch)
        if self._links.to_later is None:
            self._generators.note_batch(seeded)
        else:
            self._links.to_later.send(forward.outgoing, forward.sent)
            self._links.to_later.send_tensors()
            forward.sent = []
        leaves = [tensor if tensor.requires_grad else tensor.new_empty(0) for tensor in received]
        self._waiting.append(_Waiting(position, loss, leaves, forward.gradients))

    def _backward(self) -> None:
        batch = self._waiting.popleft()
        is_final = batch.position == len(self._batches) - 1
        if self._links.from_later is None:
            outcome = (self._generators.outcome(), batch.loss.dtype) if is_final else None
        else:
            (has_gradient, outcome), tensors = self._links.from_later.receive()
            arrived = iter(tensors)
            batch.gradients.extend(next(arrived) if present else None for present in has_gradient)
        self._finish_sending()

        gradient = None if self._links.from_later is None else batch.loss.new_empty(0)
        self._losses.append(self._batches.backward(batch.position, batch.loss, gradient))
        batch.gradients.clear()
        if self._links.to_earlier is not None:
            gradients = [leaf.grad for leaf in batch.received]
            has_gradient = [gradient is not None for gradient in gradients]
            present = [gradient for gradient in gradients if gradient is not None]
            self._links.to_earlier.send((has_gradient, outcome), present)
            forwards_done = batch.position + 1 + len(self._waiting)
            if forwards_done == len(self._batches):  # no activation is on its way here
                self._links.to_earlier.send_tensors()
        if outcome is not None:
            generators, loss_dtype = outcome
            self._generators.finish(*generators)
            self._loss_dtype = torch.promote_types(loss_dtype, torch.float32)

    def _finish_sending(self) -> None:
        """Only after the next receive: neighbours send to each other at the same moment."""
        for link in (self._links.to_later, self._links.to_earlier):
            if link is not None:
                link.finish_sending()
