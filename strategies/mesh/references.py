"""Tensors that once were a sharded parameter, and that the script may still hold.

`setup` replaces each parameter by a shard, and FSDP swaps in a gathered one while a unit computes. In plain PyTorch all
of these are one object. So each that is out of use passes its operations on to the one that is in use.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from lite.adapters.tensors import never_compiled
from lite.tensors.operators import map_tensors, operation_name

from .adapter import is_compiler_looking

#: From an operation's name to the tensor that should run it. That may be the reference itself.
Resolver = Callable[[str], Tensor]


class Reference(Tensor):
    """A parameter gets this class, in place, through `redirect`."""

    _resolve: Resolver

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation = operation_name(func)
        as_themselves: list[tuple[Tensor, Resolver]] = []

        def resolved(tensor: Tensor) -> Tensor:
            target = tensor
            if isinstance(tensor, Reference) and not is_compiler_looking():
                target = tensor._resolve(operation)
            if isinstance(target, Reference):
                as_themselves.append((target, target._resolve))
                stop_redirecting(target)
            return target

        try:
            return func(*map_tensors(resolved, tuple(args)), **map_tensors(resolved, kwargs or {}))
        finally:
            for tensor, resolve in as_themselves:
                redirect(tensor, resolve)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._resolve("deepcopy"), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._resolve("pickle").__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._resolve("repr"))


def redirect(parameter: Tensor, resolve: Resolver) -> None:
    """Make it a `Reference`."""
    vars(parameter)["_resolve"] = resolve
    if not isinstance(parameter, Reference):
        parameter.__class__ = _reference_class(type(parameter))


def stop_redirecting(parameter: Tensor) -> None:
    """Let it be itself again."""
    if isinstance(parameter, Reference):
        del vars(parameter)["_resolve"]  # a pickle would take it along
        parameter.__class__ = type(parameter).__bases__[-1]


def set_own_class(parameter: Tensor, own_class: type[Tensor]) -> None:
    """Change the class that it has while it is itself."""
    parameter.__class__ = _reference_class(own_class) if isinstance(parameter, Reference) else own_class


@cache
def _reference_class(own_class: type[Tensor]) -> type[Tensor]:
    return type(f"{own_class.__name__}Reference", (Reference, own_class), {})
