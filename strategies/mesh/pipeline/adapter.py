"""The private side of torch that the pipeline needs."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters import PrivateNames
from lite.adapters.patches import temporarily
from lite.adapters.tensors import never_compiled

PRIVATE_NAMES: PrivateNames = (
    "torch.autograd.grad_mode._unsafe_preserve_version_counter",
    "torch.Tensor._base",
    "torch.nn.Module._call_impl",
    "torch.nn.Module._compiled_call_impl",
)

#: Gets a layer, the function that really calls it, and the call's arguments and keywords.
Interceptor = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
#: The attribute of a layer that `intercepted` sets.
CALL_ATTRIBUTE = "_compiled_call_impl"


def intercepted(layers: Iterable[nn.Module], interceptor: Interceptor) -> AbstractContextManager[None]:
    """Calls of these layers go to `interceptor`.

    A hook cannot skip a layer, and a new `forward` would run inside the hooks of FSDP and of tensor parallelism. So
    this uses the place where `Module.compile` puts its function, which surrounds all hooks.
    """
    calls = {layer: layer._compiled_call_impl or layer._call_impl for layer in layers}
    return temporarily(
        (vars(layer), CALL_ATTRIBUTE, partial(_call_through, interceptor, layer, call)) for layer, call in calls.items()
    )


@never_compiled
def _call_through(interceptor: Interceptor, layer: nn.Module, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    return interceptor(layer, real, args, kwargs)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def write_unnoticed(tensor: Tensor) -> AbstractContextManager[Any]:
    """Autograd does not count a write in here. A `checkpoint` around a block saves its input before it is filled."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)
