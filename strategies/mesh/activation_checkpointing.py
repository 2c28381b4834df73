"""Activation checkpointing."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lite.precision import PrecisionPlugin


def recompute_in_backward(layer: nn.Module, precision: PrecisionPlugin) -> None:
    """Replacing `forward` keeps the names as they are, and puts the recomputation inside FSDP's hooks."""
    forward: Callable[..., Any] = layer.forward
    options: dict[str, Any] = {}
    if precision.weight_dtype is not None:  # torch restores autocast, but not the default dtype
        options["context_fn"] = lambda: (nullcontext(), precision.forward_context())

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The layer's keywords stay apart from those of `checkpoint`."""
        return forward(*args, **kwargs)

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(run, args, kwargs, use_reentrant=False, **options)

    layer.forward = checkpointed
