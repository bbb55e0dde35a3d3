"""Which folder a launch takes, and whether it may go on with what is there."""

import glob
import itertools
from collections.abc import Iterator
from pathlib import Path

from onward import user_code
from onward.config.settings import Settings
from onward.errors import OnwardError, listed, nearest
from onward.rundir import metadata as journals
from onward.rundir.identity import Identity
from onward.rundir.metadata import Journal

RUNS = Path("runs")
_OWN_NAMES = ("config.yaml", "metrics.jsonl", "checkpoints", "code")


def siblings(name: str) -> Iterator[Journal]:
    """The runs of that name, from the latest. Those that were moved aside do not count."""
    folders = RUNS.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}")
    for folder in sorted(folders, key=lambda folder: -folder.stat().st_mtime):
        try:
            if journal := Journal.read(folder):
                yield journal
        except (OnwardError, OSError):
            continue


def default_folder(name: str, identity: Identity, settings: Settings) -> Path:
    folder = RUNS / f"{name}-{identity.digest(settings.ignore)[:8]}"
    if not folder.exists():
        # `ignore` may have grown since the run began. One that was resumed with another config is
        # not the run that this config gives from the start.
        for journal in siblings(name):
            changed = any(" -> " in line for each in journal.attempts for line in each["changes"])
            if not changed and not journal.identity.differences(identity, settings.ignore):
                return journal.folder
    return folder


def _how_it_differs(journal: Journal, identity: Identity, settings: Settings) -> str:
    differences = journal.identity.differences(identity, settings.ignore)
    return (
        f"differs in {'; '.join(differences[:5])}" if differences else "began with another config"
    )


def unfinished_siblings(name: str, identity: Identity, settings: Settings, own: Path) -> list[str]:
    others = (j for j in siblings(name) if j.entries["status"] != "finished" and j.folder != own)
    return [
        f"{journal.folder} is unfinished, and {_how_it_differs(journal, identity, settings)}. "
        f"To continue that one, add --resume {journal.folder}."
        for journal in itertools.islice(others, 3)
    ]


def nothing_there(folder: Path, name: str, identity: Identity, settings: Settings) -> OnwardError:
    if settings.dir is not None:
        hint = nearest(folder, (path.parent for path in folder.parent.glob(f"*/{journals.NAME}")))
    else:
        others = itertools.islice(siblings(name), 3)
        hint = "".join(f"\n  {j.folder} {_how_it_differs(j, identity, settings)}" for j in others)
    verb, way = (
        ("evaluate", "give --weights")
        if settings.eval_only
        else ("resume", "leave that out to start one")
    )
    return OnwardError(
        f"There is no run to {verb} in {folder}.{hint}\nName one with --resume DIR, or {way}."
    )


def check_dir_is_free(folder: Path) -> None:
    """A folder that is not a run yet may hold files of the user's under the names of a run's."""
    if folder.is_file():
        raise OnwardError(f"{folder} is a file. Choose another folder with --dir.")
    if taken := [name for name in _OWN_NAMES if (folder / name).exists()]:
        raise OnwardError(
            f"{folder} is not a run, and a run would overwrite its {listed(taken)}. "
            "Choose another folder with --dir."
        )
    if any(folder.glob(f"*/{journals.NAME}")):
        raise OnwardError(
            f"{folder} holds other runs. Give this one its own: --dir {folder / 'NAME'}."
        )


def move_aside(folder: Path) -> Path:
    if any(
        path.is_relative_to(folder.resolve())
        for path in (Path.cwd(), user_code.project_root().resolve())
    ):
        raise OnwardError(
            f"--fresh cannot move {folder}, which holds the project. Choose another --dir."
        )
    folder = folder.resolve() if folder.is_symlink() else folder
    names = (folder.with_name(f"{folder.name}.old-{number}") for number in itertools.count(1))
    moved = folder.rename(next(name for name in names if not name.exists()))
    folder.mkdir(exist_ok=True)  # A link to it must not dangle.
    return moved


def changes_since(
    journal: Journal, identity: Identity, settings: Settings, *, restart: bool, has_results: bool
) -> list[str]:
    """What differs from the last attempt. Raises unless the user has said what to do about it."""
    folder = journal.folder
    differences = journal.identity.differences(identity, settings.ignore)
    if differences and not settings.resume:
        raise OnwardError(
            f"{folder} holds a different run:\n"
            + "".join(f"  {line}\n" for line in differences)
            + "Add --resume to continue it with these changes, or --fresh to move it aside, "
            "or choose another --dir."
        )
    edited = [
        name
        for name, digest in journal.entries["code"].items()
        if user_code.checksum(name) != digest
    ]
    if edited and has_results and not (settings.resume or settings.eval_only or restart):
        raise OnwardError(
            f"The code has changed since the last attempt in {folder}: {listed(edited, 30)}.\n"
            "Add --resume to continue that run with the new code, or --fresh to start again."
        )
    return [*differences, *(f"{name} was edited" for name in edited)]
