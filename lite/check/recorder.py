"""Follows a job on one rank, writes down each step, and ends the run after the last one."""

import math
import numbers
import signal
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from lite.check import weights as model_weights
from lite.check.excerpts import describe_batch, excerpts_of
from lite.check.plan import Plan, Role
from lite.check.records import Batch, Counts, Excerpts, Loss, RankInfo, RankStep, count_steps, write_step
from lite.data.listeners import BatchIdentity
from lite.handles import OptimizerHandle, gradients_of, group_settings
from lite.nested import walk
from lite.train.training import Training

#: The rows that the models' inputs have had since the last step. Hooks go along when a model is copied or pickled, so
#: theirs is a plain function.
_input_rows: list[int] = []


class Recorder:
    """The job's observer, and a listener to its loaders."""

    def __init__(self, plan: Plan, training: Training) -> None:
        self._plan = plan
        self._training = training
        self._job = training.job
        self._record = RankStep()
        #: The batches that no backward has followed yet, by their loop. An evaluation's are dropped when it ends.
        self._unused: dict[int, list[Batch]] = {}
        #: This step's batches by their first key. A pipeline and a closure come back to a batch.
        self._seen: dict[int, Batch] = {}
        self._latest_counts: dict[str, Counts] = {}
        self._has_loader = False
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._loaders: list[weakref.ref[Any]] = []
        training.observer = self
        training.accumulation.follows_lengths = not plan.role.is_reference
        training.accumulation.loops.listeners.append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, (self._plan, self._training)

    # Data

    def note_loaders(self, loaders: Sequence[Any]) -> None:
        self._loaders += map(weakref.ref, loaders)

    def fetching(self) -> AbstractContextManager[object]:
        return nullcontext()

    def begin_batch(self, source: object, batch: BatchIdentity) -> None:
        if not len(batch.sample_keys):  # it only marks the start of a window
            return
        self._has_loader = True
        self._count_inputs_of_new_models()
        if batch.in_step and not batch.is_filler and torch.is_grad_enabled():
            first_key = batch.sample_keys[0]
            if first_key not in self._seen:
                self._seen[first_key] = describe_batch(batch.content, batch.sample_keys)
                self._unused.setdefault(id(source), []).append(self._seen[first_key])
            self._latest_counts = self._seen[first_key].counts

    def end_pass(self, source: object, key: int | None) -> None:
        for batch in self._unused.pop(id(source), []):
            del self._seen[batch.keys[0]]

    def _use_batches(self) -> None:
        for batches in self._unused.values():
            self._record.batches += batches
        self._unused.clear()

    def _count_inputs_of_new_models(self) -> None:
        for model in self._training.models:
            if model.module not in self._hooked and not isinstance(model.module, torch.jit.ScriptModule):
                self._hooked.add(model.module)
                model.module.register_forward_pre_hook(_count_input_rows, with_kwargs=True)

    # Training

    def note_loss(self, loss: Tensor, weight: float | None) -> None:
        self._use_batches()
        if loss.numel() == 1:
            self._record.losses.append(Loss(loss.item(), 1.0 if weight is None else weight, self._latest_counts))

    def before_step(self, optimizer: OptimizerHandle, has_closure: bool) -> None:
        record = self._record
        models = self._training.models
        stepped = self._by_name(optimizer.parameters())
        if not has_closure:  # with one, there are no gradients yet
            # Clipping at infinity changes nothing, but completes the gradients and gives their norm on any engine.
            norm = self._training.clip(optimizer, None, math.inf, 2.0)
            record.gradient_norm = None if norm is None else norm.item()
            record.gradients = _gradients(stepped, optimizer.sharded)
        record.weights_before = excerpts_of(model_weights.weights_and_buffers(models)[0])
        if self._plan.role in (Role.PARALLEL, Role.RESUMED):  # what only a resume can lose
            record.weights_before |= excerpts_of(model_weights.weights_of_other_models(models))
            names = dict(enumerate(stepped))
            for position, state in optimizer.state()["state"].items():
                owner = names.get(position, position)
                record.optimizer_state |= excerpts_of({f"{key} of {owner}": value for key, value in state.items()})

    def _by_name(self, parameters: list[Tensor]) -> dict[str, Tensor]:
        known = model_weights.named_parameters(self._training.models)
        names = {id(parameter): name for name, parameter in known.items()}
        return {
            names.get(id(parameter), f"parameter {position} of the optimizer"): parameter
            for position, parameter in enumerate(parameters)
        }

    def _note_gradients_afterwards(self, record: RankStep, optimizer: Optimizer) -> None:
        """For a step with a closure, and for an optimizer that is not set up, which gives no notice of its step."""
        handle = self._training.find_optimizer(optimizer)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(model.sharded for model in self._training.models) or (handle is not None and handle.sharded):
            return
        record.gradients = _gradients(self._by_name(parameters), is_sharded=False)
        if handle is None:  # a closure's last gradients may be near zero, and so all rounding
            record.gradient_norm = get_total_norm(gradients_of(parameters)).item()

    def after_step(self, optimizer: Optimizer) -> None:
        self._use_batches()
        record = self._record
        self._record = RankStep()
        self._seen.clear()
        if record.gradient_norm is None:
            self._note_gradients_afterwards(record, optimizer)
        weights, buffers = model_weights.weights_and_buffers(self._training.models)
        record.weights = excerpts_of(weights)
        record.buffers = excerpts_of(buffers)
        record.optimizer = type(optimizer).__name__
        record.settings = _settings(optimizer)
        record.has_loader = self._has_loader
        record.has_regrouped = self._training.accumulation.has_regrouped
        record.input_rows = sum(_input_rows)
        _input_rows.clear()
        record.loader_lengths = [length_hint(loader()) for loader in self._loaders]  # 0 for a stream or a dropped one

        record.info = self._rank_info()
        number = count_steps(self._plan.folder, record.info.rank) + 1  # a script may launch several jobs
        write_step(self._plan.folder, number, record)
        self._share_weights(weights, number)
        if number >= self._plan.steps:
            self._end_run()
        if number == self._plan.signal_after:
            signal.raise_signal(signal.SIGTERM)

    def _share_weights(self, weights: dict[str, Any], number: int) -> None:
        plan = self._plan
        mesh = self._job.mesh
        models = self._training.models
        if number >= plan.steps:
            return
        if plan.role is Role.PARALLEL:
            if mesh.rank == mesh.same_weights_ranks[0] or any(model.sharded for model in models):
                model_weights.hand_over(weights, plan.folder, number, mesh.rank)
        elif plan.role.is_reference:
            with ExitStack() as stack:
                for model in models:
                    stack.enter_context(self._training.whole_weights(model))
                model_weights.take_over(models, plan.parallel_folder, number)

    def _end_run(self) -> None:
        """Leave as `autosave` does on a signal, which every launcher takes for an orderly stop."""
        self._job.channel.meet("optimizer.step")
        self._job.ending.stop_on(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM)

    def _rank_info(self) -> RankInfo:
        job = self._job
        mesh = job.mesh
        tile_axes = [axis.name for axis in mesh.axes if not (axis.splits_data or axis.splits_weights)]
        strategy = self._training.strategy
        return RankInfo(
            rank=mesh.rank,
            processes=mesh.world_size,
            data_index=mesh.data_index,
            data_count=mesh.data_count,
            tile=mesh.index(*tile_axes),
            strategy=type(strategy).__name__,
            synchronous=strategy.synchronous,
            device=job.device.type,
            half_precision="16" in str(job.precision.precision),
        )


def _count_input_rows(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    for _, leaf in walk((args, kwargs)):
        if isinstance(leaf, Tensor) and leaf.ndim:
            _input_rows.append(leaf.shape[0])
            return


def _gradients(parameters: dict[str, Tensor], is_sharded: bool) -> Excerpts:
    excerpts: Excerpts = {}
    for name, parameter in parameters.items():
        gradient = parameter.grad
        if isinstance(gradient, DTensor):  # one tensor at a time, so no rank holds them all
            excerpts |= excerpts_of({name: gradient.full_tensor()})
        elif gradient is not None and not is_sharded:
            excerpts |= excerpts_of({name: gradient.to_dense()})
    return excerpts


def _settings(optimizer: Optimizer) -> dict[str, float]:
    """The numbers in the parameter groups, under names such as "lr" and "betas[1] of group 2"."""
    settings = {}
    for position, group in enumerate(optimizer.param_groups):
        suffix = f" of group {position + 1}" if len(optimizer.param_groups) > 1 else ""
        for path, value in walk(group_settings(group)):
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if is_number or (isinstance(value, Tensor) and value.numel() == 1):
                indices = "".join(f"[{key}]" for key in path[1:])
                settings[f"{path[0]}{indices}{suffix}"] = float(value)
    return settings
