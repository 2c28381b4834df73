"""The likely reason for a difference, from the marks that the usual mistakes leave."""

import math
from collections.abc import Iterator

from lite.check.comparison import Comparison, Tolerances, identities, rank_pairs, sample_keys, tensor_gaps
from lite.check.records import Counts, Loss, Step, Subject
from lite.integrations.transformers_balancing import PER_ROUND

_SPLIT_TWICE = (
    "the data is split twice. `setup_dataloaders` gives each rank its share, and the script takes only a part of that. "
    "Leave the splitting to Lite."
)
_SUMMED_LOSS = (
    "a summed loss, or one that is divided by a fixed batch size or by the process count. Lite averages over the "
    "ranks, so give `backward` the mean over this rank's batch."
)
_REGROUPED = (
    "a loss or a layer that looks at the whole batch, such as a contrastive loss or BatchNorm, or one that padding "
    "changes. `lengths=` puts other samples together than the loader does. Leave it out, or mask the padding."
)
#: In a batch's counts: no value is padding.
_NO_PADDING = math.inf


def likely_cause(comparison: Comparison, notes: list[str]) -> str:
    """Why a step on several processes differs from the one on one process.

    Args:
        comparison: It has a difference.
        notes: What Lite said during the run on several processes.
    """
    subject = comparison.first_difference
    if subject is Subject.SAMPLES:
        return _cause_in_samples(comparison)
    if subject is Subject.START:
        if comparison.number == 1:
            return "the weights are initialized with numbers that depend on the process count or on the strategy."
        return "between the steps, the script changes the weights in a way that depends on the rank or the count."
    if subject is Subject.SETTINGS:
        return _cause_in_settings(comparison)
    if subject is Subject.LOSS:
        return _cause_in_loss(comparison, notes)
    if subject is Subject.GRADIENTS:
        return _cause_in_gradients(comparison, notes)
    if comparison.gaps[Subject.WEIGHTS].name in comparison.expected.ranks[0].buffers:
        return "a statistic over the local batch is kept in this buffer. Compute it with `lite.all_reduce`."
    if not comparison.actual.ranks[0].gradients:  # only their norm was compared
        return "the gradients have another direction, as with a statistic over the local batch."
    return "the optimizer, or a hook on it, does something that depends on the rank or the process count."


def _is_near(value: float, target: float, tolerance: float = 1e-2) -> bool:
    return math.isclose(value, target, rel_tol=tolerance)


def _has_shorter_epoch(actual: Step, expected: Step) -> bool:
    """Whether a loader has as few batches as a second split would leave."""
    shares = actual.job.data_count
    lengths = zip(actual.ranks[0].loader_lengths, expected.ranks[0].loader_lengths, strict=False)
    same_step_size = actual.sample_count == expected.sample_count
    same_batch_count = len(actual.ranks[0].batches) == len(expected.ranks[0].batches)
    is_shorter = any(length < whole and length <= math.ceil(whole / shares) for length, whole in lengths)
    return same_step_size and same_batch_count and is_shorter


def _cause_in_samples(comparison: Comparison) -> str:
    actual = comparison.actual
    expected = comparison.expected
    shares = actual.job.data_count
    own, other = identities(actual, expected)
    skips_batches = len({len(share.batches) for share in actual.shares}) > 1 and own.total() > other.total()
    if skips_batches or _has_shorter_epoch(actual, expected):
        return _SPLIT_TWICE
    if shares > 1 and len(own) * shares <= own.total() and len(own) < len(other):
        return "all ranks get the same samples. Let `setup_dataloaders` split the data."
    if len(own) < own.total() and len(other) == other.total() and own.keys() == other.keys():
        return "a sampler repeats samples to fill the last batch. Leave the splitting to `setup_dataloaders`."
    if actual.job.processes != shares and own.total() < other.total():
        return (
            f"a batch size or a number of batches that is divided by `world_size`. The {actual.job.processes} ranks "
            f"split the data into only {shares} share(s). Divide by `lite.data_parallel_size`."
        )
    if own.total() != other.total():
        return "how many samples make a step, or an epoch, depends on the process count."
    if sample_keys(actual) == sample_keys(expected):
        return (
            "the same places in the epoch hold other values. The dataset differs between the ranks, as after a random "
            "split without a common seed, or `collate_fn` uses a statistic over the local batch."
        )
    return (
        "the script splits or shuffles the data itself, in a way that depends on the rank or the process count. "
        "Give `setup_dataloaders` the same loader on all ranks, after the same seed."
    )


def _cause_in_settings(comparison: Comparison) -> str:
    gap = comparison.gaps[Subject.SETTINGS]
    job = comparison.actual.job
    if len({rank.settings.get(gap.name) for rank in comparison.actual.ranks}) > 1:
        return (
            "the ranks set it differently, as when a scheduler gets each rank's own loss or is stepped on one rank "
            "only. Give it a value from `lite.all_reduce`, on all ranks."
        )
    factors = [count**power for count in (job.processes, job.data_count) for power in (1, 0.5, -1, -0.5)]
    if any(_is_near(gap.ratio, factor, 1e-3) for factor in factors):
        return (
            "a rate scaled by the process count. Both runs have the same samples in a step, so they need the same "
            "rate. Derive it from the number of samples in a step."
        )
    return "a schedule whose length or pace depends on the process count, or that follows one rank's loss."


def _cause_in_loss(comparison: Comparison, notes: list[str]) -> str:
    actual = comparison.actual
    expected = comparison.expected
    shares = actual.job.data_count
    gap = comparison.gaps[Subject.LOSS]
    closeness = Tolerances.of(actual.job).loss
    rows = sum(share.input_rows for share in actual.shares)
    if 0 < rows < expected.ranks[0].input_rows == expected.sample_count or _has_shorter_epoch(actual, expected):
        return _SPLIT_TWICE
    if shares > 1 and (_is_near(gap.ratio, 1 / shares, closeness) or _is_near(_sum(actual), _sum(expected), closeness)):
        return _SUMMED_LOSS
    if shares > 1 and _is_near(gap.ratio, shares, closeness):
        return "a loss that is multiplied by the process count. Give `backward` the mean over this rank's batch."
    if cause := _counted_tokens(actual, expected, min(closeness, gap.size / 10)):
        return cause
    if actual.ranks[0].has_regrouped:
        return _cause_in_notes(notes) or _REGROUPED
    if len(actual.ranks[0].batches) < len(expected.ranks[0].batches):
        return (
            "a statistic over the local batch, BatchNorm's included, or random numbers in a loop that accumulates "
            "by hand. The script forms a step from more batches on one process. Use `accumulate(loader, samples=...)`."
        )
    return _cause_in_notes(notes) or (
        "a statistic over the local batch, such as a mean, a norm or the other samples in a contrastive loss. Compute "
        "it over `lite.all_concat(..., sync_grads=True)`. If the loss is a mean over anything but samples, as with "
        "class weights, pass `accumulate` that amount as `weight=`."
    )


def _cause_in_gradients(comparison: Comparison, notes: list[str]) -> str:
    shares = comparison.actual.job.data_count
    if shares > 1 and _is_near(comparison.gaps[Subject.GRADIENTS].ratio, 1 / shares):
        if Subject.LOSS not in comparison.gaps:  # the script calls `loss.backward()` itself
            return _SUMMED_LOSS
        return (
            "each rank's gradient covers only its own part of a common loss. Pass `sync_grads=True` to `all_gather` "
            "or `all_concat`. If the script has neither, it scales or clips the gradients by the process count."
        )
    # A new model has nearly the same loss for every token, so a mean over tokens shows only in the gradients.
    if cause := _unevenly_weighted_tokens(comparison.actual.losses):
        return cause
    return _cause_in_notes(notes) or (
        "the gradient does not flow back through an exchange between the ranks (pass `sync_grads=True`), or the script "
        "changes gradients before they are averaged, or by a statistic over the local batch."
    )


def _mean_over_tokens(name: str, padding: float) -> str:
    tokens = f"the size of `{name}`" if padding == _NO_PADDING else f"how many elements of `{name}` are not {padding:g}"
    return (
        f"a mean over tokens without `weight=`. The ranks' batches differ in {tokens}. Pass `accumulate` a "
        "`weight=` that counts them."
    )


def _unevenly_weighted_tokens(losses: list[Loss]) -> str | None:
    """The cause, if a count of tokens differs between losses which were weighted by their samples alone."""
    for name, padding, _ in _ways_to_count(losses) if losses else ():
        counts = [loss.counts[name] for loss in losses]
        holds_sequences = all(count.frequent_values and count.elements > count.rows for count in counts)
        if not holds_sequences or not (padding <= 0 or padding == _NO_PADDING):
            continue
        weights = [loss.weight / count.rows for loss, count in zip(losses, counts, strict=True)]
        lengths = {_tokens(count, padding, 0) / count.rows for count in counts}
        if _is_near(min(weights), max(weights), 1e-6) and len(lengths) > 1:
            return _mean_over_tokens(name, padding)
    return None


def _tokens(counts: Counts, padding: float, shift: int) -> int:
    return counts.elements - counts.frequent_values.get(padding, 0) - shift * counts.rows


def _cause_in_notes(notes: list[str]) -> str | None:
    return next((note for note in notes if note.startswith(("despite `reproducible=True`", PER_ROUND))), None)


def _sum(step: Step) -> float:
    return sum(loss.value for loss in step.losses)


def _counted_tokens(actual: Step, expected: Step, tolerance: float) -> str | None:
    """The cause, if there is a way of counting under which the losses, weighted by their counts, agree."""
    losses = [*actual.losses, *expected.losses]
    for name, padding, shift in _ways_to_count(losses):
        own = _weighted_mean(actual.losses, name, padding, shift)
        other = _weighted_mean(expected.losses, name, padding, shift)
        if _is_near(own, other, tolerance):
            return _mean_over_tokens(name, padding)
    return None


def _ways_to_count(losses: list[Loss]) -> Iterator[tuple[str, float, int]]:
    for name in losses[0].counts:
        if all(name in loss.counts for loss in losses):
            values = {value for loss in losses for value in loss.counts[name].frequent_values}
            for padding in (*sorted(values), _NO_PADDING):
                yield name, padding, 0
                yield name, padding, 1  # a language model predicts all tokens but each row's first


def _weighted_mean(losses: list[Loss], name: str, padding: float, shift: int) -> float:
    tokens = [_tokens(loss.counts[name], padding, shift) for loss in losses]
    weighted = sum(loss.value * count for loss, count in zip(losses, tokens, strict=True))
    return weighted / sum(tokens) if sum(tokens) else math.nan


def lost_in_resume(comparison: Comparison) -> list[str]:
    """What did not come back, judging by the first step in which a resumed run differs from the uninterrupted one."""
    lost = []
    if comparison.differs(Subject.SAMPLES):
        lost.append("the place in the data. Put the loader into `autosave`'s state, and loop by `loader.epoch`.")
    if comparison.differs(Subject.START):
        name = comparison.gaps[Subject.START].name
        lost.append(f"the weights, such as `{name}`. Put the model into `autosave`'s state.")
    if not _same_optimizer_state(comparison):
        optimizer = comparison.actual.ranks[0].optimizer
        lost.append(f"the state of the {optimizer} optimizer. Put it into `autosave`'s state.")
    elif comparison.differs(Subject.SETTINGS):  # an optimizer that is lost takes its settings along
        name = comparison.gaps[Subject.SETTINGS].name
        lost.append(f"what sets `{name}`. Put the scheduler into `autosave`'s state, or count by `saver.steps`.")
    return lost or [
        "something that the script keeps itself, such as a step counter, a running average or a generator of its "
        "own. Put it into `autosave`'s state, and call `saver.step()` last in the loop."
    ]


def _same_optimizer_state(comparison: Comparison) -> bool:
    tolerance = Tolerances.of(comparison.actual.job).gradients
    for rank, own, other in rank_pairs(comparison.actual, comparison.expected):
        gaps = tensor_gaps(own.optimizer_state, other.optimizer_state, tolerance, rank)
        if other.optimizer_state.keys() - own.optimizer_state.keys() or any(gap.is_too_large for gap in gaps):
            return False
    return True
