"""Signals that ask a job to end. In the loop they only set a flag, and workers ignore them."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from onward.launcher import PAUSED

ENDING = tuple(
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
)


class Paused(SystemExit):
    """Ends the program with a saved, unfinished run. The code after the loop does not run."""

    def __init__(self, reason: str) -> None:
        super().__init__(PAUSED)
        self.reason = reason


class Signals:
    """Handles the ending signals until closed."""

    def __init__(self, *, overheard: bool) -> None:
        """With `overheard`, `arrived` works while the main thread is stuck in a collective."""
        self.received: str | None = None
        self.raised: Paused | None = None
        self.deferring = False  # True while there is a step to finish first.
        self._owner = os.getpid()
        self._interrupted_at: float | None = None
        self._previous: dict[int, Any] = {}
        self._wire: tuple[socket.socket, socket.socket] | None = None
        self._wakeup, self._overheard = -1, False
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in ENDING}
            if overheard:
                self._wire = socket.socketpair()
                for end in self._wire:
                    end.setblocking(False)
                self._wakeup = signal.set_wakeup_fd(
                    self._wire[1].fileno(), warn_on_full_buffer=False
                )

    def arrived(self) -> bool:
        """For other threads. A handler runs only when the main thread is running Python."""
        with contextlib.suppress(OSError):
            if self._wire is not None and set(self._wire[0].recv(4096)).intersection(ENDING):
                self._overheard = True
        return self._overheard or self.received is not None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:  # A process that the script forked.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT:
            # One key press can arrive twice: from the terminal, and passed on by a launcher.
            if self._interrupted_at and time.monotonic() - self._interrupted_at > 0.1:
                os._exit(128 + number)
            self._interrupted_at = time.monotonic()
        first, self.received = self.received is None, self.received or signal.Signals(number).name
        if first and not self.deferring:
            self.raised = Paused(self.received)
            raise self.raised
        if first and number == signal.SIGINT:
            os.write(2, b"\nFinishing this step and saving. Ctrl-C again leaves at once.\n")

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}
        if self._wire is not None:
            signal.set_wakeup_fd(self._wakeup)
            for end in self._wire:
                end.close()
            self._wire = None


@contextlib.contextmanager
def blocked_for_workers() -> Iterator[None]:
    """Processes started in this block do not die of a signal to the whole process group.

    If they did, the framework would raise in the middle of the step that is being finished.
    """
    if not hasattr(signal, "sigtimedwait"):
        yield
        return
    if multiprocessing.get_start_method(allow_none=True) not in (None, "fork"):
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # Starting it unblocks the signals.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_with_parent(owner: int, worker: int) -> None:
    """In a worker: end when `owner` says so or has died. Ignoring TERM would hang its exit."""
    parent, config = os.getppid(), vars(multiprocessing.current_process())["_config"]
    inherited = config.get("tempdir")

    def listen() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait(ENDING, 0.2)
            if sent and sent.si_signo == signal.SIGTERM and sent.si_pid == owner:
                break
        if config.get("tempdir") != inherited:  # Made for sharing tensors. An exit would remove it.
            shutil.rmtree(config["tempdir"], ignore_errors=True)
        os._exit(0)

    if hasattr(signal, "sigtimedwait"):
        threading.Thread(target=listen, daemon=True).start()
