"""What this rank has heard of the others. Statuses travel through the store, which works while the groups are stuck.

If every waiting rank read every status, the store's work would grow with the square of the ranks. So in a large job one
waiting rank, the *leader*, reads them all. The others read only its status, and take over when it leaves or is gone.
"""

import json
import time
from dataclasses import asdict
from typing import NamedTuple

import torch.distributed as dist

from lite.collectives.status import Status

#: Up to this many ranks, each is a leader, so that each gives the cause of a deadlock itself.
SMALL_JOB = 8
_LEADER = "leader"


class News(NamedTuple):
    status: Status
    #: When it arrived, by this process's monotonic clock.
    heard_at: float


class Peers:
    """One thread calls `publish` and `listen`. Any thread may read `news`."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.ranks = [other for other in range(size) if other != rank]
        #: The latest news by rank. It is replaced, never changed, so that a reader needs no lock.
        self.news: dict[int, News] = {}
        #: The ranks whose statuses were read last.
        self.followed = self.ranks
        self.is_small_job = size <= SMALL_JOB
        self.is_leader = self.is_small_job
        #: When all statuses were last read.
        self.heard_all_at = 0.0
        self._store = store
        self._rank = rank
        # A status stays in the store when its rank dies. Only one with a new heartbeat is news.
        self._own_heartbeat = 0
        self._heartbeats: dict[int, int] = {}

    def publish(self, status: Status) -> None:
        self._own_heartbeat += 1
        self._store.set(_key(self._rank), json.dumps([self._own_heartbeat, asdict(status)]))

    def listen(self, stale_after: float, to_all: bool) -> None:
        """Called while this rank waits. `to_all` is for a rank that is about to explain an error."""
        if not self.is_small_job:
            leader = self._find_leader(stale_after)
            self.is_leader = leader == self._rank
            if not (self.is_leader or to_all):
                self.followed = [leader]
                return
        self._read(self.ranks)
        self.followed = self.ranks
        self.heard_all_at = time.monotonic()

    def oldest_news(self) -> float:
        """When the followed rank that has been silent for longest was last heard; 0 if one never was."""
        followed = self.followed  # before the news, which is brought up to date first
        news = self.news
        return min(news[rank].heard_at if rank in news else 0.0 for rank in followed)

    def _find_leader(self, stale_after: float) -> int:
        """Its news is up to date afterwards."""
        leader = self._replace_leader("")
        if leader != self._rank and not self._is_on_watch(leader, stale_after):
            leader = self._replace_leader(str(leader))
            if leader != self._rank:
                self._read([leader])
        return leader

    def _replace_leader(self, expected: str) -> int:
        """This rank becomes the leader if that is still `expected`, or "" for nobody. Returns who it is then."""
        return int(self._store.compare_set(_LEADER, expected, str(self._rank)))

    def _is_on_watch(self, rank: int, stale_after: float) -> bool:
        self._read([rank])
        news = self.news.get(rank)
        return news is not None and news.status.waiting and time.monotonic() - news.heard_at < stale_after

    def _read(self, ranks: list[int]) -> None:
        unheard = [rank for rank in ranks if rank not in self._heartbeats]
        if unheard and not self._store.check([_key(rank) for rank in unheard]):  # reading a missing key would block
            ranks = [rank for rank in ranks if rank in self._heartbeats or self._store.check([_key(rank)])]
        if not ranks:
            return
        news = dict(self.news)
        for rank, entry in zip(ranks, self._store.multi_get([_key(rank) for rank in ranks]), strict=True):
            heartbeat, fields = json.loads(entry)
            if self._heartbeats.get(rank) != heartbeat:
                self._heartbeats[rank] = heartbeat
                news[rank] = News(Status(**fields), time.monotonic())
        self.news = news

    def table(self, own: Status, stale_after: float) -> str:
        """One line for each rank, for an error message."""
        now = time.monotonic()
        known = self.news | {self._rank: News(own, now)}
        table = ""
        for rank in range(len(self.ranks) + 1):
            if rank not in known:
                table += f"\n  rank {rank}: no word from it (it has ended, or the link is down)"
                continue
            status, heard_at = known[rank]
            place = f"{status.call or 'running'} at {status.line}" if status.line else status.call
            table += f"\n  rank {rank}: {place}"
            if status.waiting:
                table += ", waiting"
            if status.host != own.host:
                table += f", on {status.host}"
            if now - heard_at > stale_after:
                table += f" (last heard {now - heard_at:.0f} s ago)"
        return table


def _key(rank: int) -> str:
    return f"status/{rank}"
