"""A model on the meta device gets its values one layer at a time, after it has been spread out.

Before `setup` its weights become CPU tensors whose pages nothing has touched, so they take no memory, and they carry
the mark of an unset weight. A load wipes that out. What still has it at the model's first use is initialized.
"""

import math
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lite.adapters.nn import buffer_table, parameter_table, unsaved_buffer_names
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, plain_name
from lite.integrations.transformers_hub import initialize_layer, is_pretrained_model
from lite.pieces import Piece
from lite.runtime.job import Job
from lite.seed import borrowed_generators
from lite.train.scratch import on_scratch_tensors, reset_method, unset_like, whole_shapes
from lite.train.unset_weights import follow_loads, is_marked, unset_weights

_SEEDS = 1 << 31


@dataclass
class MetaWeights:
    """As `UnsetWeights`. Each layer draws from a seed of its own, so its values do not depend on what a rank holds."""

    #: The same on all ranks.
    seed: int
    #: The names of the buffers that only a load can give values. They are NaN until then.
    buffers: list[str]

    def initialize(self, model: ModelHandle) -> list[str]:
        """Run the initializers where they are needed. Return the weights and buffers that are still unset."""
        unset = unset_weights(model)
        shapes = whole_shapes(model)
        first_names = {name for name, _ in model.module.named_parameters()}  # a tied weight is drawn once
        for path, layer in model.module.named_modules():
            own = layer.named_parameters(path, recurse=False)
            wanted = [name for name, _ in own if name in unset and name in first_names]
            if wanted and "lora_" not in path:  # an adapter's start is PEFT's to choose
                model.load_weights(self._drawn(model.module, path, wanted, shapes))
        buffers = {plain_name(name): buffer for name, buffer in model.module.named_buffers()}
        unloaded = [name for name in self.buffers if name in buffers and buffers[name].isnan().any()]
        remaining = unset_weights(model) if unset else unset
        return sorted(map(plain_name, remaining)) + unloaded

    def _drawn(self, model: nn.Module, path: str, names: list[str], shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
        """Values for those of one layer's weights that an initializer sets."""
        table = parameter_table(model.get_submodule(path))
        keys = {name: name.rpartition(".")[2] for name in names}
        with on_scratch_tensors(model, "", shapes, on_meta=True):
            for key in keys.values():
                table[key] = unset_like(table[key], "cpu")
            _run_initializers(model, path, zlib.crc32(plain_name(path).encode(), self.seed))
            drawn = {name: table[key].detach() for name, key in keys.items()}
        return {name: weight for name, weight in drawn.items() if not is_marked(Piece.all_of(weight))}


def leave_meta_device(module: nn.Module, job: Job) -> MetaWeights | None:
    """Called on all ranks as a model is set up. None if nothing of it is on the meta device."""
    if not any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
        return None
    seed = job.loop_channel.broadcast("setup", int(torch.randint(_SEEDS, (), device="cpu")))
    unset_buffers = []
    for path, layer in module.named_modules():
        if any(buffer.is_meta for buffer in layer.buffers(recurse=False)):
            unset_buffers += _set_buffers(module, path, zlib.crc32(path.encode(), seed))
    for name, weight in module.named_parameters():
        if not weight.is_meta:
            continue
        if not (weight.is_floating_point() or weight.is_complex()):
            raise _no_values(name)
        replacement = unset_like(weight, "cpu")
        vars(replacement).update(vars(weight))
        torch.utils.swap_tensors(weight, replacement)  # optimizers and tied layers hold the parameter itself
    follow_loads(module)
    return MetaWeights(seed, unset_buffers)


def _set_buffers(model: nn.Module, path: str, seed: int) -> list[str]:
    """Give values to a layer's buffers. Return the names of those for which a load has to."""
    layer = model.get_submodule(path)
    keys = [key for key, buffer in layer.named_buffers(recurse=False) if buffer.is_meta]
    from_zeros = _buffers_after_initializers(model, path, keys, 0, seed)
    from_ones = _buffers_after_initializers(model, path, keys, 1, seed)
    unset = []
    for key in keys:
        buffer = from_zeros[key]
        name = plain_name(f"{path}.{key}".lstrip("."))
        if buffer.is_meta or not torch.equal(buffer, from_ones[key]):  # no initializer has written it
            if key in unsaved_buffer_names(layer) or not buffer.is_floating_point():
                raise _no_values(name)
            buffer = torch.full_like(buffer, math.nan, device="cpu")
            unset.append(name)
        buffer_table(layer)[key] = buffer
    return unset


def _buffers_after_initializers(
    model: nn.Module, path: str, keys: list[str], fill: int, seed: int
) -> dict[str, Tensor]:
    layer = model.get_submodule(path)
    with on_scratch_tensors(model, "", {}, on_meta=True):
        for key in keys:
            buffer_table(layer)[key] = torch.full_like(layer.get_buffer(key), fill, device="cpu")
        _run_initializers(model, path, seed)
        return {key: layer.get_buffer(key) for key in keys}


def _run_initializers(model: nn.Module, path: str, seed: int) -> None:
    """All that may write to the layer at `path`. As in a constructor it comes first, and then the layers around it."""
    levels = path.split(".") if path else []
    outwards = [model.get_submodule(".".join(levels[:count])) for count in range(len(levels), -1, -1)]
    with borrowed_generators(seed):
        for layer in filter(reset_method, outwards):
            getattr(layer, reset_method(layer))()
        owner = next(filter(is_pretrained_model, outwards), None)
        if owner is not None:
            for layer in outwards[: outwards.index(owner) + 1]:
                initialize_layer(owner, layer)


def _no_values(name: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{name} is on the meta device, and nothing gives it values. Set it in its layer's `reset_parameters` or "
        "before `setup`, or build the model inside `init_module()`, which does not hold it in memory either."
    )
