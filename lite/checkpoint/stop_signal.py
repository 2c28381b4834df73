"""Hearing a stop signal, and the ranks' agreement on when to act on it."""

import os
import signal
import threading
import time
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch

from lite.runtime.job import Job
from lite.runtime.processes import STOP_SIGNALS

#: Seconds. Beside a longer step, waiting for the other ranks' answer costs nothing.
_SLOW_STEP = 0.05
#: Seconds that a rank waits for the others between two batches, beyond the time of two batches.
_PATIENCE = 0.5
#: After so many waits in vain, the others are evidently not in an evaluation.
_MOST_WAITS = 4
#: Each rank reads the store at most once in this time, times the number of ranks.
_SECONDS_PER_READ = 0.001


class _Vote(NamedTuple):
    """What a rank tells the others at each step."""

    #: The number of the stop signal that it has received, or 0.
    signal: int
    had_slow_step: bool


class StopSignal:
    """Takes over SIGTERM and SIGUSR1 until the job ends. Each method returns the signal to stop on now, or 0."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._channel = job.loop_channel
        #: The first signal that this rank has heard of.
        self._number = 0
        #: Waits for the votes that the last step sent.
        self._collect_votes: Callable[[], list[_Vote]] | None = None
        self._last_step = time.monotonic()
        self._key = self._channel.broadcast("autosave", f"lite/stop/{uuid.uuid4().hex}")
        self._last_read = 0.0
        #: Since the last step: the barriers between batches that are over, and those at which this rank gave up.
        self._barriers = 0
        self._waits_in_vain = 0
        if threading.current_thread() is not threading.main_thread():
            warnings.warn("`autosave` cannot save on a signal outside the main thread.", stacklevel=4)
            return
        for number in STOP_SIGNALS:
            previous_handler = signal.signal(number, self._acknowledge) or signal.SIG_DFL
            job.cleanup.callback(signal.signal, number, previous_handler)

    def _acknowledge(self, number: int, frame: object) -> None:
        if self._number:
            return
        self._number = number
        rank = self._job.cluster.global_rank
        line = f"Lite: rank {rank} got {signal.Signals(number).name}. The job will save and stop.\n"
        with suppress(OSError):
            os.write(2, line.encode())  # the signal may have come in the middle of a `print`

    def now(self) -> int:
        """All ranks call this together."""
        return int(max(self._channel.meet("saver.step", self._number)))

    def after_step(self) -> int:
        """All ranks call this together. While steps are quick, the votes travel during the next one."""
        if self._channel.size == 1:
            return self._number
        self._barriers = self._waits_in_vain = 0
        now = time.monotonic()
        earlier = self._collect_votes() if self._collect_votes else [_Vote(0, had_slow_step=True)]
        if stop := max(vote.signal for vote in earlier):
            return stop
        self._collect_votes = self._channel.post("saver.step", _Vote(self._number, now - self._last_step > _SLOW_STEP))
        self._last_step = now
        # Whether to wait is decided by the earlier votes, which all ranks know.
        if any(vote.had_slow_step for vote in earlier):
            votes: list[_Vote] = self._collect_votes()
            return max(vote.signal for vote in votes)
        return 0

    def between_batches(self, steps: int, batch_seconds: float, is_end_for_all: bool) -> int:
        """Either all ranks get the signal from this, each between any two of its batches, or none does.

        A collective will not do here: some ranks may evaluate alone, or leave the loop early. So a rank that has heard
        of the signal waits at a barrier in the store, and goes on if the others do not come.

        Args:
            steps: The calls of `saver.step` so far.
            batch_seconds: How long the last batch took.
            is_end_for_all: Whether a pass that all ranks run has ended. The quickest then waits for the others once.
        """
        if self._channel.group is None or self._channel.size == 1:
            return self._number
        store = self._channel.group.get_group_store()
        read_interval = _SECONDS_PER_READ * self._channel.size
        if not self._number and time.monotonic() - self._last_read > read_interval:
            self._last_read = time.monotonic()
            self._number = int(store.get(self._key)) if store.check([self._key]) else self._number
        if not (self._number or is_end_for_all) or self._waits_in_vain >= _MOST_WAITS:
            return 0
        if self._number:
            store.set(self._key, str(self._number))
            while store.check([f"{self._key}/{steps}/{self._barriers}"]):  # the others have given up at that one
                self._barriers += 1
        if self._job.device.type == "cuda":  # or this rank may have queued collectives that the others never join
            torch.cuda.synchronize(self._job.device)

        outcome = f"{self._key}/{steps}/{self._barriers}"
        self._barriers += 1
        if store.add(f"{outcome}/arrivals", 1) == self._channel.size:
            signalled = store.get(self._key).decode() if store.check([self._key]) else "0"
            return int(store.compare_set(outcome, "", signalled))
        deadline = time.monotonic() + _PATIENCE + 2 * batch_seconds + 2 * read_interval
        while not store.check([outcome]) and time.monotonic() < deadline:
            time.sleep(read_interval)
        stop = int(store.compare_set(outcome, "", "0"))  # the first to write decides for all
        if self._number and not stop:
            self._waits_in_vain += 1
        return stop
