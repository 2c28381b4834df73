"""torch's elastic agent, which is the engine of torchrun and of `lite run`, and the store at which ranks meet."""

import io
import json
import logging
import os
import pickle
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto
from pathlib import Path
from subprocess import Popen
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from lite.adapters import PrivateNames
from lite.adapters.patches import patched

PRIVATE_NAMES: PrivateNames = (
    "torch.distributed.TCPStore.clone",
    "torch.distributed.elastic.agent.server.local_elastic_agent.LocalElasticAgent._start_workers",
    "torch.distributed.elastic.agent.server.local_elastic_agent.LocalElasticAgent._stop_workers",
    "torch.distributed.elastic.agent.server.local_elastic_agent.LocalElasticAgent._monitor_workers",
    ("torch.distributed.elastic.agent.server.local_elastic_agent.LocalElasticAgent", "_pcontext"),
    ("torch.distributed.elastic.agent.server.local_elastic_agent.LocalElasticAgent", "_remaining_restarts"),
    ("torch.distributed.elastic.multiprocessing.api.SubprocessContext", "subprocess_handlers"),
    ("torch.distributed.elastic.multiprocessing.api.PContext", "error_files"),
    "torch.distributed.elastic.rendezvous.dynamic_rendezvous.pickle",
    "torch.distributed.elastic.rendezvous.dynamic_rendezvous._RendezvousState",
    "torch.distributed.elastic.rendezvous.dynamic_rendezvous._NodeDesc",
    ("torch.distributed.elastic.rendezvous.dynamic_rendezvous", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"),
    ("torch.distributed.elastic.multiprocessing.errors.error_handler.ErrorHandler", "extraInfo"),
    ("torch.distributed.elastic.multiprocessing.errors.error_handler.ErrorHandler", "py_callstack"),
    ("torch.distributed.elastic.agent.server.local_elastic_agent", "TORCHELASTIC_USE_AGENT_STORE"),
)

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_AGENT_STATE_MODULE = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
#: torch's agents otherwise keep the first round's store, and a machine that joins later is never told of it.
ELASTIC_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
_JOIN_SECONDS = 900  # torchrun's
_HOST_SECONDS = 300  # how long an elastic agent waits for the machine with the store
_LAST_CALL_SECONDS = 10  # how long an elastic job that has enough machines waits for more


def separate_client(store: dist.Store, prefix: str) -> dist.Store:
    """The same store over a connection of its own, so that a thread is not held up by another's blocking call."""
    return dist.PrefixStore(prefix, store.clone())  # type: ignore[attr-defined]


def open_store(address: str, port: int, timeout: float, listener: socket.socket | None) -> dist.Store:
    """Connect to the job's store. With `listener`, host it there: left to itself, it listens on every interface."""
    return dist.TCPStore(
        address,
        port,
        is_master=listener is not None,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=None if listener is None else listener.detach(),
    )


def agent_hosts_store() -> bool:
    """Whether the agent that started this rank already serves a store at MASTER_PORT."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def agent_would_restart() -> bool:
    """Whether this rank's agent starts the job again after a failure."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def is_closed_connection(error: BaseException) -> bool:
    """Whether this is gloo's or the store's word that the other side is gone. Only the text tells."""
    return isinstance(error, RuntimeError | ConnectionError) and "by peer" in str(error)


def agents_error_file() -> Path | None:
    """Where the agent that has started this rank, if one has, looks for the cause of its failure."""
    return Path(os.environ[_ERROR_FILE]) if os.environ.get(_ERROR_FILE) else None


def write_error_file(path: Path, summary: str, traceback: str, facts: Mapping[str, Any], is_cause: bool) -> None:
    """Write in the format of torch's `record`, which works only as a decorator."""
    # torchrun blames the earliest failure, in whole seconds. One that only followed from another must come later.
    timestamp = int(time.time()) + (0 if is_cause else 2)
    details = {**facts, "py_callstack": traceback, "timestamp": str(timestamp)}
    draft = path.with_name(f"draft-{uuid.uuid4().hex}")  # the agent may end this rank at any moment
    draft.write_text(json.dumps({"message": {"message": summary, "extraInfo": details}}))
    draft.replace(path)


def read_error_file(path: Path) -> tuple[str, dict[str, Any]] | None:
    """The traceback and the facts. A file from torch's `record` has none of Lite's."""
    try:
        details = json.loads(path.read_text())["message"]["extraInfo"]
        return details["py_callstack"].rstrip(), details
    except (OSError, ValueError, KeyError, TypeError):  # there is none, or `record` was killed while it wrote
        return None


@dataclass(frozen=True)
class AgentPlan:
    """What one machine's agent is to start, and where it meets the other machines."""

    #: What follows `python` on each rank's command line.
    arguments: Sequence[str]
    processes: int
    min_nodes: int
    max_nodes: int
    #: In an elastic job, the agents choose it anew in each round.
    node_rank: int
    address: str
    port: int
    run_id: str
    max_restarts: int
    #: In an elastic job, where the other machines reach this one.
    own_address: str | None = None

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes


class Worker(NamedTuple):
    """A rank that the agent has started."""

    rank: int
    process: Popen[bytes]
    error_file: Path


class Decision(Enum):
    """What the agent is to do next."""

    KEEP_WATCHING = auto()
    #: What torch would: end with success, or restart after a failure while restarts remain.
    GO_BY_EXIT_CODES = auto()
    #: Restart, and do not count it.
    RESTART = auto()
    END = auto()


class Monitor(Protocol):
    """Decides for the agent, which by itself gives ranks 30 s to stop, and cannot tell a saved stop from a crash."""

    def started(self, workers: Sequence[Worker], num_nodes: int) -> None:
        """Called after the agent has installed its own signal handlers, so this may replace them."""

    def decide(self) -> Decision:
        """Called several times a second. It may block, and the agent does nothing meanwhile."""

    def before_stopping_ranks(self) -> None:
        """Called before the agent ends the ranks that still run, as it does when a machine joins."""

    def leaves_job_to_others(self) -> bool:
        """Asked at the end: whether the other machines of an elastic job may go on."""


class AgentsLostTouch(Exception):
    """The machines' agents could not form a job, or the one that hosts their store is gone."""


def run_agent(plan: AgentPlan, listener: socket.socket | None, monitor: Monitor) -> None:
    """Run the ranks to their end, restarts included. `monitor` knows how they ended.

    If a signal stops the agent, this raises `SystemExit` with the shell's code for it.

    Args:
        plan: What to start.
        listener: On the machine that hosts the agents' store, its bound socket.
        monitor: Watches the ranks.
    """
    from torch.distributed.elastic.agent.server.api import WorkerSpec
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.rendezvous import RendezvousError

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # its report would bury the cause
    try:
        with _rendezvous(plan, listener) as handler, tempfile.TemporaryDirectory(prefix="lite-") as logs:
            spec = WorkerSpec(
                role="default",
                local_world_size=plan.processes,
                entrypoint=sys.executable,
                args=tuple(argument.replace("$", "$$") for argument in plan.arguments),  # it reads them as templates
                rdzv_handler=handler,
                max_restarts=plan.max_restarts,
                local_addr=plan.own_address,
            )
            _agent_class(monitor)(spec, DefaultLogsSpecs(logs)).run()
            if not monitor.leaves_job_to_others():
                handler.shutdown()
    except SignalException as stop:
        raise SystemExit(128 + int(stop.sigval)) from None
    except (RendezvousError, dist.DistError) as error:
        raise AgentsLostTouch(f"{type(error).__name__}: {error}".rstrip(": ")) from error


class _AgentStateUnpickler(pickle.Unpickler):
    """torch's elastic agents keep their state in the store as a pickle. This reads its plain records and no more."""

    def find_class(self, module: str, name: str) -> Any:
        is_time = module == "datetime" and name in ("datetime", "timedelta", "timezone")
        is_record = module == _AGENT_STATE_MODULE and name in ("_RendezvousState", "_NodeDesc")
        if not (is_time or is_record):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of the agents' state")
        return super().find_class(module, name)

    @classmethod
    def in_place_of(cls, module: Any) -> SimpleNamespace:
        return SimpleNamespace(**vars(module) | {"loads": lambda pickled: cls(io.BytesIO(pickled)).load()})


@contextmanager
def _rendezvous(plan: AgentPlan, listener: socket.socket | None) -> Iterator[Any]:
    from torch.distributed.elastic.rendezvous import RendezvousParameters, dynamic_rendezvous
    from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

    # The agent's store would listen on every interface. It shares this one's server, for as long as this one lives.
    _server = None
    if listener is not None:
        _server = dist.TCPStore(
            plan.address, plan.port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
    options: dict[str, Any] = {"rank": plan.node_rank, "timeout": _JOIN_SECONDS}
    if plan.is_elastic:
        options = {"is_host": False, "join_timeout": _JOIN_SECONDS, "last_call_timeout": _LAST_CALL_SECONDS}
        options["read_timeout"] = _HOST_SECONDS
    backend = "c10d" if plan.is_elastic else "static"
    host = f"[{plan.address}]" if ":" in plan.address else plan.address
    parameters = RendezvousParameters(
        backend, f"{host}:{plan.port}", plan.run_id, plan.min_nodes, plan.max_nodes, plan.own_address, **options
    )
    with patched(dynamic_rendezvous, "pickle", _AgentStateUnpickler.in_place_of):
        yield get_rendezvous_handler(parameters)


def _agent_class(monitor: Monitor) -> Callable[..., Any]:
    """These methods are those that torch documents for subclasses. Its package is slow to import, hence in here."""
    from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

    class Agent(LocalElasticAgent):
        def _start_workers(self, worker_group: Any) -> dict[int, Any]:
            pids: dict[int, Any] = super()._start_workers(worker_group)
            context: Any = self._pcontext
            workers = []
            for worker in worker_group.workers:
                process = context.subprocess_handlers[worker.local_rank].proc
                workers.append(Worker(worker.global_rank, process, Path(context.error_files[worker.local_rank])))
            monitor.started(workers, worker_group.group_world_size)
            return pids

        def _stop_workers(self, *arguments: Any, **options: Any) -> None:
            monitor.before_stopping_ranks()
            super()._stop_workers(*arguments, **options)

        def _monitor_workers(self, worker_group: Any) -> Any:
            decision = monitor.decide()
            if decision is Decision.KEEP_WATCHING:
                return RunResult(WorkerState.HEALTHY)
            if decision is Decision.GO_BY_EXIT_CODES:
                return super()._monitor_workers(worker_group)
            self._remaining_restarts = self._remaining_restarts + 1 if decision is Decision.RESTART else 0
            return RunResult(WorkerState.FAILED)

    return Agent
