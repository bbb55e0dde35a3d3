"""Running a user's script in a scratch folder, for `onward check` and `onward replay`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onward import launcher
from onward.errors import OnwardError
from onward.launcher import PAUSED

# Whatever the script, its config or the shell ask for, nothing real is touched.
_HARMLESS = {
    "mirror": "none",
    "fresh": 0,
    "resume": 0,
    "eval_only": 0,
    "tensorboard": 0,
    "time_limit": 0,
}


@contextlib.contextmanager
def scratch_folder(within: Path | None = None) -> Iterator[Path]:
    """It may hold gigabytes of checkpoints, so it also goes when SIGTERM ends the command."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    prefix = ".onward-" if within else "onward-"
    try:
        with tempfile.TemporaryDirectory(None, prefix, within, ignore_cleanup_errors=True) as name:
            yield Path(name).absolute()
    finally:
        signal.signal(signal.SIGTERM, before)


def python(ranks: int, words: Sequence[str]) -> list[str]:
    return [
        sys.executable,
        *(["-m", "onward", "run", "-n", str(ranks)] if ranks > 1 else []),
        *words,
    ]


def rerun(
    words: Sequence[str],
    ranks: int,
    folder: Path,
    probe: dict[str, Any],
    *,
    cwd: str | None = None,
    variables: dict[str, str] | None = None,
    may_fail: bool = False,
    **settings: Any,
) -> None:
    """The run goes to `folder/run`, and the probe's answers to `folder`."""
    folder.mkdir(exist_ok=True)
    chosen = {**_HARMLESS, "dir": folder / "run", **settings}
    environment = {**os.environ, **(variables or {})}
    environment |= {f"ONWARD_{name.upper()}": str(value) for name, value in chosen.items()}
    environment[launcher.PROBE] = json.dumps({"folder": str(folder), **probe})
    output = None if probe.get("debug") else subprocess.PIPE
    done = subprocess.run(
        python(ranks, words),
        cwd=cwd,
        env=environment,
        stdout=output,
        stderr=output and subprocess.STDOUT,
        check=False,
    )
    answered = may_fail and (folder / "step.json").exists()
    if done.returncode not in (0, PAUSED) and not answered:
        tail = (done.stdout or b"").decode(errors="replace").splitlines()[-25:]
        raise OnwardError("\n".join([f"The script failed with status {done.returncode}:", *tail]))
    if not (folder / "run" / "run.json").exists():
        raise OnwardError("The script ended without calling `onward.start`.")


def answer(folder: Path, name: str) -> Any:
    path = folder / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None
