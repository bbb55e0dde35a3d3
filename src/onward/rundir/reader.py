"""`RunReader`: the files of a run, on a disk or in a mirror, for `open_run` and the commands."""

import glob
import os
import posixpath
from pathlib import Path

from onward.checkpoints import manifest
from onward.checkpoints.manifest import Manifest
from onward.errors import OnwardError, nearest
from onward.metrics.rows import Row, decode_rows
from onward.rundir import lock, remote
from onward.rundir import metadata as run_metadata
from onward.rundir.metadata import RunMetadata, Status
from onward.storage import PARTS, GrowingFile, is_url


class RunReader:
    """It changes nothing and takes no lock. Each method reads the files again."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.dir: Path | str = (
            str(source).rstrip("/") if is_url(source) else Path(source).expanduser()
        )
        is_mirror = isinstance(self.dir, str) or remote.is_mirror(self.dir)
        self._remote = remote.RemoteRun(self.dir) if is_mirror else None
        self.name = posixpath.basename(os.path.abspath(self.dir))
        self.metadata = self.read_metadata()  # As it was when the run was opened.

    def read_metadata(self) -> RunMetadata:
        folder = Path(self.dir)
        if metadata := self._remote.metadata() if self._remote else run_metadata.read(folder):
            return metadata
        beside = () if self._remote else folder.parent.glob(f"*/{run_metadata.NAME}")
        in_runs = Path("runs").glob(glob.escape(folder.name) or "-")
        hint = nearest(folder, [*(path.parent for path in beside), *in_runs])
        raise OnwardError(f"There is no run in {self.dir}.{hint}")

    @property
    def status(self) -> Status:
        return self.status_in(self.read_metadata())

    def status_in(self, metadata: RunMetadata) -> Status:
        """A run that says "running" while no job holds its lock was killed."""
        if metadata.status == "running" and not self._remote and not lock.is_held(Path(self.dir)):
            return "crashed"
        return metadata.status

    @property
    def metrics(self) -> list[Row]:
        return decode_rows(self.read(remote.METRICS), f"{self.dir}/{remote.METRICS}")

    @property
    def checkpoints(self) -> list[int]:
        if self._remote is not None:
            return [step for step in self._remote.steps() if self._remote.manifest(step)]
        return manifest.steps_in(Path(self.dir, "checkpoints"))

    def manifest(self, step: int) -> Manifest | None:
        """None if the step has no checkpoint, or its manifest is damaged."""
        if self._remote is not None:
            return self._remote.manifest(step)
        return remote.local_manifest(Path(self.dir), step)

    def read(self, name: str, start: int = 0) -> bytes:
        """A file from byte `start`, counted from the end if negative. A missing file is empty."""
        if self._remote is not None:
            return GrowingFile(self._remote.location / name).read(start)
        try:
            with open(os.path.join(self.dir, name), "rb") as file:
                file.seek(start if start >= 0 else max(0, os.fstat(file.fileno()).st_size + start))
                return file.read()
        except FileNotFoundError:
            return b""

    def files(self, folder: str) -> list[str]:
        """The names of the files under one of the run's folders, as `read` takes them."""
        if self._remote is not None:
            stored = (self._remote.location / folder).files()
            shown = (name for name in stored if not posixpath.basename(name).startswith("."))
            names = {name.partition(f"{PARTS}/")[0] for name in shown}
        else:
            root = Path(self.dir, folder)
            found = (p for p in root.rglob("[!.]*") if p.is_file() and not p.is_symlink())
            names = {path.relative_to(root).as_posix() for path in found}
        return sorted(f"{folder}/{name}" for name in names)
