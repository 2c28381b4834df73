"""Finding the set-up models, and their sharded tensors, in a module or a state."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from lite.adapters.nn import parameter_table
from lite.handles import ModelHandle, plain_name
from lite.nested import walk
from lite.pieces import Piece


class ShardedTensor(NamedTuple):
    """A parameter or buffer of which this rank holds a piece."""

    name: str
    #: What the engine keeps in the model.
    tensor: Tensor
    piece: Piece


def models_in(state: Any, handles: Iterable[ModelHandle]) -> list[ModelHandle]:
    """The set-up models that the state or module holds, whole or in part, wrapped or not."""
    tables = set()  # a wrapper shares them with its model
    for _, leaf in walk(state, lambda value: isinstance(value, nn.Module)):
        if isinstance(leaf, nn.Module):
            tables |= {id(parameter_table(layer)) for layer in leaf.modules()}
    return [
        handle for handle in handles if any(id(parameter_table(layer)) in tables for layer in handle.module.modules())
    ]


def sharded_tensors(module: nn.Module, handles: Iterable[ModelHandle]) -> dict[int, ShardedTensor]:
    """By their ids, the sharded tensors of the models that overlap with the module."""
    found: dict[int, ShardedTensor] = {}
    for handle in models_in(module, [handle for handle in handles if handle.sharded]):
        pieces = {plain_name(name): piece for name, piece in handle.pieces().items()}
        for name, tensor in named_tensors(handle.module):  # after `pieces`, which may put the shards back
            if plain_name(name) in pieces:
                found[id(tensor)] = ShardedTensor(plain_name(name), tensor, pieces[plain_name(name)])
    return found


def named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Parameters and buffers. A tied one comes once, under its first name."""
    return [*module.named_parameters(), *module.named_buffers()]


def plain_path(path: str) -> str:
    """As `plain_name`, for the path of a layer."""
    return plain_name(f"{path}.").removesuffix(".")
