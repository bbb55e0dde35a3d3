"""`SyncSchedule`: when the next sync point and the next save are due, and when the time is up."""

import math
import os
import time

from onward.checkpoints.retention import LASTING_SECONDS, Lifetime
from onward.config.settings import AUTOMATIC, Interval, Settings

_LONGEST_WINDOW = 5000  # The most steps between two flushes, however fast the steps are.
_SLURM_MARGIN_SECONDS = 30.0
_POLL_SECONDS = 0.5

# An automatic interval between checkpoints is at least the first, and at most `LASTING_SECONDS`.
SHORTEST_SECONDS = 30.0
_STALLED, _WRITING = 0.01, 0.25  # The shares of the time that saves may take.


class SyncSchedule:
    """Sync points are at steps that all ranks know in advance. Rank 0's clock chooses them."""

    def __init__(self, settings: Settings, started: float) -> None:
        """`started`, like every time here, is a reading of `time.monotonic`."""
        self.next_sync = 0
        self.next_poll = 0.0  # Until this time, no step needs to look at the clock or the disk.
        self._settings = settings
        self._synced_step, self._synced_at = 0, started
        self._saved_at = self._step_began_at = started
        self._longest_step = 0.0
        self._stall = 0.0  # Of the last save.
        self._saves = settings.checkpoint_every  # The interval, as it is now.
        self.note_write(0.0)
        deadlines = [math.inf]
        if limit := settings.time_limit:
            deadlines.append(started + limit - min(60, 0.05 * limit) - 1)
        if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
            deadlines.append(time.monotonic() + int(end) - time.time() - _SLURM_MARGIN_SECONDS)
        self._deadline = min(deadlines)

    def begin_timing(self) -> None:
        """A loop is about to take its first step."""
        self._step_began_at = time.monotonic()

    def step_finished(self) -> float:
        """Note how long the step took, and return the time."""
        now = time.monotonic()
        if now - self._step_began_at > self._longest_step:
            self._longest_step = now - self._step_began_at
        self._step_began_at = now
        return now

    def synced(self, step: int, next_sync: int = 0) -> None:
        self._synced_step, self._synced_at, self.next_sync = step, time.monotonic(), next_sync

    def bring_forward(self) -> None:
        """Make the next step end with a sync point."""
        self.next_sync = 0

    def saved(self, stall: float) -> None:
        """A save has just kept training waiting for so many seconds."""
        self._saved_at, self._stall = time.monotonic(), stall

    def note_write(self, seconds: float) -> None:
        """The last checkpoint took this long to write."""
        if self._settings.checkpoint_every == AUTOMATIC:
            wanted = max(SHORTEST_SECONDS, self._stall / _STALLED, seconds / _WRITING)
            # The interval bounds the work that a crash loses, so the write must fit into it.
            lead = min(seconds + 2 * _POLL_SECONDS, SHORTEST_SECONDS / 10)
            self._saves = Interval(seconds=min(wanted, LASTING_SECONDS) - lead)

    def polled(self, now: float) -> None:
        self.next_poll = now + _POLL_SECONDS

    def is_out_of_time(self, now: float, longest_write: float) -> bool:
        """Agreeing may take one more step, and the last save may have to wait for another."""
        return now + 2 * (self._longest_step + longest_write) + _POLL_SECONDS >= self._deadline

    def save_due(self, step: int, now: float, *, is_writing: bool) -> Lifetime:
        """A timed save never waits for the one before. It is put off instead."""
        (steps, seconds), keep_every = self._saves, self._settings.keep_every
        if keep_every and step % keep_every == 0:
            return Lifetime.KEPT
        is_due = step % steps == 0 if steps else now >= self._saved_at + seconds and not is_writing
        return self.usual_lifetime if is_due else Lifetime.NO_SAVE

    @property
    def usual_lifetime(self) -> Lifetime:
        """That of a checkpoint which the script has not asked for."""
        is_automatic = self._settings.checkpoint_every == AUTOMATIC
        return Lifetime.INTERIM if is_automatic else Lifetime.ROTATED

    def is_overdue(self, now: float, *, is_writing: bool) -> bool:
        """Whether a timed flush or save is late, as when the steps have become slower."""
        flush, save = self._settings.log_every.seconds, 0 if is_writing else self._saves.seconds
        is_flush_late = flush and now >= self._synced_at + 2 * flush
        return bool(is_flush_late or (save and now >= self._saved_at + save))

    def propose(self, step: int, total: int) -> int:
        """The step for the next sync point, in a loop that ends at step `total`."""
        settings, now = self._settings, time.monotonic()
        steps_per_second = (step - self._synced_step) / max(now - self._synced_at, 1e-6)
        candidates = [total, step + _LONGEST_WINDOW]
        intervals = [(settings.log_every, now), (self._saves, self._saved_at)]
        intervals += [(Interval(steps=settings.keep_every), now)] if settings.keep_every else []
        for (steps, seconds), since in intervals:
            if steps:
                candidates.append(step + steps - step % steps)
            else:
                left = since + seconds - now
                ahead = math.ceil(steps_per_second * (left if left > 0 else seconds))
                candidates.append(step + max(1, ahead))
        if settings.stop_at is not None and settings.stop_at > step:
            candidates.append(settings.stop_at)
        return min(candidates)
