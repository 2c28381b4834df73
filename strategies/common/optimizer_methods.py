"""An optimizer's own methods, such as SAM's `first_step`, which use gradients without going through Lite's step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lite.adapters.tensors import has_storage
from lite.handles import OptimizerHandle

from .adapter import observing


def call_with_reduced_gradients(optimizer: OptimizerHandle, method: Callable[[], Any]) -> Any:
    """Run an optimizer's method, and all-reduce its gradients just before the method first uses one.

    So a method that uses none, such as `get_lr`, may run on one rank alone.
    """
    pending = memory_of(parameter.grad for parameter in optimizer.parameters())

    def observe(name: str, taken: list[Tensor], changed: list[Tensor]) -> None:
        if pending & memory_of(taken):
            pending.clear()
            optimizer.finish_sync()

    with observing(observe):
        return method()


def memory_of(tensors: Iterable[Tensor | None]) -> set[int]:
    """Keys that stay the same for a tensor's views, its `.data` and its `detach()`."""
    keys = set()
    for tensor in tensors:
        if tensor is None or not tensor.numel():
            continue
        is_plain = tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
        keys.add(tensor.untyped_storage().data_ptr() if is_plain and has_storage(tensor) else id(tensor))
    return keys
