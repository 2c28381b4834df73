"""A job as only some of its ranks see it, such as those of one pipeline stage."""

from dataclasses import dataclass, field, fields
from typing import Any

import torch.distributed as dist

from lite.collectives.channel import Channel
from lite.collectives.ops import Collectives
from lite.runtime.job import Job
from lite.runtime.mesh import Mesh


@dataclass(frozen=True)
class _SubMesh(Mesh):
    """Some axes of a mesh. Its ranks count from 0, and its groups are those of the whole mesh."""

    whole: Any = field(default=None, compare=False, repr=False)

    def group(self, *names: str) -> dist.ProcessGroup:
        group: dist.ProcessGroup = self.whole.group(*(axis.name for axis in self.axes if axis.name in names))
        return group


@dataclass(frozen=True, eq=False)
class _SubJob(Job):
    whole: Any = None
    submesh: Any = None

    @property
    def mesh(self) -> Mesh:
        mesh: Mesh = self.submesh
        return mesh

    @property
    def channel(self) -> Channel:
        return self.collectives().channel

    def collectives(self, group: dist.ProcessGroup | None = None) -> Collectives:
        if group is None and self.mesh.world_size == 1:
            return Collectives(Channel(), None, self.device)
        own_group = group or self.mesh.group(*(axis.name for axis in self.mesh.axes))
        collectives: Collectives = self.whole.collectives(own_group)
        return collectives


def job_along(job: Job, *names: str) -> Job:
    """The job of the ranks along these axes. Its `mesh`, `channel` and `collectives` know of no others.

    Its `cluster` stays that of the whole job. The job's `Connections` have made the groups.
    """
    mesh = job.mesh
    if mesh.size(*names) == mesh.world_size:
        return job
    axes = tuple(axis for axis in mesh.axes if axis.name in names)
    submesh = _SubMesh(axes, mesh.index(*names), mesh.timeout, whole=mesh)
    shared = {entry.name: getattr(job, entry.name) for entry in fields(Job)}
    return _SubJob(**shared, whole=job, submesh=submesh)
