"""Finishing up when the program ends without a `close`.

`atexit` would be too late: by then Python has shut down its thread pools, which uploads need.
"""

# Exit hooks run in reverse order, so importing this first keeps its pools alive during ours.
import concurrent.futures.thread  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable

_waiting: list[tuple[int, Callable[[], None]]] = []  # Each function, and the process that added it.


def register(finish: Callable[[], None]) -> None:
    """Call `finish` when this process ends. The function that was registered last runs first."""
    _waiting.append((os.getpid(), finish))


def unregister(finish: Callable[[], None]) -> None:
    _waiting[:] = [entry for entry in _waiting if entry[1] != finish]


def uncaught() -> BaseException | None:
    """The exception that is ending the program, if one is."""
    return getattr(sys, "last_value", None)


def _finish_all() -> None:
    while _waiting:
        owner, finish = _waiting.pop()
        if owner == os.getpid():  # Not in a forked child.
            try:
                finish()
            except Exception:
                sys.excepthook(*sys.exc_info())
                _finish_all()
                sys.stdout.flush()
                os._exit(1)  # Python would ignore the error, and report success.


# Python has no public hook that runs before the thread pools are shut down.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]  # noqa: SLF001
