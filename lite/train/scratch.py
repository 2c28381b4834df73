"""Running initializers on scratch tensors, so that loaded weights stay and an engine's are not touched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.nn import OWN_CALL, RESET_METHODS, buffer_table, forward_hooks, parameter_table
from lite.adapters.patches import temporarily
from lite.handles import ModelHandle
from lite.train.unset_weights import mark


def reset_method(layer: nn.Module) -> str:
    return next((name for name in RESET_METHODS if callable(getattr(layer, name, None))), "")


def whole_shapes(model: ModelHandle) -> dict[str, torch.Size]:
    """Those of the sharded weights, by name."""
    return {name: piece.shape for name, piece in model.pieces().items()}


def unset_like(weight: Tensor, device: torch.device | str, shape: torch.Size | None = None) -> nn.Parameter:
    """A new parameter with the mark of an unset weight. Its untouched pages take no memory."""
    values = torch.empty(weight.shape if shape is None else shape, dtype=weight.dtype, device=device)
    if not values.is_meta:
        mark(values)
    return nn.Parameter(values, weight.requires_grad)


@contextmanager
def on_scratch_tensors(module: nn.Module, path: str, shapes: dict[str, torch.Size], on_meta: bool) -> Iterator[None]:
    """Inside, the layers are plain ones with whole, unset weights. Afterwards they have their own again.

    Args:
        module: A model or a part of one.
        path: Its name in the model.
        shapes: From `whole_shapes`.
        on_meta: Whether the tensors are on the meta device, where an initializer costs nothing.
    """
    layers = list(module.modules())
    tables = [table for layer in layers for table in (parameter_table(layer), buffer_table(layer))]
    # Reading a parametrized weight calls a layer, and an engine's hooks on that would look for its own parameters.
    hooks = [table for layer in layers for table in forward_hooks(layer)]
    saved: list[tuple[Any, Any]] = [(table, dict(table.items())) for table in (*tables, *hooks)]
    plain_calls = temporarily((vars(layer), OWN_CALL, None) for layer in layers)
    try:
        for table in hooks:
            table.clear()
        with torch.inference_mode(False), torch.no_grad(), plain_calls:
            for inner_path, layer in module.named_modules(prefix=path):
                for name, weight in list(layer.named_parameters(inner_path, recurse=False, remove_duplicate=False)):
                    scratch = unset_like(weight, "meta" if on_meta else weight.device, shapes.get(name))
                    parameter_table(layer)[name.rpartition(".")[2]] = scratch
                for key, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
                    buffer_table(layer)[key] = torch.empty_like(buffer, device="meta") if on_meta else buffer.clone()
            yield
    finally:
        for table, content in saved:
            table.clear()
            table.update(content)
