"""Calls of a model's outer layers that do not come through its wrapper, such as `model.model(...)` for the trunk."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from lite.adapters.tensors import in_backward

from .adapter import surround_call
from .half_weights import keep_in_float32
from .model import FSDPModel
from .modules import has_children, layers_in
from .unit import Unit
from .wrapping import repeated_blocks


def route_direct_calls(model: FSDPModel, root: Unit) -> None:
    """Make such a call one of the model's, which gathers the root unit's weights and keeps them for the backward."""
    holders = {layer for parameter in root.parameters for layer, _ in parameter.record.holders}
    inside_blocks = layers_in(repeated_blocks(model.module))
    for layer in model.module.modules():
        if layer is not model.module and layer not in inside_blocks and not holders.isdisjoint(layer.modules()):
            surround_call(layer, partial(_call, model, root, layer))


def _call(
    model: FSDPModel, root: Unit, layer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if root.engine.is_in_forward or model.is_whole or in_backward():
        return call(*args, **kwargs)
    # An output layer is called for each chunk of the trunk's output, and the ranks' numbers of chunks may differ.
    if root.engine.is_gathered and not has_children(layer):
        return call(*args, **kwargs)
    output = model.call(partial(call), args, kwargs)  # as a bound method it would count as another than `forward`
    # The script may go on with them outside autocast, and not on every rank.
    keep_in_float32([parameter.gathered for parameter in root.parameters])
    return output
