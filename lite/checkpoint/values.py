"""Restoring the values that have no `state_dict`. The script may hold them under other names, so they are filled."""

import array
import dataclasses
import enum
import inspect
import sys
import types
import weakref
from collections import UserDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lite.checkpoint.capture import Path, is_live
from lite.checkpoint.checks import state_checksum
from lite.checkpoint.generators import copy_generator, same_kind_of_generator
from lite.nested import rebuilt, walk
from lite.pieces import is_dense

_CONSTANTS = (type(None), int, float, complex, str, bytes, frozenset, enum.Enum, np.generic, np.dtype, torch.dtype)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, partial)
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch"}


def _is_immutable(value: Any) -> bool:
    if isinstance(value, (*_CONSTANTS, *_CODE, tuple)):
        return True
    # The libraries hash by value only what cannot change, such as a path, a date or a device.
    kind: Any = type(value)
    is_hashed_by_value = kind.__hash__ not in (None, object.__hash__) and not isinstance(value, Tensor)
    return is_hashed_by_value and kind.__module__.partition(".")[0] in _LIBRARIES


class ValueRestore:
    """`plan` changes nothing, and `commit` carries the plans out.

    Args:
        modules: The models that the same load restores. Their weights are theirs to set.
        plan_object: Takes over an object with a `state_dict` that turns up inside a value, with its state and path.
    """

    def __init__(self, modules: list[nn.Module], plan_object: Callable[[Any, Any, Path], None]) -> None:
        tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        self._model_memory = {tensor.untyped_storage() for tensor in tensors if is_dense(tensor)}
        self._plan_object = plan_object
        self._actions: list[Callable[[], object]] = []
        #: By id, the objects that will be filled, each with what it is filled from.
        self._filled: dict[int, tuple[Any, Any]] = {}
        #: The objects that could not be filled. Each function tells whether its object still exists.
        self._replaced: list[tuple[Path, Callable[[], object]]] = []

    def plan(self, current: Any, saved: Any, path: Path) -> Any:
        """Return what is to stand in the place of `current`: the object itself, if it can be filled."""
        if current is saved:
            return current
        if isinstance(current, tuple) and isinstance(saved, tuple) and len(current) == len(saved):
            return rebuilt(saved, list(enumerate(self._plan_items(current, saved, path)))) if saved else saved
        if _is_immutable(current):
            return saved
        if id(current) in self._filled:  # one object in two places, which may have parted by the time of the save
            _, earlier = self._filled[id(current)]
            return current if earlier is saved or state_checksum(earlier) == state_checksum(saved) else saved
        if is_dense(current) and current.untyped_storage() in self._model_memory:  # as in `best = model.state_dict()`
            return _on_device_of(current, saved)

        self._filled[id(current)] = (current, saved)
        if self._plan_filling(current, saved, path):
            return current
        del self._filled[id(current)]
        if not _can_be_read(current) or state_checksum(current) != state_checksum(saved):
            self._replaced.append((path, _watcher(current)))
        return _on_device_of(current, saved)

    def later(self, action: Callable[..., object], *arguments: Any) -> None:
        self._actions.append(partial(action, *arguments))

    def commit(self) -> None:
        with torch.no_grad():
            for action in self._actions:
                action()
        self._actions.clear()
        self._filled.clear()

    def left_behind(self) -> list[Path]:
        """After the commit: the paths of the replaced objects that the script still holds somewhere."""
        return [path for path, watcher in self._replaced if watcher() is not None]

    def _plan_filling(self, current: Any, saved: Any, path: Path) -> bool:
        """False if `current` cannot take the saved content."""
        if isinstance(current, (Tensor, np.ndarray)):
            fits = _array_fits(current, saved)
            if fits:
                self.later(_copy_array, current, saved)
            return fits
        if same_kind_of_generator(current, saved):
            self.later(copy_generator, current, saved)
            return True
        is_same_type = type(current) is type(saved)
        if is_live(current):
            if is_same_type:
                self._plan_object(current, saved.state_dict(), path)
            return is_same_type
        is_container = self._plan_container(current, saved, path)
        has_attributes = is_same_type and (is_container or _is_plain_object(current))
        if has_attributes and not isinstance(current, UserDict):
            self._plan_attributes(current, saved, path)
        return is_container or has_attributes

    def _plan_container(self, current: Any, saved: Any, path: Path) -> bool:
        def both(kinds: Any) -> bool:
            return isinstance(current, kinds) and isinstance(saved, kinds)

        if both((dict, UserDict)):
            entries = dict(saved)
            for key in filter(current.__contains__, entries):
                entries[key] = self.plan(current[key], entries[key], (*path, key))
            self.later(_refill_mapping, current, entries)
        elif both(list) or (both(deque) and current.maxlen == saved.maxlen):
            items = self._plan_items(current, saved, path)
            self.later(current.clear)
            self.later(current.extend, items)
        elif both(bytearray) or (both(array.array) and current.typecode == saved.typecode):
            self.later(current.__setitem__, slice(None), saved)
        elif both(set):
            self.later(current.clear)
            self.later(current.update, saved)
        else:
            return False
        return True

    def _plan_items(self, current: Any, saved: Any, path: Path) -> list[Any]:
        items = list(saved)
        for position, (old, new) in enumerate(zip(current, saved, strict=False)):
            items[position] = self.plan(old, new, (*path, position))
        return items

    def _plan_attributes(self, current: Any, saved: Any, path: Path) -> None:
        """An attribute that was not saved stays, such as an open file or a flag that the script has gained."""
        if getattr(current, "__dict__", None) is current:  # a dict whose keys are its attributes
            return
        own = _attributes(current)
        for name, value in _attributes(saved).items():
            value = self.plan(own[name], value, (*path, name)) if name in own else value
            self.later(_set_attribute, current, name, value)


def _can_be_read(value: Any) -> bool:
    """False if it holds a shard or a placeholder."""
    return all(is_dense(leaf) and not leaf.is_meta for _, leaf in walk(value) if isinstance(leaf, Tensor))


def _array_fits(current: Any, saved: Any) -> bool:
    if isinstance(current, np.ndarray):
        is_writable = isinstance(saved, np.ndarray) and current.flags.writeable
    else:
        holds_values = not (hasattr(current, "lite_placeholder") or hasattr(current, "device_mesh") or current.is_meta)
        is_writable = isinstance(saved, Tensor) and holds_values and current.layout == saved.layout
        is_writable = is_writable and not (is_dense(current) and 0 in current.stride() and current.numel() > 1)
    return bool(is_writable and current.shape == saved.shape and current.dtype == saved.dtype)


def _copy_array(current: Any, saved: Any) -> None:
    if isinstance(current, np.ndarray):
        current[...] = saved
        return
    with torch.inference_mode(current.is_inference()), torch.no_grad():
        current.copy_(saved)


def _on_device_of(current: Any, saved: Any) -> Any:
    are_tensors = isinstance(current, Tensor) and isinstance(saved, Tensor)
    return saved.to(current.device) if are_tensors and not current.is_meta else saved


def _refill_mapping(current: Any, entries: dict[Any, Any]) -> None:
    current.clear()
    for key, value in entries.items():  # a Counter's `update` would add
        current[key] = value


def is_frozen(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and getattr(value, "__dataclass_params__").frozen  # noqa: B009


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all of its state, and may be set."""
    if isinstance(value, types.SimpleNamespace):
        return True
    kind: Any = type(value)
    pickles_by_default = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    set_state = getattr(kind, "__setstate__", None)
    has_native_state = set_state is not None and not inspect.isfunction(set_state)
    is_builtin_container = isinstance(value, (dict, list, set, deque))
    return pickles_by_default and not (has_native_state or is_builtin_container or is_frozen(value))


def _attributes(value: Any) -> dict[str, Any]:
    """What is in the object's `__dict__` and slots."""
    attributes = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        slots = vars(kind) if "__slots__" in vars(kind) else {}
        for name, member in slots.items():
            if isinstance(member, types.MemberDescriptorType):
                with suppress(AttributeError):  # never set
                    attributes[name] = member.__get__(value)
    return attributes


def _set_attribute(target: Any, name: str, value: Any) -> None:
    """As unpickling does: the class's own `__setattr__` and properties have had their say before the save."""
    if isinstance(getattr(type(target), name, None), types.MemberDescriptorType):
        object.__setattr__(target, name, value)
    else:
        vars(target)[name] = value


def _watcher(value: Any) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:  # a list or a dict cannot be watched, so it counts as held
        return lambda: True
