"""Seeing what a script does around its loss without Lite: `loss.backward()`, and torch's own collectives."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lite.adapters import PrivateNames
from lite.adapters.patches import patched, patched_inside
from lite.adapters.tensors import in_backward, never_compiled

PRIVATE_NAMES: PrivateNames = (
    "torch.autograd._get_sequence_nr",
    "torch.autograd.graph.Node._sequence_nr",
)


def autograd_clock() -> int:
    """How many operations autograd has recorded in this thread."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def is_made_before(loss: Tensor, clock: int) -> bool:
    """Whether the loss was complete when `autograd_clock` returned `clock`."""
    return loss.grad_fn is None or loss.grad_fn._sequence_nr() < clock


class Origin(NamedTuple):
    """Where a tensor enters autograd's graph. It keeps nothing of the graph alive."""

    #: `autograd_clock` when the operation that made it was recorded, and which of that operation's outputs it is.
    clock: int
    output: int


def origin_of(tensor: Tensor) -> Origin:
    """A tensor without a history gets the clock -1, which no operation has."""
    return Origin(-1 if tensor.grad_fn is None else tensor.grad_fn._sequence_nr(), tensor.output_nr)


def origins_since(loss: Tensor, clock: int) -> dict[Origin, Any]:
    """Those of the loss and of the tensors that it is computed from, as far as they were made since `clock`.

    Each has its operation's node, or None if it may only lie beside such a tensor, in an operation that passes several
    on, as DDP's does.
    """
    found: dict[Origin, Any] = {}
    visited = set()
    edges: list[Any] = [(loss.grad_fn, loss.output_nr, True)]
    while edges:
        node, output, is_used = edges.pop()
        if node is None or node._sequence_nr() < clock:
            continue
        origin = Origin(node._sequence_nr(), output)
        found[origin] = node if is_used else found.get(origin)
        if (node, output) not in visited:
            visited.add((node, output))
            edges += [(*edge, output in (0, position)) for position, edge in enumerate(node.next_functions)]
    return found


def around_backward(wrapper: Callable[..., None]) -> Any:
    """A context in which `loss.backward()` calls `wrapper(torch's_function, *its_arguments)`."""

    def replace(original: Any) -> Any:
        return never_compiled(functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return patched(torch.autograd, "backward", replace)


_is_unnoticed = ContextVar("is_unnoticed", default=False)


@contextmanager
def unnoticed() -> Iterator[None]:
    """Surrounds a collective on weights or activations, which `before_collectives` must not take for the script's."""
    token = _is_unnoticed.set(True)
    try:
        yield
    finally:
        _is_unnoticed.reset(token)


@contextmanager
def before_collectives(note: Callable[[Tensor, str], None]) -> Iterator[None]:
    """Call `note(tensor, kind)` for what this thread sums, averages or gathers outside a backward pass.

    `kind` is "total" for a sum in the default group, which Lite and the engines never leave unnamed, and else "other".
    """
    training_thread = threading.current_thread()

    def tell(tensor: Tensor, kind: str) -> None:
        is_in_the_loop = threading.current_thread() is training_thread  # a background save has collectives
        if is_in_the_loop and not (in_backward() or _is_unnoticed.get()):
            note(tensor, kind)

    def all_reduce(
        original: Any, tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            tell(tensor, "total" if op == dist.ReduceOp.SUM and group is None else "other")
        return original(tensor, op, group, *args, **kwargs)

    def all_gather(original: Any, tensor_list: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        tell(tensor, "other")
        return original(tensor_list, tensor, *args, **kwargs)

    # torch.compile knows these functions by their identity.
    with patched_inside(dist.all_reduce, all_reduce), patched_inside(dist.all_gather, all_gather):
        yield
