"""A stop that was not saved must not look like one that was.

A saved stop exits with 128 plus the signal's number, which is also what a shell or srun shows for a process that the
signal has killed. A batch script that requeues on that code would take the one for the other.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

UNSAVED_STOP_CODE = 1


def unsaved_stop_line(number: int) -> str:
    return f"Lite: the job was told to stop by {signal.Signals(number).name}, and ended without saving."


class UnsavedStopHandler:
    """Ends the process as the signal itself would, but with a line and an exit code of its own.

    Args:
        saved_on: Gives the signal on which the job has saved already, or 0.
    """

    def __init__(self, saved_on: Callable[[], int]) -> None:
        self._saved_on = saved_on

    def __call__(self, number: int, frame: object) -> None:
        if self._saved_on():
            os._exit(128 + self._saved_on())
        with suppress(OSError):  # the signal may have come in the middle of a `print`
            os.write(2, f"{unsaved_stop_line(number)}\n".encode())
        os._exit(UNSAVED_STOP_CODE)

    def install(self, numbers: Iterable[int]) -> None:
        """For those of the signals that the script neither handles nor ignores."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in numbers:
            current = signal.getsignal(number)
            if current is signal.SIG_DFL or isinstance(current, UnsavedStopHandler):
                signal.signal(number, self)

    @staticmethod
    def uninstall(numbers: Iterable[int]) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in numbers:
            if isinstance(signal.getsignal(number), UnsavedStopHandler):
                signal.signal(number, signal.SIG_DFL)
