"""Where the training thread is and what it waits for, by its stack, Lite's own marks and torch's flight recorder."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist

from lite.adapters.distributed import (
    Count,
    frame_of_thread,
    group_counts,
    is_making_group,
    own_group_names,
    own_groups,
    recent_collectives,
)
from lite.collectives.stack import library_call, user_line
from lite.collectives.status import Stage, Status


class _Wait(NamedTuple):
    """One of Lite's own waits."""

    call: str
    #: The name of the shared memory, or of a group's meetings, that it is for. The recorder knows neither.
    unrecorded: str | None


class _Position(NamedTuple):
    """While this stays the same, the training thread stands still."""

    place: object
    counts: dict[str, Count]
    steps: int


def _meetings(group_name: str) -> str:
    """A group's meetings count as a group of their own, so a rank in one is seen not to be in another collective."""
    return f"meetings {group_name}"


class WaitTracker:
    """The status of the thread that makes it. That thread marks its waits, and another one calls `look`.

    Args:
        ended_groups: The keys in `group_counts` that earlier jobs have left.
    """

    def __init__(self, ended_groups: set[str]) -> None:
        #: How many optimizer steps this rank has finished. Training counts them, for the reports.
        self.steps = 0

        # The training thread writes these.
        self._thread_id = threading.get_ident()
        self._wait: _Wait | None = None
        self._waits_begun = 0
        self._unrecorded_begun: dict[str, int] = {}
        #: By the recorder's name of a group, how many of its collectives were meetings.
        self._recorded_meetings: dict[str, int] = {}
        self._ignored_groups = ended_groups

        # The watching thread writes these.
        self._position = _Position(None, {}, 0)
        self.status = Status(host=os.uname().nodename)
        self.moved_at = time.monotonic()
        self._confirmed_at = 0.0
        #: For each group, the count up to which every collective is known to have ended.
        self._known_ended: dict[str, int] = {}

    # For the training thread

    @contextmanager
    def waiting(
        self, call: str, memory: str | None = None, meeting_in: dist.ProcessGroup | None = None
    ) -> Iterator[None]:
        """Mark one of Lite's own waits, in which the caller polls the watchdog's `check`.

        Args:
            call: The name of the call.
            memory: For a wait on shared memory, its name from `add_memory`.
            meeting_in: For a wait that follows `begin_meeting`, the group.
        """
        self._waits_begun += 1
        if memory is not None:
            self._unrecorded_begun[memory] += 1
        self._wait = _Wait(call, memory if meeting_in is None else _meetings(meeting_in.group_name))
        try:
            yield
        finally:
            self._wait = None

    def add_memory(self, name: str) -> None:
        """This rank shares memory with those that give the same name. It counts as a group, whose waits they mark."""
        self._unrecorded_begun = self._unrecorded_begun | {name: 0}

    def begin_meeting(self, group: dist.ProcessGroup, backend: str | None = None) -> None:
        """Count a meeting. From now on, nobody waits for this rank in it.

        Args:
            group: Its ranks.
            backend: If it is one of the group's collectives, the backend that records it.
        """
        if backend is not None:
            recorded = f"{backend} {group.group_name}"
            self._recorded_meetings[recorded] = self._recorded_meetings.get(recorded, 0) + 1
        name = _meetings(group.group_name)
        self._unrecorded_begun = self._unrecorded_begun | {name: self._unrecorded_begun.get(name, 0) + 1}

    def ignore(self, group: dist.ProcessGroup) -> None:
        """Waits on this new group are a background thread's, not the training loop's. All its ranks call this."""
        known = set(group_counts())
        dist.barrier(group)  # the recorder lists a group from its first collective on, by a number of its own
        self._ignored_groups = self._ignored_groups | (set(group_counts()) - known)

    # For any thread

    @property
    def in_own_wait(self) -> bool:
        """Whether the training thread is in one of Lite's waits just now."""
        return self._wait is not None

    def describe(self, waiting: bool) -> Status:
        """Where the training thread is just now, without the recorder's entries."""
        frame = frame_of_thread(self._thread_id)
        wait = self._wait
        call = library_call(frame) if wait is None else wait.call
        finished = call is Stage.FINISHED
        return Status(call, user_line(frame), self.status.host, self.steps, finished=finished, waiting=waiting)

    # For the watching thread

    def look(self, confirm_every: float) -> None:
        """Bring the status up to date. During a wait, read the recorder's entries every `confirm_every` seconds."""
        now = time.monotonic()
        position = self._read_position()
        waiting = self._waits_unrecorded() or bool(self._pending_groups(position))
        if position != self._position or waiting != self.status.waiting:
            self._position = position
            self.moved_at = now
            self.status = self.describe(waiting)
            return
        self.status = replace(self.status, stood_for=now - self.moved_at)
        if waiting and now - max(self.moved_at, self._confirmed_at) >= confirm_every:
            self._confirmed_at = now
            confirmed = self._confirmed(self.status)
            # Reading takes a while. Entries from before a move and a wait from after it could look like a deadlock.
            if self._read_position() == position:
                self.status = confirmed

    def _waits_unrecorded(self) -> bool:
        return self._wait is not None or is_making_group(frame_of_thread(self._thread_id))

    def _read_position(self) -> _Position:
        place: object = None
        if self._wait is not None:
            place = self._waits_begun  # Lite's waits poll, so their frames move
        else:
            frame = frame_of_thread(self._thread_id)
            if frame is not None:
                place = (id(frame), frame.f_lasti)
        counts = {}
        if place == self._position.place:  # only then is the recorder safe to read
            counts = {group: count for group, count in group_counts().items() if group not in self._ignored_groups}
        return _Position(place, counts, self.steps)

    def _pending_groups(self, position: _Position) -> list[str]:
        """The groups in which, by the recorder's counts, a collective may be running."""
        return [
            group
            for group, count in position.counts.items()
            if count.begun > max(count.last_ended, self._known_ended.get(group, 0))
        ]

    def _confirmed(self, status: Status) -> Status:
        """The status with the groups that it waits on. The counts can lag for good, but the entries are exact."""
        records = [record for record in recent_collectives() if record.local_group not in self._ignored_groups]
        running = [record for record in records if not record.ended]
        busy_groups = {record.local_group for record in running}
        for group in self._pending_groups(self._position):
            if group not in busy_groups:
                self._known_ended[group] = self._position.counts[group].begun

        begun = dict.fromkeys([*own_groups(), *map(_meetings, own_group_names())], 0) | self._unrecorded_begun
        for record in records:
            begun[record.group] = record.number - self._recorded_meetings.get(record.group, 0)
        waits_on = {record.group for record in running}
        wait = self._wait
        if wait is not None and wait.unrecorded is not None:
            waits_on.add(wait.unrecorded)
        return replace(
            status, waiting=self._waits_unrecorded() or bool(running), begun=begun, waits_on=sorted(waits_on)
        )
