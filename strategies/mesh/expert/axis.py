"""The ranks over which experts are spread, and the all-to-all between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lite.adapters.tensors import in_backward
from lite.collectives.channel import Channel
from lite.collectives.order import Topic
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.runtime.mesh import Axis, Mesh, replicate_axis

from ..axes import SHARD_AXES, STAGE_AXES
from ..subjobs import job_along
from ..tensor import TensorAxis

_CALL = "a layer of experts that are spread over ranks"
_ADVICE = "Every rank must call each layer of experts, also with no tokens, since it computes for the others."


def check_expert_size(expert: int, sizes: Mapping[str, int]) -> None:
    """`sizes` are those of the other axes, without a -1."""
    ranks = math.prod(sizes.get(name, 1) for name in SHARD_AXES)
    if ranks % expert:
        raise MisconfigurationException(
            f"`expert={expert}` adds no processes: it must divide the number of ranks that shard the weights, which is "
            f"{ranks} here. Change the sizes or `devices`."
        )


@dataclass(frozen=True)
class Route:
    """How many rows this rank sends to each rank, and receives from each."""

    #: What is sent, in the words of an error.
    subject: str
    sent: list[int]
    received: list[int]

    def back(self) -> "Route":
        return Route(f"the way back of {self.subject}", self.received, self.sent)


class ExpertAxis:
    """A second arrangement of the job's ranks, for the experts' weights. All ranks make it together.

    The axis takes `expert` of the ranks that shard the weights, each with its peers along the tensor axis. FSDP shards
    a rank's experts over the ranks that remain.

    Args:
        job: The whole job.
        expert: The strategy's argument.
        tensor: The tensor axis, if there is one.
        offloads: Whether weights are kept on the CPU.
    """

    def __init__(self, job: Job, expert: int, tensor: TensorAxis | None, offloads: bool) -> None:
        self.job = job
        self.tensor = tensor
        #: How many ranks with different tokens send them to one expert.
        self.senders = expert
        self.size = expert * job.mesh.size("tensor")
        mesh = _arranged_for_experts(job.mesh, expert)
        data_axes = ("replicate", "expert_shard") if mesh.size("replicate") > 1 else ("expert_shard",)
        #: FSDP's mesh for the experts. None where no other rank has the same ones, since FSDP would only copy them.
        self.data_mesh: DeviceMesh | None = None
        if mesh.size(*data_axes) > 1 or offloads:
            both = mesh.device_mesh(job.device.type, *data_axes, "expert")
            self.data_mesh = both[data_axes]
            self._mesh = both["expert"]
        else:
            self._mesh = mesh.device_mesh(job.device.type, "expert")
        self._shards = mesh.size("expert_shard")
        self._channel = Channel(self._mesh.get_group(), job.channel.watchdog, job.device)
        #: FSDP announces its collectives here too.
        self._stage_channel = job_along(job, *STAGE_AXES).channel

    def template(self, weight: Tensor) -> DTensor:
        """A DTensor without values that says how a stack of the experts' weights is spread."""
        own = torch.empty(len(weight) // self.size, *weight.shape[1:], dtype=weight.dtype, device="meta")
        return DTensor.from_local(own, self._mesh, [Shard(0)], run_check=False)

    def fsdp_placement(self, weight: Tensor) -> Shard:
        """A rank may have fewer experts than there are ranks to shard them over, and FSDP would pad them."""
        fits_experts = len(weight) // self.size % self._shards == 0
        fits_rows = weight.ndim > 1 and weight.shape[1] % self._shards == 0
        return Shard(1 if fits_rows and not fits_experts else 0)

    def find_route(self, layer: str, counts: Tensor) -> tuple[Route, Tensor]:
        """Tell each rank how many rows its experts get. This is the one place where the host reads values.

        Args:
            layer: The name of the layer.
            counts: This rank's number of rows for each of its experts.

        Returns:
            The route, and the numbers of rows that arrive, by sender and then by expert.
        """
        sent = counts.view(self.size, -1)
        received = self.all_to_all(sent, Route(f"the counts of {layer}", [1] * self.size, [1] * self.size))
        sent_rows, received_rows = torch.stack([sent.sum(1), received.sum(1)]).tolist()
        return Route(f"the tokens of {layer}", sent_rows, received_rows), received.flatten()

    def send(self, rows: Tensor, route: Route) -> Tensor:
        """`all_to_all`, with a backward that sends the gradients back."""
        arrived: Tensor = _Send.apply(rows, route, self)  # type: ignore[no-untyped-call]
        return arrived

    def all_to_all(self, rows: Tensor, route: Route) -> Tensor:
        self._stage_channel.announce(Topic("backward" if in_backward() else "forward", route.subject, _ADVICE))
        arrived = rows.new_empty(sum(route.received), *rows.shape[1:])
        aliases = arrived.detach(), rows.detach().contiguous()  # the backend may hold them, but not their graphs
        work = dist.all_to_all_single(*aliases, route.received, route.sent, group=self._channel.group, async_op=True)
        self._channel.wait(_CALL, work)
        return arrived


def _arranged_for_experts(mesh: Mesh, expert: int) -> Mesh:
    axes = (
        Axis("pipeline", mesh.size("pipeline"), splits_data=False, splits_weights=True),
        replicate_axis(mesh.size("replicate")),
        Axis("expert_shard", mesh.size(*SHARD_AXES) // expert, splits_data=True, splits_weights=True),
        Axis("expert", expert * mesh.size("tensor"), splits_data=True, splits_weights=True, has_dtensors=True),
    )
    return Mesh(axes, mesh.rank, mesh.timeout)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, route: Route, axis: ExpertAxis) -> Tensor:
        context.route = route
        context.axis = axis
        return axis.all_to_all(rows, route)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.axis.send(gradient, context.route.back()), None, None
