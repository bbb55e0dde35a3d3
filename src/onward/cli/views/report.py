"""`onward report`: one HTML file that needs no network."""

import base64
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from onward import files
from onward.cli.views.charts import Charts, Line, View
from onward.cli.views.curves import averaged, thinned
from onward.cli.views.listing import table_of
from onward.cli.views.output import refuse_to_overwrite, shown
from onward.cli.views.summary import labels, runs_in
from onward.errors import OnwardError
from onward.rundir.reader import RunReader

_BUCKETS = 1000
_PICTURES_PER_NAME = 8
_PICTURE_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}


def _points(line: Line) -> dict[str, Any]:
    x, y = line.curve
    means = averaged(line.curve, _BUCKETS)
    raw = thinned(line.curve, _BUCKETS) if line.spread is None else means
    return {
        "run": line.group,
        "aside": line.aside,
        "raw": [a.tolist() for a in raw],
        "means": [a.tolist() for a in means],
        # It is not finite where the mean is not, so that it has the same buckets.
        "spread": None
        if line.spread is None
        else averaged((x, line.spread + y * 0), _BUCKETS)[1].tolist(),
        "broken": [line.first_broken[1]] if line.first_broken else [],
    }


def _pictures(run: RunReader) -> dict[str, list[tuple[str, str]]]:
    """For each folder of `media`, a few from the first to the last, as captions and data URLs."""
    folders: dict[str, list[Path]] = {}
    for path in map(Path, run.files("media")):
        if path.suffix.lower() in _PICTURE_TYPES:
            folders.setdefault(path.parent.name, []).append(path)

    def embedded(path: Path) -> tuple[str, str]:
        content = base64.b64encode(run.read(path.as_posix())).decode()
        number = path.stem.removeprefix("step-")
        caption = f"step {int(number)}" if number.isdecimal() else path.stem
        return caption, f"data:image/{_PICTURE_TYPES[path.suffix.lower()]};base64,{content}"

    return {
        name: [
            embedded(paths[n])
            for n in np.unique(np.linspace(0, len(paths) - 1, _PICTURES_PER_NAME).astype(int))
        ]
        for name, paths in folders.items()
    }


def report(paths: list[str], target: Path, view: View) -> None:
    try:
        import jinja2

        library = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    except ImportError:
        raise OnwardError(
            "A report needs plotly and Jinja2. Install onward's `report` extra."
        ) from None
    refuse_to_overwrite(target, ".html")
    runs, summaries = zip(*runs_in(paths), strict=True)
    charts = Charts(runs, summaries, view)
    lines = charts.update()
    group_of = {run: group for group, members in enumerate(charts.groups) for run in members}
    branches = [
        [
            (x.kind, charts.place(first, np.array([x.step])).item())
            for x in summaries[first].branches
        ]
        for first, *_ in charts.groups
    ]
    header, *rows = table_of(list(summaries))
    templates = resources.files("onward.cli") / "templates"
    environment = jinja2.Environment(autoescape=True)
    page = environment.from_string((templates / "report.html").read_text("utf-8")).render(
        header=header,
        rows=[[shown(value) for value in row] for row in rows],
        data={
            "runs": charts.labels,
            "groups": list(map(group_of.get, range(len(runs)))),
            "x": view.x_title,
            "charts": [(name, list(map(_points, each))) for name, each in lines.items()],
            "branches": branches,
        },
        pictures=list(zip(labels(summaries), map(_pictures, runs), strict=True)),
        smoothing=view.smooth,
        library=library,
        script=(templates / "report.js").read_text("utf-8"),
    )
    try:
        files.write_text(target, page)
    except OSError as error:
        raise OnwardError(f"Cannot write {target}: {error.strerror}.") from None
    print(f"Wrote {target}.")
