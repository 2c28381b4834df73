"""How the script has ended, as far as Python tells an exit handler.

Python shows an uncaught exception, and that a script file has run to its last line. It hides the code of a
`SystemExit`, so that is known only if the exit has passed through Lite, or through `sys.exit` while a job watched it.
"""

import atexit
import builtins
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from importlib.machinery import BuiltinImporter
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from lite.adapters import PrivateNames
from lite.adapters.patches import patched

PRIVATE_NAMES: PrivateNames = ()


class Outcome(IntEnum):
    """How a rank's code has ended. The greatest among the ranks is the job's, and its name is the loggers' status."""

    SUCCESS = 0
    #: Without an exception, but with an exit code that Python has not told.
    FINISHED = 1
    FAILED = 2


class ScriptEnd(NamedTuple):
    """What an exit handler learns."""

    outcome: Outcome
    #: What a failed script has ended with.
    error: BaseException | None = None


#: The code of the main thread's latest exit, if Lite has seen one.
_exit_codes: list[int] = []


def note_exit(stop: SystemExit) -> None:
    """Remember the code that the process ends with, unless the script catches `stop`."""
    if threading.current_thread() is threading.main_thread():
        is_message = not isinstance(stop.code, int | None)
        _exit_codes[:] = [1 if is_message else int(stop.code or 0)]


@contextmanager
def noting_exits() -> Iterator[None]:
    """Patch `sys.exit`, `exit` and `quit`."""

    def noting(function: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(function)
        def exit_noted(*args: Any, **kwargs: Any) -> NoReturn:
            try:
                function(*args, **kwargs)
            except SystemExit as stop:
                note_exit(stop)
                raise

        return exit_noted

    with ExitStack() as undo:
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(owner, name):  # `python -S` has only the first
                undo.enter_context(patched(owner, name, noting))
        yield


def at_exit(action: Callable[[ScriptEnd], object]) -> Callable[[], None]:
    """Call `action` when the script ends, though not in forked children. Return the function that cancels this."""
    _exit_codes.clear()  # the script has caught that exit
    owner = os.getpid()

    def hook() -> None:
        if os.getpid() == owner:
            action(script_end())

    atexit.register(hook)
    return lambda: atexit.unregister(hook)


def script_end() -> ScriptEnd:
    """For an exit handler."""
    if hasattr(sys, "ps1"):  # at a prompt, the last exception has ended only a statement
        return ScriptEnd(Outcome.SUCCESS)
    error = getattr(sys, "last_value", None)
    if error is not None:
        return ScriptEnd(Outcome.FAILED, error)
    # Python takes `__file__` away after a script's last line, which an exit never reaches. `python -c` never has one.
    main = sys.modules["__main__"]
    ran_to_its_end = not hasattr(main, "__file__") and main.__loader__ is not BuiltinImporter
    if ran_to_its_end or _exit_codes == [0]:
        return ScriptEnd(Outcome.SUCCESS)
    if _exit_codes:
        return ScriptEnd(Outcome.FAILED, SystemExit(_exit_codes[0]))
    return ScriptEnd(Outcome.FINISHED)


def on_uncaught_exception(handler: Callable[[BaseException, Callable[[], object]], None]) -> None:
    """Call `handler(error, print_traceback)` if an exception ends the script.

    After a bare `launch()` no frame of Lite's is around the user's code, so there is nowhere to put an `except`.
    """
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        handler(error, lambda: previous_hook(kind, error, trace))

    sys.excepthook = hook
