"""How the models of transformers compute a loss from `labels`."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from lite.integrations.transformers_plans import pretrained_models


class UncopiedHook:
    """A forward hook that does nothing in a copy or a pickle of its model, which must open without Lite."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")  # it takes any arguments, and returns None


def labels_in(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The `labels` of a call, or None."""
    if len(args) > 1:
        kwargs = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    return kwargs.get("labels")


def output_layers(module: nn.Module) -> dict[nn.Module, list[Any]]:
    """Each language model's output layer. PEFT's `modules_to_save` adds a copy of it for each adapter."""
    heads = {}
    for model in pretrained_models(module):
        head = model.get_output_embeddings()
        if hasattr(head, "modules_to_save"):
            heads[model] = [head.original_module, *head.modules_to_save.values()]
        elif head is not None:
            heads[model] = [head]
    return heads
