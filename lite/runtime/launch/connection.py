"""Starting and ending the process groups."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from lite.adapters import distributed, elastic
from lite.adapters.environment import OWN_LAUNCH
from lite.adapters.exits import Outcome
from lite.collectives.channel import Channel
from lite.collectives.status import peer_ended_error
from lite.collectives.watchdog import FINISHED, Watchdog, group_timeout
from lite.errors import CollectiveError
from lite.runtime.launch.lifelines import Lifelines
from lite.runtime.launch.network import interface_of
from lite.runtime.launch.placement import Placement
from lite.runtime.launch.rendezvous import Rendezvous
from lite.runtime.mesh import Mesh
from lite.runtime.processes import environment

_FOREVER = timedelta(days=365)  # the watchdog keeps the time for Lite's own waits
_FINALIZE_SECONDS = 10  # for the loggers of a process that is about to end
_NCCL_ADVICE = "NCCL_DEBUG=INFO shows why. Between machines, NCCL_SOCKET_IFNAME chooses the interface."
_ISOLATED_GPUS_ADVICE = (
    "Each task sees only its own GPU, as with `--gpus-per-task`, and NCCL may need to see its neighbours'. Pass "
    "`--gpu-bind=none` to srun, or use `--gpus-per-node`."
)


def backend_for(device: torch.device, chosen: str | None) -> str:
    """The default group's backend."""
    return chosen or ("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")


class _Leaving(NamedTuple):
    """The message of a rank that is about to leave the job."""

    outcome: Outcome


class Connection:
    """This process's membership of a job. Like torch's default group, there is one at most.

    Args:
        rendezvous: This rank's place, and the store at which the ranks have met.
        mesh: The job's mesh, in which the default group serves all ranks.
        device: This rank's device.
        backend: The default group's backend.
        timeout: How long a rank may wait for the others, in seconds.
        abort: Ends the job from another thread.
    """

    current: ClassVar["Connection | None"] = None

    def __init__(
        self,
        rendezvous: Rendezvous,
        mesh: Mesh,
        device: torch.device,
        backend: str,
        timeout: float,
        abort: Callable[[BaseException], None],
    ) -> None:
        self.cluster = rendezvous.place.cluster
        self.channel = Channel()
        #: Are told the job's outcome when all ranks have ended, and from any thread when one has failed.
        self.end_listeners: list[Callable[[Outcome], None]] = []
        #: Whether this rank's code has ended while other ranks still needed it.
        self.ended_early = False
        self._timeout = timeout
        self._abort = abort
        self._on_close = ExitStack()
        self._owns_group = not dist.is_initialized()  # the script may have called `init_process_group` itself
        self._ended_groups: set[str] = set()
        self._export(self.cluster.variables())
        if self.cluster.started_by is None:
            self._export({OWN_LAUNCH: "1"})
        self._choose_interface(rendezvous.place)
        if self._owns_group:
            with mesh.making_groups():
                self._start_group(rendezvous, device, backend)
        if self.cluster.world_size > 1:
            self.channel = self._open_channel(rendezvous)
        Connection.current = self

    def meet_at_end(self, message: Any = None) -> list[Any]:
        """Wait until the script's code has ended on every rank, and return their messages. Raises if one has failed."""
        replies = self._meet_as_finished(message)
        leaving = [rank for rank, reply in enumerate(replies) if isinstance(reply, _Leaving)]
        if leaving:
            raise peer_ended_error(
                f"Rank(s) {leaving} left the job by an exit, or an exception that the script caught."
            )
        return replies

    def close(self, outcome: Outcome = Outcome.SUCCESS, all_finished: Callable[[], None] = lambda: None) -> None:
        """Wait for the other ranks to finish too, and leave. `outcome` is this rank's."""
        if self.channel.watchdog is not None:
            replies: list[Any] = [None]
            while not all(isinstance(reply, _Leaving) for reply in replies):  # the others are in `meet_at_end`
                replies = self._meet_as_finished(_Leaving(outcome))
            all_finished()
            self._announce(max(reply.outcome for reply in replies))
            self.channel.meet(FINISHED)  # the loggers may have taken a while
            self.channel.watchdog.stop()
            self.channel.meet(FINISHED)  # rank 0 hosts the store until every watchdog has stopped using it
        self._release()

    def abandon(self) -> None:
        """Leave without the other ranks, and end their waits for this one."""
        self.announce_failure()
        self.channel.disconnect()
        self._release()

    @classmethod
    def announce_failure(cls) -> None:
        """For any thread. The training thread may be stuck inside a logger, so this waits only for a while."""
        connection = cls.current
        if connection is None or not connection.end_listeners:
            return
        if connection.cluster.global_rank > 0:  # once this process ends, its launcher may kill rank 0 and the loggers
            connection._lifelines.cut(_FINALIZE_SECONDS)
            return
        thread = threading.Thread(target=connection._announce, args=[Outcome.FAILED], daemon=True)
        try:
            thread.start()
        except RuntimeError:  # some versions of Python start none in an exit handler
            thread.run()
        else:
            thread.join(_FINALIZE_SECONDS)

    def _announce(self, outcome: Outcome) -> None:
        for listener in self.end_listeners:
            listener(outcome)

    def _meet_as_finished(self, message: Any) -> list[Any]:
        try:
            return self.channel.meet(FINISHED, message)
        except CollectiveError:
            self.ended_early = True
            raise

    def _release(self) -> None:
        self._end_groups()
        self._on_close.close()
        Connection.current = None

    def _end_groups(self) -> None:
        """End the threads of Lite's groups. One that frees a tensor while Python shuts down aborts the process."""
        if dist.is_initialized():
            if self._owns_group:
                dist.destroy_process_group()
            elif self.channel.group in distributed.live_groups():
                dist.destroy_process_group(self.channel.group)
        self.channel.group = None  # the threads last as long as any reference does

    def _export(self, variables: dict[str, str]) -> None:
        self._on_close.enter_context(environment(**variables))

    def _start_group(self, rendezvous: Rendezvous, device: torch.device, backend: str) -> None:
        if not {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"} & os.environ.keys():
            self._export({"TORCH_FR_BUFFER_SIZE": "2000"})  # the watchdog reads this recorder; torch 2.9 leaves it off
        # The recorder keeps an earlier job's groups, across a fork too, and new groups reuse their names.
        self._ended_groups = set(distributed.group_counts())

        def start(device_id: torch.device | None) -> None:
            dist.init_process_group(
                backend,
                store=rendezvous.store,
                rank=self.cluster.global_rank,
                world_size=self.cluster.world_size,
                timeout=group_timeout(self._timeout),
                device_id=device_id,
            )

        if self.cluster.world_size == 1:
            excepthook = sys.excepthook
            start(None)
            sys.excepthook = excepthook  # torch's own would outlast the job, and only adds the rank to a traceback
        elif "nccl" in backend:
            # Without its device, NCCL connects inside the first collective, where no timeout applies.
            with self._connecting_nccl():
                start(device)
        else:
            start(None)

    @contextmanager
    def _connecting_nccl(self) -> Iterator[None]:
        advice = _NCCL_ADVICE
        if self.cluster.started_by == "SLURM" and torch.cuda.device_count() < self.cluster.local_size:
            advice = f"{_ISOLATED_GPUS_ADVICE} {advice}"
        problem = f"Rank {self.cluster.global_rank} could not start NCCL"
        timer = threading.Timer(self._timeout, self._abort, [CollectiveError(f"{problem} within `timeout`. {advice}")])
        timer.daemon = True
        timer.start()
        try:
            yield
        except dist.DistBackendError as error:
            raise CollectiveError(f"{problem}: {error}\n{advice}") from error
        finally:
            timer.cancel()

    def _choose_interface(self, place: Placement) -> None:
        interface = interface_of(place.own_address())
        if interface is None:
            return
        names = ["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"]
        if self.cluster.num_nodes == 1:  # between machines, NCCL may know a faster way than the route to rank 0
            names.append("NCCL_SOCKET_IFNAME")
        self._export({name: interface for name in names if name not in os.environ})

    def _open_channel(self, rendezvous: Rendezvous) -> Channel:
        cluster = self.cluster
        store = rendezvous.store
        # A group of its own, so that a meeting is never matched with an engine's collective.
        group = dist.new_group(backend="gloo", timeout=_FOREVER)
        # One collective puts a group on the flight recorder's list, before the watchdog first reads it.
        dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
        if "gloo" in dist.get_backend():
            dist.all_reduce(torch.zeros(1, device="cpu"))
        own_store = elastic.separate_client(store, "lite")
        watchdog = Watchdog(
            own_store, cluster.global_rank, cluster.world_size, self._timeout, self._abort, self._ended_groups
        )

        def on_loss(name: str) -> None:
            watchdog.note_lost_rank(name)
            if Connection.current is self and cluster.global_rank == 0:
                self.announce_failure()  # whatever has started this rank is about to kill it

        self._lifelines = Lifelines(store, rendezvous.place, elastic.agent_would_restart(), on_loss)
        self._on_close.callback(self._lifelines.close)
        return Channel(group, watchdog)
