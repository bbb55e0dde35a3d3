"""The progress of a loop: a live bar on a terminal, and a plain line at each flush elsewhere."""

import logging
import os
import sys
import time
from collections.abc import Callable, Mapping

from onward.dist import world
from onward.logs import console
from onward.logs.handler import NOT_ON_CONSOLE

logger = logging.getLogger("onward")

_REDRAW_SECONDS = 0.1
_RATE_SECONDS = 10.0  # Roughly how far back the rate looks.


def duration(seconds: float) -> str:
    """A length of time in its two largest units.

    Examples:
        >>> [duration(seconds) for seconds in (5, 65, 7300, 90000)]
        ['5s', '1m05s', '2h01m', '1d01h']
    """
    whole = round(seconds)
    for large, small, size, part in (
        ("d", "h", 86400, 3600),
        ("h", "m", 3600, 60),
        ("m", "s", 60, 1),
    ):
        if whole >= size:
            return f"{whole // size}{large}{whole % size // part:02}{small}"
    return f"{whole}s"


def rate(number: float) -> str:
    """A number with at least three digits, and no exponent.

    Examples:
        >>> [rate(number) for number in (0.5, 12.34, 1234567.8)]
        ['0.5', '12.3', '1,234,568']
    """
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


class Progress:
    def __init__(
        self, label: str, done: int, total: int | None, waited: Callable[[], float] = float
    ) -> None:
        """`waited` gives the seconds that have been spent waiting for data so far."""
        self._values, self._waited = "", waited
        self._counts: Mapping[str, float] = {}
        self._label, self._total = label, total
        stream = console.real(sys.stderr)
        self.is_live = world.is_main() and stream.isatty() and os.environ.get("TERM") != "dumb"
        self._redraw_at = 0.0 if self.is_live else float("inf")
        self._last = done, time.monotonic(), waited()
        self._recent = (0.0, 0.0, 0.0)  # Moving sums: steps, seconds, seconds waited.

    def _speed(self, done: int) -> str:
        now = done, time.monotonic(), self._waited()
        fade = 0.5 ** ((now[1] - self._last[1]) / _RATE_SECONDS)
        steps, seconds, waited = (
            old * fade + new - last
            for old, new, last in zip(self._recent, now, self._last, strict=True)
        )
        self._last, self._recent = now, (steps, seconds, waited)
        if not steps or not seconds:
            return ""
        pace = f"{steps / seconds:.1f}/s" if steps >= seconds else f"{seconds / steps:.1f}s each"
        left = f"  {duration((self._total - done) * seconds / steps)} left" if self._total else ""
        rates = "".join(f"  {rate(n * steps / seconds)} {k}/s" for k, n in self._counts.items())
        return f"{pace}{left}  data {waited / seconds:.0%}{rates}"

    def _count(self, done: int) -> str:
        return f"{self._label} {done}" + (f"/{self._total}" if self._total else "")

    def report(self, done: int, values: str, counts: Mapping[str, float] | None = None) -> None:
        """Log a line. On a terminal only the files get it, and the bar shows the values.

        `counts` has the samples, the tokens and so on of one step, to be shown as rates.
        """
        self._values, self._counts = values or self._values, counts or self._counts
        if world.is_node_main():
            line = "  ".join(filter(None, (self._count(done), values, self._speed(done))))
            logger.info("%s", line, extra=NOT_ON_CONSOLE if self.is_live else None)

    def tick(self, done: int) -> None:
        """Show progress that has no flushes of its own: a redraw, or a line now and then."""
        now = time.monotonic()
        if now >= self._redraw_at:
            self._draw(done)
        elif not self.is_live and now >= self._last[1] + _RATE_SECONDS:
            self.report(done, "")

    def redraw(self, done: int) -> None:
        """Redraw the bar, if there is one and it was not drawn a moment ago."""
        if time.monotonic() >= self._redraw_at:
            self._draw(done)

    def _draw(self, done: int) -> None:
        from rich.console import Console
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        screen = Console(file=console.real(sys.stderr))
        bar = ProgressBar(self._total, done, width=max(5, min(20, screen.width // 8)))
        line = Text(f"{self._count(done)} ")
        if self._total:
            line.append_tokens((segment.text, segment.style) for segment in screen.render(bar))
        line.append(" " + " ".join(f"{self._speed(done)}  {self._values}".splitlines()))
        line.truncate(screen.width - 1, overflow="ellipsis")
        with screen.capture() as captured:
            screen.print(line, end="", no_wrap=True)
        console.show_status(captured.get())
        self._redraw_at = time.monotonic() + _REDRAW_SECONDS

    def close(self) -> None:
        console.show_status("")
