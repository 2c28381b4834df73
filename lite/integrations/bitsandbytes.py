"""What Lite knows about the 4-bit layers and 8-bit optimizers of bitsandbytes.

A 4-bit weight is a column of packed values. Its scales are no parameters or buffers, but an attribute of the weight,
`quant_state`, which a layer saves and cannot load.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lite.integrations.classes import has_class
from lite.tensors.checksums import checksum


def is_4bit(weight: Any) -> bool:
    """True also for the shard of such a weight, which has its attributes."""
    return "bitsandbytes" in sys.modules and hasattr(weight, "quant_state")


def is_8bit_optimizer(optimizer: Any) -> bool:
    """One that quantizes its state in blocks, which begin at each parameter's first element."""
    return has_class(optimizer, "bitsandbytes.", "Optimizer8bit") and optimizer.args.optim_bits == 8


def scales_of(weight: Any) -> dict[str, Tensor]:
    """The tensors without which a 4-bit weight's packed values mean nothing. Empty for any other weight."""
    if not is_4bit(weight) or weight.quant_state is None:
        return {}
    state = weight.quant_state
    nested = {"nested_absmax": state.state2.absmax, "nested_offset": state.offset} if state.nested else {}
    return {"absmax": state.absmax} | nested


def describe_scales(weight: Any) -> str:
    """For the comparison of the ranks' models, since `setup` sends only the packed values."""
    numbers = [int(checksum(scales)) for scales in scales_of(weight).values()]
    return f" quantized from values with checksum {sum(numbers)}" if numbers else ""


@contextmanager
def converting_4bit_layers(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Around a model's conversion in `setup`. It makes the changes now that the layers would make to themselves later.

    Args:
        model: The script's model.
        device: The job's device.
    """
    layers = [layer for layer in _4bit_layers(model).values() if not layer.weight.is_meta]
    for layer in layers:
        _pack_as_bytes(layer, device)
    yield
    for layer in layers:
        if getattr(layer, "bias", None) is not None and layer.compute_dtype is not None:
            layer.bias.data = layer.bias.data.to(layer.compute_dtype)


def take_scales(model: nn.Module, state: dict[str, Any], plain_name: Callable[[str], str]) -> list[Callable[[], None]]:
    """Take the scales out of a state that is about to be loaded. Return the functions that give them to the weights.

    Args:
        model: The model that will load the state.
        state: Tensors by their plain names.
        plain_name: From the name of one of the model's parameters to its key in the state.
    """
    actions: list[Callable[[], None]] = []
    for path, layer in _4bit_layers(model).items():
        weight = layer.weight
        key = plain_name(f"{path}.weight".lstrip("."))
        scales = [name for name in state if name.startswith(f"{key}.")]
        if not scales or key not in state or weight.quant_state is None:
            continue
        if state[key].dtype != weight.dtype:  # another `quant_storage`, with the same bytes
            state[key] = state[key].flatten().view(weight.dtype).unsqueeze(1)
        copies = {name: state.pop(name).clone() for name in scales}
        loaded = type(weight.quant_state).from_dict(copies, weight.quant_state.absmax.device)
        # In place, since the layer and all forms of a sharded weight share this object.
        actions.append(partial(vars(weight.quant_state).update, vars(loaded)))
    return actions


def _4bit_layers(model: nn.Module) -> dict[str, Any]:
    """PEFT's wrappers are not among them, although they show their base layer's weight."""
    library = sys.modules.get("bitsandbytes")
    if library is None:
        return {}
    kinds = (library.nn.Linear4bit, library.nn.Embedding4bit)
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, kinds)}


def _pack_as_bytes(layer: Any, device: torch.device) -> None:
    """Under a float `quant_storage`, a precision would round the packed values, and some would read as NaN."""
    weight = layer.weight
    if not weight.bnb_quantized:
        place = weight.device
        weight.to(device)  # it quantizes itself in place
        weight.data = weight.data.to(place)
    # To evaluate on some CPUs a layer repacks its weight, which rounds the scales and ends its gradients.
    layer.support_avx512bf16_for_cpu = False
    layer.state_dict()  # this takes a repacking back
    weight.quant_state.to(device)
    packed: Tensor = weight.data
    weight.data = packed.flatten().view(torch.uint8).unsqueeze(1)
    weight.quant_storage = layer.quant_storage = torch.uint8
