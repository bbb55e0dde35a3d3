"""One writer for a run folder.

A kernel lock refuses a second job at once, and is freed when its holder dies. But on a network
disk, a kernel lock may be visible to one machine only. So the holder also writes its name in the
holder file, and touches that file every two seconds as a heartbeat.

The name stays in the file after the lock is released. A job that was frozen for a while can then
see that another job replaced it, even if that job has already ended.
"""

import contextlib
import errno
import json
import os
import socket
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import msgspec

from onward.config.settings import spelt
from onward.errors import OnwardError

KERNEL_LOCK = ".lock"
HOLDER = ".holder"
BEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0  # A holder that has been silent for this long counts as dead.


class _Holder(msgspec.Struct, frozen=True):
    """The content of the holder file. The fields' names are stored keys."""

    host: str
    pid: int
    token: str  # Tells apart two locks with the same host and pid.
    holds: bool  # False once the lock has been released.


class _Heartbeat(NamedTuple):
    holder: _Holder
    at: float  # When the holder file was last touched, by the clock of its disk.


def _last_heartbeat(folder: Path) -> _Heartbeat | None:
    """The heartbeat of the job that took the folder last, even if that job has released it."""
    try:
        with (folder / HOLDER).open("rb") as file:  # NFS refreshes a file's time when it is opened.
            holder = msgspec.convert(json.load(file), _Holder)
            return _Heartbeat(holder, os.fstat(file.fileno()).st_mtime)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def _holders_heartbeat(folder: Path) -> _Heartbeat | None:
    """The heartbeat of the job that took the folder and has not released it. It may be dead."""
    last = _last_heartbeat(folder)
    return last if last is not None and last.holder.holds else None


def is_held(folder: Path) -> bool:
    """Whether a job seems to be running in the folder. It takes no lock and does not wait."""
    beat = _holders_heartbeat(folder)
    if beat is None or time.time() - beat.at > 4 * SILENCE_SECONDS:
        return False
    if beat.holder.host == socket.gethostname() and sys.platform == "linux":
        with contextlib.suppress(OSError):
            state = Path(f"/proc/{beat.holder.pid}/stat").read_text().rpartition(") ")[2][:1]
            return state != "Z"  # A zombie has ended, although it still has its pid.
        return False
    return True


class Lock:
    """Making one takes the folder, or raises `OnwardError` if a live job holds it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.absolute()  # The script may change the working folder.
        self._lost: OnwardError | None = None
        self._holder = _Holder(socket.gethostname(), os.getpid(), uuid.uuid4().hex, holds=True)
        self._released = threading.Event()
        self._guard = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(folder / KERNEL_LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._wait_for_silence(self._lock_in_kernel())
            self._write_holder(holds=True)
        except BaseException:
            os.close(self._descriptor)
            raise
        self._beating = threading.Thread(target=self._beat, name="onward-lock", daemon=True)
        self._beating.start()

    def _lock_in_kernel(self) -> bool:
        """Take the kernel lock. Returns False if the system or the disk has no such locks."""
        if sys.platform == "win32":
            return False
        import fcntl

        try:
            # Not `flock`, which a forked worker would go on holding after its parent's death.
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return False  # This file system has no locks.
            for _ in range(40):  # The winner of a tie may not have written its name yet.
                if is_held(self.folder):
                    break
                time.sleep(0.05)
            raise self._in_use(_holders_heartbeat(self.folder)) from None
        return True

    def _wait_for_silence(self, locked: bool) -> None:
        """Make sure that a holder that the kernel lock does not cover is dead, or else raise.

        The machines' clocks may differ, so this watches for the heartbeat to change. It trusts the
        heartbeat's age only if that is over ten minutes.
        """
        first = _holders_heartbeat(self.folder)
        if first is None or (locked and first.holder.host == self._holder.host):
            return
        if time.time() - first.at > 40 * SILENCE_SECONDS:
            return
        until = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < until and (latest := _holders_heartbeat(self.folder)):
            if latest != first:
                raise self._in_use(latest)
            time.sleep(0.1)

    def _in_use(self, beat: _Heartbeat | None) -> OnwardError:
        who = "another process"
        if beat is not None:
            ago = max(0, time.time() - beat.at)
            who = f"process {beat.holder.pid} on {beat.holder.host}, last seen {ago:.0f} s ago"
        return OnwardError(
            f"{self.folder} is in use by {who}.\nStop that job, "
            f"or choose another folder with {spelt('dir')}."
        )

    def _write_holder(self, *, holds: bool) -> None:
        holder = msgspec.structs.replace(self._holder, holds=holds)
        draft = self.folder / f"{HOLDER}.{holder.host}"
        draft.write_text(json.dumps(msgspec.structs.asdict(holder)))
        draft.replace(self.folder / HOLDER)

    def check(self) -> None:
        """Raise if another job has taken the folder, which can happen while this job is frozen."""
        last = _last_heartbeat(self.folder)
        if self._lost is None and last is not None and last.holder.token != self._holder.token:
            self._lost = OnwardError(
                f"Process {last.holder.pid} on {last.holder.host} took over {self.folder} while "
                "this job gave no sign of life, so this job writes no more checkpoints or metrics. "
                "When the other job has ended, the same command continues the run."
            )
        if self._lost is not None:
            raise self._lost

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError, OnwardError):
                self.check()
                # Only touch the file. If this job wrote its name again, and had been frozen right
                # after the check, it would overwrite the name of the job that replaced it.
                os.utime(self.folder / HOLDER)

    def release(self) -> None:
        """Free the folder. Any thread may call this, and a second call does nothing."""
        with self._guard:
            if self._released.is_set():
                return
            self._released.set()
            self._beating.join()
            with contextlib.suppress(OSError, OnwardError):
                self.check()
                self._write_holder(holds=False)
            os.close(self._descriptor)
