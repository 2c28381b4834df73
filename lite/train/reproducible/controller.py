"""Follows the script's batches, and turns the per-sample draws and the shared statistics on and off."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lite.adapters import batch_norm as patches
from lite.data.listeners import BatchIdentity
from lite.data.loops import OpenLoops
from lite.handles import uncompiled
from lite.pieces import is_dense
from lite.runtime.job import Job
from lite.train.reproducible.batch_norm import SharedStatistics
from lite.train.reproducible.draws import Drawer, Draws
from lite.train.setups import Setups

_WATCHED_STEPS = 16
#: Where a Mersenne Twister stands right after it was seeded.
_FRESH = 624
_FEW_NUMBERS = 3


class Reproducibility:
    """One per LightningLite. Without `reproducible=True` it does nothing, unless a model has a SyncBatchNorm."""

    def __init__(self, job: Job, setups: Setups, loops: OpenLoops, synchronous: bool) -> None:
        self._job = job
        self._setups = setups
        self._loops = loops
        self._synchronous = synchronous
        self.draws = Draws(job, self._current_batches, self._is_weight) if job.reproducible else None
        self._batches: dict[int, BatchIdentity] = {}
        self._with_gradients: set[int] = set()
        #: The loops that run without gradients inside one that has them, and torch's generator before the first.
        self._inner: set[int] = set()
        self._before_inner: Tensor | None = None
        self._statistics = SharedStatistics(job, self._current_batches)
        self._steps = 0
        if job.reproducible:
            loops.listeners.append(self)

    # Setting up

    @contextmanager
    def setting_up(self, module: nn.Module) -> Iterator[None]:
        """Surrounds the strategy's work on a new model, on all ranks."""
        layers = list(module.modules())
        has_sync_layers = any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
        on_cpu = self._job.device.type == "cpu"
        if self.draws is not None:
            self.draws.layouts.sequence_first |= any(getattr(layer, "batch_first", True) is False for layer in layers)
            self._note_limits(layers)
            self.draws.take_over()
        mesh = self._job.mesh
        if mesh.world_size > mesh.size(*mesh.model_axes) and (self.draws is not None or (has_sync_layers and on_cpu)):
            self._statistics.start()
            if self not in self._loops.listeners:  # to learn which batches are fillers
                self._loops.listeners.append(self)
        with patches.ddp_accepting_sync_batch_norm() if has_sync_layers and on_cpu else nullcontext():
            yield

    def _note_limits(self, layers: list[nn.Module]) -> None:
        job = self._job
        if job.cluster.world_size == 1:
            return
        tiled = any(axis.size > 1 and not (axis.splits_data or axis.splits_weights) for axis in job.mesh.axes)
        if tiled or not self._synchronous:
            self._note("this strategy's result depends on how many ranks it has")
        if any(uncompiled(layer) is not layer for layer in layers):
            self._note("compiled code may draw its own random numbers, which do not follow the samples")
        if job.device.type == "cuda" and any(isinstance(layer, nn.RNNBase) and layer.dropout for layer in layers):
            self._note("cuDNN draws the dropout between recurrent layers itself, so it does not follow the samples")

    def _note(self, problem: str) -> None:
        self._job.say_once(f"despite `reproducible=True`, {problem}.")

    # Following the loaders

    def fetching(self) -> AbstractContextManager[object]:
        return nullcontext() if self.draws is None else self.draws.made_by(Drawer.LITE)

    def begin_batch(self, source: object, batch: BatchIdentity) -> None:
        self._batches.pop(id(source), None)  # so that the latest comes last
        is_inner = not torch.is_grad_enabled() and id(source) not in self._with_gradients and bool(self._with_gradients)
        if is_inner:
            self._inner.add(id(source))
        elif torch.is_grad_enabled():
            self._leave_inner_loops()
            self._with_gradients.add(id(source))
        self._batches[id(source)] = batch
        if self.draws is None:
            return
        self.draws.take_over()
        self.draws.layouts.begin_batch()
        if not is_inner:
            self._seed(batch.step_key)
            return
        if self._before_inner is None:
            self._before_inner = torch.get_rng_state()
        torch.default_generator.manual_seed(_low_bits(batch.step_key))

    def _leave_inner_loops(self) -> None:
        """Gradients are on again, so a validation inside the step is over, even if the script has kept its iterator."""
        while self._inner:
            self._batches.pop(self._inner.pop(), None)
        if self._before_inner is not None:
            torch.set_rng_state(self._before_inner)
            self._loops.script_seed.note_replaced()
            self._before_inner = None

    def end_pass(self, source: object, key: int | None) -> None:
        self._batches.pop(id(source), None)
        self._with_gradients.discard(id(source))
        if self.draws is not None and key is not None:
            self._before_inner = None
            self._seed(key)  # how many batches there were, and so what was drawn last, depends on the count

    def stepping(self, sharded: bool) -> AbstractContextManager[object]:
        """Surrounds an optimizer's step, whose draws are for the weights."""
        if self.draws is None:
            return nullcontext()
        self._steps += 1
        if self._steps <= _WATCHED_STEPS and self._job.cluster.world_size > 1:
            self._note_other_generators()
        return self.draws.made_by(Drawer.SHARDED_OPTIMIZER if sharded else Drawer.OPTIMIZER)

    def _note_other_generators(self) -> None:
        """Their draws cannot be intercepted. Fewer numbers than samples can only be a choice for the whole step."""
        numpy_state: Any = np.random.get_state(legacy=False)["state"]
        positions = {"NumPy's": numpy_state.get("pos", _FRESH), "Python's": random.getstate()[1][-1]}
        for batch in self._current_batches()[:1]:
            for name, drawn in positions.items():
                if max(_FEW_NUMBERS, len(batch.sample_keys)) <= drawn < _FRESH:
                    self._note(
                        f"what the loop draws from {name} generator is the same on all ranks. For a number per "
                        "sample, use torch's, or draw it in `__getitem__`"
                    )

    def _current_batches(self) -> list[BatchIdentity]:
        if self._inner and torch.is_grad_enabled():
            self._leave_inner_loops()
        return [batch for batch in reversed(self._batches.values()) if len(batch.sample_keys)]

    def _seed(self, key: int) -> None:
        torch.default_generator.manual_seed(_low_bits(key))
        random.seed(key)
        np.random.seed(_low_bits(key))

    def _is_weight(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return True
        for model in self._setups.models:
            for parameter in model.module.parameters():
                if parameter.shape == tensor.shape and is_dense(parameter):
                    same_shaped = [parameter] if parameter.grad is None else [parameter, parameter.grad]
                    if any(is_dense(own) and own.data_ptr() == tensor.data_ptr() for own in same_shaped):
                        return True
        return False


def _low_bits(key: int) -> int:
    return (key ^ (key >> 32)) % 2**32
