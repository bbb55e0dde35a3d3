"""`onward verify`."""

import functools
from collections.abc import Callable
from typing import Any

from onward.checkpoints import manifest
from onward.cli.views.output import print_json, shown
from onward.errors import DamageError, OnwardError
from onward.rundir.reader import RunReader
from onward.rundir.sources import checkpoint_at
from onward.rundir.stored_run import open_run


def _problem(read: Callable[[], object]) -> str | None:
    try:
        read()
    except (OnwardError, OSError) as error:
        return str(error)
    return None


def _check_checkpoint(run: RunReader, step: int, logged_to: int) -> None:
    try:
        with checkpoint_at(run.dir, step) as checkpoint:
            checkpoint.verify()
    except OnwardError:
        if step in run.checkpoints:  # Otherwise a live run rotated it away meanwhile.
            raise
        return
    if logged_to < min(step, checkpoint.manifest.metrics.last_step["step"]):
        raise DamageError(f"its files are whole, but metrics.jsonl ends at step {logged_to}.")


def verify(source: str, as_json: bool) -> bool:
    run, rows = RunReader(source), list[dict[str, Any]]()
    steps = run.checkpoints  # Before the metrics, which a live run writes first.
    problems = {"config.yaml": _problem(lambda: open_run(source).config)}
    problems["metrics.jsonl"] = _problem(lambda: rows.extend(run.metrics[-1:]))
    for step in steps:
        check = functools.partial(_check_checkpoint, run, step, rows[0]["step"] if rows else -1)
        problems[f"checkpoints/{manifest.folder_name(step)}"] = _problem(check)
    if (reached := run.metadata.step) and not steps:
        problems["checkpoints"] = f"the run reached step {reached}, and has none."
    if as_json:
        print_json(problems)
    for name, problem in () if as_json else problems.items():
        print(f"DAMAGED  {name}: {shown(problem)}" if problem else f"ok       {name}")
    return not any(problems.values())
