"""DDP in which h x w ranks share each sample."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lite.adapters.nn import unsaved_buffer_names
from lite.collectives.watchdog import group_timeout
from lite.errors import CollectiveError, MisconfigurationException, check_count
from lite.handles import ModelHandle
from lite.runtime.cluster import Cluster
from lite.runtime.mesh import Axis, Mesh
from lite.strategy import MicroBatches
from lite.tensors.checksums import checksums

from ..common.replicas import check_same_model
from ..ddp.model import DDPModel
from ..ddp.strategy import DDPStrategy
from .gradients import GradientDivider
from .mesh import AXES, SPATIAL, Grid, tile_check_of
from .model import GridModel


class _Connected(NamedTuple):
    """What exists once the ranks are connected. It lasts as long as the mesh, which may serve several runs."""

    mesh: Mesh
    grid: Grid
    #: None on a grid of one tile.
    divider: GradientDivider | None


class GridStrategy(DDPStrategy):
    """Cuts each sample into tiles, one per rank. The remaining ranks form a data axis.

    Args:
        h: The number of tiles along the height.
        w: The number of tiles along the width. `h * w` must divide the number of processes.
        **kwargs: Those of `DDPStrategy`, except `process_group`, `device_mesh` and `ddp_comm_hook`.
    """

    _connected: _Connected | None = None

    def __init__(self, h: int = 1, w: int = 1, **kwargs: Any) -> None:
        check_count("h", h)
        check_count("w", w)
        for name in ("process_group", "device_mesh", "ddp_comm_hook"):
            if kwargs.get(name) is not None:
                raise MisconfigurationException(
                    f"GridStrategy sums gradients over the tiles and averages them over the data axis, which `{name}` "
                    "would change. Leave it out."
                )
        super().__init__(**kwargs)
        self.h = h
        self.w = w

    @property
    def grid(self) -> Grid:
        """This rank's place among the tiles. In a job of several processes it exists after the launch."""
        if self._connected is not None:
            return self._connected.grid
        if self.h * self.w == 1 and self.job.cluster.world_size == 1:
            return Grid()
        raise MisconfigurationException(
            "The grid exists once the processes are launched. Call `.launch()` first, or use it inside `run()`."
        )

    def validate(self) -> None:
        super().validate()
        self._connected = None
        self._model_class = GridModel if self.h * self.w > 1 else DDPModel
        processes = self.job.cluster.world_size
        if processes % (self.h * self.w):
            raise MisconfigurationException(
                f"`GridStrategy(h={self.h}, w={self.w})` needs a multiple of {self.h * self.w} processes, but the job "
                f"has {processes}. Change `devices` or the grid."
            )

    def for_one_process(self) -> "GridStrategy":
        single_tile = copy.copy(self)
        single_tile.h = 1
        single_tile.w = 1
        return single_tile

    def axes(self, cluster: Cluster) -> tuple[Axis, ...]:
        return (
            Axis("data", cluster.world_size // (self.h * self.w), splits_data=True, splits_weights=False),
            Axis("h", self.h, splits_data=False, splits_weights=False),
            Axis("w", self.w, splits_data=False, splits_weights=False),
        )

    def data_shard(self, cluster: Cluster) -> tuple[int, int]:
        mesh = Mesh(self.axes(cluster), cluster.global_rank)
        return mesh.data_index, mesh.data_count

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._connected is None or self._connected.mesh is not self.job.mesh:
            self._connected = self._connect()
        check = tile_check_of(self.grid)
        if self._connected.divider is not None:
            self._connected.divider.start_afresh()
        try:
            yield
        finally:
            check.stop()
            check.backwards_left = 0

    def setup_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        if self.h * self.w > 1:
            self._check_same_buffers(module)
        model = super().setup_model(module, move_to_device)
        if self._connected is not None and self._connected.divider is not None:
            assert isinstance(model, GridModel)
            model.tile_check = tile_check_of(self.grid)
            self._connected.divider.start_afresh()
        return model

    def _ignored_names(self, module: nn.Module) -> list[str]:
        """Non-persistent buffers hold what layers work out for their own tile."""
        names = super()._ignored_names(module)
        for prefix, layer in module.named_modules(remove_duplicate=False):
            names += [f"{prefix}.{name}" if prefix else name for name in unsaved_buffer_names(layer)]
        return names

    def backward(
        self, loss: Tensor, models: Sequence[ModelHandle], chosen: ModelHandle | None, *args: Any, **kwargs: Any
    ) -> None:
        if self._connected is None or self._connected.divider is None:
            super().backward(loss, models, chosen, *args, **kwargs)
            return
        trained = {id(parameter) for handle in self._ddp_optimizers for parameter in handle.parameters()}
        with self._connected.divider.dividing(loss, trained):
            # DDP takes the mean over all ranks, and this makes it a sum over the tiles.
            super().backward(loss * (self.h * self.w), models, chosen, *args, **kwargs)

    def closure_loss(self, value: float) -> float:
        divider = None if self._connected is None else self._connected.divider
        return value if divider is None else divider.whole_value(value)

    def forward_backward(self, batches: MicroBatches) -> Tensor:
        if self._connected is None or self._connected.divider is None:
            return super().forward_backward(batches)
        if not torch.is_grad_enabled():
            raise MisconfigurationException(
                "On a grid, `forward_backward` needs gradients: only the graph tells a tile's share from a whole loss."
            )
        parts = []
        for position in range(len(batches)):
            part = batches.backward(position, batches.loss_of(batches.take()))
            parts.append(part * self._connected.divider.shares_of_last_loss())
        return torch.stack(parts).sum()

    def _connect(self) -> _Connected:
        job = self.job
        shapes = job.channel.meet("GridStrategy", f"h={self.h}, w={self.w}")
        if len(set(shapes)) > 1:
            raise CollectiveError(f"The ranks ask for different grids:{job.channel.table(shapes)}")
        groups = {axis: self._group_beside_ddp(axis) for axis in AXES}
        grid = Grid(job.mesh.device_mesh(job.device.type, *AXES), groups)
        if job.mesh.size(*SPATIAL) == 1:
            return _Connected(job.mesh, grid, None)
        tiles = job.collectives(job.mesh.group(*SPATIAL)).channel
        return _Connected(job.mesh, grid, GradientDivider(grid, tiles))

    def _group_beside_ddp(self, axis: str) -> dist.ProcessGroup:
        """An axis that spans the job must not use the default group, as the mesh would.

        DDP sends its buckets there while the tiles exchange gradients, and not at the same moments on all ranks.
        """
        group = self.job.mesh.group(axis)
        if group is dist.group.WORLD and group.size() > 1:
            group = dist.new_group(timeout=group_timeout(self.job.timeout))
        return group

    def _check_same_buffers(self, module: nn.Module) -> None:
        """DDP would replace every tile's buffer with rank 0's, or abort on their sizes."""
        check_same_model(module, self.job, own_buffers=dict(module.named_buffers()))  # its error is the better one
        ignored = self._ignored_names(module)
        own = checksums({name: buffer.to_dense() for name, buffer in module.named_buffers() if name not in ignored})
        of_first_tile: dict[int, dict[str, int]] = {}
        differing: set[str] = set()
        for data_index, found in self.job.channel.meet("setup", (self.job.mesh.data_index, own)):
            expected = of_first_tile.setdefault(data_index, found)
            differing.update(name for name, _ in found.items() ^ expected.items())
        if differing:
            raise CollectiveError(
                f"The buffers {sorted(differing)[:8]} differ between the tiles, but a checkpoint keeps only one of "
                "each. Register a tile's own buffer with `persistent=False`, and seed all ranks alike for a random one."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connected": None}  # groups belong to the process that made them
