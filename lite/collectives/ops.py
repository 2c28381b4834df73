"""`all_gather`, `all_concat` and `all_reduce` on nested data.

The ranks first compare structure, shapes and dtypes. Small CPU tensors ride along in that meeting;
the others are packed into one more call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lite.collectives.autograd import Joined
from lite.collectives.channel import Channel
from lite.collectives.leaves import NUMBER_KINDS, Leaves, RawSpec, Spec, Stack
from lite.collectives.packing import exchange_bytes, from_bytes, to_bytes
from lite.collectives.totals import reduce_if_alike
from lite.errors import CollectiveError, MisconfigurationException, invalid_choice
from lite.nested import walk

_INLINE_BYTES = 2048
_MOST_LEAVES_SHOWN = 8
_BOOLEANS = (torch.bool, np.dtype(bool))
_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.AVG,
    "avg": dist.ReduceOp.AVG,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "product": dist.ReduceOp.PRODUCT,
}
_LOCAL_OPS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "min": torch.amin,
    "max": torch.amax,
    "product": torch.prod,
}

#: What must be equal about a leaf on all ranks.
Signature = Callable[[Spec], object]


class _Replies(NamedTuple):
    """What the ranks brought to the meeting, in rank order."""

    specs: list[list[RawSpec]]
    #: The bytes of their tensors, if all were small enough to come along.
    inline: list[bytes] | None

    def about(self, position: int) -> list[Spec]:
        """Every rank's spec of one leaf."""
        return [Spec(*of_rank[position]) for of_rank in self.specs]


class Collectives:
    """The nested collectives of one group of ranks.

    Args:
        channel: Where the ranks meet.
        group: The same ranks, for large tensors. It is None in a job of one process.
        device: Where that group wants its tensors, and where the results go.
    """

    def __init__(self, channel: Channel, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.channel = channel
        self.group = group
        self.device = device

    def all_gather(self, data: Any, sync_grads: bool = False) -> Any:
        """Give each tensor or number a leading rank axis, except in a job of one process. Objects become lists.

        Args:
            data: Nested data of the same structure, dtypes and shapes on all ranks.
            sync_grads: Whether gradients flow back to each rank's input.
        """
        has_rank_axis = self.group is not None
        leaves = Leaves(data, self.device)
        stacks = leaves.stacks()
        tensors = [stack.tensor for stack in stacks]
        replies = self._meet("all_gather", leaves, tensors, _kind_and_shape)

        results = list(leaves.values)
        for stack, parts in zip(stacks, self._exchange(tensors, replies.inline), strict=True):
            whole = torch.stack(parts, 1) if has_rank_axis else parts[0].clone()
            _unstack(whole.to(self.device), stack.positions, results)
        for position, own in enumerate(leaves.values):
            if not isinstance(own, Tensor):
                results[position] = self._gathered_values(replies.about(position))
            elif sync_grads and any(spec.needs_gradient for spec in replies.about(position)):
                own_part = own[None] if has_rank_axis else own
                results[position] = self._tie(own_part, results[position], start=self.channel.rank, dim=0)
        return leaves.build(results)

    def all_concat(self, data: Any, dim: int = 0, sync_grads: bool = False) -> Any:
        """Join the ranks' tensors, and their lists, in rank order.

        Args:
            data: Nested data of the same structure on all ranks.
            dim: The dimension along which tensors are joined. Only there may their sizes differ.
            sync_grads: Whether gradients flow back to each rank's input.
        """

        def kind_and_other_sizes(spec: Spec) -> object:
            sizes = list(spec.shape)
            if _has_dimension(spec.shape, dim):
                del sizes[dim]
            return spec.kind, sizes

        call = f"all_concat(dim={dim})" if dim else "all_concat"
        leaves = Leaves(data, self.device, whole_types=(list,))
        tensors = [value.detach() for value in leaves.values if isinstance(value, Tensor)]
        replies = self._meet(call, leaves, tensors, kind_and_other_sizes)
        specs = [[Spec(*raw) for raw in of_rank] for of_rank in replies.specs]
        shapes = [[spec.shape for spec in of_rank if spec.is_tensor] for of_rank in specs]
        parts_of_tensors = iter(self._exchange(tensors, replies.inline, shapes))

        results: list[Any] = []
        for own, column in zip(leaves.values, zip(*specs, strict=True), strict=True):
            if all(isinstance(spec.value, list) for spec in column):
                results.append([item for spec in column for item in spec.value])
                continue
            if not isinstance(own, Tensor) or not _has_dimension(own.shape, dim):
                raise MisconfigurationException(
                    f"`all_concat` joins lists, and tensors along dimension {dim}, but got {column[0]}. "
                    "Use `all_gather` for one value per rank."
                )
            whole = torch.cat(next(parts_of_tensors), dim).to(self.device)
            if sync_grads and any(spec.needs_gradient for spec in column):
                start = sum(spec.shape[dim] for spec in column[: self.channel.rank])
                whole = self._tie(own, whole, start, dim)
            results.append(whole)
        return leaves.build(results)

    def all_reduce(self, data: Any, reduce_op: Any = "mean") -> Any:
        """Combine the ranks' tensors and numbers into new tensors.

        Args:
            data: Nested data of the same structure, dtypes and shapes on all ranks.
            reduce_op: "mean", "sum", "min", "max", "product", or a torch `ReduceOp`.
        """
        op = op_name(reduce_op)
        call = "all_reduce" if op == "mean" else f"all_reduce({op})"
        combine = "sum" if op == "mean" else op  # gloo has no mean of integers
        leaves = Leaves(data, self.device)
        stacks = leaves.stacks()
        if self.channel.size > 1:
            reduced = self._reduce_alike(call, leaves, stacks, op)
            if reduced is not None:
                return leaves.build(reduced)
        replies = self._meet(call, leaves, [], _kind_and_shape)

        totals = self._reduce([stack.tensor for stack in stacks], combine)
        results = list(leaves.values)
        for stack, total in zip(stacks, totals, strict=True):
            _unstack(self._finish(total, stack.tensor.dtype, op), stack.positions, results)
        for position, own in enumerate(leaves.values):
            if isinstance(own, Tensor):
                continue
            column = replies.about(position)
            if column[0].kind in NUMBER_KINDS:
                numbers = _numbers(column, torch.float64)
                results[position] = self._finish_number(_reduce_locally(numbers, combine), numbers.dtype, op)
            elif any(spec.value is not None for spec in column):
                raise MisconfigurationException(f"`all_reduce` needs numbers, but got {column[0]}.")
        return leaves.build(results)

    def _reduce_alike(self, call: str, leaves: Leaves, stacks: list[Stack], op: str) -> list[Any] | None:
        """The results of `all_reduce`, without sending each rank's data to all. None unless the specs are equal."""
        combine = "sum" if op == "mean" else op
        tensors = [stack.tensor for stack in stacks]
        rides_along = _are_small_and_on_cpu(tensors) and not any(tensor.is_complex() for tensor in tensors)
        numbers = leaves.number_stacks()
        inside = [*(numbers or []), *(stacks if rides_along else [])]
        outline = None
        if numbers is not None:
            number_dtypes = [(stack.positions, stack.tensor.dtype) for stack in numbers]
            outline = ([spec[:3] for spec in leaves.specs], number_dtypes, rides_along)
        widened = [stack.tensor.to(_wide(stack.tensor.dtype)) for stack in inside]
        totals = reduce_if_alike(call, outline, widened, combine, self.channel)
        if totals is None:
            return None
        outside = [] if rides_along else stacks
        totals += self._reduce([stack.tensor for stack in outside], combine)
        results = list(leaves.values)
        for stack, total in zip(inside + outside, totals, strict=True):
            is_number = not isinstance(leaves.values[stack.positions[0]], Tensor)
            finish = self._finish_number if is_number else self._finish
            _unstack(finish(total, stack.tensor.dtype, op), stack.positions, results)
        return results

    def _inline_bytes(self, tensors: list[Tensor]) -> bytes | None:
        if self.channel.size == 1 or not _are_small_and_on_cpu(tensors):
            return None
        return _pack(tensors, torch.device("cpu")).numpy().tobytes()

    def _meet(self, call: str, leaves: Leaves, tensors: list[Tensor], signature: Signature) -> _Replies:
        """Exchange the specs, and raise on all ranks unless they agree."""
        messages = self.channel.meet(call, (leaves.specs, self._inline_bytes(tensors)))
        specs = [of_rank for of_rank, _ in messages]
        inline = [raw for _, raw in messages]
        # Paths, kinds and shapes are usually identical, which is quicker to see than whether they fit.
        outlines = [[spec[:3] for spec in of_rank] for of_rank in specs]
        if any(outline != outlines[0] for outline in outlines):
            self._compare(call, [[Spec(*raw) for raw in of_rank] for of_rank in specs], signature)
        return _Replies(specs, None if None in inline else inline)

    def _compare(self, call: str, specs: list[list[Spec]], signature: Signature) -> None:
        def comparable(spec: Spec) -> object:
            return spec.path, "number" if spec.kind in NUMBER_KINDS else signature(spec)

        keys = [[comparable(spec) for spec in of_rank] for of_rank in specs]
        if all(own_keys == keys[0] for own_keys in keys):
            return
        lines = []
        for own_specs, own_keys in zip(specs, keys, strict=True):
            differing = []
            for spec, key in zip(own_specs, own_keys, strict=True):
                if any(key not in other_keys for other_keys in keys):
                    differing.append(spec)
            lines.append(_listed(differing or own_specs))
        if call.startswith("all_concat"):
            rule = "must agree except along `dim`, in an empty tensor too."
        else:
            rule = "must agree. For sizes that differ along one dimension, use `all_concat`."
        raise CollectiveError(
            f"The ranks gave `{call}` data that does not match:{self.channel.table(lines)}\n"
            f"Keys, dtypes and shapes {rule}"
        )

    def _exchange(
        self, tensors: list[Tensor], inline: list[bytes] | None, shapes: list[list[Any]] | None = None
    ) -> list[list[Tensor]]:
        """For each tensor, every rank's. `shapes` are by rank, and needed where they differ."""
        if self.channel.size == 1 or not tensors:
            return [[tensor] for tensor in tensors]
        if shapes is None:
            shapes = [[tensor.shape for tensor in tensors]] * self.channel.size
        sizes = [_sizes_in_bytes(tensors, of_rank) for of_rank in shapes]
        if inline is None:
            packs = exchange_bytes(_pack(tensors, self.device), [sum(of_rank) for of_rank in sizes], self.group)
        else:
            packs = [torch.from_numpy(np.frombuffer(raw, np.uint8).copy()) for raw in inline]
        results: list[list[Tensor]] = [[] for _ in tensors]
        for pack, own_sizes, own_shapes in zip(packs, sizes, shapes, strict=True):
            for parts, raw, tensor, shape in zip(results, pack.split(own_sizes), tensors, own_shapes, strict=True):
                parts.append(from_bytes(raw, tensor.dtype, shape))
        return results

    def _reduce(self, tensors: list[Tensor], op: str) -> list[Tensor]:
        """Reduce through the group, in one call per dtype."""
        by_dtype: dict[torch.dtype, list[int]] = {}
        for position, tensor in enumerate(tensors):
            by_dtype.setdefault(_wide(tensor.dtype), []).append(position)
        totals = list(tensors)
        for dtype, positions in by_dtype.items():
            parts = [tensors[position].reshape(-1).to(self.device, dtype) for position in positions]
            flat = torch.cat(parts)
            if self.channel.size > 1:
                flat = _all_reduce_keeping_nan(flat, op, self.group)
            for position, total in zip(positions, flat.split([len(part) for part in parts]), strict=True):
                totals[position] = total.view(tensors[position].shape)
        return totals

    def _gathered_values(self, column: list[Spec]) -> Any:
        """What `all_gather` makes of a leaf that is no tensor."""
        if column[0].kind not in NUMBER_KINDS:
            return [spec.value for spec in column]
        numbers = _numbers(column, torch.float64)
        narrow = _numbers(column, torch.float32)
        is_exact = torch.allclose(narrow.to(numbers.dtype), numbers, rtol=0, atol=0, equal_nan=True)
        numbers = self._on_device(narrow if is_exact else numbers)
        return numbers[0] if self.group is None else numbers

    def _tie(self, own: Tensor, whole: Tensor, start: int, dim: int) -> Tensor:
        """`whole`, with a backward to `own`, which is its part from `start` along `dim`."""
        own = own.to(self.device)
        if self.channel.size == 1:
            return own
        if not own.requires_grad:  # another rank's part needs a gradient, so this rank must join the backward
            own = own.detach().requires_grad_()
        joined: Tensor = Joined.apply(own, whole, self.group, start, dim)  # type: ignore[no-untyped-call]
        return joined

    def _finish(self, total: Tensor, input_dtype: torch.dtype, op: str) -> Tensor:
        """From the total in a wide dtype to what the user gets."""
        integral = not (input_dtype.is_floating_point or input_dtype.is_complex)
        dtype = input_dtype
        if op == "mean":
            if integral:
                dtype = torch.get_default_dtype()
                if total.device.type != "mps":  # which has no float64
                    total = total.double()
            total = total / self.channel.size
        elif integral and op in ("sum", "product"):
            dtype = torch.int64  # as torch.sum does
        return self._on_device(total.to(dtype))

    def _finish_number(self, total: Tensor, input_dtype: torch.dtype, op: str) -> Tensor:
        """The mean of Python's integers is as exact as Python's own."""
        if op == "mean":
            return self._finish(total.double(), torch.float64, op)
        return self._finish(total, input_dtype, op)

    def _on_device(self, tensor: Tensor) -> Tensor:
        lacks_dtype = self.device.type == "mps" and tensor.dtype == torch.float64
        return (tensor.float() if lacks_dtype else tensor).to(self.device)


def is_vote(data: Any, reduce_op: Any) -> bool:
    """Whether this `all_reduce` asks if something holds on all ranks, or on any."""
    are_booleans = all(isinstance(leaf, bool) or getattr(leaf, "dtype", None) in _BOOLEANS for _, leaf in walk(data))
    return are_booleans and op_name(reduce_op) in ("min", "max")


def _numbers(column: list[Spec], float_dtype: torch.dtype) -> Tensor:
    """The ranks' Python numbers, on the CPU."""
    values = [spec.value for spec in column]
    if any(spec.kind == "float" for spec in column):
        dtype = float_dtype
    elif all(-(2**31) <= value < 2**31 for value in values):
        dtype = torch.int32
    else:
        dtype = torch.int64
    return torch.tensor(values, dtype=dtype, device="cpu")


def _are_small_and_on_cpu(tensors: list[Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors) <= _INLINE_BYTES and all(tensor.is_cpu for tensor in tensors)


def _kind_and_shape(spec: Spec) -> object:
    return spec.kind, spec.shape


def _has_dimension(shape: Sequence[int], dim: int) -> bool:
    return -len(shape) <= dim < len(shape)


def _listed(specs: list[Spec]) -> str:
    shown = [str(spec) for spec in specs[:_MOST_LEAVES_SHOWN]]
    if len(specs) > _MOST_LEAVES_SHOWN:
        shown.append("...")
    return "; ".join(shown) or "nothing"


def _unstack(stack: Tensor, positions: list[int], results: list[Any]) -> None:
    """Put each row in its place, as a tensor that shares no memory with the others."""
    rows = torch.ops.aten.unbind_copy(stack) if len(stack) > 1 else [stack[0]]
    for position, row in zip(positions, rows, strict=True):
        results[position] = row


def _sizes_in_bytes(tensors: list[Tensor], shapes: list[Any]) -> list[int]:
    return [math.prod(shape) * tensor.itemsize for tensor, shape in zip(tensors, shapes, strict=True)]


def _pack(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.empty(0, dtype=torch.uint8, device=device)
    parts = [to_bytes(tensor).to(device) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _all_reduce_keeping_nan(flat: Tensor, op: str, group: dist.ProcessGroup | None) -> Tensor:
    """NCCL's minimum and maximum drop NaN, which torch's keep. So a mark that wins travels beside each value."""
    if op not in ("min", "max") or not flat.is_floating_point():
        dist.all_reduce(flat, _OPS[op], group)
        return flat
    marks = flat.isnan().to(flat.dtype)
    both = torch.stack([flat, marks if op == "max" else -marks])
    dist.all_reduce(both, _OPS[op], group)
    return both[0].masked_fill(both[1] != 0, math.nan)


def _reduce_locally(by_rank: Tensor, op: str) -> Tensor:
    return _LOCAL_OPS[op](by_rank.to(_wide(by_rank.dtype)), 0)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """A dtype that gloo can reduce, and in which a sum does not overflow."""
    if dtype.is_floating_point:
        return dtype if dtype.itemsize >= 4 else torch.float32
    return dtype if dtype.is_complex else torch.int64


def op_name(reduce_op: Any) -> str:
    if reduce_op is None:
        return "sum"
    if isinstance(reduce_op, str):
        name = reduce_op.strip().lower()
    else:
        name = next((known for known, op in _OPS.items() if reduce_op == op), "")
    if name not in _OPS:
        raise invalid_choice("reduce_op", reduce_op, _OPS)
    return "mean" if name == "avg" else name
