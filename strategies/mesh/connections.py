"""The groups, meshes and links that all of a job's models share, so that an optimizer may span them."""

from functools import cached_property

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lite.runtime.job import Job

from .axes import FABRIC_AXES, GRADIENT_AXES, PEER_AXES, SHARD_AXES, STAGE_AXES
from .expert import ExpertAxis
from .pipeline import Pipeline
from .subjobs import job_along
from .tensor import TensorAxis


class Connections:
    """All ranks make this together, and likewise ask for each of its properties the first time.

    Args:
        job: The whole job.
        expert: The strategy's argument.
        cpu_offload: Likewise.
    """

    def __init__(self, job: Job, expert: int, cpu_offload: bool) -> None:
        self._job = job
        self._mesh = mesh = job.mesh
        self._world = dist.group.WORLD
        self._expert = expert
        self._cpu_offload = cpu_offload
        # The ranks of one of these groups may first need it while they are by themselves.
        names = [axis.name for axis in mesh.axes]
        for chosen in (*([name] for name in names), mesh.data_axes, SHARD_AXES, GRADIENT_AXES, PEER_AXES, STAGE_AXES):
            if mesh.size(*chosen) > 1:
                mesh.group(*chosen)

    def are_current(self, job: Job) -> bool:
        """False after another launch, whose groups are new."""
        return self._mesh is job.mesh and self._world is dist.group.WORLD

    @cached_property
    def _meshes(self) -> tuple[DeviceMesh, DeviceMesh | None]:
        """For data and for the tensor axis. FSDP joins the two, and so both come from one mesh."""
        mesh = self._mesh
        copies = ("replicate",) if mesh.size("replicate") > 1 else ()
        if mesh.size("tensor") == 1:
            return mesh.device_mesh(self._job.device.type, *copies, SHARD_AXES), None
        both = mesh.device_mesh(self._job.device.type, *copies, SHARD_AXES, "tensor")
        return both[*copies, "shard"], both["tensor"]

    @property
    def data_mesh(self) -> DeviceMesh:
        """FSDP's mesh."""
        return self._meshes[0]

    def tensor_axis(self) -> TensorAxis | None:
        """A new one for each model, since it keeps what that model's trial has found."""
        mesh = self._meshes[1]
        return None if mesh is None else TensorAxis(mesh, job_along(self._job, "tensor"))

    @cached_property
    def expert_axis(self) -> ExpertAxis:
        return ExpertAxis(self._job, self._expert, self.tensor_axis(), self._cpu_offload)

    @cached_property
    def pipeline(self) -> Pipeline | None:
        return Pipeline(self._job) if self._mesh.size("pipeline") > 1 else None

    @cached_property
    def fabric_mesh(self) -> DeviceMesh:
        """The shard and tensor axes under Fabric's names."""
        both = self._mesh.device_mesh(self._job.device.type, *FABRIC_AXES.values())
        groups = both.get_all_groups()
        return DeviceMesh.from_group(groups, both.device_type, both.mesh, mesh_dim_names=tuple(FABRIC_AXES))
