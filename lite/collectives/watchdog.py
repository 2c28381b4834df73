"""Notices that a rank is waiting, says where every rank is, and ends a job that cannot go on.

One background thread keeps the `WaitTracker` up to date and judges them. Another exchanges them with the other ranks.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from lite.collectives.peers import Peers
from lite.collectives.status import Progress, Stage, Status, deadlocked, explain_skipped_step, peer_ended_error
from lite.collectives.wait_tracker import WaitTracker
from lite.errors import CollectiveError

FINISHED = Stage.FINISHED
#: Tests set this environment variable to a factor for all of `Clocks`. It is not for users.
CLOCK_SCALE = "_LITE_CLOCK_SCALE"
#: How long an error in a large job waits for the statuses that its report shows.
_NEWS_SECONDS = 3.0


@dataclass(frozen=True)
class Clocks:
    """The watchdog's times, in seconds. The job's `timeout` is not among them."""

    #: Between two looks at the training thread, and between two checks for a verdict in one of Lite's waits.
    tick: float = 0.25
    #: Between two exchanges of statuses.
    heartbeat: float = 0.5
    #: Between two readings of the recorder's entries during a wait.
    confirm_every: float = 2.0
    #: News older than this may no longer be true.
    stale_after: float = 3.0
    #: How long a rank waits before it looks for a deadlock.
    deadlock_after: float = 4.0
    #: How long a rank waits before it prints where the ranks are.
    report_after: float = 60.0

    @classmethod
    def from_environment(cls) -> "Clocks":
        scale = float(os.environ.get(CLOCK_SCALE, "1"))
        return cls(**{name: seconds * scale for name, seconds in vars(cls()).items()})


def group_timeout(timeout: float) -> timedelta:
    """For a process group. It ends later than the watchdog's, whose report is the better one."""
    return timedelta(seconds=timeout + 10)


class Watchdog:
    """Watches the thread that makes it, until `stop`.

    Args:
        store: Where the ranks leave their statuses. It needs a connection that nothing else blocks.
        rank: This rank.
        size: The number of ranks.
        timeout: How long this rank may wait, in seconds.
        abort: Ends the process with an error. It is called, from another thread, for a wait inside an engine.
        ended_groups: The keys in `group_counts` that earlier jobs have left.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: float,
        abort: Callable[[BaseException], None],
        ended_groups: set[str],
    ) -> None:
        self.rank = rank
        self.timeout = timeout
        self.abort = abort
        self.clocks = Clocks.from_environment()
        #: Why the job cannot go on, once that is certain.
        self.verdict: CollectiveError | None = None
        #: Whether the ranks run loops of their own, and one that has finished goes on serving the others.
        self.serves = False
        self.tracker = WaitTracker(ended_groups)
        self._reported_at = 0.0

        #: A rank that is known to be gone.
        self._lost_rank: str | None = None
        #: Set while an error waits for every rank's status.
        self._needs_all_news = threading.Event()

        self._peers = Peers(store, rank, size)
        self._stopped = threading.Event()
        # The store blocks when a link is cut, so the clock has a thread of its own.
        self._threads = [
            threading.Thread(target=target, name="lite-watchdog", daemon=True) for target in (self._watch, self._talk)
        ]
        for thread in self._threads:
            thread.start()
        _running.add(self)

    # For the training thread

    def check(self) -> None:
        """Raise the verdict, if there is one."""
        if self.verdict is not None:
            self._stopped.set()
            raise self.verdict

    def lost_peer(self, call: str) -> CollectiveError:
        """The error for a connection that broke during `call`."""
        if self.verdict is not None:
            return self.verdict
        own = self.tracker.describe(waiting=True)
        self._hear_from_all()
        message = self._explain(
            own,
            f"Rank {self.rank} lost the connection to another rank in `{call}`",
            "That rank has ended or cannot be reached; its own output gives the cause.",
        )
        return peer_ended_error(message)

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(2)
        _running.discard(self)

    # For any thread

    def note_lost_rank(self, name: str) -> None:
        """From now on no wait can be expected to end. A script that does not wait may still finish its own work."""
        self._lost_rank = name

    # Judging a wait

    def _watch(self) -> None:
        while not self._stopped.wait(self.clocks.tick):
            self.tracker.look(min(self.clocks.confirm_every, self.timeout / 4))
            status = self.tracker.status
            if status.waiting:
                self._judge(status)

    def _judge(self, own: Status) -> None:
        # A rank that has finished waits for as long as the others are alive: they may have work of their own.
        patient = own.finished and self._all_alive()
        if own.stood_for >= self._longest_wait() and own.begun and not patient:
            finding = f"Rank {self.rank} has waited {self.timeout:g} s, which is the `timeout`"
            advice = "Every rank must run the same steps. If one is merely slow, raise `timeout`."
            self._end(own, finding, advice)
        elif own.stood_for >= self.clocks.deadlock_after and own.begun and self._lost_rank is not None:
            finding = f"{self._lost_rank} has ended or cannot be reached, and rank {self.rank} waits in vain"
            self._end(own, finding, "Its own output gives the cause.")
        elif own.stood_for >= self.clocks.deadlock_after and self._deadlocked(own):
            finding = "The ranks wait for each other in different calls"
            advice = (
                "Every rank must run the same steps, and one may use a sharded model alone only inside "
                "`whole_weights`. Look for a `backward` or a batch that one rank skips."
            )
            self._end(own, finding, advice)
        elif own.stood_for >= self.clocks.report_after and not (patient and self.serves):
            self._report_once(own)

    def _longest_wait(self) -> float:
        return self.timeout - 3 * self.clocks.tick  # a wait's start and end are seen late

    def _all_alive(self) -> bool:
        silent_for = time.monotonic() - max(self._peers.oldest_news(), self.tracker.moved_at)
        return silent_for < self._longest_wait()

    def _deadlocked(self, own: Status) -> bool:
        now = time.monotonic()
        # A peer's status is up to two heartbeats old, and it should reach the same verdict at the same time.
        long_enough = self.clocks.deadlock_after - 2 * self.clocks.heartbeat
        stuck = {self.rank: own}
        for rank, (status, heard_at) in self._peers.news.items():
            if status.stood_for >= long_enough and now - heard_at < self.clocks.stale_after:
                stuck[rank] = status
        return bool(deadlocked(stuck))

    def _report_once(self, own: Status) -> None:
        """Of the leaders, the first prints."""
        if self._reported_at > self.tracker.moved_at:
            return
        self._reported_at = time.monotonic()
        peers = self._peers
        earlier_one_waits = any(rank < self.rank and news.status.waiting for rank, news in peers.news.items())
        if peers.is_leader and not (peers.is_small_job and earlier_one_waits):
            table = self._peers.table(own, self.clocks.stale_after)
            print(f"Lite: rank {self.rank} has waited {own.stood_for:.0f} s:{table}", file=sys.stderr)

    def _explain(self, own: Status, finding: str, advice: str) -> str:
        message = f"{finding}:{self._peers.table(own, self.clocks.stale_after)}\n{advice}"
        if self.serves:
            return message
        statuses = {self.rank: own}
        for rank, (status, heard_at) in self._peers.news.items():
            # The last status of a rank that died at full speed is behind, and says nothing about skipped steps.
            stood_still = status.stood_for >= self.clocks.heartbeat
            if stood_still and heard_at > self.tracker.moved_at + 2 * self.clocks.heartbeat:
                statuses[rank] = status
        progress = {
            rank: Progress(status.steps, status.call if status.waiting else None) for rank, status in statuses.items()
        }
        return message + explain_skipped_step(progress)

    def _end(self, own: Status, finding: str, advice: str) -> None:
        self._hear_from_all()
        message = self._explain(own, finding, advice)
        one_has_finished = own.finished or any(news.status.finished for news in self._peers.news.values())
        verdict = peer_ended_error(message) if one_has_finished or self._lost_rank else CollectiveError(message)
        self.verdict = verdict
        # In one of Lite's waits the training thread raises the verdict. An engine's wait cannot be interrupted.
        time_to_raise = 1.0 if self.tracker.in_own_wait else 0.0
        if not self._stopped.wait(time_to_raise):
            self._stopped.set()
            self.abort(verdict)

    # Talking to the other ranks

    def _hear_from_all(self) -> None:
        """Before an error, have the other thread read all statuses. It may never, if the store's host is gone."""
        if self._peers.is_small_job:
            return
        since = time.monotonic()
        self._needs_all_news.set()
        while self._peers.heard_all_at < since and time.monotonic() - since < _NEWS_SECONDS:
            if not self._threads[-1].is_alive():
                break
            time.sleep(self.clocks.tick / 10)
        self._needs_all_news.clear()

    def _talk(self) -> None:
        while not self._stopped.wait(self.clocks.heartbeat):
            status = self.tracker.status
            try:
                self._peers.publish(status)
                explains = self._needs_all_news.is_set()
                if explains or (status.waiting and time.monotonic() - self.tracker.moved_at > self.clocks.tick):
                    self._peers.listen(self.clocks.stale_after, to_all=explains)
            except RuntimeError:
                return  # the store's host is gone; the report says how old its news is


_running: set[Watchdog] = set()


def stop_watchdogs() -> None:
    """After a failure nobody else does. A thread that is inside torch when Python shuts down aborts the process."""
    for watchdog in list(_running):
        watchdog.stop()
