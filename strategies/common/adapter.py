"""The private side of torch that several strategies need, and their patches."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from lite.adapters import PrivateNames
from lite.tensors.operators import tensors_in, written_by

PRIVATE_NAMES: PrivateNames = (
    "torch.Tensor._backward_hooks",
    "torch._C._current_autograd_node",
    "torch._C._will_engine_execute_node",
    "torch.autograd.Variable._execution_engine",
    "torch.autograd._get_sequence_nr",
    "torch.autograd.graph.Node._sequence_nr",
    "torch._C._FunctionBase._set_sequence_nr",
    "torch._has_compatible_shallow_copy_type",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.library.Library._destroy",
    *(("torch.nn.Module", name) for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")),
)

#: Gets an operation's name, the tensors that it takes, and those of them that it changes.
Observer = Callable[[str, list[Tensor], list[Tensor]], None]


def register_first_hook(tensor: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    """As `register_hook`, but ahead of the hooks that are there, and also on a frozen parameter."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
    table = tensor._backward_hooks
    handle = RemovableHandle(table)
    hooks = {handle.id: hook, **table}
    table.clear()  # autograd goes by the order of insertion, which `move_to_end` does not change
    table.update(hooks)
    return handle


def is_accumulating() -> bool:
    """From a parameter's hook: whether the gradient goes into `.grad`, and not out of `autograd.grad`."""
    try:
        return torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:  # it refuses the question for the inputs of `autograd.grad`
        return False


def run_last(node: Any) -> None:
    """Make the backward run this node only when no other is ready."""
    node._set_sequence_nr(0)


@contextmanager
def before_data_assignment(check: Callable[[Tensor, Tensor], None]) -> Iterator[None]:
    """Call `check(target, source)` before `target.data = source`, if either has a `__torch_dispatch__`.

    The assignment asks no subclass of the source. It does run this one operator, and plain tensors never get to its
    kernel for the key below.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> Any:
        check(target, source)
        return operator.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, "PythonTLSSnapshot")
    try:
        yield
    finally:
        library._destroy()


def after_this_backward(callback: Callable[[], None]) -> None:
    """From a gradient hook: run `callback` when the backward ends, after the engines' own callbacks."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def hook_tables(layer: nn.Module) -> tuple[dict[int, Any], ...]:
    """Where an engine's hooks on a layer are. Nothing public takes a hook out and puts it back in its place."""
    return layer._forward_pre_hooks, layer._forward_hooks, layer._backward_hooks


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them, which tells when a part of a graph was built."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node_number() -> int:
    """In a backward, that of the node whose gradient is being computed. It is -1 between nodes."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node_number(node)


def observing(observer: Observer) -> AbstractContextManager[Any]:
    """Call `observer` before each tensor operation. Version counters would miss a write through `.data`."""
    return _Observing(observer)


class _Observing(TorchDispatchMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._observer(func.overloadpacket.__name__, list(tensors_in((args, kwargs))), written_by(func, args, kwargs))
        return func(*args, **kwargs)
