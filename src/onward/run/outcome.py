"""The outcome of an attempt: telling the user and the other ranks, and recording it."""

import contextlib
import logging
import os
import shlex
import socket
import sys
import traceback
from typing import NamedTuple

from onward import launcher
from onward.checkpoints.writer import CheckpointWriter
from onward.dist import collectives, world
from onward.dist.signals import Paused, Signals
from onward.errors import OnwardError, if_uncaught
from onward.logs.handler import NOT_ON_CONSOLE, OWN_FILE_ONLY
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.rundir.metadata import Status, continuation

logger = logging.getLogger("onward")


class Outcome(NamedTuple):
    status: Status
    reason: str | None
    together: bool  # Whether all ranks end in this way, so that they can wait for each other.


def outcome_of(
    error: BaseException, context: Context, attempt: Attempt, writer: CheckpointWriter
) -> Outcome:
    """Tell the user and the other ranks that `error` ends the attempt."""
    context.watchdog.note_ending()
    if isinstance(error, Paused):
        if not error.agreed:
            context.watchdog.announce_failure(error.reason, launcher.PAUSED)
        if world.is_main():
            writer.abandon()  # A write that is under way decides which step is saved.
            step, advice = _saved_step(writer), _how_to_continue(context, attempt)
            logger.warning("Paused at step %d (%s). %s", step, error.reason, advice)
        return Outcome("paused", error.reason, error.agreed)
    if isinstance(error, SystemExit) and not error.code:
        return Outcome("paused", "the script exited", False)
    return Outcome("crashed", _report_crash(error, context), False)


def _report_crash(error: BaseException, context: Context) -> str:
    """Show the traceback of the first rank to fail, and return that rank's reason."""
    reason = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
    if not world.is_distributed():  # Python shows the traceback, unless the script catches it.
        logger.error("The run failed.", exc_info=error, extra=NOT_ON_CONSOLE)
        return reason
    watchdog, launcher_says = context.watchdog, launcher.first_to_fail()
    is_first = watchdog.announce_failure(reason, 1) if launcher_says is None else launcher_says
    where = f"Rank {world.rank()} on {socket.gethostname()} failed."
    logger.error("%s", where, exc_info=error, extra=None if is_first else OWN_FILE_ONLY)
    if launcher_says:
        watchdog.announce_failure(reason, 1)
    if_uncaught(error, "")
    return reason if is_first else watchdog.first_failure() or reason


def _how_to_continue(context: Context, attempt: Attempt) -> str:
    settings, command = context.settings, attempt.command()
    one_off = [
        name for name in ("fresh", "stop_at") if getattr(settings, name) not in (None, False)
    ]
    named = os.environ.get("ONWARD_RESUME")  # As it is in a fork.
    start = f"ONWARD_RESUME={shlex.quote(context.scrub(named))} " if named else ""
    if one_off and continuation(command) == command:  # They were not given as flags.
        return f"To continue, run the same command without `{'` and `'.join(one_off)}`."
    return f"To continue: {start}{shlex.join(continuation(command))}"


def _saved_step(writer: CheckpointWriter) -> int:
    return writer.latest.step if writer.latest else 0


def record(outcome: Outcome, attempt: Attempt, writer: CheckpointWriter, signals: Signals) -> None:
    """Store the outcome and unlock the folder. Raises if a finished run's mirror is behind."""
    problem = attempt.end(outcome.status, outcome.reason, _saved_step(writer), signals.has_arrived)
    # A launcher kills all ranks as soon as one exits unfinished, so wait for rank 0's last writes.
    if outcome.together:
        with contextlib.suppress(RuntimeError):
            collectives.barrier()
    if problem and outcome.status == "finished":
        if_uncaught(error := OnwardError(problem), f"error: {problem}")
        raise error


def exit_now(
    attempt: Attempt, writer: CheckpointWriter, signals: Signals, reason: str, exit_status: int
) -> None:
    """End the process from the watchdog's thread, when the main thread is stuck."""
    try:
        logger.info("Leaving: %s", reason, extra=OWN_FILE_ONLY)
        writer.abandon(10)
        status: Status = "paused" if exit_status == launcher.PAUSED else "crashed"
        record(Outcome(status, reason, False), attempt, writer, signals)
        sys.stdout.flush()
    finally:
        os._exit(exit_status)
