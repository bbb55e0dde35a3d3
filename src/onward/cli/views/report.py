"""`onward report`: one HTML file that needs no network."""

import base64
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from onward import files
from onward.cli.views.curves import Curve, Curves, averaged, set_aside, thinned
from onward.cli.views.listing import table_of
from onward.cli.views.output import refuse_to_overwrite, shown
from onward.cli.views.summary import labels, runs_in
from onward.errors import OnwardError
from onward.rundir.reader import RunReader

_BUCKETS = 1000
_PICTURES_PER_NAME = 8
_PICTURE_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}


def _points(curve: Curve) -> dict[str, Any]:
    raw, means = thinned(curve, _BUCKETS), averaged(curve, _BUCKETS)
    broken = curve[0][~np.isfinite(curve[1])]
    return {
        "raw": [a.tolist() for a in raw],
        "means": [a.tolist() for a in means],
        "broken": broken[:1].tolist(),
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


def report(paths: list[str], target: Path) -> None:
    try:
        import jinja2

        library = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    except ImportError:
        raise OnwardError(
            "A report needs plotly and Jinja2. Install onward's `report` extra."
        ) from None
    refuse_to_overwrite(target, ".html")
    runs, summaries = zip(*runs_in(paths), strict=True)
    charts: dict[str, list[dict[str, Any]]] = {}
    for number, run in enumerate(runs):
        for words, curves in {"": Curves(run), **set_aside(run)}.items():
            for name, curve in curves.update().items():
                charts.setdefault(name, []).append(
                    {"run": number, "aside": words, **_points(curve)}
                )
    header, *rows = table_of(list(summaries))
    templates = resources.files("onward.cli") / "templates"
    environment = jinja2.Environment(autoescape=True)
    page = environment.from_string((templates / "report.html").read_text("utf-8")).render(
        header=header,
        rows=[[shown(value) for value in row] for row in rows],
        data={
            "runs": labels(summaries),
            "charts": list(charts.items()),
            "branches": [[(x.kind, x.step) for x in each.branches] for each in summaries],
        },
        pictures=list(zip(labels(summaries), map(_pictures, runs), strict=True)),
        library=library,
        script=(templates / "report.js").read_text("utf-8"),
    )
    try:
        files.write_text(target, page)
    except OSError as error:
        raise OnwardError(f"Cannot write {target}: {error.strerror}.") from None
    print(f"Wrote {target}.")
