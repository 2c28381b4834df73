"""Questions about a model's layers and their arguments, which every axis asks."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lite.handles import plain_name
from lite.nested import walk


def layer_names(model: nn.Module) -> dict[nn.Module, str]:
    """Each layer's name in the model, without the levels that wrappers add."""
    return {layer: plain_name(path) for path, layer in model.named_modules()}


def layers_in(layers: Iterable[nn.Module]) -> set[nn.Module]:
    """These layers, and all that are inside them."""
    return {inner for layer in layers for inner in layer.modules()}


def has_children(layer: nn.Module) -> bool:
    return next(layer.children(), None) is not None


def has_forward(layer: nn.Module) -> bool:
    """False for a container, such as a `ModuleList`."""
    return type(layer).forward is not nn.Module.forward


def tensors_among(data: Any) -> list[Tensor]:
    """The tensors in any nested containers, such as a layer's arguments or its output."""
    return [leaf for _, leaf in walk(data) if isinstance(leaf, Tensor)]
