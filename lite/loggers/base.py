"""The logger interface, and what loggers that write to a folder have in common."""

import json
import numbers
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from lite.errors import MisconfigurationException


class Logger(ABC):
    """Lite calls a logger on rank 0 only. Any object with `log_metrics` serves; the other methods are optional."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None: ...

    def log_hyperparams(self, params: Any) -> None:  # noqa: B027
        """Record the run's settings."""

    def log_graph(self, model: Any, input_array: Any = None) -> None:  # noqa: B027
        """Record the model's structure, where the format has a place for it."""

    def save(self) -> None:  # noqa: B027
        """Write what is buffered. Called with each checkpoint."""

    def finalize(self, status: str) -> None:
        """Called when the job ends, with "success" or "failed"."""
        self.save()


class FolderLogger(Logger):
    """Writes to `root_dir/name/version_N`.

    A run that was killed may have logged past its checkpoint. Those entries stay until the resumed run logs the
    same name: then the ones from its step onwards go. So loading a checkpoint only to evaluate it erases nothing.
    """

    def __init__(self, root_dir: str | os.PathLike[str], name: str | None, version: int | str | None, prefix: str):
        if "://" in os.fspath(root_dir):
            raise MisconfigurationException(f"{type(self).__name__} writes to a local folder, not to {root_dir}.")
        self.root_dir, self.name, self._prefix = os.fspath(root_dir), name or "", prefix
        self._parent = Path(root_dir, self.name).expanduser().absolute()
        self._fixed = version is not None
        self.version = self._next_version() if version is None else version
        self._claimed = False
        self._count = 0
        #: How far the log reached at the checkpoint, and the names logged since. None: nothing to supersede.
        self._kept: Any = None
        self._seen: set[str] = set()

    @property
    def log_dir(self) -> str:
        return str(self._parent / (self.version if isinstance(self.version, str) else f"version_{self.version}"))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not is_rank_zero():
            return
        values = {name: scalar(name, it) for name, it in flattened(metrics, f"{self._prefix}-" if self._prefix else "")}
        if _is_whole(values.get("step")) and (step is None or step == values["step"]):
            step = values.pop("step")
        if step is not None and not _is_whole(scalar("step", step)):
            raise MisconfigurationException(f"`step={step!r}` must be a whole number.")
        for name, value in values.items():
            if not (value is None or isinstance(value, (int, float, str))):
                raise MisconfigurationException(f"A log takes numbers and text, but {name!r} is {value!r:.60}.")
        given = {name: value for name, value in values.items() if value is not None}
        self._record(given, self._count if step is None else int(step))
        self._count += 1

    def _record(self, values: dict[str, Any], step: int) -> None:
        self._claim()
        if self._kept is not None and (fresh := values.keys() - self._seen):
            self._supersede(fresh, step, self._kept)
            self._seen |= fresh
        self._write(values, step)

    def log_hyperparams(self, params: Any) -> None:
        if is_rank_zero():
            self._claim()
            path = Path(self.log_dir, "hparams.json")
            earlier = json.loads(path.read_text()) if path.exists() else {}
            replace_file(path, json.dumps(earlier | settings(params), indent=2, default=str).encode())

    def state_dict(self) -> dict[str, Any]:
        self._claim()
        self.save()
        extent = self._extent()
        return {"folder": str(self._parent), "version": self.version, "count": self._count, "extent": extent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue the saved log, unless this logger was pointed elsewhere or is in the middle of another one."""
        same = state["version"] == self.version
        if state["folder"] == str(self._parent) and (same or not (self._fixed or self._count)):
            self.finalize("success")
            self.version, self._claimed, self._count = state["version"], False, self._count or state["count"]
            self._fixed = True
            self._claim()
            self._kept, self._seen = state["extent"], set()

    def _claim(self) -> None:
        while not self._claimed:
            try:
                Path(self.log_dir).mkdir(parents=True)
                self._claimed = True
            except FileExistsError:
                if self._fixed:
                    self._claimed, self._kept = True, {}
                else:  # another job took this version since the logger was made
                    self.version = self._next_version()

    def _next_version(self) -> int:
        found = (re.fullmatch(r"version_(\d+)", path.name) for path in self._parent.glob("version_*"))
        return 1 + max((int(match[1]) for match in found if match), default=-1)

    @abstractmethod
    def _write(self, values: dict[str, Any], step: int) -> None: ...

    @abstractmethod
    def _extent(self) -> dict[str, int]:
        """How far each file reaches, in units of the logger's choosing."""

    @abstractmethod
    def _supersede(self, names: Collection[str], step: int, kept: dict[str, int]) -> None:
        """Past the `kept` extent, remove the values of these names from `step` onwards."""


def scalar(name: str, value: Any) -> Any:
    """A tensor, array or list of one element as a Python number, also inside a dict."""
    if isinstance(value, list) and len(value) == 1:  # as from `get_last_lr`
        return scalar(name, value[0])
    if not hasattr(value, "item") or not hasattr(value, "shape"):
        return {key: scalar(f"{name}/{key}", it) for key, it in value.items()} if isinstance(value, dict) else value
    if any(size != 1 for size in value.shape):
        raise MisconfigurationException(
            f"The value logged as {name!r} has shape {tuple(value.shape)}. Log one number, such as its `.mean()`."
        )
    return value.item()


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Real) and float(value).is_integer()


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries of a dict within the dict are named `outer/inner`."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def settings(params: Any) -> dict[str, Any]:
    return dict(params) if isinstance(params, Mapping) else vars(params)


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(".draft")
    draft.write_bytes(content)
    draft.replace(path)


def is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"
