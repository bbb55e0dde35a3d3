"""A run folder as it lies in a mirror, and getting it back from there."""

import itertools
import re
import shutil
from pathlib import Path

from onward import files
from onward.checkpoints import manifest as manifests
from onward.checkpoints.manifest import Manifest
from onward.errors import DamageError, OnwardError
from onward.rundir import metadata as run_metadata
from onward.rundir.metadata import RunMetadata
from onward.storage import PARTS, GrowingFile, Location

METRICS = "metrics.jsonl"


def grows(name: str) -> bool:
    """Whether a file of a run is only ever appended to."""
    return name in ("log.txt", METRICS) or bool(
        re.fullmatch(r"logs/rank-\d+\.txt|digests/attempt-\d+\.bin|tensorboard/events[^/]*", name)
    )


class RemoteRun:
    """A checkpoint counts once its manifest is in the mirror. Its metrics are sent before that."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def metadata(self) -> RunMetadata | None:
        try:
            return run_metadata.decode(
                (self.location / run_metadata.NAME).read(), f"The mirror's {run_metadata.NAME}"
            )
        except FileNotFoundError:
            return None

    def checkpoint(self, step: int) -> Location:
        return self.location / "checkpoints" / manifests.folder_name(step)

    def steps(self) -> list[int]:
        """The steps of all checkpoints in the mirror, also of those that are only partly there."""
        found = map(manifests.step_of, (self.location / "checkpoints").folders())
        return sorted(step for step in found if step is not None)

    def manifest(self, step: int) -> Manifest | None:
        try:
            return manifests.decode((self.checkpoint(step) / manifests.NAME).read(), f"step {step}")
        except (FileNotFoundError, DamageError):
            return None

    def fetch_checkpoint(self, step: int, folder: Path) -> None:
        """Download a checkpoint that has a manifest. Any damage is reported when it is opened."""
        names = self.checkpoint(step).files()
        if manifests.NAME not in names:
            return
        final = folder / "checkpoints" / manifests.folder_name(step)
        draft = final.with_name(f".{final.name}.partial")
        for name in names:
            if name == manifests.NAME or manifests.is_file_name(name):
                (self.checkpoint(step) / name).download(draft / name)
        shutil.rmtree(final, ignore_errors=True)
        draft.rename(final)

    def fetch(self, folder: Path) -> None:
        """Make `folder` the run as the mirror has it. `run.json` is replaced last."""
        stored = self.location.files()
        for name in {name.partition(f"{PARTS}/")[0] for name in stored}:
            parts = name.split("/")
            if parts[0] in ("checkpoints", run_metadata.NAME) or any(
                p[:1] in ("", ".") or "\\" in p for p in parts
            ):
                continue
            if not grows(name):
                (self.location / name).download(folder / name)
                continue
            remote, path = GrowingFile(self.location / name), folder / name
            # A longer local file goes with a checkpoint that never reached the mirror.
            if not path.exists() or path.stat().st_size <= remote.size():
                path.parent.mkdir(parents=True, exist_ok=True)
                with files.replacing(path) as draft:
                    draft.write_bytes(remote.read())
        local = manifests.steps_in(folder / "checkpoints")
        for step in self.steps():
            if step not in local:
                self.fetch_checkpoint(step, folder)
        # The mirror's `run.json` may be ahead of the checkpoints that got there.
        reached = max(manifests.steps_in(folder / "checkpoints"), default=0)
        if metadata := self.metadata():
            run_metadata.write(folder, metadata.replace(step=reached))

    def set_aside(self) -> None:
        """Move the run to `NAME.old-N`, by copying and removing, since S3 has no rename."""
        names = sorted(self.location.files(), key=lambda name: name == run_metadata.NAME)
        others = (self.location.beside(f".old-{number}") for number in itertools.count(1))
        aside = next(other for other in others if not other.files())
        for name in names:
            (self.location / name).copy_to(aside / name)
        # Manifests first, so that an interruption leaves no checkpoint that looks whole.
        for name in sorted(names, key=lambda name: not name.endswith(manifests.NAME)):
            (self.location / name).remove()


def unreachable(error: Exception) -> OnwardError:
    return OnwardError(
        f"The mirror cannot be read ({type(error).__name__}: {error}). It may hold this run, so "
        "starting anew could overwrite it. Try again, or leave `mirror` out."
    )
