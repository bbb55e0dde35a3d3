"""A run's logged values on their way to the file and the screen."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from onward.dist import world
from onward.metrics.entries import Entry, in_order, rows_of
from onward.metrics.log import MetricLog
from onward.metrics.rows import Row, spelt

logger = logging.getLogger("onward")

START = {"bytes": 0, "last": {"step": -1}, "latest": {}}
_CHECK_SECONDS = 60.0


class Reporter:
    def __init__(
        self, log: MetricLog, check_weights: Callable[[int], None], check_lock: Callable[[], None]
    ) -> None:
        self.samples_of: Callable[[int], list[int] | None] = lambda step: None
        self._log, self._check_weights, self._check_lock = log, check_weights, check_lock
        self._last: dict[str, Any] = {"step": -1}  # What the file has for its latest step.
        self.latest: Row = {}  # The last value of each name.
        self._checked_at: float | None = None

    def position(self) -> dict[str, Any]:
        """For a checkpoint, to rewind the file to."""
        return {"bytes": self._log.size, "last": self._last, "latest": self.latest}

    def rewound(self, position: dict[str, Any]) -> None:
        self._last, self.latest = position["last"], dict(position["latest"])

    def write(self, by_rank: list[list[Entry]], *, in_loop: bool) -> tuple[list[Row], str]:
        """Write all ranks' entries, and give their rows and the line for the screen."""
        self._check_lock()
        entries = in_order(by_rank)
        rows = written = rows_of(entries)
        if not in_loop:  # An evaluation after the loop often repeats that of its last step.
            news = (self._news_in(row) for row in rows)
            written = [row for row in news if len(row) > 1]
        latest: Row = {}
        for row in written:
            latest.update(row)
        self.latest.update((name, spelt(value)) for name, value in latest.items())
        for row in written[-64:]:
            if row["step"] == latest["step"]:
                earlier = self._last if self._last["step"] == row["step"] else {}
                texts = {name: repr(value) for name, value in row.items()}
                self._last = {**earlier, **texts, "step": row["step"]}
        if world.is_main() and (found := self._log.write(written)):
            self._not_finite(*found, in_loop, rows[-1]["step"])
        return rows, self._log.summarize(entries, by_rank[world.rank()])

    def _news_in(self, row: Row) -> Row:
        known = self._last if self._last["step"] == row["step"] else {}
        return {name: value for name, value in row.items() if known.get(name) != repr(value)}

    def _not_finite(self, step: int, name: str, in_loop: bool, now: int) -> None:
        if self._checked_at is None:
            self._checked_at = -math.inf
            samples = self.samples_of(step - 1) if in_loop else None
            logger.warning(
                "`%s` is not finite at step %d.%s",
                *(name, step, f" Its samples are {samples}." if samples else ""),
            )
        # A loss scaler gives infinite norms now and then, and reading all weights takes time.
        if in_loop and time.monotonic() - self._checked_at > _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            self._check_weights(now)
