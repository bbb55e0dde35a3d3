"""The `checkpoints` folder of a run: finding the newest, publishing and deleting."""

import contextlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from onward import files
from onward.checkpoints import manifest as manifests
from onward.checkpoints import retention, sharing
from onward.checkpoints.checkpoint import Checkpoint, file_name, final_name
from onward.checkpoints.manifest import FileEntry, Manifest
from onward.checkpoints.tensor_file import TensorFile
from onward.config.settings import spelt
from onward.errors import CheckpointError, DamageError

logger = logging.getLogger("onward")


class CheckpointFolder:
    """Only the process that holds the run's lock may publish or delete."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifests: dict[int, tuple[Any, Manifest | None]] = {}  # With each file's stamp.

    def path(self, step: int) -> Path:
        return self.folder / manifests.folder_name(step)

    def _hidden(self, step: int, suffix: str) -> Path:
        """Where a checkpoint lies while it is being written, replaced or removed."""
        return self.folder / f".{manifests.folder_name(step)}.{suffix}"

    def tidy(self) -> None:
        """Clear up after a writer that was killed."""
        for leftover in sorted(self.folder.glob(".step-*")):
            published = self.folder / leftover.stem[1:]
            if leftover.suffix == ".replaced" and not published.exists():
                leftover.rename(published)
            else:
                shutil.rmtree(leftover)

    def paths(self) -> list[Path]:
        """Those of the published checkpoints, from the oldest."""
        return list(map(self.path, manifests.steps_in(self.folder)))

    def go_back(
        self, to: Checkpoint | None, damaged: dict[Path, DamageError], *, set_aside: bool
    ) -> None:
        """Pass over the `damaged` checkpoints and, with `set_aside`, rename them.

        If there is none to go back to, that is an error and none is renamed.
        """
        if to is None and damaged:
            raise DamageError(
                f"Every checkpoint in {self.folder} is damaged:\n"
                + "".join(f"  {error}\n" for error in damaged.values())
                + f"Put back a copy of one, or start again with {spelt('fresh')}."
            )
        for path, damage in damaged.items():
            logger.warning("%s Going back to step %d.", damage, to and to.step)
            if set_aside:
                moved = path.rename(files.unused(path.with_name(f"damaged-{path.name}")))
                logger.warning("The damaged checkpoint is kept as %s.", moved)

    @contextlib.contextmanager
    def marked(self) -> Iterator[str]:
        """For a while, put a mark into the folder, by which other ranks can tell if they see it."""
        mark = self.folder / f".step-{uuid.uuid4().hex}.mark"
        with contextlib.suppress(OSError):  # The save itself reports a disk that has failed.
            mark.mkdir(parents=True)
        try:
            yield mark.name
        finally:
            shutil.rmtree(mark, ignore_errors=True)

    def has_mark(self, mark: str) -> bool:
        return os.path.isdir(self.folder / mark)

    def write(
        self, step: int, contents: dict[str, TensorFile], source: Checkpoint | None = None
    ) -> dict[str, FileEntry]:
        """Add files to the draft for `step`, and return their entries for the manifest.

        What the `source` already has is linked, and not written.
        """
        draft = self._hidden(step, "partial")
        draft.mkdir(parents=True, exist_ok=True)
        entries: dict[str, FileEntry] = {}
        for file, content in contents.items():
            shared = (
                sharing.link_unchanged(content, file, source, draft) if source else sharing.NOTHING
            )
            content.write(draft / file, shared=shared.extents)
            entries |= shared.entries
            files.sync(draft / file)
            entries[file] = FileEntry((draft / file).stat().st_size, content.checksum)
        return entries

    def publish(self, manifest: Manifest) -> Checkpoint:
        """Turn the draft into a checkpoint, with one rename."""
        step = manifest.step
        draft, final = self._hidden(step, "partial"), self.path(step)
        if absent := [file for file in manifest.files if not (draft / file).exists()]:
            raise CheckpointError(
                f"Rank 0 cannot see {absent[0]}. Shards need a disk that all ranks share."
            )
        files.write_text(draft / manifests.NAME, manifests.encode(manifest))
        if final.exists():
            final.rename(self._hidden(step, "replaced"))
        draft.rename(final)
        files.sync(self.folder)
        files.sync(self.folder.parent)
        shutil.rmtree(self._hidden(step, "replaced"), ignore_errors=True)
        return Checkpoint.open(final)

    def discard(self, step: int, error: OSError) -> CheckpointError:
        """Free the space of a draft that failed, and return the error to raise."""
        shutil.rmtree(self._hidden(step, "partial"), ignore_errors=True)
        return CheckpointError(
            f"The checkpoint of step {step} could not be written to {self.folder}: {error}. The "
            "earlier ones are untouched. Make room or repair the disk, then run the same command."
        )

    def replace_manifest(self, manifest: Manifest) -> None:
        files.write_text(self.path(manifest.step) / manifests.NAME, manifests.encode(manifest))

    def add_final(
        self, checkpoint: Checkpoint, kinds: dict[str, str], contents: dict[str, TensorFile]
    ) -> Checkpoint:
        """Put the state from after the last step into a checkpoint, in place of any earlier one."""
        manifest, path = checkpoint.manifest, checkpoint.path
        earlier = {file_name(final_name(name)) for name in manifest.final or ()}
        checksums = {file: content.checksum for file, content in contents.items()}
        if checksums == {file: manifest.files[file].checksum for file in earlier}:
            return checkpoint
        kept = {file: entry for file, entry in manifest.files.items() if file not in earlier}
        if earlier:  # The manifest never names a file that is being replaced.
            self.replace_manifest(
                msgspec.structs.replace(manifest, files=kept, final=msgspec.UNSET)
            )
            self.remove_files(manifest.step, list(earlier))
        entries = self.write(manifest.step, contents)
        for file in entries:
            (self._hidden(manifest.step, "partial") / file).rename(path / file)
        self._hidden(manifest.step, "partial").rmdir()
        self.replace_manifest(msgspec.structs.replace(manifest, files=kept | entries, final=kinds))
        return Checkpoint.open(path)

    def remove_files(self, step: int, names: list[str]) -> None:
        """Delete files that the checkpoint's manifest no longer names."""
        for name in names:
            (self.path(step) / name).unlink(missing_ok=True)

    def _published(self) -> dict[int, Manifest | None]:
        """Each checkpoint's manifest, or None if that is damaged. Each is read only once."""
        known, self._manifests = self._manifests, {}
        for step in manifests.steps_in(self.folder):
            try:
                status = (self.path(step) / manifests.NAME).stat()
                stamp = status.st_ino, status.st_mtime_ns, status.st_size
                is_known = step in known and known[step][0] == stamp
                self._manifests[step] = (
                    known[step] if is_known else (stamp, manifests.read(self.path(step)))
                )
            except (OSError, CheckpointError):
                self._manifests[step] = None, None
        return {step: manifest for step, (_, manifest) in self._manifests.items()}

    def source_for(self, new: Manifest, keep: int) -> Checkpoint | None:
        """The checkpoint whose files a `new` one may share."""
        published = self._published()
        whole = [Checkpoint(self.path(step), each) for step, each in published.items() if each]
        going = retention.expired(published, keep, new) | {new.step}
        staying = [each for each in whole if each.step not in going]
        return sharing.source_for(whole, staying[-1] if staying else None)

    def rotate(self, keep: int, latest: Manifest) -> None:
        """Delete all checkpoints but the last `keep` and those that the `latest` needs."""
        for step in retention.expired(self._published(), keep, latest):
            # The rename comes first, so that a kill leaves no half checkpoint under a real name.
            shutil.rmtree(self.path(step).rename(self._hidden(step, "removed")), ignore_errors=True)
