"""What an operation does with its tensors, for the tensor subclasses and modes that intercept operations.

The tables hold names as `operation_name` gives them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lite.adapters.operators import is_operator, overloads_of, written_arguments

#: These need neither the values nor the shape.
DESCRIPTIONS = {
    *("dtype", "device", "layout", "element_size", "itemsize", "get_device", "is_floating_point", "is_complex"),
    *("requires_grad", "is_leaf", "grad_fn", "retains_grad", "is_inference", "is_contiguous", "__dir__"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu"),
    *("is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn"),
}
SHAPE_QUERIES = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "nbytes", "__len__"}
#: These make a new tensor, and need no values for it.
FACTORIES = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
#: These take only the dtype, device or shape of their second argument.
LIKE_ANOTHER = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
#: These return their argument if it has the dtype and device already.
CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16"}
#: Through these, values reach Python.
READS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "__array__", "__dlpack__"),
}

#: Python's ways to change a tensor, which have no schema.
_ASSIGNMENTS = {
    *("data=", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__"),
    *("__imod__", "__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"),
}
#: These count as in-place for torch, but leave the values alone.
_KEEP_THE_VALUES = {"requires_grad_", "detach_", "share_memory_", "retain_grad", "record_stream"}

#: Operations on one element at a time that torch does not tag as such, without their underscores.
_UNTAGGED_ELEMENTWISE = {
    *CONVERSIONS,
    *("data", "detach", "contiguous", "copy", "zero", "fill", "clip", "square", "isfinite", "isclose", "masked_fill"),
    *("type", "bool", "int", "long"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"),
    *("fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad"),
    *("invert", "and", "or", "radd", "rmul", "rpow", "truediv", "rtruediv", "rdiv", "rsub"),
    *("iadd", "isub", "imul", "itruediv", "idiv", "ipow"),
}
#: Elementwise with several tensors, but not with one.
_AMBIGUOUS = {"max", "min", "where"}


def operation_name(func: Any) -> str:
    """What `__torch_function__` was called for: "add_", "grad" to read that attribute, or "grad=" to set it."""
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name
    attribute = getattr(func.__self__, "__name__", "")
    return attribute if name == "__get__" else f"{attribute}="


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors whose values a call changes. It takes what `__torch_function__` or `__torch_dispatch__` gets.

    The operator's schema decides, so a custom operator counts whatever its name is. A Python function has no schema,
    and goes by torch's conventions: a trailing underscore, `inplace=True` and `out=`.
    """
    name = operation_name(func)
    if name.partition(".")[0] in _KEEP_THE_VALUES:
        return []
    if is_operator(func):
        return list(tensors_in(_declared(func, args, kwargs)))
    written = [kwargs.get("out")]
    if name in _ASSIGNMENTS or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__")):
        written.append(args[0] if args else next(iter(kwargs.values()), None))  # `nn.init` passes its tensor by name
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        written.append(args[1])
    if (operator := _aten_operator(name)) is not None:
        written += _declared(operator, args, kwargs)
    return list({id(tensor): tensor for tensor in tensors_in(written)}.values())


@cache
def is_elementwise(operation: str) -> bool:
    """Whether it treats each element by itself, so that it can run on any part of its tensors."""
    name = operation.removeprefix("_foreach_").strip("_")
    if name in _UNTAGGED_ELEMENTWISE:
        return True
    operator = _aten_operator(name)
    if operator is None or name in _AMBIGUOUS:
        return False
    return any(torch.Tag.pointwise in overload.tags for overload in overloads_of(operator))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in an operation's arguments or result."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        for item in value.values():
            yield from tensors_in(item)


def map_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    """An operation's arguments or result, with each tensor converted."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(convert, item) for item in value])
    if type(value) is dict:
        return {name: map_tensors(convert, item) for name, item in value.items()}
    return value


@cache
def _aten_operator(name: str) -> Any:
    """The operator behind one of torch's functions or tensor methods, if it has one."""
    operator = getattr(torch.ops.aten, name, None)
    return operator if is_operator(operator) else None


def _declared(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    values = []
    for name, position, is_list in written_arguments(operator):
        value = args[position] if position is not None and position < len(args) else kwargs.get(name)
        if isinstance(value, (list, tuple)) == is_list:  # `aten::sort` also has an overload that sorts a list in place
            values.append(value)
    return values
