"""A run in Weights & Biases."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from onward.errors import OnwardError
from onward.metrics.rows import Row
from onward.metrics.services.protocol import LINES, RunFacts

# A `.wandb` file is a log in LevelDB's format, after a header of its own.
_FILE_HEADER, _BLOCK = 7, 1 << 15
_PIECE_HEADER = struct.Struct("<IHB")  # A checksum, the length, and the kind.
_WHOLE, _LAST = 1, 4


class Wandb:
    def __init__(self, facts: RunFacts, options: dict[str, Any]) -> None:
        if wandb.run is not None:
            raise OnwardError(
                '`forward_to("wandb")` calls `wandb.init` itself, so that a resume continues the '
                "same run there. Remove your own call, and pass its keywords to `forward_to`."
            )
        own: Any = {"id": facts.id, "name": facts.name, "config": facts.config, "resume": "allow"}
        self._run = run = wandb.init(**(own | {"allow_val_change": True} | options))
        # W&B's own step counts its calls, since it would drop a second row for one step.
        run.define_metric("step", hidden=True)
        run.define_metric(LINES, hidden=True)
        run.define_metric("*", step_metric="step")
        self.lines = _lines_on_disk(run) if run.offline else int(run.summary.get(LINES, 0))

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log(row | {LINES: self.lines + 1})
            self.lines += 1

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "crashed"))


connect = Wandb


def _lines_on_disk(run: Any) -> int:
    """Offline, each attempt has a folder, and `wandb sync` joins those that have one id."""
    counts = (
        int(item.value_json)
        for path in Path(run.dir).parents[1].glob(f"*/run-{run.id}.wandb")
        for record in records_in(path)
        for item in record.history.item
        if LINES in (item.key, *item.nested_key)
    )
    return max(counts, default=0)


def records_in(path: Path) -> Iterator[Any]:
    """Up to where a kill has cut the file short. The client has no reader that is public."""
    content, at, pieces = path.read_bytes(), _FILE_HEADER, b""
    while at + _PIECE_HEADER.size <= len(content):
        if -at % _BLOCK in range(1, _PIECE_HEADER.size):
            at += -at % _BLOCK
            continue
        _, length, kind = _PIECE_HEADER.unpack_from(content, at)
        start, at = at + _PIECE_HEADER.size, at + _PIECE_HEADER.size + length
        if at > len(content):
            return
        pieces += content[start:at]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pieces)
            pieces = b""
