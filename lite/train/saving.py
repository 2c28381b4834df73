"""Finding the set-up models in a state."""

from typing import Any

from torch import nn

from lite.handles import ModelHandle
from lite.nested import walk
from lite.train.setups import Setups


def models_in(state: Any, setups: Setups) -> list[ModelHandle]:
    """The models that are set up and that the state holds, whole or in part, wrapped or not."""
    modules = [
        leaf for _, leaf in walk(state, lambda value: isinstance(value, nn.Module)) if isinstance(leaf, nn.Module)
    ]
    layers = {layer for module in modules for layer in module.modules()}
    found = []
    for model in setups.models:
        own = [*model.module.modules(), *setups.record(model).wrappers]
        if not layers.isdisjoint(own):
            found.append(model)
    return found
