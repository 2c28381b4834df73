"""Putting batches on the device. On a GPU, large tensors are copied while the step before them runs."""

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lite.nested import map_leaves, move, moves_itself, walk

#: A smaller tensor is copied in about the time that it takes to switch streams.
_LARGE_BYTES = 1 << 20
#: The host may be this many batches ahead of the GPU. Each of them holds GPU memory.
_BATCHES_IN_FLIGHT = 2
#: Once begun, these give an order that nothing in the script can change.
_FIXED_ORDERS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler, DistributedSampler)


class Mover:
    """Moves the batches of one pass.

    Args:
        device: Where they go.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._to_cpu = device.type == "cpu"

    def move(self, batch: Any, following: Any = None) -> Any:
        """Return the batch on the device.

        Args:
            batch: As the loader made it.
            following: The batch after it, if the caller has read that already.
        """
        if self._to_cpu and type(batch) is Tensor and batch.is_cpu:
            return batch
        if not self._to_cpu or type(batch) is not list:
            return move(batch, self.device)
        for item in batch:  # the usual batch, a list of tensors, needs no walk
            if type(item) is not Tensor or not item.is_cpu:
                return move(batch, self.device)
        return batch

    def looking_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches, from an iterator that `move` may read one step early."""
        return batches

    def close(self) -> None:
        """Let go of the iterator, so that its workers end."""


class CudaMover(Mover):
    """Copies large tensors on a stream of its own, and starts on the next batch as it hands out this one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._source = Peekable(iter(()))
        #: Copies that have begun, by the id of their CPU tensor. Holding that tensor keeps its id from being reused.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._handed_out: deque[torch.cuda.Event] = deque()

    def move(self, batch: Any, following: Any = None) -> Any:
        large = _large_tensors(batch)
        if not large:
            return move(batch, self.device)
        compute_stream = torch.cuda.current_stream(self.device)
        self._stay_near(compute_stream)
        self._start_copies(large)
        compute_stream.wait_stream(_copy_stream(self.device))
        moved = move(map_leaves(self._take_copy, batch, moves_itself), self.device)
        self._copies.clear()
        self._start_copies(_large_tensors(self._source.peek() if following is None else following))
        return moved

    def looking_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._source = Peekable(batches)
        return self._source

    def close(self) -> None:
        self._source = Peekable(iter(()))
        self._copies.clear()

    def _stay_near(self, compute_stream: torch.cuda.Stream) -> None:
        self._handed_out.append(compute_stream.record_event())
        if len(self._handed_out) > _BATCHES_IN_FLIGHT:
            self._handed_out.popleft().synchronize()  # the GPU still has the steps since then to do

    def _start_copies(self, tensors: list[Tensor]) -> None:
        with torch.cuda.stream(_copy_stream(self.device)):
            for tensor in tensors:
                if id(tensor) not in self._copies:
                    self._copies[id(tensor)] = tensor, tensor.to(self.device, non_blocking=True)

    def _take_copy(self, leaf: Any) -> Any:
        if id(leaf) not in self._copies:
            return leaf
        _, copy = self._copies.pop(id(leaf))  # a tensor that the batch holds twice gets two copies, as with `to`
        copy.record_stream(torch.cuda.current_stream(self.device))  # or its memory could be reused while in use
        return copy


class Peekable:
    """An iterator whose next item can be seen early. An error in reading it still comes at its own turn."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._early: list[Any] = []
        self._error: Exception | None = None

    def peek(self) -> Any:
        """The next item, or None if there is none."""
        if not self._early and self._error is None:
            try:
                self._early.append(next(self._items))
            except StopIteration:
                self._items = iter(())
            except Exception as error:
                self._error = error
        return self._early[0] if self._early else None

    def __iter__(self) -> "Peekable":
        return self

    def __next__(self) -> Any:
        if self._early:
            return self._early.pop()
        if self._error is None:
            return next(self._items)
        try:
            raise self._error
        finally:
            self._error = None


def mover_for(device: torch.device) -> Mover:
    return CudaMover(device) if device.type == "cuda" else Mover(device)


def can_be_read_early(loader: DataLoader[Any]) -> bool:
    """Whether taking a batch one step early changes nothing: workers make the batches anyway, in a fixed order."""
    sampler = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    has_fixed_order = type(sampler) in _FIXED_ORDERS and getattr(sampler, "generator", None) is None
    return type(loader) is DataLoader and loader.num_workers > 0 and has_fixed_order


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, since torch keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


def _large_tensors(batch: Any) -> list[Tensor]:
    return [leaf for _, leaf in walk(batch, moves_itself) if _is_large(leaf)]


def _is_large(leaf: Any) -> bool:
    if type(leaf) is not Tensor or not leaf.is_cpu or leaf.layout != torch.strided:
        return False
    is_special = leaf.is_nested or leaf.is_quantized or leaf.requires_grad
    return not is_special and leaf.nbytes >= _LARGE_BYTES
