"""Paths on disks, object stores and other remote file systems, and writing a file there atomically."""

import copy
import errno
import glob
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from typing import IO, Any

import torch

from lite.errors import MisconfigurationException, import_extra

DOWNLOAD_BYTES = 1 << 25
#: On these an upload appears whole or not at all, a rename is a copy, and folders need not be made.
_OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss"})
#: fsspec's caches would serve the old bytes of a checkpoint that was saved again, so Lite goes past them.
_CACHE_LAYERS = re.compile(r"^((filecache|simplecache|blockcache|cached)(://)?::)+")


class Kind(Enum):
    """What a path holds."""

    NOTHING = "nothing"
    FILE = "file"
    FOLDER = "folder"


class Location:
    """A path on any file system that fsspec knows. It answers from the storage itself, never from a cached listing.

    Args:
        path: A local path or a URL.
    """

    def __init__(self, path: Any) -> None:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
            raise MisconfigurationException(f"A checkpoint needs a path, but got {type(path).__name__} {path!r:.60}.")
        #: The path as the script gave it, for messages.
        self.shown = str(os.fspath(path))
        #: The path within the file system.
        self.path: str = self.shown
        #: What leads another process to the same place.
        self.url = self.shown
        self.fs = fsspec.filesystem("file")
        if "://" in self.shown or self.shown.startswith("file:"):  # else `::` is only part of a name
            self.url = _CACHE_LAYERS.sub("", self.shown)
            if self.url.startswith(("s3://", "s3a://")):
                import_extra("s3fs", "s3")
            try:
                self.fs, self.path = fsspec.url_to_fs(self.url)
            except (ValueError, ImportError) as error:
                raise MisconfigurationException(f"Cannot open {self.shown}: {error}") from None
        self.local = isinstance(self.fs, LocalFileSystem)
        self.on_store = self.url.partition("://")[0] in _OBJECT_STORES
        if self.local:
            self.path = os.path.realpath(os.path.expanduser(self.path))  # write through a link rather than replace it
            self.url = self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        address, separator, layers = self._split_url()
        return self._at(self.path.rpartition("/")[0] or "/", (address.rpartition("/")[0] or "/") + separator + layers)

    def child(self, name: str) -> "Location":
        address, separator, layers = self._split_url()
        return self._at(f"{self.path.rstrip('/')}/{name}", f"{address}/{name}{separator}{layers}")

    def _split_url(self) -> tuple[str, str, str]:
        """In a chained URL, the path belongs to the first file system."""
        address, separator, layers = (self.url, "", "") if self.local else self.url.partition("::")
        return address.removesuffix("/"), separator, layers

    def _at(self, path: str, url: str) -> "Location":
        other = copy.copy(self)
        other.path = path
        other.url = url
        other.shown = url
        return other

    def kind(self) -> Kind:
        """A failure to find out is raised. fsspec's `exists` and `isdir` would answer no."""
        self.fs.invalidate_cache()
        try:
            if self.local:
                is_folder = stat.S_ISDIR(os.stat(self.path).st_mode)
            else:
                is_folder = self.fs.info(self.path)["type"] == "directory"
        except (FileNotFoundError, NotADirectoryError):
            return Kind.NOTHING
        return Kind.FOLDER if is_folder else Kind.FILE

    def names(self) -> list[str]:
        """What this folder holds. Empty if it is no folder."""
        if self.local:
            return os.listdir(self.path) if self.kind() is Kind.FOLDER else []
        return list(self.sizes())

    def sizes(self) -> dict[str, int]:
        """The size of each thing in this folder, by its name."""
        if self.kind() is not Kind.FOLDER:
            return {}
        sizes = {}
        for entry in self.fs.ls(self.path, detail=True):
            path = entry["name"].rstrip("/")
            if path != self.path.rstrip("/"):  # a store's web console marks a folder with an object of that name
                sizes[path.rpartition("/")[2]] = entry["size"]
        return sizes

    def remove(self) -> None:
        """Of a link, only the link is removed."""
        self.fs.invalidate_cache()
        with suppress(FileNotFoundError):
            if self.local and os.path.islink(self.path):
                os.unlink(self.path)
            else:
                self.fs.rm(self.path, recursive=True)

    def temporary(self) -> "Location":
        """A fresh hidden name beside this one. Those that a killed save left there are removed."""
        for name in self.parent.names():
            if final_name(name) == self.name:
                self.parent.child(name).remove()
        return self.parent.child(f".{self.name}.{uuid.uuid4().hex[:12]}.lite-draft")

    def make_folder(self) -> None:
        if self.on_store:
            self.check_bucket()  # `makedirs` would create a mistyped one
        elif self.path != "/" and self.kind() is not Kind.FOLDER:
            if self.local:
                self.parent.make_folder()
            self.fs.makedirs(self.path, exist_ok=True)
            self.parent.sync()

    def check_bucket(self) -> None:
        """On an object store, raise if the path's bucket does not exist."""
        if not self.on_store:
            return
        bucket = self.path.partition("/")[0]
        try:
            self.fs.info(bucket)
        except FileNotFoundError:
            raise FileNotFoundError(f"there is no bucket {bucket!r}, and Lite creates none") from None
        except OSError:
            pass  # keys may be good for one prefix only, and any other failure shows at the next request

    def read_bytes(self) -> bytes:
        self.fs.invalidate_cache()
        return bytes(self.fs.cat_file(self.path))

    def move_to(self, target: "Location") -> None:
        move = os.replace if self.local else self.fs.mv
        move(self.path, target.path)
        target.parent.sync()

    def sync(self) -> None:
        """Make this folder's entries durable."""
        if self.local:
            descriptor = os.open(self.path, os.O_RDONLY)
            with suppress(OSError):  # some network file systems cannot, and need not
                os.fsync(descriptor)
            os.close(descriptor)


def final_name(name: str) -> str | None:
    """The name that a temporary file or folder was to get. None for any other name."""
    match = re.fullmatch(r"\.(.+)\.[0-9a-f]{12}\.lite-draft", name)
    return match[1] if match else None


def check_writable(where: Location) -> None:
    if not where.local and glob.has_magic(where.path):
        raise MisconfigurationException(f"{where.shown} holds `*`, `?` or `[`, which fsspec would take for a pattern.")
    if where.on_store and not where.path.strip("/"):
        raise MisconfigurationException(f"{where.shown} names no bucket.")


@contextmanager
def writing(where: Location) -> Iterator[None]:
    """Turn a failure of the storage into an OSError that names the path."""
    try:
        yield
    except MisconfigurationException:
        raise
    except Exception as error:
        if where.local and not isinstance(error, (OSError, RuntimeError)):  # a store's client has types of its own
            raise
        is_hidden = isinstance(error, RuntimeError) and isinstance(error.__context__, OSError)  # by torch.save
        cause = error.__context__ if is_hidden else error
        text = f"Could not save {where.shown}: {_reason(cause)}. What was there is unchanged"
        raise _os_error_like(cause, text) from error


@contextmanager
def reading(where: Location) -> Iterator[None]:
    """Turn a failure of the storage into an OSError that names the path. It says nothing about the checkpoint."""
    try:
        yield
    except (MisconfigurationException, MemoryError):
        raise
    except Exception as error:
        raise _os_error_like(error, f"Could not read {where.shown}: {_reason(error)}") from error


def _reason(error: BaseException | None) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _os_error_like(cause: BaseException | None, text: str) -> OSError:
    """With the number or the built-in type of the cause, so that `except PermissionError` works."""
    if not isinstance(cause, OSError):
        return OSError(text)
    if cause.errno:
        return OSError(cause.errno, text)
    return type(cause)(text) if type(cause).__module__ == "builtins" else OSError(text)


@contextmanager
def with_checksums() -> Iterator[None]:
    """A script may have turned torch's checksums off, and a load could then verify nothing."""
    were_on = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(were_on)


def write_file(content: Any, where: Location, save: Callable[[Any, Any], object] = torch.save) -> None:
    """At any moment, the path holds the whole old or the whole new file."""
    where.parent.make_folder()
    write = _upload if where.on_store else _write_and_rename
    with with_checksums():
        write(where, lambda file: save(content, file))


def _upload(where: Location, fill: Callable[[Any], object]) -> None:
    """Closing the file publishes it. `autocommit=False` is no help: adlfs ignores it, and fsspec keeps such files."""
    file = where.fs.open(where.path, "wb", autocommit=True)
    try:
        fill(file)
        file.close()
    except BaseException:
        file.closed = True  # or collecting it would publish the part that was written
        with suppress(Exception):
            file.discard()
        raise


def _write_and_rename(where: Location, fill: Callable[[Any], object]) -> None:
    temporary = where.temporary()
    try:
        with open(temporary.path, "wb") if where.local else temporary.fs.open(temporary.path, "wb") as file:
            fill(file)
            if where.local:
                file.flush()
                os.fsync(file.fileno())
        temporary.move_to(where)
    except BaseException:
        with suppress(OSError):
            temporary.remove()
        raise


@contextmanager
def local_file(where: Location) -> Iterator[IO[bytes]]:
    """The file itself, or a temporary copy of a remote one, so that what is verified is what is loaded."""
    with reading(where):
        file = open(where.path, "rb") if where.local else tempfile.TemporaryFile()  # noqa: SIM115
    with file:
        if not where.local:
            with reading(where), making_local_copy():
                _download(where, file)
        yield file


def _download(where: Location, copy: IO[bytes]) -> None:
    where.fs.invalidate_cache()
    with where.fs.open(where.path, "rb") as remote:
        shutil.copyfileobj(remote, copy, DOWNLOAD_BYTES)
        if copy.tell() < (getattr(remote, "size", None) or 0):
            raise OSError(f"the download ended after {copy.tell()} of {remote.size} bytes")
    copy.seek(0)


@contextmanager
def making_local_copy() -> Iterator[None]:
    """Say which disk is full, since it is not the checkpoint's."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        advice = f"{tempfile.gettempdir()} has no room for a temporary copy. Set TMPDIR to a larger folder"
        raise OSError(error.errno, advice) from error
