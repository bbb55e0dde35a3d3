"""`onward show` and `onward diff`."""

import dataclasses
import difflib
import os
import shlex
from collections.abc import Iterator
from typing import Any

import msgspec

from onward.cli.views import output
from onward.cli.views.output import printable, shown
from onward.cli.views.summary import differing_keys, summarize
from onward.metrics.rows import Row
from onward.rundir.metadata import continuation
from onward.rundir.reader import RunReader


def _continue_command(run: RunReader) -> str:
    """It names the folder, so it works even if the config files have changed since."""
    attempt = run.metadata.attempts[-1]
    place = run.dir if isinstance(run.dir, str) else os.path.abspath(run.dir)
    # A variable and not the flag, which only a script that calls `parse_args` would take.
    command = f"ONWARD_RESUME={shlex.quote(place)} {shlex.join(continuation(attempt.command))}"
    return f"cd {shlex.quote(attempt.cwd)} && {command}"


def show(place: str, as_json: bool) -> None:
    run = RunReader(place)
    summary, attempts = summarize(run), run.metadata.attempts
    if attempts[-1].status == "running" and summary.status == "crashed":
        attempts = [*attempts[:-1], attempts[-1].as_killed()]
        summary = dataclasses.replace(summary, reason=attempts[-1].reason)
    command = _continue_command(run) if summary.status in ("paused", "crashed") else None
    if as_json:
        more = {
            "attempts": msgspec.to_builtins(attempts),
            "findings": msgspec.to_builtins(run.metadata.findings),
            "checkpoints": run.checkpoints,
            "continue": command,
        }
        output.print_json(summary.as_json() | more)
        return
    best = summary.best
    facts = {
        "run": summary.dir,
        "status": summary.status + (f" ({summary.reason})" if summary.reason else ""),
        "step": f"{summary.step} of {summary.steps}" if summary.steps else summary.step,
        "seed": summary.config["seed"],
        "latest": "  ".join(f"{name} {shown(value)}" for name, value in summary.latest.items()),
        "best": best and f"{best['name']} {shown(best['value'])} at step {best['step']}",
        "branches": "; then ".join(each.described() for each in summary.branches),
        "checkpoints": ", ".join(map(str, run.checkpoints)) or "none",
        "continue": command,
    }
    for name, value in facts.items():
        if value not in (None, ""):
            print(f"{name:<12} {shown(value)}")
    print()
    rows = [
        [
            *(number, each.started[:19].replace("T", " "), each.status),
            *(
                f"{each.from_step} to {'?' if each.to_step is None else each.to_step}",
                each.host,
                each.ranks,
            ),
            *((each.git_commit or "")[:8], each.reason),
        ]
        for number, each in enumerate(attempts, 1)
    ]
    output.print_table(
        ["attempt", "started", "status", "steps", "host", "ranks", "commit", "reason"], rows
    )
    for number, each in enumerate(attempts, 1):
        for change in each.changes:
            print(f"Before attempt {number}: {shown(change)}")
        if each.verdict:
            print(f"Attempt {number}: {shown(each.verdict)}.")
    for finding in run.metadata.findings:
        state = "accepted" if finding.accepted else "stops a resume" if finding.stops else "noted"
        print(f"Found at step {finding.step} ({state}): {shown(finding.message)}")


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


def diff(places: tuple[str, str], as_json: bool) -> None:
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
