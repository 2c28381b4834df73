"""The private side of torch's operators: their schemas."""

from functools import cache
from typing import Any, NamedTuple

from torch._ops import OpOverload, OpOverloadPacket

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = (
    "torch._ops.OpOverloadPacket",
    ("torch._ops.OpOverload", "_schema"),
)


class WrittenArgument(NamedTuple):
    """An argument that a schema declares as `Tensor(a!)`, or as a list of those."""

    name: str
    #: None if it can only be passed by name.
    position: int | None
    is_list: bool


def is_operator(function: Any) -> bool:
    """Whether it comes from `torch.ops`, as custom operators do too."""
    return isinstance(function, (OpOverload, OpOverloadPacket))


def overloads_of(operator: Any) -> list[Any]:
    """The signatures among which a call of this operator chooses."""
    if isinstance(operator, OpOverload):
        return [operator]
    return [getattr(operator, name) for name in operator.overloads()]


@cache
def written_arguments(operator: Any) -> tuple[WrittenArgument, ...]:
    """The arguments that any overload of the operator changes."""
    found = [
        WrittenArgument(argument.name, None if argument.kwarg_only else position, "List" in str(argument.type))
        for overload in overloads_of(operator)
        for position, argument in enumerate(overload._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return tuple(dict.fromkeys(found))
