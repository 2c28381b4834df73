"""The forward and backward passes of a window, in the order that the strategy chooses."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from lite.data.listeners import BatchIdentity
from lite.data.passes import Pass
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle
from lite.train.training import Training
from lite.train.window import Window


class _MicroBatches:
    """One window, as `lite.strategy.MicroBatches` describes it."""

    def __init__(self, window: Window, step: Callable[[Any], Any], training: Training, model: ModelHandle | None):
        self._window = window._state
        self._batches: Any = iter(window)
        self._step = step
        self._training = training
        self._accumulation = training.accumulation
        self._model = model
        #: For each batch that has been taken, the loaders' batches that the script had at that moment.
        self._identities: list[dict[Pass, BatchIdentity]] = []
        #: The position of the batch that `backward` and the random draws take for the current one.
        self._current = -1
        self._accumulation.labels.is_evaluating = not torch.is_grad_enabled()
        self.code = getattr(step, "__code__", type(step))

    def __len__(self) -> int:
        return len(self._window.batches)

    @property
    def is_seeded(self) -> bool:
        return self._training.job.reproducible and bool(self._identities[-1])

    def initialize_models(self) -> None:
        for model in self._training.models:
            self._training.setups.record(model).require_initialized(model)

    def take(self) -> Any:
        batch = next(self._batches)
        self._current = len(self._identities)
        self._identities.append(dict(self._accumulation.loops.announced))
        # The meeting that gives the shares may overlap the first forward. But a stage that waited for gradients could
        # not take part in it, and the stage that computes them needs its share first.
        if self._training.job.mesh.size("pipeline") > 1:
            self._window.shares(self._current)
        return batch

    def loss_of(self, batch: Any) -> Tensor:
        loss = self._step(batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
            raise MisconfigurationException(
                f"The `step` of `forward_backward` must return the batch's mean loss, but gave {found}."
            )
        return loss

    def backward(self, position: int, loss: Tensor, gradient: Tensor | None = None) -> Tensor:
        if position != self._current:
            self._return_to(position)
        if torch.is_grad_enabled():
            self._training.backward(loss, self._model, () if gradient is None else (gradient,), {}, None)
        share = self._accumulation.share_of(loss, None)
        value = loss.detach().sum(dtype=torch.promote_types(loss.dtype, torch.float32))
        return value * share if share else torch.zeros_like(value)  # the mean over no tokens is NaN

    def close(self) -> None:
        self._accumulation.labels.is_evaluating = False
        self._batches.close()

    def _return_to(self, position: int) -> None:
        """A recomputation in the backward must draw for that batch's samples."""
        self._current = position
        self._accumulation.enter_batch(self._window, position)
        if self._training.job.reproducible:
            for source, identity in self._identities[position].items():
                self._accumulation.loops.announce(source, identity)


def forward_backward(window: Any, step: Any, training: Training, model: ModelHandle | None) -> Tensor:
    """What `LightningLite.forward_backward` does."""
    if not isinstance(window, Window):
        raise MisconfigurationException(
            f"`forward_backward` takes a window, but got a {type(window).__name__}. Loop with "
            "`for window in lite.accumulate(loader, steps)`."
        )
    if not callable(step):
        raise MisconfigurationException(
            "`forward_backward` takes a function from a batch to its loss, as in `lambda batch: model(**batch).loss`, "
            f"but got a {type(step).__name__}."
        )
    training.setups.free_dropped_models()  # on all ranks alike, before a strategy goes through the models
    with closing(_MicroBatches(window, step, training, model)) as batches:
        own = training.strategy.forward_backward(batches)
    job = training.job
    if job.loop_channel.size == 1:
        return own
    loss: Tensor = job.collectives().all_reduce(own)
    return loss
