"""Cuts a window's samples into batches of like length. It is arithmetic on lengths, with the same result on any rank.

The samples are sorted, longest first, so that each batch is a stretch of them. In a *round* every rank runs one
batch. A round takes as long as its slowest batch plus a fixed cost, and dynamic programming finds the quickest rounds.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

#: At this length attention costs a transformer about as much as all of its linear layers.
_ATTENTION_LENGTH = 4096
#: A large window is planned in about this many parts, each of which stands for one sample on each rank of a team.
_PLANNED_PARTS = 128
_MOST_TEAMS = 16
#: The limits on a batch's work that are tried, as multiples of the lowest. `**` may round differently on another CPU.
_LIMITS = np.cumprod(np.full(400, 1.07))
#: If a typical sample is more work than this, the fixed cost grows with it: the unit may be finer than tokens.
_LARGEST_TYPICAL_WORK = 4096


class Budget(NamedTuple):
    """What a batch may hold, and what it costs whatever it holds. Both are in tokens."""

    max_tokens: float
    fixed_cost: float


class Round(NamedTuple):
    #: This rank's batch, as offsets into the window. It is empty if too few samples were left.
    own: np.ndarray
    #: The number of samples over all ranks.
    total: int


def plan_rounds(lengths: np.ndarray, budget: Budget, rank: int = 0, ranks: int = 1) -> list[Round]:
    """One rank's batches of a window. All ranks get equally many, and about the same work in each round."""
    order = _longest_first(lengths)
    team_size = _team_size(len(lengths), ranks)
    team, member = divmod(rank, team_size)
    longest = lengths[order[::team_size]]
    work = np.append(_work(longest), 0)
    loads = np.zeros(ranks // team_size)
    rounds = []
    for cuts in _quickest_cuts(longest, len(loads), budget):
        # The heaviest batch goes to the team that has had the least so far.
        batch_work = np.diff(cuts) * work[cuts[:-1]]
        batch_of = np.empty(len(loads), dtype=int)
        batch_of[np.argsort(loads, kind="stable")] = np.argsort(-batch_work, kind="stable")
        loads += batch_work[batch_of]
        start, stop = cuts[batch_of[team] : batch_of[team] + 2] * team_size
        rounds.append(Round(order[start + member : stop : team_size], int(cuts[-1] - cuts[0]) * team_size))
    return rounds


def split_further(batches: list[np.ndarray], lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Cut one rank's planned batches where that saves the most padding, until they are `count` or single samples."""
    order = np.concatenate(batches)
    work = _work(lengths[order])
    cuts = [0, *np.cumsum([len(batch) for batch in batches])]
    while len(cuts) <= min(count, len(order)):
        savings = np.full(len(order), -1.0)
        for start, stop in pairwise(cuts):
            places = np.arange(start + 1, stop)
            # Where nothing is saved, the middle of a large batch is best.
            balance = np.minimum(places - start, stop - places) / len(order)
            savings[places] = (work[start] - work[places]) * (stop - places) + balance
        cuts = sorted([*cuts, savings.argmax()])
    return np.split(order, cuts[1:-1])


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    """A stable argsort, several times quicker. Positive floats sort as their bits do, and the index settles ties."""
    bits = lengths.astype(np.float32).view(np.int32).astype(np.int64)
    order: np.ndarray = np.sort((-bits << 32) + np.arange(len(lengths))) & 0xFFFFFFFF
    return order


def _work(lengths: np.ndarray) -> np.ndarray:
    """What a row of each length costs, in tokens."""
    work: np.ndarray = lengths + lengths * lengths / _ATTENTION_LENGTH
    return work


def _team_size(samples: int, ranks: int) -> int:
    """How many ranks take turns in one stretch of the samples. That keeps the planning quick on any number of ranks."""
    common = math.gcd(samples, ranks)
    wanted = max(1, samples // _PLANNED_PARTS, ranks // _MOST_TEAMS)
    return next(size for size in range(wanted, 0, -1) if common % size == 0)


def _quickest_cuts(lengths: np.ndarray, ranks: int, budget: Budget) -> Iterator[np.ndarray]:
    """For each round, the places in the sorted `lengths` where its batches start, and where the last one stops."""
    count = len(lengths)
    work = _work(lengths)
    fixed_cost = budget.fixed_cost * max(1.0, work[count // 2] / _LARGEST_TYPICAL_WORK)
    most_rows = np.clip(np.floor(budget.max_tokens / lengths), 1, count)
    limits = work[-1] * _LIMITS
    limits = limits[: np.searchsorted(limits, (most_rows * work).max()) + 1]

    # These tables have a row for each place where a batch or round can start, and a column for each limit.
    starts = np.arange(count + 1)[:, None]
    rows = np.clip(limits / work[:, None], 1, most_rows[:, None]).astype(int)
    batch_stops = np.minimum(starts + np.vstack([rows, rows[-1]]), count)
    batch_work = (batch_stops - starts) * np.append(work, 0)[:, None]
    round_stops, round_work = _chained(batch_stops, batch_work, ranks)
    # A round leaves a sample for each rank in the next, if it can.
    last_full = count - ranks
    round_stops[(last_full < round_stops) & (round_stops < count) & (starts + ranks <= last_full)] = last_full
    round_work += fixed_cost
    round_work[max(0, last_full + 1) :] += count * (work[0] + fixed_cost)  # so that a filler is the last resort

    time_left = np.zeros(count + 1)
    best_limit = [0] * count
    for start in reversed(range(count)):
        times = round_work[start] + time_left[round_stops[start]]
        best_limit[start] = limit = times.argmin()
        time_left[start] = times[limit]

    start = 0
    while start < count:
        limit = best_limit[start]
        stop = round_stops[start, limit]
        cuts = [start]
        for later_batches in reversed(range(ranks)):
            wanted = min(batch_stops[cuts[-1], limit], stop - later_batches)
            cuts.append(min(max(wanted, cuts[-1] + 1), stop))
        yield np.array(cuts)
        start = stop


def _chained(stops: np.ndarray, work: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where `count` batches in a row stop, and the work of the slowest. It doubles, so it takes log(count) steps."""
    columns = np.arange(stops.shape[1])
    if count == 1:
        return stops.copy(), work.copy()
    first_stops, first_work = _chained(stops, work, count - 1 if count % 2 else count // 2)
    rest_stops, rest_work = (stops, work) if count % 2 else (first_stops, first_work)
    cells = first_stops * len(columns) + columns
    return rest_stops.take(cells), np.maximum(first_work, rest_work.take(cells))
