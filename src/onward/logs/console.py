"""The console: a status line that stays at the bottom, and streams that copy what is printed."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_ERASE = "\r\x1b[K"
_LONGEST_LINE = 1 << 16


class _Status:
    shown = False
    in_line = False  # Something was printed without its line end, so the line is not ours.


def real(stream: Any) -> TextIO:
    """The stream under any `Tap`."""
    while isinstance(stream, Tap):
        stream = stream.stream
    found: TextIO = stream
    return found


def write(stream: TextIO, text: str) -> None:
    """Write to the console, above the status line."""
    show_status("")
    stream.write(text)
    if text and stream.isatty():
        _Status.in_line = not text.endswith("\n")
        stream.flush()


def show_status(line: str) -> None:
    """Replace the status line. Call only if standard error is a terminal."""
    if (line or _Status.shown) and not _Status.in_line:
        real(sys.stderr).write(_ERASE + line)
        real(sys.stderr).flush()
        _Status.shown = bool(line)


class Tap:
    """Stands in for standard output or error, and hands each finished line to `record`."""

    def __init__(
        self, stream: TextIO, record: Callable[[str], None] | None, *, shown: bool
    ) -> None:
        self.stream = stream
        self.record = record
        self.shown = shown
        self._unfinished = ""

    def write(self, text: str) -> int:
        if self.shown:
            write(self.stream, text)
        if self.record is not None:
            *lines, rest = (self._unfinished + text).split("\n")
            if len(rest := rest[rest.rfind("\r", 0, -1) + 1 :]) > _LONGEST_LINE:
                lines, rest = [*lines, rest], ""
            self._unfinished = rest
            for line in lines:  # Of a line that a progress bar redrew, only the last state.
                self.record(line.rstrip("\r").rpartition("\r")[2])
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    @contextlib.contextmanager
    def showing(self, shown: bool) -> Iterator[None]:
        """Decide for the length of the block whether text reaches the console."""
        before, self.shown = self.shown, shown
        try:
            yield
        finally:
            self.shown = before

    def release(self) -> None:
        """Become transparent, for those who still hold on to this stream."""
        if self._unfinished and self.record is not None:
            self.record(self._unfinished)
        self.record, self.shown = None, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
