"""Patches Python's and torch's file functions, in the processes of `lite check` only.

A checked script must leave the user's files alone, and it may write them with `open` or `torch.save` as well as
through Lite. So each write goes to a counterpart of its path, and each read prefers the counterpart if there is one.
"""

import builtins
import functools
import importlib
import importlib.util
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import torch

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = ()

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# The originals, for the work in here.
_open = open
_lstat = os.lstat
_stat = os.stat
_mkdir = os.mkdir


class Counterparts(Protocol):
    def counterpart(self, path: Any) -> str | None:
        """Where `path` is written instead, or None if it is not covered."""


def redirect_files(overlay: Counterparts) -> None:
    """Patch the functions for the rest of this process's life."""
    paths = _Paths(overlay)
    builtins.open = _redirected(open, "file", paths.for_open)
    io.open = builtins.open  # pathlib's way in
    os.open = _redirected(os.open, "path", paths.for_descriptor)
    for name in ("stat", "lstat", "access", "readlink", "chdir"):
        setattr(os, name, _redirected(getattr(os, name), "path", paths.to_read))
    for name in ("chmod", "chown", "utime", "truncate", "setxattr"):
        setattr(os, name, _redirected(getattr(os, name), "path", paths.to_change))
    os.mkdir = _redirected(os.mkdir, "path", paths.to_write)
    os.listdir = _listing_both(os.listdir, paths)
    os.scandir = _scanning_both(os.scandir, paths)
    for module, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
        setattr(module, name, _removing_counterpart(getattr(module, name), paths))
    for name in ("rename", "replace", "link"):
        setattr(os, name, _with_two_paths(getattr(os, name), paths.to_change, paths.to_write))
    os.symlink = _with_two_paths(os.symlink, lambda target: target, paths.to_write)
    # These open their files in native code.
    torch.save = _redirected(torch.save, "f", paths.to_write, position=1)
    torch.load = _redirected(torch.load, "f", paths.to_read)
    if importlib.util.find_spec("safetensors") is not None:
        safetensors: Any = importlib.import_module("safetensors.torch")
        safetensors.save_file = _redirected(safetensors.save_file, "filename", paths.to_write, position=1)
        safetensors.load_file = _redirected(safetensors.load_file, "filename", paths.to_read)
        package: Any = importlib.import_module("safetensors")  # `from_pretrained` reads through this
        package.safe_open = _redirected(package.safe_open, "filename", paths.to_read)


class _Paths:
    """Each method returns the path to use. It is also given the call's other arguments."""

    def __init__(self, overlay: Counterparts) -> None:
        self.counterpart = overlay.counterpart

    def to_read(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        own = self.counterpart(path)
        if own is None or not _exists(own) or _is_folder(path):
            return path
        return own

    def to_write(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        own = self.counterpart(path)
        if own is None:
            return path
        _make_folder(os.path.dirname(own))
        return own

    def to_change(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """The counterpart starts as a copy of the user's file, or as an empty folder."""
        own = self.to_write(path)
        if own is path or _exists(own) or not _exists(path):
            return own
        if _is_folder(path):
            _make_folder(own)
        else:
            _copy_file(path, own)
        return own

    def for_open(self, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is not None:  # it calls `os.open`, perhaps with another path
            return path
        if "w" in mode or "x" in mode:
            return self.to_write(path)
        return self.to_change(path) if "a" in mode or "+" in mode else self.to_read(path)

    def for_descriptor(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & (os.O_TRUNC | os.O_EXCL):
            return self.to_write(path)
        return self.to_change(path) if flags & _WRITE_FLAGS else self.to_read(path)


def _redirected(function: Any, keyword: str, choose: Callable[..., Any], position: int = 0) -> Any:
    """`function` with another path in the argument that has this keyword and position."""

    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is not None:
            return function(*args, **kwargs)
        if len(args) > position:
            path = choose(*args[position:], **kwargs)
            return function(*args[:position], path, *args[position + 1 :], **kwargs)
        if keyword in kwargs:
            given = kwargs.pop(keyword)
            kwargs[keyword] = choose(given, **kwargs)
        return function(*args, **kwargs)

    return redirected


def _with_two_paths(function: Any, choose_source: Callable[[Any], Any], choose_target: Callable[[Any], Any]) -> Any:
    @functools.wraps(function)
    def redirected(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        return function(choose_source(src), choose_target(dst), *args, **kwargs)

    return redirected


def _removing_counterpart(function: Any, paths: _Paths) -> Any:
    @functools.wraps(function)
    def remove(path: Any, *args: Any, **kwargs: Any) -> None:
        own = paths.counterpart(path) if kwargs.get("dir_fd") is None else None
        if own is None:
            function(path, *args, **kwargs)
        elif _exists(own) or not _exists(path):  # where neither exists, this raises what the script expects
            function(own, *args, **kwargs)

    return remove


def _listing_both(listdir: Any, paths: _Paths) -> Any:
    @functools.wraps(listdir)
    def list_both(path: Any = ".") -> list[Any]:
        own = paths.counterpart(path)
        if own is None or isinstance(path, bytes) or not _is_folder(own):
            return list(listdir(path))
        users = listdir(path) if _is_folder(path) else []
        return list(dict.fromkeys([*users, *listdir(own)]))

    return list_both


def _scanning_both(scandir: Any, paths: _Paths) -> Any:
    @functools.wraps(scandir)
    def scan_both(path: Any = ".") -> Any:
        own = paths.counterpart(path)
        if own is None or isinstance(path, bytes) or not _is_folder(own):
            return scandir(path)
        entries = {entry.name: entry for entry in scandir(own)}
        if _is_folder(path):
            entries |= {entry.name: entry for entry in scandir(path)}
        return _Entries(iter(entries.values()))

    return scan_both


class _Entries:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *details: object) -> None:
        pass

    def close(self) -> None:
        pass


def _exists(path: Any) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path: Any) -> bool:
    try:
        return stat.S_ISDIR(_stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _copy_file(source: Any, target: str) -> None:
    """Several ranks may do this at once, and the first may have written to its copy already."""
    draft = f"{target}.{os.getpid()}.draft"
    with _open(source, "rb") as original, _open(draft, "wb") as copy:
        shutil.copyfileobj(original, copy)
    with suppress(FileExistsError):
        os.link(draft, target)
    os.remove(draft)


def _make_folder(path: str) -> None:
    if not _exists(path):
        _make_folder(os.path.dirname(path))
        with suppress(FileExistsError):  # another rank was quicker
            _mkdir(path)
