"""transformers' attention masks, of which a rank that has only some tokens needs only some rows."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.tensors import never_compiled, tensor_without_memory
from lite.integrations.transformers_plans import is_from_transformers
from lite.nested import map_leaves

#: The configurations of the models whose masks are lazy, by their ids.
_configs: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class LazyMask(Tensor):
    """A mask of shape (samples, heads, queries, keys) that is computed only when an operation reads it."""

    #: Takes the first row and the number of rows.
    compute: Callable[[int, int], Tensor]
    whole: Tensor | None = None

    def __new__(cls, like: Tensor, compute: Callable[[int, int], Tensor]) -> "LazyMask":
        mask: LazyMask = tensor_without_memory(cls, like.shape, dtype=like.dtype, device=like.device)
        mask.compute = compute
        return mask

    def rows(self, start: int, count: int) -> Tensor:
        """Those of some queries, without computing the others."""
        return self.compute(start, count) if self.whole is None else self.whole.narrow(2, start, count)

    def computed(self) -> Tensor:
        if self.whole is None:
            self.whole = self.compute(0, self.shape[2])
        return self.whole

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_leaves(lambda leaf: leaf.computed() if isinstance(leaf, cls) else leaf, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def tolist(self) -> Any:
        return self.computed().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.computed().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().__reduce_ex__(protocol)


def choose_lazy_masks(model: nn.Module) -> bool:
    """Make `lazy_masks` apply to this model. Return whether transformers builds any of its masks."""
    configs = [vars(layer).get("config") for layer in model.modules() if is_from_transformers(layer)]
    _configs.update({id(config): config for config in configs if config is not None})
    return bool(configs) and "transformers.masking_utils" in sys.modules


@contextmanager
def lazy_masks() -> Iterator[None]:
    builders = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS
    builders["sdpa"] = partial(_mask, builders["sdpa"])
    try:
        yield
    finally:
        del builders["sdpa"]  # which uncovers transformers' own


@never_compiled
def _mask(build: Callable[..., Tensor | None], /, *args: Any, **options: Any) -> Tensor | None:
    if args or id(options.get("config")) not in _configs or options["q_length"] != options["kv_length"]:
        return build(*args, **options)
    # Whether a mask is needed does not depend on its pattern. Without one it is a view of the padding, at no cost.
    like = build(**options | {"mask_function": _sees_everything, "use_vmap": False})
    if like is None:
        return None

    def compute(start: int, count: int) -> Any:
        rows = {"q_offset": options.get("q_offset", 0) + start, "q_length": count}
        return build(**options | rows | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})

    return LazyMask(like, compute)


def _sees_everything(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.ones_like(head, dtype=torch.bool)
