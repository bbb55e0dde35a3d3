"""Where a run's wall time went, and how fast it was, from its attempts' timing files."""

import collections
import dataclasses
from typing import Any

import msgspec

from onward.cli.views.output import shown
from onward.metrics.progress import duration, rate
from onward.rundir import timing
from onward.rundir.reader import RunReader
from onward.rundir.timing import SlowRank, Window

REPEATED = "repeated steps"
_ORDER = ("training", "data", "evaluation", "checkpoints", "start-up", REPEATED, "other")


@dataclasses.dataclass(frozen=True)
class TimeSpent:
    """It is empty for attempts that version 0.1.0 made."""

    windows: list[Window]  # Of the steps that still count, in their order.
    seconds: dict[str, float]  # Of all attempts, by what they were spent on.
    slow_ranks: dict[int, SlowRank]  # By the attempt's number.

    @classmethod
    def of(cls, run: RunReader) -> "TimeSpent":
        attempts, kept, slow = run.metadata.attempts, list[Window](), {}
        seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
        by_attempt = [
            timing.windows_in(run.read(timing.name_of(n + 1))) for n in range(len(attempts))
        ]
        # An attempt that was refused has no file, and has taken no step again.
        starts = [(n, each.from_step) for n, each in enumerate(attempts) if by_attempt[n]]
        for number, windows in enumerate(by_attempt):
            later = [step for n, step in starts if n > number]
            counting = timing.up_to(windows, min(later)) if later else windows
            kept += counting
            for window in windows:
                seconds[REPEATED] += sum(window.seconds.values()) - window.seconds.get(
                    "start-up", 0
                )
                seconds["start-up"] += window.seconds.get("start-up", 0)
            for name, spent in (
                x for each in counting for x in each.seconds.items() if x[0] != "start-up"
            ):
                seconds[name] += spent
                seconds[REPEATED] -= spent
            if windows and windows[-1].slow_rank:
                slow[number + 1] = windows[-1].slow_rank
        return cls(kept, {k: round(seconds[k], 3) for k in _ORDER if seconds[k] > 1e-3}, slow)

    def totals(self) -> dict[str, float]:
        """Of the samples, and of each name that was given to `log.sum`."""
        counts = collections.Counter({"samples": sum(each.samples for each in self.windows)})
        for window in self.windows:
            counts.update(window.sums)
        return {name: count for name, count in counts.items() if count}

    def speed(self) -> dict[str, float]:
        """Over the time in steps, which is that of training and of the wait for data."""
        busy, steps = (
            sum(x.seconds_in_steps for x in self.windows),
            sum(x.steps for x in self.windows),
        )
        if not (busy and steps):
            return {}
        rates = {f"{name}_per_second": count / busy for name, count in self.totals().items()}
        return {"step_seconds": busy / steps} | rates

    def memory(self) -> dict[str, int]:
        """The most bytes that any rank has had."""
        most = {
            "host": max((each.host_memory for each in self.windows), default=0),
            "device": max((each.device_memory for each in self.windows), default=0),
        }
        return {name: size for name, size in most.items() if size}

    def as_json(self) -> dict[str, Any]:
        slow = [{"attempt": n, **msgspec.to_builtins(x)} for n, x in self.slow_ranks.items()]
        return {
            "seconds": self.seconds,
            "speed": self.speed(),
            "totals": self.totals(),
            "memory": self.memory(),
            "slow_ranks": slow,
        }

    def facts(self) -> dict[str, str]:
        """Lines for `onward show`, by their labels."""
        total, speed = sum(self.seconds.values()), self.speed()
        shares = ", ".join(f"{name} {spent / total:.0%}" for name, spent in self.seconds.items())
        step = [f"{_length(speed.pop('step_seconds'))} a step"] if speed else []
        rates = [
            f"{rate(n)} {shown(name.removesuffix('_per_second'))}/s" for name, n in speed.items()
        ]
        return {
            "time": shares and f"{_length(total)}: {shares}",
            "speed": ", ".join(step + rates),
            "totals": ", ".join(f"{rate(n)} {shown(name)}" for name, n in self.totals().items()),
            "memory": ", ".join(f"{k} {size / 2**30:.2f} GiB" for k, size in self.memory().items()),
        }

    def warnings(self) -> list[str]:
        return [
            f"Attempt {number}: rank {slow.rank} is consistently slower. Its own work takes "
            f"{slow.share:.0%} of a step, against {slow.others:.0%} on the others."
            for number, slow in self.slow_ranks.items()
        ]


def _length(seconds: float) -> str:
    if seconds >= 60:
        return duration(seconds)
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
