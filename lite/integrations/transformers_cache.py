"""transformers' caches of keys and values: finding and copying them, and refusing one that was left empty."""

import copy
from typing import Any, NoReturn

from torch import Tensor

from lite.errors import MisconfigurationException
from lite.integrations.classes import has_class
from lite.nested import walk


def is_cache(value: Any) -> bool:
    """Whether it is a key-value cache, or one of its layers."""
    return has_class(value, "transformers.cache_utils")


def copy_caches(value: Any, shared: list[Tensor], is_in_cache: bool = False) -> Any:
    """The value with copies of the caches in it, to which a forward may add. It lists their tensors in `shared`."""
    if type(value) in (list, tuple):
        return type(value)(copy_caches(inner, shared, is_in_cache) for inner in value)
    if type(value) is dict:
        return {key: copy_caches(inner, shared, is_in_cache) for key, inner in value.items()}
    if is_in_cache and isinstance(value, Tensor):
        shared.append(value)
    if not is_cache(value):
        return value
    duplicate = copy.copy(value)
    vars(duplicate).update(copy_caches(vars(value), shared, is_in_cache=True))
    return duplicate


def caches_in(arguments: Any) -> dict[int, Any]:
    """The caches among a block's arguments, by their ids."""
    return {id(leaf): leaf for _, leaf in walk(arguments) if is_cache(leaf)}


def is_empty(cache: Any) -> bool:
    return cache.get_seq_length is _refuse or not cache.get_seq_length()


def refuse_later_use(cache: Any) -> None:
    """A model that went on from it would see none of the earlier tokens."""
    cache.get_seq_length = cache.update = _refuse


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise MisconfigurationException(
        "This cache is empty, since along `context` a forward with gradients fills none. Make the call that returned "
        "it under `torch.no_grad()`, or pass all tokens in one call."
    )
