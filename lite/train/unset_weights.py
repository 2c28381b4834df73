"""Which weights have no values yet, after `init_module(empty_init=True)` or on the meta device.

A load names the weights that it sets, whatever their values. No event tells of a write by hand, so a skipped
initializer also leaves NaN in a few elements: any write wipes that out, and it survives copies, casts and sharding.
"""

import cmath
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.nn import after_own_load, parameter_table
from lite.adapters.tensors import without_function_overrides
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle
from lite.pieces import Box, Piece, is_dense

#: The attribute of a layer that lists its loaded weights. It is plain data, so copies and pickles keep it.
_LOADED = "_lite_loaded"


def unset_weights(model: ModelHandle) -> set[str]:
    """The names of the parameters that have no values yet. Under a sharded strategy all ranks call this."""
    spread = model.pieces()
    unset = set()
    for path, layer in model.module.named_modules(remove_duplicate=False):
        for key, weight in not_loaded(layer).items():
            name = f"{path}.{key}".lstrip(".")
            if (name in spread or _has_values(weight)) and is_marked(spread.get(name) or Piece.all_of(weight)):
                unset.add(name)
    if model.sharded:
        return unset.union(*model.job.loop_channel.meet("the first use of a model", unset))
    return unset


def unset_in_layer(layer: nn.Module) -> list[str]:
    """Of a layer that is not set up. Weights that an engine has split refuse to be used before `setup`."""
    with without_function_overrides():
        whole = {name: weight for name, weight in not_loaded(layer).items() if type(weight) is nn.Parameter}
        return [name for name, weight in whole.items() if _has_values(weight) and is_marked(Piece.all_of(weight))]


def unset_error(names: list[str]) -> MisconfigurationException:
    others = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return MisconfigurationException(
        f"The weights {names[:8]}{others} were never initialized or loaded: `init_module(empty_init=True)` or the "
        "meta device skipped their initializers. Load them, set them in their layer's `reset_parameters`, or build the "
        "model inside a plain `init_module()`."
    )


def _has_values(weight: Tensor) -> bool:
    return is_dense(weight) and not weight.is_meta


# Loads


def not_loaded(layer: nn.Module) -> dict[str, Tensor]:
    """The layer's own parameters that no load has named."""
    loaded = getattr(layer, _LOADED, ())
    return {
        name: weight for name, weight in parameter_table(layer).items() if weight is not None and name not in loaded
    }


def note_load(layer: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    """A hook for `after_own_load`, which removes itself once all of the layer's weights are loaded."""
    named = [name for name in not_loaded(layer) if prefix + name in state]
    vars(layer)[_LOADED] = (*vars(layer).get(_LOADED, ()), *named)
    if not not_loaded(layer):
        after_own_load(layer, None)


def follow_loads(module: nn.Module) -> None:
    for layer in module.modules():
        if not isinstance(layer, torch.jit.ScriptModule) and not_loaded(layer):
            after_own_load(layer, note_load)


def stop_following_loads(module: nn.Module) -> None:
    """Afterwards the model's pickle opens without Lite."""
    for layer in module.modules():
        after_own_load(layer, None)


# Marks


def marked_places(shape: torch.Size) -> list[tuple[int, ...]]:
    """The first, the middle and the last element. One is not enough: an embedding zeroes its padding row."""
    if not shape.numel():
        return []
    first = tuple(0 for _ in shape)
    middle = tuple(length // 2 for length in shape)
    last = tuple(length - 1 for length in shape)
    return [first, middle, last]


def mark(weight: Tensor) -> None:
    if weight.is_floating_point() or weight.is_complex():
        with torch.no_grad():
            for place in marked_places(weight.shape):
                weight[place] = math.nan


def is_marked(piece: Piece) -> bool:
    if not (piece.dtype.is_floating_point or piece.dtype.is_complex):
        return False
    for place in marked_places(piece.shape):
        element = Box(place, (1,) * len(place))
        for box, part in piece.parts.items():
            if box.overlap(element) is not None and cmath.isnan(element.within(box).of(part).item()):
                return True
    return False
