"""The moment at the script's end at which threads can still do all their work."""

import concurrent.futures.thread  # noqa: F401  (its hook must be registered first, so that it runs last)
import threading
from collections.abc import Callable
from contextlib import suppress

from lite.adapters import PrivateNames
from lite.adapters.exits import exit_handler

# `atexit` comes too late: by then Python has shut down the thread pools that an object store's client needs.
PRIVATE_NAMES: PrivateNames = ("threading._register_atexit",)


def before_thread_pools_close(action: Callable[[], object]) -> None:
    """Call `action` when the script ends. Forked children do not call it."""
    with suppress(RuntimeError):  # that moment has passed, if an exit handler is calling
        threading._register_atexit(exit_handler(lambda end: action()))  # type: ignore[attr-defined]
