"""A rank's reports to whatever started it: torch's elastic agent, under torchrun or `lite run`, or a scheduler."""

import os
import signal
from collections.abc import Callable

from lite.adapters import elastic
from lite.adapters.environment import COMMAND_LINE, OWN_LAUNCH
from lite.adapters.exits import on_uncaught_exception
from lite.runtime import slurm
from lite.runtime.job import Job
from lite.runtime.launch.failures import Cause, write_report
from lite.runtime.processes import STOP_SIGNALS
from lite.runtime.stops import UnsavedStopHandler


def started_by_lite_run() -> bool:
    """False in the processes that such a rank starts, though they inherit its variables."""
    leads_own_group = os.getpgid(0) == os.getpid()
    return COMMAND_LINE in os.environ and leads_own_group and OWN_LAUNCH not in os.environ


def report_unsaved_stops(job: Job) -> None:
    """Until `autosave` takes the stop signals over, they end this process with a code that says that nothing was saved.

    Outside SLURM, SIGTERM keeps its default action: only that ends a process which is blocked inside torch, and no
    SIGKILL is sure to follow.
    """
    if started_by_lite_run():  # its agent reports them
        return
    ending = job.ending
    numbers = STOP_SIGNALS if slurm.is_task(os.environ) else [signal.SIGUSR1]
    UnsavedStopHandler(lambda: ending.stop_signal).install(numbers)


def leave_to_lite_run(mistake: Exception) -> None:
    """If `mistake` ends the script, `lite run` prints it once, in place of a traceback from each rank."""

    def on_uncaught(error: BaseException, print_traceback: Callable[[], object]) -> None:
        if error is mistake:
            write_report(elastic.agents_error_file(), error, Cause.COMMAND_LINE)
        else:
            print_traceback()

    if started_by_lite_run() and elastic.agents_error_file():
        on_uncaught_exception(on_uncaught)
