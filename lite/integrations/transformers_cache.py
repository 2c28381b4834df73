"""transformers' caches of keys and values, which blocks that have only some of the tokens cannot fill."""

import sys
from typing import Any, NoReturn

from lite.errors import MisconfigurationException
from lite.nested import walk


def caches_in(arguments: Any) -> dict[int, Any]:
    """The caches among a block's arguments, by their ids."""
    file = sys.modules.get("transformers.cache_utils")
    return {} if file is None else {id(leaf): leaf for _, leaf in walk(arguments) if isinstance(leaf, file.Cache)}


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
