"""`Mirror`: when a run is copied to its mirror, which happens in the background."""

import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from onward.errors import OnwardError
from onward.rundir.metadata import RunMetadata
from onward.rundir.remote import RemoteRun
from onward.rundir.sender import NotOursError, Sender

logger = logging.getLogger("onward")

PERIOD_SECONDS = 30.0
RETRY_SECONDS = 2.0
URGENT_SECONDS = 20.0  # A job that is being ended has about 30.


class Mirror:
    """Owns the thread, which copies on a timer and tries again after an outage."""

    def __init__(
        self,
        folder: Path,
        remote: RemoteRun,
        metadata: RunMetadata,
        mirrored: RunMetadata | None,
        check_lock: Callable[[], None],
    ) -> None:
        """`mirrored` is what the launch found in the mirror, or None if it found nothing."""
        self._sender = Sender(folder, remote, metadata, mirrored, self._check_may_write)
        self._check_lock = check_lock
        self._metrics_are_rewound = False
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

    def _check_may_write(self) -> None:
        """A copy that was given up must not go on, since another launch may have the run by now."""
        if self._closed:
            raise NotOursError("this attempt has ended")
        try:
            self._check_lock()
        except OnwardError:
            raise NotOursError("another job has taken the run's folder") from None

    def _loop(self) -> None:
        while not self._closed:
            self._wake.clear()
            asked, before = self._asked, self._error
            try:
                self._sender.send(with_training=self._metrics_are_rewound, is_last=bool(asked))
                self._error, self._failures = None, 0
            except Exception as error:  # Each file system has its own errors. None may end a run.
                self._error, self._failures = error, self._failures + 1
            if self._closed:
                return
            if isinstance(self._error, NotOursError):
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
            error, is_done = self._error, self._done == self._asked
        self.close()
        if isinstance(error, NotOursError):
            return str(error)
        return None if is_done else repr(error or "it took too long")

    def close(self) -> None:
        self._closed = True
        self._wake.set()
