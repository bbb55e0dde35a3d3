"""Checkpoints and weights by path or by URL."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from onward.checkpoints import manifest as manifests
from onward.checkpoints.folder import Checkpoint
from onward.checkpoints.manifest import Manifest
from onward.checkpoints.weights import Weights
from onward.errors import CheckpointError, DamageError, listed
from onward.rundir.remote import RemoteRun
from onward.storage import Location, is_url

Which = int | str | None

# While this process replays a run, by its `checkpoints` folder: the step that the replay is at. The
# script must find the same "best" and "last" as it did then.
replayed_until: dict[Path, int] = {}


def chosen_step(
    where: object, steps: list[int], read: Callable[[int], Manifest], which: Which
) -> int:
    """`which` is a step, "best", "last", or None for the best if there is one and else the last."""
    if not steps:
        raise CheckpointError(f"{where} has no checkpoint.")
    if which in (None, "best"):
        best = read(steps[-1])["best"]
        if best is None and which == "best":
            raise CheckpointError(
                f"{where} has no best checkpoint, since no value was logged for a rule such as "
                'best="max test/accuracy". Ask for step="last".'
            )
        which = best["step"] if best else "last"
    if which != "last" and which not in steps:
        raise CheckpointError(
            f"{where} has no checkpoint of step {which!r}. It has {listed(steps)}."
        )
    return steps[-1] if which == "last" else int(which or 0)


@contextlib.contextmanager
def checkpoint_at(place: Path | str, which: Which = None) -> Iterator[Checkpoint]:
    """`place` is a run or one of its checkpoints. One at a URL is downloaded for the block."""
    if not is_url(place):
        folder = Path(place)
        if not (folder / manifests.NAME).exists():
            steps = manifests.steps_in(parent := folder / "checkpoints")
            for replayed, until in replayed_until.items():
                steps = [n for n in steps if n <= until or parent.resolve() != replayed.resolve()]
            step = chosen_step(
                place, steps, lambda n: manifests.read(parent / manifests.folder_name(n)), which
            )
            folder = parent / manifests.folder_name(step)
        yield Checkpoint.open(folder)
        return
    run, _, name = str(place).rstrip("/").rpartition("/checkpoints/")
    named = manifests.step_of(name)
    there = RemoteRun(Location(place if named is None else run))
    whole = {step: manifest for step in there.steps() if (manifest := there.manifest(step))}
    step = chosen_step(
        "The run at that URL", list(whole), whole.__getitem__, which if named is None else named
    )
    with tempfile.TemporaryDirectory(prefix="onward-", ignore_cleanup_errors=True) as scratch:
        try:
            there.fetch_checkpoint(step, Path(scratch))
        except FileNotFoundError as error:
            raise DamageError(f"A file of step {step} is missing at that URL.") from error
        yield Checkpoint.open(Path(scratch, "checkpoints", manifests.folder_name(step)))


def end_of_loop(latest: Checkpoint, step: int, accept_loss: bool) -> Checkpoint:
    """The verified checkpoint with which an earlier loop of the `latest` one's run ended."""
    if step == latest.step:
        return latest
    try:
        checkpoint = Checkpoint.open(latest.path.with_name(manifests.folder_name(step)))
        checkpoint.verify()
    except DamageError as error:
        problem = (
            f"{error} It was the end of a loop. Without it, the code after that loop sees the "
            f"state of step {latest.step}, also in any file that it saves."
        )
        if not accept_loss:
            raise DamageError(f"{problem} Put it back, or accept that with --resume.") from None
        logging.getLogger("onward").warning("%s", problem)
        return latest
    return checkpoint


def weights_at(place: Path | str) -> Weights:
    """A run, a checkpoint or a file. What was read stays mapped, even if the file goes."""
    if is_url(place) and not (there := Location(place)).files():
        if there.size() is None:
            raise CheckpointError("There are no weights at the URL given for `weights`.")
        with tempfile.TemporaryDirectory(prefix="onward-", ignore_cleanup_errors=True) as scratch:
            there.download(file := Path(scratch, str(place).partition("?")[0].rpartition("/")[2]))
            return Weights.of_file(file)
    if not is_url(place) and not Path(place).is_dir():
        return Weights.of_file(Path(place))
    with checkpoint_at(place) as checkpoint:
        return Weights.of_checkpoint(checkpoint)
