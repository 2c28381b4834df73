"""Differentiable collectives for any torch process group and any dimension. Sizes need not divide.

A tensor is either a *part*, which differs between the ranks, or *whole*, which is the same on all of them. So is its
gradient: what all ranks compute alike from a whole tensor counts once.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lite.adapters.backward import unnoticed
from lite.adapters.tensors import never_compiled
from lite.collectives.channel import Channel
from lite.collectives.routing import Side, Stretch, end_to_end, exchange, overlap, padded_runs, resized, spans
from lite.errors import CollectiveError, MisconfigurationException, check_count

Group = dist.ProcessGroup | None
Map = Callable[[Tensor], Tensor]


class Flow(NamedTuple):
    """The `flow` of a primitive's autograd node, from which a strategy can tell whole tensors from parts."""

    ranks: list[int]
    takes_whole: bool
    gives_whole: bool


class _Linear(torch.autograd.Function):
    """A linear map. Its backward is another primitive, so it can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, flow: Flow, forward: Map, backward: Map) -> Tensor:
        ctx.flow = flow
        ctx.backward_map = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.backward_map(gradient), None, None, None


_linear: Callable[[Tensor, Flow, Map, Map], Tensor] = _Linear.apply


@never_compiled
def split(tensor: Tensor, dim: int, group: Group = None) -> Tensor:
    """This rank's part of a whole tensor. Only the backward communicates: it gathers.

    Args:
        tensor: The same on all ranks.
        dim: The dimension to cut. The first ranks get one more entry, as in `torch.tensor_split`.
        group: The ranks. The default is all of them.
    """
    channel = _channel(group, tensor)
    own = spans(tensor.size(dim), channel.size)[channel.rank]
    return _split(tensor, dim, own, channel)


@never_compiled
def gather(tensor: Tensor, dim: int, group: Group = None) -> Tensor:
    """The ranks' parts joined. The backward splits.

    Args:
        tensor: This rank's part.
        dim: The dimension along which they are joined. Only there may their sizes differ.
        group: The ranks. The default is all of them.
    """
    return _gather(tensor, dim, _channel(group, tensor), "gather")


@never_compiled
def all_sum(tensor: Tensor, group: Group = None) -> Tensor:
    """The sum of the ranks' tensors. The backward hands each rank the gradient as it is.

    Args:
        tensor: This rank's term, of the same shape on all ranks.
        group: The ranks. The default is all of them.
    """
    channel = _channel(group, tensor)
    _agree(channel, "all_sum", tensor)

    def forward(own: Tensor) -> Tensor:
        dtype = own.dtype if own.is_floating_point() or own.is_complex() else torch.int64  # as `torch.sum` does
        total = own.to(dtype, memory_format=torch.contiguous_format, copy=True)
        if channel.size > 1:
            with unnoticed() if tensor.requires_grad else nullcontext():  # a count has no gradient
                dist.all_reduce(total, group=channel.group)
        return total

    flow = Flow(channel.ranks, takes_whole=False, gives_whole=True)
    return _linear(tensor, flow, forward, lambda gradient: replicate(gradient, group))


@never_compiled
def replicate(tensor: Tensor, group: Group = None) -> Tensor:
    """A copy of a whole tensor, for each rank to combine with its own part. The backward sums.

    Args:
        tensor: The same on all ranks.
        group: The ranks. The default is all of them.
    """
    flow = Flow(_channel(group, tensor).ranks, takes_whole=True, gives_whole=False)
    return _linear(tensor, flow, torch.clone, lambda gradient: all_sum(gradient, group))


@never_compiled
def reduce_scatter(
    tensor: Tensor, dim: int, group: Group = None, *, start: int = 0, length: int | None = None
) -> Tensor:
    """This rank's part of the sum of the ranks' tensors. The backward gathers.

    Args:
        tensor: This rank's term.
        dim: The dimension along which the sum is cut.
        group: The ranks. The default is all of them.
        start: With `length`, where along `dim` this rank's tensor begins.
        length: The size of the sum along `dim`, if each tensor is only a stretch of its term and the rest is zero.
    """
    channel = _channel(group, tensor)
    free_dim = None if length is None else dim
    replies = _agree(channel, "reduce_scatter", tensor, free_dim, start, dim=_positive(dim, tensor), length=length)
    held = [range(reply.start, reply.start + reply.shape[dim]) for reply in replies]
    total = length or tensor.size(dim)
    if any(indices.start < 0 or indices.stop > total for indices in held):
        table = channel.table([str(indices) for indices in held])
        raise MisconfigurationException(
            f"`reduce_scatter` got stretches that do not lie within `length={total}`:{table}"
        )
    parts = spans(total, channel.size)
    own_part = parts[channel.rank]
    sends = [overlap(dim, held[channel.rank], part) for part in parts]
    receives = [overlap(dim, own_part, indices) for indices in held]
    target = Side(resized(tensor.shape, dim, len(own_part)), receives, overlaps=True)
    return _between_parts(tensor, Side(tensor.shape, sends), target, channel, "reduce_scatter")


@never_compiled
def all_to_all(tensor: Tensor, split_dim: int, gather_dim: int, group: Group = None) -> Tensor:
    """Move a split from one dimension to another. The backward moves it back.

    Args:
        tensor: This rank's part.
        split_dim: The dimension that is whole now, and split in the result.
        gather_dim: The dimension that is split now, and whole in the result.
        group: The ranks. The default is all of them.
    """
    channel = _channel(group, tensor)
    split_dim = _positive(split_dim, tensor)
    gather_dim = _positive(gather_dim, tensor)
    replies = _agree(channel, "all_to_all", tensor, gather_dim, split_dim=split_dim, gather_dim=gather_dim)
    if split_dim == gather_dim:
        raise MisconfigurationException(f"`all_to_all` needs two different dimensions, but got {split_dim} twice.")
    held = _held(replies, gather_dim)
    parts = spans(tensor.size(split_dim), channel.size)
    shape = list(tensor.shape)
    shape[gather_dim] = held[-1].stop
    shape[split_dim] = len(parts[channel.rank])
    source = Side(tensor.shape, [[Stretch.of(split_dim, part)] for part in parts])
    target = Side(shape, [[Stretch.of(gather_dim, indices)] for indices in held])
    return _between_parts(tensor, source, target, channel, "all_to_all")


def halo_exchange(
    tensor: Tensor, dim: int, width: int | tuple[int, int], group: Group = None, *, periodic: bool = False
) -> Tensor:
    """This rank's part with more entries from its neighbours. The backward adds their gradient to their owner's.

    Args:
        tensor: This rank's part.
        dim: The dimension along which the parts lie.
        width: How many entries to add on each side, or `(before, after)`. It may exceed a neighbour's part.
        group: The ranks. The default is all of them.
        periodic: Whether the other end lies past each end. Otherwise zeros do.
    """
    before, after = width if isinstance(width, Sequence) else (width, width)
    check_count("width", before, 0)
    check_count("width", after, 0)

    def widened(held: list[range]) -> list[range]:
        return [range(indices.start - before, indices.stop + after) for indices in held]

    return fetch(tensor, dim, group, widened, "circular" if periodic else "zeros", (before, after))


@never_compiled
def fetch(
    tensor: Tensor, dim: int, group: Group, choose: Callable[[list[range]], list[range]], mode: str, halo: object
) -> Tensor:
    """Any stretch of the tensor that the ranks' parts make up.

    Args:
        tensor: This rank's part.
        dim: The dimension along which the parts lie.
        group: The ranks.
        choose: Maps the indices that each rank holds to those that each wants, which may reach past the ends.
        mode: What lies past the ends: one of Conv2d's padding modes.
        halo: Stands for `choose` in the check that the ranks agree.
    """
    channel = _channel(group, tensor)
    replies = _agree(channel, "halo_exchange", tensor, dim, dim=_positive(dim, tensor), halo=halo, mode=mode)
    held = _held(replies, dim)
    wanted = choose(held)
    runs = [list(padded_runs(indices, held[-1].stop, mode)) for indices in wanted]

    sends: list[list[Stretch]] = [[] for _ in held]
    receives: list[list[Stretch]] = [[] for _ in held]
    for rank in range(channel.size):
        for _, run in runs[rank]:
            sends[rank] += overlap(dim, held[channel.rank], run)
        for offset, run in runs[channel.rank]:
            for stretch in overlap(dim, run, held[rank]):
                receives[rank].append(Stretch(dim, offset + stretch.start, stretch.length))

    source = Side(tensor.shape, sends, overlaps=True)  # several ranks may want the same entries
    target = Side(resized(tensor.shape, dim, len(wanted[channel.rank])), receives)
    return _between_parts(tensor, source, target, channel, "halo_exchange")


def _split(tensor: Tensor, dim: int, own: range, channel: Channel) -> Tensor:
    shape = tuple(tensor.shape)

    def forward(whole: Tensor) -> Tensor:
        part = whole.narrow(dim, own.start, len(own))
        return part.clone(memory_format=torch.contiguous_format)  # a view would keep the whole alive

    def backward(gradient: Tensor) -> Tensor:
        return _gather(gradient, dim, channel, "the backward of split", whole=shape)

    return _linear(tensor, Flow(channel.ranks, takes_whole=True, gives_whole=False), forward, backward)


def _gather(tensor: Tensor, dim: int, channel: Channel, call: str, **facts: Any) -> Tensor:
    replies = _agree(channel, call, tensor, dim, dim=_positive(dim, tensor), **facts)
    held = _held(replies, dim)
    everything = Stretch(dim, 0, tensor.size(dim))
    source = Side(tensor.shape, [[everything] for _ in held])
    target = Side(resized(tensor.shape, dim, held[-1].stop), [[Stretch.of(dim, indices)] for indices in held])

    def forward(own: Tensor) -> Tensor:
        return exchange(own, source, target, channel)

    def backward(gradient: Tensor) -> Tensor:
        return _split(gradient, dim, held[channel.rank], channel)

    return _linear(tensor, Flow(channel.ranks, takes_whole=False, gives_whole=True), forward, backward)


def _between_parts(tensor: Tensor, source: Side, target: Side, channel: Channel, call: str) -> Tensor:
    """An exchange between parts, whose backward is the same exchange with its two ends swapped."""

    def forward(own: Tensor) -> Tensor:
        return exchange(own, source, target, channel)

    def backward(gradient: Tensor) -> Tensor:
        channel.meet(f"the backward of {call}")
        return _between_parts(gradient, target, source, channel, call)

    return _linear(tensor, Flow(channel.ranks, takes_whole=False, gives_whole=False), forward, backward)


def _channel(group: Group, tensor: Tensor) -> Channel:
    if group is None:
        if not dist.is_initialized():
            return Channel()
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise MisconfigurationException(f"This rank is not a member of `group={group!r}`. Call on members only.")
    # Shapes go through gloo where the group has it, so that the GPU is not waited for.
    device = torch.device("cpu") if "gloo" in dist.get_backend(group) else tensor.device
    return Channel(group, device=device)


class _Reply(NamedTuple):
    """What may differ between the ranks."""

    shape: tuple[int, ...]
    start: int


def _agree(
    channel: Channel, call: str, tensor: Tensor, free_dim: int | None = None, start: int = 0, **facts: object
) -> list[_Reply]:
    """Every rank's shape and `start`. Raises unless `facts`, the dtypes and the sizes beside `free_dim` match."""
    facts["dtype"] = tensor.dtype
    facts["requires_grad"] = tensor.requires_grad and torch.is_grad_enabled()
    fixed_sizes = list(tensor.shape) if free_dim is None else resized(tensor.shape, free_dim, 0)
    must_match = (fixed_sizes, facts)
    messages = channel.meet(call, (must_match, tuple(tensor.shape), start))
    if any(theirs != must_match for theirs, _, _ in messages):
        lines = []
        for (_, their_facts), shape, _ in messages:
            described = [f"{name}={value}" for name, value in their_facts.items()]
            lines.append(", ".join([f"shape {shape}", *described]))
        allowed = "" if free_dim is None else f", except for the size of dimension {free_dim}"
        raise CollectiveError(f"The ranks disagree in {call}:{channel.table(lines)}\nAll this must match{allowed}.")
    return [_Reply(shape, their_start) for _, shape, their_start in messages]


def _held(replies: list[_Reply], dim: int) -> list[range]:
    """The indices of each rank's part within the joined tensor."""
    return end_to_end([reply.shape[dim] for reply in replies])


def _positive(dim: int, tensor: Tensor) -> int:
    tensor.size(dim)  # raises if there is no such dimension
    return dim % tensor.ndim
