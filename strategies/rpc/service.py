"""One rank's RPC agent: starting it, serving until every rank is done, and stopping together on a signal.

Remote objects are known by a key, not by an RRef. torch ties RRefs to the first agent that a process starts, so
they fail in a second run.
"""

import os
import signal
import sys
import threading
import uuid
from contextlib import nullcontext, suppress
from enum import IntEnum
from types import FrameType
from typing import Any, ClassVar, NamedTuple

from torch.distributed import rpc

from lite.collectives.status import peer_ended_error
from lite.collectives.watchdog import FINISHED
from lite.errors import CollectiveError, MisconfigurationException, is_success
from lite.runtime.cluster import LOOPBACK_INTERFACE
from lite.runtime.job import Job
from lite.runtime.launch.in_place import after_leaving
from lite.runtime.processes import STOP_SIGNALS, environment, exit_now
from lite.runtime.stops import UNSAVED_STOP_CODE, UnsavedStopHandler, unsaved_stop_line

from .adapter import agent_is_running, import_what_optimizers_need, start_agent, worker_name


class _End(IntEnum):
    """How a rank's own code ended. The greatest among the ranks is the job's."""

    FINISHED = 0
    #: A stop signal cut it short.
    INTERRUPTED = 1
    #: It took a stop signal itself, as `autosave` does, and then exited.
    SAVED = 2


class _Done(NamedTuple):
    """A rank's message when it has served to the end."""

    #: The signal on which it is stopping, or 0.
    stop_signal: int
    end: _End


class Service:
    """Surrounds the user's code. Like torch's agent, there is one at most."""

    current: ClassVar["Service | None"] = None
    #: The exit code of a script whose serving ended in an exit handler, where SystemExit has no effect.
    late_exit_code: ClassVar[int] = 0
    #: The process that has started an agent. In a fork of it, this is not the process's own id.
    _agent_process: ClassVar[int | None] = None

    def __init__(self, job: Job) -> None:
        self.job = job
        #: Set once this rank's own code has ended.
        self.returned = threading.Event()
        self.has_parts = False
        #: The keys of the parts, on any rank, that are known to be frozen or to have an optimizer.
        self.accounted_parts: set[str] = set()
        self._hosted: dict[str, Any] = {}
        self._stop_signal = 0
        #: This rank's until it has served to the end, and then the job's.
        self._end = _End.FINISHED
        #: False once the agents may be closing, when nothing can be sent any more.
        self._peers_listen = True
        self._earlier_handlers: dict[int, Any] = {}

    @classmethod
    def require(cls, call: str) -> "Service":
        """The running service. `call` is what needs it, for the error."""
        if cls.current is None:
            raise MisconfigurationException(
                f"`{call}` needs the RPC workers, which exist only while the job runs. Call `.launch()` first, or move "
                "the call into `run()`. To keep a part's weights, return its `state_dict()`."
            )
        return cls.current

    def host(self, value: Any) -> str:
        """Keep `value` until the run ends, and return the key by which any rank can name it."""
        key = uuid.uuid4().hex
        self._hosted[key] = value
        return key

    @classmethod
    def hosted(cls, key: str) -> Any:
        try:
            return cls.require("a remote call")._hosted[key]
        except KeyError:
            raise MisconfigurationException("This part or optimizer ended with an earlier run. Make it anew.") from None

    @classmethod
    def drop_agent(cls) -> None:
        """Close the agent that a failed run left behind, without waiting for its peers."""
        if cls._agent_process == os.getpid() and agent_is_running():
            rpc.shutdown(graceful=False)

    def __enter__(self) -> None:
        if Service._agent_process not in (None, os.getpid()):
            raise MisconfigurationException(
                "torch's RPC cannot start in a fork of a process that has used it. Pass `start_method='spawn'`."
            )
        if Service.current is not None:
            raise MisconfigurationException("RPC is already running in this process. End the other job first.")
        Service.drop_agent()
        import_what_optimizers_need()
        Service._agent_process = os.getpid()
        Service.current = self  # first, since calls can arrive as soon as the agent is up
        try:
            self._start_agent()
        except BaseException:
            Service.current = None
            raise
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._earlier_handlers[number] = signal.signal(number, self._on_signal)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.returned.set()
        exiting_on = _signal_behind(error)
        succeeded = is_success(error)
        if self.job.ending.stop_signal or (exiting_on and self._end is _End.FINISHED):
            self._end = _End.SAVED
        try:
            if succeeded or exiting_on:
                self._serve(exiting_on or self._stop_signal or self.job.ending.stop_signal)
            elif self.job.cluster.world_size == 1:
                Service.drop_agent()
            # After a failure the agent stays up. Closing it would fail the peers before this cause is on record.
        finally:
            self._peers_listen = False
            Service.current = None
            self._hosted.clear()
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if (succeeded or exiting_on) and self._end is not _End.FINISHED:
            exit_code = 128 + self._stop_signal if self._end is _End.SAVED else UNSAVED_STOP_CODE
            if not threading.main_thread().is_alive():
                Service.late_exit_code = exit_code
            elif exit_code != 128 + exiting_on:
                raise SystemExit(exit_code)

    def _start_agent(self) -> None:
        cluster = self.job.cluster
        run_name = self.job.channel.broadcast("the start of RPC", uuid.uuid4().hex)
        # RPC runs what it is sent, so a setting that was meant for other jobs must not open it to the network.
        loopback = environment(TP_SOCKET_IFNAME=LOOPBACK_INTERFACE, GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE)
        with loopback if cluster.num_nodes == 1 else nullcontext():
            start_agent(cluster.global_rank, cluster.world_size, self.job.timeout, run_name)

    def _serve(self, stop_signal: int) -> None:
        """The agent's threads do the work. The watchdog lets a finished rank wait for as long as the others live."""
        if stop_signal:
            self._stop_signal = stop_signal
            self._pass_on(stop_signal)
        try:
            replies = self.job.channel.meet(FINISHED, _Done(self._stop_signal, self._end))
        except CollectiveError:
            if not self._stop_signal:
                raise
            self._conclude(max(self._end, _End.INTERRUPTED))  # ranks that a signal stops may be anywhere
            return
        self._peers_listen = False
        failed = [rank for rank, reply in enumerate(replies) if not isinstance(reply, _Done)]
        if failed:
            raise peer_ended_error(f"Rank(s) {failed} finished with an exception that the script caught.")
        self._stop_signal = self._stop_signal or max(reply.stop_signal for reply in replies)
        self._conclude(max(reply.end for reply in replies))
        rpc.shutdown(timeout=self.job.timeout)

    def _conclude(self, end: _End) -> None:
        self._end = end
        if end is _End.INTERRUPTED and self.job.cluster.global_rank == 0:
            print(unsaved_stop_line(self._stop_signal), file=sys.stderr, flush=True)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Stop this rank's own code, but go on serving: another rank may have to save the parts that are here."""
        if os.getpid() != Service._agent_process:  # a child that the script has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self._stop_signal:
            return
        earlier_handler = self._earlier_handlers.get(number)
        if self.returned.is_set():
            self._stop_signal = number
            self._pass_on(number)
        elif callable(earlier_handler) and not isinstance(earlier_handler, UnsavedStopHandler):
            earlier_handler(number, frame)
        else:
            self._stop_signal = number
            if not isinstance(sys.exception(), SystemExit):
                self._end = _End.INTERRUPTED
                raise SystemExit(128 + number)

    def _pass_on(self, number: int) -> None:
        cluster = self.job.cluster
        for rank in range(cluster.world_size):
            if rank != cluster.global_rank and self._peers_listen:
                with suppress(RuntimeError):
                    rpc.rpc_async(worker_name(rank), _deliver, (int(number),))


def _signal_behind(error: BaseException | None) -> int:
    """The stop signal whose exit code this exception carries, or 0."""
    if isinstance(error, SystemExit):
        for number in STOP_SIGNALS:
            if error.code == 128 + number:
                return number
    return 0


def _deliver(number: int) -> None:
    service = Service.current
    if service is not None and not service.returned.is_set():
        os.kill(os.getpid(), number)


def _at_exit() -> None:
    Service.drop_agent()
    if Service.late_exit_code:
        exit_now(Service.late_exit_code)


after_leaving.append(_at_exit)
