"""`run.json`: what a run is, how it stands, and each attempt at it."""

import dataclasses
import datetime
import json
import threading
import uuid
from pathlib import Path
from typing import Any

from onward import files
from onward.errors import OnwardError
from onward.rundir.identity import Identity

FORMAT = 1
NAME = "run.json"
STOP_FILE = "stop"  # `onward stop` makes it.


def now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")


def decode(content: bytes, source: object) -> dict[str, Any]:
    try:
        entries: dict[str, Any] = json.loads(content)
        if entries["format"] > FORMAT:
            raise OnwardError(
                f"{source} has format {entries['format']}. Upgrade onward to read it."
            )
        Identity(**entries["identity"])
        for name in ("id", "status", "code", "attempts"):
            entries[name]
    except (ValueError, KeyError, TypeError):
        raise OnwardError(
            f"{source} is damaged. Put back a copy, or start again with --fresh."
        ) from None
    return entries


class Journal:
    def __init__(self, folder: Path, entries: dict[str, Any]) -> None:
        self.folder, self.entries = folder, entries
        self._lock = threading.RLock()

    @classmethod
    def read(cls, folder: Path) -> "Journal | None":
        try:
            return cls(folder, decode((folder / NAME).read_bytes(), folder / NAME))
        except (FileNotFoundError, NotADirectoryError):
            return None

    @classmethod
    def new(cls, folder: Path, identity: Identity) -> "Journal":
        entries = {"format": FORMAT, "id": uuid.uuid4().hex, "status": "running", "reason": None}
        more = {"step": 0, "steps": None, "identity": dataclasses.asdict(identity), "weights": None}
        return cls(
            folder,
            {
                **entries,
                **more,
                "best": None,
                "latest": {},
                "references": [],
                "code": {},
                "attempts": [],
            },
        )

    @property
    def identity(self) -> Identity:
        return Identity(**self.entries["identity"])

    @property
    def attempts(self) -> list[dict[str, Any]]:
        attempts: list[dict[str, Any]] = self.entries["attempts"]
        return attempts

    def update(self, **entries: Any) -> None:
        with self._lock:
            self.entries.update(entries)
            files.write_text(self.folder / NAME, json.dumps(self.entries, indent=1) + "\n")

    def begin(self, attempt: dict[str, Any]) -> None:
        if self.attempts and self.attempts[-1]["status"] == "running":
            self.attempts[-1].update(status="crashed", reason="killed")
        self.attempts.append({"started": now(), "status": "running", "reason": None, **attempt})
        self.update(status="running", reason=None)

    def end(self, status: str, reason: str | None, step: int) -> None:
        with self._lock:
            self.attempts[-1].update(ended=now(), status=status, reason=reason, to_step=step)
            self.update(status=status, reason=reason, step=step)


def continuation(command: list[str]) -> list[str]:
    """A command without the flags that would keep it from going on."""
    pairs = zip(["", *command], command, strict=False)
    one_off = ("--fresh", "--stop-at", "--stop_at", "onward.fresh", "onward.stop_at")
    return [
        w
        for before, w in pairs
        if w.partition("=")[0] not in one_off and before not in one_off[1:3]
    ]
