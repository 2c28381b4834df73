"""What the data-parallel strategies share: starting from one model, and averaging gradients outside their buckets."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lite.adapters.tensors import write_count
from lite.collectives.channel import Channel
from lite.collectives.packing import to_bytes
from lite.errors import CollectiveError, MisconfigurationException
from lite.handles import OptimizerHandle
from lite.integrations.bitsandbytes import describe_scales
from lite.runtime.job import Job

from .hooks import GradientHooks

_BUCKET_BYTES = 8 << 20
#: For each gradient that `average_gradients` has seen, its count of writes just afterwards.
_averaged_at = WeakIdKeyDictionary()


class ExtraParameters:
    """An optimizer's parameters that are in no set-up model, such as a loss's learned temperature."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.parameters: dict[str, Tensor] = {}
        self.hooks = GradientHooks(job.collectives())

    def update(self, optimizer: OptimizerHandle, is_extra: Callable[[Tensor], bool]) -> None:
        """Those that are new start from rank 0's values, as a model's do."""
        known = set(map(id, self.parameters.values()))
        candidates = by_position(optimizer.parameters())
        self.parameters = {name: parameter for name, parameter in candidates.items() if is_extra(parameter)}
        ready = {name: tensor for name, tensor in self.parameters.items() if not nn.parameter.is_lazy(tensor)}
        self.hooks.watch(ready)
        new = {name: tensor for name, tensor in ready.items() if id(tensor) not in known and tensor.requires_grad}
        if not new:
            return
        check_same_optimizer(new.items(), self.job)
        copy_from_rank_zero(new.values(), self.job)

    def average(self) -> None:
        if self.parameters:
            average_gradients(self.parameters, self.job)


def by_position(parameters: Iterable[Tensor]) -> dict[str, Tensor]:
    """Names for parameters that have none, for the error if the ranks disagree about them."""
    return {f"parameter {position}": parameter for position, parameter in enumerate(parameters)}


def local_gradients(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients that have changed since `average_gradients` last saw them."""
    return {
        name: parameter.grad
        for name, parameter in parameters.items()
        if parameter.grad is not None and _averaged_at.get(parameter.grad) != write_count(parameter.grad)
    }


def average_gradients(parameters: Mapping[str, Tensor], job: Job) -> None:
    """All-reduce gradients that the strategy's buckets miss. Each is sent once after it has changed."""
    local = local_gradients(parameters)
    if not local or job.mesh.world_size == 1:
        return
    for name, mean in job.collectives().all_reduce(local).items():
        local[name].detach().copy_(mean)
    mark_averaged(local.values())  # only now, since views of one bucket share their count of writes


def mark_averaged(gradients: Iterable[Tensor]) -> None:
    for gradient in gradients:
        _averaged_at[gradient] = write_count(gradient)


def check_same_model(module: nn.Module, job: Job, own_buffers: Collection[str] = ()) -> None:
    """Refuse models that differ in a parameter or a buffer, or in their order, since tensors travel by position.

    Args:
        module: This rank's model.
        job: All of its ranks call this.
        own_buffers: The names of the buffers that never travel.
    """
    buffers = {name: buffer for name, buffer in module.named_buffers() if name not in own_buffers}
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *buffers.values()))):
        raise MisconfigurationException("The model has lazy parameters. Run one batch through it before `setup`.")
    outline = [
        describe(name, parameter) + ("" if parameter.requires_grad else " frozen")
        for name, parameter in module.named_parameters()
    ]
    outline += [f"buffer {describe(name, buffer)}" for name, buffer in buffers.items()]
    require_same("setup", outline, job.channel, "The ranks set up different models")


def check_same_optimizer(named_parameters: Iterable[tuple[str, Tensor]], job: Job) -> None:
    outline = [describe(name, parameter) for name, parameter in named_parameters]
    require_same("setup", outline, job.channel, "The ranks set up different optimizers")


def describe(name: str, tensor: Tensor) -> str:
    """What must be equal about a tensor on all ranks, for it to travel."""
    dtype = "" if tensor.dtype is torch.float32 else f" {tensor.dtype}"
    return f"{name} {tuple(tensor.shape)}{dtype}{describe_scales(tensor)}"


def require_same(call: str, own: list[str], channel: Channel, problem: str, advice: str = "") -> None:
    """Raise unless the ranks' lists are equal, with the entries that not all have, or have in different places."""
    rows = channel.differences(call, own)
    if rows is None or all(row == rows[0] for row in rows):
        return
    shared = set(rows[0]).intersection(*rows)
    extras = [[entry for entry in row if entry not in shared] for row in rows]
    if any(extras):
        table = channel.table([", ".join(entries[:5]) or "nothing else" for entries in extras])
    else:
        misplaced = [column for column in zip_longest(*rows, fillvalue="no more") if len(set(column)) > 1][:5]
        table = channel.table([", then ".join(entries) for entries in zip(*misplaced, strict=True)])
        table += "\nOnly the order differs. Keep the same order on every rank: a `set` has none."
    raise CollectiveError(f"{problem}. They differ in:{table}\n{advice}".rstrip())


def broadcast_state(module: nn.Module, job: Job, skipped: Collection[str] = ()) -> None:
    """Give every rank rank 0's parameters and buffers, except those with a name in `skipped`."""
    named_tensors = (*module.named_parameters(), *module.named_buffers())
    copy_from_rank_zero([tensor for name, tensor in named_tensors if name not in skipped], job)


def copy_from_rank_zero(tensors: Iterable[Tensor], job: Job, along: Sequence[str] | None = None) -> None:
    """Overwrite the tensors with rank 0's. Autograd does not count that as a change, so a pending backward still runs.

    Args:
        tensors: Of the same shapes and dtypes on all ranks, and on a device that the backend serves. Sparse ones are
            left alone, since only their own rank knows their size.
        job: Its mesh says which ranks take part.
        along: Names of the mesh's axes. The first rank along them is the source. By default, all axes.
    """
    axes = [axis.name for axis in job.mesh.axes] if along is None else along
    if job.mesh.size(*axes) > 1:
        broadcast(tensors, job.mesh.group(*axes))


def broadcast(tensors: Iterable[Tensor], group: dist.ProcessGroup | None) -> None:
    """As `copy_from_rank_zero`, from the first rank of a group."""
    for bucket in buckets(tensors):
        _broadcast_bucket([tensor.data for tensor in bucket], group)


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Small dense tensors of one dtype and device travel together, since a call's cost hardly depends on its size."""
    filling: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    filled_bytes = 0
    for tensor in tensors:
        if tensor.layout != torch.strided or not tensor.numel():
            continue
        if filled_bytes + tensor.nbytes > _BUCKET_BYTES:
            yield from filling.values()
            filling = {}
            filled_bytes = 0
        filling.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        filled_bytes += tensor.nbytes
    yield from filling.values()


def _broadcast_bucket(bucket: list[Tensor], group: dist.ProcessGroup | None) -> None:
    first = bucket[0]
    if len(bucket) == 1 and first.is_contiguous() and not first.is_conj():  # a large tensor needs no copy
        dist.broadcast(to_bytes(first), group=group, group_src=0)
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
    dist.broadcast(to_bytes(flat), group=group, group_src=0)
    if dist.get_rank(group) != 0:
        unflatten_into(bucket, flat)


def unflatten_into(bucket: list[Tensor], flat: Tensor) -> None:
    """Overwrite the tensors with consecutive parts of `flat`, unseen by autograd."""
    for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
        tensor.data.copy_(values.view(tensor.shape))
