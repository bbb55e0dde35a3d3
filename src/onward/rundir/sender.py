"""`Sender`: one copy of a run to its mirror, in an order that any interruption leaves readable."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from onward.checkpoints import extents, retention
from onward.checkpoints import manifest as manifests
from onward.checkpoints.manifest import Manifest
from onward.errors import DamageError, OnwardError
from onward.rundir import ancestry
from onward.rundir import metadata as run_metadata
from onward.rundir.ancestry import Copy, Relation
from onward.rundir.metadata import RunMetadata
from onward.rundir.remote import METRICS, RemoteRun, grows, keep_superseded, local_manifest
from onward.rundir.sent_files import SentFiles
from onward.storage import GrowingFile

_BLOCK = 32 << 20


class NotOursError(OnwardError):
    """The mirror holds another job's work. Unlike after an outage, trying again cannot help."""


class Sender:
    """Only the mirror's thread uses it."""

    def __init__(
        self,
        folder: Path,
        remote: RemoteRun,
        metadata: RunMetadata,
        mirrored: RunMetadata | None,
        check_may_write: Callable[[], None],
    ) -> None:
        self._folder, self._remote, self._check_may_write = folder, remote, check_may_write
        self._metadata = metadata  # As this attempt began.
        self._is_compared = mirrored is not None  # Whether the mirror is known to be an ancestor.
        self._known = {
            a for each in (metadata, mirrored) if each for a in ancestry.attempts_of(each)
        }
        self._aligned: set[str] = set()  # The growing files whose copies begin as they do.
        self._has_failed = False
        # What is known of the mirror's content. After a failure it is read again.
        self._growing: dict[str, GrowingFile] = {}
        self._whole: SentFiles | None = None
        self._stored: dict[int, Manifest | None] | None = None

    def send(self, *, with_training: bool, is_last: bool) -> None:
        """`with_training` says that the local metrics and checkpoints are ready to be copied."""
        if self._has_failed:
            self._growing, self._whole, self._stored = {}, None, None
            self._remote = RemoteRun(self._remote.url)  # Its connection may have broken.
        self._has_failed = True
        self._claim()
        whole = self._whole = self._whole or SentFiles(self._folder, self._remote.location)
        for name in filter(grows, self._names()):
            if name != METRICS:
                self._send_growth(name)
        for name in self._names():
            if not grows(name):
                whole.send(name)
        whole.list_checksums(is_last=is_last)
        if with_training:
            self._claim()  # The files above may have taken long.
            self._send_training(is_last=is_last)
        self._claim()
        whole.send(run_metadata.NAME)  # Last, so that it never claims more than was sent.
        self._has_failed = False

    def _claim(self) -> None:
        """Object storage has no locks, so of two jobs the one that started last gets the mirror."""
        self._check_may_write()
        mirrored = self._remote.metadata()
        attempts = ancestry.attempts_of(mirrored) if mirrored else []
        if mirrored is not None and not self._known.issuperset(attempts):
            last = mirrored.attempts[-1]
            raise NotOursError(f"a job that started on {last.host} at {last.started} has it now")
        if ancestry.attempts_of(self._metadata)[-1] in attempts:
            return
        reached = latest.step if (latest := self._remote.latest()) else 0
        if mirrored is not None and not self._is_compared:
            local = Copy(self._metadata, self._metadata.attempts[-1].from_step)
            if ancestry.relation(local, Copy(mirrored, reached)) is not Relation.LOCAL_IS_AHEAD:
                raise NotOursError(f"it has step {reached}, which this folder did not go on from")
        # From here on, whatever is in the mirror may be this attempt's work.
        announced = run_metadata.encode(self._metadata.replace(step=reached))
        (self._remote.location / run_metadata.NAME).write(announced.encode())

    def _send_training(self, *, is_last: bool) -> None:
        # Listed before the metrics are sent, so that no manifest is ahead of them.
        steps = manifests.steps_in(self._folder / "checkpoints")
        local = {step: each for step in steps if (each := local_manifest(self._folder, step))}
        if self._stored is None:
            self._stored = {step: self._remote.manifest(step) for step in self._remote.steps()}
        # A run that fell back from a damaged checkpoint leaves the mirror's good copy alone.
        reached = max((step for step, each in self._stored.items() if each), default=0)
        if reached > max(local, default=0):
            return
        if (self._folder / METRICS).exists():
            self._send_growth(METRICS)
        # An interim checkpoint would soon be replaced, so only an attempt's last one is sent.
        sent = [x for x in local.values() if not x.is_interim or (is_last and x.step == max(local))]
        wanted = {x.step for x in sent}.union(*map(retention.needed_by, sent[-1:]))
        wanted |= {retention.start_of_epoch(x) or x.step for x in sent if x.kept}
        self._send_checkpoints({s: x for s, x in local.items() if s in wanted}, self._stored)

    def _path(self, step: int) -> Path:
        return self._folder / "checkpoints" / manifests.folder_name(step)

    def _names(self) -> list[str]:
        names = []
        for folder, folders, found in os.walk(self._folder):
            inside = Path(folder).relative_to(self._folder)
            folders[:] = [f for f in folders if f[0] != "." and (inside / f) != Path("checkpoints")]
            names += [(inside / name).as_posix() for name in found if name[0] != "."]
        return [name for name in names if name not in (run_metadata.NAME, run_metadata.STOP_FILE)]

    def _send_growth(self, name: str) -> None:
        target = self._growing.setdefault(name, GrowingFile(self._remote.location / name))
        if name not in self._aligned:
            # The mirror may have rows from after its last checkpoint, or a refused launch's log.
            common = target.length_in_common(self._folder / name)
            keep_superseded(self._folder, name, target.read(common))
            target.cut(common)
            self._aligned.add(name)
        with (self._folder / name).open("rb") as file:
            end = os.fstat(file.fileno()).st_size
            while (start := target.size()) < end:
                file.seek(start)
                if not (content := file.read(min(_BLOCK, end - start))):
                    break
                target.append(content)

    def _send_checkpoints(
        self, local: dict[int, Manifest], stored: dict[int, Manifest | None]
    ) -> None:
        # The newest matters most, but cannot be resumed without the checkpoints that it needs.
        needed = retention.needed_by(local[max(local)]) if local else set()
        for step in sorted(local, key=lambda step: (step not in needed, -step)):
            if stored.get(step) != local[step]:
                self._send_checkpoint(step, stored)
        whole = [manifest for _, manifest in sorted(stored.items()) if manifest]
        kept = {*local, *(retention.needed_by(whole[-1]) if whole else ())}
        for step in [s for s in stored if whole and s < whole[-1].step and s not in kept]:
            target = self._remote.checkpoint(step)
            for name in sorted(target.files(), key=lambda name: name != manifests.NAME):
                (target / name).remove()
            del stored[step]

    def _send_checkpoint(self, step: int, stored: dict[int, Manifest | None]) -> None:
        """Upload from hard links, so that rotation cannot delete the files during a slow upload."""
        held, target = (
            self._path(step).with_name(f".{manifests.folder_name(step)}.sending"),
            self._remote.checkpoint(step),
        )
        try:
            shutil.copytree(self._path(step), held, copy_function=_link, dirs_exist_ok=True)
            manifest = manifests.read(held)
        except (FileNotFoundError, shutil.Error, DamageError):
            shutil.rmtree(held, ignore_errors=True)
            if not self._path(step).exists():
                return
            raise
        try:
            old, stored[step] = stored.get(step), None
            there = old.files if old else {}
            changed = [name for name, entry in manifest.files.items() if there.get(name) != entry]
            if old is None or not there.keys().isdisjoint(changed):
                (target / manifests.NAME).remove()
            for name in changed:
                if not self._copy_in_mirror(name, manifest, stored):
                    (target / name).upload(held / name)
            self._claim()
            (target / manifests.NAME).upload(held / manifests.NAME)
            stored[step] = manifest
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _copy_in_mirror(self, name: str, new: Manifest, stored: dict[int, Manifest | None]) -> bool:
        """Copy a shared file from another of the mirror's checkpoints, if one has it."""
        for manifest in filter(None, stored.values()) if extents.is_shared(name) else ():
            for file, entry in manifest.files.items():
                is_original = extents.shared_name(manifest.step, entry.checksum, file) == name
                if entry == new.files[name] and (is_original or file == name):
                    source = self._remote.checkpoint(manifest.step) / file
                    return source.copy_to(self._remote.checkpoint(new.step) / name)
        return False


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:  # This file system has no hard links.
        shutil.copyfile(source, target)
