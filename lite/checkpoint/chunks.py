"""Verifying and reading the chunks of tensors that lie in a folder's data files."""

import io
import math
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import IO, Any

import torch
from torch import Tensor

from lite.checkpoint.archive import EVERYTHING, Share, damaged, verify
from lite.checkpoint.byte_range import ByteRange, FileRange, MemoryRange
from lite.checkpoint.format import Chunks, Span
from lite.checkpoint.storage import DOWNLOAD_BYTES, Location, making_local_copy, reading
from lite.pieces import Box, Stored


class ChunkReader:
    """Hands out no bytes that it has not verified.

    Args:
        folder: Where the data files lie.
        checkpoint: The checkpoint that they belong to, for messages.
    """

    def __init__(self, folder: Location, checkpoint: Location) -> None:
        self._folder = folder
        self._checkpoint = checkpoint
        self._spans: set[Span] = set()
        self._verified: set[Span] = set()
        #: Where each downloaded span starts in `_copy`.
        self._offsets_in_copy: dict[Span, int] = {}

    def stored(self, shape: Sequence[int], dtype: torch.dtype, chunks: Chunks) -> Stored:
        """The tensor that these chunks make up. They are now among those that `verify` covers."""
        is_too_large = any(box.numel() * dtype.itemsize > span.length for box, span in chunks.items())
        if is_too_large or sum(box.numel() for box in chunks) != math.prod(shape):
            raise damaged(self._checkpoint, f"it claims a tensor of shape {tuple(shape)} that its files do not hold")
        self.include(chunks.values())
        return Stored(shape, dtype, {box: partial(self._read_chunk, box, span, dtype) for box, span in chunks.items()})

    def include(self, spans: Iterable[Span]) -> None:
        """Have `check_sizes` and `verify` cover these."""
        self._spans.update(spans)

    def check_sizes(self) -> None:
        """Raise unless every file is there and long enough."""
        with reading(self._checkpoint):
            sizes = self._folder.sizes()
        for span in self._spans:
            if sizes.get(span.file, 0) < span.end:
                raise damaged(
                    self._checkpoint,
                    f"{self._folder.name}/{span.file} is missing or truncated. "
                    "The sharded form needs a file system that all ranks share",
                )

    def verify(self, share: Share = EVERYTHING, will_read: bool = True) -> None:
        """Verify this reader's part of the chunks, before anything is loaded from them."""
        with reading(self._checkpoint):
            for name, in_file in groupby(_spans_for(share, self._spans), lambda span: span.file):
                spans = list(in_file)
                if self._folder.local:
                    with open(self._folder.child(name).path, "rb") as file:
                        for span in spans:
                            self._verify(span, FileRange(file, span.offset, span.length))
                elif will_read:
                    self._offsets_in_copy |= self._verify_download(spans, self._copy)
                else:
                    with tempfile.TemporaryFile() as scratch:
                        self._verify_download(spans, scratch)
                if will_read:
                    self._verified.update(spans)

    def read(self, span: Span, weights_only: bool = True) -> Any:
        """The object that was saved there."""
        with reading(self._checkpoint):
            if span in self._offsets_in_copy:
                self._copy.seek(self._offsets_in_copy[span])
                raw = self._copy.read(span.length)
            else:
                raw = self._fetch(span.file, span.offset, span.end)
        if span not in self._verified:
            self._verify(span, MemoryRange(raw))
        return torch.load(io.BytesIO(raw), "cpu", weights_only=weights_only)

    def _read_chunk(self, box: Box, span: Span, dtype: torch.dtype) -> Tensor:
        values: Tensor = self.read(span)
        if values.numel() != box.numel() or values.dtype != dtype:
            raise damaged(self._checkpoint, f"{self._place(span)}it holds another tensor than the index says")
        return values.reshape(box.sizes)

    def _verify(self, span: Span, data: ByteRange) -> None:
        verify(data, self._checkpoint, place=self._place(span))

    def _verify_download(self, spans: list[Span], copy: IO[bytes]) -> dict[Span, int]:
        """Append neighbouring spans to `copy`, in a few large requests. Returns where each one now starts."""
        start = spans[0].offset
        end = spans[-1].end
        shift = copy.seek(0, io.SEEK_END) - start
        with making_local_copy():
            for offset in range(start, end, DOWNLOAD_BYTES):
                copy.write(self._fetch(spans[0].file, offset, min(offset + DOWNLOAD_BYTES, end)))
            copy.flush()
        for span in spans:
            self._verify(span, FileRange(copy, span.offset + shift, span.length))
        return {span: span.offset + shift for span in spans}

    @cached_property
    def _copy(self) -> IO[bytes]:
        """What was downloaded to be verified is kept on the local disk, for the read that follows."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        return copy

    def _fetch(self, name: str, start: int, end: int) -> bytes:
        # By keyword: s3fs has another argument in second place.
        raw: bytes = self._folder.fs.cat_file(self._folder.child(name).path, start=start, end=end)
        if len(raw) != end - start:  # the file was long enough a moment ago
            raise OSError(f"{name} gave {len(raw)} bytes where {end - start} were asked for")
        return raw

    def _place(self, span: Span) -> str:
        return f"in {self._folder.name}/{span.file} from byte {span.offset} on, "


def _spans_for(share: Share, spans: Iterable[Span]) -> list[Span]:
    """One stretch of the files laid end to end. As many readers as files take one each, which they will also load."""
    ordered = sorted(spans, key=lambda span: (len(span.file), span))  # the ranks' order: __9_0 before __10_0
    files = list(dict.fromkeys(span.file for span in ordered))
    if len(files) == share.readers:
        return [span for span in ordered if span.file == files[share.position]]
    total = sum(span.length for span in ordered)
    own = []
    passed = 0
    for span in ordered:
        if share.includes(passed, total):
            own.append(span)
        passed += span.length
    return own
