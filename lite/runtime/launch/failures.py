"""Which rank is to blame? Its peers fail moments later on the lost connection, and would bury the cause."""

import pickle
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from lite.adapters.elastic import is_closed_connection, read_error_file, write_error_file
from lite.collectives.channel import portable
from lite.collectives.status import caused_by_ended_peer
from lite.errors import CollectiveError
from lite.runtime.processes import STOP_CODES, STOP_SIGNALS, flush_output
from lite.runtime.stops import UNSAVED_STOP_CODE, unsaved_stop_line


class Cause(Enum):
    """Why a rank failed."""

    OWN_ERROR = "own error"
    #: Another rank had ended, and this one noticed.
    PEER_LEFT = "peer left"
    #: A mistake in the flags of `lite run` that only the script could see.
    COMMAND_LINE = "command line"

    @classmethod
    def of(cls, error: BaseException) -> "Cause":
        """An engine may wrap the error that it met, so the whole chain counts."""
        seen: set[int] = set()
        link: BaseException | None = error
        while link is not None and id(link) not in seen:
            if is_closed_connection(link) or caused_by_ended_peer(link):
                return cls.PEER_LEFT
            seen.add(id(link))
            link = link.__cause__ or link.__context__
        return cls.OWN_ERROR


@dataclass(frozen=True)
class Report:
    """A failing rank's own account. It makes one before any of its connections close."""

    rank: int
    #: Orders the reports of one machine, in nanoseconds.
    time: int
    cause: Cause
    #: The traceback, or the one line for a mistake on the command line.
    text: str
    #: The exception, for a caller that raises it again.
    pickled_error: bytes

    def error(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled_error)
        except Exception:  # there is none, or its class exists in the rank only
            return RuntimeError(self.text.rpartition("\n")[2])
        return error


def report_path(folder: Path, rank: int) -> Path:
    """Where a rank that Lite has started leaves its report, in its supervisor's folder."""
    return folder / f"report-{rank}"


def write_report(path: Path | None, error: BaseException, cause: Cause | None = None) -> None:
    """Tell whatever has started this rank why it fails, in a file that torchrun reads too. The first report stands."""
    if path is None or path.exists():
        return
    cause = cause or Cause.of(error)
    text = str(error) if cause is Cause.COMMAND_LINE else "".join(traceback.format_exception(error))
    facts = {"cause": cause.value, "time": time.time_ns(), "error": pickle.dumps(portable(error)).hex()}
    write_error_file(path, f"{type(error).__name__}: {error}", text, facts, is_cause=cause is not Cause.PEER_LEFT)


def read_report(rank: int, path: Path) -> Report | None:
    content = read_error_file(path)
    if content is None:
        return None
    text, facts = content
    cause = Cause(facts.get("cause", Cause.OWN_ERROR.value))
    return Report(rank, facts.get("time", path.stat().st_mtime_ns), cause, text, bytes.fromhex(facts.get("error", "")))


@dataclass(frozen=True)
class Failure:
    """The one failure that stands for the job's."""

    rank: int
    #: What the user is to read last.
    text: str
    #: What the job exits with.
    exit_code: int
    #: What a caller of `launch` or `run` gets.
    error: BaseException
    #: Whether a stop signal killed the rank. The text then says that nothing was saved.
    died_of_stop_signal: bool = False

    @property
    def is_orderly_stop(self) -> bool:
        """Whether the rank ended of itself on a stop signal, as after `autosave` has saved."""
        return isinstance(self.error, SystemExit) and self.exit_code in STOP_CODES

    def print_last(self) -> None:
        flush_output()
        print(self.text, file=sys.__stderr__, flush=True)  # torch's exception hook captures sys.stderr


def blame(reports: Iterable[Report], exit_codes: Mapping[int, int]) -> Failure:
    """Choose the failure that caused the others.

    A rank that a signal killed comes first, since it had no chance to report. Then comes the earliest report, unless
    all reports only say that a peer left, and some rank did exit without one.

    Args:
        reports: What the ranks said.
        exit_codes: By rank, for those that ended of themselves. A signal's number is negative.
    """
    ordered = sorted(reports, key=lambda report: report.time)
    reported = {report.rank for report in ordered}
    silent = [(code, rank) for rank, code in exit_codes.items() if code != 0 and rank not in reported]
    if silent:
        code, rank = min(silent)
        if code < 0:
            return _killed(rank, -code)
        if all(report.cause is Cause.PEER_LEFT for report in ordered):
            return _exited(rank, code)
    first = ordered[0]
    return _reported(first, exit_codes.get(first.rank, 1))


def after_stop_signal(failure: Failure, number: int) -> Failure:
    """The end of a job that was told to stop. Only one that stopped in good order keeps the signal's exit code."""
    if failure.is_orderly_stop:
        return failure
    exit_code = UNSAVED_STOP_CODE if failure.exit_code in STOP_CODES else failure.exit_code
    text = failure.text if failure.died_of_stop_signal else f"{failure.text}\n{unsaved_stop_line(number)}"
    return Failure(failure.rank, text, exit_code, SystemExit(exit_code))


def _exited(rank: int, code: int) -> Failure:
    return Failure(rank, f"Rank {rank} exited with code {code}.", code, SystemExit(code))


def _killed(rank: int, number: int) -> Failure:
    names = {int(known): known.name for known in signal.Signals}
    hint = " (often the kernel's answer to running out of memory)" if number == signal.SIGKILL else ""
    text = f"Rank {rank} was killed by signal {number}{hint}: {names.get(number, 'a real-time signal')}"
    if number in STOP_SIGNALS:
        text = f"{text}\n{unsaved_stop_line(number)}"
        return Failure(rank, text, UNSAVED_STOP_CODE, CollectiveError(text), died_of_stop_signal=True)
    return Failure(rank, text, 128 + number, CollectiveError(text))


def _reported(report: Report, exit_code: int) -> Failure:
    error = report.error()
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return _exited(report.rank, error.code)
    if report.cause is Cause.COMMAND_LINE:
        return Failure(report.rank, f"lite: {' '.join(report.text.split())}", 2, error)
    if exit_code <= 0 or exit_code in STOP_CODES:  # it was on its way out already when a signal came
        exit_code = 1
    text = f"Rank {report.rank} failed:\n{report.text}"
    error.add_note(f"\n{text}")
    return Failure(report.rank, text, exit_code, error)
