"""Rank 0's part of starting: finding the run's folder, locking it, and judging what is in it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import msgspec

from onward import launcher, user_code
from onward.checkpoints import manifest
from onward.checkpoints.folder import CheckpointFolder
from onward.config.settings import Settings, read_settings, spelt
from onward.config.tree import Section
from onward.errors import ConfigError, OnwardError
from onward.rundir import ancestry, choose, lock, remote
from onward.rundir import metadata as run_metadata
from onward.rundir.ancestry import Copy, Relation
from onward.rundir.identity import ComparedConfig, Identity
from onward.rundir.metadata import RunMetadata
from onward.rundir.remote import RemoteRun
from onward.rundir.sources import weights_at


@dataclasses.dataclass(frozen=True)
class Ownership:
    """What a launch has when it may write to the run. Evaluating a stored run needs none of it."""

    lock: lock.Lock
    metadata: RunMetadata
    remote: RemoteRun | None
    mirrored: RunMetadata | None  # As the mirror had it at the start.


@dataclasses.dataclass(frozen=True)
class Claim:
    folder: Path
    identity: Identity
    weights: Path | str | None  # Where the weights come from if there is no checkpoint.
    changes: list[str]  # What differs from the last attempt.
    notes: list[str]  # For the log, which is not open yet.
    ownership: Ownership | None
    stored: RunMetadata | None  # `run.json` as this launch found it, or None for a new run.
    is_restart: bool  # Whether a launcher or a scheduler has restarted the job by itself.


def claim(settings: Settings, name: str, config: Section, compared: ComparedConfig) -> Claim:
    """Find and lock the run's folder. A launch that is refused changes nothing in a run."""
    identity = _identity(settings, config, compared.to_store)
    folder = settings.dir or choose.default_folder(name, identity, compared, settings)
    try:
        return _Claimant(settings, name, identity, compared, folder).claim()
    except OSError as error:
        raise choose.unwritable(folder, error) from error


def _identity(settings: Settings, config: Section, flat_config: dict[str, str]) -> Identity:
    script = user_code.script()
    # A run that is resumed by name has its weights, and the file that they came from may be gone.
    is_named = settings.dir is not None and settings.resume and _has_checkpoint(settings.dir)
    weights = weights_at(settings.weights).checksum if settings.weights and not is_named else None
    return Identity(
        script=script.name if script else "",
        config=flat_config,
        seed=_seed_of(config) if settings.seed is None else settings.seed,
        exact=bool(settings.exact),
        weights=weights,
    )


def _seed_of(config: Section) -> int:
    try:
        return int(read_settings({"seed": config.get("seed")}, "the config").get("seed", 0))
    except ConfigError as error:
        origin = config.origins["seed"]
        raise ConfigError(f"{origin}: {error} Or pass `seed=` to `start`.") from None


def _has_checkpoint(folder: Path) -> bool:
    return bool(manifest.steps_in(folder / "checkpoints"))


@contextlib.contextmanager
def _reaching_mirror() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each file system has errors of its own.
        raise remote.unreachable(error) from error


class _Claimant:
    """Carries one launch through the steps of `claim`."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        identity: Identity,
        config: ComparedConfig,
        folder: Path,
    ) -> None:
        self._settings, self._name, self._config, self._folder = settings, name, config, folder
        self._identity, self._weights = identity, settings.weights
        self._changes: list[str] = []
        self._notes: list[str] = []
        self._stored: RunMetadata | None = None
        self._remote = self._find_mirror()
        self._mirrored = self._read_mirror()

    def claim(self) -> Claim:
        settings, folder = self._settings, self._folder
        if not self._has_run():
            self._check_new_folder()
        if settings.eval_only and _has_checkpoint(folder):
            return self._for_evaluation()
        self._lock = lock.Lock(folder)
        try:
            metadata = self._take_over()
            # The checkpoint to evaluate may have just come from the mirror.
            if settings.eval_only and (_has_checkpoint(folder) or not settings.weights):
                self._lock.release()
                return self._for_evaluation()
        except BaseException:
            self._lock.release()
            raise
        return self._result(Ownership(self._lock, metadata, self._remote, self._mirrored))

    def _result(self, ownership: Ownership | None) -> Claim:
        notes = self._notes if ownership else []
        found = self._folder, self._identity, self._weights, self._changes
        return Claim(*found, notes, ownership, self._stored, _is_restart_of(self._stored))

    def _has_run(self) -> bool:
        return (self._folder / run_metadata.NAME).exists()

    def _find_mirror(self) -> RemoteRun | None:
        mirror, folder = self._settings.mirror, self._folder
        if mirror is None:
            return None
        if Path(str(mirror), folder.absolute().name).resolve().is_relative_to(folder.resolve()):
            raise OnwardError(f"The mirror of {folder} would lie in that folder. Choose another.")
        return RemoteRun.under(mirror, folder)

    def _read_mirror(self) -> RunMetadata | None:
        """A mirror that cannot be reached stops the launch only if the run is not here either."""
        try:
            return self._remote.metadata() if self._remote else None
        except OnwardError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            if not self._has_run():
                raise remote.unreachable(error) from error
            return None

    def _check_new_folder(self) -> None:
        settings, folder = self._settings, self._folder
        fetch_was_cut_short = self._mirrored and (folder / lock.KERNEL_LOCK).exists()
        if not fetch_was_cut_short:
            choose.check_dir_is_free(folder)
        needs_run = settings.resume or (settings.eval_only and not settings.weights)
        if needs_run and not self._mirrored:
            raise choose.no_run_error(folder, self._name, self._identity, settings)

    def _for_evaluation(self) -> Claim:
        settings, folder = self._settings, self._folder
        metadata = run_metadata.read(folder)
        if metadata is None or not _has_checkpoint(folder):
            raise OnwardError(
                f"{folder} has no checkpoint to evaluate. Train first, or give {spelt('weights')}."
            )
        if settings.weights and not settings.resume:
            raise OnwardError(
                f"There are two things to evaluate: {settings.weights}, and {folder}, which was "
                f"trained from it. Add {spelt('resume')} for the run, "
                f"or another {spelt('dir')} for the weights."
            )
        self._compare_with(metadata, restart=False)
        return self._result(None)

    def _take_over(self) -> RunMetadata:
        settings, folder = self._settings, self._folder
        try:
            metadata = run_metadata.read(folder)
        except OnwardError:
            if not settings.fresh:
                raise
            metadata = None
        restart = _is_restart_of(metadata or self._mirrored)
        if settings.fresh and not restart:
            self._move_aside()
            metadata = None
        else:
            CheckpointFolder(folder / "checkpoints").tidy()
            remote.join_parts(folder)
            if self._remote is not None and self._mirrored is not None:
                self._reconcile(metadata, self._mirrored, self._remote, restart=restart)
                metadata = run_metadata.read(folder)
        if metadata is not None:
            self._compare_with(metadata, restart=restart)
            return metadata
        if settings.dir is None:
            self._notes += choose.unfinished_siblings(self._name, self._identity, settings, folder)
        return RunMetadata.new(self._identity)

    def _move_aside(self) -> None:
        self._move_mirror_aside()
        self._move_folder_aside("The old run")

    def _move_mirror_aside(self) -> None:
        with _reaching_mirror():
            if self._remote is not None and (aside := self._remote.set_aside()):
                self._notes.append(f"The mirror's copy is now {aside.url}.")
        self._mirrored = None

    def _move_folder_aside(self, what: str) -> None:
        if self._has_run():
            moved = choose.move_aside(self._folder)
            (moved / lock.HOLDER).unlink(missing_ok=True)
            self._lock.release()
            self._lock = lock.Lock(self._folder)
            self._notes.append(f"{what} is now {moved}.")

    def _reconcile(
        self, local: RunMetadata | None, mirrored: RunMetadata, mirror: RemoteRun, *, restart: bool
    ) -> None:
        """Bring the folder up to the mirror. What only one copy has is never overwritten."""
        folder = self._folder
        if local is not None and local.replaces(mirrored):
            self._move_mirror_aside()
            return
        if local is not None and mirrored.replaces(local):
            self._move_folder_aside("The run was rewound on another machine, so this folder")
            local = None
        if local is not None and local.id != mirrored.id:
            raise OnwardError(
                f"The mirror holds another run under the name {folder.name}. Move {folder} "
                "away to continue the mirror's run. To continue this folder's, move the mirror's "
                "copy away, or choose another mirror."
            )
        here = max(manifest.steps_in(folder / "checkpoints"), default=0)
        own = remote.local_manifest(folder, here)
        with _reaching_mirror():
            there = latest.step if (latest := mirror.latest()) else 0
            is_in_mirror = own is not None and mirror.manifest(here) == own
        if local is None or (is_in_mirror and there > here):
            relation = Relation.MIRROR_IS_AHEAD
        else:
            relation = ancestry.relation(Copy(local, here), Copy(mirrored, there))
        if relation is Relation.FORKED and not (restart or self._settings.resume):
            raise OnwardError(
                f"{folder} and its mirror have each gone on without the other: the folder to step "
                f"{here}, and the mirror to step {there}, last on {mirrored.attempts[-1].host}. "
                f"Add {spelt('resume')} to continue the one that is further and keep the other as "
                f"{folder.name}.old-N, or move one of them away yourself."
            )
        if relation is Relation.FORKED and here > there:
            self._move_mirror_aside()
        elif relation is not Relation.LOCAL_IS_AHEAD:
            if relation is not Relation.MIRROR_IS_AHEAD:
                self._move_folder_aside(
                    f"The mirror went on without this folder's step {here}, so the folder"
                )
            with _reaching_mirror():
                mirror.fetch(folder)
            self._notes.append("The run was fetched from its mirror.")

    def _compare_with(self, metadata: RunMetadata, *, restart: bool) -> None:
        self._stored = metadata = metadata.replace(
            identity=self._config.recognised(metadata.identity)
        )
        settings, before, now = self._settings, metadata.identity, self._identity
        if settings.resume:  # The seed, `exact` and the weights stay unless they are given again.
            keeps_seed = settings.seed is None and before.config.get("seed") == now.config.get(
                "seed"
            )
            self._identity = msgspec.structs.replace(
                now,
                seed=before.seed if keeps_seed else now.seed,
                exact=before.exact if settings.exact is None else now.exact,
                weights=now.weights or before.weights,
            )
            self._weights = settings.weights or metadata.weights
        self._changes = choose.changes_since(
            self._folder, metadata, self._identity, settings, restart=restart
        )


def _is_restart_of(metadata: RunMetadata | None) -> bool:
    """Whether a launcher or a scheduler has restarted the job that made the last attempt."""
    submission, is_restart = launcher.submission()
    if metadata is None or not metadata.attempts:
        return False
    return is_restart and metadata.attempts[-1].submission == submission
