"""One writer for a run folder.

A kernel lock refuses a second job at once, and dies with its holder. On a network disk it may be
known to one machine only, so the holder also writes its name in a file, and keeps touching that.
The name stays there afterwards, for a job that was frozen meanwhile to find that it was replaced.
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
from typing import Any

from onward.errors import OnwardError

KERNEL_LOCK = ".lock"
HOLDER = ".holder"
BEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0  # A holder that has been silent for this long is dead.


def _last_to_take(folder: Path) -> dict[str, Any] | None:
    try:
        with (folder / HOLDER).open("rb") as file:  # On NFS, opening is what refreshes the time.
            return {**json.load(file), "seen": os.fstat(file.fileno()).st_mtime}
    except (OSError, ValueError):
        return None


def holder_of(folder: Path) -> dict[str, Any] | None:
    """The job that took the folder and has not let go. It may be dead."""
    last = _last_to_take(folder)
    return last if last is not None and last["holds"] else None


def is_held(folder: Path) -> bool:
    """Whether a job seems to be running there. It takes no lock and does not wait."""
    holder = holder_of(folder)
    if holder is None or time.time() - holder["seen"] > 4 * SILENCE_SECONDS:
        return False
    if holder["host"] == socket.gethostname() and sys.platform == "linux":
        with contextlib.suppress(OSError):
            return Path(f"/proc/{holder['pid']}/stat").read_text().rpartition(") ")[2][:1] != "Z"
        return False
    return True


class Lock:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lost: OnwardError | None = None
        self._own = {"host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}
        self._released = threading.Event()
        self._guard = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(folder / KERNEL_LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._wait_out(self._lock_in_kernel())
            self._sign(holds=True)
        except BaseException:
            os.close(self._descriptor)
            raise
        self._beating = threading.Thread(target=self._beat, name="onward-lock", daemon=True)
        self._beating.start()

    def _lock_in_kernel(self) -> bool:
        if sys.platform == "win32":
            return False
        import fcntl

        try:
            # Not `flock`, which a forked worker would go on holding after its parent's death.
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return False  # This file system has no locks.
            for _ in range(40):  # The winner of a tie may not have signed yet.
                if is_held(self.folder):
                    break
                time.sleep(0.05)
            raise self._in_use(holder_of(self.folder)) from None
        return True

    def _wait_out(self, locked: bool) -> None:
        """Watchdog for a holder whom the kernel cannot see. Clocks differ, so only change counts."""
        first = holder_of(self.folder)
        if first is None or (locked and first["host"] == self._own["host"]):
            return
        if time.time() - first["seen"] > 40 * SILENCE_SECONDS:
            return
        until = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < until and (latest := holder_of(self.folder)):
            if latest != first:
                raise self._in_use(latest)
            time.sleep(0.1)

    def _in_use(self, holder: dict[str, Any] | None) -> OnwardError:
        who = "another process"
        if holder is not None:
            ago = max(0, time.time() - holder["seen"])
            who = f"process {holder['pid']} on {holder['host']}, last seen {ago:.0f} s ago"
        return OnwardError(
            f"{self.folder} is in use by {who}.\nStop that job, "
            "or choose another folder with --dir."
        )

    def _sign(self, *, holds: bool) -> None:
        draft = self.folder / f"{HOLDER}.{self._own['host']}"
        draft.write_text(json.dumps({**self._own, "holds": holds}))
        draft.replace(self.folder / HOLDER)

    def check(self) -> None:
        """Raise if another job has taken the folder, as it may while this one is frozen."""
        last = _last_to_take(self.folder)
        if self._lost is None and last is not None and last["token"] != self._own["token"]:
            self._lost = OnwardError(
                f"Process {last['pid']} on {last['host']} took over {self.folder} while this job "
                "gave no sign of life, so this one writes no more checkpoints or metrics. When "
                "that job has ended, the same command continues the run."
            )
        if self._lost is not None:
            raise self._lost

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError, OnwardError):
                self.check()
                # Not the name again: frozen just here, this job would overwrite its successor's.
                os.utime(self.folder / HOLDER)

    def release(self) -> None:
        with self._guard:
            if self._released.is_set():
                return
            self._released.set()
            self._beating.join()
            with contextlib.suppress(OSError, OnwardError):
                self.check()
                self._sign(holds=False)
            os.close(self._descriptor)
