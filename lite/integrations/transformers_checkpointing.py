"""Replacing the forward of a layer that transformers may checkpoint, which it does inside the class's `forward`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from lite.adapters import PrivateNames
from lite.adapters.patches import temporarily

_CHECKPOINT = "_gradient_checkpointing_func"
PRIVATE_NAMES: PrivateNames = (("transformers.modeling_layers.GradientCheckpointingLayer", _CHECKPOINT),)

Forward = Callable[..., Any]


def current_forward(layer: nn.Module) -> Forward:
    """As `layer.forward`, but it follows the class. FSDP makes a subclass, and only that one's forward checkpoints."""

    @wraps(layer.forward)
    def forward_of_class(*args: Any, **kwargs: Any) -> Any:
        return type(layer).forward(layer, *args, **kwargs)

    return layer.forward if "forward" in vars(layer) else forward_of_class


def also_in_recomputation(layer: nn.Module, wrap: Callable[[Forward], Forward], forward: Forward) -> Forward:
    """`wrap(forward)`, for a wrapper that must also surround transformers' recomputation of the layer."""
    wrapped = wrap(forward)

    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _CHECKPOINT not in vars(layer):
            return wrapped(*args, **kwargs)
        with temporarily([(vars(layer), _CHECKPOINT, partial(_checkpoint, vars(layer)[_CHECKPOINT], wrap))]):
            return wrapped(*args, **kwargs)

    return run


def _checkpoint(checkpoint: Forward, wrap: Callable[[Forward], Forward], function: Forward, *args: Any) -> Any:
    """The first run is inside the wrapper already."""
    runs = iter([function])
    return checkpoint(lambda *args: next(runs, wrap(function))(*args), *args)
