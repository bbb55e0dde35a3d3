"""A run's metrics as curves, thinned so that a spike is never lost."""

import contextlib
import fnmatch
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.cli.views.output import shown
from onward.errors import OnwardError, nearest
from onward.metrics.rows import decode_rows
from onward.rundir.reader import RunReader
from onward.rundir.remote import METRICS, rewound_metrics

Floats = NDArray[np.float64]
Curve = tuple[Floats, Floats]  # The steps and the values.

_CHUNK = 1 << 22


class Curves:
    """Reads a run's metrics in chunks. Each `update` reads only what was added since the last."""

    def __init__(self, run: RunReader, file: str = METRICS) -> None:
        self.run, self._file = run, file
        self._read, self._attempts = 0, 0
        self._pieces: dict[str, list[Curve]] = {}

    def update(self) -> dict[str, Curve]:
        # A new attempt cuts the file back to its checkpoint.
        if (attempts := len(self.run.read_metadata().attempts)) != self._attempts:
            self._read, self._attempts, self._pieces = 0, attempts, {}
        content, start = self.run.read(self._file, self._read), 0
        while end := content.find(b"\n", start + _CHUNK) + 1 or content.rfind(b"\n", start) + 1:
            self._add(self._whole_rows(content[start:end]))
            self._read, start = self._read + end - start, end
        return {
            name: (np.concatenate([x for x, _ in pieces]), np.concatenate([y for _, y in pieces]))
            for name, pieces in self._pieces.items()
        }

    def _whole_rows(self, lines: bytes) -> list[dict[str, Any]]:
        """Decode `lines`. Warn of a damaged line and skip it, so that the rest can be shown."""
        rows = []
        try:
            rows = decode_rows(lines, f"{self.run.dir}/{self._file}")
        except OnwardError as error:
            print(f"warning: {shown(str(error))}", file=sys.stderr)
            for line in lines.splitlines(keepends=True):
                with contextlib.suppress(OnwardError):
                    rows += decode_rows(line, METRICS)
        return rows

    def _add(self, rows: list[dict[str, Any]]) -> None:
        for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
            present = [row for row in rows if name in row and type(row[name]) is not str]
            if present and name != "step":
                steps, values = ([row[key] for row in present] for key in ("step", name))
                self._pieces.setdefault(name, []).append(
                    (np.array(steps, float), np.array(values, float))
                )


def set_aside(run: RunReader) -> dict[str, Curves]:
    """What each rewind has cut off the run's metrics, by a few words for its label."""
    files = set(run.files("rewound")) if run.metadata.branches else set()
    return {
        f"before rewind {number} to step {branch.step}": Curves(run, name)
        for number, branch in enumerate(run.metadata.branches, 1)
        if (name := rewound_metrics(number)) in files
    }


def chosen(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that the patterns match, or with no pattern all of them."""
    found = []
    for pattern in patterns:
        if not (matches := [n for n in names if n == pattern or fnmatch.fnmatchcase(n, pattern)]):
            raise OnwardError(f"No run has logged `{pattern}`.{nearest(pattern, names)}")
        found += matches
    return list(dict.fromkeys(found or names))


def _buckets(values: Floats, count: int) -> tuple[Floats, int]:
    """Cut `values` into at most `count` rows of equal length, and return them with that length.

    Values that are not finite become NaN, which also pads the last row.
    """
    size = max(1, -(-len(values) // count))
    padded = np.full(-(-len(values) // size) * size, np.nan)
    padded[: len(values)] = np.where(np.isfinite(values), values, np.nan)
    return padded.reshape(-1, size), size


def thinned(curve: Curve, count: int) -> Curve:
    """Keep the two ends, and the lowest and highest finite point of each of `count` buckets."""
    steps, values = curve
    if not len(values):
        return curve
    rows, size = _buckets(values, count)
    starts = np.arange(len(rows)) * size
    lows, highs = (
        np.nan_to_num(rows, nan=np.inf).argmin(1),
        np.nan_to_num(rows, nan=-np.inf).argmax(1),
    )
    kept = np.unique(np.concatenate([starts + lows, starts + highs, [0, len(values) - 1]]))
    kept = kept[np.isfinite(values[kept])]
    return steps[kept], values[kept]


def averaged(curve: Curve, count: int) -> Curve:
    """Average each of `count` buckets. Smoothing the thinned curve would overweight spikes."""
    rows = _buckets(curve[1], count)[0]
    present = ~np.isnan(rows).all(1)
    return np.nanmean(_buckets(curve[0], count)[0][present], 1), np.nanmean(rows[present], 1)
