"""Writing a folder that `from_pretrained` opens, with no rank holding the model whole.

Rank 0 writes into a hidden draft inside the folder. The configuration, by which a reader knows the folder, is the
first file to go and the last to come.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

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

T = TypeVar("T")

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
    writer = _Writer(model, weights, folder, channel)
    with writer.drafting(has_adapters):
        if has_adapters:
            writer.write_adapters()
        else:
            writer.write_model()


class _Writer:
    """All ranks go through its steps, and rank 0 alone touches the files."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Any], folder: Location, channel: Channel) -> None:
        self._model = model
        self._weights = weights
        self._folder = folder
        self._channel = channel
        self._outlines = outlines_of(weights, _CALL, channel)
        self._draft = Path()
        #: By a tensor's name in the folder, the file that holds it.
        self._file_names: dict[str, str] = {}

    @contextmanager
    def drafting(self, has_adapters: bool) -> Iterator[None]:
        self._draft = self._on_rank_zero(_new_draft, self._folder, has_adapters)
        try:
            yield
            self._on_rank_zero(_commit, self._draft, self._folder)
        finally:
            if self._channel.rank == 0:
                with suppress(OSError):
                    Location(self._draft).remove()

    def write_adapters(self) -> None:
        """They are small, so PEFT gets them all at once."""
        names = self._on_rank_zero(peft_adapters.saved_names, self._model, self._outlines)
        state = self._outlines | whole(self._gather(names))
        self._on_rank_zero(peft_adapters.save, self._model, state, self._draft)

    def write_model(self) -> None:
        for names in self._on_rank_zero(self._begin_files):
            self._on_rank_zero(self._append, self._gather(names))

    def _begin_files(self) -> list[list[str]]:
        """Write all but the weights' values. Returns the weights' names, in the groups in which they must follow."""
        outlines = {name: self._outlines[name] for name in in_file_order(self._weights)}
        transformers_hub.save_configuration(self._model, self._outlines, self._draft)
        groups = transformers_hub.conversion_groups(self._model, transformers_hub.published(self._model, outlines))
        converted = {name: outline for group in groups for name, outline in group.converted.items()}
        files = _split_into_files(converted)
        for file_name, tensors in files.items():
            (self._draft / file_name).write_bytes(header(tensors))
            self._file_names |= dict.fromkeys(tensors, file_name)
        if len(files) > 1:
            index = {"metadata": {"total_size": sum(map(size_of, converted.values()))}, "weight_map": self._file_names}
            (self._draft / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))
        return [group.names for group in groups]

    def _append(self, values: dict[str, Any]) -> None:
        readable = {name: whole(value) if isinstance(value, Stored) else value for name, value in values.items()}
        for name, tensor in transformers_hub.in_hub_form(self._model, readable).items():
            with open(self._draft / self._file_names[name], "ab") as file:
                append_values(file, tensor)

    def _gather(self, names: list[str]) -> dict[str, Any]:
        """Only rank 0 gets the values."""
        wanted = {name: self._weights[name] for name in names}
        gathered: dict[str, Any] = assemble(_CALL, wanted, self._channel, receiver=0)
        return gathered if self._channel.rank == 0 else {}

    def _on_rank_zero(self, action: Callable[..., T], *arguments: Any) -> T:
        """All ranks get its result, or its error."""

        def act() -> T | None:
            with writing(self._folder):
                return action(*arguments) if self._channel.rank == 0 else None

        return self._channel.broadcast(_CALL, self._channel.together(_CALL, act))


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
