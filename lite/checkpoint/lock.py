"""One writer per autosave folder: a lock where the file system has them, and else a lease."""

import errno
import fcntl
import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lite.checkpoint.storage import Kind, Location, write_file
from lite.errors import MisconfigurationException

LOCK_NAME = ".lite-claim"
#: Seconds that a lock's holder gets to end. The ranks of a job whose launcher was killed outlive it by a few.
LOCK_PATIENCE = 10.0
#: Seconds between two renewals of a lease. One that misses three in a row is free.
RENEWAL = 10.0

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FolderLock:
    """This process's right to write to a folder. Jobs in one process, as in a notebook, share it.

    Args:
        folder: An existing folder.
        suffix: Tells apart ranks that each have checkpoints of their own there.
    """

    def __init__(self, folder: Location, suffix: str) -> None:
        file = folder.child(LOCK_NAME + suffix)
        self._key = (os.getpid(), file.url)
        if self._key not in _held:
            _held[self._key] = (_take(file), set())
        _held[self._key][1].add(self)

    def check(self) -> None:
        """Raise if another job has taken the folder since."""
        if self._key in _held:
            _held[self._key][0].check()

    def release(self) -> None:
        """This may be called twice, and in a forked child, where it does nothing."""
        if self._key not in _held or self._key[0] != os.getpid():
            return
        hold, users = _held[self._key]
        users.discard(self)
        if not users:
            del _held[self._key]
            hold.release()


class _PosixLock:
    """A POSIX lock. It ends with the process, however that ends, and forked loader workers do not inherit it."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._holder = _this_process()
        deadline = time.monotonic() + LOCK_PATIENCE
        while not self._try_locking():
            if time.monotonic() > deadline:
                raise _in_use(file, _read_holder(file))
            time.sleep(0.05)
        os.ftruncate(self._descriptor, 0)
        os.write(self._descriptor, json.dumps(self._holder).encode())

    def _try_locking(self) -> bool:
        self._descriptor = os.open(self._file.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_at_its_path():  # the last holder removes the file as it leaves
                return True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                os.close(self._descriptor)
                raise
        os.close(self._descriptor)
        return False

    def _is_at_its_path(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._file.path))
        except FileNotFoundError:
            return False

    def check(self) -> None:
        """A lock can be lost: someone removes its file, or this process opens and closes it to copy the folder."""
        if self._is_at_its_path():
            holder = _parse_holder(os.pread(self._descriptor, 1 << 16, 0))
        else:
            holder = _read_holder(self._file)
        if holder and holder["id"] != self._holder["id"]:
            raise _taken_over(self._file, holder)

    def release(self) -> None:
        with suppress(OSError, MisconfigurationException):
            self.check()
            os.unlink(self._file.path)
        os.close(self._descriptor)


class _Lease:
    """A small file that its holder keeps rewriting. Others watch it for a change, so no clocks need to agree."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._holder = _this_process() | {"renewals": 0}
        first_seen = _read_holder(file)
        self._wait_until_free(first_seen)
        with _one_at_a_time(file):
            holder = _read_holder(file)
            if holder and holder != first_seen:  # another job has started in the same moment
                raise _in_use(file, holder)
            self._write()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, name="lite-lease", daemon=True)
        self._thread.start()

    def _wait_until_free(self, first_seen: dict[str, Any]) -> None:
        """Until the lease changes or runs out."""
        if not first_seen or _has_ended(first_seen):
            return
        print(
            f"Lite: {self._file.parent.shown} was locked by {_describe(first_seen)}. "
            f"Waiting up to {3 * RENEWAL:.0f} s for a sign of life.",
            file=sys.stderr,
            flush=True,
        )
        deadline = time.monotonic() + 3 * RENEWAL
        while time.monotonic() < deadline and _read_holder(self._file) == first_seen:
            time.sleep(RENEWAL / 10)

    def _write(self) -> None:
        self._holder["renewals"] += 1
        write_file(json.dumps(self._holder).encode(), self._file, lambda content, file: file.write(content))

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL):
            with suppress(Exception):  # the next save reports a lost lease, or a store that stays out of reach
                self.check()
                self._write()

    def check(self) -> None:
        holder = _read_holder(self._file)
        if holder and holder["id"] != self._holder["id"]:
            raise _taken_over(self._file, holder)

    def release(self) -> None:
        self._released.set()
        self._thread.join(RENEWAL)
        with suppress(Exception):  # a lease that stays behind runs out
            self.check()
            self._file.remove()


@contextmanager
def _one_at_a_time(lease: Location) -> Iterator[None]:
    """A mutex for taking the lease: a file that is created only if it is absent. A killed job's is outwaited."""
    mutex = lease.parent.child(f"{lease.name}.taking")
    deadline = time.monotonic() + 3 * RENEWAL
    while time.monotonic() < deadline:
        try:
            with mutex.fs.open(mutex.path, "xb") as file:
                file.write(b"\n")
            break
        except Exception as error:
            if not isinstance(error, FileExistsError) and mutex.kind() is Kind.NOTHING:
                break  # the storage has no such mode, or has a fault that writing the lease will show
        time.sleep(RENEWAL / 100)
    try:
        yield
    finally:
        mutex.remove()


#: By process and file: the lock or lease, and those who use it.
_held: dict[tuple[int, str], tuple[_PosixLock | _Lease, set[FolderLock]]] = {}


def _take(file: Location) -> _PosixLock | _Lease:
    if file.local:
        try:
            return _PosixLock(file)
        except OSError as error:
            if error.errno not in _NO_LOCKS:  # as on Lustre that is mounted without them
                raise
    return _Lease(file)


def _this_process() -> dict[str, Any]:
    return {
        "id": uuid.uuid4().hex,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "script": sys.argv[0],
        "since": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
    }


def _read_holder(file: Location) -> dict[str, Any]:
    """Empty if the file names none."""
    try:
        return _parse_holder(file.read_bytes())
    except FileNotFoundError:
        return {}


def _parse_holder(raw: bytes) -> dict[str, Any]:
    try:
        holder = json.loads(raw)
    except ValueError:
        return {}
    return holder if isinstance(holder, dict) and holder.keys() >= {"id", "host", "pid", "script", "since"} else {}


def _has_ended(holder: dict[str, Any]) -> bool:
    """Known only for a process on this machine. It spares a restart the wait."""
    if holder["host"] != socket.gethostname():
        return False
    try:
        os.kill(holder["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _describe(holder: dict[str, Any]) -> str:
    if not holder:
        return "another job"
    return f"process {holder['pid']} on {holder['host']} ({holder['script']}, since {holder['since']})"


def _in_use(file: Location, holder: dict[str, Any]) -> MisconfigurationException:
    return MisconfigurationException(
        f"{file.parent.shown} is in use by {_describe(holder)}, which is still running. Two jobs in one folder would "
        "resume from each other's checkpoints. Give this job a folder of its own, or stop that one."
    )


def _taken_over(file: Location, holder: dict[str, Any]) -> MisconfigurationException:
    return MisconfigurationException(
        f"{file.parent.shown} has been taken over by {_describe(holder)}, so this job saves there no more. "
        "Give each job a folder of its own."
    )
