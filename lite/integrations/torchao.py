"""What Lite knows about torchao's NF4 weights and low-bit optimizers. Both use tensors that wrap several plain ones."""

import dataclasses
import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from lite.adapters import PrivateNames
from lite.errors import MisconfigurationException
from lite.handles import plain_name
from lite.integrations.classes import has_class

PRIVATE_NAMES: PrivateNames = (
    "torchao.optim.adam._AdamBase._new_buffer",
    "torchao.quantization.NF4Tensor.__tensor_flatten__",
    "torchao.quantization.NF4Tensor.__tensor_unflatten__",
)


def is_low_bit_optimizer(optimizer: Optimizer) -> bool:
    """Such as `AdamW8bit`. It quantizes the state of each rank's part of a parameter by itself."""
    return has_class(optimizer, "torchao.", "_AdamBase")


def is_quantized(value: Any) -> bool:
    return isinstance(value, Tensor) and has_class(value, "torchao.")


def inner_tensors(quantized: Any) -> dict[str, Tensor]:
    """The codes and scales, by name."""
    names, _ = quantized.__tensor_flatten__()
    return {name: getattr(quantized, name) for name in names}


def dequantized(value: Any) -> Any:
    """A quantized moment as an ordinary tensor. Any other value comes back as it is."""
    return value.dequantize() if is_quantized(value) else value


def quantize_state(optimizer: Any) -> None:
    """After a load: quantize the moments that were saved as floats, where the optimizer would have."""
    if not is_low_bit_optimizer(optimizer):
        return
    for parameter, entry in optimizer.state.items():
        for name in entry.keys() - {"step"}:
            if not is_quantized(entry[name]):
                moment = optimizer._new_buffer(parameter, signed=name == "exp_avg")
                moment.copy_(entry[name])
                entry[name] = moment


class _NF4Parts(nn.Module):
    """A parametrization that makes an NF4 weight from its codes and scales, without a copy."""

    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.kind = type(weight)
        self.names, self.settings = weight.__tensor_flatten__()

    def forward(self, *parts: Tensor) -> Any:
        form = dataclasses.replace(self.settings["tensor_meta"], device=parts[0].device)
        inner = dict(zip(self.names, parts, strict=True))
        return self.kind.__tensor_unflatten__(inner, self.settings | {"tensor_meta": form}, None, None)

    def right_inverse(self, weight: Tensor) -> list[Tensor]:
        if not isinstance(weight, self.kind):
            weight = self.kind.from_tensor(weight, self.settings["block_size"], self.settings["scaler_block_size"])
        return list(inner_tensors(weight).values())

    def keys(self, path: str, name: str) -> list[str]:
        """Those of the parts in a state dict."""
        prefix = plain_name(f"{path}.parametrizations.{name}".lstrip("."))
        return [f"{prefix}.original{position}" for position in range(len(self.names))]


def unwrap_nf4_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Make their codes and scales ordinary frozen parameters, which any engine can send, shard and compare.

    Returns each weight by the plain name of its codes, which take its place in an optimizer.
    """
    replaced = {}
    for path, layer in list(model.named_modules()):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if not _is_nf4(weight):
                continue
            if weight.requires_grad:
                raise MisconfigurationException(
                    f"{f'{path}.{name}'.lstrip('.')} is an NF4 weight, which gets no gradient. Freeze it with "
                    "`requires_grad_(False)`."
                )
            parts = _NF4Parts(weight)
            parametrize.register_parametrization(layer, name, parts, unsafe=True)
            replaced[parts.keys(path, name)[0]] = weight
    return replaced


def fit_nf4_weights(model: nn.Module, state: dict[str, Any], unwrapped: bool = True) -> None:
    """Give each NF4 weight in a state the form that it has in the model: in parts, or as one tensor.

    Args:
        model: The model that has saved the state, or will load it.
        state: Tensors by their plain names.
        unwrapped: False asks for one tensor in any case, as a plain model has.
    """
    if "torchao" not in sys.modules:
        return
    for path, layer in model.named_modules():
        weights = {name: _NF4Parts(weight) for name, weight in layer.named_parameters(recurse=False) if _is_nf4(weight)}
        lists = getattr(layer, "parametrizations", {})
        in_parts = {name: steps[0] for name, steps in lists.items() if isinstance(steps[0], _NF4Parts)}
        for name, parts in (weights | in_parts).items():
            key = plain_name(f"{path}.{name}".lstrip("."))
            part_keys = parts.keys(path, name)
            if unwrapped and name in in_parts:
                if key in state:
                    state.update(zip(part_keys, parts.right_inverse(state.pop(key)), strict=True))
            elif state.keys() >= set(part_keys):
                state[key] = parts(*map(state.pop, part_keys))


def _is_nf4(weight: Any) -> bool:
    return has_class(weight, "torchao.", "NF4Tensor")
