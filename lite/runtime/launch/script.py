"""Starts the script again for each further rank. The first process is this machine's first rank, and the supervisor."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn

from lite.adapters.environment import OWN_LAUNCH
from lite.adapters.exits import Outcome
from lite.errors import MisconfigurationException, MisconfigurationRuntimeError
from lite.integrations import hydra
from lite.runtime.cluster import Cluster
from lite.runtime.launch.connection import Connection
from lite.runtime.launch.failures import report_path, write_report
from lite.runtime.launch.in_place import Launcher
from lite.runtime.launch.interrupts import when_interrupt_is_stuck
from lite.runtime.launch.network import listen
from lite.runtime.launch.supervisor import GRACE_SECONDS, Supervisor, follow_supervisor
from lite.runtime.processes import STOP_CODES, exit_now, flush_output, parent_death_signal

_START_FOLDER = os.getcwd()


def is_interactive() -> bool:
    """Whether there is no script that a new process could run."""
    return hasattr(sys, "ps1") or (sys.argv[:1] in ([""], ["-"]))


@dataclass(frozen=True)
class Assignment:
    """What the first process tells each process that it starts, through a variable."""

    parent: int
    folder: str
    cluster: Cluster

    @classmethod
    def of_this_process(cls) -> "Assignment | None":
        """None in the first process, and in one that has merely inherited a rank's variables."""
        fields = json.loads(os.environ.get(OWN_LAUNCH, "0"))
        if not isinstance(fields, dict) or fields["parent"] != os.getppid():
            return None
        return cls(fields["parent"], fields["folder"], Cluster(**fields["cluster"]))

    def variables(self) -> dict[str, str]:
        return self.cluster.variables() | {OWN_LAUNCH: json.dumps(asdict(self))}


def own_rank() -> Cluster | None:
    """This process's place in a job that Lite has started, if it has one already."""
    if Connection.current is not None:
        return Connection.current.cluster
    assignment = Assignment.of_this_process()
    return None if assignment is None else assignment.cluster


class ScriptLauncher(Launcher):
    #: None in the ranks that the first process started.
    _supervisor: Supervisor | None = None

    def _start(self) -> None:
        self._ending = threading.Lock()
        self._done_watching = threading.Event()
        assignment = Assignment.of_this_process()
        if assignment is not None:
            cluster = assignment.cluster
            listener = None
            folder = Path(assignment.folder)
            follow_supervisor(assignment.parent, folder)
            parent_death_signal(0)()  # it would kill this process alone, and leave what it has started
        else:
            if is_interactive():
                raise MisconfigurationRuntimeError(
                    "This strategy starts the script again for each rank, but a notebook or prompt has no script. "
                    "Use `strategy='ddp_notebook'`, or `start_method='fork'` on the strategy's class."
                )
            cluster, listener = listen(self.job.cluster)
            self._supervisor = Supervisor()
            folder = self._supervisor.folder
            self._start_other_ranks(self._supervisor, cluster)
        self._report_path = report_path(folder, cluster.global_rank)
        self.job.join(cluster, None)
        self._stay_until_exit()
        self._connect(cluster, listener)
        if self._supervisor is not None:
            when_interrupt_is_stuck(_is_waiting, self._interrupt)

    def _start_other_ranks(self, supervisor: Supervisor, first: Cluster) -> None:
        supervisor.report_paths[first.global_rank] = report_path(supervisor.folder, first.global_rank)
        flush_output()
        # The signal covers the time before the child reaches Lite. It would also fire when a starting thread ends.
        on_main = threading.current_thread() is threading.main_thread()
        for cluster in first.ranks_of_this_machine()[1:]:
            assignment = Assignment(os.getpid(), str(supervisor.folder), cluster)
            process = subprocess.Popen(
                hydra.with_same_folders(_command()),
                env=os.environ | assignment.variables(),
                cwd=hydra.start_folder() or _START_FOLDER,
                stdin=subprocess.DEVNULL,
                process_group=0,
                preexec_fn=parent_death_signal(signal.SIGKILL) if on_main else None,
            )
            supervisor.add(cluster.global_rank, process)
        threading.Thread(target=self._watch, args=(supervisor,), name="lite-supervisor", daemon=True).start()

    def _watch(self, supervisor: Supervisor) -> None:
        """Runs in a thread, because the main thread trains."""

        def ended_before_launch() -> list[int]:
            return list(supervisor.exit_codes()) if Connection.current is None else []

        supervisor.watch(until=lambda: self._done_watching.is_set() or bool(ended_before_launch()))
        if self._done_watching.is_set():
            return
        if supervisor.any_failed():
            self._end_job(supervisor)
        early = ended_before_launch()
        if early:
            self.abort(
                MisconfigurationException(
                    f"Rank {early[0]} ended before it reached the launch. Every rank runs the whole script, and "
                    "must come to the same `run` or `launch` call."
                )
            )

    def _interrupt(self) -> NoReturn:
        """The other ranks lead groups of their own, which Ctrl-C does not reach, so nothing else would end them."""
        assert self._supervisor is not None
        self._ending.acquire()
        self._done_watching.set()
        print("KeyboardInterrupt, while this rank waited for the others.", file=sys.stderr, flush=True)
        self._supervisor.close()
        Connection.announce_failure()
        exit_now(128 + signal.SIGINT)

    def _exit_early(self, connection: Connection, error: Exception) -> None:
        if self._supervisor is not None:  # its code is the job's, and must not be 0
            self.abort(error)
        super()._exit_early(connection, error)

    def _on_uncaught(self, error: BaseException) -> None:
        write_report(self._report_path, error)
        if self._supervisor is None:
            exit_now(1)
        self._end_job(self._supervisor, python_prints_own=True)

    def abort(self, error: BaseException) -> NoReturn:
        write_report(self._report_path, error)
        if self._supervisor is not None:
            self._end_job(self._supervisor)
        exit_now(1)

    def _end_job(self, supervisor: Supervisor, python_prints_own: bool = False) -> None:
        """End the other ranks, print the cause and exit.

        Args:
            supervisor: This process's.
            python_prints_own: Return if this rank is to blame, because Python is about to print its traceback.
        """
        self._ending.acquire()  # for good: whoever comes second waits for the exit
        self._done_watching.set()
        time.sleep(GRACE_SECONDS)
        failure = supervisor.end_job()
        supervisor.close()
        if python_prints_own and failure.rank == self.job.cluster.global_rank:
            return
        Connection.announce_failure()
        failure.print_last()
        exit_now(failure.exit_code)

    def _leave(self, outcome: Outcome) -> None:
        connection = Connection.current  # None if the launch failed, and the script caught the error
        if connection is not None:
            connection.close(outcome, all_finished=self._done_watching.set)
        if self._supervisor is None:
            return
        if connection is not None:
            self._supervisor.wait_for_all()
            if any(code not in (0, *STOP_CODES) for code in self._supervisor.exit_codes().values()):
                self._end_job(self._supervisor)
        self._done_watching.set()
        self._supervisor.close()


def _is_waiting() -> bool:
    connection = Connection.current
    watchdog = None if connection is None else connection.channel.watchdog
    return watchdog is not None and watchdog.tracker.status.waiting


def _command() -> list[str]:
    """The command line that started this process, interpreter options and `-m` included."""
    arguments = sys.orig_argv[1:]
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) is None and hasattr(main, "__file__"):
        script = str(main.__file__)  # absolute, so it is found even if the script has changed directory
        for position, argument in enumerate(arguments):
            if os.path.basename(argument) == os.path.basename(script):
                arguments[position] = script
                break
    return [sys.executable, *arguments]
