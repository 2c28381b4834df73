"""Metrics as TensorBoard event files."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from lite.errors import MisconfigurationException, import_extra
from lite.loggers.base import FolderLogger, flattened, plain, replace_file, scalar, settings
from lite.wrappers import LiteModule

# A record in an event file is the event's length with a checksum, the event, and another checksum.
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEAD_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES


class _Silent:
    """Stands in for the writer on the other ranks, which would otherwise each start a log."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class TensorBoardLogger(FolderLogger):
    """Writes TensorBoard's event files. It needs the `tensorboard` extra.

    Args:
        root_dir: A local folder. The files go to `root_dir/name/version_N/sub_dir`.
        name: The experiment's folder. None or "" leaves that level out.
        version: The run's number, or the name of its folder. None takes the next free number.
        default_hp_metric: Whether `log_hyperparams` without metrics logs a stand-in, so that the HParams tab shows
            the run.
        prefix: Put before each metric's name, with a "-".
        sub_dir: A folder within the run's.
        **writer_options: Passed to torch's `SummaryWriter`.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        default_hp_metric: bool = False,
        prefix: str = "",
        sub_dir: str | os.PathLike[str] | None = None,
        **writer_options: Any,
    ) -> None:
        import_extra("tensorboard", "tensorboard")
        super().__init__(root_dir, name, version, prefix)
        self.sub_dir = None if sub_dir is None else plain(os.fspath(sub_dir))
        self._default_hp_metric = default_hp_metric
        self._writer_options = writer_options
        self._writer: Any = None

    @property
    def log_dir(self) -> str:
        """The folder that this run's files go to. It is the same on every rank."""
        return str(Path(super().log_dir, self.sub_dir or ""))

    @property
    def experiment(self) -> Any:
        """torch's `SummaryWriter`. On the other ranks than 0, an object that ignores every call."""
        if not self._writes():
            return _Silent()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._make_folder()
            self._writer = SummaryWriter(self.log_dir, **self._writer_options)
        return self._writer

    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        """Add settings to `hparams.json`, and to TensorBoard's HParams tab, which shows a run only beside a metric.

        Args:
            params: A mapping, or an object with attributes such as an `argparse.Namespace`.
            metrics: The values to show beside them by name, or one value, which is named "hp_metric".
            step: The step that the metrics belong to.
        """
        super().log_hyperparams(params)
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, Mapping):
            metrics = {"hp_metric": metrics}
        if not metrics or not self._writes():
            return
        from torch.utils.tensorboard.summary import hparams

        shown = {}
        for name, value in flattened(settings(params)):
            shown[name] = value if isinstance(value, (int, float)) else str(plain(value))
        values = {name: scalar(name, value) for name, value in flattened(metrics)}
        for summary in hparams(shown, values):
            self.experiment.file_writer.add_summary(summary, step)
        self._record(values, step or 0)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Trace the model, and record its structure.

        Args:
            model: The model, wrapped or not.
            input_array: An example input. By default the model's `example_input_array`.
        """
        example = getattr(model, "example_input_array", None) if input_array is None else input_array
        if example is None:
            raise MisconfigurationException("`log_graph` traces the model, so it needs an `input_array`.")
        self.experiment.add_graph(model.module if isinstance(model, LiteModule) else model, example)

    def _write(self, values: dict[str, Any], step: int) -> None:
        for name, value in values.items():
            if isinstance(value, str):
                self.experiment.add_text(name, value, step)
            else:
                self.experiment.add_scalar(name, value, step)

    def save(self) -> None:
        """Write the buffered events."""
        if self._writer is not None:
            self._writer.flush()

    def finalize(self, status: str) -> None:
        """Close the event file. Logging again opens a new one.

        Args:
            status: "success" or "failed". It is not recorded.
        """
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writer": None}

    def _files(self) -> list[Path]:
        return sorted(Path(self.log_dir).glob("events.out.tfevents.*"))

    def _extent(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self._files()}

    def _supersede(self, names: Collection[str], step: int, kept: dict[str, int]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        tags = {*names, *(f"{name}/text_summary" for name in names)}
        for path in self._files():
            content = path.read_bytes()
            checkpointed = kept.get(path.name, 0)
            remaining = [content[:checkpointed]]
            dropped_any = False
            for record in _whole_records(content, checkpointed):
                event = Event.FromString(record[_HEAD_BYTES:-_CHECKSUM_BYTES])
                if event.step >= step and any(value.tag in tags for value in event.summary.value):
                    dropped_any = True
                else:
                    remaining.append(record)
            if dropped_any:  # never the open file: it holds none of these names yet
                replace_file(path, b"".join(remaining))


def _whole_records(content: bytes, start: int) -> Iterator[bytes]:
    """The records from `start` on, without a last one that a kill has torn."""
    while True:
        length = int.from_bytes(content[start : start + _LENGTH_BYTES], "little")
        end = start + _HEAD_BYTES + length + _CHECKSUM_BYTES
        if end > len(content):
            return
        yield content[start:end]
        start = end
