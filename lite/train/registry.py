"""Referring to objects without keeping them alive."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """Objects in the order in which they were added, which is the same on all ranks, unlike a `WeakSet`'s.

    A model that the script drops is freed and leaves the registry. A copy for another process starts empty.
    """

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[T]] = {}
        self._added = 0

    def add(self, item: T) -> None:
        self._references = {number: weakref.ref(alive) for number, alive in self.numbered().items()}
        self._references[self._added] = weakref.ref(item)
        self._added += 1

    def numbered(self) -> dict[int, T]:
        """Each object under the number of its `add`. Ranks collect garbage at different moments, but agree on these."""
        items = {number: reference() for number, reference in self._references.items()}
        return {number: item for number, item in items.items() if item is not None}

    def __iter__(self) -> Iterator[T]:
        return iter(self.alive())

    def alive(self) -> list[T]:
        items = []
        for reference in self._references.values():
            item = reference()
            if item is not None:
                items.append(item)
        return items

    def __len__(self) -> int:
        return len(self.alive())

    def __reduce__(self) -> tuple[Any, ...]:
        return Registry, ()


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """A bound method as a hook that does not keep its object alive. Once that is freed, it returns None."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> Any:
        alive = reference()
        return None if alive is None else alive(*args)

    return call
