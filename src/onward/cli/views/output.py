"""Printing values and tables, so that text from a run cannot act on a terminal or spreadsheet."""

import csv
import datetime
import json
import math
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from onward.errors import OnwardError

_COLOURS = {"running": "cyan", "finished": "green", "paused": "yellow", "crashed": "red"}


def shown(value: Any) -> str:
    """Format a value for a table's cell, with its control characters escaped."""
    if value is None:
        return ""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)[1:-1]


def printable(text: str) -> str:
    """Escape the control characters in `text`, but keep its line breaks."""
    return "\n".join(shown(line.expandtabs()) for line in text.split("\n"))


def age(moment: str) -> str:
    """Return the time since an ISO timestamp in its largest unit, such as `3h`."""
    seconds = (
        datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(moment)
    ).total_seconds()
    size, unit = next(
        pair
        for pair in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))
        if max(1, seconds) >= pair[0]
    )
    return f"{max(0, int(seconds // size))}{unit}"


def _strict(value: Any) -> Any:
    """Replace NaN and infinity with text, because strict JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any, *, indent: int | None = 1) -> None:
    print(json.dumps(_strict(value), indent=indent))


def print_csv(rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        """A terminal acts on control characters, and a spreadsheet runs text like a formula."""
        if not isinstance(value, str):
            return value
        text = "\n".join(map(shown, value.split("\n")))
        return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text

    csv.writer(sys.stdout, lineterminator="\n").writerows([map(cell, row) for row in rows])


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], expendable: Collection[str] = ()
) -> None:
    """Print a table. On a terminal, the columns that do not fit are left out and named below it.

    The `expendable` ones go first, and then those on the right. Rich's own tables take
    seconds for a thousand rows, so Rich only measures and colours the text.
    """
    from rich.cells import cell_len, set_cell_size
    from rich.console import Console
    from rich.style import Style

    screen = Console()
    cells = [[shown(value) for value in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    kept = sorted(range(len(header)), key=lambda column: header[column] in expendable)
    if screen.is_terminal:
        widths = [min(width, 40, screen.width) for width in widths]
        while len(kept) > 1 and sum(widths[column] + 2 for column in kept) - 2 > screen.width:
            kept.pop()
    kept.sort()
    coloured = screen.is_terminal and not screen.no_color and not screen.is_dumb_terminal
    for number, row in enumerate(cells):
        parts = []
        for title, text, width in ((header[n], row[n], widths[n]) for n in kept):
            cut = (
                set_cell_size(text, width - 1) + "…"
                if cell_len(text) > width
                else set_cell_size(text, width)
            )
            style = "bold" if not number else _COLOURS.get(text) if title == "status" else None
            parts.append(Style.parse(style).render(cut) if coloured and style else cut)
        print("  ".join(parts).rstrip())
    if hidden := [title for n, title in enumerate(cells[0]) if n not in kept]:
        print(f"No room for {', '.join(hidden)}. Use --csv, or a pipe."[: 3 * screen.width])


def refuse_to_overwrite(target: Path, suffix: str) -> None:
    """Raise if `target` exists, unless it ends in `suffix` and is not part of a checkpoint."""
    if target.exists() and (target.suffix != suffix or target.with_name("manifest.json").exists()):
        raise OnwardError(
            f"{target} exists, and is not an earlier {suffix} output. Choose another -o."
        )
