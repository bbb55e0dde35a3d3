"""Bringing a copy of a run to any step, by training again from the checkpoint before it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onward.backends.protocol import Array
from onward.checkpoints import manifest as manifests
from onward.checkpoints.checkpoint import Checkpoint
from onward.cli.past import Past, surroundings
from onward.cli.rerun import rerun, scratch_folder
from onward.errors import OnwardError, listed
from onward.run.checks.digests import BATCH, CONDITIONS, LOSS, SAMPLES, STEP, WEIGHTS
from onward.rundir import metadata as run_metadata
from onward.rundir.reader import RunReader

_MOST_WEIGHTS = 20  # The number of steps whose weights are compared.
_PARTS = {SAMPLES: "samples", BATCH: "batch", LOSS: "loss", WEIGHTS: "weights"}


class Reached(NamedTuple):
    """A run's folder that stands at a step. It is scratch, with attempts of its own."""

    folder: Path
    checkpoint: Checkpoint | None  # None at step 0.


@contextlib.contextmanager
def reaching(past: Past, step: int, beside: Path) -> Iterator[Reached]:
    """The scratch folder is in `beside`, so that checkpoints can be linked into a run there."""
    if step > (last := past.last_step()):
        raise OnwardError(
            f"{past.run.name} has come only to step {last}. Choose a step up to that."
        )
    beside.mkdir(parents=True, exist_ok=True)
    with scratch_folder(beside) as scratch:
        folder = scratch / "run"
        start = first.step if (first := past.copy_start(folder, step)) else 0
        if start < step:
            _train(past, folder, start, step)
        path = folder / "checkpoints" / manifests.folder_name(step)
        if step and not path.exists():
            raise OnwardError(
                f"The script cannot be saved at step {step}, since it ends before that step or "
                f"cannot be resumed there. It has saved {listed(manifests.steps_in(path.parent))}."
            )
        yield Reached(folder, Checkpoint.open(path) if path.exists() else None)


def _train(past: Past, folder: Path, start: int, end: int) -> None:
    """Each stretch of steps is taken with the config, the command and the ranks that it had."""
    print(
        f"Step {end} has no checkpoint to go on from. Training to it from step {start}.", flush=True
    )
    recorded, metadata = past.digests(start, end), past.run.metadata.replace(step=start)
    with_weights = recorded[recorded[:, WEIGHTS] > 0, STEP][-_MOST_WEIGHTS:].tolist()
    stretches, verdicts = past.stretches(start, end), set()
    for (number, last), following in zip(stretches, [*stretches[1:], None], strict=True):
        attempt = past.attempts[number - 1]
        if following and _is_alike(past, number, following[0]):
            continue
        run_metadata.write(folder, past.use_config(number, folder, metadata))
        cwd, variables = surroundings(attempt)
        rerun(
            past.arguments.words(attempt, folder),
            attempt.ranks,
            folder.parent,
            {"weights": with_weights},
            cwd=cwd,
            variables=variables,
            resume=folder,
            seed=attempt.seed,
            stop_at=last,
            checkpoint_every=10**12,
            keep=1,
        )
        metadata = (again := Past(RunReader(folder))).run.metadata
        is_same = metadata.attempts[-1].environment == attempt.environment
        verdicts.add(_compare(recorded, again.digests(start, last), has_same_machine=is_same))
        start = last
    print(max(verdicts, key=len), flush=True)


def _is_alike(past: Past, *numbers: int) -> bool:
    one, other = (past.attempts[number - 1] for number in numbers)
    facts = [(past.arguments.words(x, Path()), x.environment, x.seed) for x in (one, other)]
    return facts[0] == facts[1] and past.config(numbers[0]) == past.config(numbers[1])


def _compare(recorded: Array, now: Array, *, has_same_machine: bool) -> str:
    """Raise if the steps differ. Otherwise return a sentence that says what was compared."""
    _, rows, own = np.intersect1d(recorded[:, STEP], now[:, STEP], return_indices=True)
    before, now = recorded[rows], now[own]
    if not len(before):
        return "The run has no digests of those steps, so they could not be compared."
    has_bits = has_same_machine and before[:, CONDITIONS].all() and now[:, CONDITIONS].all()
    columns = list(_PARTS) if has_bits else [SAMPLES]
    for row, column in np.argwhere(((now != before) & (now > 0) & (before > 0))[:, columns])[:1]:
        raise OnwardError(
            f"Step {now[row, STEP]} did not repeat the run's own: it differs in its "
            f"{_PARTS[columns[column]]}. The code or the data has changed, or the script does not "
            "resume exactly. Nothing was changed. Put that right, or choose a step that has a "
            "checkpoint."
        )
    if has_bits:
        return "Those steps repeated the run bit for bit."
    return (
        "Those steps had the run's samples. On this machine or these kernels, the bits may differ."
    )
