"""What a load does to a model's layers, apart from the values of their tensors."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from lite.adapters.loading import ASSIGN_FLAG
from lite.adapters.nn import WRAPPER_LEVELS, buffer_table, layer_versions, parameter_table, set_layer_versions
from lite.handles import plain_name
from lite.train.lookup import plain_path


class LayerBackup:
    """A layer's attributes, what its dicts, lists and sets hold, and its extra state. No tensor is copied."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._class = type(layer)
        #: Empty if the layer has no extra state.
        self._extra_state: list[Any] = []
        if type(layer).set_extra_state is not nn.Module.set_extra_state:
            with suppress(Exception):  # it may have none before its first load
                self._extra_state.append(copy.deepcopy(layer.get_extra_state()))
        attributes = vars(layer)
        containers = [value for value in attributes.values() if isinstance(value, (dict, list, set))]
        self._contents = [(container, _items_of(container)) for container in (attributes, *containers)]

    def restore(self) -> None:
        for extra_state in self._extra_state:
            with suppress(Exception):  # the error that ended the load is the one to report
                self._layer.set_extra_state(extra_state)
        if type(self._layer) is not self._class:
            self._layer.__class__ = self._class
        for container, items in self._contents:
            if _identities(container, _items_of(container)) != _identities(container, items):
                _refill(container, items)


def _items_of(container: Any) -> list[Any]:
    return list(container.items()) if isinstance(container, dict) else list(container)


def _identities(container: Any, items: list[Any]) -> list[Any]:
    if isinstance(container, dict):
        return [(key, id(value)) for key, value in items]
    return [id(item) for item in items]


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(items)
    elif isinstance(container, set):
        container.update(items)
    else:
        for key, value in items:
            container[key] = value


def tensor_slots(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Every place where the module or one inside it keeps a tensor: the table, the name in it, and the tensor."""
    tables: dict[int, dict[str, Any]] = {}  # a set-up model shares its tables with its wrapper
    for layer in module.modules():
        for table in (parameter_table(layer), buffer_table(layer), vars(layer)):
            tables[id(table)] = table
    slots = []
    for table in tables.values():
        slots += [(table, name, value) for name, value in table.items() if isinstance(value, Tensor)]
    return slots


def with_plain_keys(saved: Mapping[str, Any], module: nn.Module) -> "OrderedDict[str, Any]":
    """A copy of the state as a plain model would have saved it. The layers' versions go under `module`'s paths."""
    state = OrderedDict((plain_name(str(key)), value) for key, value in saved.items())
    saved_versions = layer_versions(saved)
    if saved_versions is None:
        return state
    versions = {}
    for path, recorded in saved_versions.items():
        versions[plain_path(path)] = {key: value for key, value in recorded.items() if key != ASSIGN_FLAG}
    for path, _ in module.named_modules(remove_duplicate=False):
        if plain_path(path) in versions:
            versions[path] = versions[plain_path(path)]
    set_layer_versions(state, versions)
    return state


@contextmanager
def accepting_plain_keys(module: nn.Module) -> Iterator[None]:
    """A compiled layer gets its level added to the keys as they reach it, so hooks above it see a plain model's."""
    with ExitStack() as hooks:
        for layer in module.modules():
            for name, _ in layer.named_children():
                if name in WRAPPER_LEVELS:
                    hooks.enter_context(layer.register_load_state_dict_pre_hook(partial(_add_level, name)))
        yield


def _add_level(level: str, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    inner_prefix = f"{prefix}{level}."
    for key in list(state):
        if key.startswith(prefix) and not key.startswith(inner_prefix):
            state[inner_prefix + key.removeprefix(prefix)] = state.pop(key)
