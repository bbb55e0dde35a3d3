"""Opening the run's folder on all ranks: the lock, the log files, and the checkpoint to resume."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from onward import user_code
from onward.checkpoints import manifest, retention, verification
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.folder import CheckpointFolder
from onward.config.invocation import Invocation
from onward.config.secrets import Secrets
from onward.config.settings import DEFAULT_KEEP, Determinism, Settings, spelt
from onward.config.tree import Section
from onward.dist import collectives
from onward.errors import OnwardError
from onward.logs.handler import Logs, chosen_level
from onward.rundir.choose import unwritable
from onward.rundir.claim import Claim, claim
from onward.rundir.finding import Finding
from onward.rundir.identity import ComparedConfig
from onward.version import FORMAT

logger = logging.getLogger("onward")


class History(NamedTuple):
    """What a launch takes over from the earlier attempts. A run with no checkpoint has none."""

    first_format: int = FORMAT
    findings: tuple[Finding, ...] = ()
    deterministic: Determinism | None = None
    keep: int = DEFAULT_KEEP
    keep_every: int | None = None
    is_restart: bool = False  # Whether a launcher or a scheduler has restarted the job by itself.
    skips: Mapping[int, int] = {}  # See `RunMetadata.skips`. They hold without a checkpoint too.


class OpenFolder(NamedTuple):
    """What rank 0 has found. Only rank 0 has the `claim`."""

    path: Path
    seed: int
    exact: bool
    weights: Path | str | None
    is_read_only: bool
    checkpoint: Checkpoint | None = None
    history: History = History()
    claim: Claim | None = None


def open_folder(
    settings: Settings,
    invocation: Invocation,
    config: Section,
    secrets: Secrets,
    cleanup: contextlib.ExitStack,
) -> OpenFolder:
    """All ranks must call. Closing `cleanup` releases the lock and puts logging back."""
    level = chosen_level(settings.verbose)
    claims: list[Claim] = []

    def find() -> OpenFolder:
        script = user_code.script()
        name = settings.name or invocation.name or (script.stem if script else "run")
        claims.append(found := claim(settings, name, config, ComparedConfig(secrets)))
        if found.ownership is not None:
            cleanup.callback(found.ownership.lock.release)
        seed, exact = found.identity.seed, found.identity.exact
        return OpenFolder(found.folder.absolute(), seed, exact, found.weights, not found.ownership)

    folder = collectives.decided_by_main(find)
    log_folder = folder.path / "eval-only" if folder.is_read_only else folder.path
    try:
        cleanup.callback(Logs(log_folder, level, printed=True, scrub=secrets.scrub).undo)
    except OSError as error:
        raise unwritable(folder.path, error, evaluating=folder.is_read_only) from error

    checkpoints = CheckpointFolder(folder.path / "checkpoints")
    checkpoint, damaged = verification.newest_whole(checkpoints.paths() if claims else [])

    def read() -> OpenFolder:
        checkpoints.go_back(checkpoint, damaged, set_aside=not folder.is_read_only)
        _announce(claims[0], checkpoint, settings)
        return folder._replace(checkpoint=checkpoint, history=_history(claims[0], checkpoint))

    return collectives.decided_by_main(read)._replace(claim=claims[0] if claims else None)


def _history(found: Claim, checkpoint: Checkpoint | None) -> History:
    if (stored := found.stored) is None or checkpoint is None:
        return History(skips=stored.skips if stored else {})
    deterministic, keep = stored.deterministic, stored.keep
    # Format 1 stored neither. It had deterministic kernels only with `exact`.
    if deterministic is None:
        deterministic = stored.identity.exact
    if keep is None:
        steps = dict.fromkeys(manifest.steps_in(checkpoint.path.parent))
        keep = DEFAULT_KEEP + len(retention.expired(steps, DEFAULT_KEEP, checkpoint.manifest))
    return History(
        stored.first_format,
        stored.findings,
        deterministic,
        keep,
        stored.keep_every,
        found.is_restart,
        stored.skips,
    )


def _announce(found: Claim, checkpoint: Checkpoint | None, settings: Settings) -> None:
    """Tell the user what this attempt will do."""
    folder, metadata = found.folder, found.ownership.metadata if found.ownership else None
    if checkpoint is None and metadata is not None and metadata.step:
        raise OnwardError(
            f"{folder} had reached step {metadata.step}, and its checkpoints are gone. "
            f"Put one back, or start again with {spelt('fresh')}."
        )
    if checkpoint is None:
        logger.info("%s %s.", "Evaluating in" if settings.eval_only else "Starting", folder)
    elif metadata is None:
        logger.info("Evaluating %s at step %d.", folder, checkpoint.step)
    elif metadata.status == "finished" and metadata.step == checkpoint.step and not found.changes:
        logger.info(
            "%s is already finished, at step %d. To train it anew, add %s.",
            *(folder, checkpoint.step, spelt("fresh")),
        )
    else:
        logger.info("Resuming %s at step %d.", folder, checkpoint.step)
