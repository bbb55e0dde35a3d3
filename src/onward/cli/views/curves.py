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
from onward.rundir.remote import METRICS

Floats = NDArray[np.float64]
Curve = tuple[Floats, Floats]

_CHUNK = 1 << 22


class Curves:
    """Reads a run's file a piece at a time, and later only what was added."""

    def __init__(self, run: RunReader) -> None:
        self.run = run
        self._read, self._attempts = 0, 0
        self._pieces: dict[str, list[Curve]] = {}

    def update(self) -> dict[str, Curve]:
        if (
            attempts := len(self.run.read_metadata().attempts)
        ) != self._attempts:  # It was rewound.
            self._read, self._attempts, self._pieces = 0, attempts, {}
        content, start = self.run.read(METRICS, self._read), 0
        while end := content.find(b"\n", start + _CHUNK) + 1 or content.rfind(b"\n", start) + 1:
            self._add(self._whole_rows(content[start:end]))
            self._read, start = self._read + end - start, end
        return {
            name: (np.concatenate([x for x, _ in pieces]), np.concatenate([y for _, y in pieces]))
            for name, pieces in self._pieces.items()
        }

    def _whole_rows(self, lines: bytes) -> list[dict[str, Any]]:
        """A damaged line costs neither the rest of its run nor the other runs."""
        rows = []
        try:
            rows = decode_rows(lines, f"{self.run.dir}/{METRICS}")
        except OnwardError as error:
            print(f"warning: {shown(str(error))}", file=sys.stderr)
            for line in lines.splitlines(keepends=True):
                with contextlib.suppress(OnwardError):
                    rows += decode_rows(line, METRICS)
        return rows

    def _add(self, rows: list[dict[str, Any]]) -> None:
        for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
            having = [row for row in rows if name in row and type(row[name]) is not str]
            if having and name != "step":
                steps, values = ([row[key] for row in having] for key in ("step", name))
                self._pieces.setdefault(name, []).append(
                    (np.array(steps, float), np.array(values, float))
                )


def chosen(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that the patterns match, or with no pattern all of them."""
    found = []
    for pattern in patterns:
        if not (matches := [n for n in names if n == pattern or fnmatch.fnmatchcase(n, pattern)]):
            raise OnwardError(f"No run has logged `{pattern}`.{nearest(pattern, names)}")
        found += matches
    return list(dict.fromkeys(found or names))


def _stretches(values: Floats, count: int) -> tuple[Floats, int]:
    """As at most `count` rows of equal length, with NaN for what is missing or not finite."""
    size = -(-len(values) // count)
    padded = np.full(-(-len(values) // size) * size, np.nan)
    padded[: len(values)] = np.where(np.isfinite(values), values, np.nan)
    return padded.reshape(-1, size), size


def thinned(curve: Curve, count: int) -> Curve:
    """The ends, and the lowest and the highest finite point of each of `count` stretches."""
    steps, values = curve
    rows, size = _stretches(values, count)
    starts = np.arange(len(rows)) * size
    lows, highs = (
        np.nan_to_num(rows, nan=np.inf).argmin(1),
        np.nan_to_num(rows, nan=-np.inf).argmax(1),
    )
    kept = np.unique(np.concatenate([starts + lows, starts + highs, [0, len(values) - 1]]))
    kept = kept[np.isfinite(values[kept])]
    return steps[kept], values[kept]


def averaged(curve: Curve, count: int) -> Curve:
    """The mean of each stretch. Smoothing the thinned curve would weigh its spikes too much."""
    rows = _stretches(curve[1], count)[0]
    having = ~np.isnan(rows).all(1)
    return np.nanmean(_stretches(curve[0], count)[0][having], 1), np.nanmean(rows[having], 1)
