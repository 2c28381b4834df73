"""The form in which transformers keeps a model on the hub: its configuration, and its weights' names and layout."""

import copy
import json
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lite.adapters import PrivateNames
from lite.adapters.patches import temporarily
from lite.errors import MisconfigurationException, import_extra
from lite.integrations.classes import has_class

PRIVATE_NAMES: PrivateNames = (
    "transformers.PreTrainedModel._auto_class",
    "transformers.PreTrainedModel._from_config",
    "transformers.PreTrainedModel._init_weights",
    "transformers.PreTrainedModel._keys_to_ignore_on_save",
    "transformers.modeling_utils.custom_object_save",
    "transformers.modeling_utils.revert_weight_conversion",
    ("transformers.PreTrainedModel", "all_tied_weights_keys"),
)

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_MODELING = "transformers.modeling_utils"


def is_pretrained_model(model: Any) -> bool:
    return has_class(model, _MODELING, "PreTrainedModel")


def initialize_layer(model: Any, layer: nn.Module) -> None:
    """As the model's constructor does. The public methods take all layers at once."""
    model._init_weights(layer)


def is_quantized(model: Any) -> bool:
    return getattr(model.config, "quantization_config", None) is not None


def check(model: Any) -> None:
    """Raise unless Lite can write this model's folder."""
    if not is_pretrained_model(model):
        raise MisconfigurationException(
            f"`save_pretrained` takes a model of transformers or PEFT, but got a {type(model).__name__}. Pass the part "
            "of it that is one, or use `lite.save` and then `lite export` to a .safetensors file."
        )
    if not hasattr(sys.modules[_MODELING], "revert_weight_conversion"):
        raise MisconfigurationException("Writing a model's folder needs transformers 5 or later. Upgrade it.")
    if is_quantized(model):
        raise MisconfigurationException(
            "Lite cannot write a quantized model's folder, only that of its adapters. Save the adapters, or call the "
            "model's own `save_pretrained` in a run on one device."
        )


def save_configuration(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Write the files that describe the model. The dtype is that of the weights, which an engine may keep wider."""
    config = copy.deepcopy(model.config)
    config.architectures = [_class_name(model)]
    config.dtype = next(weight.dtype for weight in weights.values() if weight.is_floating_point())
    if model._auto_class is not None:  # its code came with it
        sys.modules[_MODELING].custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _class_name(model: Any) -> str:
    """FSDP gives a unit a class of its own."""
    return type(model).__name__.removeprefix("FSDP")


# Weights


def published(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights without those that `from_pretrained` ties or computes."""
    left_out = set(model._keys_to_ignore_on_save or ())
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if name != source and weights.get(name) is weights.get(source):  # the script may have untied them
            left_out.add(name)
    return {name: weight for name, weight in weights.items() if name not in left_out}


def in_hub_form(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo what `from_pretrained` does to the weights, such as renaming them and fusing a layer's experts."""
    return dict(sys.modules[_MODELING].revert_weight_conversion(model, dict(weights)))


class ConversionGroup(NamedTuple):
    """Weights that `in_hub_form` must get together."""

    names: list[str]
    #: What it makes of them, without values.
    converted: dict[str, Tensor]


def conversion_groups(model: Any, outlines: Mapping[str, Tensor]) -> list[ConversionGroup]:
    """The smallest groups that convert as the whole model does: single weights, or layers, or the layers above."""
    expected = in_hub_form(model, outlines)
    for levels in range(max(name.count(".") for name in outlines) + 1):
        with suppress(Exception):  # a conversion that lacks one of its inputs may raise anything
            groups = _groups_by_layer(model, outlines, levels)
            shapes = [(name, outline.shape) for group in groups for name, outline in group.converted.items()]
            if sorted(shapes) == sorted((name, outline.shape) for name, outline in expected.items()):
                return groups
    return [ConversionGroup(list(outlines), expected)]


def _groups_by_layer(model: Any, outlines: Mapping[str, Tensor], levels: int) -> list[ConversionGroup]:
    """Weights are in one group if their names differ only in the last `levels` levels."""
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, outline in outlines.items():
        layers[name.rsplit(".", levels)[0]][name] = outline
    return [ConversionGroup(list(layer), in_hub_form(model, layer)) for layer in layers.values()]


# Loading


def loading_in_one_thread() -> AbstractContextManager[None]:
    """`from_pretrained` has threads that would convert all weights ahead, and unseen by a torch function mode."""
    environment: Any = os.environ
    return temporarily([(environment, "HF_DEACTIVATE_ASYNC_LOAD", "1")])


def needs_conversion(model: Any, outlines: Mapping[str, Tensor], saved: Mapping[str, Any]) -> bool:
    """Whether a folder's weights have other names or another layout than the model's."""
    if not is_pretrained_model(model) or is_quantized(model):
        return False
    if not saved.keys() <= outlines.keys():
        return True
    if not hasattr(sys.modules[_MODELING], "revert_weight_conversion"):  # before version 5, only names changed
        return False
    return any(outline is not outlines.get(name) for name, outline in in_hub_form(model, outlines).items())


def converted_weights(model: Any, folder: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """A folder's weights under the model's names. Those that need no work, and have this dtype, stay mapped."""
    config = copy.deepcopy(model.config)
    with torch.random.fork_rng(devices=[]):  # it initializes what the folder lacks
        other, report = type(model).from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    weights = {name: weight for name, weight in other.state_dict().items() if name not in report["missing_keys"]}
    return weights | dict.fromkeys(report["unexpected_keys"], torch.empty(0))  # for a strict load to find


# A checkpoint describes its models, so that `lite export` needs no script


def describe(model: Any) -> dict[str, Any]:
    """What `rebuild` needs, as plain data."""
    return {
        "class": _class_name(model),
        "name": str(model.name_or_path),
        "config": model.config.to_json_string(use_diff=False),
        "generation": model.generation_config.to_json_string(use_diff=False) if model.can_generate() else None,
    }


def rebuild(description: Mapping[str, Any]) -> Any:
    """The described model on the meta device."""
    transformers = import_extra("transformers", "examples")
    kind: Any = getattr(transformers, description["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise MisconfigurationException(
            f"transformers has no model {description['class']!r}. Load the checkpoint in a script that has its code, "
            "and call `lite.save_pretrained` there."
        )
    model_class: Any = kind
    config = model_class.config_class.from_dict(json.loads(description["config"]))
    config.name_or_path = description["name"]
    with torch.device("meta"):
        model = model_class._from_config(config, attn_implementation="eager")  # others may need packages
    if description["generation"] is not None:
        model.generation_config = transformers.GenerationConfig.from_dict(json.loads(description["generation"]))
    return model
