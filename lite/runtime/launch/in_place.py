"""The launcher that starts nothing: this process is the whole job, or something else started the ranks."""

import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, cast

import torch

from lite.adapters import elastic, exits
from lite.adapters.exits import Outcome, ScriptEnd
from lite.collectives.tree import stop_tree_threads
from lite.collectives.watchdog import stop_watchdogs
from lite.errors import MisconfigurationException
from lite.runtime.cluster import Cluster
from lite.runtime.devices import gpu_id
from lite.runtime.job import Job
from lite.runtime.launch.agent import report_unsaved_stops, started_by_lite_run
from lite.runtime.launch.connection import Connection, backend_for
from lite.runtime.launch.failures import write_report
from lite.runtime.launch.rendezvous import find_other_ranks
from lite.runtime.launch.supervisor import follow_supervisor
from lite.runtime.mesh import Axis
from lite.runtime.processes import STOP_CODES, exit_now, threads_per_rank, watch_forks

#: Runs the user's code on one rank. With True, it returns rank 0's result on every rank.
Body = Callable[[bool], Any]
_SHUTDOWN_SECONDS = 3
#: Called at the script's end, once this rank has left the job or failed. They end threads that are inside torch.
after_leaving: list[Callable[[], None]] = [stop_watchdogs, stop_tree_threads]


class Launcher:
    """Makes this process a rank of its job. Subclasses start the other ranks as well.

    Args:
        job: The run that the ranks are for.
        backend: The default group's backend, or None to choose it by the device.
        needs_group: Whether the strategy needs a process group even in a job of one process.
        axes_for: The mesh's axes for a layout that the rendezvous has found. It raises if the script cannot run so.
    """

    #: The one that has made this process a rank among others. The script's later jobs share its ranks.
    _first: ClassVar["Launcher | None"] = None

    def __init__(
        self, job: Job, backend: str | None, needs_group: bool, axes_for: Callable[[Cluster], tuple[Axis, ...]]
    ) -> None:
        self._axes_for = axes_for
        self.job = job
        self.backend = backend
        self.needs_group = needs_group or job.cluster.world_size > 1
        self._failed = False
        self._prints_own_failure = True
        #: Where whatever has started this rank looks for the cause of its failure.
        self._report_path = elastic.agents_error_file()
        self._cancel_leaving: Callable[[], None] | None = None
        report_unsaved_stops(job)
        watch_forks()

    def run(self, body: Body) -> Any:
        """Run `body` on every rank, and return rank 0's result."""
        self.join()
        try:
            return body(True)
        finally:
            if self.needs_group and self.job.cluster.world_size == 1 and Connection.current is not None:
                Connection.current.close()
                if self._cancel_leaving is not None:
                    self._cancel_leaving()

    def join(self) -> None:
        """Make this process a rank. A job of several processes lasts until the script ends."""
        if started_by_lite_run():
            follow_supervisor(os.getppid())  # the agent's ranks would outlive its SIGKILL
        if not self.needs_group:
            self._use_device()
        elif not self._rejoin():
            self._start()

    def _start(self) -> None:
        self._stay_until_exit()
        self._connect(self.job.cluster, listener=None)

    def _rejoin(self) -> bool:
        """Use the ranks that an earlier job of this script left running, if there are any."""
        connection = Connection.current
        if connection is None:
            return False
        if connection.cluster.world_size == 1:
            connection.close()
            return False
        if connection.cluster.world_size != self.job.cluster.world_size:
            raise MisconfigurationException(
                f"This script already runs on {connection.cluster.world_size} processes, so it cannot start a job "
                f"of {self.job.cluster.world_size}. Use `ddp_spawn` for jobs of different sizes in one script."
            )
        self._settle(connection.cluster)
        self.job.join(connection.cluster, connection.channel)
        return True

    def _connect(self, cluster: Cluster, listener: socket.socket | None, threads: int | None = None) -> None:
        """Meet the other ranks, and open the groups. By default, `threads` is an even share of this rank's cores."""
        job = self.job
        job.join(cluster, None)
        backend = backend_for(job.device, self.backend)
        exchanges_over_nccl = "nccl" in backend and job.device.type == "cuda" and cluster.world_size > 1
        gpus = tuple(gpu_id(device) for device in job.devices) if exchanges_over_nccl else ()
        check = self._axes_for if cluster.provisional else lambda found: None
        rendezvous = find_other_ranks(cluster, job.timeout, listener, gpus, check)
        place = rendezvous.place
        self._settle(place.cluster)
        job.join(place.cluster, None)  # the job needs its rank to know its device
        self._use_device()
        # Even if unchanged: after a fork, threads would race to rebuild the pool.
        torch.set_num_threads(threads or threads_per_rank(place.ranks_on_cores, cluster.started_by == "MPI"))
        connection = Connection(rendezvous, job.mesh, job.device, backend, job.timeout, self.abort)
        job.join(place.cluster, connection.channel)

    def _settle(self, found: Cluster) -> None:
        """The mesh may depend on the number of machines, which the launcher's variables may have left open."""
        if self.job.cluster.provisional:
            self.job.membership.arrange(self._axes_for(found), self.job.timeout)

    def _use_device(self) -> None:
        if self.job.device.type == "cuda":
            torch.cuda.set_device(self.job.device)

    def _stay_until_exit(self) -> None:
        """Leave the job when the script ends, or fail it if an exception ends the script."""

        def on_uncaught(error: BaseException, print_traceback: Callable[[], object]) -> None:
            self._failed = True
            self._on_uncaught(error)
            print_traceback()
            Connection.announce_failure()
            # Exit handlers get their turn, but an engine's shutdown may wait for the other ranks.
            timer = threading.Timer(_SHUTDOWN_SECONDS, exit_now, [1])
            timer.daemon = True
            timer.start()

        def leave(end: ScriptEnd) -> None:
            try:
                if not self._failed:
                    self._leave(end.outcome)
            finally:
                for action in after_leaving:
                    action()

        if self.job.cluster.world_size > 1:
            Launcher._first = self
            exits.on_uncaught_exception(on_uncaught)
        self._cancel_leaving = self.at_exit(leave)

    def at_exit(self, action: Callable[[ScriptEnd], object]) -> Callable[[], None]:
        """Call `action` when the script ends. Its own errors fail the job. The result cancels the call."""

        def run_action(end: ScriptEnd) -> None:
            is_stop = isinstance(end.error, SystemExit) and end.error.code in STOP_CODES
            connection = Connection.current
            launcher = Launcher._first or self
            if isinstance(end.error, SystemExit) and not is_stop and connection and connection.channel.size > 1:
                write_report(launcher._report_path, end.error)
            try:
                action(end)
            except SystemExit as stop:  # `autosave` has acted on a stop signal, and Python would ignore the code
                launcher._leave(Outcome.FAILED)
                exit_now(cast(int, stop.code))
            except Exception as error:  # an exit handler's exception would leave the exit code as it is
                if connection and connection.ended_early and end.outcome is not Outcome.SUCCESS and not is_stop:
                    launcher._exit_early(connection, error)
                else:
                    launcher.abort(error)

        return exits.at_exit(run_action)

    def _exit_early(self, connection: Connection, error: Exception) -> None:
        """The script exits while other ranks need this one. Python goes on to end with its code, and they fail."""
        print(f"Lite: rank {connection.cluster.global_rank} exits before the job has ended.", file=sys.stderr)
        stop_watchdogs()
        connection.abandon()

    def _on_uncaught(self, error: BaseException) -> None:
        """Called before the traceback is printed."""
        write_report(self._report_path, error)

    def _leave(self, outcome: Outcome) -> None:
        if Connection.current is not None:
            Connection.current.close(outcome)

    def abort(self, error: BaseException) -> NoReturn:
        """End the job from any thread."""
        write_report(self._report_path, error)
        Connection.announce_failure()
        if self._prints_own_failure:
            traceback.print_exception(error)
        exit_now(1)
