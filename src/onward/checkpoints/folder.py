"""The `checkpoints` folder of a run: publishing, verifying and rotating."""

import dataclasses
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onward import files
from onward.checkpoints import manifest as manifests
from onward.checkpoints.manifest import Manifest
from onward.checkpoints.tensor_file import TensorFile
from onward.errors import CheckpointError, DamageError

logger = logging.getLogger("onward")


def file_name(name: str, rank: int = 0) -> str:
    """Rank 0's file holds for all ranks that have none of their own."""
    return f"{name}.rank-{rank}.safetensors" if rank else f"{name}.safetensors"


@dataclasses.dataclass
class Checkpoint:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return cls(path, manifests.read(path))

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each tracked object, by its name."""
        return dict(self.manifest["objects"])

    def is_here(self) -> bool:
        """Whether this machine sees it too."""
        try:
            return manifests.read(self.path) == self.manifest
        except DamageError:
            return False

    def has_own_files(self, name: str) -> bool:
        """Whether any rank but 0 has a file for an object."""
        return any(file.startswith(f"{name}.rank-") for file in self.manifest["files"])

    def file_of(self, name: str, rank: int = 0) -> str:
        own = file_name(name, rank)
        return own if own in self.manifest["files"] else file_name(name)

    def checksum(self, name: str, rank: int = 0) -> str:
        return str(self.manifest["files"][self.file_of(name, rank)]["checksum"])

    def read(self, file: str, *, verify: bool = True) -> TensorFile:
        path, expected = self.path / file, self.manifest["files"][file]
        if not path.is_file() or path.is_symlink():
            raise DamageError(f"{path} is {'a link' if path.is_symlink() else 'missing'}.")
        if (size := path.stat().st_size) != expected["bytes"]:
            raise DamageError(f"{path} is damaged: it has {size} bytes, not {expected['bytes']}.")
        record = TensorFile.read(path, verify=verify)
        if record.checksum != expected["checksum"]:
            raise DamageError(f"{path} is not the file that was saved: its checksum differs.")
        return record

    def records(self, name: str, rank: int = 0, *, verify: bool = True) -> list[TensorFile]:
        """What one rank needs of an object: one record, or all ranks' if it is sharded."""
        own = self.file_of(name, rank)
        first = self.read(own, verify=verify)
        others = {self.file_of(name, other) for other in range(self.manifest["ranks"])} - {own}
        return [first, *(self.read(f, verify=verify) for f in sorted(others) if first.is_sharded)]

    def verify(self) -> None:
        for file in self.manifest["files"]:
            self.read(file)


class CheckpointFolder:
    """Only the holder of the run's lock may change it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / manifests.folder_name(step)

    def _aside(self, step: int, why: str) -> Path:
        return self.folder / f".{manifests.folder_name(step)}.{why}"

    def tidy(self) -> None:
        """Clear up after a writer that was killed."""
        for leftover in sorted(self.folder.glob(".step-*")):
            published = self.folder / leftover.stem[1:]
            if leftover.suffix == ".replaced" and not published.exists():
                leftover.rename(published)
            else:
                shutil.rmtree(leftover)

    def newest_whole(self, *, set_aside: bool) -> Checkpoint | None:
        """The checkpoint to go on from. If there are only damaged ones, nothing is moved."""
        damaged: dict[Path, DamageError] = {}
        for step in reversed(manifests.steps_in(self.folder)):
            try:
                checkpoint = Checkpoint.open(self.path(step))
                checkpoint.verify()
            except DamageError as error:
                damaged[self.path(step)] = error
                continue
            for path, damage in damaged.items():
                logger.warning("%s Going back to step %d.", damage, step)
                if set_aside:
                    moved = path.rename(files.unused(path.with_name(f"damaged-{path.name}")))
                    logger.warning("The damaged checkpoint is kept as %s.", moved)
            return checkpoint
        if damaged:
            raise DamageError(
                f"Every checkpoint in {self.folder} is damaged:\n"
                + "".join(f"  {error}\n" for error in damaged.values())
                + "Put back a copy of one, or start again with --fresh."
            )
        return None

    def write(self, step: int, records: dict[str, TensorFile]) -> dict[str, Any]:
        """Write files of the draft for `step`, and give their entries for the manifest."""
        draft = self._aside(step, "partial")
        draft.mkdir(parents=True, exist_ok=True)
        entries = {}
        for file, record in records.items():
            record.write(draft / file)
            files.sync(draft / file)
            entries[file] = {"bytes": (draft / file).stat().st_size, "checksum": record.checksum}
        return entries

    def publish(self, manifest: Manifest) -> Checkpoint:
        """Make the draft a checkpoint, in one step."""
        step = manifest["step"]
        draft, final = self._aside(step, "partial"), self.path(step)
        if absent := [file for file in manifest["files"] if not (draft / file).exists()]:
            raise CheckpointError(
                f"Rank 0 cannot see {absent[0]}. Shards need a disk that all ranks share."
            )
        files.write_text(draft / manifests.NAME, manifests.encode(manifest))
        if final.exists():
            final.rename(self._aside(step, "replaced"))
        draft.rename(final)
        files.sync(self.folder)
        files.sync(self.folder.parent)
        shutil.rmtree(self._aside(step, "replaced"), ignore_errors=True)
        return Checkpoint.open(final)

    def discard(self, step: int, error: OSError) -> CheckpointError:
        """Free the space of a draft that failed, and give the error to raise."""
        shutil.rmtree(self._aside(step, "partial"), ignore_errors=True)
        return CheckpointError(
            f"The checkpoint of step {step} could not be written to {self.folder}: {error}. The "
            "earlier ones are untouched. Make room or mend the disk, then run the same command."
        )

    def amend(self, step: int, **fields: Any) -> None:
        path = self.path(step)
        files.write_text(
            path / manifests.NAME, manifests.encode({**manifests.read(path), **fields})
        )

    def rotate(self, keep: int, spare: Iterable[int]) -> None:
        for step in set(manifests.steps_in(self.folder)[:-keep]).difference(spare):
            # Renamed first, so that a kill leaves no half of a checkpoint under a real name.
            shutil.rmtree(self.path(step).rename(self._aside(step, "removed")), ignore_errors=True)
