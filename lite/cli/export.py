"""`lite export`: a checkpoint's weights, for use without Lite."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lite.adapters.loading import EXTRA_STATE
from lite.checkpoint.autosave import checkpoint_name, saved_steps
from lite.checkpoint.format import PRETRAINED
from lite.checkpoint.opening import read_checkpoint
from lite.checkpoint.pretrained import write_pretrained
from lite.checkpoint.safetensors_files import SUFFIX, write_tensors
from lite.checkpoint.storage import Location, check_writable, write_file, writing
from lite.collectives.channel import Channel
from lite.errors import MisconfigurationException
from lite.integrations.peft_adapters import has_adapters, is_adapter_weight, rebuild
from lite.nested import walk
from lite.pieces import Stored, whole
from lite.seed import TORCH_GENERATORS

_FILE_SUFFIXES = (SUFFIX, ".pt", ".pth", ".bin", ".ckpt")


def export(checkpoint: str, out: str, key: str | None, trust: bool) -> int:
    """Write one model's weights to a file or folder of their own, and return the exit code.

    Args:
        checkpoint: A checkpoint of either form.
        out: A file: safetensors if its name ends so, else a `torch.save`. For a model of transformers or PEFT, a name
            without a weight file's suffix is a folder for `from_pretrained`.
        key: The model's place in the state, with dots between levels. Not needed if there is only one model.
        trust: Whether pickled objects in the checkpoint may be loaded.
    """
    source = Location(checkpoint)
    target = Location(out)
    _check_paths(source, target)
    opened = read_checkpoint(source, weights_only=not trust)
    models = _models_in(opened.content)
    if key is None and len(models) == 1:
        (key,) = models
    if key not in models:
        found = f"Pass `--key` with one of: {', '.join(models)}" if models else "It holds no model"
        raise MisconfigurationException(f"Cannot tell which weights of {checkpoint} to export. {found}.")
    weights = models[key]
    description = opened.own_entry.get(PRETRAINED, {}).get(key)
    if out.endswith("/") or (description and not out.lower().endswith(_FILE_SUFFIXES)):
        _write_folder(description, weights, target)
        print(f"Wrote {out}, which `from_pretrained` opens")
        return 0
    with writing(target):
        if out.lower().endswith(SUFFIX):
            write_file(weights, target, write_tensors)
        else:
            write_file(whole(weights, keep_ties=True), target)
    print(f"Wrote {len(weights)} tensors to {out}")
    return 0


def _write_folder(description: Mapping[str, Any] | None, weights: Mapping[str, Any], target: Location) -> None:
    if description is None:
        raise MisconfigurationException(
            f"{target.shown} would be a folder, but the checkpoint holds no configuration of a transformers model. "
            "Export to a .safetensors file, or load the checkpoint in a script and call `lite.save_pretrained`."
        )
    model = rebuild(description)
    needed = [name for name in model.state_dict() if not has_adapters(model) or is_adapter_weight(model, name)]
    if absent := [name for name in needed if name not in weights]:
        raise MisconfigurationException(
            f"The checkpoint lacks {len(absent)} of {description['class']}'s weights, such as {absent[0]}. It was "
            "saved with a `filter`, or the script changed the model's layers. Export to a .safetensors file."
        )
    write_pretrained(model, weights, target, Channel())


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
