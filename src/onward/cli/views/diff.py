"""`onward diff`."""

import difflib
import os
from collections.abc import Iterator
from typing import Any

from onward.cli.views import output
from onward.cli.views.output import printable, shown
from onward.cli.views.summary import differing_keys, summarize
from onward.metrics.rows import Row
from onward.rundir.reader import RunReader


def differences(a: list[Row], b: list[Row]) -> Iterator[dict[str, Any]]:
    """Each step and name that both have logged with other values, from the first."""

    def by_step(rows: list[Row]) -> dict[int, Row]:
        merged: dict[int, Row] = {}
        for row in rows:
            merged.setdefault(row["step"], {}).update(row)
        return merged

    first, second = by_step(a), by_step(b)
    for step in sorted(first.keys() & second.keys()):
        for name, value in first[step].items() if first[step] != second[step] else ():
            if name in second[step] and repr(value) != repr(second[step][name]):
                yield {"step": step, "name": name, "a": value, "b": second[step][name]}


def _changed_keys(a: dict[str, Any], b: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: [a.get(key), b.get(key)] for key in {**a, **b} if a.get(key) != b.get(key)}


def diff(places: tuple[str, str], with_weights: bool, as_json: bool) -> None:
    runs = [RunReader(place) for place in places]
    summaries, metadatas = [summarize(run) for run in runs], [run.metadata for run in runs]
    last = [metadata.attempts[-1] for metadata in metadatas]
    versions = [{**each.environment, "git commit": each.git_commit} for each in last]
    scripts = [
        run.read(f"code/{os.path.basename(metadata.identity.script) or 'none'}")
        .decode(errors="replace")
        .splitlines()
        for run, metadata in zip(runs, metadatas, strict=True)
    ]
    rows = [run.metrics for run in runs]
    found: dict[str, Any] = {
        "config": {
            key: [s.config.get(key) for s in summaries] for key in differing_keys(summaries)
        },
        "versions": _changed_keys(*versions),
        "code": sorted(_changed_keys(*(metadata.code for metadata in metadatas))),
        "script": list(difflib.unified_diff(scripts[0], scripts[1], *places, lineterm="", n=2)),
        "metrics": next(differences(*rows), None),
    }
    if with_weights:
        from onward.cli.views.weights_diff import compare, described

        found["weights"] = compare(*runs)
    if as_json:
        output.print_json(found)
        return
    differing = found["config"] | found["versions"]
    if differing:
        output.print_table(["differs", *places], [[key, *pair] for key, pair in differing.items()])
    else:
        print("The config and the versions are the same.")
    print(
        f"The code differs in {shown(', '.join(found['code']))}."
        if found["code"]
        else "The code is the same."
    )
    if found["script"]:
        print(printable("\n".join(found["script"])))
    if (parting := found["metrics"]) is not None:
        print(
            shown(
                "The logged values part at step {step}: {name} is {a!r} and {b!r}.".format(
                    **parting
                )
            )
        )
    else:
        common = min(each[-1]["step"] if each else 0 for each in rows)
        print(f"The values that both have logged are the same, up to step {common}.")
    for line in described(found["weights"]) if with_weights else ():
        print(shown(line))
