"""When the ranks next meet, when to save, and when the time is up."""

import math
import os
import time

from onward.config.settings import Settings

_LONGEST_WINDOW = 5000  # Steps between flushes, however fast they are.
_SLURM_MARGIN_SECONDS = 30.0
_STOP_FILE_SECONDS = 0.5


class Pace:
    """Ranks meet at steps that all know in advance. Only rank 0's clock chooses those."""

    def __init__(self, settings: Settings, started: float) -> None:
        self._settings = settings
        self.next_meeting = 0
        self.look_at = 0.0  # Before this time, the clock calls for nothing.
        self.longest_step = 0.0
        self._met = 0, started
        self._saved_at = started
        ends = [math.inf]
        if limit := settings.time_limit:
            ends.append(started + limit - min(60, 0.05 * limit) - 1)
        if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
            ends.append(time.monotonic() + int(end) - time.time() - _SLURM_MARGIN_SECONDS)
        self._deadline = min(ends)

    def is_out_of_time(self, now: float, longest_save: float) -> bool:
        """It may take one more step to agree, and a write may be under way before the last."""
        return now + 2 * (self.longest_step + longest_save) + _STOP_FILE_SECONDS >= self._deadline

    def is_save_due(self, step: int, now: float) -> bool:
        steps, seconds = self._settings.checkpoint_every
        return step % steps == 0 if steps else now >= self._saved_at + seconds

    def is_overdue(self, now: float) -> bool:
        """Whether the steps have slowed down since the next meeting was set, or a save is due."""
        self.look_at = now + _STOP_FILE_SECONDS
        flush, save = self._settings.log_every.seconds, self._settings.checkpoint_every.seconds
        return bool(
            (flush and now >= self._met[1] + 2 * flush) or (save and now >= self._saved_at + save)
        )

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def propose(self, step: int, total: int) -> int:
        """The step of the next meeting."""
        settings, now = self._settings, time.monotonic()
        rate = (step - self._met[0]) / max(now - self._met[1], 1e-6)
        candidates = [total, step + _LONGEST_WINDOW]
        for (steps, seconds), since in (
            (settings.log_every, now),
            (settings.checkpoint_every, self._saved_at),
        ):
            left = since + seconds - now
            ahead = (
                steps - step % steps if steps else math.ceil(rate * (left if left > 0 else seconds))
            )
            candidates.append(step + max(1, ahead))
        if settings.stop_at is not None and settings.stop_at > step:
            candidates.append(settings.stop_at)
        return min(candidates)

    def met(self, step: int, next_meeting: int = 0) -> None:
        self._met, self.next_meeting = (step, time.monotonic()), next_meeting
