"""Nested data taken apart for a collective, and put together again from the results."""

import functools
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lite.nested import children, rebuilt, show_path

NUMBER_KINDS = ("int", "float")
_PYTHON_KINDS = (*NUMBER_KINDS, "object")
_NUMERIC_ARRAYS = "biufc"  # NumPy's letters for bool, signed, unsigned, float and complex

#: Makes the nested result from a list with one result per leaf.
Builder = Callable[[list[Any]], Any]
#: The fields of a `Spec` as a plain tuple, which is quicker to make and to send.
RawSpec = tuple[tuple[Any, ...], str, tuple[int, ...], bool, Any]


class Spec(NamedTuple):
    """What a rank tells the others about one leaf."""

    path: tuple[Any, ...]
    #: A dtype's name for a tensor, "int" or "float" for a Python number, or "object".
    kind: str
    shape: tuple[int, ...]
    needs_gradient: bool
    #: A number or an object travels in the spec itself.
    value: Any

    @property
    def is_tensor(self) -> bool:
        return self.kind not in _PYTHON_KINDS

    def __str__(self) -> str:
        shape = f" of shape {self.shape}" if self.is_tensor else ""
        return f"data{show_path(self.path)}: {self.kind}{shape}"


class Stack(NamedTuple):
    """Leaves of one dtype and shape as one tensor, which costs a collective as little as one leaf."""

    #: Which leaves it holds.
    positions: list[int]
    tensor: Tensor


class Leaves:
    """The leaves of nested data. Mappings are read in sorted order, so that insertion order does not matter.

    Args:
        data: Tensors, arrays, numbers and other objects, in any nesting.
        device: Where arrays and bools go when they become tensors.
        whole_types: Containers that count as one leaf.
    """

    def __init__(self, data: Any, device: torch.device, whole_types: tuple[type, ...] = ()) -> None:
        self.values: list[Any] = []
        self.specs: list[RawSpec] = []
        self._device = device
        self._whole_types = (set, frozenset, *whole_types)  # a set has no order that the ranks share
        self.build = self._take(data, ())

    def stacks(self) -> list[Stack]:
        """All tensors among the leaves, without their gradients."""
        alike: dict[object, list[int]] = {}
        for position, (_, kind, shape, _, _) in enumerate(self.specs):
            if kind not in _PYTHON_KINDS:
                alike.setdefault((kind, shape), []).append(position)
        with torch.no_grad():
            return [Stack(positions, self._stacked(positions)) for positions in alike.values()]

    def number_stacks(self) -> list[Stack] | None:
        """The Python numbers as CPU tensors. None if there is a leaf that is no number, no tensor and not None."""
        alike: dict[torch.dtype, list[int]] = {}
        for position, (_, kind, _, _, value) in enumerate(self.specs):
            if kind == "float":
                alike.setdefault(torch.float64, []).append(position)
            elif kind == "int" and -(2**63) <= value < 2**63:
                alike.setdefault(torch.int32 if -(2**31) <= value < 2**31 else torch.int64, []).append(position)
            elif value is not None:
                return None
        stacks = []
        for dtype, positions in alike.items():
            values = [self.values[position] for position in positions]
            stacks.append(Stack(positions, torch.tensor(values, dtype=dtype, device="cpu")))
        return stacks

    def _stacked(self, positions: list[int]) -> Tensor:
        tensors: list[Tensor] = [self.values[position] for position in positions]
        if len(tensors) == 1:
            return tensors[0].detach()[None]  # no copy
        if len({tensor.device for tensor in tensors}) > 1:
            tensors = [tensor.to(self._device) for tensor in tensors]
        return torch.stack(tensors)

    def _take(self, data: Any, path: tuple[Any, ...]) -> Builder:
        if isinstance(data, Tensor):
            return self._take_tensor(data, path)
        pairs = None if isinstance(data, self._whole_types) else children(data)
        if pairs is not None:
            ordered = sorted(pairs, key=lambda pair: repr(pair[0])) if isinstance(data, Mapping) else pairs
            builders = {key: self._take(value, (*path, key)) for key, value in ordered}
            return lambda results: rebuilt(data, [(key, builders[key](results)) for key, _ in pairs])
        if isinstance(data, (np.ndarray, np.generic)) and data.dtype.kind in _NUMERIC_ARRAYS:
            return self._take_tensor(torch.from_numpy(np.array(data, order="C")).to(self._device), path)
        if isinstance(data, bool):
            return self._take_tensor(torch.tensor(data, dtype=torch.uint8, device=self._device), path)
        return self._add(data, (path, _python_kind(data), (), False, data))

    def _take_tensor(self, tensor: Tensor, path: tuple[Any, ...]) -> Builder:
        needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
        return self._add(tensor, (path, _dtype_name(tensor.dtype), tuple(tensor.shape), needs_gradient, None))

    def _add(self, value: Any, spec: RawSpec) -> Builder:
        self.values.append(value)
        self.specs.append(spec)
        return itemgetter(len(self.values) - 1)


def _python_kind(value: Any) -> str:
    if isinstance(value, int):
        return "int"
    if isinstance(value, float):
        return "float"
    return "object"


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
