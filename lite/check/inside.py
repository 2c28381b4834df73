"""Inside a checked script: what Lite does differently from what the script asks."""

import copy
import functools
import json
import os
import traceback
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from lite.adapters.files import redirect_files
from lite.check.batches import batch_size_of, enlarged
from lite.check.overlay import Overlay
from lite.check.plan import Plan, Role
from lite.check.recorder import Recorder
from lite.errors import MisconfigurationException
from lite.loggers.base import FolderLogger
from lite.runtime.devices import count_devices
from lite.runtime.job import Job
from lite.runtime.launch import Launcher
from lite.startup.resolve import Arguments, resolve
from lite.startup.spellings import is_unset
from lite.strategy import Strategy, make_strategy
from lite.train.training import Training

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
#: Without `--devices`, the first of these that the strategy accepts.
_PROCESS_COUNTS = range(2, 17)

Resolved = tuple[Job, Strategy, Launcher]


class CheckedRun:
    """One per process of a run. `LightningLite` consults it if there is one."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._overlay = Overlay(plan.files, scratch=Path(plan.root))
        self._autosave_calls = 0
        self._loaders_by_line: Counter[str] = Counter()

    @staticmethod
    @functools.cache
    def of_this_process() -> "CheckedRun":
        """First called before the script's first line, or when a spawned rank imports Lite."""
        run = CheckedRun(Plan.from_environment())
        redirect_files(run._overlay)
        return run

    # The job

    def resolve(self, arguments: Arguments) -> Resolved:
        """The job that the plan asks for, whatever devices the script names."""
        try:
            job, strategy, launcher = self._resolve(arguments)
        except MisconfigurationException:
            self._plan.own_start_marker.touch()
            raise
        if self._plan.role is Role.PARALLEL:
            self._plan.count_file.write_text(str(job.cluster.world_size))
            self._note_assumptions(arguments, job)
        return job, strategy, launcher

    def _note_assumptions(self, written: Arguments, job: Job) -> None:
        plan = self._plan
        if not written.reproducible:
            plan.note_assumption(
                "`reproducible=True`, which the script does not pass. Without it, BatchNorm, dropout, noise and "
                "augmentation depend on the process count.",
            )
        if plan.precision is not None:
            plan.note_assumption(f"the precision {job.precision.precision}, in place of the script's.")

    def _resolve(self, arguments: Arguments) -> Resolved:
        plan = self._plan
        arguments = replace(arguments, num_nodes=1, reproducible=True, strategy=self._strategy(arguments.strategy))
        if plan.precision is not None:
            arguments = replace(arguments, precision=plan.precision, plugins=None)
        if plan.role.is_reference:
            return _first_accepted(
                [
                    replace(arguments, accelerator=plan.accelerator, strategy=strategy, devices=1)
                    for strategy in _reference_strategies(arguments.strategy)
                ]
            )
        counts = _PROCESS_COUNTS if plan.devices is None else [plan.devices]
        resolved = _first_accepted(
            [
                replace(arguments, accelerator=self._accelerator(arguments.accelerator, count), devices=count)
                for count in counts
            ]
        )
        job, strategy, _ = resolved
        if not strategy.in_step or job.cluster.world_size == 1:
            raise MisconfigurationException(
                f"`lite check` compares ranks that all run the training loop, and {type(strategy).__name__} has only "
                "one that does. Pass `--strategy ddp`."
            )
        if job.device.type == "cuda":  # a resume is compared with another run, which must repeat to the bit
            torch.use_deterministic_algorithms(True, warn_only=True)
        return resolved

    def _strategy(self, given: Any) -> Any:
        is_name = isinstance(given, str) and not is_unset(given)
        if self._plan.strategy is None:
            return None if is_name and not make_strategy(given).multi_process else given
        if self._plan.role.is_reference:
            return None
        strategy = make_strategy(self._plan.strategy)
        if strategy.start_method is None and not is_unset(given):
            # A script that spawns or forks its ranks may not be fit to run once for each.
            strategy.start_method = (make_strategy(given) if is_name else given).start_method
        return strategy

    def _accelerator(self, given: Any, processes: int) -> str:
        if self._plan.accelerator is not None:
            return self._plan.accelerator
        return "cuda" if given != "cpu" and count_devices("cuda") >= processes else "cpu"

    def loggers(self, given: Any) -> list[Any]:
        """Lite's own write to the overlay. Others may send their values anywhere, and so get none."""
        loggers = given if isinstance(given, (list, tuple)) else [given]
        present = [logger for logger in loggers if logger is not None]
        return [logger if isinstance(logger, FolderLogger) else _MutedLogger(logger) for logger in present]

    def recorder(self, training: Training) -> Recorder:
        return Recorder(self._plan, training)

    # Loaders

    def loader(self, loader: DataLoader[Any], job: Job) -> DataLoader[Any]:
        """The parallel run notes each loader's batch size, and the reference takes that of all ranks together."""
        plan = self._plan
        path = plan.parallel_folder / f"loader-{zlib.crc32(self._name_next_loader().encode())}"
        if plan.role is Role.REFERENCE and path.exists():
            return self._for_one_process(loader, *json.loads(path.read_text()))
        if plan.role is Role.PARALLEL:
            if job.launched:
                plan.own_start_marker.touch()
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps([batch_size_of(loader), job.mesh.data_count, job.cluster.world_size]))
            draft.replace(path)
            if loader.batch_sampler is None:
                plan.unbatched_marker.touch()
        return loader

    def _for_one_process(
        self, loader: DataLoader[Any], rank_size: int | None, shares: int, processes: int
    ) -> DataLoader[Any]:
        """`rank_size` is the batch size that the same loader had on each of the parallel run's ranks."""
        own_size = batch_size_of(loader)
        if own_size is not None and rank_size is not None:
            if shares != processes and rank_size < own_size // shares:
                return loader  # the script has divided by too many ranks, which the comparison is to show
            if own_size != rank_size * shares:
                self._plan.note_assumption(
                    f"batches of {rank_size * shares} on one process, as {shares} share(s) of {rank_size}. "
                    f"As written, one process takes {own_size}.",
                )
        return enlarged(loader, rank_size, shares)

    def _name_next_loader(self) -> str:
        """By the script's line, since some loaders may be set up on some ranks or process counts only."""
        caller = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_PACKAGE)][-1]
        line = f"{os.path.basename(caller.filename)}:{caller.lineno}"
        self._loaders_by_line[line] += 1
        return f"{line}:{self._loaders_by_line[line]}"

    # Checkpoints

    def path_to_write(self, path: Any) -> Any:
        return self._overlay.checkpoint(path)

    def path_to_read(self, path: Any) -> Any:
        own = self._overlay.checkpoint(path)
        return own if own is not path and os.path.exists(own) else path

    def autosave_folder(self, folder: Any) -> Any:
        """It starts empty, so the script trains from its first step."""
        self._plan.autosave_marker.touch()
        self._autosave_calls += 1
        if self._overlay.counterpart(folder) is None and isinstance(folder, (str, os.PathLike)):
            return self._plan.files / f"autosave-{self._autosave_calls}"  # a temporary folder may be new in each run
        return self._overlay.checkpoint(folder)


class _MutedLogger:
    """Drops what is logged. The logger's other attributes stay readable."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        value = getattr(self._logger, name)
        writes = callable(value) and (name.startswith("log_") or name in ("save", "finalize"))
        return _ignore if writes else value


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _reference_strategies(given: Any) -> list[Strategy]:
    """The script's own object where it can run alone, since its options may be part of the training. Else none."""
    strategies = [Strategy()]
    if isinstance(given, Strategy):
        strategies.insert(0, given.for_one_process())
    for strategy in strategies:
        strategy.needs_group = True  # the script may use torch.distributed itself
    return strategies


def _first_accepted(candidates: Sequence[Arguments]) -> Resolved:
    errors = []
    for arguments in candidates:
        try:
            return resolve(replace(arguments, strategy=copy.copy(arguments.strategy)))
        except MisconfigurationException as error:
            errors.append(error)
    raise errors[0]
