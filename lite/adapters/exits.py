"""How the script has ended, for exit handlers.

Python shows them an uncaught exception. But it tells the code of a `SystemExit` only to the parent process, so a forked
copy of this process exits first, and its code is read.
"""

import atexit
import ctypes
import functools
import gc
import os
import signal
import sys
from collections.abc import Callable
from enum import IntEnum
from importlib.machinery import BuiltinImporter
from types import TracebackType
from typing import NamedTuple

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = ("atexit._clear",)

_COPY_SECONDS = 10  # it takes milliseconds, unless a library's own shutdown hangs in it


class Outcome(IntEnum):
    """How a rank's code has ended. The greatest among the ranks is the job's, and its name is the loggers' status."""

    SUCCESS = 0
    FAILED = 1


class ScriptEnd(NamedTuple):
    """What an exit handler learns."""

    outcome: Outcome
    #: What a failed script has ended with. None if that is unknown: its work is then saved, but is called no success.
    error: BaseException | None = None


def exit_handler(action: Callable[[ScriptEnd], object]) -> Callable[[], None]:
    """A handler that tells `action` how the script has ended, and does nothing in forked children."""
    owner = os.getpid()

    def handler() -> None:
        if os.getpid() == owner:
            end = script_end()
            if os.getpid() == owner:  # the copy that reads the exit code comes back here too
                action(end)

    return handler


def at_exit(action: Callable[[ScriptEnd], object]) -> Callable[[], None]:
    """Call `action` when the script ends. Return the function that cancels this."""
    handler = exit_handler(action)
    atexit.register(handler)
    return lambda: atexit.unregister(handler)


@functools.cache
def script_end() -> ScriptEnd:
    """Call this only from within an `exit_handler`."""
    if hasattr(sys, "ps1"):  # at a prompt, the last exception has ended only a statement
        return ScriptEnd(Outcome.SUCCESS)
    error = getattr(sys, "last_value", None)
    if error is not None and not isinstance(error, SystemExit):
        return ScriptEnd(Outcome.FAILED, error)
    if _ran_to_last_line():
        return ScriptEnd(Outcome.SUCCESS)
    code = _pending_exit_code() if error is None else error.code or 0
    if code is None:
        return ScriptEnd(Outcome.FAILED)
    return ScriptEnd(Outcome.FAILED, SystemExit(code)) if code else ScriptEnd(Outcome.SUCCESS)


def _ran_to_last_line() -> bool:
    """True only where that is certain. It spares most scripts the fork."""
    if sys.version_info >= (3, 13):
        return False
    # These versions take `__file__` away after a script's last line, but not after an exit. `python -c` has none.
    main = sys.modules["__main__"]
    return not hasattr(main, "__file__") and main.__loader__ is not BuiltinImporter


def _pending_exit_code() -> int | None:
    """The code that this process is about to exit with. None if it cannot be had, and in the copy."""
    # Only glibc has `on_exit`. mpi4py's shutdown cannot be skipped, and would finalize MPI from the copy.
    if not hasattr(ctypes.CDLL(None), "on_exit") or "mpi4py.MPI" in sys.modules:
        return None
    try:
        copy = os.fork()
        if copy == 0:
            _skip_the_shutdown()
            return None
        _, status = os.waitpid(copy, 0)
    except (OSError, RuntimeError):  # no memory for a fork, or a Python that refuses one this late
        return None
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else None


def _skip_the_shutdown() -> None:
    """Let the copy reach its exit code without flushing, closing or removing anything that is the original's."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_COPY_SECONDS)
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    atexit._clear()
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # C calls this with the code, before any native destructor
    # An object that stays referenced is not finalized.
    gc.freeze()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules.copy(), vars(sys).copy()]))
    sys.modules.clear()
    sys.stdout = sys.stderr = None
    sys.addaudithook(_refuse)  # Python 3.14 runs the handlers that are left from a list of its own


def _refuse(event: str, arguments: object) -> None:
    raise PermissionError(event)


def on_uncaught_exception(handler: Callable[[BaseException, Callable[[], object]], None]) -> None:
    """Call `handler(error, print_traceback)` if an exception ends the script.

    After a bare `launch()` no frame of Lite's is around the user's code, so there is nowhere to put an `except`.
    """
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        handler(error, lambda: previous_hook(kind, error, trace))

    sys.excepthook = hook
