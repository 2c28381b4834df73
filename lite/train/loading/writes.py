"""Watching what a model's loading code does with its tensors.

An ordinary load only copies saved tensors into the model's. Such a copy is noted and deferred, so it needs no memory
and a failure leaves nothing to take back. Any other use of a tensor first gives it its true values.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lite.adapters.tensors import has_storage, without_function_overrides
from lite.pieces import Stored, is_dense, whole
from lite.tensors.operators import DESCRIPTIONS, SHAPE_QUERIES, operation_name, tensors_in, written_by
from lite.train.loading.weights import Stage, Weight, blank_like, fill_blank

#: Attributes and methods that neither read nor change a tensor's values.
_WITHOUT_VALUES = {
    *DESCRIPTIONS,
    *SHAPE_QUERIES,
    *("stride", "requires_grad=", "requires_grad_", "__hash__", "empty_like", "zeros_like", "ones_like"),
}
#: These return the same memory, and that is what is watched.
_ALIASES = frozenset({"data", "detach"})
#: Through these the memory can be written unseen.
_RAW_ACCESS = {"numpy", "data_ptr"}


class WatchedWrites(TorchFunctionMode):
    """While it is entered, the weights that it knows change only in ways that can be taken back."""

    def __init__(self) -> None:
        super().__init__()
        self._by_id: dict[int, Weight] = {}
        self._by_view: dict[Hashable, Weight] = {}
        #: The weights that are not in use yet. Several share their memory where an engine keeps one flat buffer.
        self._by_memory: dict[Hashable, list[Weight]] = defaultdict(list)
        #: The weights whose deferred copy will read this memory.
        self._readers: dict[Hashable, list[Weight]] = defaultdict(list)
        self._unread: WeakKeyDictionary[torch.UntypedStorage, Stored] = WeakKeyDictionary()

    def watch(self, weight: Weight) -> None:
        self._by_id[id(weight.tensor)] = weight
        self._by_view.setdefault(_view_of(weight.tensor), weight)
        self._by_memory[_memory_of(weight.tensor)].append(weight)

    def unread(self, stored: Stored) -> Tensor:
        """A tensor that is read from the checkpoint only if the model's code needs its values."""
        blank = blank_like(stored, torch.device("cpu"))
        self._unread[blank.untyped_storage()] = stored
        return blank

    def replace(self, weight: Weight, value: Tensor) -> None:
        """Give the weight this value, as a `copy_` in the model's code would."""
        with self, torch.no_grad():
            weight.tensor.copy_(value)

    def forget_weights(self) -> None:
        for table in (self._by_id, self._by_view, self._by_memory, self._readers):
            table.clear()

    def read_what_is_kept(self) -> None:
        """The model may keep a saved tensor for itself, as a metric does."""
        for storage in list(self._unread):
            self._read(storage)

    def abandon(self) -> None:
        """After a failure, make the blank tensors safe to print. The memory stays untouched, and so costs nothing."""
        for storage, stored in self._unread.items():
            storage.resize_(stored.shape.numel() * stored.dtype.itemsize)
        for weight in self._by_id.values():
            tensor = weight.tensor
            if is_dense(tensor) and tensor.is_cpu and tensor.numel() and not tensor.untyped_storage().nbytes():
                tensor.untyped_storage().resize_(tensor.nbytes)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        if name in _WITHOUT_VALUES or (name in _ALIASES and _has_plain_memory(args[0])):
            return func(*args, **kwargs)
        if name == "copy_" and len(args) > 1 and self._defer(args[0], args[1]):
            return args[0]
        written = set(map(id, written_by(func, args, kwargs)))
        for argument in tensors_in((args, kwargs)):
            self._before_use(argument, may_write=id(argument) in written or name in _RAW_ACCESS)
        return func(*args, **kwargs)

    def _defer(self, target: Tensor, source: Any) -> bool:
        """Note the copy for the commit, if it replaces all of a weight that nothing has used yet."""
        weight = self._by_id.get(id(target)) or self._by_view.get(_view_of(target))
        if weight is None or weight.stage is Stage.IN_USE or not isinstance(source, Tensor):
            return False
        memory = _memory_of(source)
        if memory in self._by_memory or not weight.accepts_later(source) or source.shape != target.shape:
            return False
        if isinstance(memory, torch.UntypedStorage) and memory in self._unread:
            weight.defer(self._unread[memory])
        else:
            weight.defer(source.detach())
            self._readers[memory].append(weight)
        return True

    def _before_use(self, tensor: Tensor, may_write: bool) -> None:
        memory = _memory_of(tensor)
        if isinstance(memory, torch.UntypedStorage) and memory in self._unread:
            self._read(memory)
        self._start_use(memory)
        if may_write:  # a hook may fill one scratch tensor for several weights
            for reader in self._readers.pop(memory, ()):
                self._start_use(_memory_of(reader.tensor))

    def _start_use(self, memory: Hashable) -> None:
        weights = self._by_memory.pop(memory, ())
        for weight in weights:  # all of them first, since they may overlap
            weight.back_up()
        for weight in weights:
            weight.start_use()

    def _read(self, storage: torch.UntypedStorage) -> None:
        stored = self._unread[storage]
        fill_blank(storage, stored.dtype, whole(stored))
        del self._unread[storage]


def _has_plain_memory(tensor: Tensor) -> bool:
    """True also for a subclass of Parameter, but not for a sparse tensor or one that wraps others."""
    with without_function_overrides():
        is_shard = hasattr(type(tensor), "device_mesh")  # torch 2.9 refuses `data` on a subclass of DTensor
        return not is_shard and has_storage(tensor) and is_dense(tensor.data)


def _memory_of(tensor: Tensor) -> Hashable:
    """Equal for a tensor and all its views."""
    with without_function_overrides():
        return tensor.untyped_storage() if _has_plain_memory(tensor) else id(tensor)


def _view_of(tensor: Tensor) -> Hashable:
    """Equal for a tensor, its `data` and its `detach()`."""
    if not _has_plain_memory(tensor):
        return id(tensor)
    with without_function_overrides():
        plain = tensor.data  # a lazy parameter refuses to tell its shape
    return plain.untyped_storage(), plain.storage_offset(), plain.shape, plain.stride(), plain.dtype
