"""A stored run's past: which attempt took each step, and a copy of the run as it was then."""

import fnmatch
import os
import re
import shutil
from pathlib import Path

import numpy as np

from onward.backends.protocol import Array
from onward.checkpoints import manifest as manifests
from onward.checkpoints import retention
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.manifest import Manifest
from onward.cli.script_arguments import ScriptArguments
from onward.config import stored
from onward.errors import CheckpointError
from onward.run.checks import digests
from onward.run.checks.digests import STEP
from onward.rundir import timing
from onward.rundir.metadata import AttemptRecord, RunMetadata
from onward.rundir.reader import RunReader
from onward.rundir.remote import METRICS
from onward.rundir.sources import checkpoint_at


class Past:
    """Attempts are numbered from 1. Steps are counted from 1, as in the metrics."""

    def __init__(self, run: RunReader) -> None:
        self.run, self.attempts = run, run.metadata.attempts
        numbers = range(1, len(self.attempts) + 1)
        self._digests = {n: digests.rows_in(run.read(digests.name_of(n))) for n in numbers}
        self.arguments = ScriptArguments(run)
        self._trained = [n for n in numbers if self._has_trained(n)] or [1]

    def _has_trained(self, number: int) -> bool:
        """Format 1 has no digests, and an attempt that was killed has not recorded its end."""
        attempt, later = self.attempts[number - 1], self.attempts[number:]
        end = attempt.to_step
        end = end if end is not None else later[0].from_step if later else self.run.metadata.step
        return bool(len(self._digests[number])) or end > attempt.from_step

    def attempt_of(self, step: int) -> int:
        """The attempt that took this step last."""
        begun = (n for n in self._trained if self.attempts[n - 1].from_step < step)
        return max(begun, default=self._trained[0])

    def stretches(self, start: int, end: int) -> list[tuple[int, int]]:
        """The attempts that took the steps after `start` up to `end`, each with its last step."""
        ends = {each.from_step for each in self.attempts if start < each.from_step < end} | {end}
        return list({self.attempt_of(step): step for step in sorted(ends)}.items())

    def digests(self, start: int, end: int) -> Array:
        """The rows of the steps after `start` up to `end`, as far as they were recorded."""
        found = [digests.NO_ROWS]
        for number, last in self.stretches(start, end):
            rows = self._digests[number]
            found.append(rows[(rows[:, STEP] > start) & (rows[:, STEP] <= last)])
            start = last
        return np.concatenate(found)

    def last_step(self) -> int:
        tail = re.findall(rb'(?m)^\{"step":(\d+)', self.run.read(METRICS, -(1 << 20)))
        rows = self._digests[self._trained[-1]]
        return max([*self.run.checkpoints, *map(int, tail[-1:]), *rows[-1:, STEP].tolist(), 0])

    def config(self, number: int) -> dict[str, bytes]:
        """The config files that an attempt ran with, by their names in a run's folder."""
        found = {}
        for name in [stored.CONFIG, stored.PARSED][: 2 if self.attempts[number - 1].parsed else 1]:
            numbers = range(number, len(self.attempts))
            later = (f"code/{Path(name).stem}.until-attempt-{n}.yaml" for n in numbers)
            found[name] = next(filter(None, map(self.run.read, later)), self.run.read(name))
        return found

    def use_config(self, number: int, folder: Path, metadata: RunMetadata) -> RunMetadata:
        """Put an attempt's config into `folder`, and return the metadata that goes with it."""
        for name, content in (files := self.config(number)).items():
            write(folder / name, content)
        is_latest = files[stored.CONFIG] == self.run.read(stored.CONFIG)
        references = self.run.metadata.references if is_latest else []
        return metadata.replace(parsed=self.attempts[number - 1].parsed, references=references)

    def file_lists(self) -> list[str]:
        """Those of the run's `Shards`. The script may keep data of its own beside them."""
        return fnmatch.filter(self.run.files("data"), "data/files-*.json")

    def copy_start(self, folder: Path, step: int) -> Manifest | None:
        """Copy the last checkpoint up to `step` that can be resumed, with all that it needs.

        Returns its manifest, or None if the run has to begin again.
        """
        for name in self.file_lists():
            write(folder / name, self.run.read(name))
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        kept = self.run.checkpoints
        for start in reversed([each for each in kept if each <= step]):
            if (manifest := self.run.manifest(start)) is None:
                continue
            needed = retention.needed_by(manifest) - {start}
            is_first_epoch = manifest.loops[-1].is_within_first_epoch
            if not is_first_epoch and retention.start_of_epoch(manifest) not in (None, *kept):
                continue
            if all(self.copy_checkpoint(folder, n) for n in (*needed.intersection(kept), start)):
                write(folder / METRICS, self.run.read(METRICS)[: manifest.metrics.size])
                return manifest
            for path in list((folder / "checkpoints").iterdir()):
                shutil.rmtree(path)
        return None

    def copy_checkpoint(self, folder: Path, step: int) -> bool:
        """Return False if it is damaged, or if a live run has just deleted it."""
        try:
            with checkpoint_at(self.run.dir, step) as checkpoint:
                checkpoint.verify()
                link_checkpoint(checkpoint, folder)
        except (CheckpointError, FileNotFoundError):
            return False
        return True

    def copy_digests(self, folder: Path, attempts: int, step: int) -> None:
        """Those of the first attempts, up to `step`."""
        for number in range(1, attempts + 1):
            if len(rows := self._digests[number][self._digests[number][:, STEP] <= step]):
                write(folder / digests.name_of(number), rows.tobytes())

    def copy_timing(self, folder: Path, attempts: int, step: int) -> None:
        """Likewise."""
        for name in map(timing.name_of, range(1, attempts + 1)):
            windows = timing.windows_in(self.run.read(name))
            if kept := timing.up_to(windows, step):
                write(folder / name, timing.encode(kept))


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def link_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Put a checkpoint into a run's folder. Its state files never change, so links will do."""
    target = folder / "checkpoints" / manifests.folder_name(checkpoint.step)
    target.mkdir(parents=True)
    for file in checkpoint.manifest.files:
        try:
            os.link(checkpoint.path / file, target / file)
        except OSError:  # It is on another disk, or its run has deleted it since it was opened.
            (target / file).write_bytes(checkpoint.content_of(file))
    (target / manifests.NAME).write_text(manifests.encode(checkpoint.manifest))


def surroundings(attempt: AttemptRecord) -> tuple[str, dict[str, str]]:
    """The working folder and the variables with which to run an attempt's script again."""
    threads = attempt.environment.get("threads")
    cwd = attempt.cwd if os.path.isdir(attempt.cwd) else os.getcwd()
    return cwd, {"OMP_NUM_THREADS": str(threads)} if threads else {}
