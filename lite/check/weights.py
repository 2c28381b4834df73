"""The models' tensors under names that all strategies share, and their way from the parallel run to the reference.

Training amplifies rounding errors, until after some steps they look like a mistake. So after each step the reference
takes over the parallel run's weights, and every step is compared from the same start.
"""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lite.check.excerpts import as_piece
from lite.handles import ModelHandle, plain_name
from lite.pieces import Box
from lite.wrappers import is_wrapped


def _label(name: str, model_position: int) -> str:
    return f"{plain_name(name)} of model {model_position + 1}" if model_position else plain_name(name)


def named_parameters(models: Sequence[ModelHandle]) -> dict[str, Tensor]:
    """The parameters as the optimizers know them."""
    return {
        _label(name, position): parameter
        for position, model in enumerate(models)
        for name, parameter in model.module.named_parameters()
    }


def weights_and_buffers(models: Sequence[ModelHandle]) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's tensors and pieces, without communicating. A tied weight keeps the name that has a gradient."""
    weights: dict[str, Any] = {}
    buffers: dict[str, Any] = {}
    for position, model in enumerate(models):
        module = model.module
        buffer_names = {_label(name, position) for name, _ in module.named_buffers(remove_duplicate=False)}
        for name, value in model.weights().items():
            label = _label(name, position)
            kind = buffers if label in buffer_names else weights
            kind[label] = value
        for alias in dict(module.named_parameters(remove_duplicate=False)).keys() - dict(module.named_parameters()):
            weights.pop(_label(alias, position), None)
    return weights, buffers


def weights_of_other_models(models: Sequence[ModelHandle]) -> dict[str, Tensor]:
    """Those of the modules in the script's variables that are not set up, such as an averaged copy."""
    known = {id(layer) for model in models for layer in model.module.modules()}
    weights: dict[str, Tensor] = {}
    for variable, value in _script_variables().items():
        # Not `isinstance`, which would wake lazy proxies.
        if issubclass(type(value), nn.Module) and not is_wrapped(value) and known.isdisjoint(map(id, value.modules())):
            weights |= dict(value.named_parameters(prefix=variable))
    return weights


def _script_variables() -> dict[str, Any]:
    """The local variables of the calls that led here, and the attributes of their `self`."""
    variables: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("lite", "torch"):
            attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
            variables |= {f"self.{name}": value for name, value in attributes.items()} | dict(frame.f_locals)
        frame = frame.f_back
    return variables


def hand_over(weights: dict[str, Any], folder: Path, step: int, rank: int) -> None:
    """Write this rank's part of the weights."""
    boxes = []
    for name, value in weights.items():
        piece = as_piece(value)
        if piece is None:
            continue
        for box, part in piece.parts.items():
            boxes.append((name, tuple(piece.shape), box.offsets, box.sizes, part.detach().to("cpu", copy=True)))
    torch.save(boxes, folder / f"weights-{step}-{rank}")


def take_over(models: Sequence[ModelHandle], folder: Path, step: int) -> None:
    """Copy in what all ranks have written. The models' weights must be whole."""
    parameters = named_parameters(models)
    for path in folder.glob(f"weights-{step}-*"):
        for name, shape, offsets, sizes, part in torch.load(path, mmap=True, weights_only=True):
            if name in parameters and parameters[name].shape == shape:
                # Through `data`, since another model's graph may still be waiting for its backward.
                Box(offsets, sizes).of(parameters[name].data).copy_(part)
