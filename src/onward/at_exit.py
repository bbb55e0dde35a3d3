"""Finishing up when the program ends without a `close`."""

import concurrent.futures.thread  # noqa: F401  Imported first, so that its pools are shut down last.
import os
import sys
import threading
from collections.abc import Callable

_waiting: list[tuple[int, Callable[[], None]]] = []


def register(finish: Callable[[], None]) -> None:
    """Unlike with `atexit`, thread pools still work then, and remote stores need them."""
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


threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
