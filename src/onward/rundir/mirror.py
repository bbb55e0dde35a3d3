"""Copying a run folder to its mirror, in the background."""

import logging
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from onward.checkpoints import manifest as manifests
from onward.checkpoints import retention
from onward.checkpoints.manifest import Manifest
from onward.errors import DamageError, OnwardError
from onward.rundir import metadata as run_metadata
from onward.rundir.metadata import RunMetadata
from onward.rundir.remote import METRICS, RemoteRun, grows
from onward.storage import GrowingFile

logger = logging.getLogger("onward")

PERIOD_SECONDS = 30.0
RETRY_SECONDS = 2.0
URGENT_SECONDS = 20.0  # A job that is being ended has about 30.
_BLOCK = 32 << 20


class _TakenOverError(OnwardError):
    """Another job has the run now. Unlike after an outage, there is no point in trying again."""


def _attempts(metadata: RunMetadata) -> list[tuple[str, int, str, str]]:
    numbered = enumerate(metadata.attempts)
    return [(metadata.id, number, each.started, each.host) for number, each in numbered]


class Mirror:
    def __init__(
        self,
        folder: Path,
        remote: RemoteRun,
        known: Iterable[RunMetadata],
        check_lock: Callable[[], None],
    ) -> None:
        """An attempt in the mirror that is in none of the `known` metadata is another job's."""
        self._metrics_are_rewound = False
        self._folder, self._remote, self._check_lock = folder, remote, check_lock
        self._known = {attempt for metadata in known for attempt in _attempts(metadata)}
        self._growing: dict[str, GrowingFile] = {}
        self._sent: dict[str, tuple[int, int]] = {}  # Each whole file's size and time when sent.
        self._stored: dict[int, Manifest | None] | None = None
        self._wake, self._rounds = threading.Event(), threading.Condition()
        self._asked = self._done = 0
        self._error: Exception | None = None
        self._failures = 0
        self._closed = False
        threading.Thread(target=self._loop, name="onward-mirror", daemon=True).start()

    def soon(self) -> None:
        """Copy now, instead of waiting for the timer."""
        self._wake.set()

    def allow_metrics(self) -> None:
        """`metrics.jsonl` is cut back to the checkpoint, so it and checkpoints can be copied."""
        self._metrics_are_rewound = True

    def _loop(self) -> None:
        while not self._closed:
            self._wake.clear()
            asked, before = self._asked, self._error
            try:
                self._copy()
                self._error, self._failures = None, 0
            except Exception as error:  # Each file system has its own errors. None may end a run.
                self._error, self._failures = error, self._failures + 1
                self._growing, self._stored = {}, None
            if isinstance(self._error, _TakenOverError):
                logger.warning("Nothing more is copied to the mirror: %s.", self._error)
                self._closed = True
            elif self._error and not before:
                logger.warning("The mirror failed, and will be caught up later: %r", self._error)
            elif before and not self._error:
                logger.info("The mirror has caught up.")
            with self._rounds:
                self._done = self._done if self._error else asked
                self._closed |= bool(self._done)  # That was the last copy.
                self._rounds.notify_all()
            retry = RETRY_SECONDS * 2 ** min(self._failures - 1, 4)
            if not self._closed:
                self._wake.wait(retry if self._error else PERIOD_SECONDS)

    def finish(self, is_urgent: Callable[[], bool]) -> str | None:
        """Wait for a last copy, which is tried four times. If it fails, return the reason."""
        until, failures = math.inf, self._failures
        with self._rounds:
            self._asked += 1
            while (
                self._done != self._asked
                and not self._closed
                and self._failures < failures + 4
                and time.monotonic() < until
            ):
                self._wake.set()
                self._rounds.wait(0.2)
                if until == math.inf and is_urgent():
                    until = time.monotonic() + URGENT_SECONDS
        self.close()
        if isinstance(self._error, _TakenOverError):
            return str(self._error)
        return None if self._done == self._asked else repr(self._error or "it took too long")

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def _check_is_ours(self) -> None:
        """Object storage has no locks, so of two jobs the one that started last gets the mirror."""
        try:
            self._check_lock()
        except OnwardError:
            raise _TakenOverError("another job has taken the run's folder") from None
        mirrored = self._remote.metadata()
        if mirrored is None and run_metadata.NAME not in self._sent:
            self._send_whole(run_metadata.NAME)
        elif mirrored and (others := [a for a in _attempts(mirrored) if a not in self._known]):
            *_, started, host = others[-1]
            raise _TakenOverError(f"a job that started on {host} at {started} writes there now")

    def _copy(self) -> None:
        self._check_is_ours()
        # Listed before the metrics are sent, so that no manifest is ahead of them.
        local = self._local_checkpoints() if self._metrics_are_rewound else {}
        if self._stored is None and self._metrics_are_rewound:
            self._stored = {step: self._remote.manifest(step) for step in self._remote.steps()}
            self._rewind(local)
        for name in self._names():
            if not grows(name):
                self._send_whole(name)
            elif name != METRICS or self._stored is not None:
                self._send_growth(name)
        if self._stored is not None:
            self._send_checkpoints(local, self._stored)
        self._check_is_ours()
        self._send_whole(run_metadata.NAME)  # Last, so it never claims more than was sent.

    def _local_checkpoints(self) -> dict[int, Manifest]:
        found = {}
        for step in manifests.steps_in(self._folder / "checkpoints"):
            try:
                found[step] = manifests.read(self._path(step))
            except DamageError:  # Rotated away just now, or not worth copying.
                continue
        return found

    def _path(self, step: int) -> Path:
        return self._folder / "checkpoints" / manifests.folder_name(step)

    def _rewind(self, local: dict[int, Manifest]) -> None:
        """At the first copy, cut the mirror's metrics back to the last checkpoint in common."""
        if METRICS in self._sent:
            return
        shared = [m for step, m in local.items() if (self._stored or {}).get(step) is not None]
        GrowingFile(self._remote.location / METRICS).cut(shared[-1].metrics.size if shared else 0)
        self._sent[METRICS] = 0, 0

    def _names(self) -> list[str]:
        names = []
        for folder, folders, found in os.walk(self._folder):
            inside = Path(folder).relative_to(self._folder)
            folders[:] = [f for f in folders if f[0] != "." and (inside / f) != Path("checkpoints")]
            names += [(inside / name).as_posix() for name in found if name[0] != "."]
        return [name for name in names if name not in (run_metadata.NAME, run_metadata.STOP_FILE)]

    def _send_whole(self, name: str) -> None:
        try:
            status = (self._folder / name).stat()
        except FileNotFoundError:
            return
        if self._sent.get(name) == (stamp := (status.st_size, status.st_mtime_ns)):
            return
        target = self._remote.location / name
        # Pictures from earlier attempts do not change, and are not sent again.
        if name in self._sent or not name.startswith("media/") or target.size() != status.st_size:
            target.upload(self._folder / name)
        self._sent[name] = stamp

    def _send_growth(self, name: str) -> None:
        target = self._growing.setdefault(name, GrowingFile(self._remote.location / name))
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
        for step in sorted(local, reverse=True):  # The newest matters most.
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
            if old is None or old.files != manifest.files:
                (target / manifests.NAME).remove()
                for name in manifest.files:
                    (target / name).upload(held / name)
            (target / manifests.NAME).upload(held / manifests.NAME)
            stored[step] = manifest
        finally:
            shutil.rmtree(held, ignore_errors=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:  # This file system has no hard links.
        shutil.copyfile(source, target)
