"""What `plot` and `report` draw: each run's curves on an x axis, or their means over seeds."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onward.cli.views.curves import Curve, Curves, Floats, averaged, set_aside
from onward.cli.views.output import shown
from onward.cli.views.summary import Summary, by_seed, descriptions
from onward.cli.views.time_spent import TimeSpent
from onward.errors import OnwardError, nearest
from onward.rundir.reader import RunReader
from onward.rundir.timing import Window

OF_TIMING = ("speed/", "memory/")  # How the names of the curves from timing files begin.
_SMOOTHED_POINTS = 1000


@dataclasses.dataclass(frozen=True)
class View:
    x: str = "step"  # Or "time", "samples", or the name of a metric.
    smooth: float = 0.0  # The weight that a moving average gives to the past.
    seeds: bool = False

    @property
    def x_title(self) -> str:
        return "time (s)" if self.x == "time" else self.x


class Line(NamedTuple):
    group: int  # The number of its run, or of its group of seeds.
    aside: str  # Words that say which rewind has set it aside, if one has.
    curve: Curve
    spread: Floats | None = None  # The standard deviation over the seeds.
    first_broken: tuple[int, float] | None = (
        None  # The step and the x of a value that is not finite.
    )


class Charts:
    """The lines of some runs.

    Attributes:
        groups: The numbers of the runs that make each line.
        labels: One for each group.
    """

    def __init__(self, runs: Sequence[RunReader], summaries: Sequence[Summary], view: View) -> None:
        self._runs, self._view = runs, view
        self._readers = [
            {"": Curves(run), **({} if view.seeds else set_aside(run))} for run in runs
        ]
        numbers = {id(summary): number for number, summary in enumerate(summaries)}
        groups = by_seed(summaries) if view.seeds else [[summary] for summary in summaries]
        self.groups = [[numbers[id(summary)] for summary in group] for group in groups]
        self.labels = descriptions([group[0] for group in groups], with_seed=not view.seeds)
        if view.seeds:
            counts = (f"{len(group)} seed{'s' * (len(group) > 1)}" for group in groups)
            self.labels = [f"{a} ({b})" for a, b in zip(self.labels, counts, strict=True)]
        self._placings: dict[int, Curve] = {}
        self._left_out: dict[int, OnwardError] = {}  # The runs that do not have the x axis.

    def update(self) -> dict[str, list[Line]]:
        """Read what is new. The lines of each metric, with those of the timing files last."""
        by_run = [{words: x.update() for words, x in each.items()} for each in self._readers]
        names = dict.fromkeys(name for run in by_run for each in run.values() for name in each)
        for number, (run, curves) in enumerate(zip(self._runs, by_run, strict=True)):
            windows = TimeSpent.of(run).windows
            curves[""] = _timing_curves(windows) | curves[""]
            names |= dict.fromkeys(curves[""])
            if self._view.x != "step" and not self._find_axis(number, curves[""], windows):
                by_run[number] = {words: {} for words in curves}
        if self._view.x != "step" and not self._placings:
            raise self._left_out[0]
        charts: dict[str, list[Line]] = {name: [] for name in names}
        for group, members in enumerate(self.groups):
            for words in by_run[members[0]]:
                for name in names:
                    found = {n: by_run[n][words][name] for n in members if name in by_run[n][words]}
                    charts[name] += [self._line(group, words, found)] if found else []
        return {name: lines for name, lines in charts.items() if lines}

    def _find_axis(self, run: int, curves: dict[str, Curve], windows: list[Window]) -> bool:
        """A run that does not have it is named on standard error, once."""
        try:
            self._placings[run] = _placing(self._view.x, curves, windows, self._runs[run])
        except OnwardError as error:
            if self._left_out.setdefault(run, error) is error and self._runs[1:]:
                name, x = shown(self._runs[run].name), shown(self._view.x)
                print(f"warning: {name} has no `{x}`, and is left out.", file=sys.stderr)
        return run in self._placings

    def _line(self, group: int, aside: str, curves: dict[int, Curve]) -> Line:
        """Seeds are compared at the steps that all have, so that no run's end shows as a jump."""
        (steps, values), spread = next(iter(curves.values())), None
        if len(curves) > 1:
            steps = functools.reduce(np.intersect1d, (x for x, _ in curves.values()))
            rows = np.stack([y[x.searchsorted(steps, "right") - 1] for x, y in curves.values()])
            with np.errstate(invalid="ignore", over="ignore"):
                values, spread = rows.mean(0), rows.std(0, ddof=1)
        x = np.mean([self.place(number, steps) for number in curves], 0)
        broken = [(int(steps[n]), float(x[n])) for n in np.flatnonzero(~np.isfinite(values))[:1]]
        return Line(group, aside, (x, values), spread, next(iter(broken), None))

    def place(self, run: int, steps: Floats) -> Floats:
        """Where a run's steps lie on the x axis."""
        return np.interp(steps, *self._placings[run]) if run in self._placings else steps


def _placing(x: str, curves: dict[str, Curve], windows: list[Window], run: RunReader) -> Curve:
    """Some steps, and the value of the x axis at each. A count gives its total so far."""
    if x in curves:
        steps, values = (each[np.isfinite(curves[x][1])] for each in curves[x])
        if len(steps):
            return steps, values.cumsum() if any(x in each.sums for each in windows) else values
    if x not in ("time", "samples"):
        hint = nearest(x, [*curves, "step", "time", "samples"])
        raise OnwardError(
            f"--x takes step, time, samples or a metric, and {run.name} has no `{x}`.{hint}"
        )
    is_counted = x == "time" or any(each.samples for each in windows)
    if not (windows and is_counted) or windows[0].step != windows[0].steps:
        raise OnwardError(
            f"{run.name} has not recorded its {x} from its first step on. Use --x step."
        )
    seconds = (sum(each.seconds.values()) - each.seconds.get("start-up", 0) for each in windows)
    totals = np.cumsum([0, *(seconds if x == "time" else (each.samples for each in windows))])
    steps, firsts = np.unique([0, *(each.step for each in windows)], return_index=True)
    # A live run has logged steps that no window covers yet. They go on at the pace so far.
    far = 1e9 / max(1, steps[-1])
    return np.append(steps, steps[-1] * far + 1), np.append(
        totals[firsts], totals[firsts[-1]] * far
    )


def _timing_curves(windows: list[Window]) -> dict[str, Curve]:
    points: dict[str, list[tuple[int, float]]] = {}
    for each in (each for each in windows if each.steps and each.seconds_in_steps):
        busy, counts = each.seconds_in_steps, {"samples": each.samples, **each.sums}
        values = {
            **{f"speed/{name}_per_second": count / busy for name, count in counts.items() if count},
            "speed/step_seconds": busy / each.steps,
            "speed/data_seconds": each.seconds.get("data", 0) / each.steps,
            **({"memory/host_gib": each.host_memory / 2**30} if each.host_memory else {}),
            **({"memory/device_gib": each.device_memory / 2**30} if each.device_memory else {}),
        }
        for name, value in values.items():
            points.setdefault(name, []).append((each.step, value))
    return {
        name: (np.array(x, float)[:, 0], np.array(x, float)[:, 1]) for name, x in points.items()
    }


def smoothed(curve: Curve, weight: float) -> Curve:
    """A moving average over at most 1,000 means, as the report's slider gives."""
    x, y = averaged(curve, _SMOOTHED_POINTS)
    total = weights = 0.0
    for number, value in enumerate(y.tolist()):
        total, weights = total * weight + value, weights * weight + 1
        y[number] = total / weights
    return x, y
