"""The ranks over which experts are spread."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.runtime.mesh import Axis, Mesh, replicate_axis

from ..axes import SHARD_AXES, STAGE_AXES
from ..axis_group import AxisGroup
from ..subjobs import job_along
from ..tensor import TensorAxis


def check_expert_size(expert: int, sizes: Mapping[str, int]) -> None:
    """`sizes` are those of the other axes, without a -1."""
    ranks = math.prod(sizes.get(name, 1) for name in SHARD_AXES)
    if ranks % expert:
        raise MisconfigurationException(
            f"`expert={expert}` adds no processes: it must divide the number of ranks that shard the weights, which is "
            f"{ranks} here. Change the sizes or `devices`."
        )


class ExpertAxis(AxisGroup):
    """A second arrangement of the job's ranks, for the experts' weights. All ranks make it together.

    The axis takes `expert` of the ranks that shard the weights, each with its peers along the tensor axis. FSDP shards
    a rank's experts over the ranks that remain.

    Args:
        job: The whole job.
        expert: The strategy's argument.
        tensor: The tensor axis, if there is one.
        offloads: Whether weights are kept on the CPU.
    """

    call = "a layer of experts that are spread over ranks"
    advice = "Every rank must call each layer of experts, also with no tokens, since it computes for the others."

    def __init__(self, job: Job, expert: int, tensor: TensorAxis | None, offloads: bool) -> None:
        self.tensor = tensor
        #: How many ranks with different tokens send them to one expert.
        self.senders = expert
        mesh = _arranged_for_experts(job.mesh, expert)
        data_axes = ("replicate", "expert_shard") if mesh.size("replicate") > 1 else ("expert_shard",)
        #: FSDP's mesh for the experts. None where no other rank has the same ones, since FSDP would only copy them.
        self.data_mesh: DeviceMesh | None = None
        if mesh.size(*data_axes) > 1 or offloads:
            both = mesh.device_mesh(job.device.type, *data_axes, "expert")
            self.data_mesh = both[data_axes]
            own_mesh = both["expert"]
        else:
            own_mesh = mesh.device_mesh(job.device.type, "expert")
        self._shards = mesh.size("expert_shard")
        super().__init__(own_mesh, job_along(job, *STAGE_AXES))  # FSDP announces its collectives to those ranks too

    def template(self, weight: Tensor) -> DTensor:
        """A DTensor without values that says how a stack of the experts' weights is spread."""
        own = torch.empty(len(weight) // self.size, *weight.shape[1:], dtype=weight.dtype, device="meta")
        return DTensor.from_local(own, self.mesh, [Shard(0)], run_check=False)

    def fsdp_placement(self, weight: Tensor) -> Shard:
        """A rank may have fewer experts than there are ranks to shard them over, and FSDP would pad them."""
        fits_experts = len(weight) // self.size % self._shards == 0
        fits_rows = weight.ndim > 1 and weight.shape[1] % self._shards == 0
        return Shard(1 if fits_rows and not fits_experts else 0)


def _arranged_for_experts(mesh: Mesh, expert: int) -> Mesh:
    axes = (
        Axis("pipeline", mesh.size("pipeline"), splits_data=False, splits_weights=True),
        replicate_axis(mesh.size("replicate")),
        Axis("expert_shard", mesh.size(*SHARD_AXES) // expert, splits_data=True, splits_weights=True),
        Axis("expert", expert * mesh.size("tensor"), splits_data=True, splits_weights=True, has_dtensors=True),
    )
    return Mesh(axes, mesh.rank, mesh.timeout)
