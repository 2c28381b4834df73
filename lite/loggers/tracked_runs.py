"""Makes Lightning's MLflow and Weights & Biases loggers go on in the saved run when a job resumes.

Neither service can erase a value. So what a killed job logged after its checkpoint stays, and is left out when the
resumed job logs it again.
"""

import multiprocessing
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lite.adapters import lightning
from lite.adapters.wandb import history_rows
from lite.loggers.base import settings

#: A metric's name and its step.
Entry = tuple[str, int | None]
_IMPORTED_AT = time.time()
_WANDB_STEP = "trainer/global_step"


class TrackedRun(ABC):
    """The place of one of Lightning's loggers in its run. It goes into each checkpoint."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        #: What the run holds already, and this job has yet to log.
        self._ahead: Counter[Entry] = Counter()

    def state_dict(self) -> dict[str, Any]:
        ahead = [list(entry) for entry in self._ahead.elements()]
        return {"project": self._project(), "run": self._run_id(), "time": time.time(), "ahead": ahead}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue the saved run, unless the logger was pointed elsewhere or is in the middle of a run."""
        if state.get("project") != self._project() or not self._take_over(state["run"]):
            return
        self._ahead = Counter((name, step) for name, step in state["ahead"])
        self._ahead.update(self._logged_since(state["time"]))
        lightning.intercept(self._logger, "log_metrics", self._log_what_is_new)

    def before_launch(self) -> None:  # noqa: B027
        """Called in the process that is about to fork or spawn the ranks."""

    def finish(self, status: str) -> None:  # noqa: B027
        """Called at the job's end, after the logger's own `finalize`."""

    def _log_what_is_new(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        new = {}
        for name, value in metrics.items():
            entry = self._stored_as(lightning.metric_prefix(self._logger) + name, None if step is None else int(step))
            if self._ahead[entry]:
                self._ahead[entry] -= 1
            else:
                new[name] = value
        if new:
            type(self._logger).log_metrics(self._logger, new, step)

    def _stored_as(self, name: str, step: int | None) -> Entry:
        return name, step

    @abstractmethod
    def _project(self) -> str: ...

    @abstractmethod
    def _run_id(self) -> str:
        """This starts the run if need be."""

    @abstractmethod
    def _take_over(self, run_id: str) -> bool:
        """Point the logger at this run. Returns False where it is to keep its own."""

    @abstractmethod
    def _logged_since(self, moment: float) -> Iterator[Entry]: ...


class MLflowRun(TrackedRun):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._script_began = _IMPORTED_AT  # a spawned rank imports Lite later than its caller
        self._given_id = None if lightning.mlflow_is_started(logger) else lightning.mlflow_run_id(logger)

    def _project(self) -> str:
        return lightning.mlflow_experiment_name(self._logger)

    def _run_id(self) -> str:
        return str(self._logger.run_id)

    def _stored_as(self, name: str, step: int | None) -> Entry:
        return re.sub(r"[^\w/. -]", "", name, flags=re.ASCII), step or 0

    def _take_over(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        client = lightning.mlflow_client(self._logger)
        try:
            saved = client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":  # the checkpoint comes from another store
                return False
            error.add_note(f"The checkpoint continues MLflow's run {run_id}. Start again when MLflow can be reached.")
            raise
        if saved.info.lifecycle_stage != "active":
            return False
        own_id = lightning.mlflow_run_id(self._logger)
        if own_id is not None:
            own = client.get_run(own_id)
            if self._was_given(own):
                if own_id != run_id:
                    return False
            elif own_id == run_id or own.data.metrics:
                return False
            else:
                client.delete_run(own_id)  # `log_hyperparams` has just started it. MLflow can restore it
        client.update_run(run_id, status="RUNNING")
        lightning.switch_mlflow_run(self._logger, run_id)
        lightning.intercept(self._logger, "log_hyperparams", self._log_new_settings)
        return True

    def _was_given(self, run: Any) -> bool:
        """Whether the script chose this run. A logger that has been used no longer shows if it made the run itself."""
        import mlflow

        active = mlflow.active_run()
        is_active = active is not None and active.info.run_id == run.info.run_id
        return bool(run.info.run_id == self._given_id or is_active or run.info.start_time / 1000 < self._script_began)

    def _log_new_settings(self, params: Any) -> None:
        """MLflow refuses another value for a run's setting, as for a `resume` flag that is now true."""
        known = self._logger.experiment.get_run(self._run_id()).data.params
        groups = {name.partition("/")[0] for name in known}
        new = {name: value for name, value in settings(params).items() if name not in known and name not in groups}
        type(self._logger).log_hyperparams(self._logger, new)

    def _logged_since(self, moment: float) -> Iterator[Entry]:
        client = self._logger.experiment
        for name in client.get_run(self._run_id()).data.metrics:
            for metric in client.get_metric_history(self._run_id(), name):
                if metric.timestamp / 1000 > moment:
                    yield name, metric.step


class WandbRun(TrackedRun):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._belongs_to_caller = False

    def before_launch(self) -> None:
        self._belongs_to_caller = lightning.wandb_is_started(self._logger)

    def finish(self, status: str) -> None:
        """wandb ends a run in an exit handler, which a forked or spawned rank does not call."""
        in_child = multiprocessing.parent_process() is not None
        caller_ends_it = self._belongs_to_caller or lightning.wandb_was_spawned(self._logger)
        if in_child and lightning.wandb_is_started(self._logger) and not caller_ends_it:
            self._logger.experiment.finish(exit_code=0 if status == "success" else 1)

    def _project(self) -> str:
        return str(self._logger.name)

    def _run_id(self) -> str:
        return str(self._logger.experiment.id)

    def _take_over(self, run_id: str) -> bool:
        given = lightning.wandb_given_id(self._logger)
        if given is not None:
            return given == run_id
        if lightning.wandb_is_started(self._logger):
            own = self._logger.experiment
            if own.id == run_id or own.step > 0:
                return False
            own.finish()  # `log_hyperparams` or the spawn has just started it
        self._belongs_to_caller = False
        lightning.switch_wandb_run(self._logger, run_id)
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


def tracked_run(logger: Any) -> TrackedRun | None:
    """None for a logger of another kind, and for a subclass that resumes by itself."""
    if hasattr(logger, "load_state_dict"):
        return None
    if lightning.is_lightnings(logger, "MLFlowLogger"):
        return MLflowRun(logger)
    if lightning.is_lightnings(logger, "WandbLogger"):
        return WandbRun(logger)
    return None
