"""`onward show`."""

import dataclasses
import os
import shlex

import msgspec

from onward.cli.views import output
from onward.cli.views.output import shown
from onward.cli.views.summary import summarize
from onward.cli.views.time_spent import TimeSpent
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
    spent = TimeSpent.of(run)
    if as_json:
        more = {
            "attempts": msgspec.to_builtins(attempts),
            "findings": msgspec.to_builtins(run.metadata.findings),
            "checkpoints": run.checkpoints,
            "continue": command,
            "time": spent.as_json(),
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
        **spent.facts(),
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
    for warning in spent.warnings():
        print(warning)
    for finding in run.metadata.findings:
        state = "accepted" if finding.accepted else "stops a resume" if finding.stops else "noted"
        print(f"Found at step {finding.step} ({state}): {shown(finding.message)}")
