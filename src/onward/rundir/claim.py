"""Rank 0's part of starting: finding the run's folder, taking it, and judging what is in it."""

import dataclasses
from pathlib import Path

from onward import launcher, user_code
from onward.checkpoints import manifest
from onward.checkpoints.folder import CheckpointFolder
from onward.config.settings import Settings, read_settings
from onward.config.tree import Section
from onward.errors import ConfigError, OnwardError
from onward.rundir import choose, lock, remote
from onward.rundir.identity import Identity
from onward.rundir.metadata import Journal
from onward.rundir.remote import RemoteRun
from onward.rundir.sources import weights_at
from onward.storage import Location


@dataclasses.dataclass
class Claim:
    folder: Path
    identity: Identity
    weights: Path | str | None  # Where the weights come from, if there is no checkpoint.
    journal: Journal | None = None  # None when a stored run is only evaluated.
    lock: "lock.Lock | None" = None
    remote: RemoteRun | None = None
    mirrored: Journal | None = None  # As the mirror had it at the start.
    changes: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


def claim(settings: Settings, name: str, tree: Section, flat: dict[str, str]) -> Claim:
    """Nothing of an existing run is changed by a launch that is refused."""
    script = user_code.script()
    named = settings.dir is not None and settings.resume and _has_checkpoint(settings.dir)
    identity = Identity(
        script=script.name if script else "",
        config=flat,
        seed=_seed_of(tree) if settings.seed is None else settings.seed,
        exact=bool(settings.exact),
        weights=weights_at(settings.weights).checksum if settings.weights and not named else None,
    )
    folder = settings.dir or choose.default_folder(name, identity, settings)
    found = Claim(folder, identity, settings.weights)
    if settings.mirror is not None:
        found.remote = RemoteRun(Location(settings.mirror) / folder.absolute().name)
        if (
            Path(str(settings.mirror), folder.absolute().name)
            .resolve()
            .is_relative_to(folder.resolve())
        ):
            raise OnwardError(f"The mirror of {folder} would lie in that folder. Choose another.")
    stored = found.mirrored = _mirrored_journal(found)
    if not (folder / "run.json").exists():
        if not (stored and (folder / lock.KERNEL_LOCK).exists()):  # Else a fetch was cut short.
            choose.check_dir_is_free(folder)
        if not stored and (settings.resume or (settings.eval_only and not settings.weights)):
            raise choose.nothing_there(folder, name, identity, settings)
    if settings.eval_only and _has_checkpoint(folder):
        return _to_evaluate(found, settings)
    found.lock = lock.Lock(folder)
    try:
        _take_over(found, settings, name)
        if settings.eval_only and (_has_checkpoint(folder) or not settings.weights):
            found.lock.release()
            return _to_evaluate(Claim(folder, identity, settings.weights), settings)
    except BaseException:
        found.lock.release()
        raise
    return found


def _seed_of(tree: Section) -> int:
    try:
        return int(read_settings({"seed": tree.get("seed")}, "the config").get("seed", 0))
    except ConfigError as error:
        raise ConfigError(f"{tree.origins['seed']}: {error} Or pass `seed=` to `start`.") from None


def _has_checkpoint(folder: Path) -> bool:
    return bool(manifest.steps_in(folder / "checkpoints"))


def _mirrored_journal(found: Claim) -> Journal | None:
    try:
        entries = found.remote and found.remote.journal()
    except OnwardError:
        raise
    except Exception as error:  # Each store has errors of its own.
        if not (found.folder / "run.json").exists():
            raise remote.unreachable(error) from error
        return None
    return Journal(found.folder, entries) if entries else None


def _to_evaluate(found: Claim, settings: Settings) -> Claim:
    journal = Journal.read(found.folder)
    if journal is None or not _has_checkpoint(found.folder):
        raise OnwardError(
            f"{found.folder} has no checkpoint to evaluate. Train first, or give --weights."
        )
    if settings.weights and not settings.resume:
        raise OnwardError(
            f"There are two objects to evaluate: {settings.weights}, and {found.folder}, which was "
            "trained from it. Add --resume for the run, or choose another --dir for the weights."
        )
    _judge(found, journal, settings, restart=False)
    found.remote = None
    return found


def _take_over(found: Claim, settings: Settings, name: str) -> None:
    folder, mirrored = found.folder, found.mirrored
    submission, restarted = launcher.submission()
    try:
        journal = Journal.read(folder)
    except OnwardError:
        if not settings.fresh:
            raise
        journal = None
    latest = journal or mirrored
    same_job = bool(latest and latest.attempts and latest.attempts[-1]["submission"] == submission)
    restart = restarted and same_job
    if settings.fresh and not restart:
        _move_aside(found)
        journal = None
    elif found.remote is not None and mirrored is not None:
        journal = _newer_of(found, found.remote, journal, mirrored)
    CheckpointFolder(folder / "checkpoints").tidy()
    if journal is None:
        found.journal = Journal.new(folder, found.identity)
        if settings.dir is None:
            found.notes += choose.unfinished_siblings(name, found.identity, settings, folder)
    else:
        _judge(found, journal, settings, restart)
        found.journal = journal


def _move_aside(found: Claim) -> None:
    assert found.lock is not None
    try:
        if found.remote is not None:
            found.remote.set_aside()
    except Exception as error:
        raise remote.unreachable(error) from error
    if (found.folder / "run.json").exists():
        moved = choose.move_aside(found.folder)
        (moved / lock.HOLDER).unlink(missing_ok=True)
        found.lock.release()
        found.lock = lock.Lock(found.folder)
        found.notes.append(f"The old run is now {moved}.")


def _newer_of(
    found: Claim, there: RemoteRun, local: Journal | None, mirrored: Journal
) -> Journal | None:
    if local is not None and local.entries["id"] != mirrored.entries["id"]:
        raise OnwardError(
            f"The mirror holds another run under the name {found.folder.name}. Move {found.folder} "
            "away to continue the mirror's run, or choose another mirror."
        )
    if (
        local is None
        or len(mirrored.attempts) > len(local.attempts)
        or not _has_checkpoint(found.folder)
    ):
        try:
            if local is None or there.steps():
                there.fetch(found.folder)
                found.notes.append("The run was fetched from its mirror.")
        except Exception as error:
            raise remote.unreachable(error) from error
    return Journal.read(found.folder)


def _judge(found: Claim, journal: Journal, settings: Settings, restart: bool) -> None:
    before, now = journal.identity, found.identity
    if settings.resume:  # What the run was started with holds, unless it is given again.
        same_seed = settings.seed is None and before.config.get("seed") == now.config.get("seed")
        found.identity = dataclasses.replace(
            now,
            seed=before.seed if same_seed else now.seed,
            exact=before.exact if settings.exact is None else now.exact,
            weights=now.weights or before.weights,
        )
        found.weights = settings.weights or journal.entries["weights"]
    has_results = _has_checkpoint(found.folder) or journal.entries["status"] == "finished"
    found.changes = choose.changes_since(
        journal, found.identity, settings, restart=restart, has_results=has_results
    )
