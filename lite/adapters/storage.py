"""The private side of torch's memory: whether it is still used, and whether it has been written to."""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = (
    "torch._C._is_cow_tensor",
    "torch._C._set_throw_on_mutable_data_ptr",
    "torch._lazy_clone",
    "torch.UntypedStorage._new_with_weak_ptr",
)

#: Gives the memory for as long as any tensor uses it.
WeakStorage = Callable[[], UntypedStorage | None]


def weak_storage(storage: UntypedStorage) -> WeakStorage:
    """In torch 2.9 Python's `weakref` gives a storage that does not keep its memory alive."""
    reference = StorageWeakRef(storage)
    return lambda: UntypedStorage._new_with_weak_ptr(reference.cdata)


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until one of the two is written to."""
    return torch._lazy_clone(tensor)


def is_copy_on_write(tensor: Tensor) -> bool:
    """True from `copy_on_write` until anything asks for a pointer to write through, even if the copy is gone."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined, no-any-return]


def refuse_raw_writes(tensor: Tensor) -> None:
    """Make a native function raise if it asks for a pointer to write through. It asks no `__torch_function__`."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)
