"""Noticing that a script has changed a model's parameters after `setup`."""

from itertools import chain
from operator import attrgetter, is_

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lite.adapters.nn import TABLES

_shape_of = attrgetter("shape")


class ParameterSnapshot:
    """A model's parameters and their shapes at one moment. Its checks are cheap enough for every step."""

    def __init__(self, module: nn.Module) -> None:
        #: By the names of `named_parameters`.
        self.named: dict[str, Tensor] = dict(module.named_parameters())
        self.parameters = list(self.named.values())
        self._shapes = list(map(_shape_of, self.parameters))
        # Not the buffers, to which a forward may assign new tensors.
        tables = [vars(layer)[table] for layer in module.modules() for table in TABLES if table != "_buffers"]
        self._views = [table.values() for table in tables]
        self._entries = list(chain.from_iterable(self._views))

    def is_outdated(self) -> bool:
        """Whether a parameter or a submodule has been added, removed or replaced."""
        entries = list(chain.from_iterable(self._views))
        return len(entries) != len(self._entries) or not all(map(is_, entries, self._entries))

    def resized(self) -> dict[str, Tensor]:
        """The parameters that `parameter.data = ...` has given another shape."""
        if list(map(_shape_of, self.parameters)) == self._shapes:
            return {}
        pairs = zip(self.named.items(), self._shapes, strict=True)
        return {name: parameter for (name, parameter), shape in pairs if parameter.shape != shape}


def has_new_node(parameter: Tensor, hooked_node: object) -> bool:
    """Whether a reducer's hook has stayed behind, as after a cast, or the `set_` in torch's `parametrize`."""
    with torch.inference_mode(False), torch.enable_grad():
        return parameter.requires_grad and get_gradient_edge(parameter).node is not hooked_node


def renew_autograd_node(parameter: Tensor) -> None:
    """Autograd's node for a parameter keeps the old shape while anything holds it. A change of dtype lets go of it."""
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return
    values = parameter.data
    parameter.data = values.new_empty(0, dtype=torch.float32 if values.dtype == torch.float64 else torch.float64)
    parameter.data = values
    if parameter.grad is not None and parameter.grad.shape != values.shape:
        parameter.grad = None
