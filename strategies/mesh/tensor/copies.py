"""Copies of a model on which its split is tried. They have no weights until a trial makes some up."""

import copy
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from lite.adapters.nn import buffer_table, parameter_table, uncompiled
from lite.handles import plain_name

from ..adapter import bare_copy, hook_tables

#: Made-up weights, by name, shape and placement. All blocks share theirs, so a copy needs the memory of one.
MadeUp = dict[tuple[str, torch.Size, Placement | None], Tensor]
_MODULE_TABLES = vars(nn.Module()).keys()


class ModelCopy:
    """A model's code and settings as they are now, without its hooks.

    Args:
        model: The script's model.
        hooks: The keys of the hooks that the copy gets nevertheless.
    """

    def __init__(self, model: nn.Module, hooks: Collection[int] = ()) -> None:
        duplicate = bare_copy(model)
        originals = dict(model.named_modules(remove_duplicate=False))
        #: For each of the copy's layers, the model's own.
        self.originals = {layer: originals[path] for path, layer in duplicate.named_modules()}
        for layer, original in self.originals.items():
            _copy_settings(layer)
            for table, theirs in zip(hook_tables(uncompiled(layer)), hook_tables(original), strict=True):
                table.update({key: hook for key, hook in theirs.items() if key in hooks})
            for key, weight in parameter_table(layer).items():
                if weight is not None:
                    blank = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
                    parameter_table(layer)[key] = nn.Parameter(blank, requires_grad=False)
        for layer in self.originals:
            for name, child in layer.named_children():
                layer.add_module(name, uncompiled(child))
        self.model: nn.Module = uncompiled(duplicate)
        self.layers = {plain_name(path): layer for path, layer in self.model.named_modules()}

    def again(self) -> "ModelCopy":
        """Another copy of the model as it was when this one was made."""
        other = ModelCopy(self.model)
        other.originals = {layer: self.originals[copied] for layer, copied in other.originals.items()}
        return other

    def fill(self, made: MadeUp, placements: Mapping[str, Placement], mesh: DeviceMesh, device: torch.device) -> None:
        """Give it made-up weights and the model's buffers, in float32. The weights in `placements` are split."""
        generator = torch.Generator().manual_seed(0)
        for path, layer in self.layers.items():
            for key, blank in parameter_table(layer).items():
                if blank is None:
                    continue
                name = f"{path}.{key}".lstrip(".")
                kind = (re.sub(r"\b\d+\b", "*", name), blank.shape)
                if (*kind, None) not in made:
                    dtype = widened(blank).dtype
                    made[*kind, None] = _made_up(blank.shape, generator).to(device, dtype)
                placement = placements.get(name)
                if placement is not None and (*kind, placement) not in made:
                    made[*kind, placement] = distribute_tensor(made[*kind, None], mesh, [placement], src_data_rank=None)
                parameter_table(layer)[key] = nn.Parameter(made[*kind, placement], blank.is_floating_point())
            for key, buffer in buffer_table(self.originals[layer]).items():
                if buffer is not None and (placements or not isinstance(buffer, DTensor)):
                    buffer_table(layer)[key] = widened(buffer.detach()).to(device, copy=True)


def placements_of(model: nn.Module) -> dict[str, Placement]:
    """How a copy's weights, to which a plan has been applied, lie along the tensor axis."""
    weights = model.named_parameters(remove_duplicate=False)
    return {name: weight.placements[0] for name, weight in weights if isinstance(weight, DTensor)}


def widened(value: Any) -> Any:
    """A tensor or a dtype in float32 at least. In half precision a fault would be lost in the rounding."""
    if value is torch.float16 or value is torch.bfloat16:
        return torch.float32
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
    return value.float() if is_narrow else value


def _made_up(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Values that keep a layer's output about as large as its input. Real weights may be zeros, and hide a fault."""
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return noise / max(shape[1:].numel(), 1) ** 0.5 if len(shape) > 1 else 0.5 + noise / 4


def _copy_settings(layer: nn.Module) -> None:
    """A script may divide the number of heads in its configuration, and a forward may add to a list."""
    attributes = vars(layer)
    for name in attributes.keys() - _MODULE_TABLES:
        value = attributes[name]
        is_record = dataclasses.is_dataclass(value) or name in ("config", "args")
        attributes[name] = copy.copy(value) if is_record or type(value) in (list, dict, set) else widened(value)
