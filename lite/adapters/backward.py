"""Seeing what a script does around its loss without Lite: `loss.backward()`, and torch's own collectives."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lite.adapters import PrivateNames
from lite.adapters.patches import patched
from lite.adapters.tensors import in_backward, never_compiled

PRIVATE_NAMES: PrivateNames = ("torch.autograd._get_sequence_nr", "torch.autograd.graph.Node._sequence_nr")


def autograd_clock() -> int:
    """How many operations autograd has recorded in this thread."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def computed_since(tensor: Tensor, clock: int) -> bool:
    """Whether the tensor's last operation ran after `autograd_clock` returned `clock`."""
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= clock


def around_backward(wrapper: Callable[..., None]) -> Any:
    """A context in which `loss.backward()` calls `wrapper(torch's_function, *its_arguments)`."""
    return patched(torch.autograd, "backward", lambda original: never_compiled(_wrapped(original, wrapper)))


@contextmanager
def before_collectives(note: Callable[[Tensor, bool], None]) -> Iterator[None]:
    """Call `note(tensor, is_summed)` for what is summed, averaged or gathered outside a backward pass.

    `is_summed` is true only in the default group, which Lite and the engines never leave unnamed.
    """

    def all_reduce(
        original: Any, tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if _is_eager_forward() and op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            note(tensor, op == dist.ReduceOp.SUM and group is None)
        return original(tensor, op, group, *args, **kwargs)

    def all_gather(original: Any, tensor_list: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _is_eager_forward():
            note(tensor, False)
        return original(tensor_list, tensor, *args, **kwargs)

    with (
        patched(dist, "all_reduce", lambda original: _wrapped(original, all_reduce)),
        patched(dist, "all_gather", lambda original: _wrapped(original, all_gather)),
    ):
        yield


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replacement


def _is_eager_forward() -> bool:
    return not (torch.compiler.is_compiling() or in_backward())
