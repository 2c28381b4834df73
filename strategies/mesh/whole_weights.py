"""The way from a sharded model to a plain one and back, for `whole_weights`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lite.adapters.nn import parameter_table
from lite.adapters.tensors import without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.tensors.checksums import checksums

from ..common.gathering import EngineHooks
from .adapter import hook_tables, without_fsdp_state
from .layout import fill, gather
from .parameters import ShardedParameter
from .references import Reference


class ModuleChanges:
    """The classes, attributes and hooks that sharding gives a model's layers. `whole_weights` takes them off.

    It is made before the model is sharded, and told afterwards.
    """

    def __init__(self, model: nn.Module) -> None:
        self.layers = {layer: _LayerChanges(layer) for layer in model.modules()}

    def include_new_layers(self, model: nn.Module) -> None:
        """A script's own function may have put in wrappers and sharded them. Then their hooks count as added."""
        for layer in set(model.modules()) - self.layers.keys():
            changes = self.layers[layer] = _LayerChanges(layer)
            if isinstance(layer, FSDPModule):
                changes.plain_class = next(base for base in type(layer).__mro__ if not issubclass(base, FSDPModule))
                changes.plain_attributes = without_fsdp_state(changes.plain_attributes)
                changes.hooks.script_keys.clear()


class _LayerChanges:
    """The difference between a plain layer and the same layer in a sharded model."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self.plain_class: type = type(layer)
        self.plain_attributes = dict(vars(layer))
        self.hooks = EngineHooks(hook_tables(layer))

    def note_additions(self) -> None:
        layer = self._layer
        plain = self.plain_attributes
        self._sharded_class = type(layer)
        self._attributes = {name: value for name, value in vars(layer).items() if plain.get(name) is not value}
        self.plain_attributes = {name: plain[name] for name in self._attributes if name in plain}
        self.hooks.note_additions()

    def take_off(self) -> None:
        if type(self._layer) is self._sharded_class:
            self._layer.__class__ = self.plain_class
        own = vars(self._layer)
        for name, value in self._attributes.items():
            if own.get(name) is value:
                del own[name]
                if name in self.plain_attributes:
                    own[name] = self.plain_attributes[name]
        self.hooks.take_off()

    def put_on(self) -> None:
        if type(self._layer) is self.plain_class:
            self._layer.__class__ = self._sharded_class
        own = vars(self._layer)
        for name, value in self._attributes.items():
            if own.get(name) is self.plain_attributes.get(name):  # unless the script has set its own
                own[name] = value
        self.hooks.put_on()


def make_whole(parameters: Sequence[ShardedParameter], job: Job) -> None:
    """Put ordinary parameters into the model, with their gradients. All ranks call this together."""
    for parameter in parameters:
        parameter.check_in_model(parameter.shard)
    # Only after all gathers, so that one which runs out of memory leaves the model as it was.
    values = [gather(parameter.shard, job.device) for parameter in parameters]
    has_gradient = job.channel.meet("whole_weights", [parameter.gradient is not None for parameter in parameters])
    gradients = []
    for parameter, on_ranks in zip(parameters, zip(*has_gradient, strict=True), strict=True):
        gradients.append(gather(parameter.gradient, job.device) if all(on_ranks) else None)
    for parameter, value, gradient in zip(parameters, values, gradients, strict=True):
        parameter.revive(value, gradient)


def make_sharded(parameters: Sequence[ShardedParameter], model: nn.Module, job: Job, together: bool) -> None:
    """Keep this rank's rows of what the model now holds, and put the shards back.

    Args:
        parameters: The model's sharded parameters.
        model: The script's model.
        job: The job.
        together: Whether all ranks are here. After an exception they may not be, and each goes by its own values.
    """
    found, problem = _find_in_model(parameters, model)
    try:
        if together:
            problem = _agree(found, problem, job)
    finally:
        for parameter in parameters:
            if not together and parameter in found:
                with without_subclass_overrides():
                    parameter.writes.note_unsynced(found[parameter])
            _shard_again(parameter, found.get(parameter))
    if problem and together:
        raise MisconfigurationException(
            f"Inside `whole_weights`, {problem}. The shards cannot keep that, so it has its earlier values again. Make "
            "this change before `setup` or on a `deepcopy` of the model, or use `strategy='ddp'`."
        )


def _find_in_model(
    parameters: Sequence[ShardedParameter], model: nn.Module
) -> tuple[dict[ShardedParameter, nn.Parameter], str]:
    """The tensor that now stands in each parameter's place, where the shard can take it, and the first problem."""
    layers = set(model.modules())
    owners = {id(parameter.original): parameter for parameter in parameters}
    found = {}
    problems = []
    for parameter in parameters:
        # A layer that has left the model, as an adapter does when it is merged, is simply not used any more.
        holders = parameter.record.holders
        held: list[Any] = [parameter_table(layer).get(key) for layer, key in holders if layer in layers]
        held = held or [parameter.original]
        problem = _problem_with(parameter, held)
        if not problem and owners.setdefault(id(held[0]), parameter) is not parameter:
            problem = f"was tied to {owners[id(held[0])].name}"
        if problem:
            problems.append(f"{parameter.name} {problem}")
        else:
            found[parameter] = held[0]
    return found, next(iter(problems), "")


def _problem_with(parameter: ShardedParameter, held: list[Any]) -> str:
    for tensor in held:
        if tensor is None:
            return "was removed from its layer"
        if isinstance(tensor, Reference) or hasattr(tensor, "device_mesh") or not isinstance(tensor, nn.Parameter):
            return "was replaced by a tensor that is no ordinary parameter"
        if tensor.shape != parameter.shape:
            return f"went from shape {tuple(parameter.shape)} to {tuple(tensor.shape)}"
        if tensor.dtype != parameter.dtype:
            return f"went from {parameter.dtype} to {tensor.dtype}"
        if tensor.is_meta or tensor.layout != torch.strided:
            return "lost its dense values"
        if tensor is not held[0] and not torch.equal(tensor, held[0]):
            return "was untied from the layers that shared it"
    return ""


def _agree(found: dict[ShardedParameter, nn.Parameter], problem: str, job: Job) -> str:
    """Keep only what all ranks can keep, and average the gradients to which a plain backward has added each rank's."""
    gradients = {parameter.name: tensor.grad for parameter, tensor in found.items() if tensor.grad is not None}
    own = dict.fromkeys(parameter.name for parameter in found) | checksums(gradients)
    reports = job.channel.meet("the end of whole_weights", (problem, own))
    for parameter, tensor in list(found.items()):
        if any(parameter.name not in theirs for _, theirs in reports):
            del found[parameter]
        elif len({theirs[parameter.name] for _, theirs in reports}) > 1:
            gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            tensor.grad = job.collectives().all_reduce(gradient, "mean")
    return next((problem for problem, _ in reports if problem), "")


def _shard_again(parameter: ShardedParameter, tensor: nn.Parameter | None) -> None:
    """`tensor` is None if what the model holds cannot be kept."""
    if tensor is None:
        tensor = parameter.original
        tensor.grad = None
        tensor.data = torch.empty((), dtype=parameter.dtype).expand(parameter.shape)
    else:
        fill(parameter.shard, tensor)
        parameter.set_requires_grad(tensor.requires_grad)
        parameter.set_gradient(tensor.grad)
    # A parameter that was replaced stays an ordinary tensor with its old values, as in plain PyTorch.
    has_its_memory = tensor.untyped_storage() is parameter.whole_storage()  # any other is the script's own
    parameter.retire(tensor)
    if has_its_memory:
        parameter.stale_views.add(parameter.name, parameter.whole_storage)
    parameter.put_in_model(parameter.shard)
