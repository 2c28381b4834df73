"""`lite export`: a checkpoint's weights, for use without Lite."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lite.adapters.loading import EXTRA_STATE
from lite.checkpoint.autosave import checkpoint_name, saved_steps
from lite.checkpoint.opening import read_checkpoint
from lite.checkpoint.storage import Location, check_writable, write_file, writing
from lite.errors import MisconfigurationException, import_extra
from lite.nested import walk
from lite.pieces import Stored, whole
from lite.seed import TORCH_GENERATORS


def export(checkpoint: str, out: str, key: str | None, trust: bool) -> int:
    """Write one model's weights to a file of their own, and return the exit code.

    Args:
        checkpoint: A checkpoint of either form.
        out: The file to write: safetensors if its name ends so, else a `torch.save`.
        key: The model's place in the state, with dots between levels. Not needed if there is only one model.
        trust: Whether pickled objects in the checkpoint may be loaded.
    """
    source = Location(checkpoint)
    target = Location(out)
    _check_paths(source, target)
    models = _models_in(read_checkpoint(source, weights_only=not trust).content)
    if key is None and len(models) == 1:
        (key,) = models
    if key not in models:
        found = f"Pass `--key` with one of: {', '.join(models)}" if models else "It holds no model"
        raise MisconfigurationException(f"Cannot tell which weights of {checkpoint} to export. {found}.")
    is_safetensors = out.lower().endswith(".safetensors")
    weights = whole(models[key], keep_ties=not is_safetensors)  # safetensors refuses shared memory
    with writing(target):
        write_file(weights, target, _save_safetensors if is_safetensors else torch.save)
    print(f"Wrote {len(weights)} tensors to {out}")
    return 0


def _check_paths(source: Location, target: Location) -> None:
    check_writable(target)
    if f"{target.url.rstrip('/')}/".startswith(f"{source.url.rstrip('/')}/"):
        raise MisconfigurationException(f"{target.shown} would overwrite the checkpoint. Choose another path.")
    if target.shown.lower().endswith(".safetensor"):
        raise MisconfigurationException(f"{target.shown} would be a plain torch file. Did you mean {target.shown}s?")
    autosaves = saved_steps(source)
    if autosaves:
        raise MisconfigurationException(
            f"{source.shown} holds autosaves. Name one, such as the newest: {checkpoint_name(autosaves[-1])}."
        )


def _models_in(content: Any) -> dict[str, Any]:
    """Everything that looks like a model's weights, by its dotted path."""
    models = {}
    for path, value in walk(content, _is_weights):
        name = ".".join(map(str, path))
        is_optimizer_state = re.search(r"\bstate\.\d+$", name)
        if _is_weights(value) and not is_optimizer_state:
            models[name] = value
    return models


def _is_weights(state: Any) -> bool:
    # A loader's state holds torch's generators, which are tensors too.
    if not isinstance(state, Mapping) or state.keys() <= set(TORCH_GENERATORS):
        return False
    return all(isinstance(value, (Tensor, Stored)) or str(key).endswith(EXTRA_STATE) for key, value in state.items())


def _save_safetensors(weights: dict[str, Any], file: Any) -> None:
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise MisconfigurationException(f"safetensors cannot hold {others}, which are not tensors. Export to .pt.")
    dense = {name: tensor.contiguous() for name, tensor in weights.items()}
    file.write(import_extra("safetensors.torch", "safetensors").save(dense, {"format": "pt"}))
