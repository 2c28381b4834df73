"""Metrics as TensorBoard event files."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lite.errors import MisconfigurationException, import_extra
from lite.loggers.base import FolderLogger, replace_file

_HEAD, _TAIL = 12, 4  # a record is its length (8 bytes) with a checksum, the event, and another checksum


class TensorBoardLogger(FolderLogger):
    """`experiment` is torch's SummaryWriter, which takes the other keyword arguments."""

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        **writer_options: Any,
    ) -> None:
        import_extra("tensorboard", "tensorboard")
        super().__init__(root_dir, name, version, prefix)
        self._writer_options = writer_options
        self._writer: Any = None

    @property
    def experiment(self) -> Any:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._claim()
            self._writer = SummaryWriter(self.log_dir, **self._writer_options)
        return self._writer

    def _write(self, values: dict[str, Any], step: int) -> None:
        for name, value in values.items():
            if not isinstance(value, (int, float, str)):
                raise MisconfigurationException(f"TensorBoard takes a number or text, but {name!r} is {value!r}.")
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
            while (end := position + _HEAD + int.from_bytes(raw[position : position + 8], "little") + _TAIL) <= len(
                raw
            ):
                event = Event.FromString(raw[position + _HEAD : end - _TAIL])
                if event.step >= step and any(value.tag in tags for value in event.summary.value):
                    dropped = True
                else:
                    records.append(raw[position:end])
                position = end
            if dropped:  # never the open file: it holds none of these names yet
                replace_file(path, b"".join(records))
