"""`timing/attempt-N.jsonl`: how fast an attempt went, where its time went, and its memory.

These differ from launch to launch, so they are kept apart from `metrics.jsonl`. A file is only ever
appended to, and each line is one `Window`.
"""

import contextlib
from pathlib import Path

import msgspec


class SlowRank(msgspec.Struct, frozen=True):
    rank: int
    share: float  # Of the time in steps that it has spent on its own work, in the attempt so far.
    others: float  # The median of the ranks that it exchanges gradients with.


class Window(msgspec.Struct, frozen=True, omit_defaults=True):
    """The time since the line before. A checkpoint always ends one."""

    step: int  # The number of steps that were finished at its end.
    steps: int
    samples: int  # Over all ranks.
    # Rank 0's wall time, by what it was spent on: "start-up", "training", "data", "evaluation",
    # "checkpoints" and "other".
    seconds: dict[str, float]
    sums: dict[str, float] = {}  # The total of each name that was given to `log.sum`.
    host_memory: int = 0  # In bytes, of the rank that has most. Its workers are not counted.
    device_memory: int = 0  # The same for the most that has been allocated on a GPU so far.
    slow_rank: SlowRank | None = None

    @property
    def seconds_in_steps(self) -> float:
        return self.seconds.get("training", 0) + self.seconds.get("data", 0)


def name_of(attempt: int) -> str:
    return f"timing/attempt-{attempt}.jsonl"


def encode(windows: list[Window]) -> bytes:
    return msgspec.json.Encoder().encode_lines(windows)


def append(folder: Path, attempt: int, window: Window) -> None:
    """Timing is not worth a run, so a disk that fails is left for the next save to report."""
    with contextlib.suppress(OSError):
        (path := folder / name_of(attempt)).parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(encode([window]))


def windows_in(content: bytes) -> list[Window]:
    """A line that is damaged or cut short is left out."""
    decoder, found = msgspec.json.Decoder(Window), []
    for line in content.splitlines():
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            found.append(decoder.decode(line))
    return found


def up_to(windows: list[Window], step: int) -> list[Window]:
    """Those of one attempt that end by `step`, and the part of any that reaches over it."""
    kept = [each for each in windows if each.step <= step]
    for each in (each for each in windows if each.step - each.steps < step < each.step):
        share = 1 - (each.step - step) / each.steps
        part = {
            "step": step,
            "steps": round(each.steps * share),
            "samples": round(each.samples * share),
            "seconds": {k: x if k == "start-up" else x * share for k, x in each.seconds.items()},
            "sums": {name: total * share for name, total in each.sums.items()},
        }
        kept.append(msgspec.structs.replace(each, **part))
    return kept
