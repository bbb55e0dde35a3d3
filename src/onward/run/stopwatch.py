"""`Stopwatch`: what this rank's wall time is being spent on."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from onward import user_code

Phase = Literal["start-up", "training", "evaluation", "checkpoints", "other"]

_is_first_run = True  # Of this process. Only that one's start-up includes the imports.


def _age_of_process() -> float:
    """In seconds. It is 0 where the system does not tell."""
    try:
        started = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return max(
            0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK")
        )
    except (OSError, AttributeError):
        return 0.0


class Stopwatch:
    """Each moment belongs to one phase. The wait for data is taken out of the phase that it is in.

    Attributes:
        waited: The seconds that loops have waited for data in this attempt.
    """

    def __init__(self, started: float) -> None:
        """`started` is the reading of `time.monotonic` at which `start` was called."""
        global _is_first_run
        is_launch, _is_first_run = _is_first_run and not user_code.is_interactive(), False
        self.phase: Phase = "start-up"
        self.waited = self._waited_before = 0.0
        self._samples = 0
        self._since = min(started, time.monotonic() - _age_of_process()) if is_launch else started
        self._seconds: dict[str, float] = {}

    def add_batch(self, waited: float, samples: int) -> None:
        self.waited += waited
        self._samples += samples

    def switch(self, phase: Phase) -> None:
        now, data = time.monotonic(), self.waited - self._waited_before
        if self.phase == "start-up":  # A resume reads its last batch again.
            data, self._samples = 0.0, 0
        for name, seconds in ((self.phase, now - self._since - data), ("data", data)):
            self._seconds[name] = self._seconds.get(name, 0.0) + seconds
        self.phase, self._since, self._waited_before = phase, now, self.waited

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before = self.phase
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(before)

    def take(self) -> tuple[dict[str, float], int]:
        """The seconds of each phase, and the samples that were read, since the last call."""
        self.switch(self.phase)
        taken = {name: round(x, 6) for name, x in self._seconds.items() if x > 0}, self._samples
        self._seconds, self._samples = {}, 0
        return taken
