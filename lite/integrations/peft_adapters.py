"""Saving the adapters that PEFT has given a model. PEFT itself chooses their weights and writes their files."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from lite.adapters import PrivateNames
from lite.errors import MisconfigurationException, import_extra
from lite.integrations import transformers_hub
from lite.integrations.classes import has_class
from lite.pieces import is_dense

PRIVATE_NAMES: PrivateNames = ("transformers.PreTrainedModel._hf_peft_config_loaded",)

ADAPTER_CONFIG = "adapter_config.json"


def has_adapters(model: Any) -> bool:
    """True for a `PeftModel`, and for a model of transformers after its `add_adapter`."""
    return _is_peft_model(model) or bool(getattr(model, "_hf_peft_config_loaded", False))


def _is_peft_model(model: Any) -> bool:
    return has_class(model, "peft.", "PeftModel")


def check(model: Any) -> None:
    """Raise unless Lite can write this model's adapters. To save a learned prompt, PEFT runs the model's own layer."""
    encoder = getattr(model, "prompt_encoder", None) if _is_peft_model(model) else None
    if encoder is not None and not all(is_dense(weight) and not weight.is_meta for weight in encoder.parameters()):
        raise MisconfigurationException(
            "PEFT needs whole weights to save a learned prompt. Call the model's own `save_pretrained` on rank 0, "
            "inside `with lite.whole_weights(model):`."
        )


def saved_names(model: Any, outlines: Mapping[str, Tensor]) -> list[str]:
    """The weights whose values `save` needs: the adapters' own, and others that they have trained or resized."""
    peft = sys.modules["peft"]
    chosen: set[int] = set()
    for adapter in model.peft_config:
        chosen.update(map(id, peft.get_peft_model_state_dict(model, dict(outlines), adapter).values()))
    return [name for name, outline in outlines.items() if id(outline) in chosen or is_adapter_weight(model, name)]


def is_adapter_weight(model: Any, name: str) -> bool:
    return any(level in model.peft_config for level in name.split("."))


def save(model: Any, state: Mapping[str, Tensor], folder: Path) -> None:
    model.save_pretrained(str(folder), state_dict=dict(state))


def describe(model: Any) -> dict[str, Any] | None:
    """What `rebuild` needs, as plain data. None unless it is a model of transformers, with or without adapters."""
    base = model.get_base_model() if _is_peft_model(model) else model
    if transformers_hub.is_pretrained_model(base):
        with suppress(TypeError, ValueError):  # a configuration that is not JSON must not cost a checkpoint
            configs = model.peft_config if has_adapters(model) else {}
            adapters = {name: json.dumps(config.to_dict(), default=sorted) for name, config in configs.items()}
            return transformers_hub.describe(base) | {"adapters": adapters, "is_peft_model": base is not model}
    return None


def rebuild(description: Mapping[str, Any]) -> Any:
    """The described model and its adapters on the meta device."""
    model = transformers_hub.rebuild(description)
    for name, text in description["adapters"].items():
        peft = import_extra("peft", "examples")
        config = peft.PeftConfig.from_peft_type(**json.loads(text))
        if _is_peft_model(model):
            model.add_adapter(name, config)
        elif description["is_peft_model"]:
            model = peft.get_peft_model(model, config, name)
        else:
            model.add_adapter(config, name)
    return model
