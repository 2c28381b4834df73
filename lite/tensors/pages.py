"""Giving memory back to the system, so that a process which passes over a large model does not keep all of it."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np

LIBC = ctypes.CDLL(None)
# The flags of a page in Linux's /proc/self/pagemap.
_PRESENT_OR_SWAPPED = np.uint64(0b11 << 62)
_IN_FILE = np.uint64(1 << 61)


def release_freed_memory() -> None:
    """glibc keeps the pages of freed tensors, and cannot fit the next aligned tensor of that size into them."""
    if hasattr(LIBC, "malloc_trim"):
        LIBC.malloc_trim(0)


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
            LIBC.madvise(start, ctypes.c_size_t(count * mmap.PAGESIZE), mmap.MADV_DONTNEED)
