"""What the ranks tell each other about where they are, and what follows from it. Nothing here communicates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from lite.errors import CollectiveError

#: How the names of the waits inside an optimizer's step begin. A wait in an engine goes by the method's name.
STEP_CALLS = ("optimizer.step", "step", "the replica check")
_PEER_ENDED = "peer_ended"


class Stage(StrEnum):
    """Meetings that mark a stage in a rank's life. They are recognised by identity, never by their text."""

    #: The rank's own code has ended.
    FINISHED = "finished"


@dataclass(frozen=True)
class Status:
    """Where one rank is."""

    call: str = ""
    line: str = ""
    host: str = ""
    #: How many optimizer steps it has finished.
    steps: int = 0
    #: Whether its own code has ended.
    finished: bool = False
    #: Whether it is in one of Lite's waits, or has a collective that has not ended.
    waiting: bool = False
    #: For how many seconds it has been at this place.
    stood_for: float = 0.0
    #: For each group that it belongs to, how many collectives it has begun. Known only once a wait has lasted.
    begun: dict[str, int] = field(default_factory=dict)
    #: The groups in which it has a collective that has not ended. Known with `begun`.
    waits_on: list[str] = field(default_factory=list)


def deadlocked(statuses: Mapping[int, Status]) -> list[int]:
    """The ranks that can never go on: those that wait for each other in a circle, and those that wait for them.

    A rank waits for another if it is in a collective that the other must join and has not begun.
    """
    stuck = dict(statuses)
    while True:
        fewest_begun: dict[str, int] = {}
        for status in stuck.values():
            for group, count in status.begun.items():
                fewest_begun[group] = min(count, fewest_begun.get(group, count))
        held_up = {
            rank: status
            for rank, status in stuck.items()
            if any(status.begun[group] > fewest_begun[group] for group in status.waits_on)
        }
        if len(held_up) == len(stuck):
            return sorted(held_up)
        stuck = held_up  # the others wait for no rank that is stuck, so they may yet go on


class Progress(NamedTuple):
    """How far a rank has come in its optimizer steps."""

    steps: int
    #: The call that it waits in, or None if it does not wait: then it may yet come to the step that others are in.
    waits_in: str | None

    @property
    def inside_step(self) -> bool:
        return self.waits_in is not None and self.waits_in.startswith(STEP_CALLS)


def explain_skipped_step(progress: Mapping[int, Progress]) -> str:
    """The end of an error message if these ranks have not taken the same steps, or else ""."""
    counts_differ = len({entry.steps for entry in progress.values()}) > 1
    # A rank that waits inside a step has finished as many as one that has skipped it and waits further on.
    inside_step = {entry.inside_step for entry in progress.values() if entry.waits_in is not None}
    if not counts_differ and len(inside_step) < 2:
        return ""
    table = ""
    for rank, entry in sorted(progress.items()):
        table += f"\n  rank {rank}: {entry.steps} optimizer step(s)"
        if entry.inside_step:
            table += f", and is inside step {entry.steps + 1}"
    return (
        f"\nThe ranks have not taken the same steps:{table}\n"
        "One rank has probably skipped an `optimizer.step()`, as after `if loss.isfinite():`. Decide on all ranks "
        "together, as in `if lite.all_reduce(loss.isfinite(), reduce_op='min'):`."
    )


def peer_ended_error(message: str) -> CollectiveError:
    """The error of a rank that waited for one that has finished or is gone."""
    error = CollectiveError(message)
    vars(error)[_PEER_ENDED] = True  # unlike a subclass, this keeps the name that the user sees; it is pickled too
    return error


def caused_by_ended_peer(error: BaseException) -> bool:
    """Whether this error only follows from another rank's end, so that the other rank's error is the better one."""
    return _PEER_ENDED in vars(error)
