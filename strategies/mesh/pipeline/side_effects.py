"""What a layer does beside returning its results. The stage that runs it looks before and after each call.

What it has changed in its arguments counts as a result. What it has changed on itself stays on its stage, and a later
stage that uses it is refused. So is an activation that leaves a block in another way, which shows in autograd's graph.
"""

import gc
import inspect
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from numbers import Number
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from lite.adapters.nn import buffer_table
from lite.adapters.patches import temporarily
from lite.adapters.tensors import write_count

from ...common.adapter import node_number
from ..modules import tensors_among
from .absent import absent_value, cannot_be_cut, mark_absent
from .adapter import CALL_ATTRIBUTE, base_of

#: How long the threads of gloo or NCCL may hold the tensors of a collective that has ended.
_RELEASE_SECONDS = 1.0

#: A root's name, and the keys that lead from it to a value.
Path = tuple[Any, ...]

#: torch's tables, and what the engines and the pipeline put on a module.
_NOT_STATE = {*vars(nn.Module()), "forward", CALL_ATTRIBUTE} - {"training"}
#: Their objects, such as loggers and process groups, are no part of a model.
_INFRASTRUCTURE = {"torch", "lite", *sys.stdlib_module_names} - {"types", "collections"}
_ATOMS = (Tensor, nn.Module, FunctionType, type, str, int, float, type(None))
#: Of a larger container, such as a data set, only the length is compared.
_LARGEST_CONTAINER = 512
_RETURN_IT = (
    "A block talks to the rest of the model through its arguments and results. Return the value from the block and "
    "pass it on to the next, `detach()` one that is only logged, or use the mesh's `shard` axis in place of `pipeline`."
)


class Change(NamedTuple):
    """How a container, or the attributes of an object, differ from before."""

    #: All of its keys now.
    keys: list[Any]
    #: The entries that are new, or hold another object.
    assigned: dict[Any, Any]
    #: The keys of the tensors that were changed in place.
    written: list[Any]


class Snapshot:
    """What some objects hold now, down to `depth` levels. It enters modules and classes only as `roots`."""

    def __init__(self, roots: Mapping[Any, Any], depth: int = 6) -> None:
        self._held: dict[Path, tuple[Any, dict[Any, Any], dict[Any, int]]] = {}
        pending: deque[tuple[Path, Any]] = deque(((name,), root) for name, root in roots.items())
        seen = set()
        while pending:
            path, holder = pending.popleft()
            entries = _entries(holder)
            if entries is None or id(holder) in seen:
                continue
            seen.add(id(holder))
            self._held[path] = holder, entries, _write_counts(entries)
            if len(path) < depth:
                pending += [((*path, key), value) for key, value in entries.items() if not isinstance(value, _ATOMS)]

    def changes(self) -> dict[Path, Change]:
        found = {}
        for path, (holder, before, counts) in self._held.items():
            now = _entries(holder) or {}
            assigned = {key: value for key, value in now.items() if key not in before or _differ(before[key], value)}
            written = [key for key, count in counts.items() if write_count(before[key]) != count]
            if assigned or written or len(now) != len(before):
                found[path] = Change(list(now), assigned, written)
        return found

    def changed_attributes(self) -> set[tuple[Any, str]]:
        """For modules and classes: the root's name and the attribute, wherever something has changed at or in it."""
        found = set()
        for path, change in self.changes().items():
            deleted = self._held[path][1].keys() - change.keys
            names = path[1:2] or (*change.assigned, *change.written, *deleted)
            found |= {(path[0], name) for name in names}
        return found

    def apply(self, changes: Mapping[Path, Change], origin: str) -> None:
        """Make the changes that another stage has seen in its own copies of the objects."""
        for path in changes.keys() & self._held.keys():  # any other lies inside an object that only that stage has
            holder, before, _ = self._held[path]
            keys, assigned, written = changes[path]
            for key in written:
                mark_absent(before[key], origin)
            if assigned or keys != list(before):
                _refill(holder, {key: (before | assigned)[key] for key in keys})


def attribute_absent(module: nn.Module, name: str, description: str) -> AbstractContextManager[None]:
    """Inside, any use of an attribute or a buffer is refused, since its value is out of date on this stage."""
    absent = absent_value(f"{description} is needed, which an earlier stage changes", _RETURN_IT)
    return temporarily([(vars(module), name, absent)])


@contextmanager
def shared_state_unchanged(layer: nn.Module, name: str) -> Iterator[None]:
    """Around a layer's call. What it keeps in a class or a variable, the other stages would look for in vain."""
    kinds = {kind for module in layer.modules() for kind in type(module).__mro__}
    classes = Snapshot({kind: kind for kind in kinds})
    variables = Snapshot(dict(_variables(kinds)), depth=2)
    yield
    for kind, attribute in classes.changed_attributes():
        raise cannot_be_cut(f"{name} changes the class attribute {kind.__name__}.{attribute}", _RETURN_IT)
    for path, change in variables.changes().items():
        owner, variable = path[0]
        for changed in [variable] if variable else [*path[1:], *change.assigned, *change.written]:
            if not str(changed).startswith("__"):  # Python and the compiler keep notes among a module's globals
                raise cannot_be_cut(f"{name} changes the variable {changed} of {owner}", _RETURN_IT)


def _variables(kinds: set[type]) -> Iterator[tuple[tuple[str, str], Any]]:
    """The globals of the files that define these classes, and the closures of their `forward`s."""
    for kind in kinds:
        forward = inspect.unwrap(vars(kind).get("forward", len))
        if not inspect.isfunction(forward) or forward.__module__.partition(".")[0] in _INFRASTRUCTURE:
            continue
        yield (forward.__module__, ""), _Globals(forward.__globals__)
        for position, cell in enumerate(forward.__closure__ or ()):
            yield (f"{kind.__name__}.forward's closure", f"number {position + 1}"), cell


class _Globals(NamedTuple):
    """A module's variables. A library's objects among them are passed over, since its threads may change them."""

    variables: dict[str, Any]

    def entries(self) -> dict[str, Any]:
        own = (self.variables["__name__"], "builtins", "collections", "types", "torch", "numpy")
        followed = {name: value for name, value in self.variables.items() if type(value).__module__ in own}
        return {name: value for name, value in followed.items() if not inspect.ismodule(value)}


class BlockGraphs:
    """The parts of one micro-batch's graph that the last stage's blocks have built.

    If the loss reaches into one past its results, as for a router's balancing loss, it lacks the earlier blocks' terms.
    """

    def __init__(self) -> None:
        self._blocks: list[tuple[str, range]] = []
        self._results: set[int] = set()
        self._inputs: list[Any] = []

    def add(self, name: str, numbers: range, inputs: list[Any], results: list[Any]) -> None:
        """Note a block's call: the numbers of the nodes that it has made, and the nodes of its inputs and results."""
        self._blocks.append((name, numbers))
        self._inputs += inputs
        self._results.update(number for number in map(node_number, results) if number in numbers)

    def check(self, loss: Tensor) -> None:
        pending: list[Any] = [loss.grad_fn, *self._inputs]
        seen: set[Any] = {None}
        while pending:
            node = pending.pop()
            if node in seen or node_number(node) in self._results:
                continue
            seen.add(node)
            for name, numbers in self._blocks:
                if node_number(node) in numbers:
                    raise cannot_be_cut(f"the loss needs a value that {name} computes but does not return", _RETURN_IT)
            pending += [parent for parent, _ in node.next_functions]


class KeptGraphs:
    """Tells whether a window's graphs outlive it, on a stage before the last.

    The code that would use and clear a side loss comes after the cut, so here it stays wherever a layer has put it.
    """

    class _Tag:
        """It lives as long as the nodes that it is put on."""

    def __init__(self) -> None:
        self._tags: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        #: Whether a layer keeps activations in a way that the later stages know of, and refuse the use of.
        self.are_expected = False

    def add(self, name: str, nodes: list[Any]) -> None:
        tag = self._tags.setdefault(name, self._Tag())
        for node in nodes:
            node.metadata[f"lite {name}"] = tag

    def check(self) -> None:
        if not self._tags or self.are_expected:
            return
        gc.collect()
        deadline = time.monotonic() + _RELEASE_SECONDS
        while self._tags and time.monotonic() < deadline:
            time.sleep(0.01)
        for name in reversed(list(self._tags)):
            raise cannot_be_cut(
                f"an activation in or before {name} is kept where the later stages cannot see it, as in a global",
                _RETURN_IT,
            )


def nodes_of(values: Any) -> list[Any]:
    """The nodes that made these tensors. A change in place to a view goes on from its base's node, so that counts."""
    tensors = tensors_among(values)
    return [each.grad_fn for tensor in tensors for each in (tensor, base_of(tensor)) if each.grad_fn is not None]


def _entries(holder: Any) -> dict[Any, Any] | None:
    if isinstance(holder, nn.Module):
        attributes = vars(holder)
        return {name: attributes[name] for name in attributes.keys() - _NOT_STATE} | buffer_table(holder)
    if isinstance(holder, _Globals):
        return holder.entries()
    if isinstance(holder, CellType):
        with suppress(ValueError):  # the variable has no value yet
            return {"value": holder.cell_contents}
    if isinstance(holder, type):
        return {name: value for name, value in vars(holder).items() if not name.startswith("_")}
    if isinstance(holder, (dict, list, tuple, deque)):
        if len(holder) > _LARGEST_CONTAINER:
            return {"length": len(holder)}
        # `items` passes over a subclass's `__getitem__`, which may make a new object in each call.
        return dict(holder.items()) if isinstance(holder, dict) else dict(enumerate(holder))
    is_infrastructure = type(holder).__module__.partition(".")[0] in _INFRASTRUCTURE
    return dict(vars(holder)) if hasattr(holder, "__dict__") and not is_infrastructure else None


def _refill(holder: Any, entries: dict[Any, Any]) -> None:
    table = holder if isinstance(holder, (dict, list, deque)) else vars(holder)
    if len(table) > _LARGEST_CONTAINER:
        raise cannot_be_cut(f"a layer changes an argument of more than {_LARGEST_CONTAINER} entries", _RETURN_IT)
    table.clear()
    if isinstance(table, dict):
        table.update(entries)
    else:
        table.extend(entries.values())


def _write_counts(entries: dict[Any, Any]) -> dict[Any, int]:
    tensors = {key: value for key, value in entries.items() if type(value) is Tensor}
    return {key: write_count(tensor) for key, tensor in tensors.items() if not tensor.is_inference()}


def _differ(before: Any, now: Any) -> bool:
    return before is not now and not (isinstance(before, (Number, str)) and type(now) is type(before) and now == before)
