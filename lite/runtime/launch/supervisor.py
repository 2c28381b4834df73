"""The supervisor: it watches one machine's ranks, ends them all when one fails, and names the cause.

Launchers differ only in how the ranks start, and in whether they raise the `Failure` or print it.
"""

import math
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait as wait_for_any
from multiprocessing.process import BaseProcess
from pathlib import Path
from subprocess import Popen
from typing import Self

from lite.runtime.launch.failures import Cause, Failure, Report, blame, read_report, report_path
from lite.runtime.processes import STOP_CODES, kill_group

#: How long after the first sign of a failure its cause may take to show.
GRACE_SECONDS = 0.3
_POLL_SECONDS = 0.1
_FINALIZE_SECONDS = 2  # for rank 0's loggers, after another rank has failed
_EXIT_SECONDS = 10  # for Python to shut down, in a rank that has left the others
_STOP_SECONDS = 30  # for `finally` blocks, after all ranks have saved on a signal


class _RankProcess:
    """A process from `subprocess` or from `multiprocessing`, behind one set of names."""

    def __init__(self, process: Popen[bytes] | BaseProcess) -> None:
        assert process.pid is not None
        self.pid: int = process.pid
        self._process = process

    def exit_code(self) -> int | None:
        return self._process.poll() if isinstance(self._process, Popen) else self._process.exitcode

    def sentinels(self) -> list[int]:
        """What becomes readable when the process ends, if anything does."""
        return [] if isinstance(self._process, Popen) else [self._process.sentinel]

    def wait(self) -> None:
        if isinstance(self._process, Popen):
            self._process.wait()
        else:
            self._process.join()

    def kill(self) -> None:
        self._process.kill()  # it may not lead a group yet
        kill_group(self.pid)
        self.wait()


class Supervisor:
    """Lives in the process that starts a machine's ranks. As a context manager, it lets none of them outlive it."""

    def __init__(self) -> None:
        #: Where the ranks leave their reports, and what else they exchange with the process that started them.
        self.folder = Path(tempfile.mkdtemp(prefix="lite-"))
        #: The stop signals that were passed on to the ranks.
        self.forwarded_signals: list[int] = []
        #: By rank, where it reports its failure.
        self.report_paths: dict[int, Path] = {}
        self._ranks: dict[int, _RankProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._kill_all()
        self.close()

    def add(self, rank: int, process: Popen[bytes] | BaseProcess, report: Path | None = None) -> None:
        """Take charge of a rank that has been started, and that leads a process group of its own."""
        self._ranks[rank] = _RankProcess(process)
        self.report_paths[rank] = report or report_path(self.folder, rank)
        for number in self.forwarded_signals:  # they came while the ranks were being started
            with suppress(ProcessLookupError):
                os.kill(self._ranks[rank].pid, number)

    def exit_codes(self) -> dict[int, int]:
        """By rank, for those that have ended."""
        return {rank: code for rank, process in self._ranks.items() if (code := process.exit_code()) is not None}

    def any_failed(self) -> bool:
        return any(self.exit_codes().values())

    def watch(self, until: Callable[[], bool] = lambda: False) -> None:
        """Block until a rank has failed, all have ended, or `until()` is true."""
        self._wait(lambda: until() or self.any_failed())

    def wait_for_all(self) -> None:
        for process in self._ranks.values():
            process.wait()

    def supervise(self) -> Failure | None:
        """Watch the ranks to their end, from a process that is not one of them. Return the failure, if any."""
        self.watch()
        if not self.any_failed():
            return None
        self.let_others_end()
        return self.end_job()

    def forward(self, number: int) -> None:
        """Pass a stop signal on. The ranks may take as long as they need to save: whoever sent it keeps the time."""
        self.forwarded_signals.append(number)
        self._send(number)

    def all_ended(self) -> bool:
        return not self._running()

    def let_others_end(self) -> None:
        """One rank has failed or stopped. Wait for the cause to show, or for the others to finish stopping."""
        stopping = any(code in STOP_CODES for code in self.exit_codes().values())
        self._wait(seconds=_STOP_SECONDS if stopping else _FINALIZE_SECONDS)

    def find_cause(self) -> Failure:
        """Call this before any rank is ended from here, so that only those that ended of themselves are blamed."""

        def has_cause() -> bool:
            reports = self._reports()
            ended_in_silence = self.exit_codes().keys() - {report.rank for report in reports}
            return bool(ended_in_silence) or any(report.cause is not Cause.PEER_LEFT for report in reports)

        self._wait(has_cause, _EXIT_SECONDS)
        exit_codes = self.exit_codes()  # before the reports, so that no rank that reported is taken for a silent one
        return blame(self._reports(), exit_codes)

    def end_job(self) -> Failure:
        """Something has failed: find the cause, and kill every rank with all that it started."""
        failure = self.find_cause()
        self._kill_all()
        return failure

    def terminate(self, seconds: float = _STOP_SECONDS) -> None:
        """End the ranks as torchrun does: with SIGTERM, and by force after `seconds`."""
        self._send(signal.SIGTERM)
        self._wait(seconds=seconds)
        self._kill_all()

    def close(self) -> None:
        """Kill the ranks that still run, and remove the folder."""
        for process in self._running():
            process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _reports(self) -> list[Report]:
        return [report for rank, path in self.report_paths.items() if (report := read_report(rank, path))]

    def _send(self, number: int) -> None:
        for process in self._running():
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def _kill_all(self) -> None:
        for process in self._ranks.values():
            process.kill()

    def _running(self) -> list[_RankProcess]:
        return [process for process in self._ranks.values() if process.exit_code() is None]

    def _wait(self, until: Callable[[], bool] = lambda: False, seconds: float = math.inf) -> None:
        """Block until all ranks have ended, `until()` is true, or the time is up."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not until():
            running = self._running()
            if not running:
                return
            # A rank's own children keep its sentinel open, hence the polling.
            wait_for_any([sentinel for process in running for sentinel in process.sentinels()], _POLL_SECONDS)


def follow_supervisor(parent: int, folder: Path | None = None) -> None:
    """For a rank: end, with all that it started, when its supervisor's process is gone, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        kill_group(os.getpid())

    threading.Thread(target=watch, name="lite-parent-watch", daemon=True).start()
