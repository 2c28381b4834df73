"""`all_gather`, `all_concat` and `all_reduce` on nested data.

The ranks first compare structure, shapes and dtypes. Small CPU tensors ride along in that meeting;
the others are packed into one more call.
"""

import math
from collections.abc import Callable, Mapping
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
        shape = "" if self.kind in ("int", "float", "object") else f" of shape {self.shape}"
        return f"data{show_path(self.path)}: {self.kind}{shape}"


class _Leaves:
    """Nested data taken apart. Mappings are read in sorted order, so that insertion order does not matter."""

    def __init__(self, data: Any, device: torch.device, is_leaf: Callable[[Any], bool] | None = None) -> None:
        self.values: list[Any] = []
        self.specs: list[_Spec] = []
        self._device, self._is_leaf = device, is_leaf
        self.build = self._take(data, ())

    def _take(self, data: Any, path: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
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
            self.specs.append(_Spec(path, str(data.dtype)[6:], tuple(data.shape), tracked, None))
        else:
            kind = "int" if isinstance(data, int) else "float" if isinstance(data, float) else "object"
            self.specs.append(_Spec(path, kind, (), False, data))
        self.values.append(data)
        position = len(self.values) - 1
        return lambda results: results[position]


class Collectives:
    """The nested collectives of one group. `group` carries large tensors, on `device`."""

    def __init__(self, channel: Channel, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.channel, self.group, self.device = channel, group, device

    def all_gather(self, data: Any, sync_grads: bool = False) -> Any:
        leaves = _Leaves(data, self.device)
        specs, parts = self._exchange("all_gather", leaves, lambda spec: (spec.kind, spec.shape))
        results: list[Any] = []
        for own, column, tensors in zip(leaves.values, specs, parts, strict=True):
            if tensors is None and column[0].kind == "object":
                results.append([spec.value for spec in column])
                continue
            whole = self._numbers(column) if tensors is None else torch.stack(tensors).to(self.device)
            if sync_grads and any(spec.tracked for spec in column):
                whole = self._tie(own.unsqueeze(0), whole, self.channel.rank, 0)
            results.append(whole if self.group is not None else whole[0])
        return leaves.build(results)

    def all_concat(
        self,
        data: Any,
        dim: int = 0,
        sync_grads: bool = False,
        call: str = "all_concat",
        is_leaf: Callable[[Any], bool] = lambda value: isinstance(value, list),
    ) -> Any:
        def beside_dim(spec: _Spec) -> object:
            fits = -len(spec.shape) <= dim < len(spec.shape)
            return spec.kind, [
                size for axis, size in enumerate(spec.shape) if not fits or axis != dim % len(spec.shape)
            ]

        leaves = _Leaves(data, self.device, is_leaf)
        specs, parts = self._exchange(f"{call}(dim={dim})" if dim else call, leaves, beside_dim)
        results: list[Any] = []
        for own, column, tensors in zip(leaves.values, specs, parts, strict=True):
            if tensors is None and all(isinstance(spec.value, (list, tuple)) for spec in column):
                results.append([item for spec in column for item in spec.value])
                continue
            if tensors is None or not -own.ndim <= dim < own.ndim:
                raise MisconfigurationException(
                    f"`{call}` joins lists, and tensors along dimension {dim}, but got {column[0]}. "
                    "Use `all_gather` for one value per rank."
                )
            whole = torch.cat(tensors, dim).to(self.device)
            if sync_grads and any(spec.tracked for spec in column):
                whole = self._tie(own, whole, sum(spec.shape[dim] for spec in column[: self.channel.rank]), dim)
            results.append(whole)
        return leaves.build(results)

    def all_reduce(self, data: Any, reduce_op: Any = "mean") -> Any:
        op, leaves = _op_name(reduce_op), _Leaves(data, self.device)
        call = "all_reduce" if op == "mean" else f"all_reduce({op})"
        specs, parts = self._exchange(call, leaves, lambda spec: (spec.kind, spec.shape), small_only=True)
        results: list[Any] = []
        large: dict[torch.dtype, list[int]] = {}
        for own, column, tensors in zip(leaves.values, specs, parts, strict=True):
            if column[0].kind == "object":
                if any(spec.value is not None for spec in column):
                    raise MisconfigurationException(f"`all_reduce` needs numbers, but got {column[0]}.")
                results.append(None)
            elif isinstance(own, Tensor) and tensors is None:
                large.setdefault(_wide(own.dtype), []).append(len(results))
                results.append(own)
            else:
                stack = self._numbers(column) if tensors is None else torch.stack(tensors)
                total = _LOCAL_OPS["sum" if op == "mean" else op](stack.to(_wide(stack.dtype)), 0)
                results.append(self._finish(total, torch.int64 if column[0].kind == "int" else stack.dtype, op))
        for dtype, positions in large.items():
            owns = [results[position] for position in positions]
            flat = torch.cat([own.detach().reshape(-1).to(self.device, dtype) for own in owns])
            if self.channel.size > 1:
                dist.all_reduce(flat, _OPS["sum" if op == "mean" else op], self.group)
            for position, own, total in zip(positions, owns, flat.split([own.numel() for own in owns]), strict=True):
                results[position] = self._finish(total.view(own.shape), own.dtype, op)
        return leaves.build(results)

    def _exchange(
        self, call: str, leaves: _Leaves, signature: Callable[[_Spec], object], small_only: bool = False
    ) -> tuple[list[tuple[_Spec, ...]], list[list[Tensor] | None]]:
        """Per leaf: every rank's spec and, for tensors, every rank's tensor."""
        tensors = [value.detach() for value in leaves.values if isinstance(value, Tensor)]
        inline = None
        if self.channel.size > 1 and sum(t.nbytes for t in tensors) <= _INLINE_BYTES and all(t.is_cpu for t in tensors):
            inline = _pack(tensors, torch.device("cpu")).numpy().tobytes()
        replies = self.channel.meet(call, ([tuple(spec) for spec in leaves.specs], inline))
        specs = [[_Spec(*spec) for spec in rank_specs] for rank_specs, _ in replies]
        self._compare(call, specs, signature)
        is_tensor = [isinstance(value, Tensor) for value in leaves.values]
        shapes = [[spec.shape for spec, yes in zip(row, is_tensor, strict=True) if yes] for row in specs]
        sizes = [[math.prod(s) * t.itemsize for s, t in zip(row, tensors, strict=True)] for row in shapes]
        if self.channel.size == 1:
            rows = [tensors]
        else:
            if all(raw is not None for _, raw in replies):
                raws = [torch.from_numpy(np.frombuffer(raw, np.uint8).copy()) for _, raw in replies]
            elif small_only:
                return list(zip(*specs, strict=True)), [None] * len(is_tensor)
            else:
                raws = exchange_bytes(_pack(tensors, self.device), [sum(row) for row in sizes], self.group)
            rows = [
                [from_bytes(part, t.dtype, s) for part, t, s in zip(raw.split(size), tensors, shape, strict=True)]
                for raw, size, shape in zip(raws, sizes, shapes, strict=True)
                if tensors
            ]
        columns = zip(*rows, strict=True)
        return list(zip(*specs, strict=True)), [list(next(columns)) if yes else None for yes in is_tensor]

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
        raise CollectiveError(
            f"The ranks gave `{call}` data that does not match:{self.channel.table(lines)}\n"
            "Keys, dtypes and shapes must agree. For sizes that differ along one dimension, use `all_concat`."
        )

    def _numbers(self, column: tuple[_Spec, ...]) -> Tensor:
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
