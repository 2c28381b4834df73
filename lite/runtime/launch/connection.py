"""Starting and ending the process groups."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import ClassVar

import torch
import torch.distributed as dist

from lite.adapters import distributed, elastic
from lite.adapters.environment import OWN_LAUNCH
from lite.collectives.channel import Channel
from lite.collectives.watchdog import FINISHED, Watchdog, group_timeout
from lite.errors import CollectiveError
from lite.runtime.launch.lifelines import Lifelines
from lite.runtime.launch.placement import Placement
from lite.runtime.launch.rendezvous import Rendezvous, network_interface
from lite.runtime.mesh import Mesh
from lite.runtime.processes import environment

_FOREVER = timedelta(days=365)  # the watchdog keeps the time for Lite's own waits
_NCCL_ADVICE = "NCCL_DEBUG=INFO shows why. Between machines, NCCL_SOCKET_IFNAME chooses the interface."
_ISOLATED_GPUS_ADVICE = (
    "Each task sees only its own GPU, as with `--gpus-per-task`, and NCCL may need to see its neighbours'. Pass "
    "`--gpu-bind=none` to srun, or use `--gpus-per-node`."
)


def backend_for(device: torch.device, chosen: str | None) -> str:
    """The default group's backend."""
    return chosen or ("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")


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
        self._timeout = timeout
        self._abort = abort
        self._on_close = ExitStack()
        self._owns_group = not dist.is_initialized()  # the script may have called `init_process_group` itself
        self._ended_groups: set[str] = set()
        self._export(self.cluster.variables())
        if self.cluster.started_by is None:
            self._export({OWN_LAUNCH: "1"})
        if self._owns_group:
            with mesh.making_groups():
                self._start_group(rendezvous, device, backend)
        if self.cluster.world_size > 1:
            self.channel = self._open_channel(rendezvous.store)
        Connection.current = self

    def close(self, all_finished: Callable[[], None] = lambda: None) -> None:
        """Wait for the other ranks to finish too, and leave."""
        if self.channel.watchdog is not None:
            self.channel.meet(FINISHED)
            all_finished()
            self.channel.watchdog.stop()
            self.channel.meet(FINISHED)  # rank 0 hosts the store until every watchdog has stopped using it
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
        self._choose_interface(rendezvous.place)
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

        if "nccl" in backend and self.cluster.world_size > 1:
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
        interface = network_interface(place)
        if interface is None:
            return
        names = ["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"]
        if self.cluster.num_nodes == 1:  # between machines, NCCL may know a faster way than the route to rank 0
            names.append("NCCL_SOCKET_IFNAME")
        self._export({name: interface for name in names if name not in os.environ})

    def _open_channel(self, store: dist.Store) -> Channel:
        cluster = self.cluster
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
        one_supervisor_sees_all = cluster.started_by is None and cluster.num_nodes == 1
        if not one_supervisor_sees_all:
            lifelines = Lifelines(store, cluster, elastic.agent_would_restart(), watchdog.note_lost_rank)
            self._on_close.callback(lifelines.close)
        return Channel(group, watchdog)
