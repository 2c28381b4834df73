"""Makes Lightning's Weights & Biases logger go on in the saved run when a job resumes."""

import json
import multiprocessing
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lite.adapters import PrivateNames
from lite.integrations.lightning import Entry, TrackedRun

PRIVATE_NAMES: PrivateNames = (
    ("lightning.pytorch.loggers.WandbLogger", "_attach_id"),
    ("lightning.pytorch.loggers.WandbLogger", "_experiment"),
    ("lightning.pytorch.loggers.WandbLogger", "_wandb_init"),
    # No public call reads the files of an offline run.
    "wandb.proto.wandb_internal_pb2.Record",
)
_WANDB_STEP = "trainer/global_step"

# After a short header, a run's file is in LevelDB's log format: a record is cut into chunks that never cross a block.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_KINDS_THAT_END_A_RECORD = (1, 4)


class WandbRun(TrackedRun):
    """The run of a `WandbLogger`."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._belongs_to_caller = False

    def before_launch(self) -> None:
        self._belongs_to_caller = self._is_started()

    def finish(self, status: str) -> None:
        """wandb ends a run in an exit handler, which a forked or spawned rank does not call."""
        in_child = multiprocessing.parent_process() is not None
        caller_ends_it = self._belongs_to_caller or self._was_spawned()
        if in_child and self._is_started() and not caller_ends_it:
            self._logger.experiment.finish(exit_code=0 if status == "success" else 1)

    def _is_started(self) -> bool:
        return self._logger._experiment is not None or self._was_spawned()

    def _was_spawned(self) -> bool:
        """Pickling the logger for a spawned rank starts a run in the caller, to which the rank attaches."""
        return getattr(self._logger, "_attach_id", None) is not None

    def _project(self) -> str:
        return str(self._logger.name)

    def _run_id(self) -> str:
        return str(self._logger.experiment.id)

    def _take_over(self, run_id: str) -> bool:
        given = self._logger._wandb_init.get("id")
        if given is not None:
            return bool(given == run_id)
        if self._is_started():
            own = self._logger.experiment
            if own.id == run_id or own.step > 0:
                return False
            own.finish()  # `log_hyperparams` or the spawn has just started it
        self._belongs_to_caller = False
        self._logger._wandb_init.update(id=run_id, resume="allow")
        self._logger._experiment = None
        self._logger._attach_id = None
        return True

    def _logged_since(self, moment: float) -> Iterator[Entry]:
        for row in self._rows():
            if row.get("_timestamp", 0) > moment:
                yield from ((name, row.get(_WANDB_STEP)) for name in _metric_names(row))

    def _rows(self) -> Iterator[dict[str, Any]]:
        import wandb

        run = self._logger.experiment
        if run.offline:  # each start of an offline run has a folder of its own
            for path in Path(run.settings.wandb_dir).glob(f"offline-run-*/run-{run.id}.wandb"):
                yield from history_rows(path)
        elif run.resumed:
            with suppress(wandb.errors.CommError):  # a doubled step is better than a job that cannot resume
                yield from wandb.Api().run(run.path).scan_history()


def _metric_names(row: Mapping[str, Any]) -> Iterable[str]:
    return [name for name, value in row.items() if value is not None and name != _WANDB_STEP and name[0] != "_"]


def history_rows(path: Path) -> Iterator[dict[str, Any]]:
    """What each call of `log` has recorded in a `.wandb` file."""
    from wandb.proto.wandb_internal_pb2 import Record

    for record in _whole_records(path.read_bytes()):
        items = Record.FromString(record).history.item
        if items:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def _whole_records(content: bytes) -> Iterator[bytes]:
    """All but a last one that a kill has torn."""
    position = _FILE_HEADER_BYTES
    record = b""
    while True:
        left_in_block = _BLOCK_BYTES - position % _BLOCK_BYTES
        if left_in_block < _CHUNK_HEADER.size:
            position += left_in_block
        start = position + _CHUNK_HEADER.size
        if start > len(content):
            return
        _, length, kind = _CHUNK_HEADER.unpack_from(content, position)
        position = start + length
        if position > len(content):
            return
        record += content[start:position]
        if kind in _KINDS_THAT_END_A_RECORD:
            yield record
            record = b""
