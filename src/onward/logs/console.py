"""The console: a status line that stays at the bottom, and streams that copy what is printed."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_ERASE = "\r\x1b[K"
_LONGEST_LINE = 1 << 16


class _StatusLine:
    """The last line of the terminal, which shows the progress bar."""

    def __init__(self) -> None:
        self._shown = False
        self._mid_line = False  # The script has printed part of a line, which must not be erased.

    def show(self, line: str) -> None:
        if (line or self._shown) and not self._mid_line:
            real(sys.stderr).write(_ERASE + line)
            real(sys.stderr).flush()
            self._shown = bool(line)

    def write_above(self, stream: TextIO, text: str) -> None:
        self.show("")
        stream.write(text)
        if text and stream.isatty():
            self._mid_line = not text.endswith("\n")
            stream.flush()


_status_line = _StatusLine()  # A process has one terminal.


def real(stream: Any) -> TextIO:
    """The underlying stream, with any `Tap` around it removed."""
    while isinstance(stream, Tap):
        stream = stream.stream
    found: TextIO = stream
    return found


def write(stream: TextIO, text: str) -> None:
    """Write to the console, above the status line."""
    _status_line.write_above(stream, text)


def show_status(line: str) -> None:
    """Replace the status line, or erase it with "". Give text only if stderr is a terminal."""
    _status_line.show(line)


class Tap:
    """Stands in for standard output or error, and passes each finished line to `record`.

    The text also reaches the underlying `stream` if `shown` is true.
    """

    def __init__(
        self, stream: TextIO, record: Callable[[str], None] | None, *, shown: bool
    ) -> None:
        self.stream = stream
        self._record = record
        self._shown = shown
        self._unfinished = ""

    @property
    def is_recording(self) -> bool:
        return self._record is not None

    def write(self, text: str) -> int:
        if self._shown:
            _status_line.write_above(self.stream, text)
        if self._record is not None:
            *lines, rest = (self._unfinished + text).split("\n")
            # A progress bar redraws its line with "\r". Only the last drawing is recorded.
            if len(rest := rest[rest.rfind("\r", 0, -1) + 1 :]) > _LONGEST_LINE:
                lines, rest = [*lines, rest], ""
            self._unfinished = rest
            for line in lines:
                self._record(line.rstrip("\r").rpartition("\r")[2])
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    @contextlib.contextmanager
    def showing(self, shown: bool) -> Iterator[None]:
        """Decide for the length of the block whether text reaches the console."""
        before, self._shown = self._shown, shown
        try:
            yield
        finally:
            self._shown = before

    def release(self) -> None:
        """Stop recording and pass all text through, for code that still holds this stream."""
        if self._unfinished and self._record is not None:
            self._record(self._unfinished)
        self._record, self._shown = None, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
