"""`onward ls`: a table of runs."""

import fnmatch
import math
import operator
import re
import statistics
from collections.abc import Sequence
from typing import Any

from onward.cli.views import output
from onward.cli.views.summary import (
    Summary,
    by_seed,
    differing_keys,
    keys_that_count,
    labels,
    runs_in,
)
from onward.config.read_yaml import read_yaml
from onward.config.scalars import scalar
from onward.errors import OnwardError, nearest

_STATUSES = ("running", "paused", "crashed", "finished", "evaluated")
_KEYS_IN_VIEW = 2  # On a narrow terminal, further config keys give way to the metrics.
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


def _metrics(summary: Summary) -> dict[str, Any]:
    best = {f"best {summary.best['name']}": summary.best["value"]} if summary.best else {}
    named = summary.latest.items()  # A logged `lr` must not hide the config's.
    return best | {f"last {name}" if name in summary.config else name: v for name, v in named}


def _fields(summary: Summary) -> dict[str, Any]:
    """Return every value that `--sort` and `--where` can name."""
    basics = {"run": summary.name, "status": summary.status, "step": summary.step}
    best = summary.best and summary.best["value"]
    return {
        **summary.config,
        **_metrics(summary),
        **basics,
        "updated": summary.updated,
        "best": best,
    }


def _check_key(key: str, summaries: Sequence[Summary]) -> None:
    known = {name for summary in summaries for name in _fields(summary)}
    if key not in known:
        raise OnwardError(f"No run has a column, key or metric `{key}`.{nearest(key, known)}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)


def _matching(summaries: list[Summary], condition: str) -> list[Summary]:
    parsed = re.fullmatch(r"\s*(.+?)\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", condition)
    if parsed is None or parsed[3][:1] in ("<", ">", "="):
        raise OnwardError(f"`{condition}` is not a condition like status=paused or 'loss<0.1'.")
    key, sign, text = parsed.groups()
    _check_key(key, summaries)
    wanted = read_yaml(text, "--where") if text[:1] == "[" else scalar(text)
    if key == "status" and not fnmatch.filter(_STATUSES, text):
        raise OnwardError(f"No status is `{text}`. They are {', '.join(_STATUSES)}.")
    if sign in _COMPARISONS and not _is_number(wanted):
        raise OnwardError(f"`{sign}` compares with a number, not with `{text}`.")

    def holds(value: Any) -> bool:
        if sign in _COMPARISONS:
            return _is_number(value) and _COMPARISONS[sign](value, wanted)
        equal = fnmatch.fnmatchcase(value, text) if isinstance(value, str) else value == wanted
        return bool(equal) != (sign == "!=")

    return [summary for summary in summaries if holds(_fields(summary).get(key))]


def _sorted(summaries: list[Summary], key: str) -> list[Summary]:
    """Sort by `key`, or in reverse by `-key`. Runs without the value always come last."""
    name = key.removeprefix("-")
    _check_key(name, summaries)
    pairs = [(_fields(summary).get(name), summary) for summary in summaries]
    absent = [summary for value, summary in pairs if value is None or value != value]
    present = [(value, summary) for value, summary in pairs if value is not None and value == value]
    present.sort(
        key=lambda p: (0, p[0]) if _is_number(p[0]) else (1, str(p[0])), reverse=key != name
    )
    return [summary for _, summary in present] + absent


def _by_seed(summaries: list[Summary]) -> list[dict[str, Any]]:
    """Group the runs that differ only in their seed, with each metric's mean and spread.

    An unfinished run counts only if no run of its group is finished. Runs that `--fresh` moved
    aside do not count.
    """
    groups, rows = by_seed(summaries), []
    keys = [key for key in keys_that_count([each for x in groups for each in x]) if key != "seed"]
    for members in groups:
        metrics, done = {}, [summary for summary in members if summary.status == "finished"]
        for name in dict.fromkeys(name for summary in members for name in _metrics(summary)):
            found = [_metrics(summary).get(name) for summary in done or members]
            if values := [value for value in found if isinstance(value, int | float)]:
                finite = len(values) > 1 and all(map(math.isfinite, values))
                spread = statistics.stdev(values) if finite else None
                metrics[name] = {"mean": sum(values) / len(values), "std": spread}
        finished = len(done)
        config = {key: members[0].config.get(key) for key in keys}
        rows.append(
            {"runs": len(members), "finished": finished, "config": config, "metrics": metrics}
        )
    return rows


def _grouped_table(groups: list[dict[str, Any]], for_csv: bool) -> list[list[Any]]:
    names = list(dict.fromkeys(name for group in groups for name in group["metrics"]))
    titles = [f"{name} {part}" for name in names for part in ("mean", "std")] if for_csv else names
    table = [["runs", "finished", *groups[0]["config"], *titles]]
    for group in groups:
        row = [group["runs"], group["finished"], *group["config"].values()]
        for name in names:
            mean, spread = group["metrics"].get(name, {"mean": None, "std": None}).values()
            text = output.shown(mean) + ("" if spread is None else f" ± {spread:.2g}")
            row += [mean, spread] if for_csv else [text]
        table.append(row)
    return table


def _last_branch(summary: Summary) -> str | None:
    if not summary.branches:
        return None
    last = summary.branches[-1]
    return f"{last.name} at {last.step}" if last.kind == "fork" else f"rewound to {last.step}"


def table_of(summaries: list[Summary], *, raw: bool = False) -> list[list[Any]]:
    """Return the header and a row for each run. With `raw`, steps and times are not formatted."""
    keys = differing_keys(summaries)
    names = list(dict.fromkeys(name for summary in summaries for name in _metrics(summary)))
    names.sort(key=lambda name: (not name.startswith("best "), "/" not in name))
    has_branches = any(summary.branches for summary in summaries)
    table = [
        [
            "run",
            "status",
            *(("step", "steps", "updated") if raw else ("step", "age")),
            *["branch"] * has_branches,
            *keys,
            *names,
        ]
    ]
    for label, summary in zip(labels(summaries), summaries, strict=True):
        progress = f"{summary.step}/{summary.steps}" if summary.steps else summary.step
        when = (
            (summary.step, summary.steps, summary.updated)
            if raw
            else (progress, output.age(summary.updated))
        )
        values = (*map(summary.config.get, keys), *map(_metrics(summary).get, names))
        table.append(
            [label, summary.status, *when, *[_last_branch(summary)] * has_branches, *values]
        )
    return table


def ls(paths: list[str], where: list[str], sort: str, seeds: bool, form: str) -> None:
    everything = summaries = _sorted([summary for _, summary in runs_in(paths)], sort)
    for condition in where:
        kept = set(map(id, _matching(everything, condition)))
        summaries = [summary for summary in summaries if id(summary) in kept]
    if form == "json":
        output.print_json(_by_seed(summaries) if seeds else [x.as_json() for x in summaries])
        return
    if form == "csv":
        table = _table(summaries, seeds, for_csv=True)
        output.print_csv([[str(v) if isinstance(v, list | dict) else v for v in x] for x in table])
        return
    # Scripts have few keys and metrics in common, so in one table most cells would be empty.
    by_script: dict[str, list[Summary]] = {}
    for summary in summaries:
        by_script.setdefault(summary.config["script"], []).append(summary)
    for number, (script, alike) in enumerate(by_script.items() or [("", [])]):
        if len(by_script) > 1:
            print("\n" * bool(number) + output.shown(script or "(no script)"))
        header, *rows = _table(alike, seeds, for_csv=False)
        output.print_table(header, rows, expendable=differing_keys(alike)[_KEYS_IN_VIEW:])


def _table(summaries: list[Summary], seeds: bool, *, for_csv: bool) -> list[list[Any]]:
    groups = _by_seed(summaries) if seeds else []
    return _grouped_table(groups, for_csv) if groups else table_of(summaries, raw=for_csv)
