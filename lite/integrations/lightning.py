"""Lightning's modules and loggers, which scripts bring along. Lite itself never imports Lightning."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only
from torch import nn

from lite.adapters import PrivateNames
from lite.integrations.classes import has_class

PRIVATE_NAMES: PrivateNames = (
    ("lightning.pytorch.LightningModule", "_device"),
    ("lightning.pytorch.LightningModule", "_fabric"),
    ("lightning.pytorch.LightningModule", "_fabric_optimizers"),
    ("lightning.pytorch.loggers.MLFlowLogger", "_prefix"),
    ("lightning.pytorch.loggers.WandbLogger", "_prefix"),
)
#: A metric's name and its step.
Entry = tuple[str, int | None]
IMPORTED_AT = time.time()


def is_lightnings(obj: object, class_name: str) -> bool:
    """`isinstance` for one of Lightning's classes, which two packages each have a copy of."""
    return has_class(obj, ("lightning.", "pytorch_lightning."), class_name)


def shared_rank() -> int | None:
    """The rank that Lightning's and lightning-utilities' `rank_zero_only` go by, if anything has set it."""
    return getattr(rank_zero_only, "rank", None)


def set_shared_rank(rank: int) -> None:
    """Lightning reads it from the environment at import, which is too early for a forked or spawned rank."""
    vars(rank_zero_only)["rank"] = rank


# LightningModule


def link_module(module: Any, lite: object, device: torch.device | None) -> None:
    """Make `self.fabric`, `self.log` and `self.logger` work. The public setter would store a weak proxy."""
    for layer in module.modules():
        if is_lightnings(layer, "LightningModule"):
            layer._fabric = lite
            vars(layer)["__getstate__"] = partial(_state_without_job, layer)
            if device is not None:  # only `to` updates it, and the sharding engines move a model in other ways
                layer._device = device


def _state_without_job(module: Any) -> dict[str, Any]:
    """A copy or a pickle belongs to no job. Python asks the instance for `__getstate__` before its class."""
    kind: Any = type(module)
    state: dict[str, Any] = dict(kind.__getstate__(module))
    del state["__getstate__"]
    return state | {"_fabric": None, "_fabric_optimizers": []}


def set_optimizers(module: nn.Module, optimizers: list[Any]) -> None:
    """What `self.optimizers()` returns."""
    vars(module)["_fabric_optimizers"] = optimizers


# Loggers. They take a run's id only in their constructor, which comes before the checkpoint that knows it.


class TrackedRun(ABC):
    """The position of one of Lightning's loggers in its tracker's run. It goes into each checkpoint.

    A tracker cannot erase a value. So what a killed job logged after its checkpoint stays, and is left out when the
    resumed job logs it again.
    """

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
        vars(self._logger)["log_metrics"] = self._log_what_is_new  # scripts and LightningModules call it directly too

    def before_launch(self) -> None:  # noqa: B027
        """Called in the process that is about to fork or spawn the ranks."""

    def finish(self, status: str) -> None:  # noqa: B027
        """Called at the job's end, after the logger's own `finalize`."""

    def _log_what_is_new(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        prefix = f"{self._logger._prefix}{self._logger.LOGGER_JOIN_CHAR}" if self._logger._prefix else ""
        new = {}
        for name, value in metrics.items():
            entry = self._stored_as(prefix + name, None if step is None else int(step))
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
