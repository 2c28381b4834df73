"""Verifying and opening what `torch.save` wrote: a zip archive whose CRC-32s `torch.load` ignores."""

import os
import pickle
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, cast
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import torch

from lite.adapters.serialization import record_names
from lite.checkpoint.byte_range import ByteRange, FileRange, ReadFailure
from lite.checkpoint.safe_pickles import numpy_types
from lite.checkpoint.storage import Location, local_file, reading
from lite.errors import MisconfigurationException

TRUST_ADVICE = "If you trust it, pass `weights_only=False`, or `--trust` to `lite export`."
#: The header before a record's bytes: its flags, its checksum, and the lengths of the name and padding that follow.
_LOCAL_HEADER = struct.Struct("<6xH6xI8xHH")
#: With this flag, the checksum stands after the record's bytes instead, behind the mark.
_CHECKSUM_FOLLOWS = 0x08
_CHECKSUM_MARK = b"PK\x07\x08"
#: torch takes a record with this attribute for a folder, and leaves its tensor's memory unset.
_FOLDER_ATTRIBUTE = 0x10
_TENSOR_RECORD = re.compile(r".*/data/\d+")


class DamagedCheckpoint(MisconfigurationException):
    """The path holds something that is not a whole checkpoint."""


def damaged(where: Location, detail: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"{where.shown} is not a whole checkpoint. It is damaged: {detail}.")


class Share(NamedTuple):
    """One of several readers of the same bytes, each of which verifies its part."""

    position: int
    readers: int

    def includes(self, offset: int, total: int) -> bool:
        """Whether what starts at `offset` of `total` bytes is this reader's to verify."""
        return min(max(offset, 0), total - 1) * self.readers // total == self.position


EVERYTHING = Share(0, 1)


@contextmanager
def opened_archive(data: ByteRange, where: Location, place: str = "") -> Iterator[ZipFile]:
    """Whatever goes wrong inside counts as damage, but for the storage's own errors.

    Args:
        data: The archive's bytes.
        where: The checkpoint, for messages.
        place: Begins the account of the damage, if the archive is only a part of the checkpoint.
    """
    try:
        with ZipFile(cast(IO[bytes], data)) as archive:
            yield archive
    except ReadFailure as failure:
        raise failure.__cause__ or failure from None
    except (MisconfigurationException, MemoryError):
        raise
    except Exception as error:  # zipfile has half a dozen types for a wrong header
        detail = str(error).partition("\n")[0][:200]
        if "not a zip file" in detail:
            detail = "it is truncated, or its end is wrong"
        raise damaged(where, place + detail) from None


def verify(data: ByteRange, where: Location, share: Share = EVERYTHING, place: str = "") -> bool:
    """Raise unless the archive is as it was written. Returns whether it has checksums at all.

    Every reader verifies the headers and the pickle, since it is about to parse them.
    """
    with opened_archive(data, where, place) as archive:
        records = archive.infolist()
        if not records or min(record.header_offset for record in records) != 0:
            raise BadZipFile("its table of contents is wrong")
        has_checksums = any(record.CRC for record in records)  # `set_crc32_options(False)` leaves them all 0
        own = []
        for record in records:
            if record.compress_type != ZIP_STORED and record.compress_size != record.file_size:
                _refuse_if_repacked(archive, where)
            _check_header(record, data.length)
            if not _TENSOR_RECORD.fullmatch(record.filename) or share.includes(record.header_offset, data.length):
                own.append(record)
        extents = [_extent_of(archive, record, data) for record in own]
        if has_checksums:
            for record, checksum in zip(own, data.checksums(extents), strict=True):
                if checksum != record.CRC:
                    raise BadZipFile(f"Bad CRC-32 for file {record.filename!r:.80}")
        if len(record_names(data)) != len(records):
            raise BadZipFile("its table of contents is wrong")
    return has_checksums


def _check_header(record: ZipInfo, length: int) -> None:
    if record.header_offset + record.file_size > length:
        raise BadZipFile(f"a header claims {record.file_size} bytes at byte {record.header_offset}, of {length} in all")
    is_plain = record.compress_type == ZIP_STORED and record.compress_size == record.file_size
    if not is_plain or record.comment or record.external_attr & _FOLDER_ATTRIBUTE:
        raise BadZipFile(f"the header of {record.filename!r:.80} is wrong")


def _refuse_if_repacked(archive: ZipFile, where: Location) -> None:
    """No fault compresses a record, but a zip tool does. torch would map the compressed bytes as the tensor."""
    for record in archive.infolist():
        if record.compress_type != ZIP_STORED:
            with archive.open(record) as stream:
                stream.read(1 << 18)  # fails if only the header says so
            raise MisconfigurationException(
                f"Cannot open {where.shown}: {record.filename!r:.80} is compressed, so this is not a file as "
                "`torch.save` writes it. If it is a checkpoint that was packed anew, open it with `torch.load` and "
                "save it again."
            )


def _extent_of(archive: ZipFile, record: ZipInfo, data: ByteRange) -> range:
    """Where the record's bytes lie. The table of contents must agree with what stands around them.

    That table has no checksum itself, and an entry whose size and checksum are both zeroed is a valid empty one.
    """
    archive.open(record).close()  # compares the names, and refuses flags that torch never sets
    data.seek(record.header_offset)
    flags, checksum, name_bytes, padding_bytes = _LOCAL_HEADER.unpack(data.read(_LOCAL_HEADER.size))
    start = data.tell() + name_bytes + padding_bytes
    if flags & _CHECKSUM_FOLLOWS:
        data.seek(start + record.file_size)
        expected = _CHECKSUM_MARK + record.CRC.to_bytes(4, "little")
        agrees = data.read(len(expected)) == expected
    else:
        agrees = checksum == record.CRC and start + record.file_size <= data.length
    if not agrees:
        raise BadZipFile(f"the header of {record.filename!r:.80} is wrong")
    return range(start, start + record.file_size)


def is_old_format(file: IO[bytes]) -> bool:
    """Before version 1.6, torch wrote bare pickles without checksums, the first of which is a fixed number."""
    head = os.pread(file.fileno(), 32, 0)
    return head.startswith(pickle.PROTO) and torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in head


def verify_file(file: IO[bytes], where: Location, share: Share = EVERYTHING) -> bool:
    """Raise if the file is damaged. Returns whether it has checksums at all."""
    with reading(where):
        if is_old_format(file):
            return False
        if not b"PK\x03\x04".startswith(os.pread(file.fileno(), 4, 0)):
            raise damaged(where, "its first bytes are wrong, or torch.save did not write it")
        return verify(FileRange(file), where, share)


def read_file(where: Location, weights_only: bool, share: Share = EVERYTHING) -> Any:
    """Verify the file and open it. Its tensors are mapped rather than read."""
    with local_file(where) as file:
        has_checksums = verify_file(file, where, share)
        mapped = not is_old_format(file)
        # Only a path can be mapped. This one names the verified file, even if a save has replaced it since.
        source = f"/dev/fd/{file.fileno()}" if mapped else file
        try:
            with torch.serialization.safe_globals(numpy_types()):
                return torch.load(source, "cpu", weights_only=weights_only, mmap=mapped)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise _explained(error, where, weights_only, has_checksums) from error


def _explained(error: Exception, where: Location, weights_only: bool, has_checksums: bool) -> Exception:
    """Why `torch.load` failed. A verified pickle is as it was written, so its errors are not damage."""
    first_line = str(error).strip().partition("\n")[0]
    if weights_only and isinstance(error, pickle.UnpicklingError):
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if refused or has_checksums:
            what = f"a `{refused[1]}`" if refused else "Python objects"
            return MisconfigurationException(
                f"{where.shown} holds {what}, and loading that would run pickled code. {TRUST_ADVICE}"
            )
        return damaged(where, "its pickle cannot be read")
    is_missing_code = isinstance(error, (ImportError, AttributeError))
    if not (has_checksums or is_missing_code):
        return damaged(where, first_line)
    return MisconfigurationException(
        f"{where.shown} is whole, but opening it failed with {type(error).__name__}: {first_line}"
    )
