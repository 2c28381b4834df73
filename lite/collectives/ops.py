"""`all_gather`, `all_concat` and `all_reduce` on nested data.

The ranks first compare structure, shapes and dtypes. Small CPU tensors ride along in that meeting;
the others are packed into one more call.
"""

import functools
import math
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lite.collectives.autograd import Joined
from lite.collectives.channel import Channel
from lite.collectives.packing import exchange_bytes, from_bytes, to_bytes
from lite.errors import CollectiveError, MisconfigurationException, invalid_choice
from lite.nested import children, rebuilt, show_path

_INLINE_BYTES = 2048
_PLAIN = ("int", "float", "object")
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


class _Spec(NamedTuple):
    """What a rank says about one leaf."""

    path: tuple[Any, ...]
    kind: str  # a dtype's name, "int" or "float" for a Python number, or "object"
    shape: tuple[int, ...]
    tracked: bool
    value: Any  # a number or an object travels in the spec itself

    def __str__(self) -> str:
        shape = "" if self.kind in _PLAIN else f" of shape {self.shape}"
        return f"data{show_path(self.path)}: {self.kind}{shape}"


class _Leaves:
    """Nested data taken apart. Mappings are read in sorted order, so that insertion order does not matter."""

    def __init__(self, data: Any, device: torch.device, is_leaf: Callable[[Any], bool] | None = None) -> None:
        self.values: list[Any] = []
        self.specs: list[Any] = []  # a `_Spec`'s fields, in a tuple that is quicker to make and send
        self._device, self._is_leaf = device, is_leaf
        self.build = self._take(data, ())

    def _take(self, data: Any, path: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
        if not isinstance(data, Tensor):
            whole = isinstance(data, (set, frozenset)) or (self._is_leaf is not None and self._is_leaf(data))
            pairs = None if whole else children(data)
            if pairs is not None:
                ordered = sorted(pairs, key=lambda pair: repr(pair[0])) if isinstance(data, Mapping) else pairs
                builders = {key: self._take(value, (*path, key)) for key, value in ordered}
                return lambda results: rebuilt(data, [(key, builders[key](results)) for key, _ in pairs])
            if isinstance(data, (np.ndarray, np.generic)) and data.dtype.kind in "biufc":
                data = torch.from_numpy(np.array(data, order="C")).to(self._device)
            elif isinstance(data, bool):
                data = torch.tensor(data, dtype=torch.uint8, device=self._device)
        if isinstance(data, Tensor):
            tracked = data.requires_grad and torch.is_grad_enabled()
            self.specs.append((path, _dtype_name(data.dtype), tuple(data.shape), tracked, None))
        else:
            kind = "int" if isinstance(data, int) else "float" if isinstance(data, float) else "object"
            self.specs.append((path, kind, (), False, data))
        self.values.append(data)
        return itemgetter(len(self.values) - 1)

    def stacked(self) -> tuple[list[list[int]], list[Tensor]]:
        """The tensors in stacks of one dtype and shape, and their positions. A stack costs as little as one leaf."""
        groups: dict[Any, list[int]] = {}
        for position, spec in enumerate(self.specs):
            if spec[1] not in _PLAIN:
                groups.setdefault(spec[1:3], []).append(position)
        stacks = []
        with torch.no_grad():
            for positions in groups.values():
                tensors = [self.values[position] for position in positions]
                if len({tensor.device for tensor in tensors}) > 1:
                    tensors = [tensor.to(self._device) for tensor in tensors]
                stacks.append(torch.stack(tensors) if len(tensors) > 1 else tensors[0].detach()[None])
        return list(groups.values()), stacks


class Collectives:
    """The nested collectives of one group. `group` carries large tensors, on `device`."""

    def __init__(self, channel: Channel, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.channel, self.group, self.device = channel, group, device

    def all_gather(self, data: Any, sync_grads: bool = False) -> Any:
        leaves = _Leaves(data, self.device)
        groups, stacks = leaves.stacked()
        specs, inline = self._meet("all_gather", leaves, stacks, lambda spec: (spec.kind, spec.shape))
        results = list(leaves.values)
        for positions, parts in zip(groups, self._exchange(stacks, inline), strict=True):
            whole = torch.stack(parts, 1) if self.group is not None else parts[0].clone()
            _spread(whole.to(self.device), positions, results)
        for position, own in enumerate(leaves.values):
            if not isinstance(own, Tensor):
                column = [_Spec(*row[position]) for row in specs]
                if column[0].kind == "object":
                    results[position] = [spec.value for spec in column]
                else:
                    results[position] = self._numbers(column)[0 if self.group is None else ...]
            elif sync_grads and any(_Spec(*row[position]).tracked for row in specs):
                own = own if self.group is None else own[None]
                results[position] = self._tie(own, results[position], self.channel.rank, 0)
        return leaves.build(results)

    def all_concat(self, data: Any, dim: int = 0, sync_grads: bool = False) -> Any:
        def beside_dim(spec: _Spec) -> object:
            joined = dim % len(spec.shape) if -len(spec.shape) <= dim < len(spec.shape) else None
            return spec.kind, [size for axis, size in enumerate(spec.shape) if axis != joined]

        leaves = _Leaves(data, self.device, lambda value: isinstance(value, list))
        tensors = [value.detach() for value in leaves.values if isinstance(value, Tensor)]
        rows, inline = self._meet(f"all_concat(dim={dim})" if dim else "all_concat", leaves, tensors, beside_dim)
        specs = [[_Spec(*spec) for spec in row] for row in rows]
        shapes = [[spec.shape for spec in row if spec.kind not in _PLAIN] for row in specs]
        parts = iter(self._exchange(tensors, inline, shapes))
        results: list[Any] = []
        for own, column in zip(leaves.values, zip(*specs, strict=True), strict=True):
            if all(isinstance(spec.value, list) for spec in column):
                results.append([item for spec in column for item in spec.value])
                continue
            if not isinstance(own, Tensor) or not -own.ndim <= dim < own.ndim:
                raise MisconfigurationException(
                    f"`all_concat` joins lists, and tensors along dimension {dim}, but got {column[0]}. "
                    "Use `all_gather` for one value per rank."
                )
            whole = torch.cat(next(parts), dim).to(self.device)
            if sync_grads and any(spec.tracked for spec in column):
                whole = self._tie(own, whole, sum(spec.shape[dim] for spec in column[: self.channel.rank]), dim)
            results.append(whole)
        return leaves.build(results)

    def all_reduce(self, data: Any, reduce_op: Any = "mean") -> Any:
        op, leaves = _op_name(reduce_op), _Leaves(data, self.device)
        call, combine = ("all_reduce", "sum") if op == "mean" else (f"all_reduce({op})", op)
        groups, stacks = leaves.stacked()
        specs, inline = self._meet(call, leaves, stacks, lambda spec: (spec.kind, spec.shape))

        def locally(stack: Tensor) -> Tensor:
            return _LOCAL_OPS[combine](stack.to(_wide(stack.dtype)), 0)

        if inline is None:
            totals = self._reduce(stacks, combine)
        else:
            totals = [locally(torch.stack(parts)) for parts in self._exchange(stacks, inline)]
        results = list(leaves.values)
        for positions, stack, total in zip(groups, stacks, totals, strict=True):
            _spread(self._finish(total, stack.dtype, op), positions, results)
        for position, own in enumerate(leaves.values):
            if not isinstance(own, Tensor):
                column = [_Spec(*row[position]) for row in specs]
                if column[0].kind != "object":
                    numbers = self._numbers(column)
                    results[position] = self._finish(locally(numbers), numbers.dtype, op)
                elif any(spec.value is not None for spec in column):
                    raise MisconfigurationException(f"`all_reduce` needs numbers, but got {column[0]}.")
        return leaves.build(results)

    def _meet(
        self, call: str, leaves: _Leaves, tensors: list[Tensor], signature: Callable[[_Spec], object]
    ) -> tuple[list[list[Any]], list[bytes] | None]:
        """Every rank's specs, once they agree, and every rank's tensors if all were small enough to come along."""
        inline = None
        if self.channel.size > 1 and sum(t.nbytes for t in tensors) <= _INLINE_BYTES and all(t.is_cpu for t in tensors):
            inline = _pack(tensors, torch.device("cpu")).numpy().tobytes()
        specs, raws = map(list, zip(*self.channel.meet(call, (leaves.specs, inline)), strict=True))
        outlines = [[spec[:3] for spec in row] for row in specs]
        if any(outline != outlines[0] for outline in outlines):
            self._compare(call, [[_Spec(*spec) for spec in row] for row in specs], signature)
        return specs, None if None in raws else raws

    def _exchange(
        self, tensors: list[Tensor], inline: list[bytes] | None, shapes: list[list[Any]] | None = None
    ) -> list[list[Tensor]]:
        """For each tensor, every rank's. `shapes` are by rank, where they differ."""
        if self.channel.size == 1 or not tensors:
            return [[tensor] for tensor in tensors]
        shapes = shapes or [[tensor.shape for tensor in tensors]] * self.channel.size
        sizes = [[math.prod(s) * t.itemsize for s, t in zip(row, tensors, strict=True)] for row in shapes]
        if inline is None:
            raws = exchange_bytes(_pack(tensors, self.device), [sum(row) for row in sizes], self.group)
        else:
            raws = [torch.from_numpy(np.frombuffer(raw, np.uint8).copy()) for raw in inline]
        rows = [
            [from_bytes(part, t.dtype, s) for part, t, s in zip(raw.split(size), tensors, shape, strict=True)]
            for raw, size, shape in zip(raws, sizes, shapes, strict=True)
        ]
        return [list(column) for column in zip(*rows, strict=True)]

    def _reduce(self, tensors: list[Tensor], op: str) -> list[Tensor]:
        """One call per dtype."""
        totals = list(tensors)
        for dtype in dict.fromkeys(_wide(tensor.dtype) for tensor in tensors):
            own = {position: tensor for position, tensor in enumerate(tensors) if _wide(tensor.dtype) == dtype}
            flat = torch.cat([tensor.reshape(-1).to(self.device, dtype) for tensor in own.values()])
            if self.channel.size > 1:
                dist.all_reduce(flat, _OPS[op], self.group)
            for (position, tensor), total in zip(
                own.items(), flat.split([t.numel() for t in own.values()]), strict=True
            ):
                totals[position] = total.view(tensor.shape)
        return totals

    def _compare(self, call: str, specs: list[list[_Spec]], signature: Callable[[_Spec], object]) -> None:
        def comparable(spec: _Spec) -> object:
            return spec.path, "number" if spec.kind in ("int", "float") else signature(spec)

        rows = [[comparable(spec) for spec in row] for row in specs]
        if all(row == rows[0] for row in rows):
            return
        lines = []
        for row, keys in zip(specs, rows, strict=True):
            odd = [str(spec) for spec, key in zip(row, keys, strict=True) if any(key not in other for other in rows)]
            shown = odd or [str(spec) for spec in row] or ["nothing"]
            lines.append("; ".join(shown[:8]) + ("; ..." if len(shown) > 8 else ""))
        advice = ". For sizes that differ along one dimension, use `all_concat`"
        raise CollectiveError(
            f"The ranks gave `{call}` data that does not match:{self.channel.table(lines)}\nKeys, dtypes and shapes "
            f"must agree{' except along `dim`, in an empty tensor too' if 'concat' in call else advice}."
        )

    def _numbers(self, column: list[_Spec]) -> Tensor:
        values = [spec.value for spec in column]
        dtype = torch.float32
        if all(spec.kind == "int" for spec in column):
            dtype = torch.int32 if all(-(2**31) <= value < 2**31 for value in values) else torch.int64
        return torch.tensor(values, dtype=dtype, device=self.device)

    def _tie(self, own: Tensor, whole: Tensor, start: int, dim: int) -> Tensor:
        own = own.to(self.device)
        if self.channel.size == 1:
            return own
        if not own.requires_grad:  # another rank's part needs a gradient, so this rank must join the backward
            own = own.detach().requires_grad_()
        joined: Tensor = Joined.apply(own, whole, self.group, start, dim)  # type: ignore[no-untyped-call]
        return joined

    def _finish(self, total: Tensor, dtype: torch.dtype, op: str) -> Tensor:
        exact = not (dtype.is_floating_point or dtype.is_complex)
        if op == "mean":
            total = (total.double() if exact and total.device.type != "mps" else total) / self.channel.size
            dtype = torch.get_default_dtype() if exact else dtype
        elif exact and op in ("sum", "product"):
            dtype = torch.int64  # as torch.sum does
        return total.to(self.device, dtype)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _spread(stack: Tensor, positions: list[int], results: list[Any]) -> None:
    tensors = torch.ops.aten.unbind_copy(stack) if len(stack) > 1 else [stack[0]]
    for position, tensor in zip(positions, tensors, strict=True):
        results[position] = tensor


def _pack(tensors: list[Tensor], device: torch.device) -> Tensor:
    parts = [to_bytes(tensor).to(device) for tensor in tensors] or [torch.empty(0, dtype=torch.uint8, device=device)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """A dtype that gloo can reduce, and in which a sum does not overflow."""
    if dtype.is_floating_point:
        return dtype if dtype.itemsize >= 4 else torch.float32
    return dtype if dtype.is_complex else torch.int64


def _op_name(reduce_op: Any) -> str:
    wanted = reduce_op.strip().lower() if isinstance(reduce_op, str) else reduce_op
    for name, op in _OPS.items():
        if wanted is None or wanted == name or (not isinstance(wanted, str) and wanted == op):
            return "mean" if name == "avg" else name
    raise invalid_choice("reduce_op", reduce_op, _OPS)
