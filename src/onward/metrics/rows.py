"""`metrics.jsonl`: one JSON object on each line."""

import math
import os
from pathlib import Path
from typing import Any

import msgspec

from onward.errors import OnwardError

Row = dict[str, Any]

# JSON has no such numbers, so they are stored as text that `float` reads.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_ENCODER = msgspec.json.Encoder()


def spelt(value: Any) -> Any:
    """A logged value in a form that JSON can hold: NaN and the infinities become text."""
    if type(value) is float and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value.encode(errors="backslashreplace").decode() if type(value) is str else value


def encode_rows(rows: list[Row]) -> tuple[bytes, bool]:
    """The rows as JSON lines, and whether they may hold a value that is not finite."""
    try:
        # msgspec writes NaN and the infinities as null. Without a null, the rows need no change.
        if b"null" not in (lines := _ENCODER.encode_lines(rows)):
            return lines, False
    except UnicodeEncodeError:
        pass
    return _ENCODER.encode_lines([{k: spelt(v) for k, v in row.items()} for row in rows]), True


def decode_rows(content: bytes, source: object) -> list[Row]:
    """The rows in `content`, less a last line that is unfinished. `source` is for messages."""
    whole = memoryview(content)[: content.rfind(b"\n") + 1]
    try:
        rows: list[Row] = msgspec.json.Decoder(dict).decode_lines(whole)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OnwardError(f"{source} is damaged: {error}. Remove the damaged line.") from None
    if b'NaN"' in content or b'Infinity"' in content:
        for row in rows:
            row.update(
                {k: _NOT_FINITE[v] for k, v in row.items() if type(v) is str and v in _NOT_FINITE}
            )
    return rows


def cut_back(path: Path, size: int | None = None) -> int:
    """Cut the file after the last whole line within its first `size` bytes, and return its size.

    Without `size`, only an unfinished last line is cut. It reads only the bytes near the cut.
    """
    with path.open("a+b") as file:
        end = file.seek(0, os.SEEK_END)
        keep = end if size is None else min(size, end)
        while keep:
            start = file.seek(max(0, keep - 4096))
            found = file.read(keep - start).rfind(b"\n") + 1
            keep = start + found
            if found:
                break
        if keep != end:
            file.truncate(keep)
    return keep
