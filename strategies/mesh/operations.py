"""What an operation on tensors needs of them, by the name that `__torch_function__` sees."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lite.tensors.operators import DESCRIPTIONS, SHAPE_QUERIES, map_tensors, tensors_in, written_by

HOOK_TABLES = {"_backward_hooks", "_backward_hooks=", "_post_accumulate_grad_hooks", "_post_accumulate_grad_hooks="}
#: These need no values. The private ones are asked by FSDP and by `Module.to`.
WITHOUT_VALUES = {
    *DESCRIPTIONS,
    *SHAPE_QUERIES,
    *("stride", "is_contiguous", "storage_offset", "is_conj", "is_neg", "is_pinned", "is_shared", "is_signed"),
    *("names", "has_names", "output_nr", "grad_dtype", "is_same_size", "result_type", "retain_grad", "detach_"),
    *("_version", "_base", "_is_view", "_use_count", "_has_compatible_shallow_copy_type"),
    *HOOK_TABLES,
}
#: These reach for the memory itself, of which a rank has only a part.
ON_MEMORY = {
    *("untyped_storage", "storage", "data_ptr", "share_memory_", "__dlpack__", "set_", "resize_", "resize_as_"),
    *("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"),
}
#: These concern a parameter's gradient, not its values.
ON_THE_GRADIENT = {
    *("grad", "grad=", "requires_grad=", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
}


@dataclass(frozen=True)
class Call:
    """What `__torch_function__` was called with."""

    func: Callable[..., Any]
    operation: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))

    def written(self) -> list[Tensor]:
        return written_by(self.func, self.args, self.kwargs)

    def converted(self, convert: Callable[[Any], Any]) -> "Call":
        return Call(self.func, self.operation, map_tensors(convert, self.args), map_tensors(convert, self.kwargs))

    def at_position(self, position: int) -> "Call":
        """For an operation on lists: the same call on one position of each."""
        args = [arg[position : position + 1] if isinstance(arg, (list, tuple)) else arg for arg in self.args]
        return Call(self.func, self.operation, tuple(args), self.kwargs)


def takes_lists(operation: str) -> bool:
    """Whether it runs once for each position of its lists."""
    return operation.startswith(("_foreach_", "_fused_"))


def is_total(operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is a sum or an ordinary norm over all elements, to which each rank adds its own rows."""
    if operation == "sum":
        return len(args) == 1 and not kwargs
    if operation not in ("norm", "linalg_vector_norm", "_foreach_norm") or len(args) > 2:
        return False
    given = {name: value for name, value in kwargs.items() if value is not None and value is not False}
    orders = [*args[1:], *given.values()]
    return given.keys() <= {"p", "ord"} and all(order in (1, 2, "fro") for order in orders)
