"""A run folder as it lies in a mirror, and getting it back from there."""

import contextlib
import functools
import itertools
import os
import re
import shutil
from pathlib import Path

import xxhash

from onward import files
from onward.checkpoints import manifest as manifests
from onward.checkpoints.manifest import Manifest
from onward.errors import DamageError, OnwardError
from onward.rundir import metadata as run_metadata
from onward.rundir import sent_files
from onward.rundir.metadata import RunMetadata
from onward.storage import PARTS, GrowingFile, Location, common_length, is_url

METRICS = "metrics.jsonl"


def rewound_metrics(branch: int) -> str:
    """The file with the rows that a rewind has set aside. Branches are numbered from 1."""
    return f"rewound/metrics-{branch}.jsonl"


def grows(name: str) -> bool:
    """Whether a file of a run is only ever appended to."""
    numbered = r"logs/rank-\d+\.txt|digests/attempt-\d+\.bin|timing/attempt-\d+\.jsonl"
    return name in ("log.txt", METRICS) or bool(
        re.fullmatch(f"{numbered}|tensorboard/events[^/]*", name)
    )


class RemoteRun:
    """A checkpoint counts once its manifest is in the mirror. Its metrics are sent before that."""

    def __init__(self, url: str | Path) -> None:
        self.url = url

    @classmethod
    def under(cls, mirror: str | Path, folder: Path) -> "RemoteRun":
        """The copy of a run's folder. A path is made absolute, since the script may `chdir`."""
        root = str(mirror).rstrip("/") if is_url(mirror) else Path(mirror).expanduser().absolute()
        return cls(f"{root}/{folder.absolute().name}")

    @functools.cached_property
    def location(self) -> Location:
        """Opening it may connect, and so fail in an outage."""
        return Location(self.url)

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
            raise FileNotFoundError(f"a live run has just removed step {step}")
        final = folder / "checkpoints" / manifests.folder_name(step)
        draft = final.with_name(f".{final.name}.partial")
        for name in names:
            if name == manifests.NAME or manifests.is_file_name(name):
                (self.checkpoint(step) / name).download(draft / name)
        shutil.rmtree(final, ignore_errors=True)
        draft.rename(final)

    def latest(self) -> Manifest | None:
        return next(filter(None, map(self.manifest, reversed(self.steps()))), None)

    def fetch(self, folder: Path) -> None:
        """Make `folder`, which is empty or an ancestor, the run as the mirror has it.

        The checkpoints are listed first, so that a live run's are never ahead of the metrics that
        arrive here. `run.json` is replaced last.
        """
        metadata = self.metadata()
        whole = {step: manifest for step in self.steps() if (manifest := self.manifest(step))}
        names = {name.partition(f"{PARTS}/")[0] for name in self.location.files()}
        checksums = sent_files.checksums_in(self.location)
        for name in filter(_is_ordinary_file, names):
            if grows(name):
                self._fetch_growing(name, folder)
            elif not _has_content(folder / name, checksums.get(name)):
                _keep_if_edited(folder, name)
                (self.location / name).download(folder / name)
        # Those of attempts that the mirror never saw.
        for path in (*folder.glob("digests/*"), *folder.glob("timing/attempt-*.jsonl")):
            if path.relative_to(folder).as_posix() not in names:
                path.unlink()
        for step, manifest in whole.items():  # From the oldest, which a live run removes first.
            if manifest != local_manifest(folder, step):
                self.fetch_checkpoint(step, folder)
        if metadata is not None:  # It may be ahead of the checkpoints that got to the mirror.
            run_metadata.write(folder, metadata.replace(step=max(whole, default=0)))

    def _fetch_growing(self, name: str, folder: Path) -> None:
        path, content = folder / name, GrowingFile(self.location / name).read()
        if path.exists() and not content.startswith(local := path.read_bytes()):
            keep_superseded(folder, name, local[common_length(local, content) :])
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as draft:
            draft.write_bytes(content)

    def set_aside(self) -> Location | None:
        """Move the run, if there is one, to `NAME.old-N`."""
        if not self.location.files():
            return None
        others = (self.location.beside(f".old-{number}") for number in itertools.count(1))
        aside = next(other for other in others if not other.files())
        self.location.move_to(aside, _rank_in_a_move)
        return aside


def _rank_in_a_move(name: str) -> int:
    """A move that is cut short leaves `run.json`, and no checkpoint that only looks whole."""
    return 0 if name == run_metadata.NAME else 2 if name.endswith(manifests.NAME) else 1


def _is_ordinary_file(name: str) -> bool:
    parts = name.split("/")
    is_hidden = any(part[:1] in ("", ".") or "\\" in part for part in parts)
    return not is_hidden and parts[0] not in ("checkpoints", run_metadata.NAME)


def _has_content(path: Path, checksum: str | None) -> bool:
    return checksum is not None and path.is_file() and sent_files.checksum(path) == checksum


def _keep_if_edited(folder: Path, name: str) -> None:
    """A file that was changed after the folder's last attempt is in no mirror."""
    with contextlib.suppress(FileNotFoundError):
        if (folder / name).stat().st_mtime > (folder / run_metadata.NAME).stat().st_mtime:
            (kept := folder / "superseded" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(files.unused(kept))


def local_manifest(folder: Path, step: int) -> Manifest | None:
    try:
        return manifests.read(folder / "checkpoints" / manifests.folder_name(step))
    except DamageError:
        return None


def keep_superseded(folder: Path, name: str, lines: bytes) -> None:
    """Keep the end of a log, which is about to give way to that of the run's other copy."""
    if lines and name.endswith(".txt"):
        (folder / "superseded").mkdir(exist_ok=True)
        kept = f"{Path(name).stem}-{xxhash.xxh32_hexdigest(lines)}.txt"
        (folder / "superseded" / kept).write_bytes(lines)


def is_mirror(folder: Path) -> bool:
    """Whether a folder is a mirror's copy. One of format 1 is known by its files in parts."""
    marks = (sent_files.CHECKSUMS, METRICS + PARTS, f"log.txt{PARTS}")
    return any(os.path.exists(os.path.join(folder, mark)) for mark in marks)


def join_parts(folder: Path) -> None:
    """Make a mirror's folder, or a download of one, an ordinary run that can be continued."""
    for parts in [*folder.glob(f"*{PARTS}"), *folder.glob(f"*/*{PARTS}")]:
        if grows(name := parts.relative_to(folder).as_posix().removesuffix(PARTS)):
            GrowingFile(Location(folder / name)).join_parts()
    (folder / sent_files.CHECKSUMS).unlink(missing_ok=True)


def unreachable(error: Exception) -> OnwardError:
    return OnwardError(
        f"The mirror cannot be read ({type(error).__name__}: {error}). It may hold this run, so "
        "starting anew could overwrite it. Try again, or leave `mirror` out."
    )
