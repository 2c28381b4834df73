"""Makes Lightning's MLflow logger go on in the saved run when a job resumes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lite.adapters import PrivateNames
from lite.integrations.lightning import IMPORTED_AT, Entry, TrackedRun

PRIVATE_NAMES: PrivateNames = (
    ("lightning.pytorch.loggers.MLFlowLogger", "_experiment_name"),
    ("lightning.pytorch.loggers.MLFlowLogger", "_initialized"),
    ("lightning.pytorch.loggers.MLFlowLogger", "_mlflow_client"),
    ("lightning.pytorch.loggers.MLFlowLogger", "_run_id"),
)


class MLflowRun(TrackedRun):
    """The run of an `MLFlowLogger`."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._script_began = IMPORTED_AT  # a spawned rank imports Lite later than its caller
        self._given_id = None if logger._initialized else logger._run_id

    def _project(self) -> str:
        return str(self._logger._experiment_name)

    def _run_id(self) -> str:
        return str(self._logger.run_id)

    def _stored_as(self, name: str, step: int | None) -> Entry:
        return re.sub(r"[^\w/. -]", "", name, flags=re.ASCII), step or 0

    def _take_over(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        client = self._logger._mlflow_client  # unlike `experiment`, this starts no run
        try:
            saved = client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":  # the checkpoint comes from another store
                return False
            error.add_note(f"The checkpoint continues MLflow's run {run_id}. Start again when MLflow can be reached.")
            raise
        if saved.info.lifecycle_stage != "active":
            return False
        own_id = self._logger._run_id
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
        self._logger._run_id = run_id
        self._logger._initialized = False
        vars(self._logger)["log_hyperparams"] = self._log_new_settings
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
        given = params if isinstance(params, Mapping) else vars(params)
        new = {name: value for name, value in given.items() if name not in known and name not in groups}
        type(self._logger).log_hyperparams(self._logger, new)

    def _logged_since(self, moment: float) -> Iterator[Entry]:
        client = self._logger.experiment
        for name in client.get_run(self._run_id()).data.metrics:
            for metric in client.get_metric_history(self._run_id(), name):
                if metric.timestamp / 1000 > moment:
                    yield name, metric.step
