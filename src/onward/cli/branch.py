"""`onward fork` and `onward rewind`: a run that has another run's past up to a step."""

import os
import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

import msgspec
import xxhash

from onward import files
from onward.checkpoints import manifest as manifests
from onward.checkpoints import retention
from onward.checkpoints.checkpoint import Checkpoint
from onward.cli import past as pasts
from onward.cli.past import Past, surroundings
from onward.cli.reach import Reached, reaching
from onward.cli.rerun import python
from onward.config import stored
from onward.config.settings import read_settings
from onward.config.write import flat
from onward.errors import OnwardError
from onward.rundir import choose, lock, remote
from onward.rundir import metadata as run_metadata
from onward.rundir.metadata import STOP_FILE, AttemptRecord, Branch, RunMetadata
from onward.rundir.reader import RunReader
from onward.rundir.remote import METRICS


def _take_state(
    past: Past, reached: Reached, draft: Path, attempts: int, branch: Branch
) -> RunMetadata:
    """Fill `draft` with the checkpoints, metrics and digests up to the branch.

    Returns the metadata of a run that stands there, and has the first `attempts` of the past.
    """
    old, best, latest = past.run.metadata, None, {}
    (draft / "checkpoints").mkdir(parents=True, exist_ok=True)
    if (checkpoint := reached.checkpoint) is not None:
        manifest, source = checkpoint.manifest, checkpoint.path.parent
        needed = retention.needed_by(manifest).intersection(manifests.steps_in(source))
        for step in needed - {branch.step}:
            pasts.link_checkpoint(Checkpoint.open(source / manifests.folder_name(step)), draft)
        if (best := manifest.best) and best.step not in {*needed, branch.step}:
            print(
                f"The best step until then, {best.step}, is no longer kept. The search begins anew."
            )
            best = None
        checks = manifest.checks and msgspec.structs.replace(manifest.checks, attempt=attempts)
        changed = msgspec.structs.replace(
            manifest, best=best, checks=checks, interim_since=msgspec.UNSET
        )
        pasts.link_checkpoint(Checkpoint(checkpoint.path, changed), draft)
        logged = (reached.folder / METRICS).read_bytes()
        pasts.write(draft / METRICS, logged[: manifest.metrics.size])
        latest = manifest.metrics.latest
    past.copy_digests(draft, attempts, branch.step)
    return old.replace(
        id=uuid.uuid4().hex,
        status="paused",
        reason=branch.described().partition(";")[0],
        step=branch.step,
        best=best,
        latest=latest,
        attempts=_attempts(past, attempts, branch),
        findings=tuple(each for each in old.findings if each.step <= branch.step),
        branches=(*old.branches, branch),
    )


def _attempts(past: Past, count: int, branch: Branch) -> list[AttemptRecord]:
    """In a fork, the last of the parent's attempts ends at the branch."""
    *earlier, last = (each.as_killed() for each in past.attempts[:count])
    if branch.kind == "fork":
        last = msgspec.structs.replace(last, status="paused", reason="forked", to_step=branch.step)
    return [*earlier, last]


def _branch(
    kind: Literal["fork", "rewind"], run: RunReader, step: int, name: str, skip: int = 0
) -> Branch:
    return Branch(kind, step, name, run.metadata.id, files.timestamp(), skip)


def _publish(draft: Path, metadata: RunMetadata) -> None:
    run_metadata.write(draft, metadata)
    for path in draft.rglob("*"):
        if not path.is_symlink():
            files.sync(path)


class Fork(NamedTuple):
    """A fork's folder, and how to train it."""

    folder: Path
    words: list[str]
    ranks: int
    cwd: str
    variables: dict[str, str]


def make_forks(
    place: str, step: int, changes: Sequence[Sequence[str]], name: str | None, folder: Path | None
) -> list[Fork]:
    """One for each list of further arguments. A fork that is already there is left as it is."""
    past = Past(run := RunReader(place))
    attempt = past.attempts[past.attempt_of(step) - 1]
    cwd, variables = surroundings(attempt)
    name = read_settings({"name": name}, "the command line").get("name")
    forks = []
    for words in changes:
        past.arguments.check(words)
        chosen = folder or past.arguments.folder_in(words)
        target = (chosen or _default_folder(run, step, words, name)).absolute()
        own = {"ONWARD_RESUME": str(target), "ONWARD_DIR": str(target)}
        forks.append(
            Fork(
                target,
                past.arguments.words(attempt, target, words),
                attempt.ranks,
                cwd,
                variables | own,
            )
        )
    if missing := [each.folder for each in forks if not _is_there(each.folder, run, step)]:
        with reaching(past, step, missing[0].parent) as reached:
            for target in missing:
                _make_fork(past, reached, step, target)
    return forks


def _default_folder(run: RunReader, step: int, words: Sequence[str], name: str | None) -> Path:
    """It follows from the command, so that the same command finds it again."""
    name = name or re.sub(r"(-[0-9a-f]{8})?(\.old-\d+)?$", "", run.name)
    digest = xxhash.xxh32_hexdigest(repr((run.metadata.id, step, list(words))).encode())
    is_local = isinstance(run.dir, Path) and not remote.is_mirror(run.dir)
    return (Path(os.path.abspath(run.dir)).parent if is_local else choose.RUNS) / f"{name}-{digest}"


def _is_there(folder: Path, parent: RunReader, step: int) -> bool:
    if (found := run_metadata.read(folder)) is None:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise OnwardError(f"{folder} is not empty. Choose another folder with --dir.")
        return False
    if ("fork", parent.metadata.id, step) not in ((x.kind, x.id, x.step) for x in found.branches):
        raise OnwardError(f"{folder} holds another run. Choose another folder with --dir.")
    return True


def _make_fork(past: Past, reached: Reached, step: int, target: Path) -> None:
    run, number = past.run, past.attempt_of(step)
    draft = reached.folder.with_name(uuid.uuid4().hex)
    metadata = _take_state(past, reached, draft, number, _branch("fork", run, step, run.name))
    for name in (*run.files("code"), *past.file_lists()):
        later = re.search(r"\.until-attempt-(\d+)", name)
        if not (later and int(later[1]) >= number):
            pasts.write(draft / name, run.read(name))
    past.copy_timing(draft, number, step)
    metadata = past.use_config(number, draft, metadata)
    if past.config(number)[stored.CONFIG] != run.read(stored.CONFIG):
        config = {k: v for k, v in stored.stored_config(draft).items() if k != "onward"}
        identity = msgspec.structs.replace(metadata.identity, config=flat(config))
        metadata = metadata.replace(identity=identity)
    identity = msgspec.structs.replace(metadata.identity, seed=past.attempts[number - 1].seed)
    _publish(draft, metadata.replace(identity=identity))
    draft.rename(target)
    files.sync(target.parent)
    print(f"Forked {run.name} at step {step} into {target}.", flush=True)


def fork(
    place: str,
    step: int,
    words: list[str],
    name: str | None,
    folder: Path | None,
    ranks: int | None,
) -> NoReturn:
    """This process becomes the fork's script, so that it gets the signals and gives the status."""
    [made] = make_forks(place, step, [words], name, folder)
    command = python(ranks or made.ranks, made.words)
    os.chdir(made.cwd)
    os.execve(command[0], command, {**os.environ, **made.variables})


def rewind(folder: Path, step: int, skip: int) -> None:
    folder = folder.resolve()
    if remote.is_mirror(folder):
        raise OnwardError(f"{folder} is a mirror's copy. Rewind the run itself, or fork this one.")
    if RunReader(folder).status == "running":
        raise OnwardError(f"{folder} is live. Pause it first, with `onward stop`.")
    held = lock.Lock(folder)
    try:
        past = Past(run := RunReader(folder))
        with reaching(past, step, folder.parent) as reached:
            loop = reached.checkpoint.manifest.loops[-1] if reached.checkpoint else None
            if skip and loop and loop.end is None and not (loop.data or loop.epochs):
                raise OnwardError("The loop has no loader, so there is no data to skip.")
            if skip and loop and loop.epochs:
                print("Within `run.epochs`, the skip ends before the last batch of its pass.")
            aside = choose.aside_name(folder)
            draft = _rewound(past, reached, _branch("rewind", run, step, aside.name, skip))
            held.check()
            choose.move_aside(folder)
            draft.rename(folder)
            files.sync(folder.parent)
            (aside / lock.HOLDER).unlink(missing_ok=True)
    finally:
        held.release()
    print(f"Rewound {folder.name} to step {step}. The run as it was is now {aside}.")
    print("The run's own command continues it.")


def _rewound(past: Past, reached: Reached, branch: Branch) -> Path:
    """The run's new folder. It keeps the latest config, and all files that are not about steps."""
    old, draft = Path(past.run.dir), reached.folder.with_name("rewound")

    def left_out(folder: str, names: list[str]) -> list[str]:
        if Path(folder) == old:
            own = ("checkpoints", "digests", "tensorboard", METRICS, run_metadata.NAME, STOP_FILE)
            return [name for name in names if name in own or name.startswith(".")]
        steps = {name: manifests.step_of(Path(name).stem) or 0 for name in names}
        return [name for name in names if steps[name] > branch.step]

    shutil.copytree(old, draft, symlinks=True, ignore=left_out)
    metadata = _take_state(past, reached, draft, len(past.attempts), branch)
    for step in set(past.run.checkpoints) - set(manifests.steps_in(draft / "checkpoints")):
        if step < branch.step:
            past.copy_checkpoint(draft, step)
    lines = past.run.read(METRICS).splitlines(keepends=True)
    later = (
        x for x in lines if (at := re.match(rb'\{"step":(\d+)', x)) and int(at[1]) > branch.step
    )
    pasts.write(draft / remote.rewound_metrics(len(metadata.branches)), b"".join(later))
    _publish(draft, metadata)
    return draft
