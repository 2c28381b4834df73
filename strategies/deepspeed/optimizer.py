"""The script's optimizer, of which the engine steps a flat copy."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from lite.adapters.optim import step_hooks
from lite.adapters.tensors import never_compiled
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, OptimizerHandle, plain_name
from lite.runtime.job import Job

from ..common.probe import StepScope, step_scope
from . import adapter
from .config import ZERO, check_optimizer, get
from .flat_optimizer import FlatOptimizer, group_sizes
from .gradients import Gradients
from .model import DeepSpeedModel, optimizer_parameters
from .optimizer_methods import MethodCall
from .optimizer_state import StateView, refuse_state_dict
from .parameters import is_trained


def _refuse(problem: str, fix: str = "", strategy: str = "ddp") -> NoReturn:
    advice = f"{fix}, or use" if fix else "Use"
    raise MisconfigurationException(f"DeepSpeed {problem}. {advice} `{strategy=}`.")


def _refuse_wrapping(optimizer: Optimizer) -> None:
    """The engine steps a copy, so nothing that holds or wraps the original would run."""
    kind = type(optimizer)
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and set(optimizer_parameters(inner)) & set(optimizer_parameters(optimizer)):
            _refuse(
                f"steps a copy of {kind.__name__} on flat shards, which the {type(inner).__name__} inside it knows "
                "nothing of",
                f"Pass the inner one to `setup` and build {kind.__name__} around the one that comes back",
            )
    for name in ("step", "zero_grad"):
        if name in vars(optimizer) and not adapter.is_schedulers_step(optimizer, vars(optimizer)[name]):
            _refuse(
                f"steps a copy of the optimizer, so what the script put in place of its `{name}` would not run",
                f"Replace `{name}` on the optimizer that `setup` returns",
            )


def _names(model: ModelHandle, parameters: list[Tensor]) -> list[str]:
    wanted = set(parameters)
    return [plain_name(name) for name, parameter in model.module.named_parameters() if parameter in wanted][:8]


class DeepSpeedOptimizer(OptimizerHandle):
    sharded = True
    exchanges_in_step = True
    #: These two are set once the optimizer's model is set up too.
    _flat: FlatOptimizer
    _gradients: Gradients

    def __init__(self, optimizer: Optimizer, job: Job, config: dict[str, Any]) -> None:
        super().__init__(optimizer, job)
        check_optimizer(config, optimizer)
        _refuse_wrapping(optimizer)
        is_vouched_for = get(config, "zero_allow_untested_optimizer")
        if not is_vouched_for and step_scope(optimizer, job.device) is not StepScope.ELEMENT:
            _refuse(
                f"steps the optimizer on flat shards, and {type(optimizer).__name__} needs whole tensors",
                "Choose one that treats each element by itself, such as AdamW or SGD",
            )
        self._max_norm = get(config, "gradient_clipping", 0)
        self._expects_unused = bool(get(config, f"{ZERO}.ignore_unused_parameters", False))
        # The engine has shortcuts for its own optimizers, which need whole flat masters.
        self._steps_separately = self._expects_unused and not type(optimizer).__module__.startswith("deepspeed.")

    def _model(self) -> DeepSpeedModel:
        """Raises unless an engine has this optimizer."""
        if not self.models:
            _refuse("needs the optimizer's model", "Pass the module that holds its parameters to `setup`")
        model = self.models[0]
        assert isinstance(model, DeepSpeedModel)
        if model.trained is not self._gradients:
            _refuse(
                "laid out this optimizer for parameters that were resized, added or removed inside `whole_weights`",
                "Make a new optimizer and pass it to `setup_optimizers`",
            )
        return model

    # Setup

    def attach(self, model: ModelHandle) -> None:
        assert isinstance(model, DeepSpeedModel)
        self._check_fit(model)
        optimizer: Any = self.optimizer
        has_stepped = any(float(state.get("step", 1)) for state in optimizer.state.values() if state)
        earlier_state = optimizer.state_dict() if has_stepped else None
        self._flat = FlatOptimizer(optimizer)
        if not self._flat.optimizer.param_groups:
            _refuse("trains only parameters that require gradients at `setup`, and this optimizer has none")
        self._gradients = model.train_with(self._flat.optimizer, self._expects_unused)
        self._flat.lay_out(model.shards, self._steps_separately)
        self._frozen = [parameter for parameter in self.parameters() if not parameter.requires_grad]
        self._group_sizes = group_sizes(optimizer.param_groups)
        self.models.append(model)
        model.optimizers.add(self)
        optimizer.state = self._state_view = StateView(self._flat)
        optimizer.register_state_dict_pre_hook(refuse_state_dict)
        if earlier_state is not None:
            self.load_state(earlier_state)

    def _check_fit(self, model: DeepSpeedModel) -> None:
        parameters = self.parameters()
        if self.models or not set(parameters) <= set(model.module.parameters()):
            _refuse(
                "ties an optimizer to one model, but this one also has parameters from elsewhere",
                "Put them all in one module and set that up",
            )
        if model.trained is not None:
            _refuse("takes one optimizer per model", "Merge the optimizers into parameter groups of one")
        if any(map(is_trained, parameters)):
            _refuse("trains some of these parameters in another model already", "Put both models in one module")
        if any(getattr(layer, "sparse", False) is True for layer in model.module.modules()):
            _refuse("cannot partition sparse gradients", "Build the embedding with `sparse=False`")
        dtype = self.job.precision.weight_dtype or torch.float32
        others = [parameter for parameter in parameters if parameter.requires_grad and parameter.dtype != dtype]
        if others:
            _refuse(
                f"trains all weights in {dtype} at this precision, but {_names(model, others)} differ",
                "Convert them, choose the `precision` to match",
            )

    def add_param_group(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)
        if self.models:
            self.optimizer.param_groups.pop()
            _refuse("lays out the parameter groups once", "Call `add_param_group` before `setup`")

    # A step

    def gradients(self) -> list[Tensor]:
        return self._gradients.tensors() if self.models else []

    # A script may compile its step, but the compiler cannot follow the engine or the ranks' meetings.
    finish_sync = never_compiled(OptimizerHandle.finish_sync)
    overflowed = never_compiled(OptimizerHandle.overflowed)
    clip_norm = never_compiled(OptimizerHandle.clip_norm)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        model = self._model()
        model.refuse_if_ended()
        if kwargs:
            _refuse(f"cannot pass {sorted(kwargs)} to the optimizer's step")
        hooks_before, hooks_after = step_hooks(self.optimizer)
        for hook in hooks_before:
            hook(self.optimizer, (self.optimizer,), {})
        loss = None if closure is None else closure()
        self._follow_the_original(model)
        if self._gradients.pending:
            self._step_engine(model)
        for hook in hooks_after:
            hook(self.optimizer, (self.optimizer,), {})
        return loss

    def _follow_the_original(self, model: DeepSpeedModel) -> None:
        """Take over or refuse what the script has done behind the engine's back."""
        optimizer: Any = self.optimizer
        _refuse_wrapping(optimizer)
        if group_sizes(optimizer.param_groups) != self._group_sizes:
            _refuse("lays out the parameter groups once", "Call `add_param_group` before `setup`")
        thawed = [parameter for parameter in self._frozen if parameter.requires_grad and parameter.grad is not None]
        if thawed:
            _refuse(f"trains only what required gradients at `setup`, unlike {_names(model, thawed)}")
        self._gradients.refuse_differences()
        if optimizer.state is not self._state_view:
            if optimizer.state:
                _refuse(
                    "keeps the optimizer's state itself, and would not see what was put into the original's",
                    "Call `load_state_dict` on the optimizer that `setup` returned",
                )
            optimizer.state = self._state_view  # a reset
            optimizer.state.clear()

    def _step_engine(self, model: DeepSpeedModel) -> None:
        unused = self._gradients.unused()
        if unused and not self._steps_separately:
            _refuse(
                f"steps whole groups, but {unused[:8]} got no gradient",
                "Freeze them before `setup`, let it step each parameter by itself with an optimizer of torch's and "
                "`DeepSpeedStrategy(ignore_unused_parameters=True)` if all ranks leave out the same ones",
                "ddp_find_unused_parameters_true",
            )
        if self._max_norm:
            self.clip_norm(self._max_norm, 2.0)
        # `_model` raises if the model has changed inside `whole_weights`.
        with model.on_shards(), self._model().changing_masters():
            self._flat.step(self._gradients.step, set(unused))
        model.buffers.after_step()

    def skip_step(self) -> None:
        self._gradients.clear()

    @never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self.models and getattr(self.models[0], "trained", None) is self._gradients:
            self._gradients.clear()

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.models or not inspect.ismethod(method):
            return method(*args, **kwargs)
        self._model().refuse_if_ended()
        with self._model().on_shards():
            return MethodCall(method, self._flat, self._model()).run(args, kwargs)

    # State

    def state_dict(self) -> dict[str, Any]:
        refuse_state_dict()

    def state(self) -> dict[str, Any]:
        if not self.models:
            return super().state()
        self._model()
        return self._flat.describe()

    def check_state(self, state: dict[str, Any]) -> None:
        if self.models:
            self._flat.match(state)

    def load_state(self, state: dict[str, Any]) -> None:
        if not self.models:
            super().load_state(state)
            return
        zero = self._model().zero
        self._flat.load(state)
        zero.state_replaced()

    def private_state(self) -> dict[str, Any]:
        """The master weights that have more bits than the model's."""
        return {
            f"{index}[{shard.start}:{shard.stop}]": shard.of(shard.master)
            for index, shard in (self._flat.indexed_shards() if self.models else ())
            if shard.master.dtype != shard.parameter.dtype
        }

    def load_private_state(self, state: dict[str, Any]) -> None:
        """Where the model came from another checkpoint, the next step puts its weights in place of these."""
        for key, master in self.private_state().items():
            if key in state:
                master.copy_(state[key])
