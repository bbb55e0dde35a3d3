"""Which folder a launch takes, and whether it may go on with what is there."""

import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from onward import user_code
from onward.checkpoints import manifest
from onward.config.settings import Settings, spelt
from onward.errors import OnwardError, listed, nearest
from onward.rundir import metadata as run_metadata
from onward.rundir.identity import ComparedConfig, Identity
from onward.rundir.metadata import RunMetadata
from onward.rundir.remote import RemoteRun

RUNS = Path("runs")
_NAMES_IN_A_RUN = ("config.yaml", "metrics.jsonl", "checkpoints", "code")
_PLACE_OR_LAUNCH = re.compile(
    r"(?i)(dir|directory|folder|path|root|file|(^|[._-])(out|output|url|port|addr|gpu|(local|node)_"
    r"rank|world_size|(job|run)_(id|name)|exp_name|timestamp)|^rank)$"
)


def _siblings(name: str) -> Iterator[tuple[Path, RunMetadata]]:
    """The runs of that name, from the latest. Those that were moved aside do not count."""
    folders = RUNS.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}")
    for folder in sorted(folders, key=lambda folder: -folder.stat().st_mtime):
        try:
            if metadata := run_metadata.read(folder):
                yield folder, metadata
        except (OnwardError, OSError):
            continue


def default_folder(
    name: str, identity: Identity, config: ComparedConfig, settings: Settings
) -> Path:
    folder, *of_format_1 = (
        RUNS / f"{name}-{digest[:8]}" for digest in config.digests(identity, settings.ignore)
    )
    if folder.exists():
        return folder
    for earlier in of_format_1:
        if earlier.exists() or _is_in_mirror(earlier, settings):
            return earlier
    # The run may have begun with fewer keys in `ignore`, and so have another hash in its name. A
    # run that only came to this config through a resume is not the run that this config gives.
    for sibling, metadata in _siblings(name):
        differences = config.recognised(metadata.identity).differences(identity, settings.ignore)
        if not differences and not (metadata.identity_has_changed or metadata.is_fork):
            return sibling
    return folder


def _is_in_mirror(folder: Path, settings: Settings) -> bool:
    try:
        return bool(settings.mirror and RemoteRun.under(settings.mirror, folder).metadata())
    except Exception:  # The launch reads the mirror again, and reports it then.
        return False


def unwritable(folder: Path, error: OSError, *, evaluating: bool = False) -> OnwardError:
    """For a launch that cannot write to its folder."""
    way_out = f"Make room or allow writing there, or choose another folder with {spelt('dir')}."
    if evaluating:
        way_out = (
            f"An evaluation writes its logs into the run. To write them elsewhere, evaluate its "
            f"weights: {spelt('weights', folder)} with another {spelt('dir')}."
        )
    return OnwardError(f"Cannot write to {folder}: {error.strerror or error}. {way_out}")


def _how_it_differs(metadata: RunMetadata, identity: Identity, settings: Settings) -> str:
    if differences := metadata.identity.differences(identity, settings.ignore):
        return f"differs in {'; '.join(differences[:5])}"
    return "began with another config"


def _advice_to_ignore(before: Identity, now: Identity, settings: Settings) -> str:
    """For two launches that differ only in paths, or in what a launcher passes to the script."""
    old, new = before.facts(settings.ignore), now.facts(settings.ignore)
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    if not keys or not all(map(_PLACE_OR_LAUNCH.search, keys)):
        return ""
    return (
        " It differs only in a path or a launcher's argument. If that does not change the result, "
        f"pass `ignore={keys}` to `start`, and the same command will find the run."
    )


def unfinished_siblings(name: str, identity: Identity, settings: Settings, new: Path) -> list[str]:
    """Notes for the user who starts the `new` run, and may have meant to continue another."""
    notes = (
        f"{folder} is unfinished, and {_how_it_differs(metadata, identity, settings)}. "
        f"To continue that one, add {spelt('resume', folder)}."
        f"{_advice_to_ignore(metadata.identity, identity, settings)}"
        for folder, metadata in _siblings(name)
        if metadata.status != "finished" and folder != new
    )
    return list(itertools.islice(notes, 3))


def no_run_error(folder: Path, name: str, identity: Identity, settings: Settings) -> OnwardError:
    """For a launch that asks to resume or evaluate a run that does not exist."""
    if settings.dir is not None:
        runs = (path.parent for path in folder.parent.glob(f"*/{run_metadata.NAME}"))
        hint = nearest(folder, runs)
    else:
        hint = "".join(
            f"\n  {sibling} {_how_it_differs(metadata, identity, settings)}"
            for sibling, metadata in itertools.islice(_siblings(name), 3)
        )
    verb = "evaluate" if settings.eval_only else "resume"
    way_out = f"give {spelt('weights')}" if settings.eval_only else "leave that out to start one"
    return OnwardError(
        f"There is no run to {verb} in {folder}.{hint}\n"
        f"Name one with {spelt('resume', 'DIR')}, or {way_out}."
    )


def check_dir_is_free(folder: Path) -> None:
    """Raise if starting a run in `folder` would overwrite the user's files or hide other runs."""
    if folder.is_file():
        raise OnwardError(f"{folder} is a file. Choose another folder with {spelt('dir')}.")
    if taken := [name for name in _NAMES_IN_A_RUN if (folder / name).exists()]:
        raise OnwardError(
            f"{folder} is not a run, and a run would overwrite its {listed(taken)}. "
            f"Choose another folder with {spelt('dir')}."
        )
    if any(folder.glob(f"*/{run_metadata.NAME}")):
        raise OnwardError(
            f"{folder} holds other runs. Give this one its own: {spelt('dir', folder / 'NAME')}."
        )


def aside_name(folder: Path) -> Path:
    names = (folder.with_name(f"{folder.name}.old-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def move_aside(folder: Path) -> Path:
    if any(
        path.is_relative_to(folder.resolve())
        for path in (Path.cwd(), user_code.project_root().resolve())
    ):
        raise OnwardError(
            f"{spelt('fresh')} cannot move {folder}, which holds the project. "
            f"Choose another folder with {spelt('dir')}."
        )
    folder = folder.resolve() if folder.is_symlink() else folder
    moved = folder.rename(aside_name(folder))
    folder.mkdir(exist_ok=True)  # A symbolic link to the folder must not dangle.
    return moved


def changes_since(
    folder: Path, metadata: RunMetadata, identity: Identity, settings: Settings, *, restart: bool
) -> list[str]:
    """What differs from the last attempt. Raises unless the user has said what to do about it."""
    differences = metadata.identity.differences(identity, settings.ignore)
    if differences and not settings.resume:
        raise OnwardError(
            f"{folder} holds a different run:\n"
            + "".join(f"  {line}\n" for line in differences)
            + f"Add {spelt('resume')} to continue it with these changes, or {spelt('fresh')} to "
            f"move it aside, or choose another folder with {spelt('dir')}."
            + _advice_to_ignore(metadata.identity, identity, settings)
        )
    edited = [name for name, digest in metadata.code.items() if user_code.checksum(name) != digest]
    has_results = metadata.status == "finished" or manifest.steps_in(folder / "checkpoints")
    if edited and has_results and not (settings.resume or settings.eval_only or restart):
        raise OnwardError(
            f"The code has changed since the last attempt in {folder}: {listed(edited, 30)}.\n"
            f"Add {spelt('resume')} to continue that run with the new code, "
            f"or {spelt('fresh')} to start again."
        )
    return [*differences, *(f"{name} was edited" for name in edited)]
