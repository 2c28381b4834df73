"""The folders that Fabric's FSDP, model-parallel and DeepSpeed strategies write. Their optimizers are left out.

Both kinds describe themselves in pickles, so they load only where the user trusts them.
"""

from collections import OrderedDict
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import nn

from lite.checkpoint.archive import TRUST_ADVICE, Share, damaged, read_file, verify_file
from lite.checkpoint.chunks import ChunkReader
from lite.checkpoint.format import Span
from lite.checkpoint.outline import UNREAD, TensorOutline, read_outline
from lite.checkpoint.storage import Kind, Location, local_file, reading
from lite.errors import MisconfigurationException, import_extra
from lite.pieces import Box, Stored

#: The key under which a DeepSpeed folder's weights appear. The script's own key for them was not saved.
_MODEL = "model"
#: What DeepSpeed keeps beside the script's entries.
_ENGINE_ENTRIES = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments "  # noqa: SIM905
    "lr_scheduler data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples "
    "dp_world_size mp_world_size ds_config ds_version universal_checkpoint_info checkpoint_parallel_dimensions".split()
)


class Writer(Enum):
    """Who wrote a folder that is not Lite's."""

    DISTRIBUTED_CHECKPOINT = "torch.distributed.checkpoint, as under Fabric's FSDP strategy"
    DEEPSPEED = "DeepSpeed"


def foreign_writer(where: Location) -> Writer | None:
    with reading(where):
        names = where.names()
    if ".metadata" in names:
        return Writer.DISTRIBUTED_CHECKPOINT
    if "latest" in names and ("checkpoint" in names or "zero_to_fp32.py" in names):
        return Writer.DEEPSPEED
    return None


def read_foreign(where: Location, writer: Writer, weights_only: bool, share: Share | None) -> dict[str, Any]:
    """The folder's content, as a Lite checkpoint would hold it."""
    if weights_only:
        raise MisconfigurationException(
            f"{where.shown} was written by {writer.value}, and opening it runs pickled code. {TRUST_ADVICE}"
        )
    if writer is Writer.DEEPSPEED:
        return _read_deepspeed(where)
    content, reader = _open_distributed_checkpoint(where, is_trusted=True)
    if share is not None:
        reader.verify(share)
    return content


def outline_foreign(where: Location, writer: Writer) -> tuple[dict[str, Any], int]:
    """Verify the folder without running its code. Returns its content as an outline, and the size of its files."""
    if writer is Writer.DEEPSPEED:
        return _outline_deepspeed(where)
    try:
        content, reader = _open_distributed_checkpoint(where, is_trusted=False)
    except (TypeError, ValueError, AttributeError) as error:
        raise damaged(where, f"its .metadata describes a tensor wrongly: {error!r:.200}") from error
    reader.verify(will_read=False)
    with reading(where):
        return content, sum(where.sizes().values())


def under_the_scripts_key(content: dict[str, Any], state: Any) -> dict[str, Any]:
    """A DeepSpeed folder's content, with the weights under the key of the state's one model."""
    keys = [key for key, value in state.items() if isinstance(value, nn.Module)] if isinstance(state, Mapping) else []
    if len(keys) != 1:
        return content
    return {keys[0] if key == _MODEL else key: value for key, value in content.items()}


def _open_distributed_checkpoint(where: Location, is_trusted: bool) -> tuple[dict[str, Any], ChunkReader]:
    """The content, and the reader of its tensors. Untrusted, it is an outline with the optimizers."""
    from lite.adapters.checkpoint import read_entries  # slow to import

    with reading(where):
        metadata = where.child(".metadata").read_bytes()
        has_extras = where.child("meta.pt").kind() is Kind.FILE
    try:
        entries = read_entries(metadata)
    except Exception as error:  # it has no checksum, so a fault can show as anything
        raise damaged(where, f"its .metadata cannot be read: {error!r:.200}") from error

    optimizers = {entry.path[0] for entry in entries if entry.path[1:2] == ("param_groups",)}
    reader = ChunkReader(where, where)
    content: dict[Any, Any] = {}
    for entry in entries:
        if is_trusted and entry.path[0] in optimizers:  # keyed by name, in an order that is not the optimizer's
            continue
        holder = content
        for key in entry.path[:-1]:
            holder = holder.setdefault(key, {})
        chunks = {Box(offsets, sizes): Span(*span) for offsets, sizes, span in entry.chunks}
        if entry.dtype is None:
            (span,) = chunks.values()
            reader.include([span])
            holder[entry.path[-1]] = reader.read(span, weights_only=False) if is_trusted else UNREAD
        else:
            holder[entry.path[-1]] = reader.stored(entry.shape, entry.dtype, chunks)
    reader.check_sizes()
    if has_extras:
        extras = where.child("meta.pt")
        content |= read_file(extras, weights_only=False) if is_trusted else _outline_file(extras)
    return content, reader


def _outline_file(where: Location) -> Any:
    with local_file(where) as file:
        verify_file(file, where)
        return read_outline(file, where).content


def _deepspeed_files(where: Location) -> tuple[Location, list[str]]:
    """Of the save that `latest` names: the first rank's file, with the script's entries, and the optimizer's files.

    All but that first file are verified here.
    """
    with reading(where):
        tag = where.child("latest").read_bytes().decode(errors="replace").strip()
        folder = where.child(tag)
        names = sorted(name for name in folder.names() if name.endswith("_states.pt"))
    models = [name for name in names if name.endswith("_model_states.pt")]
    if not models:
        raise damaged(where, f"its folder {tag!r:.60} holds no model")
    names.remove(models[0])
    for other in map(folder.child, names):
        with local_file(other) as file:
            verify_file(file, other)
    return folder.child(models[0]), [name for name in names if name not in models]


def _outline_deepspeed(where: Location) -> tuple[dict[str, Any], int]:
    main, optimizer_files = _deepspeed_files(where)
    saved = _outline_file(main)
    weights = saved["module"]
    if saved.get("param_shapes"):  # the float32 weights lie in the optimizer's files, one for each rank
        if (found := len(optimizer_files)) < saved["dp_world_size"]:
            raise damaged(where, f"it has the optimizer's files of {found} of {saved['dp_world_size']} ranks")
        for group in saved["param_shapes"]:
            weights = weights | {name: TensorOutline(shape, torch.float32) for name, shape in group.items()}
        weights |= {
            name: weights[source] for name, source in saved.get("shared_params", {}).items() if source in weights
        }
    with reading(where):
        size = sum(main.parent.sizes().values())
    return _scripts_entries(saved) | {_MODEL: weights}, size


def _scripts_entries(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in saved.items() if key not in _ENGINE_ENTRIES}


def _read_deepspeed(where: Location) -> dict[str, Any]:
    if not where.local:
        raise MisconfigurationException(f"DeepSpeed's reader needs a local folder. Copy {where.shown} to one.")
    converter = import_extra("deepspeed.utils.zero_to_fp32", "deepspeed")
    main, optimizer_files = _deepspeed_files(where)
    saved = read_file(main, weights_only=False)
    weights = saved["module"]
    if optimizer_files or main.name.startswith("zero_"):
        try:
            lazy = converter.get_fp32_state_dict_from_zero_checkpoint(where.path, lazy_mode=True)
        except (ValueError, FileNotFoundError) as error:
            raise MisconfigurationException(f"DeepSpeed's reader cannot open {where.shown}: {error}") from error
        weights = OrderedDict((name, _unread(value)) for name, value in lazy.items())
    return _scripts_entries(saved) | {_MODEL: weights}


def _unread(value: Any) -> torch.Tensor | Stored:
    """For stage 3, the reader gives objects that join a tensor's parts when they are asked to."""
    if isinstance(value, torch.Tensor):
        return value
    return Stored(value.shape, value.dtype, {Box.around(value.shape): lambda: value.contiguous().detach()})
