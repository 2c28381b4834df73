"""A temporary file that the ranks of one machine share, and that holds equal tensors once.

It has no name, so a kill leaves nothing behind. The ranks never meet over it, and may use it at different times.
"""

import fcntl
import hashlib
import json
import mmap
import os
import struct
import tempfile
from contextlib import suppress
from typing import IO

from torch import Tensor

from lite.adapters.distributed import default_store
from lite.collectives.pipes import OpenFile
from lite.runtime.job import Job
from lite.tensors.pages import map_privately

#: A record begins with a page that holds the digest and the size of the bytes in the pages after it.
_HEADER = struct.Struct("<32sQ")
_PAGE = mmap.ALLOCATIONGRANULARITY


class MachineFile:
    """One rank's view of the file. After `close`, the next `store` begins another."""

    #: How often this process has closed one. With the machine's number, it tells which file the ranks are on.
    _closed = 0

    def __init__(self, job: Job) -> None:
        self._job = job
        self._file: IO[bytes] | None = None
        #: Of the records that this rank has seen: where the bytes with each digest start, and where the last one ends.
        self._offsets: dict[bytes, int] = {}
        self._end = 0

    def store(self, data: Tensor, folder: str) -> Tensor:
        """The same bytes, mapped from the file. A write to them is this rank's own, and takes memory."""
        self._file = file = self._file or self._open(folder)
        digest = hashlib.sha256(data.numpy().data).digest()
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            self._read_new_headers(file)
            if digest not in self._offsets:
                self._append(file, digest, data)
                self._read_new_headers(file)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
        return map_privately(file.fileno(), self._offsets[digest], len(data))

    def close(self) -> None:
        """All ranks call this equally often."""
        MachineFile._closed += 1
        if self._file is not None:
            self._file.close()
        self._file = None
        self._offsets = {}
        self._end = 0

    def _open(self, folder: str) -> IO[bytes]:
        """Each rank offers a file, and all take the first. One that cannot reach it keeps its own."""
        own = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        offer = OpenFile.of(own.fileno())
        key = f"lite/weights/{self._job.cluster.node_rank}/{MachineFile._closed}"
        first = OpenFile(*json.loads(default_store().compare_set(key, "", json.dumps(offer))))
        if first != offer:
            with suppress(OSError):
                shared = open(first.open(os.O_RDWR), "r+b", buffering=0)  # noqa: SIM115
                own.close()
                return shared
        return own

    def _read_new_headers(self, file: IO[bytes]) -> None:
        while any(header := os.pread(file.fileno(), _HEADER.size, self._end)):
            digest, size = _HEADER.unpack(header)
            self._offsets[digest] = self._end + _PAGE
            self._end += _PAGE + size + -size % _PAGE

    def _append(self, file: IO[bytes], digest: bytes, data: Tensor) -> None:
        """The header comes last, so a write that fails leaves no record."""
        file.truncate(self._end)
        file.seek(self._end + _PAGE)
        remaining = data.numpy().data
        while remaining:
            remaining = remaining[file.write(remaining) :]
        os.pwrite(file.fileno(), _HEADER.pack(digest, len(data)), self._end)
