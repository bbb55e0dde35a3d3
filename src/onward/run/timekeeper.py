"""`Timekeeper`: recording a run's speed, the use of its time, and its memory."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from onward.dist import workload, world
from onward.dist.workload import Looks, Workload
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.rundir.timing import SlowRank, Window

# A window lasts this share of the attempt so far, within these seconds, to keep the file small.
_SHARE, _SHORTEST, _LONGEST = 1 / 200, 0.9, 30.0


class Usage(NamedTuple):
    """What a rank tells the others at a sync point."""

    host_memory: int
    device_memory: int
    looks: Looks


def _resident_bytes() -> int:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


class Timekeeper:
    """Every rank has one, and rank 0's writes."""

    def __init__(self, context: Context, attempt: Attempt) -> None:
        self._context, self._attempt, self._stopwatch = context, attempt, context.stopwatch
        self._workload = (
            Workload(lambda: context.stopwatch.phase == "training")
            if world.is_distributed()
            else None
        )
        self._began = self._written_at = time.monotonic()
        self._step = context.position.step  # At the start of the current window.
        self._sums: dict[str, float] = {}
        self._usages: list[Usage] = []
        self._memory, self._memory_due = (0, 0), 0.0
        self.per_step: dict[str, float] = {}  # The counts of the last window, for the screen.

    def usage(self) -> Usage:
        if (now := time.monotonic()) >= self._memory_due:
            backend, device = self._context.backend, self._context.accelerator
            peak = backend.devices.peak_memory(device) if backend and device is not None else 0
            # The first steps make the optimizer's state, so nothing before them is kept.
            is_early = self._context.position.step == self._step
            self._memory, self._memory_due = (
                (_resident_bytes(), peak),
                now + _SHORTEST * (not is_early),
            )
        return Usage(*self._memory, self._workload.looks if self._workload else Looks(0, 0))

    def at_sync(self, usages: list[Usage], sums: dict[str, float], *, ends_window: bool) -> None:
        self._usages = usages
        for name, total in sums.items():
            self._sums[name] = self._sums.get(name, 0) + total
        now = time.monotonic()
        length = min(_LONGEST, max(_SHORTEST, (now - self._began) * _SHARE))
        if ends_window or now >= self._written_at + length:
            self.write()

    def write(self) -> None:
        """End the current window."""
        (seconds, samples), step = self._stopwatch.take(), self._context.position.step
        usages, steps = self._usages, max(0, step - self._step)
        slow = workload.slow_rank([each.looks for each in usages]) if usages[1:] else None
        window = Window(
            step=step,
            steps=steps,
            samples=samples,
            seconds=seconds,
            sums={name: total for name, total in self._sums.items() if abs(total) < float("inf")},
            host_memory=max((each.host_memory for each in usages), default=0),
            device_memory=max((each.device_memory for each in usages), default=0),
            slow_rank=SlowRank(*slow) if slow else None,
        )
        self._attempt.record_timing(window)
        self._step, self._sums, self._written_at = max(step, self._step), {}, time.monotonic()
        if steps:
            counts = ({"samples": samples} if samples else {}) | window.sums
            self.per_step = {name: count / steps for name, count in counts.items()}

    def close(self) -> None:
        if self._workload is not None:
            self._workload.close()
