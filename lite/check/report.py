"""The table, and the sentence about the first difference."""

import math
import textwrap

from lite.check.comparison import Comparison, Gap
from lite.check.records import Subject

_COLUMNS = {
    "loss gap": Subject.LOSS,
    "gradients": Subject.GRADIENTS,
    "settings": Subject.SETTINGS,
    "weights": Subject.WEIGHTS,
}
_WIDTH = 110


def say(text: str) -> None:
    print(textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_long_words=False), flush=True)


def print_table(comparisons: list[Comparison]) -> None:
    """One row for each step, with relative gaps. A star marks those that are too large."""
    if not comparisons:
        return
    rows = [["step", "samples ", "loss ", *(f"{title} " for title in _COLUMNS)]]
    for comparison in comparisons:
        loss = comparison.actual.loss
        samples = comparison.actual.sample_count or "-"
        row = [str(comparison.number), f"{samples}{_star(comparison, Subject.SAMPLES)}"]
        row.append("- " if loss is None else f"{loss:.6g} ")
        for subject in _COLUMNS.values():
            row.append(_cell(comparison.gaps.get(subject)) + _star(comparison, subject))
        rows.append(row)
    widths = [max(map(len, column)) + 1 for column in zip(*rows, strict=True)]
    for row in rows:
        print(" ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), flush=True)


def _star(comparison: Comparison, subject: Subject) -> str:
    return "*" if comparison.differs(subject) else " "


def _cell(gap: Gap | None) -> str:
    if gap is None:
        return "-"
    return f"{gap.size:.0e}" if gap.size else "0"


def describe_difference(comparison: Comparison, actual: str, expected: str) -> str:
    """The step, the subject and the gap, and the tensor that is hit hardest.

    Args:
        comparison: It has a difference.
        actual: Says which run a number is from, as `expected` does for the other.
    """
    subject = comparison.first_difference
    assert subject is not None
    gap = comparison.gaps[subject]
    if subject is Subject.SAMPLES:
        common = round((1 - gap.size) * max(gap.actual, gap.expected))
        detail = f"{gap.actual:.0f} {actual} and {gap.expected:.0f} {expected}, of which {common} are the same"
    elif subject in (Subject.LOSS, Subject.SETTINGS) and not math.isnan(gap.expected):
        name = f"`{gap.name}` is " if gap.name else ""
        detail = f"{name}{gap.actual:.6g} {actual} and {gap.expected:.6g} {expected}, a gap of {_percent(gap)}"
    elif subject is Subject.SETTINGS:
        detail = gap.name
    elif subject is Subject.START:
        detail = f"`{gap.name}` is off by {_percent(gap)} on rank {gap.rank}"
    else:
        detail = _describe_tensor(comparison, subject)
    sentences = [f"Step {comparison.number} differs in the {subject}: {detail}."]
    has_named_gradient = comparison.differs(Subject.GRADIENTS) and comparison.gaps[Subject.GRADIENTS].name
    effect = Subject.GRADIENTS if has_named_gradient else Subject.WEIGHTS
    if effect is not subject and comparison.differs(effect):
        sentences.append(f"As a result, {_describe_tensor(comparison, effect)}.")
    return " ".join(sentences)


def _describe_tensor(comparison: Comparison, subject: Subject) -> str:
    gap = comparison.gaps[subject]
    if subject is Subject.GRADIENTS:
        what = f"the gradient of `{gap.name}`" if gap.name else "their norm"
        return f"{what} is off by {_percent(gap)}"
    is_buffer = gap.name in comparison.expected.ranks[0].buffers
    what = "the buffer" if is_buffer else "the update of"
    return f"{what} `{gap.name}` is off by {_percent(gap)}"


def _percent(gap: Gap) -> str:
    if not math.isfinite(gap.size):
        return "more than can be measured"
    return f"{gap.size:.0%}" if gap.size >= 0.1 else f"{100 * gap.size:.2g}%"
