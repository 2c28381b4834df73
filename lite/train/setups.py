"""The models and optimizers that a job has set up, and which belongs to which."""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lite.handles import ModelHandle, OptimizerHandle, WindowPosition, plain_name, uncompiled
from lite.integrations.bitsandbytes import converting_4bit_layers
from lite.integrations.torchao import unwrap_nf4_weights
from lite.integrations.transformers_balancing import BalancingLoss
from lite.runtime.job import Job
from lite.strategy import Strategy
from lite.train.float32 import InputWatch, convert_model, frozen_half_weights
from lite.train.initialization import SkippedInitializers, UnsetWeights
from lite.train.meta import MetaWeights, leave_meta_device
from lite.train.registry import Registry
from lite.train.unset_weights import stop_following_loads, unset_error
from lite.train.weight_files import WeightFiles


@dataclass
class ModelRecord:
    """What the core knows about a model, beside what its handle does."""

    #: Set until all weights that `empty_init=True` left unset are known to have values.
    unset: UnsetWeights | MetaWeights | None = None
    #: Set where the precision rounds the inputs.
    inputs: InputWatch | None = None
    #: Called when the script drops the model's first wrapper, most often together with the model.
    on_drop: Callable[[], None] | None = None
    #: The weights that a mixed precision has left in half precision. They must stay frozen.
    frozen_half: dict[str, Tensor] = field(default_factory=dict)
    #: Set for a mixture of experts whose tokens are spread over ranks.
    balancing: BalancingLoss | None = None
    #: Whether an optimizer has stepped it.
    trained: bool = False
    #: How often the script has loaded it, or called a method that may change its weights, since that step.
    rewrites: int = 0
    #: Whether the script is inside `whole_weights`.
    weights_are_whole: bool = False
    wrappers: Registry[nn.Module] = field(default_factory=Registry)

    def add_wrapper(self, wrapper: nn.Module) -> None:
        self.wrappers.add(wrapper)
        if self.on_drop is not None:
            weakref.finalize(wrapper, self.on_drop)
            self.on_drop = None

    def initialize(self, model: ModelHandle) -> list[str]:
        """Give values to the weights that have none, where a layer can. Return the names of the others."""
        if self.unset is None:
            return []
        remaining = self.unset.initialize(model)
        if not remaining:
            self.unset = None
            stop_following_loads(model.module)
        return remaining

    def require_initialized(self, model: ModelHandle) -> None:
        remaining = self.initialize(model)
        if remaining:
            raise unset_error(remaining)

    def before_method(self, model: ModelHandle, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A method other than `forward` may compute, or it may be the one that sets the weights."""
        if isinstance(self.unset, UnsetWeights) and "init" in name:  # such as `init_weights`
            self.unset.is_note_due = False
        self.initialize(model)
        self.note_rewrite()
        if self.inputs is not None:
            self.inputs.before_call(args, kwargs)

    def note_step(self) -> None:
        self.trained = True
        self.rewrites = 0

    def note_rewrite(self) -> None:
        self.rewrites += 1


class _Anchor:
    """Kept on a module, so that its engine runs for as long as it lives, even if the script drops the wrapper."""

    def __init__(self, handle: ModelHandle) -> None:
        self.handle = handle

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy of the module has no engine, and must open without Lite


class Setups:
    """Holds the handles weakly, so that a model which the script drops is freed."""

    def __init__(self, job: Job, strategy: Strategy, window: WindowPosition) -> None:
        self._job = job
        self._strategy = strategy
        self._window = window
        self.models: Registry[ModelHandle] = Registry()
        self.optimizers: Registry[OptimizerHandle] = Registry()
        self.skipped_initializers = SkippedInitializers()
        self.weight_files = WeightFiles(job, strategy)
        #: The names of parameters that no rank holds whole.
        self.sharded_names: set[str] = set()
        #: Whether a backward or a step is anything more than plain PyTorch's.
        self.has_engine = strategy.needs_group or job.cluster.world_size > 1 or job.precision.scales_loss
        self._wrapper_dropped = False
        self._replacements = WeakIdKeyDictionary()

    def record(self, model: ModelHandle) -> ModelRecord:
        """It is stored on the handle, and so lives exactly as long."""
        record: ModelRecord = vars(model)["_lite_record"]
        return record

    def find_model(self, module: nn.Module) -> ModelHandle | None:
        return next((model for model in self.models if model.module is uncompiled(module)), None)

    def find_optimizer(self, optimizer: Optimizer) -> OptimizerHandle | None:
        return next((handle for handle in self.optimizers if handle.optimizer is optimizer), None)

    def add_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        known = self.find_model(module)
        if known is not None:
            return known
        # A model may also have outlived its wrapper, and have been dropped since.
        if any(not self.record(model).wrappers for model in self.models):
            self._note_dropped_wrapper()
        self.free_dropped_models()
        module = uncompiled(module)
        originals = {plain_name(name): tensor for name, tensor in module.named_parameters(remove_duplicate=False)}
        with converting_4bit_layers(module, self._job.device), self.weight_files.converting():
            converted = convert_model(module, self._job)  # on the meta device this touches no memory
        if self._strategy.needs_group:
            originals |= unwrap_nf4_weights(converted)
        # A script that places the model itself may keep weights on the meta device, as offloading does.
        from_meta = leave_meta_device(converted, self._job) if move_to_device and self._job.in_step else None
        unset = from_meta or self.skipped_initializers.take(converted, self._job)
        model = self._strategy.setup_model(converted, move_to_device)
        self.weight_files.finish()
        model.window = self._window
        self._note_replacements(originals, model)
        record = ModelRecord(unset, InputWatch.for_job(self._job), self._note_dropped_wrapper)
        vars(model)["_lite_record"] = record
        record.frozen_half = frozen_half_weights(model.module, self._job)
        if self._strategy.synchronous and self._job.in_step:
            record.balancing = BalancingLoss.of(model.module, self._job, self._window)
        self.models.add(model)
        if self.has_engine:
            vars(module)["_lite_anchor"] = _Anchor(model)
        for optimizer in list(self.optimizers):
            self._follow_replacements(optimizer.optimizer)
            self.link(optimizer)
        return model

    def add_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        known = self.find_optimizer(optimizer)
        if known is not None:
            return known
        self._follow_replacements(optimizer)
        handle = self._strategy.setup_optimizer(optimizer)
        handle.window = self._window
        self.link(handle)
        self.optimizers.add(handle)
        return handle

    def link(self, optimizer: OptimizerHandle) -> None:
        """Attach the optimizer to each model that it has parameters of."""
        for model in self.models_of(optimizer.optimizer):
            if model not in optimizer.models:
                optimizer.attach(model)
        optimizer.after_linking()

    def models_of(self, optimizer: Optimizer) -> list[ModelHandle]:
        """The models that have parameters in this optimizer, which need not be set up."""
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return [model for model in self.models if not own.isdisjoint(model.parameter_ids())]

    def free_dropped_models(self) -> None:
        """An anchor makes a cycle, which each rank would collect at another moment. So all do it now.

        Until then a dropped model would hold its memory, and take part in the exchanges of some ranks only.
        """
        if self._wrapper_dropped:
            self._wrapper_dropped = False
            gc.collect()

    def _note_dropped_wrapper(self) -> None:
        self._wrapper_dropped = self.has_engine

    def _note_replacements(self, originals: dict[str, nn.Parameter], model: ModelHandle) -> None:
        for name, parameter in model.module.named_parameters():
            original = originals.get(plain_name(name), parameter)
            if original is not parameter:
                self._replacements[original] = parameter
        if model.sharded:
            self.sharded_names.update(originals)

    def _follow_replacements(self, optimizer: Optimizer) -> None:
        """Sharding, or a move to XLA, makes new parameters. An optimizer of the old ones would train nothing."""
        for group in optimizer.param_groups:
            for position, old in enumerate(group["params"]):
                if old not in self._replacements:
                    continue
                new = self._replacements[old]
                group["params"][position] = new
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
