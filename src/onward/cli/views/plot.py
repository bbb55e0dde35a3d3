"""`onward plot`: curves in the terminal."""

import dataclasses
import importlib.util
import time
from typing import Any

import numpy as np
from rich.console import Console

from onward.cli.views import output
from onward.cli.views.charts import OF_TIMING, Charts, Line, View, smoothed
from onward.cli.views.curves import Curve, averaged, chosen, thinned
from onward.cli.views.summary import labels, runs_in
from onward.errors import OnwardError

_SYMBOLS = "•x+o*#"
_COLOURS = ("blue", "red", "green", "magenta", "cyan", "orange")
_FOLLOW_SECONDS = 2.0
_MOST_BY_DEFAULT = 6
_JSON_POINTS = 1000


@dataclasses.dataclass(frozen=True)
class Options:
    metrics: list[str]
    log: bool
    follow: bool
    as_json: bool
    view: View


def _points(line: Line, view: View, count: int) -> list[Curve]:
    """The line as it is drawn and, over seeds, one standard deviation below and above it."""
    x, y = line.curve
    curves = [y] if line.spread is None else [y, y - line.spread, y + line.spread]
    if view.smooth:
        return [thinned(smoothed((x, each), view.smooth), count) for each in curves]
    return [(thinned if line.spread is None else averaged)((x, each), count) for each in curves]


def _chart(
    name: str, lines: dict[str, Line], size: tuple[int, int], options: Options, plain: bool
) -> str:
    """Draw one metric. If `plain`, symbols replace the colours."""
    import plotext

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(*size)
    figure.theme("colorless" if plain else "simple")
    first = min(
        (each.first_broken[0] for each in lines.values() if each.first_broken), default=None
    )
    against = "" if options.view.x == "step" else f" against {options.view.x_title}"
    figure.title(
        output.shown(name + against) + ("" if first is None else f" (not finite at step {first})")
    )
    ends, legend, heights = [0.0, 1.0][: 2 * (options.view.x == "step")], [], set[float]()
    for number, (label, line) in enumerate(lines.items()):
        if options.log:
            x, y = line.curve
            line = line._replace(curve=(x, np.where(y > 0, y, np.nan)))
        colour, sign = plotext.pixel(_COLOURS[number % 6]), _SYMBOLS[number % 6] if plain else "•"
        for is_bound, (x, y) in reversed(list(enumerate(_points(line, options.view, size[0])))):
            if options.log:
                x, y = x[y > 0], y[y > 0]
            if not len(x):
                continue
            symbol = "·" if is_bound else sign if plain and len(lines) > 1 else "braille"
            drawn = figure.signal(x.tolist(), y.tolist(), marker=plotext.marker(symbol, colour))
            if not is_bound:
                drawn.lines()
                legend.append(
                    plotext.colorize(f"{sign} {output.shown(label)}"[: size[0]], colour).string(
                        plain
                    )
                )
            figure.draw(drawn)
            heights.update((y.min(), y.max()))
            ends += x.min(), x.max()
    figure.ruler("x").ticks(*_ticks(ends, max(2, size[0] // 16)))
    if options.log and len(heights) > 1:  # Around a single value, plotext takes the axis down to 0.
        figure.ruler("y").scale("log")
    # The legend goes below, because plotext's own legend would cover the curves.
    has_legend = len(lines) > 1 or options.view.seeds
    return "\n".join([figure.build().string(plain).rstrip(), *(legend if has_legend else ())])


def _ticks(ends: list[float], count: int) -> tuple[list[float], list[str]]:
    low, high = min(ends, default=0), max(ends, default=1)
    places = np.linspace(low, high, count).tolist()
    if (float(low).is_integer() and float(high).is_integer()) or high - low >= 100:
        whole: list[float] = sorted(set(map(round, places)))
        return whole, list(map(str, whole))
    return places, [f"{place:.3g}" for place in places]


def _labelled(lines: list[Line], names: list[str]) -> dict[str, Line]:
    return {f"{names[each.group]} {each.aside}".rstrip(): each for each in lines}


def _as_json(line: Line, view: View) -> list[Any]:
    (x, y), *bounds = _points(line, view, _JSON_POINTS)
    spread = [(bounds[1][1] - y).tolist()] if bounds else []
    return [x.tolist(), y.tolist(), *spread]


def plot(paths: list[str], options: Options) -> None:
    if not options.as_json and importlib.util.find_spec("plotext") is None:
        raise OnwardError("`onward plot` needs plotext. Install onward's `plot` extra.")
    runs, summaries = zip(*runs_in(paths), strict=True)
    charts, screen = Charts(runs, summaries, options.view), Console()
    branches = [
        (name, x)
        for name, run in zip(labels(summaries), runs, strict=True)
        for x in run.metadata.branches
    ]
    plain = not screen.is_terminal or screen.no_color
    while True:
        live = options.follow and any(run.status == "running" for run in runs)
        lines = charts.update()
        offered = [name for name in lines if options.metrics or not name.startswith(OF_TIMING)]
        if not offered and not live:
            raise OnwardError("Nothing has been logged yet.")
        names = chosen(offered, options.metrics) if offered else []
        if options.as_json:  # A program knows a run by its name.
            keys = charts.labels if options.view.seeds else labels(summaries)
            points = {
                name: {
                    k: _as_json(x, options.view) for k, x in _labelled(lines[name], keys).items()
                }
                for name in names
            }
            output.print_json(points, indent=None)
        else:
            drawn = names if options.metrics else names[:_MOST_BY_DEFAULT]
            size = max(20, screen.width), max(9, min(20, (screen.height - 1) // max(1, len(drawn))))
            text = "\n".join(
                _chart(name, _labelled(lines[name], charts.labels), size, options, plain)
                for name in drawn
            )
            text += "".join(
                f"\n{output.shown(f'{name}: {x.described()}')}." for name, x in branches
            )
            if options.follow and screen.is_terminal:
                screen.clear()
            print(text, flush=True)
            if len(drawn) < len(names):
                print(f"And {len(names) - len(drawn)} more. Choose with --metric.")
        if not live:
            return
        time.sleep(_FOLLOW_SECONDS)
