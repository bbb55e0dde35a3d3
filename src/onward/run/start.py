"""`start`: from a config to an open run."""

import contextlib
import dataclasses
import functools
import platform
import socket
import time
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from onward import active_run, backends, user_code
from onward.backends.protocol import Backend
from onward.checkpoints.folder import CheckpointFolder
from onward.checkpoints.tracked_state import TrackedState
from onward.checkpoints.writer import CheckpointWriter
from onward.config.frozen import Config
from onward.config.invocation import Invocation, command_line_was_parsed, hand_to_run
from onward.config.plain import plain_tree, take_origins
from onward.config.secret_names import SecretNames
from onward.config.secrets import Secrets
from onward.config.settings import Settings, StartSettings, combine_settings
from onward.config.tree import Section
from onward.data import split
from onward.dist import collectives, world
from onward.dist.exact import ExactReplicas
from onward.dist.plain_backward import PlainBackward
from onward.dist.replicas import Replicas
from onward.dist.seeding import ScriptsSeed, Seeder, generators_kept
from onward.dist.shared_store import SharedStore
from onward.dist.signals import Signals
from onward.dist.tally import Tally
from onward.dist.watchdog import Watchdog
from onward.errors import OnwardError, if_uncaught
from onward.metrics.entries import EntryBuffer
from onward.metrics.log import Log
from onward.metrics.services import Services
from onward.metrics.tensorboard import TensorBoard
from onward.metrics.writer import MetricsWriter
from onward.run import kernels, outcome
from onward.run.attempt import Attempt
from onward.run.checks.checker import Checker
from onward.run.checks.digests import Recorder
from onward.run.checks.findings import Findings
from onward.run.checks.resume_checks import ResumeChecks
from onward.run.checks.untracked_state import UntrackedState
from onward.run.committer import Committer
from onward.run.context import Context
from onward.run.coordinator import Coordinator
from onward.run.ending import Ending
from onward.run.epochs import Epochs
from onward.run.evaluator import Evaluator
from onward.run.loader_states import LoaderStates
from onward.run.loop import Loop
from onward.run.meshing import Meshing
from onward.run.opening import OpenFolder, open_folder
from onward.run.parts import Parts
from onward.run.position import Position
from onward.run.probe import Probe
from onward.run.reporter import EMPTY_FILE, Reporter
from onward.run.resume import Resume
from onward.run.run import Run
from onward.run.stopwatch import Stopwatch
from onward.run.streams import Streams
from onward.run.timekeeper import Timekeeper
from onward.rundir import sources
from onward.rundir.choose import unwritable
from onward.version import __version__


def start(config: Any = None, **settings: Unpack[StartSettings]) -> Run:
    """Open the run that this script, config and seed make: a new one, or the one to continue.

    This joins the ranks, chooses the device, locks the run's folder, sets up logging, takes over
    the ending signals and seeds the global generators. All ranks must call.

    Args:
        config: Any mapping, dataclass instance or `argparse.Namespace`. Its values are part of the
            run's identity, so another config gives another run.
        **settings: Such as `dir`, `seed` and `checkpoint_every`; `docs/run.md` lists them all. The
            config's `onward` section overrides these keywords, the flags that `parse_args` read
            override that section, and `ONWARD_*` variables override everything.

    Returns:
        The open run. Use it in a `with` block, or call `close`.

    Raises:
        OnwardError: A setting is wrong, another job has the folder, or the folder holds a run that
            this launch cannot continue.

    Examples:
        >>> with start({"lr": 0.1}, name="example", seed=1, framework="none") as run:
        ...     for step in run.steps(steps=3):
        ...         run.log(loss=run.config.lr / (step.index + 1))
        >>> run.seed, run.dir.parent.name, run.dir.name[:8]
        (1, 'runs', 'example-')
    """
    active_run.get().close()
    cleanup = contextlib.ExitStack()
    try:
        return _start(config, settings, cleanup)
    except BaseException as error:
        cleanup.close()
        if isinstance(error, OnwardError):
            if_uncaught(error, f"error: {error}")
        raise


def _start(config: Any, keywords: StartSettings, cleanup: contextlib.ExitStack) -> Run:
    if user_code.is_imported_by_worker():
        raise OnwardError(
            "A worker process has imported the script, and would start the run a second time. Put "
            'the script\'s work under `if __name__ == "__main__":`. Since Python 3.14, a '
            "`DataLoader` with workers needs that on Linux too, if the script iterates it itself."
        )
    started, invocation, tree = time.monotonic(), hand_to_run(config), plain_tree(config)
    take_origins(tree, invocation.tree)
    settings = combine_settings(keywords, tree.get("onward", invocation.section), invocation.flags)
    secrets = Secrets(tree)
    settings_by = (
        "flag" if command_line_was_parsed() else "variable" if user_code.script() else "keyword"
    )
    cleanup.enter_context(active_run.declaring(settings_by=settings_by))
    with active_run.declaring(framework=settings.framework):
        backend = backends.current()
    cleanup.enter_context(active_run.declaring(framework=backend.name if backend else "none"))
    device = (
        backend.devices.select_device(settings.device, world.local_rank()) if backend else "cpu"
    )

    world.share_restart_count()
    if world.is_distributed():
        cleanup.enter_context(world.group().kept())
    folder = open_folder(settings, invocation, tree, secrets, cleanup)
    keep, keep_every = (
        settings.keep or folder.history.keep,
        settings.keep_every or folder.history.keep_every,
    )
    settings = dataclasses.replace(settings, keep=keep, keep_every=keep_every)
    cleanup.enter_context(
        active_run.declaring(
            seed=folder.seed,
            first_format=folder.history.first_format,
            secret_names=SecretNames(tree, secrets),
        )
    )
    cleanup.enter_context(generators_kept())  # Or a random search would repeat its second trial.
    metrics = MetricsWriter()
    parts = _assemble(
        settings, invocation, tree, secrets, backend, device, folder, metrics, started, cleanup
    )
    try:
        _begin_attempt(parts, folder, metrics, cleanup)
    except OSError as error:
        raise unwritable(folder.path, error, evaluating=folder.is_read_only) from error

    loop = Loop(parts)
    epochs, evaluator = Epochs(parts, loop), Evaluator(parts, loop)
    parts.context.seed_outside_loop("start")
    if config is None or (isinstance(config, Mapping) and not isinstance(config, Config)):
        config = Config(config)
    ending = Ending(parts, loop, evaluator, invocation, cleanup)
    cleanup.enter_context(
        active_run.declaring(
            close=ending.give_way, last_visible_step=parts.resume.last_visible_step
        )
    )
    return Run(
        config,
        Log(parts.context.entries, metrics, parts.services),
        parts,
        loop,
        epochs,
        evaluator,
        ending,
    )


def _assemble(
    settings: Settings,
    invocation: Invocation,
    tree: Section,
    secrets: Secrets,
    backend: Backend | None,
    device: Any,
    folder: OpenFolder,
    metrics: MetricsWriter,
    started: float,
    cleanup: contextlib.ExitStack,
) -> Parts:
    """Make the run's parts. Each gets, as it is made, all that it will ever refer to."""
    checkpoint, history = folder.checkpoint, folder.history
    manifest = checkpoint.manifest if checkpoint else None
    store = SharedStore() if world.is_distributed() else None
    hosts = collectives.gather(socket.gethostname())
    replicas = _replicas(backend, folder.exact, cleanup) if backend else None
    accelerator = device if backend and backend.devices.is_accelerator(device) else None

    attempt = Attempt(folder.path, folder.claim, invocation, secrets)
    signals = cleanup.enter_context(contextlib.closing(Signals(several_ranks=store is not None)))
    position, tracked = (
        Position(manifest, history.skips),
        TrackedState(tree, replicas, accelerator, checkpoint),
    )
    checkpoints = CheckpointFolder(folder.path / "checkpoints")
    writer = CheckpointWriter(checkpoints, attempt, tracked, store, settings, checkpoint)
    exit_now = functools.partial(outcome.exit_now, attempt, writer, signals)
    watchdog = Watchdog(
        store, hosts, settings.timeout, position.current_step, signals.arrived, exit_now
    )
    cleanup.callback(watchdog.close)

    def note_scored() -> None:
        if position.current_step() > position.step:
            writer.note_scored(position.current_step(), None)

    plain_backward = None
    if backend and replicas and store:
        tally = cleanup.enter_context(contextlib.closing(Tally(store, watchdog.give_up)))
        plain_backward = PlainBackward(backend, replicas, tally)
    score = (writer.rule.name, note_scored) if writer.rule else None
    context = Context(
        settings=settings,
        exact=folder.exact,
        backend=backend,
        replicas=replicas,
        device=device,
        accelerator=accelerator,
        seeder=Seeder(folder.seed),
        scrub=secrets.scrub,
        position=position,
        entries=EntryBuffer(position.current_step, secrets.scrub, score),
        watchdog=watchdog,
        findings=Findings(
            attempt, history.findings, position.current_step, secrets.scrub, history.first_format
        ),
        recorder=Recorder(),
        plain_backward=plain_backward,
        scripts_seed=ScriptsSeed(),
        stopwatch=Stopwatch(started),
    )
    starts_anew = manifest is None or (
        manifest.loops[0].is_within_first_epoch and not settings.eval_only
    )
    weights = sources.weights_at(folder.weights) if folder.weights and starts_anew else None
    resume = Resume(settings, position, tracked, checkpoint, weights, bool(history.findings))
    streams, reporter = Streams(context, attempt, resume), Reporter(metrics, attempt, manifest)
    untracked = UntrackedState(tracked, streams, context.findings)
    probe = Probe.if_requested(context, untracked)
    may_stop = not (settings.resume or history.is_restart or probe)
    environment = functools.partial(_environment, context)
    resume_checks = ResumeChecks(context, attempt, tracked, reporter, environment, may_stop)
    checker = Checker(
        context,
        attempt,
        tracked,
        untracked,
        resume_checks,
        may_stop,
        probe.steps_with_weights if probe else (),
    )
    timekeeper = cleanup.enter_context(contextlib.closing(Timekeeper(context, attempt)))
    services = Services(metrics, lambda: None if settings.eval_only or probe else attempt.facts())
    coordinator = Coordinator(
        context, attempt, writer, signals, store, started, checker.report, timekeeper.usage
    )
    cleanup.callback(coordinator.close)
    return Parts(
        attempt=attempt,
        signals=signals,
        tracked=tracked,
        writer=writer,
        context=context,
        meshing=Meshing(context, cleanup),
        resume=resume,
        streams=streams,
        loader_states=LoaderStates(),
        reporter=reporter,
        untracked=untracked,
        checker=checker,
        timekeeper=timekeeper,
        services=services,
        coordinator=coordinator,
        committer=Committer(context, checker, writer, reporter, timekeeper, services),
        probe=probe,
    )


def _replicas(backend: Backend, exact: bool, cleanup: contextlib.ExitStack) -> Replicas:
    if exact:
        cleanup.enter_context(backend.devices.fixed_threads())
    shard_range = functools.partial(split.shard_range, ranks=world.world_size())
    replicas = ExactReplicas(backend, shard_range) if exact else Replicas(backend)
    cleanup.callback(replicas.close)
    return replicas


def _environment(context: Context) -> dict[str, Any]:
    """The versions and the hardware that the bits depend on."""
    found = {"python": platform.python_version(), "onward": __version__, "numpy": np.__version__}
    of_backend = context.backend.devices.environment(context.device) if context.backend else {}
    return {**found, **of_backend, "ranks": world.world_size()}


def _begin_attempt(
    parts: Parts, folder: OpenFolder, metrics: MetricsWriter, cleanup: contextlib.ExitStack
) -> None:
    """Record the attempt, and open the files that its logged values go to."""
    context, settings, step = parts.context, parts.context.settings, parts.context.position.step
    history = folder.history
    kernels.apply(context, mode := kernels.chosen_mode(settings, history.deterministic), cleanup)
    remembered: dict[str, Any] = {
        "deterministic": mode,
        "keep": settings.keep,
        "keep_every": settings.keep_every,
    }
    if folder.checkpoint is None:  # The run starts anew, whatever earlier attempts found.
        remembered |= {"first_format": history.first_format, "findings": ()}
    parts.attempt.begin(step, _environment(context), remembered)
    if settings.tensorboard and world.is_main() and not settings.eval_only:
        events = TensorBoard(folder.path / "tensorboard", step + 1 if folder.checkpoint else 0)
        cleanup.callback(events.close)
        metrics.add_tracker(events)
    # A resumed run opens its metrics when the script has caught up.
    if folder.checkpoint is None:
        parts.reporter.open_at(EMPTY_FILE)
    elif settings.eval_only:
        parts.reporter.open_for_evaluation()
