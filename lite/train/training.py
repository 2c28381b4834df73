"""Backward, clipping and the step: what involves several of a job's models and optimizers at once."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters.tensors import in_backward, never_compiled
from lite.errors import MisconfigurationException, MisconfigurationValueError
from lite.handles import ModelHandle, OptimizerHandle, plain_name, uncompiled
from lite.precision import LossScale
from lite.runtime.job import Job
from lite.strategy import Strategy
from lite.train.accumulation import Accumulation
from lite.train.float32 import refuse_training_in_half
from lite.train.lookup import models_in
from lite.train.observer import Observer
from lite.train.outside import listen
from lite.train.replica_check import Moment, ReplicaCheck
from lite.train.reproducible import Reproducibility
from lite.train.rescale import scaled, without_nan
from lite.train.setups import Setups
from lite.train.unset_weights import stop_following_loads, unset_error, unset_weights

_CLOSURE_TRIES = 32


class Training:
    """One per LightningLite. It owns the loss scale, the place in a window and the count of steps."""

    def __init__(self, job: Job, strategy: Strategy) -> None:
        self.job = job
        self.strategy = strategy
        self.accumulation = Accumulation(job, strategy.synchronous)
        self.loss_scale = LossScale() if job.precision.scales_loss else None
        self.setups = Setups(job, strategy, self.accumulation)
        self.replicas = ReplicaCheck(job, self.setups, strategy.synchronous)
        self.reproducibility = Reproducibility(job, self.setups, self.accumulation.loops, strategy.synchronous)
        #: Set under `lite check` only.
        self.observer: Observer | None = None
        #: Called after each optimizer step, with the models that it has trained.
        self.step_listeners: list[Callable[[list[ModelHandle]], None]] = []
        #: Whether a wrapped optimizer is stepping. Steps that it causes, as of an inner optimizer, are its own.
        self._stepping = False
        self._clipping = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Training, (self.job, self.strategy)  # a new process sets up its own models

    # Setting up

    @property
    def models(self) -> list[ModelHandle]:
        return self.setups.models.alive()

    @property
    def sharded_names(self) -> set[str]:
        return self.setups.sharded_names

    def find_model(self, module: nn.Module) -> ModelHandle | None:
        return self.setups.find_model(module)

    def find_optimizer(self, optimizer: Optimizer) -> OptimizerHandle | None:
        return self.setups.find_optimizer(optimizer)

    def add_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        with self.reproducibility.setting_up(module), self.accumulation.setting_up(module):
            model = self.setups.add_model(module, move_to_device)
        self.replicas.start_afresh()
        if self.setups.has_engine:
            listen(self.job, self)
        return model

    def add_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        self.replicas.start_afresh()
        self.accumulation.loops.note_optimizer()
        return self.setups.add_optimizer(optimizer)

    @contextmanager
    def whole_weights(self, model: ModelHandle) -> Iterator[None]:
        record = self.setups.record(model)
        if record.weights_are_whole:
            yield
            return
        syncs = self.strategy.synchronous and self.job.loop_channel.size > 1
        if syncs or model.sharded:  # a rank that stays outside would leave the others waiting
            self.job.loop_channel.meet("whole_weights")
        record.initialize(model)
        record.weights_are_whole = True
        try:
            watching = model.weight_sync.watching(self.job.channel, self.job.device) if syncs else nullcontext()
            with model.whole_weights(), watching:
                yield
        finally:
            record.weights_are_whole = False

    # Backward

    def backward(
        self,
        loss: Tensor,
        chosen: ModelHandle | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rescale: bool | None,
    ) -> None:
        self.job.patches.renew()  # the script may go on training after `launch` has returned
        self.setups.free_dropped_models()
        models = self.setups.models.alive()
        if not self.job.in_step:  # RPC's parts train without a `setup`
            listen(self.job, self)
        weight = self.accumulation.begin_backward(loss, rescale)
        if self.observer is not None:
            self.observer.note_loss(loss, weight)
        factor = 1.0 if weight is None else weight
        if self.loss_scale is not None:
            factor *= self.loss_scale.begin_backward(self._all_gradients)
        self.accumulation.plain_calls.paused = True
        try:
            if factor:
                self.strategy.backward(loss if factor == 1.0 else scaled(loss, factor), models, chosen, *args, **kwargs)
            else:
                nothing = scaled(loss, 0.0)
                with without_nan(nothing):
                    self.strategy.backward(nothing, models, chosen, *args, **kwargs)
        finally:
            self.accumulation.plain_calls.paused = False
        for model in models:
            model.accumulating = True

    # Clipping

    def clip(
        self, optimizer: OptimizerHandle, clip_val: float | None, max_norm: float | None, norm_type: float
    ) -> Tensor | None:
        limits = [limit for limit in (clip_val, max_norm) if limit is not None]
        if len(limits) != 1:
            raise MisconfigurationValueError("`clip_gradients` takes exactly one of `clip_val` and `max_norm`.")
        if not limits[0] >= 0:  # this also catches NaN
            raise MisconfigurationException("The limit in `clip_gradients` must not be negative.")
        if optimizer.exchanges_in_step or optimizer.sharded:  # as in `step`: scripts skip the two together
            self._meet_before_step()
        self._make_gradients_true(optimizer)
        if max_norm is not None:
            return optimizer.clip_norm(max_norm, float(norm_type))
        # Clamping would turn an overflow into a finite gradient, and the step would not be skipped.
        if self.loss_scale is None or not optimizer.overflowed():
            optimizer.clip_value(limits[0])
        return None

    def torch_clipping(
        self, function: Any, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """torch's clipping functions get the gradients that one process would have."""
        if self._clipping:  # they call each other
            return original(tensors, *args, **kwargs)
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        self._clipping = True
        try:
            if function is not nn.utils.get_total_norm:  # which takes gradients, and may be meant for this rank's own
                for model in self.models:
                    model.before_clipping(listed)
                for optimizer in self.setups.optimizers:
                    optimizer.before_clipping(listed)
                listed = [parameter.grad for parameter in listed if parameter.grad is not None]
            self._unscale_for_torch(listed)
            return self.strategy.torch_clipping(function, original, tensors, *args, **kwargs)
        finally:
            self._clipping = False

    def _unscale_for_torch(self, gradients: list[Tensor]) -> None:
        """torch's own functions know nothing of the loss scale, so it is taken out for them."""
        if self.loss_scale is None or not self.loss_scale.applied:
            return
        parameters: list[Tensor] = [parameter for model in self.models for parameter in model.module.parameters()]
        parameters += [parameter for optimizer in self.setups.optimizers for parameter in optimizer.parameters()]
        own = {id(parameter.grad) for parameter in parameters}
        if own.isdisjoint(map(id, gradients)):
            return
        self.loss_scale.unscale(self._all_gradients)
        for gradient in self._all_gradients():
            # Clamping hides an infinity from the step, which has to be skipped, but keeps a NaN.
            gradient.detach().nan_to_num_(torch.nan, torch.nan, torch.nan)

    # The step

    def step(self, optimizer: OptimizerHandle, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        if optimizer.exchanges_in_step:
            self._meet_before_step()
        if self.observer is not None:
            self.observer.before_step(optimizer, has_closure=closure is not None)
        was_stepping = self._stepping
        self._stepping = True
        try:
            result = self._step(optimizer, closure, kwargs)
        finally:
            self._stepping = was_stepping
        self._after_step(optimizer.optimizer, optimizer.models)
        return result

    @never_compiled
    def _meet_before_step(self) -> None:
        self.job.loop_channel.meet("optimizer.step")

    def _step(self, optimizer: OptimizerHandle, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        for model in optimizer.models:
            self._check_weights(model)
            if self.setups.record(model).weights_are_whole:
                model.weight_sync.sync_now()
        if closure is not None:
            if self.loss_scale is not None:
                self._make_gradients_true(optimizer)
            return optimizer.step(lambda: self._evaluate(optimizer, closure), **kwargs)
        if not self._prepare_gradients(optimizer):
            optimizer.skip_step()
            return None
        if not self.job.reproducible:  # even an empty context would show in a small model's step
            return optimizer.step(**kwargs)
        with self.reproducibility.stepping(optimizer.sharded):
            return optimizer.step(**kwargs)

    def _after_step(self, optimizer: Optimizer, models: list[ModelHandle]) -> None:
        if self.observer is not None:  # first, since the replica check may end the run
            self.observer.after_step(optimizer)
        for model in models:
            model.accumulating = False
            self.setups.record(model).note_step()
        self.accumulation.after_step()
        if self.job.in_step and self.job.cluster.world_size > 1:
            self.replicas.after_step(optimizer)
        for listener in tuple(self.step_listeners):  # one may remove itself
            listener(models)

    def _check_weights(self, model: ModelHandle) -> None:
        """Refuse a step on weights that it could not train."""
        record = self.setups.record(model)
        if record.frozen_half:
            refuse_training_in_half(record.frozen_half)
        if record.unset is not None:  # the wrapper's first call initializes them, but a script can go around it
            names = sorted(map(plain_name, unset_weights(model)))
            if names:
                raise unset_error(names)
            record.unset = None
            stop_following_loads(model.module)

    def _make_gradients_true(self, optimizer: OptimizerHandle) -> None:
        """Afterwards they are averaged over the ranks and carry no loss scale."""
        optimizer.finish_sync()
        if self.loss_scale is not None:
            self.loss_scale.unscale(self._all_gradients)

    def _prepare_gradients(self, optimizer: OptimizerHandle) -> bool:
        """Make the gradients usable. False, on all ranks alike, if they overflowed."""
        self._make_gradients_true(optimizer)
        if self.loss_scale is None:
            return True
        overflowed = optimizer.overflowed()
        self.loss_scale.record(overflowed)
        return not overflowed

    def _evaluate(self, optimizer: OptimizerHandle, closure: Callable[[], Any]) -> Any:
        for _ in range(_CLOSURE_TRIES):  # the step cannot be skipped any more, so an overflow is tried again
            with torch.enable_grad():
                loss = closure()
            if self._prepare_gradients(optimizer):
                return self._mean_over_ranks(loss)
            optimizer.zero_grad()
        raise FloatingPointError("The closure's fp16 gradients are not finite at any loss scale. Try 'bf16'.")

    def _mean_over_ranks(self, loss: Any) -> Any:
        """An optimizer decides by the loss how often to call its closure, so all ranks must see the same one."""
        if loss is None or self.job.loop_channel.size == 1:
            return loss
        weight = self.accumulation.closure_weight()
        value = self.strategy.closure_loss(loss.item() if isinstance(loss, Tensor) else loss)
        channel = self.job.channel
        total = channel.reduce("optimizer.step(closure)", value * weight if weight else 0.0, operator.add)
        mean = total / channel.size
        return loss.new_full(loss.shape, mean) if isinstance(loss, Tensor) else mean

    def _all_gradients(self) -> list[Tensor]:
        """Every gradient that the loss scale is in, each once."""
        owners: list[ModelHandle | OptimizerHandle] = [*self.setups.models, *self.setups.optimizers]
        for owner in owners:
            owner.finish_sync()
        by_address = {}
        for owner in owners:
            for gradient in owner.gradients():
                if gradient.numel():
                    by_address[gradient.data_ptr() or id(gradient)] = gradient  # XLA's have no address
        return list(by_address.values())

    # Steps that do not come through a wrapper

    def before_any_step(self, optimizer: Optimizer, closure: Any) -> Any:
        models = self._stepped_from_outside(optimizer)
        for model in models:
            self._check_weights(model)
            model.before_outside_step(optimizer)
            if self.loss_scale is not None and not self.loss_scale.judged and _has_gradients(optimizer):
                raise MisconfigurationException(
                    f"This {type(optimizer).__name__} would step on gradients that still carry fp16's loss scale. "
                    "Pass it to `setup` and call `step` on the optimizer that comes back, or use `precision='bf16'`."
                )
        if not (models and callable(closure) and self.strategy.synchronous):
            return closure

        def same_on_all_ranks() -> Any:
            loss = closure()
            for model in models:
                model.before_outside_step(optimizer)  # the gradients are new
            return self._mean_over_ranks(loss)

        return same_on_all_ranks

    def after_any_step(self, optimizer: Optimizer) -> None:
        models = self._stepped_from_outside(optimizer)
        if in_backward():  # one optimizer per parameter, each in a hook: not the moment to talk to other ranks
            for model in models:
                self.setups.record(model).note_step()
        elif models:
            self._after_step(optimizer, models)

    def _stepped_from_outside(self, optimizer: Optimizer) -> list[ModelHandle]:
        # An optimizer around a wrapped one, such as a lookahead, leaves the step itself to that.
        if self._stepping or any(hasattr(type(value), "_lite_wrapper") for value in vars(optimizer).values()):
            return []
        return self.setups.models_of(optimizer)

    def before_any_load(self, module: nn.Module) -> None:
        """Rank 0 may load the best weights into the script's own model, as into its wrapper. That is no drift."""
        for model in self.models:
            if not model.sharded and any(layer is uncompiled(module) for layer in model.module.modules()):
                self.setups.record(model).note_rewrite()

    # Saving

    def before_save(self, state: Any) -> None:
        """Called on all ranks at the start of every save."""
        for model in models_in(state, self.models):
            self.setups.record(model).require_initialized(model)
        if self.replicas.enabled:
            self.replicas.compare(self.replicas.report(self.replicas.steps), Moment.SAVE, "save")


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])
