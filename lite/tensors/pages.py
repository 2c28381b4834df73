"""Giving memory back to the system, so that a process which passes over a large model does not keep all of it."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
# The flags of a page in Linux's /proc/self/pagemap.
_PRESENT_OR_SWAPPED = np.uint64(0b11 << 62)
_IN_FILE = np.uint64(1 << 61)


def release_freed_memory() -> None:
    """glibc keeps the pages of freed tensors, and cannot fit the next aligned tensor of that size into them."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def release_file_pages(address: int, size: int) -> None:
    """Drop memory that is a mapped file's, and so comes back when it is read. Any other memory is left alone."""
    first = -(-address // mmap.PAGESIZE)
    count = (address + size) // mmap.PAGESIZE - first
    if count <= 0:
        return
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(first * 8)
        pages = np.frombuffer(pagemap.read(count * 8), np.uint64)
        used = pages[pages & _PRESENT_OR_SWAPPED != 0]
        # A write to a private mapping makes a page that no file holds.
        if len(pages) == count and len(used) and (used & _IN_FILE).all():
            start = ctypes.c_void_p(first * mmap.PAGESIZE)
            _LIBC.madvise(start, ctypes.c_size_t(count * mmap.PAGESIZE), mmap.MADV_DONTNEED)


def map_privately(descriptor: int, offset: int, size: int) -> Tensor:
    """A file's bytes, which a write does not change. torch maps only whole files, and Python keeps each one open."""
    length = ctypes.c_size_t(size)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _LIBC.mmap(None, length, access, mmap.MAP_PRIVATE, descriptor, ctypes.c_int64(offset))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _LIBC.munmap, ctypes.c_void_p(address), length).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)
