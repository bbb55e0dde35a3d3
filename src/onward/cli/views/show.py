"""`onward show` and `onward diff`."""

import dataclasses
import difflib
import os
import shlex
from typing import Any

from onward.cli.views import output
from onward.cli.views.output import printable, shown
from onward.cli.views.summary import differing_keys, summarize
from onward.metrics.rows import Row
from onward.rundir.metadata import continuation
from onward.rundir.stored_run import StoredRun


def _way_on(run: StoredRun) -> str:
    """By the folder's name, which holds even if the config files have changed since."""
    attempt = run.opened_with["attempts"][-1]
    place = run.dir if isinstance(run.dir, str) else os.path.abspath(run.dir)
    # A variable and not the flag, which only a script that calls `parse_args` would take.
    command = f"ONWARD_RESUME={shlex.quote(place)} {shlex.join(continuation(attempt['command']))}"
    return f"cd {shlex.quote(attempt['cwd'])} && {command}"


def show(place: str, as_json: bool) -> None:
    run = StoredRun(place)
    summary, attempts = summarize(run), run.opened_with["attempts"]
    if attempts[-1]["status"] == "running" and summary.status == "crashed":
        attempts[-1].update(status="crashed", reason="killed")
        summary.reason = "killed"
    way_on = _way_on(run) if summary.status in ("paused", "crashed") else None
    if as_json:
        more = {"attempts": attempts, "checkpoints": run.checkpoints, "continue": way_on}
        output.print_json(dataclasses.asdict(summary) | more)
        return
    best = summary.best
    facts = {
        "run": summary.dir,
        "status": summary.status + (f" ({summary.reason})" if summary.reason else ""),
        "step": f"{summary.step} of {summary.steps}" if summary.steps else summary.step,
        "seed": summary.config["seed"],
        "latest": "  ".join(f"{name} {shown(value)}" for name, value in summary.latest.items()),
        "best": best and f"{best['name']} {shown(best['value'])} at step {best['step']}",
        "checkpoints": ", ".join(map(str, run.checkpoints)) or "none",
        "continue": way_on,
    }
    for name, value in facts.items():
        if value not in (None, ""):
            print(f"{name:<12} {shown(value)}")
    print()
    rows = [
        [
            *(number, each["started"][:19].replace("T", " "), each["status"]),
            *(f"{each['from_step']} to {each.get('to_step', '?')}", each["host"], each["ranks"]),
            *((each["git_commit"] or "")[:8], each["reason"]),
        ]
        for number, each in enumerate(attempts, 1)
    ]
    output.print_table(
        ["attempt", "started", "status", "steps", "host", "ranks", "commit", "reason"], rows
    )
    for number, each in enumerate(attempts, 1):
        for change in each["changes"]:
            print(f"Before attempt {number}: {shown(change)}")


def first_difference(a: list[Row], b: list[Row]) -> dict[str, Any] | None:
    """The first step and name that both have logged, with other values."""

    def by_step(rows: list[Row]) -> dict[int, Row]:
        merged: dict[int, Row] = {}
        for row in rows:
            merged.setdefault(row["step"], {}).update(row)
        return merged

    ours, theirs = by_step(a), by_step(b)
    for step in sorted(ours.keys() & theirs.keys()):
        for name, value in ours[step].items() if ours[step] != theirs[step] else ():
            if name in theirs[step] and repr(value) != repr(theirs[step][name]):
                return {"step": step, "name": name, "a": value, "b": theirs[step][name]}
    return None


def _differences(a: dict[str, Any], b: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: [a.get(key), b.get(key)] for key in {**a, **b} if a.get(key) != b.get(key)}


def diff(places: tuple[str, str], as_json: bool) -> None:
    runs = [StoredRun(place) for place in places]
    summaries, journals = [summarize(run) for run in runs], [run.opened_with for run in runs]
    last = [journal["attempts"][-1] for journal in journals]
    versions = [{**each["environment"], "git commit": each["git_commit"]} for each in last]
    scripts = [
        run.read(f"code/{os.path.basename(journal['identity']['script']) or 'none'}")
        .decode(errors="replace")
        .splitlines()
        for run, journal in zip(runs, journals, strict=True)
    ]
    rows = [run.metrics for run in runs]
    found: dict[str, Any] = {
        "config": {
            key: [s.config.get(key) for s in summaries] for key in differing_keys(summaries)
        },
        "versions": _differences(*versions),
        "code": sorted(_differences(*(journal["code"] for journal in journals))),
        "script": list(difflib.unified_diff(scripts[0], scripts[1], *places, lineterm="", n=2)),
        "metrics": first_difference(*rows),
    }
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
