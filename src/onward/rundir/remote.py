"""A run folder as it lies in a mirror, and getting it back from there."""

import itertools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward import files
from onward.checkpoints import manifest as manifests
from onward.checkpoints.manifest import Manifest
from onward.errors import DamageError, OnwardError
from onward.rundir import metadata as journals
from onward.storage import PARTS, GrowingFile, Location

METRICS = "metrics.jsonl"


def grows(name: str) -> bool:
    """Whether a file of a run is only ever appended to."""
    return name in ("log.txt", METRICS) or bool(
        re.fullmatch(r"logs/rank-\d+\.txt|tensorboard/events[^/]*", name)
    )


class RemoteRun:
    """A checkpoint counts once its manifest is there, and by then so are its metrics."""

    def __init__(self, place: Location) -> None:
        self.place = place

    def journal(self) -> dict[str, Any] | None:
        try:
            return journals.decode(
                (self.place / journals.NAME).read(), f"The mirror's {journals.NAME}"
            )
        except FileNotFoundError:
            return None

    def checkpoint(self, step: int) -> Location:
        return self.place / "checkpoints" / manifests.folder_name(step)

    def steps(self) -> list[int]:
        """Of all checkpoints there, whole or not."""
        found = map(manifests.step_of, (self.place / "checkpoints").folders())
        return sorted(step for step in found if step is not None)

    def manifest(self, step: int) -> Manifest | None:
        try:
            return manifests.decode((self.checkpoint(step) / manifests.NAME).read(), f"step {step}")
        except (FileNotFoundError, DamageError):
            return None

    def fetch_checkpoint(
        self, step: int, folder: Path, wanted: Callable[[str], bool] = bool
    ) -> None:
        """If its manifest is there. A damaged one comes too, so that it is reported as such."""
        names = self.checkpoint(step).files()
        if manifests.NAME not in names:
            return
        final = folder / "checkpoints" / manifests.folder_name(step)
        draft = final.with_name(f".{final.name}.partial")
        for name in names:
            if name == manifests.NAME or (manifests.is_file_name(name) and wanted(name)):
                (self.checkpoint(step) / name).download(draft / name)
        shutil.rmtree(final, ignore_errors=True)
        draft.rename(final)

    def fetch(self, folder: Path) -> None:
        """Make `folder` the run as the mirror has it. Its journal is replaced last."""
        stored = self.place.files()
        for name in {name.partition(f"{PARTS}/")[0] for name in stored}:
            parts = name.split("/")
            if parts[0] in ("checkpoints", journals.NAME) or any(
                p[:1] in ("", ".") or "\\" in p for p in parts
            ):
                continue
            if not grows(name):
                (self.place / name).download(folder / name)
                continue
            there, path = GrowingFile(self.place / name), folder / name
            # A longer one here goes with a checkpoint that never reached the mirror.
            if not path.exists() or path.stat().st_size <= there.size():
                path.parent.mkdir(parents=True, exist_ok=True)
                with files.replacing(path) as draft:
                    draft.write_bytes(there.read())
        local = manifests.steps_in(folder / "checkpoints")
        for step in self.steps():
            if step not in local:
                self.fetch_checkpoint(step, folder)
        # The mirror's journal may be ahead of the checkpoints that got there.
        reached = max(manifests.steps_in(folder / "checkpoints"), default=0)
        journals.Journal(folder, self.journal() or {}).update(step=reached)

    def set_aside(self) -> None:
        """Copy, then remove, as a store has no rename."""
        names = sorted(self.place.files(), key=lambda name: name == journals.NAME)
        others = (self.place.beside(f".old-{number}") for number in itertools.count(1))
        aside = next(other for other in others if not other.files())
        for name in names:
            (self.place / name).copy_to(aside / name)
        # Manifests first, so that an interruption leaves no checkpoint that looks whole.
        for name in sorted(names, key=lambda name: not name.endswith(manifests.NAME)):
            (self.place / name).remove()


def unreachable(error: Exception) -> OnwardError:
    return OnwardError(
        f"The mirror cannot be read ({type(error).__name__}: {error}). It may hold this run, so "
        "starting anew could overwrite it. Try again, or leave `mirror` out."
    )
