"""`MetricLog`: named values by step."""

import itertools
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward import at_exit, files
from onward.dist import world
from onward.dist.collectives import Exchange
from onward.errors import OnwardError
from onward.logs.handler import OWN_FILE_ONLY, Logs
from onward.metrics.columns import Columns, Declared
from onward.metrics.entries import Entry, Recorder, in_order, rows_of, window_means
from onward.metrics.rows import Row, cut_back, encode_rows

logger = logging.getLogger("onward")


class MetricLog(Recorder):
    """Named values by step: each step goes to a JSON Lines file, and window means to the screen.

    Call it with values any number of times in a step, then `commit`. Every `every` steps it
    flushes, which takes one exchange between the ranks. `columns` gives the names to show, or maps
    them to formats such as `":3.4f"`. An existing file is appended to; with `step`, the count of
    steps already finished, numbering goes on from there.

    Examples:
        >>> with MetricLog(every=2) as log:
        ...     for loss in (0.5, 0.25):
        ...         log(loss=loss)
        ...         log.commit()
        step 2  loss 0.375
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        columns: Declared = None,
        every: int = 50,
        step: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(every, int) or every < 1:
            raise OnwardError(f"`every` is {every!r}. It must be a number of steps, 1 or more.")
        self.step = step + 1
        self.columns = Columns(columns)
        self.latest: dict[str, Any] = {}  # The means of the last window.
        self.size = 0  # Of the file, in bytes.
        self._every = every
        self._trackers: dict[Callable[[int, dict[str, Any]], object], bool] = {}  # Has it failed?
        self._writes = path is None and world.is_main()  # In a run, not while it is replayed.
        self._exchange = Exchange()
        self._path: Path | None = None
        if path is not None:
            self.open(files.local(path, "MetricLog"))
            at_exit.register(self._at_exit)

    def declare(self, columns: Declared) -> None:
        """Set the names to show and their formats."""
        self.columns = Columns(columns)

    def forward_to(self, tracker: Callable[[int, dict[str, Any]], object]) -> None:
        """Call `tracker(step, values)` on rank 0 for each row as it is written.

        After a crash, the steps since the last checkpoint come again. A tracker that raises is
        reported once, and training goes on.
        """
        self._trackers[tracker] = False

    def _forward(self, rows: list[Row]) -> None:
        for tracker, row in itertools.product(self._trackers, rows if self._trackers else ()):
            try:
                tracker(row["step"], {k: v for k, v in row.items() if k != "step"})
            except Exception:
                if not self._trackers[tracker]:
                    logger.warning("A tracker failed. The file has every value.", exc_info=True)
                self._trackers[tracker] = True

    def open(self, path: Path, size: int | None = None) -> None:
        """Write to `path` from now on, after its first `size` bytes."""
        if world.is_main():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._path, self.size, self._writes = path, cut_back(path, size), True

    def hold_back(self) -> None:
        """Until `open`, what is logged goes nowhere."""
        self._writes = False

    def commit(self) -> None:
        """End the step. All ranks must call, whether they logged anything or not."""
        self.step += 1
        if (self.step - 1) % self._every == 0:
            self.flush()

    def flush(self) -> None:
        """Write and show what is waiting. All ranks must call."""
        own = self.drain()
        entries = in_order(self._exchange(own))
        self.write(rows_of(entries))
        if entries:
            line = f"step {entries[-1][0]}  {self.summarize(entries, own)}"
            if Logs.active is not None:
                logger.info("%s", line, stacklevel=2)
            elif world.is_main():
                print(line)

    def write(self, rows: list[Row]) -> tuple[int, str] | None:
        """Give the first step and name with a value that is not finite, if there is one."""
        lines, suspect = encode_rows(rows)
        if self._path is not None and lines:
            try:
                with self._path.open("ab") as file:
                    file.write(lines)
            except OSError as error:
                raise OnwardError(f"Cannot write {self._path}: {error.strerror}.") from error
            self.size += len(lines)
        if self._writes:
            self._forward(rows)
        floats = ((row["step"], *item) for row in (rows if suspect else ()) for item in row.items())
        return next(
            ((s, k) for s, k, v in floats if type(v) is float and not math.isfinite(v)), None
        )

    def summarize(self, entries: list[Entry], own: list[Entry]) -> str:
        """The window's means as a line. This rank's own go to its log."""
        if window := window_means(entries):
            self.latest = window
            if world.is_main():
                self.columns.check(window)
        if world.is_distributed() and (mine := window_means(own)):
            logger.info(
                "step %d on this rank  %s", own[-1][0], self.columns.line(mine), extra=OWN_FILE_ONLY
            )
        return self.columns.line(window)

    def close(self) -> None:
        """Flush. All ranks must call."""
        at_exit.unregister(self._at_exit)
        self.flush()

    def _at_exit(self) -> None:
        if not world.is_distributed():
            self.flush()

    def __enter__(self) -> "MetricLog":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or not world.is_distributed():  # The other ranks may never come.
            self.close()
