"""Metrics as TensorBoard event files."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from lite.errors import MisconfigurationException, import_extra
from lite.loggers.base import FolderLogger, flattened, is_rank_zero, replace_file, scalar, settings
from lite.wrappers import LiteModule

_HEAD, _TAIL = 12, 4  # a record is its length (8 bytes) with a checksum, the event, and another checksum


class _Silent:
    """Stands in for the writer on the other ranks, which would otherwise each start a log."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class TensorBoardLogger(FolderLogger):
    """`experiment` is torch's SummaryWriter, which takes the other keyword arguments."""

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
        self.sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._default_hp_metric, self._writer_options = default_hp_metric, writer_options
        self._writer: Any = None

    @property
    def log_dir(self) -> str:
        return str(Path(super().log_dir, self.sub_dir or ""))

    @property
    def experiment(self) -> Any:
        if not is_rank_zero():
            return _Silent()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._claim()
            self._writer = SummaryWriter(self.log_dir, **self._writer_options)
        return self._writer

    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        """Also fill TensorBoard's HParams tab, which shows a run only beside at least one metric."""
        super().log_hyperparams(params)
        if not isinstance(metrics, Mapping):
            wanted = metrics is not None or self._default_hp_metric
            metrics = {"hp_metric": -1 if metrics is None else metrics} if wanted else {}
        if metrics and is_rank_zero():
            from torch.utils.tensorboard.summary import hparams

            shown = {key: it if isinstance(it, (int, float)) else str(it) for key, it in flattened(settings(params))}
            values = {name: scalar(name, it) for name, it in flattened(metrics)}
            for summary in hparams(shown, values):
                self.experiment.file_writer.add_summary(summary, step)
            self._record(values, step or 0)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        example = getattr(model, "example_input_array", None) if input_array is None else input_array
        if example is None:
            raise MisconfigurationException("`log_graph` traces the model, so it needs an `input_array`.")
        self.experiment.add_graph(model.module if isinstance(model, LiteModule) else model, example)

    def _write(self, values: dict[str, Any], step: int) -> None:
        for name, value in values.items():
            (self.experiment.add_text if isinstance(value, str) else self.experiment.add_scalar)(name, value, step)

    def save(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def finalize(self, status: str) -> None:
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
            raw, position = path.read_bytes(), kept.get(path.name, 0)
            records, dropped = [raw[:position]], False
            while (end := _end_of_record(raw, position)) <= len(raw):
                event = Event.FromString(raw[position + _HEAD : end - _TAIL])
                if event.step >= step and any(value.tag in tags for value in event.summary.value):
                    dropped = True
                else:
                    records.append(raw[position:end])
                position = end
            if dropped:  # never the open file: it holds none of these names yet
                replace_file(path, b"".join(records))


def _end_of_record(raw: bytes, start: int) -> int:
    return start + _HEAD + int.from_bytes(raw[start : start + 8], "little") + _TAIL
