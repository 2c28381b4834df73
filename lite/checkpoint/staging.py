"""Bringing a checkpoint's content to the CPU, and copying it for a write in the background."""

import copy
import mmap
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lite.nested import map_leaves, walk
from lite.pieces import Piece

_HUGE_PAGE = 2 << 20


class Staging:
    """Page faults cost over ten times the copy itself, so one background save's memory serves the next."""

    def __init__(self) -> None:
        self._memory: list[mmap.mmap] = []

    def on_cpu(self, content: Any, snapshot: bool) -> Any:
        """With `snapshot`, a copy that training cannot change, valid until the next one. Tied weights stay tied."""
        copies: dict[Any, Tensor] = {}
        spare: dict[int, list[mmap.mmap]] = {}
        while snapshot and self._memory:
            spare.setdefault(len(self._memory[-1]), []).append(self._memory.pop())

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, Piece):
                return Piece(convert(leaf.data), leaf.shape, leaf.start) if snapshot else leaf
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf) if snapshot else leaf
            if leaf.is_cpu and not snapshot:
                return leaf
            if leaf.layout != torch.strided or leaf.is_quantized or leaf.nbytes < _HUGE_PAGE:
                return leaf.detach().to("cpu", copy=True)
            key = (leaf.data_ptr() or id(leaf), leaf.shape, leaf.stride(), leaf.dtype)
            if key not in copies:
                memory = spare[leaf.nbytes].pop() if spare.get(leaf.nbytes) else _huge_pages(leaf.nbytes)
                self._memory += [memory] if snapshot else []
                copies[key] = torch.frombuffer(memory, dtype=leaf.dtype).view(leaf.shape).copy_(leaf.detach())
            return copies[key]

        converted = map_leaves(convert, content)
        # A container in which nothing changed is still the script's own.
        return copy.deepcopy(converted, {id(leaf): leaf for _, leaf in walk(converted)}) if snapshot else converted


def _huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
