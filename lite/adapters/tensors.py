"""The private side of torch's tensors and autograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = (
    "torch.Tensor._base",
    "torch.Tensor._backward_hooks",
    "torch.Tensor._make_wrapper_subclass",
    "torch.Tensor._post_accumulate_grad_hooks",
    "torch.Tensor._values",
    "torch.Tensor._version",
    "torch._C.DisableTorchFunction",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C._autograd._profiler_enabled",
    "torch._C._current_graph_task_id",
    "torch._C._has_storage",
    "torch._assert_async",
    "torch._compile._disable_dynamo",
    "torch._foreach_mul_",
)

Function = TypeVar("Function", bound=Callable[..., Any])


def write_count(tensor: Tensor) -> int:
    """How often the tensor was changed in place, which tells of a change without a look at the values."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def has_storage(tensor: Tensor) -> bool:
    """False for the tensors inside `vmap` and its like, on which `untyped_storage` raises."""
    return torch._C._has_storage(tensor)


def sparse_values(tensor: Tensor) -> Tensor:
    """Unlike `values()`, this can be changed in place outside autograd."""
    return tensor._values()


def multiply_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """In place, in one kernel for all tensors of a device."""
    torch._foreach_mul_(tensors, factor)


def assert_on_device(condition: Tensor, message: str) -> None:
    """The host does not wait: a GPU reports a failure at a later call."""
    torch._assert_async(condition, message)


def gradient_hooks(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks from `register_hook` and `register_post_accumulate_grad_hook`. Nothing public lists them."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def tensor_without_memory(subclass: type, shape: Any, **options: Any) -> Any:
    """An instance of a tensor subclass that has a shape, a dtype and a device, but no values."""
    return Tensor._make_wrapper_subclass(subclass, shape, **options)


def without_function_overrides() -> AbstractContextManager[Any]:
    """Turns off every `__torch_function__`, for the code of a mode that would otherwise call itself."""
    return torch._C.DisableTorchFunction()


def without_subclass_overrides() -> AbstractContextManager[Any]:
    """Turns off the `__torch_function__` of tensor subclasses, but not that of modes."""
    return torch._C.DisableTorchFunctionSubclass()


def in_backward() -> bool:
    """Whether autograd is running this code, as when activation checkpointing repeats a forward."""
    return torch._C._current_graph_task_id() != -1


is_profiling = torch._C._autograd._profiler_enabled


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return cast(Function, _disable_dynamo(function))


def run_while_tracing(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, likewise: the compiler calls it once, and keeps the result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
