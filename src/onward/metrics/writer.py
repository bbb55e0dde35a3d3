"""`MetricsWriter`: finished rows on their way to the file, the trackers and the screen."""

import itertools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from onward.dist import world
from onward.errors import OnwardError
from onward.logs.handler import OWN_FILE_ONLY
from onward.metrics.columns import Columns, Declared
from onward.metrics.entries import Entry, in_order, window_means
from onward.metrics.rows import Row, cut_back, encode_rows

logger = logging.getLogger("onward")

Tracker = Callable[[int, dict[str, Any]], object]


class NotFinite(NamedTuple):
    """A logged value that is NaN or infinite."""

    step: int
    name: str


class MetricsWriter:
    """Rows go nowhere until `open` is called, and on ranks other than 0 they never do."""

    def __init__(self, columns: Declared = None) -> None:
        self.columns = Columns(columns)
        self.latest: dict[str, Any] = {}  # The means of the latest window between two flushes.
        self.size = 0  # Of the file, in bytes.
        self._is_open = False
        self._path: Path | None = None
        self._trackers: dict[Tracker, bool] = {}  # Whether each has raised an error yet.

    @property
    def path(self) -> Path | None:
        """The file, on rank 0 and once it is open."""
        return self._path

    def declare(self, columns: Declared) -> None:
        self.columns = Columns(columns)

    def add_tracker(self, tracker: Tracker) -> None:
        self._trackers[tracker] = False

    def open(self, path: Path | None, size: int | None = None) -> None:
        """Write to the trackers from now on, and to `path` after its first `size` bytes."""
        self._is_open = world.is_main()
        if self._is_open and path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._path, self.size = path, cut_back(path, size)

    def write(self, rows: list[Row]) -> NotFinite | None:
        """Write the rows, and return the first value in them that is not finite."""
        lines, is_suspect = encode_rows(rows)
        if self._path is not None and lines:
            try:
                with self._path.open("ab") as file:
                    file.write(lines)
            except OSError as error:
                raise OnwardError(f"Cannot write {self._path}: {error.strerror}.") from error
            self.size += len(lines)
        if self._is_open and self._trackers:
            self._forward(rows)
        for row in rows if is_suspect else ():
            for name, value in row.items():
                if type(value) is float and not math.isfinite(value):
                    return NotFinite(row["step"], name)
        return None

    def _forward(self, rows: list[Row]) -> None:
        for tracker, row in itertools.product(self._trackers, rows):
            try:
                tracker(row["step"], {k: v for k, v in row.items() if k != "step"})
            except Exception:
                if not self._trackers[tracker]:
                    logger.warning("A tracker failed. The file has every value.", exc_info=True)
                self._trackers[tracker] = True

    def summarize(self, entries: list[Entry], local: list[Entry]) -> str:
        """The means of all ranks' `entries` as a line. Those of the `local` ones go to the log."""
        if window := window_means(entries):
            self.latest = window
            if world.is_main():
                self.columns.check(window)
        if world.is_distributed() and (local_means := window_means(in_order([local]))):
            line = self.columns.line(local_means)
            logger.info("step %d on this rank  %s", local[-1][0], line, extra=OWN_FILE_ONLY)
        return self.columns.line(window)
