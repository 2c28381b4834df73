"""Stage 3, where no rank holds the weights whole."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters.nn import parameter_table, uncompiled
from lite.adapters.tensors import in_backward
from lite.errors import MisconfigurationException
from lite.handles import plain_name
from lite.integrations.transformers_generation import generating_in_step
from lite.nested import walk
from lite.pieces import Piece

from ..common.adapter import next_node_number
from ..common.gathering import GatherOrder, refuse_renormalizing
from ..common.placeholders import Placeholder, new_placeholder
from ..common.replicas import check_same_model
from . import adapter
from .graphs import UnhookedNodes
from .model import DeepSpeedModel
from .parameters import managed_of
from .partitioned_parameters import PartitionedParameter, drop_unreferenced, partition_all


class PartitionedModel(DeepSpeedModel):
    """Every forward needs an engine, which is replaced when an optimizer comes."""

    sharded = True

    # The engine's life

    def _restart(self, optimizer: Optimizer | None) -> None:
        module = self.module
        if self.engine is not None:
            self._refuse_other_parameters()
            self._hooks.release_all()
        elif self._managed:
            check_same_model(module, self.job)
            for managed in self._managed:
                managed.remove()
        self._drop_engine()
        refuse_renormalizing(module)
        _refuse_compiled_layers(module)
        self._make_contiguous()
        self._managed = partition_all(module, self._make_config(module), self.job)
        self._places = _places_of_parameters(module)
        self._unhooked = UnhookedNodes()

        def start() -> Any:
            self._start_engine(optimizer)
            names = {layer: plain_name(path) for path, layer in module.named_modules() if parameter_table(layer)}
            self._order = GatherOrder(names, self.job, _needs_gather)
            for path, layer in module.named_modules():
                if optimizer is not None and adapter.is_leaf_module(layer):
                    layer.register_forward_pre_hook(partial(_require_input_gradient, path or "at the root"))
            return self.engine

        self._hooks: adapter.Stage3Hooks = adapter.Stage3Hooks(module, start)
        self._undo.callback(self._hooks.take_off)
        for managed in self._managed:
            managed.on_release = self._unhooked.note_release
        if optimizer is not None:
            self.zero = adapter.PartitionedZero(self.engine)

    def _go_on_without_optimizer(self) -> None:
        if self.engine is None or _places_of_parameters(self.module) == self._places:
            self._restart(None)

    @property
    def _partitioned(self) -> list[PartitionedParameter]:
        """None once the model has become a plain one."""
        return [] if self.engine is None else self._managed

    # Forward and backward

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self._order.call(self.engine.module, function, *args, **kwargs)
        self.refuse_if_ended()
        self._refuse_other_parameters()
        self._unhooked.before_new_nodes()
        known = len(self._hooks.used_directly)
        try:
            with generating_in_step(self.module) if inspect.ismethod(function) else nullcontext():
                output = self._order.call(self.engine.module, function, *args, **kwargs)
        except Exception:
            if not in_backward():  # activation checkpointing ends its second forward with an exception
                self._hooks.abandon_forward()
            raise
        # A method such as `merge_adapter` uses all weights. Unless a backward needs them, later calls must not.
        while len(self._hooks.used_directly) > known and not _has_graph(output):
            self._hooks.used_directly.popitem()
        return output

    def _refuse_other_parameters(self) -> None:
        if _places_of_parameters(self.module) != self._places:
            raise MisconfigurationException(
                "Parameters were added to this model, or removed or replaced, after DeepSpeed stage 3 partitioned it. "
                "Do that before `setup`, or inside `lite.whole_weights(model)` and then set up a new optimizer, or use "
                "`strategy='ddp'`."
            )

    @contextmanager
    def around_backward(self, loss: Tensor, retains_graph: bool) -> Iterator[None]:
        parameters = [managed.parameter for managed in self._partitioned]
        with ExitStack() as stack:
            if not self.is_whole and self._unhooked.lead_to(loss, parameters):
                self.job.say_once(
                    "DeepSpeed stage 3 holds the whole model on every rank during a backward through a graph that has "
                    "had one already, or that was built inside `whole_weights`."
                )
                stack.enter_context(self.whole_weights())
            if self.is_whole and parameters:
                self._refuse_other_parameters()
                _refuse_leaf_modules(parameters)
                self._hooks.put_back()  # a forward from before `whole_weights` has left calls of them in the graph
                stack.callback(self._hooks.take_off)
            with super().around_backward(loss, retains_graph), self._unhooked.backward(retains_graph):
                yield

    # Master weights

    @contextmanager
    def changing_masters(self) -> Iterator[None]:
        self._hooks.release_all()
        drop_unreferenced(self._managed)
        self._update_masters()
        kept = {index: managed.kept for index, managed in enumerate(self._managed) if managed.kept is not None}
        for managed in self._managed:
            managed.kept = None
        yield
        self._unhooked.clear()
        # What the script has a view of must follow, and every rank takes part in the gather.
        for index in sorted(set().union(*self.job.channel.meet("optimizer.step", list(kept)))):
            parameter = self._managed[index].parameter
            was_gathered = adapter.is_gathered(parameter)
            adapter.gather([parameter])
            if index in kept:
                parameter.data = kept[index].copy_(parameter.data)
            if not was_gathered:
                adapter.release(parameter)

    # Whole weights

    def become_whole(self) -> None:
        self.refuse_if_ended()
        self.after_backward()
        if self.engine is not None:
            self._refuse_other_parameters()
        #: The others were gathered by the engine, which may need them for a pending backward.
        self._gathered = [
            managed.parameter
            for managed in self._partitioned
            if not adapter.finish_prefetch(managed.parameter) and not adapter.is_gathered(managed.parameter)
        ]
        adapter.gather(self._gathered)
        for managed in self._partitioned:
            adapter.pin(managed.parameter)
        super().become_whole()
        self._hooks.take_off()
        self._first_whole_node = next_node_number()

    def _hand_back(self) -> None:
        super()._hand_back()
        if self.engine is None:
            return
        self._hooks.put_back()
        self._unhooked.add_since(self._first_whole_node)
        for managed in self._managed:
            adapter.unpin(managed.parameter)
        for parameter in self._gathered:
            adapter.release(parameter)

    def _fits_engine(self) -> bool:
        return self.engine is None or (_places_of_parameters(self.module) == self._places and super()._fits_engine())

    # Saving and loading

    def replicated_weights(self) -> dict[str, Tensor]:
        weights = {}
        for managed in self._partitioned:
            weights[f"what was written to {managed.name} outside `whole_weights`"] = managed.history.summary()
            if managed.values is not None:
                weights[managed.name] = managed.values
        return weights

    def _load_values(self, values: dict[str, Any]) -> None:
        others = dict(values)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if plain_name(name) in values and adapter.is_partitioned(parameter):
                managed_of(parameter).load(others.pop(plain_name(name)))
        super()._load_values(others)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As in the engine's own view, a weight that is not gathered has no elements."""
        state = super().state_dict(*args, **kwargs)
        for key, value in state.items():
            if isinstance(value, Placeholder) and not isinstance(value, nn.Parameter):
                state[key] = new_placeholder(value, value.lite_placeholder, shape=(0,))
        return state

    def pieces(self) -> dict[str, Piece]:
        parameters = self.module.named_parameters(remove_duplicate=False)
        return {name: _piece_of(parameter) for name, parameter in parameters if self._is_spread(parameter)}

    def weights(self) -> dict[str, Any]:
        self._stale_views.check()
        state = self.module.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = _piece_of(value) if self._is_spread(value) else value.detach()
        return state

    def _is_spread(self, value: Tensor) -> bool:
        """Inside `whole_weights` the partitions may be out of date, or of another shape."""
        return not self.is_whole and adapter.is_partitioned(value)

    def standalone(self) -> nn.Module:
        if not self.is_whole and self.engine is not None:
            raise MisconfigurationException(
                "Under DeepSpeed stage 3 a rank holds only part of the weights, so the model cannot be copied, pickled "
                "or returned from the job. Copy it inside `with lite.whole_weights(model):`, or load "
                "`lite.full_state_dict(model)` into a new model."
            )
        return super().standalone()


def _piece_of(parameter: Tensor) -> Piece:
    managed = managed_of(parameter)
    managed.update_partition(managed.values)
    partition, start = adapter.own_partition(parameter)
    return Piece(partition, adapter.full_shape(parameter), start)


def _places_of_parameters(module: nn.Module) -> list[tuple[int, str, int]]:
    """The engine gathers a parameter for the layer that had it at the start, and knows no others."""
    return [
        (id(layer), name, id(parameter))
        for layer in module.modules()
        for name, parameter in parameter_table(layer).items()
        if parameter is not None
    ]


def _has_graph(output: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for _, leaf in walk(output))


def _needs_gather(layer: nn.Module) -> bool:
    partitioned = filter(adapter.is_partitioned, parameter_table(layer).values())
    return not all(map(adapter.is_gathered, partitioned))


def _require_input_gradient(name: str, layer: nn.Module, args: Any) -> None:
    """The engine takes a leaf module's gradients when its inputs have theirs. Without any, it would lose them."""
    if torch.is_grad_enabled() and not _has_graph(args) and _has_graph(list(layer.parameters())):
        raise MisconfigurationException(
            f"DeepSpeed would lose gradients, since no input of the leaf module {name} requires one. Make one do so, "
            "as `enable_input_require_grads()` does, evaluate under `torch.no_grad()`, remove the config's "
            "`leaf_module` or `stage3_module_granularity_threshold`, or use `strategy='fsdp'`."
        )


def _refuse_leaf_modules(parameters: list[nn.Parameter]) -> None:
    if any(map(adapter.is_in_leaf_module, parameters)):
        raise MisconfigurationException(
            "DeepSpeed averages the gradients of a leaf module, such as a mixture of experts, through hooks that are "
            "off inside `whole_weights`. Compute the loss outside it, or use `strategy='ddp'`."
        )


def _refuse_compiled_layers(module: nn.Module) -> None:
    """torch's wrapper passes the attributes that the engine sets on it to the layer inside, which has its own."""
    for name, layer in module.named_modules():
        if uncompiled(layer) is not layer:
            raise MisconfigurationException(
                f"DeepSpeed stage 3 cannot hook into {name}, which `torch.compile` has wrapped. Compile it in place "
                "with `layer.compile()`, or use `strategy='fsdp'` or 'deepspeed_stage_2'."
            )
