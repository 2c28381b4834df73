"""Weights that `init_module(empty_init=True)` left unset get values before their first use, or are refused."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lite.adapters.nn import (
    after_own_load,
    forward_hooks,
    on_new_child,
    on_new_parameter,
)
from lite.adapters.random import not_intercepted
from lite.handles import ModelHandle, plain_name
from lite.pieces import Piece
from lite.precision import PrecisionPlugin
from lite.runtime.job import Job
from lite.seed import random_state, set_random_state
from lite.train.scratch import on_scratch_tensors, reset_method, whole_shapes
from lite.train.unset_weights import (
    follow_loads,
    is_marked,
    mark,
    marked_places,
    not_loaded,
    note_load,
    unset_error,
    unset_in_layer,
    unset_weights,
)


class SkippedInitializers(TorchFunctionMode):
    """For `init_module(empty_init=True)`. It marks new weights in place of initializing them."""

    def __init__(self) -> None:
        super().__init__()
        self._used = False
        self._last_state: Tensor | None = None
        self._models = 0

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """Surrounds a construction.

        A model that is never set up, such as a teacher, has no wrapper to look at it. So its layers get a hook.
        """
        layers = WeakIdKeyDictionary()

        def note_parameter(layer: nn.Module, name: str, parameter: Any) -> None:
            layers[layer] = True

        def note_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if child is not None:
                layers.update(dict.fromkeys(child.modules(), True))

        with on_new_parameter(note_parameter), on_new_child(note_child), self:
            yield
        for layer in list(layers):
            if unset_in_layer(layer) and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(_initialize_at_first_call, prepend=True)
                after_own_load(layer, _drop_guard_after_load)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("tensor", args[0] if args else None)
        initializes = getattr(func, "__module__", None) == "torch.nn.init" or func in (Tensor.uniform_, Tensor.normal_)
        # `constant_` costs nothing to run, and `reset_parameters` may not know its value.
        if not (initializes and isinstance(target, nn.Parameter)) or func is nn.init.constant_:
            return func(*args, **kwargs)
        self._used = True
        mark(target)
        return target

    def take(self, module: nn.Module, job: Job) -> "UnsetWeights | None":
        """Called on all ranks as a model is set up. None if no initializer was ever skipped."""
        for layer in module.modules():
            _remove_guard(layer)
        if not self._used:
            return None
        follow_loads(module)
        # Each rank will draw for itself, and all must draw the same.
        generators = job.loop_channel.broadcast("setup", random_state(job.device))
        repeated = self._last_state is not None and torch.equal(self._last_state, generators["torch"])
        self._last_state = generators["torch"]
        self._models += 1
        return UnsetWeights(generators, self._models if repeated else 0, is_note_due=True)


@dataclass
class UnsetWeights:
    """Gives a model's marked weights their values before its first use. Most often a load has done so by then."""

    #: The state of the random generators at `setup`, which is when Fabric would draw.
    generators: dict[str, Any]
    #: 0, or a number that makes this model's values differ from those of an earlier one in that state.
    variant: int
    #: Whether to say that the model's own initialization was skipped.
    is_note_due: bool

    def initialize(self, model: ModelHandle) -> list[str]:
        """Run `reset_parameters` where it is needed, one layer at a time. Return the weights that are still unset."""
        unset = unset_weights(model)
        if not unset:
            return []
        layers = [(path, layer) for path, layer in model.module.named_modules() if reset_method(layer)]
        remaining = set(unset)
        with self._drawing(model.job), not_intercepted():
            for path, layer in layers:
                if any(name in unset for name, _ in layer.named_parameters(path, recurse=False)):
                    remaining -= self._reset(model, path, layer, unset)
            # A parent may set its children's weights. It is asked last, since all of them are whole meanwhile.
            for path, layer in reversed(layers):
                if any(name in remaining for name, _ in layer.named_parameters(path)):
                    remaining -= self._reset(model, path, layer, remaining)
        remaining &= unset_weights(model)  # a tied weight may have been set under its other name
        return sorted(map(plain_name, remaining))

    def _reset(self, model: ModelHandle, path: str, layer: nn.Module, wanted: set[str]) -> set[str]:
        """Run a layer's `reset_parameters`, and load those of the `wanted` weights that it sets. Return their names."""
        method = reset_method(layer)
        with on_scratch_tensors(layer, path, whole_shapes(model), on_meta=False):
            getattr(layer, method)()
            drawn = {name: weight.detach() for name, weight in layer.named_parameters(path) if name in wanted}
        values = {name: weight for name, weight in drawn.items() if not is_marked(Piece.all_of(weight))}
        model.load_weights(values)
        # A script that has replaced the method, as litgpt does, means it to be used.
        if values and self.is_note_due and method not in vars(layer):
            model.job.say_once(
                f"`empty_init=True` skipped {type(model.module).__name__}'s own initialization, so weights that "
                "were not loaded come from each layer's `reset_parameters`. To train from scratch, leave it out."
            )
        return set(values)

    @contextmanager
    def _drawing(self, job: Job) -> Iterator[None]:
        present = random_state(job.device)
        undisturbed = torch.equal(present["torch"], self.generators["torch"])
        set_random_state(self.generators, job.device)
        if self.variant:
            seed = zlib.crc32(self.generators["torch"].numpy().tobytes()) + self.variant
            torch.default_generator.manual_seed(seed)
            if job.device.type == "cuda":
                torch.cuda.manual_seed(seed)
        yield
        if not undisturbed:  # otherwise the generators go on from here, as if the draws had been made at `setup`
            set_random_state(present, job.device)


# The guard on the layers of a model that is not set up


def _initialize_at_first_call(layer: nn.Module, args: Any) -> None:
    """A plain function, so that a copy of the layer has it too."""
    if torch.compiler.is_compiling():
        _refuse_marks_in_graph(layer)
        return
    names = unset_in_layer(layer)
    if names:
        job = Job.alone(layer.get_parameter(names[0]).device, PrecisionPlugin())
        unset = UnsetWeights(random_state(job.device), variant=0, is_note_due=False)
        remaining = unset.initialize(ModelHandle(layer, job))
        if remaining:
            raise unset_error([f"{type(layer).__name__}.{name}" for name in remaining])
        warnings.warn(
            "A model from `init_module(empty_init=True)` was called before it was loaded or set up, so its weights "
            "come from each layer's `reset_parameters`. Load it first, or leave `empty_init` out.",
            stacklevel=1,  # once, and not for each layer
        )
    _remove_guard(layer)
    after_own_load(layer, None)


def _refuse_marks_in_graph(layer: nn.Module) -> None:
    """A graph cannot initialize a layer. The compiler turns an `assert` into an operation, with no graph break."""
    for weight in not_loaded(layer).values():
        if type(weight) is nn.Parameter and (weight.is_floating_point() or weight.is_complex()):
            for place in marked_places(weight.shape):
                assert ~weight[place].isnan(), (
                    "A compiled model from `init_module(empty_init=True)` was called before it was loaded or set up, "
                    "so its weights have no values. Load it first, pass it to `setup`, or leave `empty_init` out."
                )


def _remove_guard(layer: nn.Module) -> None:
    hooks, _ = forward_hooks(layer)
    for key, hook in list(hooks.items()):
        if hook is _initialize_at_first_call:
            del hooks[key]


def _drop_guard_after_load(layer: nn.Module, state: Any, prefix: str) -> None:
    """So that a loaded model can be scripted, and its pickle opens without Lite."""
    note_load(layer, state, prefix)
    if not not_loaded(layer):
        _remove_guard(layer)
