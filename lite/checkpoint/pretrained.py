"""Writing a folder that `from_pretrained` opens, with no rank holding the model whole.

Rank 0 writes into a hidden draft inside the folder. The configuration, by which a reader knows the folder, is the
first file to go and the last to come.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lite.checkpoint.safetensors_files import append_values, header, in_file_order, size_of
from lite.checkpoint.shards import INDEX
from lite.checkpoint.storage import Kind, Location, writing
from lite.collectives.channel import Channel
from lite.errors import MisconfigurationException
from lite.integrations import peft_adapters, transformers_hub
from lite.integrations.peft_adapters import ADAPTER_CONFIG
from lite.integrations.transformers_hub import CONFIG, WEIGHTS, WEIGHTS_INDEX
from lite.pieces import Piece, Stored, assemble, keeping_ties, layouts, whole

#: A file ends before the tensor that would make it larger than this.
FILE_BYTES = 5 * 10**9
_MODEL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CALL = "save_pretrained"


def write_pretrained(model: nn.Module, weights: Mapping[str, Any], folder: Location, channel: Channel) -> None:
    """Write the model, or its adapters if it has any. All ranks call it together.

    Args:
        model: Supplies the configuration and the names. Its own weights are not read.
        weights: Its state, with a `Piece` or a `Stored` for each tensor that is not at hand.
        folder: Its other files, such as a tokenizer's, stay.
        channel: The ranks that hold the pieces.
    """
    has_adapters = peft_adapters.has_adapters(model)
    channel.together(_CALL, partial(peft_adapters.check if has_adapters else transformers_hub.check, model))
    outlines = outlines_of(weights, _CALL, channel)

    def on_rank_zero(action: Callable[..., Any], *arguments: Any) -> Any:
        """It alone touches the files."""
        return channel.on_rank_zero(_CALL, writing(folder)(partial(action, *arguments)))

    def gather(names: list[str]) -> Any:
        gathered = assemble(_CALL, {name: weights[name] for name in names}, channel, receiver=0)
        return gathered if channel.rank == 0 else {}

    draft = on_rank_zero(_new_draft, folder, has_adapters)
    try:
        if has_adapters:  # they are small, so PEFT gets them all at once
            adapters = gather(on_rank_zero(peft_adapters.saved_names, model, outlines))
            on_rank_zero(peft_adapters.save, model, outlines | whole(adapters), draft)
        else:
            groups, file_names = on_rank_zero(_begin_files, model, weights, outlines, draft)
            for names in groups:
                on_rank_zero(_append, model, gather(names), file_names, draft)
        on_rank_zero(_commit, draft, folder)
    finally:
        if channel.rank == 0:
            with suppress(OSError):
                Location(draft).remove()


def _begin_files(
    model: nn.Module, weights: Mapping[str, Any], outlines: dict[str, Tensor], draft: Path
) -> tuple[list[list[str]], dict[str, str]]:
    """Write all but the weights' values.

    Returns:
        The weights' names, in the groups in which they must follow. And by a tensor's name in the folder, its file.
    """
    ordered = {name: outlines[name] for name in in_file_order(weights)}
    transformers_hub.save_configuration(model, outlines, draft)
    groups = transformers_hub.conversion_groups(model, transformers_hub.published(model, ordered))
    converted = {name: outline for group in groups for name, outline in group.converted.items()}
    files = _split_into_files(converted)
    for file_name, tensors in files.items():
        (draft / file_name).write_bytes(header(tensors))
    file_names = {name: file_name for file_name in files for name in files[file_name]}
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(map(size_of, converted.values()))}, "weight_map": file_names}
        (draft / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))
    return [group.names for group in groups], file_names


def _append(model: nn.Module, values: dict[str, Any], file_names: dict[str, str], draft: Path) -> None:
    readable = {name: whole(value) if isinstance(value, Stored) else value for name, value in values.items()}
    for name, tensor in transformers_hub.in_hub_form(model, readable).items():
        with open(draft / file_names[name], "ab") as file:
            append_values(file, tensor)


def outlines_of(weights: Mapping[str, Any], call: str, channel: Channel) -> dict[str, Tensor]:
    """A tensor without values for each weight. Tied weights share one. All ranks call it together."""
    outline_of = keeping_ties(lambda value: torch.empty(value.shape, dtype=value.dtype, device="meta"))
    kinds = (Tensor, Stored, Piece)
    tensors: dict[str, Any] = {name: value for name, value in weights.items() if isinstance(value, kinds)}
    outlines = {name: outline_of(value) for name, value in tensors.items() if not nn.parameter.is_lazy(value)}
    spread = [name for name, value in weights.items() if isinstance(value, Piece)]
    for name, layout in zip(spread, layouts(call, {name: weights[name] for name in spread}, channel), strict=True):
        if layout.tied_to is not None:
            outlines[name] = outlines[spread[layout.tied_to]]
    return outlines


def _split_into_files(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    files: list[dict[str, Tensor]] = []
    room = -1
    for name, tensor in tensors.items():
        if size_of(tensor) > room:
            files.append({})
            room = FILE_BYTES
        files[-1][name] = tensor
        room -= size_of(tensor)
    if len(files) == 1:
        return {WEIGHTS: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": file for number, file in enumerate(files, 1)}


def _new_draft(folder: Location, has_adapters: bool) -> Path:
    if not folder.local:
        raise MisconfigurationException(
            f"`from_pretrained` opens only local folders, and {folder.shown} is none. Write to one and upload it."
        )
    if folder.kind() is Kind.FILE or INDEX in folder.names():
        raise MisconfigurationException(
            f"{folder.shown} is a file or a checkpoint, so it is kept. Choose another path."
        )
    if ADAPTER_CONFIG in folder.names() and not has_adapters:
        raise MisconfigurationException(
            f"{folder.shown} holds an adapter, which `from_pretrained` would apply to this model. Choose another path."
        )
    draft = folder.child("pretrained").temporary()
    draft.make_folder()
    return Path(draft.path)


def _commit(draft: Path, folder: Location) -> None:
    """Move the draft's files into the folder. It has no configuration while old and new ones are mixed."""
    target = Path(folder.path)
    new = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
    for name in new:
        with open(draft / name, "rb") as file:
            os.fsync(file.fileno())
    old = list(new)
    if Path(CONFIG) in new:  # an earlier model may have had more files
        old += [Path(name) for name in folder.names() if _MODEL_FILE.fullmatch(name)]
    for name in sorted(old, key=_turn, reverse=True):
        (target / name).unlink(missing_ok=True)
    for name in sorted(new, key=_turn):
        Location((target / name).parent).make_folder()
        os.replace(draft / name, target / name)
    folder.sync()


def _turn(path: Path) -> int:
    """A file comes after those to which it leads a reader."""
    return {WEIGHTS: 1, WEIGHTS_INDEX: 1, CONFIG: 2, ADAPTER_CONFIG: 2}.get(path.name, 0)
