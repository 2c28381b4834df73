"""Activation checkpointing."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lite.adapters.tensors import write_count
from lite.errors import MisconfigurationException
from lite.integrations.transformers_cache import copy_caches, is_cache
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
        has_cache = any(map(is_cache, (*args, *kwargs.values())))
        function = _ReplayWithCache(forward, type(layer).__name__) if has_cache else run
        return checkpoint(function, args, kwargs, use_reentrant=False, **options)

    layer.forward = checkpointed


class _ReplayWithCache:
    """One call of a layer that adds to a key-value cache. Its recomputation gets the cache as it was before."""

    def __init__(self, forward: Callable[..., Any], layer_name: str) -> None:
        self._forward = forward
        self._layer_name = layer_name
        self._earlier_arguments: Any = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._earlier_arguments is not None:
            args, kwargs = copy_caches(self._earlier_arguments, [])
            return self._forward(*args, **kwargs)
        cached: list[Tensor] = []
        self._earlier_arguments = copy_caches((args, kwargs), cached)
        writes = list(map(write_count, cached))
        output = self._forward(*args, **kwargs)
        if writes != list(map(write_count, cached)):
            raise MisconfigurationException(
                f"{self._layer_name} overwrites its cache, so `activation_checkpointing_policy` cannot run it again "
                "in the backward. Call the model with `use_cache=False` and without a cache."
            )
        return output
