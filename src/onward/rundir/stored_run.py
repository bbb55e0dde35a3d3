"""`open_run`: reading a run, live or finished, here or in a mirror."""

import functools
import glob
import os
import posixpath
from pathlib import Path
from typing import Any

from onward.checkpoints import manifest
from onward.config.frozen import Config
from onward.config.references import resolve
from onward.config.stored import stored_config
from onward.errors import CheckpointError, DamageError, OnwardError, listed, nearest
from onward.metrics.rows import Row, decode_rows
from onward.rundir import lock, remote
from onward.rundir.metadata import Journal
from onward.storage import PARTS, GrowingFile, Location, is_url


class StoredRun:
    """A run's folder, read-only. `metrics`, `status` and `checkpoints` are read anew each time."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        self.dir: Path | str = str(place).rstrip("/") if is_url(place) else Path(place).expanduser()
        self._remote = remote.RemoteRun(Location(self.dir)) if isinstance(self.dir, str) else None
        self.name = posixpath.basename(os.path.abspath(self.dir))
        self.opened_with = self.journal()

    def journal(self) -> dict[str, Any]:
        """The content of `run.json`."""
        folder = Path(self.dir)
        entries = (
            self._remote.journal()
            if self._remote
            else getattr(Journal.read(folder), "entries", None)
        )
        if entries is None:
            others = (
                () if self._remote else (path.parent for path in folder.parent.glob("*/run.json"))
            )
            hint = nearest(folder, [*others, *Path("runs").glob(glob.escape(folder.name) or "-")])
            raise OnwardError(f"There is no run in {self.dir}.{hint}")
        return dict(entries)

    @functools.cached_property
    def config(self) -> Config:
        """As it ran. A secret is `???`, or its reference if that variable is not set here."""
        return Config(resolve(stored_config(self.dir), strict=False))

    @property
    def status(self) -> str:
        """`running`, `paused`, `crashed`, `finished` or `evaluated`."""
        return self.status_in(self.journal())

    def status_in(self, journal: dict[str, Any]) -> str:
        """A job that was killed could not write that down."""
        dead = (
            journal["status"] == "running" and not self._remote and not lock.is_held(Path(self.dir))
        )
        return "crashed" if dead else str(journal["status"])

    @property
    def metrics(self) -> list[Row]:
        """The rows of `metrics.jsonl`, such as `{"step": 120, "loss": 0.31}`."""
        return decode_rows(self.read(remote.METRICS), f"{self.dir}/{remote.METRICS}")

    def read(self, name: str, start: int = 0) -> bytes:
        """A file of the run from byte `start`, from the end if negative. Empty if absent."""
        if self._remote is not None:
            return GrowingFile(self._remote.place / name).read()[start:]
        try:
            with open(os.path.join(self.dir, name), "rb") as file:
                file.seek(start if start >= 0 else max(0, os.fstat(file.fileno()).st_size + start))
                return file.read()
        except FileNotFoundError:
            return b""

    def files(self, folder: str) -> list[str]:
        """The names of the files under one of the run's folders, for `read`."""
        if self._remote is not None:
            names = {
                name.partition(f"{PARTS}/")[0] for name in (self._remote.place / folder).files()
            }
        else:
            root = Path(self.dir, folder)
            found = (
                path for path in root.rglob("[!.]*") if path.is_file() and not path.is_symlink()
            )
            names = {path.relative_to(root).as_posix() for path in found}
        return sorted(f"{folder}/{name}" for name in names)

    @property
    def checkpoints(self) -> list[int]:
        """Their steps, from the oldest."""
        if self._remote is not None:
            return [step for step in self._remote.steps() if self._remote.manifest(step)]
        return manifest.steps_in(Path(self.dir, "checkpoints"))

    def load(self, *, step: int | str | None = None, **objects: Any) -> int:
        """Restore objects in place, by the names they were tracked under, and give their step.

        `step` is a number, `"best"` or `"last"`; by default the best if there is one, else the
        last.
        """
        from onward.checkpoints.tracked import Tracked
        from onward.rundir.sources import checkpoint_at

        while True:
            before = self.checkpoints
            try:
                with checkpoint_at(self.dir, step) as checkpoint:
                    if absent := [name for name in objects if name not in checkpoint.kinds]:
                        raise CheckpointError(
                            f"Step {checkpoint.step} has no {listed(absent)}. "
                            f"It has {listed(checkpoint.kinds)}."
                        )
                    records = {name: checkpoint.records(name) for name in objects}
                break
            except (DamageError, FileNotFoundError):
                if self.checkpoints == before:  # Else a live run rotated it away meanwhile.
                    raise
        for name, obj in objects.items():
            Tracked(name, obj).restore(records[name])
        return checkpoint.step


def open_run(dir: str | os.PathLike[str]) -> StoredRun:
    """Read a run's folder or its mirror's URL. It is safe beside a live run."""
    return StoredRun(dir)
