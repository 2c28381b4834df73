"""fairscale's OSS and ShardedDataParallel, driven through their private side.

ShardedDataParallel prepares in its forward and sends each gradient once after that. Its public methods cannot
send some gradients, wait for what is on its way, or send the weights without a step of OSS's own optimizer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lite.adapters import PrivateNames
from lite.adapters.tensors import is_view

from ..common.replicas import unflatten_into

PRIVATE_NAMES: PrivateNames = (
    "fairscale.optim.OSS._broadcast_params",
    "fairscale.optim.OSS._param_to_rank",
    ("fairscale.optim.OSS", "buckets"),
    "fairscale.nn.data_parallel.ShardedDataParallel._consume_work_handles",
    ("fairscale.nn.data_parallel.ShardedDataParallel", "_bucket_flush_callback_set"),
    ("fairscale.nn.data_parallel.ShardedDataParallel", "_grad_hooks"),
    ("fairscale.nn.data_parallel.ShardedDataParallel", "_grad_to_be_reduced"),
    ("fairscale.nn.data_parallel.ShardedDataParallel", "_manual_reduce"),
    ("fairscale.nn.data_parallel.ShardedDataParallel", "_trainable_params"),
)

#: Below this size, a call costs more than the bytes that it sends.
_SMALL_BYTES = 256 << 10


class Owners:
    """OSS picks the parameters' owners, and makes each rank's weights views of one buffer."""

    def __init__(self, parameters: list[Tensor], group: dist.ProcessGroup) -> None:
        from fairscale.optim import OSS

        self.parameters = parameters
        self.group = group
        with all_trainable(parameters):
            self.oss = OSS(parameters, optim=lambda groups: SimpleNamespace(param_groups=groups), group=group)

    @property
    def by_parameter(self) -> dict[Tensor, int]:
        owners: dict[Tensor, int] = self.oss._param_to_rank
        return owners

    def flat_weights(self) -> list[Tensor]:
        """Each rank's buffer, for parameters on one device. It is empty if the rank owns none."""
        (buckets,) = self.oss.buckets.values()
        empty = self.parameters[0].detach().new_empty(0)
        return [buckets[rank].buffer if rank in buckets else empty for rank in range(self.group.size())]


class FairscaleReducer:
    """ShardedDataParallel sends the gradients to their owners, through the process group."""

    def __init__(self, owners: Owners) -> None:
        from fairscale.nn.data_parallel import ShardedDataParallel

        self._oss = owners.oss
        self._owners = owners
        #: Biases and the like, which `wait` sends in one call.
        self._small: list[Tensor] = []
        with all_trainable(owners.parameters):
            sharded_ddp = ShardedDataParallel(
                nn.ParameterList(owners.parameters),
                self._oss,
                process_group=owners.group,
                sync_models_at_startup=False,
                reduce_buffer_size=0,  # gradients must stay views of a buffer, which `zero_grad` undoes
            )
            sharded_ddp.refresh_trainable()
        # Its hooks would send the gradients in the order of their arrival, which may differ between the ranks.
        for hook in sharded_ddp._grad_hooks:
            hook.remove()
        sharded_ddp._bucket_flush_callback_set = True  # nor is it to wait at the end of a backward
        sharded_ddp._grad_to_be_reduced = [False] * len(owners.parameters)
        self._sharded_ddp = sharded_ddp
        self._indices = {parameter: index for index, parameter in enumerate(sharded_ddp._trainable_params)}

    def safe_to_reduce(self, gradient: Tensor) -> Tensor:
        """fairscale averages `.grad` in place, and autograd may make that a view of a gradient that still flows on.

        It does for `x + bias.view(1, -1)` with one sample.
        """
        return gradient.clone() if is_view(gradient) else gradient

    def send(self, parameters: list[Tensor]) -> None:
        """Start to average these parameters' gradients on their owners."""
        for parameter in parameters:
            if parameter.ndim < 2 and parameter.nbytes < _SMALL_BYTES:
                self._small.append(parameter)
                continue
            index = self._indices[parameter]
            self._sharded_ddp._grad_to_be_reduced[index] = True
            self._sharded_ddp._manual_reduce[index]()

    def wait(self) -> None:
        """Until the gradients that were sent have arrived, and are gone from the other ranks."""
        small, self._small = self._small, []
        if small:
            self._average_together(small)
        self._sharded_ddp._consume_work_handles()

    @torch.no_grad()
    def _average_together(self, parameters: list[Tensor]) -> None:
        group = self._owners.group
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).mul_(1 / group.size())
        dist.all_reduce(flat, group=group)
        unflatten_into(gradients, flat)
        for parameter in parameters:
            if self._owners.by_parameter[parameter] != group.rank():
                parameter.grad = None

    def broadcast_weights(self) -> None:
        self._oss._broadcast_params()


@contextmanager
def all_trainable(parameters: list[Tensor]) -> Iterator[None]:
    """fairscale passes over frozen parameters, which the script may thaw later."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    with torch.inference_mode(False), torch.enable_grad():
        for parameter in frozen:
            parameter.requires_grad_(True)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
