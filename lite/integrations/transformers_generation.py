"""What engines need to know about `generate` and the key-value caches of transformers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

#: FSDP leaves this on the modules that it manages, and transformers looks for it.
_SHARDED_MARK = "_is_fsdp_managed_module"


@contextmanager
def generating_in_step(model: nn.Module) -> Iterator[None]:
    """Have each `generate` in the model run its forward until all ranks have finished, as it does under FSDP."""
    generators = [layer for layer in model.modules() if _has_class_from(layer, "transformers.generation.")]
    unmarked = [layer for layer in generators if _SHARDED_MARK not in vars(layer)]
    for layer in unmarked:
        vars(layer)[_SHARDED_MARK] = True
    try:
        yield
    finally:
        for layer in unmarked:
            del vars(layer)[_SHARDED_MARK]


def is_cache(value: Any) -> bool:
    """Whether it is a key-value cache, or one of its layers."""
    return _has_class_from(value, "transformers.cache_utils")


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


def _has_class_from(value: Any, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(value).__mro__)
