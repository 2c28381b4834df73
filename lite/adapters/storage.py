"""The private side of torch's memory: learning of a write without looking at values."""

import torch
from torch import Tensor

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = (
    "torch._C._is_cow_tensor",
    "torch._C._set_throw_on_mutable_data_ptr",
    "torch._lazy_clone",
)


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until one of the two is written to."""
    return torch._lazy_clone(tensor)


def is_copy_on_write(tensor: Tensor) -> bool:
    """True from `copy_on_write` until anything asks for a pointer to write through, even if the copy is gone."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined, no-any-return]


def refuse_raw_writes(tensor: Tensor) -> None:
    """Make a native function raise if it asks for a pointer to write through. It asks no `__torch_function__`."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)
