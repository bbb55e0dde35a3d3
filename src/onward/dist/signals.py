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

from onward import start_method, user_code
from onward.launcher import PAUSED

ENDING = tuple(
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
)


class Paused(SystemExit):
    """Ends the program with an unfinished run. The code after the loop does not run.

    `agreed` says that all ranks raise it at the same step, after they have saved that step.
    """

    def __init__(self, reason: str, *, agreed: bool = False) -> None:
        super().__init__(PAUSED)
        self.reason, self.agreed = reason, agreed


class Suspended(KeyboardInterrupt):
    """In a notebook, an interrupt has ended the cell between two steps. The loop can go on."""


class Signals:
    """Handles the ending signals until it is closed.

    A signal raises `Paused` at once, except inside `deferred`, where it only sets `received`. In a
    notebook an interrupt is meant for the cell, so there SIGINT is handled only inside `deferred`.
    """

    def __init__(self, *, several_ranks: bool) -> None:
        self.received: str | None = None  # The name of the first signal.
        self.raised: Paused | None = None
        self._deferring = False
        self._owner = os.getpid()
        self._is_interactive = user_code.is_interactive() and not several_ranks
        self._interrupted_at: float | None = None
        self._previous_handlers: dict[int, Any] = {}
        # Python runs a handler only when the main thread runs Python code, which it does not while
        # it waits in a collective. But it writes each signal's number to this socket at once.
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._previous_wakeup = -1
        self._seen_on_socket: str | None = None
        if threading.current_thread() is not threading.main_thread():
            return
        numbers = set(ENDING) - {signal.SIGINT} if self._is_interactive else ENDING
        self._previous_handlers = {each: signal.signal(each, self._handle) for each in numbers}
        if several_ranks:
            self._sockets = socket.socketpair()
            for end in self._sockets:
                end.setblocking(False)
            writing = self._sockets[1].fileno()
            self._previous_wakeup = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._leave_socket_to_parent)

    def _leave_socket_to_parent(self) -> None:
        """Or a signal to a forked child, such as a pool's worker, would count as the parent's."""
        if self._sockets is not None:
            signal.set_wakeup_fd(-1)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """There is work to finish before the process may end."""
        self._deferring = True
        takes_sigint = self._is_interactive and bool(self._previous_handlers)
        of_shell = signal.signal(signal.SIGINT, self._handle) if takes_sigint else None
        try:
            yield
        finally:
            self._deferring = False
            if takes_sigint:
                signal.signal(signal.SIGINT, of_shell)

    def take_interrupt(self) -> bool:
        """Whether a notebook's user has interrupted the cell. If so, that is now forgotten."""
        if not (self._is_interactive and self.received == signal.SIGINT.name):
            return False
        self.received = self._interrupted_at = None
        return True

    def raise_if_received(self) -> None:
        if self.take_interrupt():
            raise KeyboardInterrupt
        if self.received:
            self.raised = Paused(self.received)
            raise self.raised

    def arrived(self) -> str | None:
        """The name of the first signal, for other threads.

        It works while the main thread is waiting in a collective.
        """
        with contextlib.suppress(OSError):
            for number in self._sockets[0].recv(4096) if self._sockets else b"":
                if number in ENDING and self._seen_on_socket is None:
                    self._seen_on_socket = signal.Signals(number).name
        return self.received or self._seen_on_socket

    def has_arrived(self) -> bool:
        return self.arrived() is not None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:  # This is a process that the script forked.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT:
            # One key press can arrive twice: from the terminal, and passed on by a launcher.
            if self._interrupted_at and time.monotonic() - self._interrupted_at > 0.1:
                if self._is_interactive:
                    self.take_interrupt()
                    raise KeyboardInterrupt
                os._exit(128 + number)
            self._interrupted_at = time.monotonic()
        if self.received is not None:
            return
        self.received = signal.Signals(number).name
        if not self._deferring:
            self.raise_if_received()
        if number == signal.SIGINT:
            os.write(2, b"\nFinishing this step and saving. Ctrl-C again leaves at once.\n")

    def close(self) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous_handlers = {}
        if self._sockets is not None:
            signal.set_wakeup_fd(self._previous_wakeup)
            for end in self._sockets:
                end.close()
            self._sockets = None


@contextlib.contextmanager
def blocked_for_workers() -> Iterator[None]:
    """Processes started in this block do not die of a signal to the whole process group.

    If they did, the framework would raise in the middle of the step that is being finished.
    """
    if not hasattr(signal, "sigtimedwait"):
        yield
        return
    if start_method.for_workers() != "fork":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # Starting it unblocks the signals.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_with_parent(owner: int, worker: int) -> None:
    """Make a worker end when the process `owner` sends it SIGTERM or dies, and only then.

    A worker that simply ignored SIGTERM would hang the owner's exit.
    """
    parent, config = os.getppid(), vars(multiprocessing.current_process())["_config"]
    inherited = config.get("tempdir")

    def listen() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait(ENDING, 0.2)
            if sent and sent.si_signo == signal.SIGTERM and sent.si_pid == owner:
                break
        if config.get("tempdir") != inherited:  # `os._exit` would leave this folder behind.
            shutil.rmtree(config["tempdir"], ignore_errors=True)
        os._exit(0)

    if hasattr(signal, "sigtimedwait"):
        threading.Thread(target=listen, daemon=True).start()
