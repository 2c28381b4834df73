"""Catches ranks that drift apart, whatever the cause, by comparing what should be the same on all of them."""

import hashlib
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lite.adapters.tensors import never_compiled
from lite.errors import CollectiveError
from lite.handles import group_settings
from lite.runtime.job import Job
from lite.train.fingerprints import Fingerprint, fingerprints
from lite.train.setups import Setups

CALL = "the replica check"
_FIRST_STEPS = 4
_LONGEST_INTERVAL = 256
_SETTING_TOLERANCE = 1e-6
_TURN_OFF = "If the ranks are meant to differ, pass `check_replicas=False`."


class Moment(Enum):
    """When a comparison takes place, in the words of its error."""

    STEP = "after step {steps}"
    SAVE = "at a save after step {steps}"
    END = "at the end of the job, after step {steps}"


@dataclass
class Report:
    """What one rank says about itself. Models and optimizers go by the order in which they were set up."""

    steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    weights: dict[int, dict[str, Fingerprint]] = field(default_factory=dict)
    #: For each model, how often the script has loaded or rewritten it since its last step.
    rewrites: dict[int, int] = field(default_factory=dict)

    def digest(self) -> bytes:
        """Equal for ranks that agree to the last bit, which is the usual case and needs no more than this."""
        return hashlib.sha256(repr(self).encode()).digest()[:16]

    def names(self) -> tuple[Any, ...]:
        """What it reports on. A pipeline's stages, for one, have different weights."""
        return self.settings.keys(), {number: weights.keys() for number, weights in self.weights.items()}


class ReplicaCheck:
    """Counts the optimizer steps, and compares the ranks after the first few and then at growing intervals."""

    def __init__(self, job: Job, setups: Setups, synchronous: bool) -> None:
        self._job = job
        self._setups = setups
        self.enabled = synchronous and job.check_replicas and job.cluster.world_size > 1
        self.steps = 0
        self._steps_at_start = 0
        self._next_check = 1

    def start_afresh(self) -> None:
        """Check the next steps closely. A new model or optimizer brings new chances for a mistake."""
        self._steps_at_start = self.steps
        self._next_check = self.steps + 1

    def after_step(self, optimizer: Optimizer) -> None:
        """Between checks this only counts, so it neither waits for the device nor for another rank."""
        if self.enabled and self.steps + 1 >= self._next_check:
            taken = self.steps + 1 - self._steps_at_start
            interval = 1 if taken < _FIRST_STEPS else min(taken, _LONGEST_INTERVAL)
            self._next_check = self.steps + 1 + interval
            self.compare(self.report(self.steps + 1, optimizer), Moment.STEP)
        self.steps += 1
        watchdog = self._job.channel.watchdog
        if watchdog is not None:
            watchdog.tracker.steps = self.steps

    @never_compiled
    def report(self, steps: int, stepped: Optimizer | None = None) -> Report:
        """This rank's side of a comparison. `stepped` may be an optimizer that is not set up."""
        report = Report(steps)
        optimizers = {str(number): handle.optimizer for number, handle in self._setups.optimizers.numbered().items()}
        if stepped is not None and self._setups.find_optimizer(stepped) is None:
            optimizers["not set up"] = stepped
        for number, optimizer in optimizers.items():
            report.settings.update(_settings(optimizer, number))
        for model_number, model in self._setups.models.numbered().items():
            record = self._setups.record(model)
            # A model that no optimizer trains, such as a moving average, may well be kept up on one rank only.
            if record.trained:
                report.weights[model_number] = fingerprints(model.replicated_weights())
                report.rewrites[model_number] = record.rewrites
        return report

    @never_compiled
    def compare(self, report: Report, moment: Moment, call: str = CALL) -> None:
        """Raise on all ranks if they differ. `call` names the first collective, in which a rank may have to wait."""
        channel = self._job.channel
        digests = channel.meet(call, report.digest())
        if len(set(digests)) == 1 or None in digests:  # None is from a rank that has left the job after an error
            return
        # Machines may round differently at every check. That takes one report to find out, not all ranks'.
        first = channel.broadcast(CALL, report)
        is_like_first = report.names() == first.names() and not self._problem([first, report], Moment.STEP)
        if channel.reduce(CALL, is_like_first, operator.and_):
            return
        reports: list[Report] = channel.meet(CALL, report)
        problem = self._problem(reports, moment)
        if problem:
            when = moment.value.format(steps=max(other.steps for other in reports))
            raise CollectiveError(f"The ranks have drifted apart, as seen {when}. {problem} {_TURN_OFF}")

    def _problem(self, reports: list[Report], moment: Moment) -> str:
        """The first difference beyond rounding, or an empty string."""
        if len({report.steps for report in reports}) > 1:
            table = _table({rank: f"{report.steps} steps" for rank, report in enumerate(reports)})
            return (
                f"They have taken different numbers of optimizer steps:{table}\nThe usual cause is a step that one "
                "rank skipped, as after `if loss.isfinite()`. Decide on all ranks together, for instance with "
                "`all_reduce`."
            )
        for name, values in _columns([report.settings for report in reports]):
            first, *others = values.values()
            if not all(_same_setting(first, other) for other in others):
                return (
                    f"They differ in {name}:{_table(values)}\nThe usual cause is a scheduler that steps on each rank's "
                    "own loss, or on some ranks only. Reduce the metric first, as in "
                    "`scheduler.step(lite.all_reduce(loss))`, and step on every rank."
                )
        for number, by_rank in _columns([report.weights for report in reports]):
            for name, values in _columns([report.weights.get(number, {}) for report in reports]):
                first, *others = values.values()
                if all(first.matches(other) for other in others):
                    continue
                rewritten_by_some = len({reports[rank].rewrites[number] for rank in by_rank}) > 1
                if rewritten_by_some and moment is not Moment.STEP:
                    # As when rank 0 loads the best weights to evaluate them. Nothing has been trained on them.
                    self._job.say_once("some ranks changed a model after its last step. A save keeps rank 0's weights.")
                    break
                return (
                    f"They differ in the weight `{name}`:{_table(values)}\nThe usual causes are a change to weights or "
                    "gradients on some ranks only, or one that uses a rank's own batch or random numbers, and a "
                    "skipped step. Make the same change on every rank."
                )
        return ""


def _settings(optimizer: Optimizer, number: str) -> Iterator[tuple[str, Any]]:
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group_settings(group).items():
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.item()
            if _is_plain(value):
                yield f"`{key}` of parameter group {index} of {type(optimizer).__name__} (optimizer {number})", value


def _is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(_is_plain(item) for item in value)
    return value is None or isinstance(value, Real)  # text is a label, which may well name the rank


def _same_setting(one: Any, other: Any) -> bool:
    if isinstance(one, (tuple, list)) and isinstance(other, (tuple, list)):
        return len(one) == len(other) and all(map(_same_setting, one, other))
    if isinstance(one, Real) and isinstance(other, Real):
        return math.isclose(one, other, rel_tol=_SETTING_TOLERANCE) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)


def _columns(rows: list[Mapping[Any, Any]]) -> Iterator[tuple[Any, dict[int, Any]]]:
    """Each key with its values by rank. A rank may lack one, for instance if it has freed a model already."""
    for key in dict.fromkeys(key for row in rows for key in row):
        yield key, {rank: row[key] for rank, row in enumerate(rows) if key in row}


def _table(values: dict[int, Any]) -> str:
    return "".join(f"\n  rank {rank}: {value}" for rank, value in values.items())
