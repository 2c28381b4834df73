"""How far two runs are apart in one step, and whether rounding can explain it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lite.check.accepted import Accepted
from lite.check.records import Excerpt, Excerpts, RankInfo, RankStep, Step, Subject

#: A gradient this far below the optimizer's typical one may be all rounding, as for a bias before a BatchNorm.
_NOISE = 1e-2
#: Adam scales each element's update to the same size, so one with a small gradient shows its rounding in full.
_SMALL_ELEMENT = 0.1
_ROUNDINGS = 4


class Tolerances(NamedTuple):
    loss: float
    gradients: float
    #: Relative to what the step has changed.
    weights: float
    settings: float

    @classmethod
    def of(cls, job: RankInfo) -> "Tolerances":
        if job.half_precision:
            return cls(loss=2e-2, gradients=0.15, weights=0.5, settings=2e-2)
        if job.device == "cuda":  # convolutions may use TensorFloat-32
            return cls(loss=1e-3, gradients=2e-2, weights=0.1, settings=1e-3)
        return cls(loss=1e-4, gradients=5e-3, weights=5e-2, settings=1e-4)


@dataclass(frozen=True)
class Gap:
    """The largest difference in one subject."""

    #: Relative to the expected value.
    size: float
    tolerance: float
    #: The tensor or the setting.
    name: str = ""
    #: The two numbers, or the norms of the two tensors.
    actual: float = math.nan
    expected: float = math.nan
    rank: int = 0

    @property
    def is_too_large(self) -> bool:
        return self.size > self.tolerance

    @property
    def ratio(self) -> float:
        return self.actual / self.expected if self.expected else math.nan


@dataclass(frozen=True)
class Comparison:
    """One step of a run, against the same step of the run that it should equal."""

    number: int
    actual: Step
    expected: Step
    #: A subject that could not be compared is absent.
    gaps: dict[Subject, Gap]

    def differs(self, subject: Subject) -> bool:
        return subject in self.gaps and self.gaps[subject].is_too_large

    @property
    def first_difference(self) -> Subject | None:
        return next((subject for subject in Subject if self.differs(subject)), None)


def compare(actual: list[Step], expected: list[Step], accepted: Accepted, first_number: int = 1) -> list[Comparison]:
    """The steps that both runs have, up to the first one that differs."""
    comparisons = []
    for number, (step, expected_step) in enumerate(zip(actual, expected, strict=False), first_number):
        comparisons.append(Comparison(number, step, expected_step, _gaps(step, expected_step, accepted)))
        if comparisons[-1].first_difference is not None:
            break
    return comparisons


def _gaps(actual: Step, expected: Step, accepted: Accepted) -> dict[Subject, Gap]:
    tolerances = Tolerances.of(actual.job)
    found: dict[Subject, list[Gap]] = {subject: [] for subject in Subject}
    found[Subject.SAMPLES] += _sample_gaps(actual, expected)
    for rank, own, other in rank_pairs(actual, expected):
        found[Subject.START] += tensor_gaps(own.weights_before, other.weights_before, tolerances.loss, rank)
        found[Subject.SETTINGS] += _setting_gaps(own, other, tolerances.settings, rank)
        found[Subject.GRADIENTS] += _gradient_gaps(own, other, tolerances.gradients, rank)
        found[Subject.WEIGHTS] += _update_gaps(own, other, tolerances.weights, rank)
        found[Subject.WEIGHTS] += tensor_gaps(own.buffers, other.buffers, tolerances.gradients, rank)
    gradients_agree = bool(found[Subject.GRADIENTS]) and not any(gap.is_too_large for gap in found[Subject.GRADIENTS])
    found[Subject.LOSS] += _loss_gaps(actual, expected, tolerances.loss, gradients_agree)
    for subject, gaps in found.items():
        gaps[:] = [gap for gap in gaps if not (gap.is_too_large and accepted.covers(subject, gap.name))]
        if subject in accepted.not_compared:
            gaps.clear()
    return {subject: max(gaps, key=_severity) for subject, gaps in found.items() if gaps}


def _severity(gap: Gap) -> float:
    return gap.size / (gap.tolerance or 1)


def rank_pairs(actual: Step, expected: Step) -> Iterator[tuple[int, RankStep, RankStep]]:
    """Each rank with its own counterpart, or with the only process."""
    for rank, own in enumerate(actual.ranks):
        yield rank, own, expected.ranks[rank % len(expected.ranks)]


# Samples


def identities(actual: Step, expected: Step) -> tuple[Counter[int], Counter[int]]:
    """What stands for each sample of the two steps: its values, unless the batches were padded differently."""
    forms = {batch.form for batch in actual.batches}
    same_forms = forms == {batch.form for batch in expected.batches}
    loaders = max(1, len(actual.ranks[0].loader_lengths))
    if None in forms or not same_forms or len(forms) > loaders:
        return sample_keys(actual), sample_keys(expected)
    return _checksums(actual), _checksums(expected)


def sample_keys(step: Step) -> Counter[int]:
    return Counter(key for batch in step.batches for key in batch.keys)


def _checksums(step: Step) -> Counter[int]:
    return Counter(checksum for batch in step.batches for checksum in batch.checksums)


def _sample_gaps(actual: Step, expected: Step) -> Iterator[Gap]:
    own, other = identities(actual, expected)
    if own or other:
        total = max(own.total(), other.total())
        yield Gap(1 - (own & other).total() / total, 0.0, actual=own.total(), expected=other.total())


# Numbers


def _relative(difference: float, scale: float) -> float:
    if difference == 0:
        return 0.0
    return difference / scale if scale and math.isfinite(difference) else math.inf


def _number_gap(actual: float, expected: float, scale: float) -> float:
    if actual == expected or not (math.isfinite(actual) or math.isfinite(expected)):
        return 0.0
    return _relative(abs(actual - expected), scale)


def _setting_gaps(own: RankStep, other: RankStep, tolerance: float, rank: int) -> Iterator[Gap]:
    if own.optimizer != other.optimizer:
        yield Gap(math.inf, tolerance, f"the optimizer ({own.optimizer} against {other.optimizer})", rank=rank)
    for name, value in own.settings.items():
        if name in other.settings:  # an engine may add settings of its own
            expected = other.settings[name]
            yield Gap(_number_gap(value, expected, abs(expected)), tolerance, name, value, expected, rank)


def _loss_gaps(actual: Step, expected: Step, tolerance: float, gradients_agree: bool) -> Iterator[Gap]:
    loss = actual.loss
    if loss is None or expected.loss is None:
        return
    if gradients_agree and math.isclose(loss, expected.loss * actual.job.data_count, rel_tol=tolerance):
        loss /= actual.job.data_count  # the script makes up for an `all_gather` through which no gradient flows back
    # Terms may cancel, and a loss near zero keeps the rounding errors of the outputs.
    terms = sum(abs(term.value * term.weight) for term in actual.losses) / actual.job.data_count
    scale = max(abs(expected.loss), max(terms, 1e-2) if gradients_agree else 0.0)
    yield Gap(_number_gap(loss, expected.loss, scale), tolerance, "", loss, expected.loss)


# Tensors


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.abs(values) ** 2))) if len(values) else 0.0


def _at(excerpt: Excerpt, slots: np.ndarray) -> np.ndarray:
    """The values in these slots, with NaN for those that the excerpt lacks."""
    by_slot = np.full(max(slots.max(initial=0), excerpt.slots.max(initial=0)) + 1, np.nan, excerpt.values.dtype)
    by_slot[excerpt.slots] = excerpt.values
    values: np.ndarray = by_slot[slots]
    return values


def _differences(own: Excerpt, other: Excerpt) -> np.ndarray:
    """For each of `own`'s elements, by how much it is off, beyond its dtype's rounding."""
    if own.shape != other.shape:
        return np.full(len(own.values), np.inf)
    expected = _at(other, own.slots)
    with np.errstate(invalid="ignore"):
        excess = np.abs(own.values - expected) - _ROUNDINGS * max(own.epsilon, other.epsilon) * np.abs(expected)
    both_spoiled = ~np.isfinite(own.values) & ~np.isfinite(expected)
    return np.where(both_spoiled, 0.0, np.maximum(np.nan_to_num(excess, nan=np.inf, posinf=np.inf), 0.0))


def _in_both(own: Excerpts, other: Excerpts) -> Iterator[tuple[str, Excerpt, Excerpt]]:
    return ((name, excerpt, other[name]) for name, excerpt in own.items() if name in other)


def _finite_rms(excerpt: Excerpt) -> float:
    return _rms(excerpt.values[np.isfinite(excerpt.values)])


def tensor_gaps(own: Excerpts, other: Excerpts, tolerance: float, rank: int) -> Iterator[Gap]:
    for name, excerpt, expected in _in_both(own, other):
        scale = max(_finite_rms(expected), 1e-4)  # the running mean of normalized inputs is all rounding
        yield Gap(_relative(_rms(_differences(excerpt, expected)), scale), tolerance, name, rank=rank)


def _noise_level(record: RankStep) -> float:
    sizes = [_finite_rms(excerpt) for excerpt in record.gradients.values()]
    return _NOISE * _rms(np.array(sizes))


def _gradient_gaps(own: RankStep, other: RankStep, tolerance: float, rank: int) -> Iterator[Gap]:
    if own.gradient_norm is None or other.gradient_norm is None:
        return
    norms = (own.gradient_norm, other.gradient_norm)
    if not all(map(math.isfinite, norms)):  # under fp16, the step is skipped
        return
    noise = _noise_level(other)
    by_tensor = []
    for name, excerpt, expected in _in_both(own.gradients, other.gradients):
        size = _relative(_rms(_differences(excerpt, expected)), max(_finite_rms(expected), noise))
        by_tensor.append(Gap(size, tolerance, name, *norms, rank))
    yield from by_tensor
    if not any(gap.is_too_large for gap in by_tensor):
        yield Gap(_number_gap(*norms, other.gradient_norm), tolerance, "", *norms, rank)


def _update_gaps(own: RankStep, other: RankStep, tolerance: float, rank: int) -> Iterator[Gap]:
    noise = _noise_level(other)
    for name, excerpt, expected in _in_both(own.weights, other.weights):
        differences = _differences(excerpt, expected)
        gradient = other.gradients.get(name)
        if gradient is not None and gradient.shape == excerpt.shape:
            limit = max(_SMALL_ELEMENT * _finite_rms(gradient), noise)
            differences = np.where(np.abs(_at(gradient, excerpt.slots)) < limit, 0.0, differences)
        before = other.weights_before.get(name)
        if before is None or before.shape != expected.shape:  # the optimizer is not set up
            scale = _finite_rms(expected)
        else:
            scale = _rms(np.nan_to_num(expected.values - _at(before, expected.slots))) or _finite_rms(expected) * 1e-4
        yield Gap(_relative(_rms(differences), scale), tolerance, name, rank=rank)
