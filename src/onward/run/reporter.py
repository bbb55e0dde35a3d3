"""`Reporter`: a run's `metrics.jsonl`, kept in step with its checkpoints."""

import bisect
import collections
import json
import logging
import operator
import re
from typing import Any, NamedTuple

from onward.checkpoints.manifest import Manifest, MetricsPosition
from onward.dist import mesh, world
from onward.metrics.entries import Entry, in_order, rows_of, sums_in
from onward.metrics.rows import Row, spelt
from onward.metrics.writer import MetricsWriter, NotFinite
from onward.run.attempt import Attempt

logger = logging.getLogger("onward")

_STEP = operator.itemgetter("step")

EMPTY_FILE = MetricsPosition(size=0, last_step={"step": -1}, latest={})


class Flush(NamedTuple):
    rows: list[Row]
    line: str  # The means for the screen.
    not_finite: NotFinite | None  # Only rank 0 looks for it.
    sums: dict[str, float]  # The totals of what was given to `log.sum`.


class Reporter:
    """Until the file is opened, rows are dropped. That is how a resume avoids logging twice."""

    def __init__(self, writer: MetricsWriter, attempt: Attempt, manifest: Manifest | None) -> None:
        self.latest: Row = {}  # The latest value of each name.
        # The means of each evaluation outside a loop, as JSON, for a resume to hand out again.
        self.results: dict[str, str] = dict(manifest.results) if manifest else {}
        self._writer, self._attempt = writer, attempt
        self._path = attempt.folder / "metrics.jsonl"
        self._last_step = EMPTY_FILE.last_step
        self._later_rows = b""  # What was cut off the file when it was opened.
        self._evaluations: collections.Counter[str] = collections.Counter()

    def open_at(self, position: MetricsPosition, *, warn_if_short: bool = True) -> None:
        """Cut the file back to a checkpoint's position, and write to it from now on."""
        if world.is_main() and self._path.exists():
            with self._path.open("rb") as file:
                file.seek(position.size)
                self._later_rows = file.read()
        self._writer.open(self._path, position.size)
        self._last_step, self.latest = position.last_step, dict(position.latest)
        if warn_if_short and world.is_main() and self._writer.size < position.size:
            logger.warning("metrics.jsonl is shorter than it was. Some rows are lost.")
        self._attempt.metrics_were_rewound()

    def put_back_later_rows(self) -> None:
        """The attempt is refused, so the file gets back the steps that it has not taken again."""
        rows = re.finditer(rb'(?m)^\{"step":(\d+).*\n', self._later_rows)
        if kept := b"".join(row[0] for row in rows if int(row[1]) > self._last_step["step"]):
            with self._path.open("ab") as file:
                file.write(kept)

    def open_for_evaluation(self) -> None:
        """Evaluating a stored run leaves its own metrics as they are."""
        self._writer.open(self._attempt.folder / "eval-only" / "metrics.jsonl")

    def position(self) -> MetricsPosition:
        return MetricsPosition(self._writer.size, self._last_step, self.latest)

    def write(self, by_rank: list[list[Entry]], *, in_loop: bool) -> Flush:
        """Average all ranks' entries into rows, and write those."""
        self._attempt.check_lock()
        entries = in_order(by_rank, mesh.current().data_ranks)
        rows = to_write = rows_of(entries)
        if not in_loop:  # An evaluation after the loop often repeats that of the last step.
            to_write = [row for row in map(self._without_repeats, rows) if len(row) > 1]
        self._remember(to_write)
        not_finite = self._writer.write(to_write) if world.is_main() else None
        line = self._writer.summarize(entries, by_rank[world.rank()])
        return Flush(rows, line, not_finite, sums_in(entries))

    def _without_repeats(self, row: Row) -> Row:
        known = self._last_step if self._last_step["step"] == row["step"] else {}
        return {name: value for name, value in row.items() if known.get(name) != repr(value)}

    def _remember(self, rows: list[Row]) -> None:
        latest: Row = {}
        for row in rows:
            latest.update(row)
        self.latest.update((name, spelt(value)) for name, value in latest.items())
        for row in rows[bisect.bisect_left(rows, latest.get("step", 0), key=_STEP) :]:
            earlier = self._last_step if self._last_step["step"] == row["step"] else {}
            texts = {name: repr(value) for name, value in row.items()}
            self._last_step = {**earlier, **texts, "step": row["step"]}

    def remember_results(
        self, loops_entered: int, name: str, results: Row, *, catching_up: bool
    ) -> Row | None:
        """Keep the means of an evaluation outside a loop.

        If a resume is running the evaluation again, return the means of the first time instead.
        """
        self._evaluations[stage := f"{loops_entered}/{name}"] += 1
        key = f"{stage}/{self._evaluations[stage]}"
        if catching_up and key in self.results:
            return dict(json.loads(self.results[key]))
        self.results[key] = json.dumps(results)
        return None

    def line(self, values: dict[str, Any]) -> str:
        """The values as the screen shows them."""
        return self._writer.columns.line(values)
