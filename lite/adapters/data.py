"""The private side of `DataLoader`, and the patch that records the arguments of its subclasses."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import DataLoader, get_worker_info

from lite.adapters import PrivateNames
from lite.adapters.patches import temporarily

PRIVATE_NAMES: PrivateNames = (
    ("torch.utils.data.DataLoader", "_iterator"),
    ("torch.utils.data.DataLoader", "_IterableDataset_len_called"),
)

_ARGUMENTS = "_lite_arguments"
_OWNER = "_lite_owner"


def workers_are_running(loader: DataLoader[Any]) -> bool:
    """Whether persistent workers have started. Starting them draws a random number, and reusing them does not."""
    return loader._iterator is not None


@contextmanager
def workers_owned_by(loader: DataLoader[Any], owner: object) -> Iterator[None]:
    """Persistent workers keep their sampler and `collate_fn`, so those of another `owner` are replaced."""
    if getattr(loader._iterator, _OWNER, owner) != owner:
        loader._iterator = None
    try:
        yield
    finally:
        if loader._iterator is not None:
            vars(loader._iterator).setdefault(_OWNER, owner)


def replaced_attributes(loader: DataLoader[Any], replacements: dict[str, Any]) -> AbstractContextManager[None]:
    """Lend a loader another sampler. It refuses the assignment, so this goes around its `__setattr__`."""
    return temporarily((vars(loader), name, value) for name, value in replacements.items())


def show_dataset_in_worker(choose: Callable[[Any], Any]) -> None:
    """Change what `get_worker_info().dataset` gives, but not what the worker loads from. That object is read-only."""
    info = get_worker_info()
    assert info is not None
    object.__setattr__(info, "dataset", choose(info.dataset))


def settings(loader: DataLoader[Any]) -> dict[str, Any]:
    """A loader's attributes, without those that change as it is used."""
    changing = ("_iterator", "_IterableDataset_len_called", _ARGUMENTS)
    return {name: value for name, value in vars(loader).items() if name not in changing}


def recorded_arguments(loader: DataLoader[Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """What the loader's constructor was called with, if that was inside `capturing_arguments`."""
    return vars(loader).get(_ARGUMENTS)


@contextmanager
def capturing_arguments() -> Iterator[None]:
    """Make DataLoader subclasses, also those defined in the meantime, remember their constructor's arguments.

    A subclass has to be built again with another sampler, and nothing else keeps what it was built from.
    """
    with ExitStack() as undo:

        def patch(cls: Any) -> None:
            constructor = vars(cls).get("__init__")
            if constructor is None:
                return

            @functools.wraps(constructor)
            def remembering(self: Any, /, *args: Any, **kwargs: Any) -> None:
                vars(self).setdefault(_ARGUMENTS, (args, kwargs))  # the outermost call comes first
                constructor(self, *args, **kwargs)

            cls.__init__ = remembering
            undo.callback(setattr, cls, "__init__", constructor)

        def on_subclass(cls: Any, /, **kwargs: Any) -> None:
            super(DataLoader, cls).__init_subclass__(**kwargs)
            patch(cls)

        for subclass in get_all_subclasses(DataLoader):
            patch(subclass)
        DataLoader.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment, method-assign]
        undo.callback(delattr, DataLoader, "__init_subclass__")
        yield
