"""The logger interface, and what loggers that write to a folder have in common."""

import json
import numbers
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from lite.adapters.environment import group_rank, process_rank
from lite.errors import MisconfigurationException, MisconfigurationValueError

_SETTINGS_FILE = "hparams.json"


class Logger(ABC):
    """Lite calls a logger on rank 0 only. Any object with `log_metrics` serves; the other methods are optional."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record values.

        Args:
            metrics: The values by name. Through `lite.log` and `lite.log_dict`, tensors arrive as Python numbers.
            step: The step that they belong to, if the script gave one.
        """

    def log_hyperparams(self, params: Any) -> None:  # noqa: B027
        """Record the run's settings.

        Args:
            params: A mapping, or an object with attributes such as an `argparse.Namespace`.
        """

    def log_graph(self, model: Any, input_array: Any = None) -> None:  # noqa: B027
        """Record the model's structure, where the format has a place for it.

        Args:
            model: The model, wrapped or not.
            input_array: An example input to trace it with.
        """

    def save(self) -> None:  # noqa: B027
        """Write what is buffered. Called with each checkpoint."""

    def finalize(self, status: str) -> None:
        """Write what is left. Called when the job ends.

        Args:
            status: "success" or "failed".
        """
        self.save()


class FolderLogger(Logger):
    """Writes to `root_dir/name/version_N`.

    A run that was killed may have logged past its checkpoint. Those entries stay until the resumed run logs the
    same name: then the ones from its step onwards go. So loading a checkpoint only to evaluate it erases nothing.

    Args:
        root_dir: A local folder.
        name: The experiment's folder within it. None or "" leaves that level out.
        version: The run's number, or the name of its folder. None takes the next free number.
        prefix: Put before each metric's name, with a "-".
    """

    #: The rank that the job gave this logger. None in a logger that belongs to no job.
    _rank_in_job: int | None = None

    def __init__(self, root_dir: str | os.PathLike[str], name: str | None, version: int | str | None, prefix: str):
        if "://" in os.fspath(root_dir):
            raise MisconfigurationException(f"{type(self).__name__} writes to a local folder, not to {root_dir}.")
        self.root_dir = plain(os.fspath(root_dir))
        self.name = plain(name) or ""
        self._prefix = plain(prefix)
        self._parent = Path(self.root_dir, self.name).expanduser().absolute()
        self.version: int | str = self._next_version() if version is None else plain(version)
        #: Whether the user or a checkpoint chose the version, so that an existing folder is to be continued.
        self._fixed = version is not None
        #: Whether the folder has been made, or found and taken over.
        self._has_folder = False
        #: The calls of `log_metrics` so far, which stand in for a missing step.
        self._count = 0
        #: How far the log reached at the checkpoint. None: there is nothing to supersede.
        self._kept: dict[str, int] | None = None
        #: The names that have been logged since.
        self._seen: set[str] = set()
        #: The folder that this run had made before a checkpoint led it to another.
        self._abandoned: Path | None = None

    @property
    def log_dir(self) -> str:
        """The folder that this run's files go to. It is the same on every rank."""
        folder = self.version if isinstance(self.version, str) else f"version_{self.version}"
        return str(self._parent / folder)

    def set_rank(self, rank: int) -> None:
        """Called by Lite, so that the job and not the environment decides which process writes.

        Args:
            rank: This process's rank in the logger's job.
        """
        self._rank_in_job = rank

    def _writes(self) -> bool:
        if self._rank_in_job is None:
            return process_rank() == 0
        # Each rank of a larger job may have made a job of one process, with this logger.
        return self._rank_in_job == 0 and not group_rank()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record values. On the other ranks than 0, this does nothing.

        Args:
            metrics: Numbers, text, or tensors of one element, by name. A nested dict's entries are named
                `outer/inner`, and None is skipped.
            step: The step that they belong to. By default the metric named "step", or else the count of calls.
        """
        if not self._writes():
            return
        prefix = f"{self._prefix}-" if self._prefix else ""
        values = {name: scalar(name, value) for name, value in flattened(metrics, prefix)}
        if _is_whole(values.get("step")) and (step is None or step == values["step"]):
            step = values.pop("step")
        if step is not None and not _is_whole(scalar("step", step)):
            raise MisconfigurationException(f"`step={step!r}` must be a whole number.")
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            if not isinstance(value, (int, float, str)):
                raise MisconfigurationValueError(f"A log takes numbers and text, but {name!r} is {value!r:.60}.")
        self._record(given, self._count if step is None else int(step))
        self._count += 1

    def _record(self, values: dict[str, Any], step: int) -> None:
        self._make_folder()
        if self._kept is not None and (new_names := values.keys() - self._seen):
            self._supersede(new_names, step, self._kept)
            self._seen |= new_names
        self._write(values, step)

    def log_hyperparams(self, params: Any) -> None:
        """Add settings to `hparams.json`.

        Args:
            params: A mapping, or an object with attributes such as an `argparse.Namespace`.
        """
        if not self._writes():
            return
        self._make_folder()
        self._add_settings(settings(params))

    def _add_settings(self, values: dict[str, Any]) -> None:
        path = Path(self.log_dir, _SETTINGS_FILE)
        earlier = json.loads(path.read_text()) if path.exists() else {}
        text = json.dumps(earlier | values, indent=2, default=str)
        replace_file(path, text.encode())

    def state_dict(self) -> dict[str, Any]:
        """Write what is buffered, and return where the log stands. Lite puts this into each checkpoint."""
        self._make_folder()
        self.save()
        return {"folder": str(self._parent), "version": self.version, "count": self._count, "extent": self._extent()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue the saved log, unless this logger was pointed elsewhere or is in the middle of another one.

        Args:
            state: What `state_dict` returned.
        """
        if state["folder"] != str(self._parent):
            return
        has_own_log = self._fixed or self._count > 0
        if has_own_log and state["version"] != self.version:
            return
        self.finalize("success")
        if self._has_folder and state["version"] != self.version:
            self._abandoned = Path(self.log_dir)
        self.version = state["version"]
        self._count = self._count or state["count"]
        self._fixed = True
        self._has_folder = False
        self._make_folder()
        self._kept = state["extent"]
        self._seen = set()
        # Scripts log their settings before they load.
        if self._abandoned is not None and (path := self._abandoned / _SETTINGS_FILE).exists():
            self._add_settings(json.loads(path.read_text()))
            path.unlink()

    def remove_abandoned_folder(self) -> None:
        """Called by Lite when the job ends, and no sooner, since the script may have kept the folder's path."""
        folder = self._abandoned
        self._abandoned = None
        with suppress(OSError):  # it holds other files
            while folder is not None and folder != self._parent:  # there may be a `sub_dir`
                folder.rmdir()
                folder = folder.parent

    def _make_folder(self) -> None:
        """Make the folder at the first write, so that a logger that never logs leaves nothing behind."""
        while not self._has_folder:
            try:
                Path(self.log_dir).mkdir(parents=True)
                self._has_folder = True
            except FileExistsError:
                if self._fixed:
                    self._has_folder = True
                    self._kept = {}  # all of the old log may be superseded
                else:  # another job took this version since the logger was made
                    self.version = self._next_version()

    def _next_version(self) -> int:
        matches = [re.fullmatch(r"version_(\d+)", path.name) for path in self._parent.glob("version_*")]
        taken = [int(match[1]) for match in matches if match]
        return max(taken, default=-1) + 1

    @abstractmethod
    def _write(self, values: dict[str, Any], step: int) -> None: ...

    @abstractmethod
    def _extent(self) -> dict[str, int]:
        """How far each file reaches, in units of the logger's choosing."""

    @abstractmethod
    def _supersede(self, names: Collection[str], step: int, kept: dict[str, int]) -> None:
        """Past the `kept` extent, remove the values of these names from `step` onwards."""


def plain(value: Any) -> Any:
    """The text of a member of a `class Name(str, Enum)`, which would print and pickle as a member. Else `value`."""
    return value.value if isinstance(value, str) and isinstance(value, Enum) else value


def scalar(name: str, value: Any) -> Any:
    """A tensor, array or list of one element as a Python number, also inside a dict."""
    if isinstance(value, list) and len(value) == 1:  # as from `get_last_lr`
        return scalar(name, value[0])
    if isinstance(value, dict):
        return {key: scalar(f"{name}/{key}", inner) for key, inner in value.items()}
    if not hasattr(value, "item") or not hasattr(value, "shape"):
        return plain(value)
    if any(size != 1 for size in value.shape):
        raise MisconfigurationValueError(
            f"The value logged as {name!r} has shape {tuple(value.shape)}. Log one number, such as its `.mean()`."
        )
    return value.item()


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Real) and float(value).is_integer()


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries of a dict within the dict are named `outer/inner`."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{plain(name)}/")
        else:
            yield f"{prefix}{plain(name)}", value


def settings(params: Any) -> dict[str, Any]:
    return dict(params) if isinstance(params, Mapping) else vars(params)


def replace_file(path: Path, content: bytes) -> None:
    """A kill leaves the old content or the new, never a part."""
    draft = path.with_name(".draft")
    draft.write_bytes(content)
    draft.replace(path)
