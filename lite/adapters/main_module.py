"""Running a script as Python would, in a process that has imported torch already. `atexit` has no public way to."""

import atexit
import os
import sys
import types
from pathlib import Path

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = ("atexit._run_exitfuncs", "atexit._clear")


def run_as_main(script: str, arguments: list[str]) -> None:
    """Unlike `runpy`'s, this module stays `__main__` while the exit handlers run."""
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    main = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    sys.modules["__main__"] = main
    exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))
    del main.__file__  # as Python does after the last line


def run_in_fork(script: str, arguments: list[str]) -> int:
    """Run the script and the exit handlers that it adds, which a fork would skip. Return Python's exit code."""
    atexit._clear()  # those are the parent's
    code = 0
    try:
        run_as_main(script, arguments)
    except SystemExit as stop:
        sys.last_value = stop  # for the exit handlers
        if isinstance(stop.code, int):
            code = stop.code
        elif stop.code is not None:
            print(stop.code, file=sys.stderr)
            code = 1
    except BaseException as error:
        while error.__traceback__ is not None and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next  # as in Python's own, the script's frame comes first
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        code = 1
    atexit._run_exitfuncs()
    return code
