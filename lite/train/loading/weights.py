"""One tensor of a model during a load: a write to it is deferred if possible, and can otherwise be taken back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.tensors import without_function_overrides
from lite.collectives.packing import to_bytes
from lite.pieces import Piece, Stored, is_dense, whole


def blank_like(described: Piece | Stored, device: torch.device) -> Tensor:
    """An ordinary tensor whose storage has no memory yet. Its values must not be used before `fill_blank`."""
    blank = torch.empty(described.shape, dtype=described.dtype, device=device)
    blank.untyped_storage().resize_(0)
    return blank


def fill_blank(storage: torch.UntypedStorage, dtype: torch.dtype, values: Tensor) -> None:
    """Give a blank tensor, and so every alias of it, memory and values."""
    storage.resize_(values.numel() * dtype.itemsize)
    flat = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
    flat.view(values.shape).copy_(values.detach())


class Stage(Enum):
    UNTOUCHED = auto()
    #: A full copy into it was asked for, and waits for the commit.
    DEFERRED = auto()
    #: The model's code has used its values. From then on every operation runs on it at once.
    IN_USE = auto()


class Weight(ABC):
    """A parameter or buffer. `tensor` is what the model's loading code sees."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.stage = Stage.UNTOUCHED
        #: The last value that was copied in while that could be deferred.
        self.source: Tensor | Stored | None = None

    def defer(self, source: Tensor | Stored) -> None:
        self.stage = Stage.DEFERRED
        self.source = source

    @abstractmethod
    def accepts_later(self, source: Tensor) -> bool:
        """Whether a copy from `source`, which has the right shape, is sure to work at the commit."""

    def back_up(self) -> None:  # noqa: B027
        """Called before `start_use`."""

    @abstractmethod
    def start_use(self) -> None:
        """Give `tensor` the values that it would have by now in plain PyTorch."""

    @abstractmethod
    def new_value(self) -> Tensor | Stored | None:
        """What to commit, or None if the load left it alone."""

    def undo(self) -> None:  # noqa: B027
        """Make the model's tensor what it was before the load."""


class LocalWeight(Weight):
    """A tensor that this rank holds whole. The model's code sees the tensor itself."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._class = type(tensor)  # a lazy parameter changes its class when it gets a shape
        self._requires_grad = tensor.requires_grad
        with without_function_overrides():
            #: The same memory in the same shape, even after a `resize_` or an assignment to `data`.
            self.alias = tensor.data
        self._backup: Tensor | None = None

    def accepts_later(self, source: Tensor) -> bool:
        is_expanded = is_dense(self.alias) and 0 in self.alias.stride()
        return is_dense(self.alias) and not is_expanded and is_dense(source) and not source.is_meta

    def back_up(self) -> None:
        self._backup = self.alias.to("cpu", copy=True) if is_dense(self.alias) else self.alias.clone()

    def start_use(self) -> None:
        if self.source is not None:
            self.alias.copy_(_in_memory(self.source))
        self.stage = Stage.IN_USE

    def new_value(self) -> Tensor | Stored | None:
        if self.stage is not Stage.IN_USE:
            return self.source
        # It is in place already, but an engine may keep a copy of its own.
        current = self.tensor.data
        was_only_read = self.source is None and self._equals_backup(current)
        return None if was_only_read or not is_dense(current) else current

    def undo(self) -> None:
        if self._backup is not None:
            if not self._equals_backup(self.alias):
                self.alias.copy_(self._backup)
            with without_function_overrides():
                self.tensor.data = self.alias
            self.tensor.__class__ = self._class
        if self.tensor.requires_grad != self._requires_grad:
            self.tensor.requires_grad = self._requires_grad

    def _equals_backup(self, current: Tensor) -> bool:
        backup = self._backup
        if backup is None or not is_dense(current) or (current.shape, current.dtype) != (backup.shape, backup.dtype):
            return False
        return torch.equal(to_bytes(current).cpu(), to_bytes(backup))  # as bytes, so that NaN equals NaN


class ShardedWeight(Weight):
    """A tensor of which this rank holds a piece. The model's code sees a stand-in with the full shape.

    Args:
        original: What the engine keeps in the model.
        piece: This rank's part of it.
        device: The job's device.
        gather: Joins the ranks' pieces. All ranks run the same loading code, so they call it together.
    """

    def __init__(self, original: Tensor, piece: Piece, device: torch.device, gather: Callable[[Piece], Tensor]) -> None:
        stand_in = blank_like(piece, device)
        if isinstance(original, nn.Parameter):
            stand_in = nn.Parameter(stand_in, original.requires_grad)
        super().__init__(stand_in)
        self.original = original
        self.piece = piece
        self.requires_grad = original.requires_grad
        self._gather = gather

    def accepts_later(self, source: Tensor) -> bool:
        return _is_shard(source) or (is_dense(source) and not source.is_meta)

    def start_use(self) -> None:
        self.fill(self.tensor.untyped_storage())
        self.stage = Stage.IN_USE

    def fill(self, storage: torch.UntypedStorage) -> None:
        """Give the stand-in's storage the weight's present values."""
        values = self._gather(self.piece) if self.source is None else _in_memory(self.source)
        fill_blank(storage, self.piece.dtype, values)

    def new_value(self) -> Tensor | Stored | None:
        return self.source

    def drop_stand_in(self) -> None:
        """Keep only what is to be committed."""
        if self.stage is Stage.IN_USE:
            self.source = self.tensor.detach().to("cpu", copy=True)
        self.requires_grad = self.tensor.requires_grad
        self.tensor = self.original


def _is_shard(tensor: Tensor) -> bool:
    """Whether it comes from the `state_dict()` of a sharded model."""
    return hasattr(tensor, "device_mesh")


def _in_memory(source: Any) -> Any:
    if isinstance(source, Stored):
        return whole(source)
    return source.full_tensor().detach() if _is_shard(source) else source.detach()
