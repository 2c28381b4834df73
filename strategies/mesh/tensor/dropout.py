"""Dropout on split activations. The ranks' generators agree, so each would use the same mask for its part."""

from collections.abc import Callable, Collection, Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lite.integrations.transformers_checkpointing import also_in_recomputation, current_forward
from lite.tensors.operators import tensors_in

from ..adapter import local_tensor, spread_like
from ..draws import OwnDraws
from ..layout import plain_part
from ..modules import has_forward
from .axis import TensorAxis
from .plan import widths

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def draw_apart_after(linears: Collection[nn.Module], root: nn.Module, draws: OwnDraws) -> None:
    """Each rank draws its own numbers from where one of these layers gives split features until one has all again.

    Args:
        linears: Split linear layers.
        root: A layer around them, at whose end the ranks draw alike again.
        draws: Those of the model's tensor axis.
    """
    draws.covered.add(root)
    for layer in linears:
        inputs, outputs = widths(layer)
        layer.register_forward_pre_hook(partial(_before_linear, draws, inputs))
        layer.register_forward_hook(partial(_after_linear, draws, outputs))
    for layer in root.modules():  # all that are around one, since a recomputation may begin at any of them
        is_around = layer not in linears and any(inner in linears for inner in layer.modules())
        if is_around and has_forward(layer):
            layer.forward = also_in_recomputation(layer, partial(_ending_draws, layer, draws), current_forward(layer))


def _before_linear(draws: OwnDraws, width: int, layer: nn.Module, args: Any) -> None:
    if draws.depth and not _is_split(args, width):
        draws.end()


def _after_linear(draws: OwnDraws, width: int, layer: nn.Module, args: Any, output: Any) -> None:
    if draws.depth and _is_split(output, width):
        draws.begin()
    elif draws.depth:
        draws.end()


def _is_split(features: Any, width: int) -> bool:
    return any(plain_part(tensor).shape[-1] != width for tensor in tensors_in(features))


def _ending_draws(layer: nn.Module, draws: OwnDraws, forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not (draws.is_needed and layer.training):
            return forward(*args, **kwargs)
        draws.depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            draws.depth -= 1
            if not draws.depth:
                draws.end()

    return run


class SequenceDropout:
    """A dropout layer on a part of the sequence draws the mask for the whole activation, and uses its part of that."""

    def __init__(self, axis: TensorAxis) -> None:
        self._axis = axis
        #: For the dropout layers whose input is a part, by their names, the dimension in which it is one.
        self.split_inputs: dict[str, int | None] = {}

    def attach(self, layers: Mapping[str, nn.Module]) -> None:
        """Take over the dropout layers among these, of a model or its copy."""
        for name, layer in layers.items():
            if isinstance(layer, DROPOUTS):
                layer.forward = partial(self._drop, name, layer, layer.forward)  # type: ignore[method-assign]

    def _drop(self, name: str, layer: Any, forward: Callable[..., Tensor], input: Tensor) -> Tensor:
        if self._axis.draws.is_running:  # it is on split features, also for a recomputation that begins in between
            self.split_inputs.pop(name, None)
        dimension = self.split_inputs.get(name)
        if dimension is None or not (layer.training and layer.p):
            return forward(input)

        part = local_tensor(input) if isinstance(input, DTensor) else input
        shape = list(input.shape)
        if part is input:
            shape[dimension] *= self._axis.size
        whole_mask = forward(torch.ones(shape, dtype=part.dtype, device=part.device))
        mask = whole_mask.narrow(dimension, *self._axis.bounds(shape[dimension], self._axis.index)).clone()
        if isinstance(input, DTensor):
            mask = spread_like(input, mask)
        return input.mul_(mask) if layer.inplace else input * mask
