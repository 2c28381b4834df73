"""The private names of torch and torch-harmonics that the grid needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel.distributed import _DDPSink
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils.checkpoint import CheckpointFunction

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = (
    ("torch.nn.Module", "_forward_hooks"),
    ("torch.nn.Module", "_forward_pre_hooks"),
    "torch.nn.Module._compiled_call_impl",
    "torch.nn.Conv2d._conv_forward",
    "torch.autograd.graph.Node._input_metadata",
    "torch.nn.parallel.distributed._DDPSink._backward_cls",
    "torch._C._len_torch_dispatch_stack",
    ("torch._ops.OpOverload", "_schema"),
    *(f"torch.utils._python_dispatch.{name}" for name in ("_disable_current_modes", "_pop_mode", "_push_mode")),
    ("torch_harmonics.DiscreteContinuousConvS2", "psi_ker_idx"),
    ("torch_harmonics.DiscreteContinuousConvS2", "psi_row_idx"),
    ("torch_harmonics.DiscreteContinuousConvS2", "psi_col_idx"),
    ("torch_harmonics.DiscreteContinuousConvS2", "psi_vals"),
    ("torch_harmonics.DiscreteContinuousConvTransposeS2", "psi_ker_idx"),
    ("torch_harmonics.DiscreteContinuousConvTransposeS2", "psi_row_idx"),
    ("torch_harmonics.DiscreteContinuousConvTransposeS2", "psi_col_idx"),
    ("torch_harmonics.DiscreteContinuousConvTransposeS2", "psi_vals"),
)


class SparseBasis(NamedTuple):
    """The nonzero values of a DISCO layer's filter basis."""

    function: Tensor
    #: A row of the sphere with fewer longitudes.
    row: Tensor
    #: A point of the other sphere, counted row by row.
    point: Tensor
    value: Tensor


def sparse_basis(layer: Any) -> SparseBasis:
    """On the CPU. torch-harmonics does not document these buffers, but only they are sure to match the layer."""
    return SparseBasis(layer.psi_ker_idx.cpu(), layer.psi_row_idx.cpu(), layer.psi_col_idx.cpu(), layer.psi_vals.cpu())


def changes_forward(layer: nn.Module, base: type) -> bool:
    """Whether a subclass or a hook makes the layer compute more than `base` does. Nothing public lists the hooks."""
    for method in ("forward", "_conv_forward"):
        if getattr(type(layer), method, None) is not getattr(base, method, None):
            return True
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def state_for_a_copy(layer: nn.Module) -> dict[str, Any]:
    """The layer's attributes without what `layer.compile()` added, which cannot be pickled."""
    return vars(layer) | {"_compiled_call_impl": None}


def ones_like_result(node: Any) -> Tensor:
    """Ones like the tensor whose `grad_fn` is this node, but on the CPU. That tensor is gone by the backward."""
    result = node._input_metadata[0]
    return torch.ones((), dtype=result.dtype, device="cpu").expand(list(result.shape))


def is_ddp_sink(node: Any) -> bool:
    """DDP may pass all of a model's outputs through one autograd node that does nothing to them."""
    return isinstance(node, _DDPSink._backward_cls)


def is_reentrant_checkpoint(node: Any) -> bool:
    return isinstance(node, CheckpointFunction._backward_cls)


class Operation(NamedTuple):
    """One call of one of torch's operators."""

    #: Without the underscores that mark it as private or in place.
    name: str
    #: By their names in its schema, with the defaults.
    arguments: dict[str, Any]
    is_pointwise: bool
    is_collective: bool


@contextmanager
def watching_operations(watch: Callable[[Operation, Any], None]) -> Iterator[None]:
    """Call `watch(operation, output)` after each operator. Other modes may begin and end in any order around this."""
    mode = _Watching(watch)
    with _disable_current_modes():
        _push_mode(mode)
    try:
        yield
    finally:
        modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        for other in reversed(modes):
            if other is not mode:
                _push_mode(other)


class _Watching(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[Operation, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.strip("_")
        if torch.is_inference_mode_enabled() and "upsample" not in name:  # only here does `conv2d` arrive as it is
            with self:
                output = func.decompose(*args, **kwargs)
            if output is not NotImplemented:
                return output
        output = func(*args, **kwargs)
        arguments = {argument.name: argument.default_value for argument in func._schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        self._watch(Operation(name, arguments, torch.Tag.pointwise in func.tags, "c10d" in func.namespace), output)
        return output
