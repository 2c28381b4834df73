"""`lite inspect`: what a checkpoint holds, and whether it is whole."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from lite.checkpoint.archive import DamagedCheckpoint, damaged, is_old_format, verify_file
from lite.checkpoint.autosave import steps_of
from lite.checkpoint.foreign import Writer, foreign_writer, outline_foreign
from lite.checkpoint.format import FIRST_VERSION
from lite.checkpoint.opening import check_version, kind_of_checkpoint, read_checkpoint, take_own_entry
from lite.checkpoint.outline import UNREAD, TensorOutline, Unopened, read_outline
from lite.checkpoint.safetensors_files import holds_safetensors, read_safetensors
from lite.checkpoint.shards import UnfinishedCheckpoint, index_of, open_index
from lite.checkpoint.storage import Kind, Location, local_file, reading
from lite.errors import MisconfigurationException
from lite.nested import walk
from lite.pieces import Stored

_MOST_ENTRIES = 40
_RANK_SUFFIX = re.compile(r"\.rank\d+$")


def inspect(path: str) -> int:
    """Describe and verify a checkpoint, or all in an autosave folder. Returns 1 if any is damaged or holds NaN.

    Args:
        path: A checkpoint of either form, or an autosave folder.
    """
    where = Location(path)
    with reading(where):
        autosaves = sorted(name for name in where.names() if _step_in(name) is not None)
    if not autosaves:
        return _show(where)
    exit_code = 0
    for name in autosaves:
        try:
            exit_code |= _show(where.child(name))
        except UnfinishedCheckpoint:
            print(f"{where.child(name).shown}\n  status   unfinished: it is being written, or its save was killed")
    return exit_code


def _step_in(name: str) -> int | None:
    return steps_of(_RANK_SUFFIX.sub("", name))


def _show(where: Location) -> int:
    try:
        rows = _examine(where)
    except DamagedCheckpoint as error:
        print(f"{where.shown}\n  status   DAMAGED. {error}", flush=True)
        return 1
    print(where.shown, *(f"  {label:<8} {text}" for label, text in rows), sep="\n", flush=True)
    return int(dict(rows)["status"].startswith("DIVERGED"))


def _examine(where: Location) -> list[tuple[str, str]]:
    kind = kind_of_checkpoint(where)
    if holds_safetensors(where, kind):
        status = "whole, as far as can be told: the format has no checksums"
        return _rows(where, {"weights": read_safetensors(where, kind)}, status, "safetensors", "not recorded")
    is_sharded = kind is Kind.FOLDER
    if is_sharded and (writer := foreign_writer(where)):
        return _examine_foreign(where, writer)
    main = index_of(where) if is_sharded else where
    with local_file(main) as file:
        if is_old_format(file):
            return [("status", "not verified"), ("format", "torch's before 1.6, which has no checksums")]
        has_checksums = verify_file(file, main)
        content, insides = read_outline(file, main)
        size = file.seek(0, 2)
    if is_sharded:
        index = content
        own_entry = take_own_entry(copy.copy(index.get("content")) if isinstance(index, dict) else None)
        check_version(where, own_entry)
        try:
            content, reader = open_index(index, where, insides)
        except (TypeError, AttributeError, KeyError) as error:
            raise damaged(where, "its index describes a tensor wrongly") from error
        reader.verify(will_read=False)
        with reading(where):
            size += sum(where.child(index["shards"]).sizes().values())

    own_entry = take_own_entry(content)
    check_version(where, own_entry)
    form = "sharded folder" if is_sharded else "one file"
    status = "whole" if has_checksums else "not verified: it was saved without checksums"
    if with_nan := own_entry["nan"] if "nan" in own_entry else _look_for_nan(where):
        status = f"DIVERGED. It holds NaN in {_count(len(with_nan), 'tensor')}, such as {with_nan[0]!r:.80}"
    version = own_entry.get("version", FIRST_VERSION)
    return _rows(where, content, status, f"{form}, version {version}, {_in_units(size)}", _writer(own_entry))


def _examine_foreign(where: Location, writer: Writer) -> list[tuple[str, str]]:
    content, size = outline_foreign(where, writer)
    status = "whole" if writer is Writer.DEEPSPEED else "whole, as far as can be told: .metadata has no checksum"
    form = f"another framework's folder, which loads with `weights_only=False`, {_in_units(size)}"
    return _rows(where, content, status, form, writer.value)


def _rows(where: Location, content: Any, status: str, form: str, writer: str) -> list[tuple[str, str]]:
    rows = [("status", status), ("format", form), ("writer", writer), ("step", _step(where, content))]
    return rows + [("entry", line) for line in _entries(content)]


def _look_for_nan(where: Location) -> list[str]:
    """In a checkpoint whose save did not look. One that cannot be opened without running its code is left alone."""
    try:
        return read_checkpoint(where, weights_only=True).names_with_nan()
    except MisconfigurationException:
        return []


def _writer(own_entry: dict[str, Any]) -> str:
    if "ranks" not in own_entry:
        return "not recorded"
    return f"{own_entry.get('writer', 'lite')}, {own_entry['strategy']}, {_count(len(own_entry['ranks']), 'rank')}"


def _step(where: Location, content: Any) -> str:
    """An autosave's name tells it. Else it is the script's entry, if that has a usual name."""
    steps = [_step_in(where.name)]
    if isinstance(content, dict):
        steps += [content.get(key) for key in ("step", "steps", "global_step", "iteration")]
    return next((str(step) for step in steps if isinstance(step, int)), "not recorded")


def _entries(content: Any) -> list[str]:
    if not isinstance(content, Mapping):
        return [_summary(content)]
    keys = list(content)
    lines = [f"{key!r:.80}: {_summary(content[key])}" for key in keys[:_MOST_ENTRIES]]
    if len(keys) > _MOST_ENTRIES:
        lines.append(f"and {len(keys) - _MOST_ENTRIES} more")
    return lines


def _summary(value: Any) -> str:
    if _is_tensor(value):
        return f"tensor of shape {tuple(value.shape)}, {_dtype_name(value)}, {_in_units(_bytes_of(value))}"
    if value is UNREAD:
        return "a value that is no tensor, not opened"
    if isinstance(value, Unopened):
        return f"pickled {f'{type(value).__module__}.{type(value).__name__}'!r:.80}, not opened"
    tensors = {id(leaf): leaf for _, leaf in walk(value, _is_tensor) if _is_tensor(leaf)}.values()
    if tensors:
        dtypes = " and ".join(sorted({_dtype_name(tensor) for tensor in tensors}))
        return f"{_count(len(tensors), 'tensor')}, {dtypes}, {_in_units(sum(map(_bytes_of, tensors)))}"
    if isinstance(value, (dict, list, tuple, set)):
        return f"{type(value).__name__} of {_count(len(value), 'item')}"
    return f"{value!r:.60}"


def _is_tensor(value: Any) -> bool:
    return isinstance(value, (TensorOutline, Stored))


def _dtype_name(tensor: TensorOutline | Stored) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _bytes_of(tensor: TensorOutline | Stored) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _in_units(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"
