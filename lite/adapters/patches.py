"""The one way to change torch or Python for the life of a job, and to take the change back.

A patch is a function without arguments that returns a context manager: `patched(...)`, one of torch's hook handles, or
several of them under `@contextmanager`. Code that needs it calls `job.patches.hold(the_function)`.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, update_wrapper
from typing import Any

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = ()

Patch = Callable[[], AbstractContextManager[Any]]

# A patch is global, so the jobs of a process share it.
_holders: Counter[Patch] = Counter()
_undo: dict[Patch, ExitStack] = {}
_NOT_THERE = object()


class Patches:
    """The patches that one job needs. They are in force from `hold` until the job's `run` or `launch` returns."""

    def __init__(self) -> None:
        self._held: list[Patch] = []
        #: Those of a run that has ended. Its models need them again if the script goes on training them.
        self._released: list[Patch] = []

    def hold(self, patch: Patch) -> None:
        """Apply `patch`, unless this job or another has. Pass a module's function, since equal patches count as one."""
        if patch in self._held:
            return
        if not _holders[patch]:
            undo = ExitStack()
            undo.enter_context(patch())
            _undo[patch] = undo
        _holders[patch] += 1
        self._held.append(patch)

    def release(self) -> None:
        """Take back the patches that no other job holds."""
        while self._held:
            patch = self._held.pop()
            self._released.append(patch)
            _holders[patch] -= 1
            if not _holders[patch]:
                del _holders[patch]
                _undo.pop(patch).close()

    def renew(self) -> None:
        """Undo `release`."""
        while self._released:
            self.hold(self._released.pop())

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, ()  # a new process sets up its own models


@contextmanager
def patched(owner: Any, name: str, make: Callable[[Any], Any]) -> Iterator[None]:
    """Put `make(original)` in place of an attribute of a module, a class or an object."""
    original = getattr(owner, name)
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    replacement = make(original)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if getattr(owner, name, None) is not replacement:
            pass  # another library has put its own patch on top, which must stay; or Python is shutting down
        elif is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def temporarily(entries: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Put each value into its table under its key, such as a layer's attributes or parameters, and then take it out."""
    entries = list(entries)
    before = [(table, key, table.get(key, _NOT_THERE)) for table, key, _ in entries]
    for table, key, value in entries:
        table[key] = value
    try:
        yield
    finally:
        for table, key, value in before:
            if value is _NOT_THERE:
                table.pop(key, None)
            else:
                table[key] = value


def patched_inside(function: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Make a decorated function call `wrapper(its_own_code, *its_arguments)`.

    Scripts import functions by name, so replacing the name would come too late. The decorator's closure holds the code.
    """
    (cell,) = (cell for cell in function.__closure__ if callable(cell.cell_contents))
    return patched(cell, "cell_contents", lambda original: update_wrapper(partial(wrapper, original), original))


@cache
def ignoring_warning(pattern: str) -> Patch:
    """The patch that silences an engine's warning. `catch_warnings` would also undo the script's later filters."""

    def patch() -> ExitStack:
        warnings.filterwarnings("ignore", pattern)
        undo = ExitStack()
        undo.callback(_remove_filter, warnings.filters[0])
        return undo

    return patch


def _remove_filter(entry: Any) -> None:
    filters: Any = warnings.filters
    if entry in filters:
        filters.remove(entry)
