"""Finding a checkpoint, or model weights, from a path or a URL that the user gave."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from onward import active_run
from onward.checkpoints import manifest as manifests
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.manifest import Manifest
from onward.checkpoints.weights import Weights
from onward.errors import CheckpointError, DamageError, listed
from onward.rundir.remote import RemoteRun, is_mirror
from onward.storage import Location, is_url

# A step, "best", "last", or None for the best if there is one and otherwise the last.
Which = int | str | None

_TRIES = 5


def _chosen_step(
    run: object, steps: list[int], read: Callable[[int], Manifest], which: Which
) -> int:
    if not steps:
        raise CheckpointError(f"{run} has no checkpoint.")
    if which in (None, "best"):
        last = read(steps[-1])
        best = None if which is None and last.final else last.best
        if best is None and which == "best":
            raise CheckpointError(
                f"{run} has no best checkpoint, since no value was logged for a rule such as "
                'best="max test/accuracy". Ask for step="last".'
            )
        which = best.step if best else "last"
    if which != "last" and which not in steps:
        raise CheckpointError(f"{run} has no checkpoint of step {which!r}. It has {listed(steps)}.")
    return steps[-1] if which == "last" else int(which or 0)


@contextlib.contextmanager
def checkpoint_at(source: Path | str, which: Which = None) -> Iterator[Checkpoint]:
    """Open a checkpoint of a run, or the checkpoint that `source` names.

    A live run may delete it meanwhile. A checkpoint at a URL is downloaded, and deleted when the
    block ends.
    """
    with contextlib.ExitStack() as stack:
        for tries_left in reversed(range(_TRIES)):
            try:
                checkpoint = stack.enter_context(_opened(source, which)).held()
                break
            except (DamageError, FileNotFoundError):
                if not tries_left:  # Otherwise a live run may have just rotated it away.
                    raise
        yield checkpoint


@contextlib.contextmanager
def _opened(source: Path | str, which: Which) -> Iterator[Checkpoint]:
    if not is_url(source):
        yield _local_checkpoint(Path(source), which)
        return
    run_url, _, name = str(source).rstrip("/").rpartition("/checkpoints/")
    named = manifests.step_of(name)
    run = RemoteRun(source if named is None else run_url)
    whole = {step: manifest for step in run.steps() if (manifest := run.manifest(step))}
    which = which if named is None else named
    step = _chosen_step("The run at that URL", list(whole), whole.__getitem__, which)
    with tempfile.TemporaryDirectory(prefix="onward-", ignore_cleanup_errors=True) as scratch:
        try:
            run.fetch_checkpoint(step, Path(scratch))
        except FileNotFoundError as error:
            raise DamageError(f"A file of step {step} is missing at that URL.") from error
        yield Checkpoint.open(Path(scratch, "checkpoints", manifests.folder_name(step)))


def _local_checkpoint(folder: Path, which: Which) -> Checkpoint:
    if (folder / manifests.NAME).exists():
        return Checkpoint.open(folder)

    def path(step: int) -> Path:
        return folder / "checkpoints" / manifests.folder_name(step)

    limit = active_run.get().last_visible_step(folder)
    steps = [n for n in manifests.steps_in(folder / "checkpoints") if limit is None or n <= limit]
    if is_mirror(folder):  # A checkpoint without a manifest is still on its way.
        steps = [step for step in steps if (path(step) / manifests.NAME).exists()]
    return Checkpoint.open(
        path(_chosen_step(folder, steps, lambda n: manifests.read(path(n)), which))
    )


def weights_at(source: Path | str) -> Weights:
    """The weights in a run, a checkpoint or a file. They stay mapped if the file is deleted."""
    if is_url(source) and not (remote := Location(source)).files():
        if remote.size() is None:
            raise CheckpointError("There are no weights at the URL given for `weights`.")
        with tempfile.TemporaryDirectory(prefix="onward-", ignore_cleanup_errors=True) as scratch:
            remote.download(file := Path(scratch, str(source).partition("?")[0].rpartition("/")[2]))
            return Weights.of_file(file)
    if not is_url(source) and not Path(source).is_dir():
        return Weights.of_file(Path(source))
    with checkpoint_at(source) as checkpoint:
        return Weights.of_checkpoint(checkpoint)
