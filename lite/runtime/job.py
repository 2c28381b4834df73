"""The record of one run, which handles, loaders and checkpoints share, and the three things in it that change."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from lite.adapters.patches import Patches
from lite.collectives.channel import Channel
from lite.collectives.ops import Collectives
from lite.errors import MisconfigurationException, MisconfigurationRuntimeError
from lite.precision import PrecisionPlugin
from lite.runtime.cluster import Cluster
from lite.runtime.mesh import Axis, Mesh, replicate_axis


class Membership:
    """This process's place among the ranks. Only the launcher changes it, through `Job.join`.

    Objects made before the launch keep a reference to the job, and find their rank here afterwards.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.mesh = Mesh((replicate_axis(cluster.world_size),), cluster.global_rank)
        #: None until the ranks are connected.
        self.channel = Channel() if cluster.world_size == 1 else None
        self.subgroups: dict[dist.ProcessGroup, Collectives] = {}

    def arrange(self, axes: tuple[Axis, ...], timeout: float) -> None:
        """Called once, before the launch, with the strategy's axes."""
        self.mesh = Mesh(axes, self.cluster.global_rank, timeout)

    def join(self, cluster: Cluster, channel: Channel | None) -> None:
        if cluster == self.cluster and channel is self.channel:
            return  # another run on the same ranks goes on with the same groups
        self.cluster = cluster
        self.channel = channel
        self.mesh = self.mesh.seen_from(cluster.global_rank)
        self.subgroups = {}

    def __getstate__(self) -> dict[str, Any]:
        """Connections stay with the process that made them."""
        alone = self.channel is not None and self.cluster.world_size == 1
        return vars(self) | {"channel": Channel() if alone else None, "subgroups": {}}


class Ending:
    """What happens when the script's code ends. The runner starts it afresh for each run, and closes it."""

    def __init__(self) -> None:
        self.cleanup = ExitStack()
        #: The signal on which the job has saved and is stopping, or 0.
        self.stop_signal = 0
        #: Set by `autosave`, so that it can stop the job between two batches. A loader hands out each pass through
        #: `watch_pass(loader, batches, on_all_ranks)`, and counts the pass as ended only once that has returned.
        self.watch_pass: Callable[[Any, Iterator[Any], bool], Iterator[Any]] | None = None

    def begin_run(self) -> None:
        self.stop_signal = 0

    def stop_on(self, signal_number: int) -> None:
        self.stop_signal = signal_number

    def __reduce__(self) -> tuple[Any, ...]:
        return Ending, ()


class BatchBoundary:
    """The moment at which the loop's body is over: a loader hands out the next batch, or ends."""

    def __init__(self) -> None:
        #: Whether the script is in such a loop.
        self.is_ahead = False
        #: Each is called once, at that moment.
        self.actions: list[Callable[[], None]] = []

    def cross(self, goes_on: bool) -> None:
        self.is_ahead = goes_on
        while self.actions:
            self.actions.pop()()

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchBoundary, ()


class Notes:
    """What the user has been told, so that nothing is said twice."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            tqdm.write(f"Lite: {message}", sys.stderr, nolock=True)  # unlike `print`, this tears no progress bar


@dataclass(frozen=True, eq=False)
class Job:
    """What was chosen for a run, and the way to the other ranks."""

    membership: Membership
    #: This machine's devices, in the order of the local ranks.
    devices: tuple[torch.device, ...]
    precision: PrecisionPlugin
    #: How long a rank may wait for the others, in seconds.
    timeout: float
    #: Whether the ranks run the same loop, so that loaders and checkpoints may expect all of them.
    in_step: bool = True
    #: Whether ranks that should hold the same weights and settings are compared now and then.
    check_replicas: bool = True
    #: Whether random draws and batch statistics are kept independent of the process count.
    reproducible: bool = False
    ending: Ending = field(default_factory=Ending)
    patches: Patches = field(default_factory=Patches)
    batch_boundary: BatchBoundary = field(default_factory=BatchBoundary)
    notes: Notes = field(default_factory=Notes)

    @classmethod
    def alone(cls, device: torch.device, precision: PrecisionPlugin) -> "Job":
        """A job of this process only, for a model that has left the job that set it up."""
        return cls(Membership(Cluster()), (device,), precision, timeout=0)

    def join(self, cluster: Cluster, channel: Channel | None) -> None:
        """For launchers: this process is now that rank, and reaches the others through `channel`."""
        self.membership.join(cluster, channel)
        if channel is not None and channel.watchdog is not None:
            channel.watchdog.timeout = self.timeout
            channel.watchdog.serves = not self.in_step

    @property
    def cluster(self) -> Cluster:
        """Who this rank is, and on which machine."""
        return self.membership.cluster

    @property
    def mesh(self) -> Mesh:
        """Which ranks share data, which share weights, and the group of each axis."""
        return self.membership.mesh

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        # SLURM may show each task only its own GPU.
        return self.devices[self.cluster.local_rank % len(self.devices)]

    @property
    def cleanup(self) -> ExitStack:
        """Closed when the script's code ends."""
        return self.ending.cleanup

    @property
    def launched(self) -> bool:
        return self.membership.channel is not None

    @property
    def channel(self) -> Channel:
        """Checked exchanges among all ranks."""
        if self.membership.channel is None:
            raise MisconfigurationRuntimeError(
                f"The job's {self.cluster.world_size} processes have not been launched. Call `.launch()` first, or "
                "move this call into `run()` or into the function that you pass to `launch`."
            )
        return self.membership.channel

    @property
    def loop_channel(self) -> Channel:
        """Checked exchanges among the ranks that run this loop."""
        return self.channel if self.in_step else Channel()

    def collectives(self, group: dist.ProcessGroup | None = None) -> Collectives:
        """`all_gather`, `all_concat` and `all_reduce` within `group`, by default among all ranks."""
        if group is None or group is dist.group.WORLD:
            world = dist.group.WORLD if self.channel.size > 1 else None
            return Collectives(self.channel, world, self.device)
        if not isinstance(group, dist.ProcessGroup):
            raise MisconfigurationException(
                f"Rank {self.cluster.global_rank} is not a member of `group={group!r}`. Make the call on members only."
            )
        subgroups = self.membership.subgroups
        if group not in subgroups:
            meeting_device = torch.device("cpu") if "gloo" in dist.get_backend(group) else self.device
            channel = Channel(group, self.channel.watchdog, meeting_device)
            subgroups[group] = Collectives(channel, group, self.device)
        return subgroups[group]

    def say_once(self, message: str) -> None:
        """Tell the user, from rank 0, about a choice that Lite made."""
        if self.cluster.global_rank == 0:
            self.notes.say_once(message)
