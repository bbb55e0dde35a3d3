"""`EpochStarts`: which epochs begin with a checkpoint.

A resume in the middle of an epoch runs the epoch's first lines again, on the state that it began
with. So a checkpoint within an epoch needs one at its start. Short epochs go without either, unless
a setting asks for a step inside them.
"""

import time

from onward.config.settings import Settings
from onward.dist import collectives

LONG_SECONDS = 10.0  # A pause may wait this long for the end of an epoch. A job is given about 30.


class EpochStarts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._most_steps = 0  # Of any epoch with a pass.
        self._are_long = False
        self._began: tuple[int, float] = 0, time.monotonic()

    def begin_timing(self, step: int) -> None:
        self._began = step, time.monotonic()

    def is_wanted(self, start: int, end: int) -> bool:
        """Whether to save step `end`, where an epoch with passes ends that began at `start`.

        All ranks must call.
        """
        (steps, seconds), stop_at = self._settings.checkpoint_every, self._settings.stop_at
        self._most_steps = max(self._most_steps, end - start)
        if not self._are_long:
            timed = (
                (time.monotonic() - self._began[1]) * (end - start) / max(1, end - self._began[0])
            )
            self._are_long = collectives.broadcast(
                timed > min(LONG_SECONDS, seconds or LONG_SECONDS)
            )
        asked = [end + n - end % n for n in (steps, self._settings.keep_every) if n]
        asked += [] if stop_at is None else [stop_at]
        is_asked = any(end < step < end + self._most_steps for step in asked)
        return is_asked or (self._are_long and self._most_steps > 1)
