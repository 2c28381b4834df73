"""A range of a checkpoint's bytes, to be parsed as a file or checksummed at the speed of memory."""

import mmap
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO
from zipfile import BadZipFile

import torch
from zlib_ng import zlib_ng  # its CRC-32 is about five times as fast as zlib's

#: A thread takes this much at a time, so little of a file is mapped at once.
_BLOCK_BYTES = 1 << 23
#: For less, a thread costs more than it saves.
_BYTES_PER_THREAD = 1 << 25
#: Small enough to stay in the processor's cache between the read and the checksum.
_READ_BYTES = 1 << 18
#: A table of contents of this size would list a million tensors.
_LARGEST_READ = 1 << 27
#: A mapping is far cheaper if it starts and ends at multiples of this.
_HUGE_PAGE_BYTES = 1 << 21
_MADV_POPULATE_READ = 22  # Linux 5.14 and later


class ReadFailure(Exception):
    """Carries the storage's error through `zipfile`, which would report it as a bad archive."""


def _blocks(extent: range, most: int) -> list[range]:
    return [extent[offset : offset + most] for offset in range(0, len(extent), most)]


class ByteRange(ABC):
    """A range of bytes, as a file of its own.

    Args:
        length: The number of bytes.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self._position = 0

    @abstractmethod
    def _bytes_of(self, extent: range) -> bytes: ...

    @abstractmethod
    def _checksum_of(self, block: range) -> int: ...

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.length)[whence]
        if position < 0:
            raise BadZipFile("it is truncated, or its table of contents is wrong")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self.length - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        if size > _LARGEST_READ:
            raise BadZipFile(f"a header claims {size} bytes")
        raw = self._bytes_of(range(self._position, self._position + size)) if size else b""
        self._position += len(raw)
        return raw

    def checksums(self, extents: Sequence[range]) -> list[int]:
        """The CRC-32 of each extent. Large ones are shared out among as many threads as torch may use."""
        blocks = [block for extent in extents for block in _blocks(extent, _BLOCK_BYTES)]
        found = dict(zip(blocks, self._checksums_of(blocks), strict=True))
        checksums = []
        for extent in extents:
            checksum = 0
            for block in _blocks(extent, _BLOCK_BYTES):
                checksum = zlib_ng.crc32_combine(checksum, found[block], len(block))
            checksums.append(checksum)
        return checksums

    def _checksums_of(self, blocks: Sequence[range]) -> list[int]:
        threads = min(torch.get_num_threads(), sum(map(len, blocks)) // _BYTES_PER_THREAD)
        if threads > 1:
            # No thread starts under a tight limit, or after the script's end. That must not pass for damage.
            with suppress(RuntimeError), ThreadPoolExecutor(threads, "lite-verify") as pool:
                return list(pool.map(self._checksum_of, blocks))
        return [self._checksum_of(block) for block in blocks]


class MemoryRange(ByteRange):
    """Bytes that are in memory already."""

    def __init__(self, raw: bytes) -> None:
        super().__init__(len(raw))
        self._raw = raw

    def _bytes_of(self, extent: range) -> bytes:
        return self._raw[extent.start : extent.stop]

    def _checksum_of(self, block: range) -> int:
        return zlib_ng.crc32(memoryview(self._raw)[block.start : block.stop])


class FileRange(ByteRange):
    """Bytes of an open file.

    Args:
        file: It must stay open.
        start: The range's first byte.
        length: By default, the file's.
    """

    def __init__(self, file: IO[bytes], start: int = 0, length: int | None = None) -> None:
        self._descriptor = file.fileno()
        self._start = start
        self._file_size = os.fstat(self._descriptor).st_size
        super().__init__(self._file_size if length is None else length)

    def _bytes_of(self, extent: range) -> bytes:
        try:
            return os.pread(self._descriptor, len(extent), self._start + extent.start)
        except OSError as error:
            raise ReadFailure from error

    def _checksum_of(self, block: range) -> int:
        if sys.platform == "linux" and len(block) > _READ_BYTES:
            with suppress(OSError, ValueError):  # a plain read then works, or tells the cause
                return self._mapped_checksum_of(block)
        checksum = 0
        for part in _blocks(block, _READ_BYTES):
            checksum = zlib_ng.crc32(self._bytes_of(part), checksum)
        return checksum

    def _mapped_checksum_of(self, block: range) -> int:
        """It takes half the time of a read, which copies the bytes first."""
        first = self._start + block.start
        page = _HUGE_PAGE_BYTES if len(block) > _HUGE_PAGE_BYTES else mmap.ALLOCATIONGRANULARITY
        skipped = first % page
        end = self._start + block.stop
        padding = max(min(-end % page, self._file_size - end), 0)
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # reads the pages while other threads may run, but hides a failure
        length = skipped + len(block) + padding
        with mmap.mmap(self._descriptor, length, flags, mmap.PROT_READ, offset=first - skipped) as mapped:
            mapped.madvise(_MADV_POPULATE_READ)  # raises where touching a page would end the process with SIGBUS
            with memoryview(mapped)[skipped : skipped + len(block)] as values:
                return zlib_ng.crc32(values)
