"""`start`: from a config to an open run."""

import contextlib
import logging
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onward import active_run, backends, user_code
from onward.checkpoints.folder import Checkpoint, CheckpointFolder
from onward.checkpoints.tracked_state import Keeper
from onward.config.frozen import Config
from onward.config.invocation import invocation_of
from onward.config.plain import plain_tree, take_origins
from onward.config.secrets import Secrets
from onward.config.settings import Settings, combine_settings
from onward.config.write import flat
from onward.data import split
from onward.dist import collectives, seeding, world
from onward.dist.exact import ExactReplicas
from onward.dist.replicas import Replicas
from onward.dist.shared_store import SharedStore
from onward.errors import OnwardError, if_uncaught
from onward.logs.handler import Logs, chosen_level
from onward.metrics.log import MetricLog
from onward.metrics.tensorboard import TensorBoard
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.run.loop import Loop
from onward.run.run import Run
from onward.rundir import sources
from onward.rundir.claim import Claim, claim
from onward.version import __version__

logger = logging.getLogger("onward")


def start(config: Any = None, **settings: Any) -> Run:
    """Open the run that this script, config and seed make: a new one, or the one to continue.

    `config` is any mapping, dataclass instance or `argparse.Namespace`. The config's `onward`
    section overrides `settings`, the flags that `parse_args` read override that, and `ONWARD_*`
    variables override all. It joins the ranks, chooses the device, sets up logging and seeds the
    generators. All ranks must call.
    """
    if Run.open is not None:
        Run.open._give_way()
    try:
        with contextlib.ExitStack() as undo:
            return _start(config, settings, undo)
    except OnwardError as error:
        if_uncaught(error, f"error: {error}")
        raise


def _start(config: Any, keywords: dict[str, Any], undo: contextlib.ExitStack) -> Run:
    started, invocation, tree = time.monotonic(), invocation_of(config), plain_tree(config)
    invocation.in_run = True
    take_origins(tree, invocation.tree)
    settings = combine_settings(keywords, tree.get("onward", invocation.section), invocation.flags)
    level, secrets = chosen_level(settings.verbose), Secrets(tree)

    undo.enter_context(active_run.declaring(framework=settings.framework))
    backend = backends.current()
    undo.enter_context(active_run.declaring(framework=backend.name if backend else "none"))
    device = (
        backend.devices.select_device(settings.device, world.local_rank()) if backend else "cpu"
    )
    board = SharedStore() if world.is_distributed() else None
    hosts = collectives.gather(socket.gethostname())

    own: list[Claim] = []

    def find_folder() -> tuple[Path, int, bool, Path | str | None, bool]:
        script = user_code.script()
        name = settings.name or invocation.name or (script.stem if script else "run")
        values = {key: value for key, value in secrets.comparable().items() if key != "onward"}
        own.append(found := claim(settings, name, tree, flat(values)))
        if found.lock is not None:
            undo.callback(found.lock.release)
        identity = found.identity
        return (
            found.folder.absolute(),
            identity.seed,
            identity.exact,
            found.weights,
            not found.journal,
        )

    folder, seed, exact, weights, read_only = collectives.decided_by_main(find_folder)
    logs = Logs(
        folder / "eval-only" if read_only else folder, level, printed=True, scrub=secrets.scrub
    )
    undo.callback(logs.undo)
    checkpoint = collectives.decided_by_main(lambda: _checkpoint(own[0], settings))
    attempt = Attempt(folder, own[0] if own else None, settings, invocation, secrets, board, hosts)
    undo.callback(attempt.release)

    environment: dict[str, Any] = {"onward": __version__, "numpy": np.__version__}
    replicas = accelerator = None
    if backend is not None:
        if exact:
            undo.enter_context(backend.devices.be_deterministic(device))
        replicas = ExactReplicas(backend, _dealt) if exact else Replicas(backend)
        undo.callback(replicas.close)
        accelerator = device if backend.devices.is_accelerator(device) else None
        environment |= backend.devices.environment(device)
    undo.callback(sources.replayed_until.clear)
    undo.enter_context(active_run.declaring(seed=seed))
    context = Context(
        settings,
        exact,
        backend,
        device,
        accelerator,
        seeding.Seeder(seed),
        MetricLog(),
        replicas,
        attempt.watch,
    )
    context.log.scrub_with(secrets.scrub)
    keeper = Keeper(
        context, checkpoint, sources.weights_at(weights) if weights and not checkpoint else None
    )
    attempt.record_start(checkpoint.step if checkpoint else 0, environment)
    if settings.tensorboard and world.is_main() and not settings.eval_only:
        events = TensorBoard(folder / "tensorboard", checkpoint.step + 1 if checkpoint else 0)
        undo.callback(events.close)
        context.log.forward_to(events)
    loop = Loop(context, attempt, keeper, started)
    context.seed("start")
    if config is None or (isinstance(config, Mapping) and not isinstance(config, Config)):
        config = Config(config)
    return Run(config, context, attempt, keeper, loop, invocation, undo.pop_all())


def _dealt(micro_batches: int, rank: int) -> range:
    return split.shard_range(micro_batches, rank, world.world_size())


def _checkpoint(found: Claim, settings: Settings) -> Checkpoint | None:
    """The checkpoint to go on from, verified. It also tells the user what this attempt is."""
    folder, journal = found.folder, found.journal
    checkpoint = CheckpointFolder(folder.absolute() / "checkpoints").newest_whole(
        set_aside=journal is not None
    )
    if checkpoint is None and journal is not None and journal.entries["step"]:
        raise OnwardError(
            f"{folder} had reached step {journal.entries['step']}, and its checkpoints are gone. "
            "Put one back, or start again with --fresh."
        )
    if checkpoint is None:
        logger.info("%s %s.", "Evaluating in" if settings.eval_only else "Starting", folder)
    elif journal is None:
        logger.info("Evaluating %s at step %d.", folder, checkpoint.step)
    elif (
        journal.entries["status"] == "finished"
        and journal.entries["step"] == checkpoint.step
        and not found.changes
    ):
        logger.info(
            "%s is already finished, at step %d. To train it anew, add --fresh.",
            folder,
            checkpoint.step,
        )
    else:
        logger.info("Resuming %s at step %d.", folder, checkpoint.step)
    return checkpoint
