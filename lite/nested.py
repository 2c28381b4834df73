"""Walking the containers that users put batches, outputs and state in."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import is_dataclass_instance, is_namedtuple
from torch import Tensor
from torch.utils.data import Dataset

_ATOMS = (Tensor, str, bytes, int, float, type(None))
#: The script's own classes whose objects have been moved as data. Other objects, such as a cache, are never cast.
_batch_classes: set[type] = set()


def children(data: Any) -> list[tuple[Any, Any]] | None:
    """The (key, value) pairs of a container, or None for a leaf."""
    if isinstance(data, _ATOMS):
        return None
    if isinstance(data, (list, tuple, deque, UserList, set, frozenset)):
        return list(enumerate(data))
    if isinstance(data, Mapping):
        return list(data.items())
    if is_dataclass_instance(data):
        names = [field.name for field in dataclasses.fields(data)]
        return [(name, getattr(data, name)) for name in names if hasattr(data, name)]
    if isinstance(data, SimpleNamespace):
        return list(vars(data).items())
    return None


def attributes(data: Any) -> dict[str, Any]:
    """What an object that is no container holds. Empty for a model, a dataset and their like, which are no data."""
    if isinstance(data, (*_ATOMS, type, Dataset)) or hasattr(type(data), "state_dict") or children(data) is not None:
        return {}
    state: Any = object.__getstate__(data)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return (in_dict or {}) | (in_slots or {})


def rebuilt(container: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """A container like this one that holds other values.

    It is a copy where possible: lightning-utilities calls the constructor, which loses whatever a subclass
    carries beside its items (a tokenizer's encodings), and refuses frozen dataclasses.
    """
    kind = type(container)
    values = [value for _, value in pairs]
    if kind is dict:
        return dict(pairs)
    if is_namedtuple(container):
        return kind(*values)
    if kind is list or isinstance(container, (tuple, set, frozenset)):
        return kind(values)
    if isinstance(container, Mapping) and not isinstance(container, dict) and not hasattr(kind, "__copy__"):
        return kind(dict(pairs))  # a shallow copy of an unknown mapping may share its storage
    clone = copy.copy(container)
    for key, value in pairs:
        if isinstance(clone, (MutableMapping, list, deque, UserList)):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)
    return clone


def map_leaves(function: Callable[[Any], Any], data: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Apply `function` to every leaf, keeping container types. A container in which nothing changed is reused."""
    pairs = None if is_leaf is not None and is_leaf(data) else children(data)
    if pairs is None:
        return function(data)
    mapped = [(key, map_leaves(function, value, is_leaf)) for key, value in pairs]
    if torch.compiler.is_compiling():  # it cannot trace `is` between containers
        return rebuilt(data, mapped)
    unchanged = all(new is old for (_, new), (_, old) in zip(mapped, pairs, strict=True))
    return data if unchanged else rebuilt(data, mapped)


def _map_attributes(function: Callable[[Any], Any], data: Any, depth: int = 2) -> Any:
    """`map_leaves` for a batch class of the script's own, and for the objects directly inside it."""

    def map_leaf(leaf: Any) -> Any:
        mapped = function(leaf)
        return _map_attributes(function, leaf, depth - 1) if mapped is leaf and depth > 1 else mapped

    own = attributes(data)
    mapped = map_leaves(map_leaf, own)
    return data if mapped is own else rebuilt(data, list(mapped.items()))


def walk(data: Any, is_leaf: Callable[[Any], bool] | None = None, path: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield (path, leaf) in the order that `map_leaves` visits them."""
    pairs = None if is_leaf is not None and is_leaf(data) else children(data)
    if pairs is None:
        yield path, data
    else:
        for key, value in pairs:
            yield from walk(value, is_leaf, (*path, key))


def show_path(path: tuple[Any, ...]) -> str:
    """A path from `walk` as the indexing that leads there, such as `['model'][0]`."""
    return "".join(f"[{key!r}]" for key in path)


def keep_dtype(tensor: Tensor) -> None:
    """Mark a tensor that `cast_floats` is to leave alone."""
    vars(tensor)["_lite_keeps_dtype"] = True


def keeps_dtype(tensor: Tensor) -> bool:
    return hasattr(tensor, "_lite_keeps_dtype")


def cast_floats(data: Any, dtype: torch.dtype, keep: torch.dtype | None = None) -> Any:
    """Cast every floating-point tensor in `data`, except those that are marked or have the dtype `keep`."""
    if isinstance(data, Tensor):
        casts = data.is_floating_point() and data.dtype != keep and not keeps_dtype(data)
        return data.to(dtype) if casts else data
    if type(data) is tuple:  # every call's arguments come this way
        return tuple([cast_floats(item, dtype, keep) for item in data])

    def cast_tensor(leaf: Any) -> Any:
        return cast_floats(leaf, dtype, keep) if isinstance(leaf, Tensor) else leaf

    def cast_leaf(leaf: Any) -> Any:
        return _map_attributes(cast_tensor, leaf) if type(leaf) in _batch_classes else cast_tensor(leaf)

    return map_leaves(cast_leaf, data)


def move(data: Any, device: torch.device) -> Any:
    """Move tensors, modules, anything else with a `to` method, and the tensors in a batch class without one."""

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # Only copies towards a CUDA device are ordered with the work that follows them.
            return leaf.to(device, non_blocking=device.type == "cuda")
        if not moves_itself(leaf):
            return leaf
        moved = leaf.to(device)
        return leaf if moved is None else moved

    def move_batch(leaf: Any) -> Any:
        if not attributes(leaf):
            return move_leaf(leaf)
        _batch_classes.add(type(leaf))
        return move_leaf(leaf) if moves_itself(leaf) else _map_attributes(move_leaf, leaf)

    return map_leaves(move_batch, data, moves_itself)


def moves_itself(data: Any) -> bool:
    return callable(getattr(type(data), "to", None))


def count_samples(batch: Any) -> int:
    """A guess, for batches that Lite did not see collated: the first dimension of the first array, else a length."""
    for _, leaf in walk(batch):
        if isinstance(leaf, (Tensor, np.ndarray)):
            return len(leaf) if leaf.ndim else 1
    pairs = children(batch)
    if pairs and (isinstance(batch, Mapping) or all(isinstance(value, tuple) for _, value in pairs)):
        return count_samples(pairs[0][1])
    if pairs is not None:
        return len(pairs)
    return len(batch) if isinstance(batch, Sized) and attributes(batch) else 1
