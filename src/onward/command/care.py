"""`onward stop` and `onward verify`."""

from collections.abc import Callable
from pathlib import Path

from onward.ground.errors import DamageError, OnwardError
from onward.ground.folder import manifest
from onward.ground.folder.journal import STOP_FILE
from onward.run.sources import checkpoint_at
from onward.run.stored import open_run


def stop(folder: Path) -> None:
    if (status := open_run(folder).status) != "running":
        raise OnwardError(f"{folder} is {status}, so there is nothing to stop.")
    (folder / STOP_FILE).touch()
    print(f"Asked {folder} to save and exit after its step.")


def verify(place: str) -> bool:
    run, whole = open_run(place), True

    def check(name: str, read: Callable[[], object]) -> None:
        nonlocal whole
        try:
            read()
            print(f"ok       {name}")
        except (OnwardError, OSError) as error:
            print(f"DAMAGED  {name}: {error}")
            whole = False

    def check_checkpoint(step: int) -> None:
        try:
            with checkpoint_at(run.dir, step) as checkpoint:
                checkpoint.verify()
        except OnwardError:
            if step in run.checkpoints:  # Else a live run rotated it away meanwhile.
                raise
            return
        if last < min(step, checkpoint.manifest["metrics"]["last"]["step"]):
            raise DamageError(f"its files are whole, but metrics.jsonl ends at step {last}.")

    steps, reached, rows = run.checkpoints, run.journal()["step"], []
    check("config.yaml", lambda: run.config)
    check("metrics.jsonl", lambda: rows.extend(run.metrics[-1:]))
    last = rows[0]["step"] if rows else -1
    for step in steps:
        check(f"checkpoints/{manifest.folder_name(step)}", lambda: check_checkpoint(step))  # noqa: B023
    if reached and not steps:
        print(f"DAMAGED  checkpoints: the run reached step {reached}, and has none.")
    return whole and bool(steps or not reached)
