"""What one LightningLite shares with its handles, loaders and checkpoints while it runs."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from lite.cluster import Cluster
from lite.collectives.channel import Channel
from lite.collectives.ops import Collectives
from lite.errors import MisconfigurationException
from lite.precision import LossScale, PrecisionPlugin


class Job:
    """Objects made before the launch keep a reference to this, and find their rank in it afterwards."""

    def __init__(self, cluster: Cluster, devices: list[torch.device], precision: PrecisionPlugin, timeout: float):
        self.devices, self.precision, self.timeout = devices, precision, timeout
        self.loss_scale = LossScale() if precision.scales_loss else None
        #: Ranks with the same index get the same batches; there are `shard_count` different ones.
        self.shard_index, self.shard_count = cluster.global_rank, cluster.world_size
        #: Whether the ranks run the same loop, so that loaders and checkpoints may expect all of them.
        self.in_step = True
        #: Set by `accumulate`: the current batch's share of its window, and whether more batches follow in it.
        self.loss_weight: float | None = None
        self.mid_window = False
        #: Whether a window is out, and no `backward` has been scaled in it yet.
        self.unscaled_window = False
        #: The passes that loops over loaders are in.
        self.open_passes: list[Any] = []
        #: The signal on which `autosave` has saved and is ending the job.
        self.stop_signal = 0
        #: Closed when the job ends.
        self.cleanup = ExitStack()
        self.cluster = cluster
        self._channel = Channel() if cluster.world_size == 1 else None
        self._subgroups: dict[dist.ProcessGroup, Collectives] = {}
        self._said: set[str] = set()

    def join(self, cluster: Cluster, channel: Channel | None) -> None:
        self.cluster, self._channel = cluster, channel
        self._subgroups.clear()
        if channel is not None and channel.watchdog is not None:
            channel.watchdog.timeout, channel.watchdog.serves = self.timeout, not self.in_step

    @property
    def device(self) -> torch.device:
        # SLURM may show each task only its own GPU.
        return self.devices[self.cluster.local_rank % len(self.devices)]

    @property
    def launched(self) -> bool:
        return self._channel is not None

    @property
    def channel(self) -> Channel:
        """The meeting place of all ranks."""
        if self._channel is None:
            raise MisconfigurationException(
                f"The job's {self.cluster.world_size} processes have not been launched. Call `.launch()` first, or "
                "move this call into `run()` or into the function that you pass to `launch`."
            )
        return self._channel

    @property
    def loop_channel(self) -> Channel:
        """The meeting place of the ranks that run this loop."""
        return self.channel if self.in_step else Channel()

    def collectives(self, group: dist.ProcessGroup | None = None) -> Collectives:
        if group is None or group is dist.group.WORLD:
            return Collectives(self.channel, dist.group.WORLD if self.channel.size > 1 else None, self.device)
        if not isinstance(group, dist.ProcessGroup):
            raise MisconfigurationException(
                f"Rank {self.cluster.global_rank} is not a member of `group={group!r}`. Make the call on members only."
            )
        if group not in self._subgroups:
            device = torch.device("cpu") if "gloo" in dist.get_backend(group) else self.device
            self._subgroups[group] = Collectives(Channel(group, self.channel.watchdog, device), group, self.device)
        return self._subgroups[group]

    def say_once(self, message: str) -> None:
        """Tell the user, from rank 0, about a choice that Lite made."""
        if self.cluster.global_rank == 0 and message not in self._said:
            self._said.add(message)
            print(f"Lite: {message}", file=sys.stderr, flush=True)

    def __getstate__(self) -> dict[str, Any]:
        channel = self._channel if self.cluster.world_size == 1 else None
        fresh = {"_subgroups": {}, "cleanup": ExitStack(), "open_passes": []}
        return vars(self) | fresh | {"_channel": channel and Channel()}
