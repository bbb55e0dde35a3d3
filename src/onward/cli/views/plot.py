"""`onward plot`: curves in the terminal."""

import dataclasses
import importlib.util
import time

import numpy as np
from rich.console import Console

from onward.cli.views import output
from onward.cli.views.curves import Curve, Curves, chosen, set_aside, thinned
from onward.cli.views.summary import labels, runs_in
from onward.errors import OnwardError

_SYMBOLS = "•x+o*#"
_COLOURS = ("blue", "red", "green", "magenta", "cyan", "orange")
_FOLLOW_SECONDS = 2.0
_MOST_BY_DEFAULT = 6


@dataclasses.dataclass(frozen=True)
class Options:
    metrics: list[str]
    log: bool
    follow: bool
    as_json: bool


def _chart(
    name: str, curves: dict[str, Curve], size: tuple[int, int], log: bool, plain: bool
) -> str:
    """Draw one metric, with a curve for each run. If `plain`, symbols replace the colours."""
    import plotext

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(*size)
    figure.theme("colorless" if plain else "simple")
    broken = [steps[~np.isfinite(values)] for steps, values in curves.values()]
    first = min((int(steps[0]) for steps in broken if len(steps)), default=None)
    figure.title(output.shown(name) + ("" if first is None else f" (not finite at step {first})"))
    last, legend, heights = 1, [], set[float]()
    for number, (label, (steps, values)) in enumerate(curves.items()):
        x, y = thinned((steps, np.where(values > 0, values, np.nan) if log else values), size[0])
        if len(x):
            symbol = _SYMBOLS[number % 6] if plain and len(curves) > 1 else "braille"
            colour = plotext.pixel(_COLOURS[number % 6])
            line = figure.signal(x.tolist(), y.tolist(), marker=plotext.marker(symbol, colour))
            line.lines()
            key = plotext.colorize(
                f"{_SYMBOLS[number % 6] if plain else '•'} {output.shown(label)}", colour
            )
            legend.append(key.string(plain))
            figure.draw(line)
            heights.update((y.min(), y.max()))
            last = max(last, int(x[-1]))
    ticks = sorted({round(at) for at in np.linspace(0, last, max(2, size[0] // 16))})
    figure.ruler("x").ticks(ticks, [str(tick) for tick in ticks])
    if log and len(heights) > 1:  # Around a single value, plotext takes the axis down to 0.
        figure.ruler("y").scale("log")
    # The legend goes below, because plotext's own legend would cover the curves.
    return "\n".join([figure.build().string(plain).rstrip(), *(legend if len(curves) > 1 else ())])


def plot(paths: list[str], options: Options) -> None:
    if not options.as_json and importlib.util.find_spec("plotext") is None:
        raise OnwardError("`onward plot` needs plotext. Install onward's `plot` extra.")
    runs, summaries = zip(*runs_in(paths), strict=True)
    named, readers = list(zip(labels(summaries), runs, strict=True)), {}
    for label, run in named:
        readers[label] = Curves(run)
        readers |= {f"{label} {words}": curves for words, curves in set_aside(run).items()}
    branches = [(label, each) for label, run in named for each in run.metadata.branches]
    screen = Console()
    plain = not screen.is_terminal or screen.no_color
    while True:
        live = options.follow and any(run.status == "running" for run in runs)
        by_run = {label: reader.update() for label, reader in readers.items()}
        logged = list(dict.fromkeys(name for curves in by_run.values() for name in curves))
        if not logged and not live:
            raise OnwardError("Nothing has been logged yet.")
        names = chosen(logged, options.metrics) if logged else []
        charts = {
            n: {label: curves[n] for label, curves in by_run.items() if n in curves} for n in names
        }
        if options.as_json:
            points = {
                n: {k: [a.tolist() for a in thinned(c, 1000)] for k, c in charts[n].items()}
                for n in names
            }
            output.print_json(points, indent=None)
        else:
            drawn = names if options.metrics else names[:_MOST_BY_DEFAULT]
            size = max(20, screen.width), max(9, min(20, (screen.height - 1) // max(1, len(drawn))))
            text = "\n".join(_chart(name, charts[name], size, options.log, plain) for name in drawn)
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
