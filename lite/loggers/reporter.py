"""Hands metrics to the loggers, and hooks to the callbacks."""

import inspect
import numbers
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from lite.adapters.environment import group_rank
from lite.errors import MisconfigurationException
from lite.integrations.lightning import TrackedRun, is_lightnings, set_shared_rank
from lite.loggers.base import FolderLogger, flattened, plain, scalar
from lite.runtime.job import Job
from lite.runtime.launch.script import Assignment

#: When another rank fails, a thread finalizes the loggers while the script may still be logging.
_in_loggers = threading.RLock()


class Reporter:
    """One job's loggers and callbacks.

    Args:
        job: The job whose rank 0 logs.
        loggers: None, a logger, or a list of them.
        callbacks: None, an object with hooks as methods, or a list of them.
    """

    def __init__(self, job: Job, loggers: Any, callbacks: Any) -> None:
        self.job = job
        self.loggers = _as_list(loggers)
        self.callbacks = _as_list(callbacks)
        for logger in self.loggers:
            if isinstance(logger, type) or not hasattr(logger, "log_metrics"):
                raise MisconfigurationException(f"`loggers` takes objects with a `log_metrics` method, not {logger!r}.")
        #: The last number logged under each name, for the progress bar.
        self.latest: dict[str, Any] = {}
        #: Whether the loggers may have been used since they were last finalized.
        self._in_use = True
        #: For each class of logger, whether its `log_metrics` takes the values only as `metrics=`.
        self._needs_keyword: dict[type, bool] = {}
        self._runs = {key: run for key, logger in self._by_key().items() if (run := _tracked_run(logger)) is not None}
        # A process that the script launcher started knows its rank from the start; its job learns it at the launch.
        assignment = Assignment.of_this_process()
        self._take_rank(job.cluster.global_rank if assignment is None else assignment.cluster.global_rank)

    def _take_rank(self, rank: int) -> None:
        self._rank = rank
        set_shared_rank(group_rank() or rank)  # each rank of a larger job may have made a job of one process
        for logger in self._folder_loggers():
            logger.set_rank(rank)

    @property
    def _writes(self) -> bool:
        return self._rank == 0 or self.job.cluster.world_size == 1

    def hand_out(self) -> list[Any]:
        """The loggers, for a script that calls them itself."""
        self._in_use = True
        return self.loggers

    def log(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Hand rank 0's values to every logger. This never communicates."""
        if not self._writes:
            return
        values = {str(plain(name)): scalar(name, value) for name, value in metrics.items()}
        self.latest.update((name, value) for name, value in flattened(values) if isinstance(value, numbers.Real))
        with _in_loggers:
            self._in_use = True
            for logger in self.loggers:
                if type(logger) not in self._needs_keyword:
                    self._needs_keyword[type(logger)] = _needs_keyword(logger.log_metrics)
                if self._needs_keyword[type(logger)]:
                    logger.log_metrics(metrics=values, step=step)
                else:
                    logger.log_metrics(values, step=step)

    def call(self, hook: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Call the method `hook` of each callback that has it, with the keywords that it takes."""
        for callback in self.callbacks:
            method = getattr(callback, hook, None)
            if method is None:
                continue
            if not callable(method):
                raise MisconfigurationException(f"`{type(callback).__name__}.{plain(hook)}` must be a method.")
            parameters = inspect.signature(method).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            taken = {name: value for name, value in kwargs.items() if takes_all or name in parameters}
            method(*args, **taken)

    def state_dict(self) -> dict[str, Any]:
        """Flush the loggers, so that nothing from before a checkpoint is lost with the process."""
        for logger in self.loggers:
            if self._writes and hasattr(logger, "save"):
                logger.save()
        return {key: log.state_dict() for key, log in self._resumable().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Let each logger continue the log that its kind wrote when the checkpoint was saved."""
        for key, log in self._resumable().items():
            if key in state:
                log.load_state_dict(state[key])
        if self.job.in_step:
            self.share_folders("load")

    def share_folders(self, call: str = "launch") -> None:
        """Scripts put their own files in `log_dir`, so on every rank it must be rank 0's."""
        if self.job.cluster.world_size > 1:  # the ranks exist now
            self._take_rank(self.job.cluster.global_rank)
        loggers = self._folder_loggers()
        versions = self.job.channel.broadcast(call, [logger.version for logger in loggers])
        for logger, version in zip(loggers, versions, strict=False):  # a script may give rank 0 alone a logger
            logger.version = version

    def _folder_loggers(self) -> list[FolderLogger]:
        return [logger for logger in self.loggers if isinstance(logger, FolderLogger)]

    def _resumable(self) -> dict[str, Any]:
        """The objects that know where each of this rank's logs stands."""
        if self.job.cluster.global_rank != 0:
            return {}
        loggers = {key: logger for key, logger in self._by_key().items() if hasattr(logger, "load_state_dict")}
        return loggers | self._runs

    def _by_key(self) -> dict[str, Any]:
        """The loggers under their keys in a checkpoint, such as "CSVLogger.0"."""
        loggers = {}
        earlier: Counter[str] = Counter()
        for logger in self.loggers:
            kind = type(logger).__name__
            loggers[f"{kind}.{earlier[kind]}"] = logger
            earlier[kind] += 1
        return loggers

    def before_launch(self) -> None:
        """From here on the ranks answer for the logs. A forked one would inherit a buffer, but no writer's thread."""
        for logger in self._folder_loggers():
            logger.finalize("success")
        for run in self._runs.values():
            run.before_launch()
        self._in_use = False

    def finalize(self, status: str) -> None:
        """End the logs of a job, from any thread."""
        with _in_loggers:
            if not (self._in_use and self._writes):
                return
            self._in_use = False
            for logger in self.loggers:
                if hasattr(logger, "finalize"):
                    logger.finalize(status)
            for logger in self._folder_loggers():
                logger.remove_abandoned_folder()
            for run in self._runs.values():
                run.finish(status)


def _tracked_run(logger: Any) -> TrackedRun | None:
    """None for a logger of another kind, and for a subclass that resumes by itself."""
    if hasattr(logger, "load_state_dict"):
        return None
    if is_lightnings(logger, "MLFlowLogger"):
        from lite.integrations.mlflow import MLflowRun

        return MLflowRun(logger)
    if is_lightnings(logger, "WandbLogger"):
        from lite.integrations.wandb import WandbRun

        return WandbRun(logger)
    return None


def _needs_keyword(log_metrics: Callable[..., Any]) -> bool:
    """Fabric passes `metrics=`, so a logger may insist on that. Others may have another name for it."""
    parameters = inspect.signature(log_metrics).parameters.values()
    return all(parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) for parameter in parameters)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]
