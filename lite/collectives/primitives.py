"""Differentiable collectives for any torch process group and any dimension. Sizes need not divide.

A tensor is either a *part*, which differs between the ranks, or *whole*, which is the same on all of them. So is its
gradient: what all ranks compute alike from a whole tensor counts once.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo as eager  # `torch.compiler.disable` would import the compiler at once

from lite.collectives.channel import Channel
from lite.collectives.packing import to_bytes
from lite.errors import CollectiveError, MisconfigurationException, check_count

Group = dist.ProcessGroup | None


class Flow(NamedTuple):
    """The `flow` of a primitive's autograd node, from which a strategy can tell whole tensors from parts."""

    ranks: list[int]
    takes_whole: bool
    gives_whole: bool


class _Box(NamedTuple):
    dim: int
    start: int
    length: int


class _Side(NamedTuple):
    """One end of an exchange: a tensor's shape, the boxes of it that concern each rank, and whether any overlap."""

    shape: Sequence[int]
    boxes: list[list[_Box]]
    overlaps: bool = False


class _Linear(torch.autograd.Function):
    """A linear map. Its backward is another primitive, so it can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, flow: Flow, forth: Callable[[Tensor], Tensor], back: Any) -> Tensor:
        ctx.flow, ctx.back = flow, back
        return forth(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(gradient), None, None, None


_linear: Callable[..., Tensor] = _Linear.apply


def spans(length: int, parts: int) -> list[range]:
    """The indices that each rank gets. As in `torch.tensor_split`, the first ranks get one more."""
    return _end_to_end([length // parts + (rank < length % parts) for rank in range(parts)])


@eager
def split(tensor: Tensor, dim: int, group: Group = None) -> Tensor:
    """This rank's part of a whole tensor. Only the backward communicates: it gathers."""
    channel = _channel(group, tensor)
    return _split(tensor, dim, spans(tensor.size(dim), channel.size)[channel.rank], channel)


@eager
def gather(tensor: Tensor, dim: int, group: Group = None) -> Tensor:
    """The ranks' parts joined along `dim`, where their sizes may differ. The backward splits."""
    return _gather(tensor, dim, _channel(group, tensor), "gather")


@eager
def all_sum(tensor: Tensor, group: Group = None) -> Tensor:
    """The sum of the ranks' tensors. The backward hands each rank the gradient as it is."""
    channel = _channel(group, tensor)
    _agree(channel, "all_sum", tensor)

    def forth(own: Tensor) -> Tensor:
        dtype = own.dtype if own.is_floating_point() or own.is_complex() else torch.int64  # as `torch.sum` does
        total = own.to(dtype, memory_format=torch.contiguous_format, copy=True)
        if channel.size > 1:
            dist.all_reduce(total, group=channel.group)
        return total

    return _linear(tensor, Flow(channel.ranks, False, True), forth, lambda gradient: replicate(gradient, group))


@eager
def replicate(tensor: Tensor, group: Group = None) -> Tensor:
    """A copy of a whole tensor, for each rank to combine with its own part. The backward sums."""
    flow = Flow(_channel(group, tensor).ranks, True, False)
    return _linear(tensor, flow, torch.clone, lambda gradient: all_sum(gradient, group))


@eager
def reduce_scatter(
    tensor: Tensor, dim: int, group: Group = None, *, start: int = 0, length: int | None = None
) -> Tensor:
    """This rank's part of the sum of the ranks' tensors. The backward gathers.

    With `length`, each tensor is only the stretch from its own `start` of a `dim` that long, and the rest is zero.
    """
    channel = _channel(group, tensor)
    free = None if length is None else dim
    replies = _agree(channel, "reduce_scatter", tensor, free, start, dim=_positive(dim, tensor), length=length)
    held, total = [range(first, first + shape[dim]) for shape, first in replies], length or tensor.size(dim)
    if any(it.start < 0 or it.stop > total for it in held):
        raise MisconfigurationException(
            f"`reduce_scatter` got stretches that do not lie within `length={total}`:{channel.table([*map(str, held)])}"
        )
    parts, own = spans(total, channel.size), channel.rank
    source = _Side(tensor.shape, [_overlap(dim, held[own], part) for part in parts])
    target = _Side(_resized(tensor.shape, dim, len(parts[own])), [_overlap(dim, parts[own], it) for it in held], True)
    return _routed(tensor, source, target, channel, "reduce_scatter")


@eager
def all_to_all(tensor: Tensor, split_dim: int, gather_dim: int, group: Group = None) -> Tensor:
    """Move a split: `gather_dim` becomes whole and `split_dim` is split. The backward moves it back."""
    channel = _channel(group, tensor)
    split_dim, gather_dim = _positive(split_dim, tensor), _positive(gather_dim, tensor)
    replies = _agree(channel, "all_to_all", tensor, gather_dim, split_dim=split_dim, gather_dim=gather_dim)
    if split_dim == gather_dim:
        raise MisconfigurationException(f"`all_to_all` needs two different dimensions, but got {split_dim} twice.")
    held = _end_to_end([shape[gather_dim] for shape, _ in replies])
    parts = spans(tensor.size(split_dim), channel.size)
    shape = _resized(_resized(tensor.shape, gather_dim, held[-1].stop), split_dim, len(parts[channel.rank]))
    source = _Side(tensor.shape, [[_Box(split_dim, part.start, len(part))] for part in parts])
    target = _Side(shape, [[_Box(gather_dim, it.start, len(it))] for it in held])
    return _routed(tensor, source, target, channel, "all_to_all")


def halo_exchange(
    tensor: Tensor, dim: int, width: int | tuple[int, int], group: Group = None, *, periodic: bool = False
) -> Tensor:
    """This rank's part with `width`, or `(before, after)`, more entries from its neighbours on each side.

    Past the ends are zeros, or with `periodic` the other end. The backward adds a halo's gradient to its owner's.
    """
    before, after = width if isinstance(width, Sequence) else (width, width)
    check_count("width", before, 0)
    check_count("width", after, 0)

    def widened(held: list[range]) -> list[range]:
        return [range(it.start - before, it.stop + after) for it in held]

    return fetch(tensor, dim, group, widened, "circular" if periodic else "zeros", (before, after))


@eager
def fetch(
    tensor: Tensor, dim: int, group: Group, choose: Callable[[list[range]], list[range]], mode: str, halo: object
) -> Tensor:
    """A stretch of the joined tensor, padded in one of Conv2d's modes. `choose` maps those held to those wanted.

    `halo` stands for `choose` in the check that the ranks agree.
    """
    channel = _channel(group, tensor)
    replies = _agree(channel, "halo_exchange", tensor, dim, dim=_positive(dim, tensor), halo=halo, mode=mode)
    held, own = _end_to_end([shape[dim] for shape, _ in replies]), channel.rank
    wanted = choose(held)
    runs = [list(_runs(it, held[-1].stop, mode)) for it in wanted]
    sends = [[box for _, run in row for box in _overlap(dim, held[own], run)] for row in runs]
    receives = [
        [_Box(dim, at + box.start, box.length) for at, run in runs[own] for box in _overlap(dim, run, it)]
        for it in held
    ]
    target = _Side(_resized(tensor.shape, dim, len(wanted[own])), receives)
    return _routed(tensor, _Side(tensor.shape, sends, True), target, channel, "halo_exchange")


def _runs(wanted: range, length: int, mode: str) -> Iterator[tuple[int, range]]:
    """Where in `wanted` each run of consecutive source entries goes."""
    index = wanted.start
    while length and index < wanted.stop:
        if 0 <= index < length or mode == "circular":
            first = index % length
            run = range(first, min(length, first + wanted.stop - index))
        elif mode == "zeros":
            run = range(0)
        else:
            edge = 0 if index < 0 else length - 1
            first = edge if mode == "replicate" else 2 * edge - index
            run = range(first, first + 1)
        yield index - wanted.start, run
        index += max(1, len(run))


def _split(tensor: Tensor, dim: int, own: range, channel: Channel) -> Tensor:
    shape = tuple(tensor.shape)

    def forth(whole: Tensor) -> Tensor:  # a view would keep the whole alive
        return whole.narrow(dim, own.start, len(own)).clone(memory_format=torch.contiguous_format)

    def back(gradient: Tensor) -> Tensor:
        return _gather(gradient, dim, channel, "the backward of split", whole=shape)

    return _linear(tensor, Flow(channel.ranks, True, False), forth, back)


def _gather(tensor: Tensor, dim: int, channel: Channel, call: str, **facts: Any) -> Tensor:
    replies = _agree(channel, call, tensor, dim, dim=_positive(dim, tensor), **facts)
    held = _end_to_end([shape[dim] for shape, _ in replies])
    source = _Side(tensor.shape, [[_Box(dim, 0, tensor.size(dim))]] * channel.size)
    target = _Side(_resized(tensor.shape, dim, held[-1].stop), [[_Box(dim, it.start, len(it))] for it in held])
    return _linear(
        tensor,
        Flow(channel.ranks, False, True),
        lambda own: _exchange(own, source, target, channel),
        lambda gradient: _split(gradient, dim, held[channel.rank], channel),
    )


def _routed(tensor: Tensor, source: _Side, target: _Side, channel: Channel, call: str) -> Tensor:
    """An exchange between parts, whose backward is the same exchange with its two ends swapped."""

    def back(gradient: Tensor) -> Tensor:
        channel.meet(f"the backward of {call}")
        return _routed(gradient, target, source, channel, call)

    return _linear(tensor, Flow(channel.ranks, False, False), lambda own: _exchange(own, source, target, channel), back)


def _exchange(tensor: Tensor, source: _Side, target: _Side, channel: Channel) -> Tensor:
    """One all-to-all of bytes: gloo and NCCL both take that with uneven sizes, whatever the dtype."""
    result = tensor.new_zeros(target.shape)
    pieces = [[tensor.narrow(*box) for box in row] for row in source.boxes]
    places = [[result.narrow(*box) for box in row] for row in target.boxes]
    outbox, sent, slots = _buffer(tensor, pieces, channel.rank)
    leaving = [piece for rank, row in enumerate(pieces) if rank != channel.rank for piece in row]
    for slot, piece in zip(slots, leaving, strict=True):
        slot.copy_(piece)
    inbox, received, slots = _buffer(tensor, places, channel.rank)
    if channel.size > 1:
        dist.all_to_all_single(to_bytes(inbox), to_bytes(outbox), received, sent, group=channel.group)
    arrived = iter(slots)
    for rank, row in enumerate(places):  # in rank order, so that sums have the same bits in every run
        for place, piece in zip(row, pieces[rank] if rank == channel.rank else arrived, strict=False):
            (place.add_ if target.overlaps else place.copy_)(piece)
    return result


def _buffer(like: Tensor, rows: list[list[Tensor]], own: int) -> tuple[Tensor, list[int], list[Tensor]]:
    """Flat room for the other ranks' pieces, its bytes per rank, and a view of it for each piece."""
    rows = [[] if rank == own else row for rank, row in enumerate(rows)]
    pieces = [piece for row in rows for piece in row]
    flat = like.new_empty(sum(piece.numel() for piece in pieces))
    slots = flat.split_with_sizes([piece.numel() for piece in pieces])
    views = [slot.view(piece.shape) for slot, piece in zip(slots, pieces, strict=True)]
    return flat, [sum(piece.nbytes for piece in row) for row in rows], views


def _channel(group: Group, tensor: Tensor) -> Channel:
    if group is None and not dist.is_initialized():
        return Channel()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise MisconfigurationException(f"This rank is not a member of `group={group!r}`. Call on members only.")
    # Shapes go through gloo where the group has it, so that the GPU is not waited for.
    return Channel(group, device=torch.device("cpu") if "gloo" in dist.get_backend(group) else tensor.device)


def _agree(
    channel: Channel, call: str, tensor: Tensor, free: int | None = None, note: int = 0, **facts: object
) -> list[tuple[tuple[int, ...], int]]:
    """Every rank's shape and `note`, once all else is known to match. Sizes may differ along `free`."""
    facts |= {"dtype": tensor.dtype, "requires_grad": tensor.requires_grad and torch.is_grad_enabled()}
    fixed = list(tensor.shape) if free is None else _resized(tensor.shape, free, 0)
    replies = channel.meet(call, (fixed, facts, tuple(tensor.shape), note))
    if any(reply[:2] != replies[0][:2] for reply in replies):
        lines = [", ".join([f"shape {shape}", *(f"{k}={v}" for k, v in it.items())]) for _, it, shape, _ in replies]
        allowed = "" if free is None else f", except for the size of dimension {free}"
        raise CollectiveError(f"The ranks disagree in {call}:{channel.table(lines)}\nAll this must match{allowed}.")
    return [reply[2:] for reply in replies]


def _positive(dim: int, tensor: Tensor) -> int:
    tensor.size(dim)  # raises if there is no such dimension
    return dim % tensor.ndim


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized


def _end_to_end(lengths: list[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def _overlap(dim: int, own: range, other: range) -> list[_Box]:
    """What the two have in common, counted from the start of `own`."""
    start, stop = max(own.start, other.start), min(own.stop, other.stop)
    return [_Box(dim, start - own.start, stop - start)] if start < stop else []
