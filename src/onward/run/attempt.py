"""One attempt at a run: what it holds while it lives, and what it records when it ends."""

import contextlib
import dataclasses
import logging
import os
import platform
import shlex
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward import launcher, user_code
from onward.config import stored
from onward.config.invocation import Invocation
from onward.config.secrets import Secrets
from onward.config.settings import Settings
from onward.dist import collectives, world
from onward.dist.shared_store import SharedStore
from onward.dist.signals import Paused, Signals
from onward.dist.watchdog import Watchdog
from onward.errors import OnwardError, if_uncaught, listed
from onward.launcher import PAUSED
from onward.logs.handler import NOT_ON_CONSOLE, OWN_FILE_ONLY
from onward.rundir import provenance
from onward.rundir.claim import Claim
from onward.rundir.metadata import STOP_FILE, continuation
from onward.rundir.mirror import Mirror

logger = logging.getLogger("onward")


class Attempt:
    def __init__(
        self,
        folder: Path,
        claim: Claim | None,
        settings: Settings,
        invocation: Invocation,
        secrets: Secrets,
        board: SharedStore | None,
        hosts: list[str],
    ) -> None:
        """Only rank 0 has the `claim`."""
        self.folder, self.board = folder, board
        self.journal = claim.journal if claim else None
        self.lock = claim.lock if claim else None
        self.mirror: Mirror | None = None
        self.saved_step = 0
        self._accepted = False
        self.was_finished = bool(self.journal and self.journal.entries["status"] == "finished")
        self.finish_writing: Callable[[float], None] = lambda seconds: None
        self._claim, self._settings, self._secrets, self._hosts = claim, settings, secrets, hosts
        self._invocation = invocation
        self.signals = Signals(overheard=board is not None)
        self.watch = Watchdog(board, hosts, settings.timeout, self.signals.arrived, self._leave_now)

    def record_start(self, step: int, environment: dict[str, Any]) -> None:
        claim, journal = self._claim, self.journal
        self.saved_step = step
        if claim is None:
            return
        for line in claim.notes:
            logger.info("%s", line)
        if hidden := self._secrets.hidden_keys():
            logger.info("Taken for secrets, so neither stored nor compared: %s.", listed(hidden))
        for line in claim.changes:
            logger.warning("Changed since the last attempt: %s", line)
        if journal is None:
            return
        environment = {
            "python": platform.python_version(),
            **environment,
            "ranks": len(self._hosts),
        }
        before = journal.attempts[-1]["environment"] if journal.attempts and step else {}
        for name, value in environment.items():
            if before.get(name, value) != value and not (name == "ranks" and claim.identity.exact):
                logger.warning(
                    "`%s` was %s and is now %s, so the bits may differ from an unbroken run's.",
                    *(name, before[name], value),
                )
        command = self._secrets.scrub_command(_command())
        attempt = {
            "command": command,
            "cwd": os.getcwd(),
            "host": socket.gethostname(),
            "ranks": len(self._hosts),
            "environment": environment,
            "from_step": step,
            "seed": claim.identity.seed,
            "changes": [],
            "submission": launcher.submission()[0],
            "git_commit": None,
        }
        journal.begin(attempt)
        if not step:
            self.accept_changes()
        journal.attempts[-1]["git_commit"] = provenance.record_git(
            self.folder, len(journal.attempts), self._secrets
        )
        journal.update()
        (self.folder / STOP_FILE).unlink(missing_ok=True)
        (self.folder / "media").mkdir(exist_ok=True)

    def accept_changes(self) -> None:
        """The run takes on this attempt's config and code, once its checkpoint is known to fit."""
        claim, journal, secrets = self._claim, self.journal, self._secrets
        if claim is None or journal is None or self._accepted:
            return
        self._accepted, journal.attempts[-1]["changes"] = True, claim.changes
        known = {
            name: digest for name in journal.entries["code"] if (digest := user_code.checksum(name))
        }
        configs = stored.to_store(secrets, self._invocation.tree)
        provenance.record_inputs(self.folder, len(journal.attempts), configs, secrets)
        parsed = stored.PARSED in configs and stored.checksum(configs[stored.CONFIG])
        journal.attempts[-1]["parsed"] = parsed
        journal.update(
            identity=dataclasses.asdict(claim.identity),
            weights=secrets.scrub(str(claim.weights)) if claim.weights else None,
            code=known | user_code.own_modules(known),
            references=secrets.references(self._invocation.references),
            removals=sorted({*journal.entries.get("removals", ()), *self._invocation.removals}),
            parsed=parsed,
        )
        if claim.remote is not None:  # Not earlier: a launch that is refused must not take it over.
            self.mirror = Mirror(journal, claim.remote, claim.mirrored, self.check_lock)

    def check_lock(self) -> None:
        """Before each write to the run: raise if another job has taken its folder."""
        if self.lock is not None:
            self.lock.check()

    def note(self, **entries: Any) -> None:
        """Update the journal, also with the modules that were imported since the start."""
        if self.journal is not None and self._accepted:
            self.check_lock()
            known = self.journal.entries["code"]
            self.journal.update(code=known | user_code.own_modules(known), **entries)

    def is_asked_to_stop(self) -> bool:
        return self.journal is not None and (self.folder / STOP_FILE).exists()

    def report(self, error: BaseException, *, agreed: bool) -> tuple[str, str]:
        """Tell the user and the other ranks how it ends, and give the status and the reason."""
        if isinstance(error, Paused):
            if not agreed:  # The others do not know yet.
                self.watch.announce_failure(error.reason, PAUSED)
            if world.is_main():
                logger.warning(
                    "Paused at step %d (%s). %s", self.saved_step, error.reason, self._way_on()
                )
            return "paused", error.reason
        if isinstance(error, SystemExit) and not error.code:
            return "paused", "the script exited"
        reason = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
        if self.board is None:  # Python shows it, unless the script catches it.
            logger.error("The run failed.", exc_info=error, extra=NOT_ON_CONSOLE)
            return "crashed", reason
        first = launcher.first_to_fail()
        shown = self.watch.announce_failure(reason, 1) if first is None else first
        where = f"Rank {world.rank()} on {socket.gethostname()} failed."
        logger.error("%s", where, exc_info=error, extra=None if shown else OWN_FILE_ONLY)
        if first:
            self.watch.announce_failure(reason, 1)
        if_uncaught(error, "")
        return "crashed", reason if shown else self.watch.first_failure() or reason

    def _way_on(self) -> str:
        one_off = [
            name
            for name in ("fresh", "stop_at")
            if getattr(self._settings, name) not in (None, False)
        ]
        without = f" without `{'` and `'.join(one_off)}`" if one_off else ""
        command = self._secrets.scrub_command(_command())
        if sum(map(len, continuation(command))) == sum(map(len, command)) and one_off:
            return f"To continue, run the same command{without}."
        return f"To continue: {shlex.join(continuation(command))}"

    def end(self, status: str, reason: str | None, *, together: bool) -> None:
        """With `together`, all ranks are here. Raises if a finished run's mirror is behind."""
        self.watch.close()
        failure = self._record_end(status, reason)
        if self.lock is not None:
            self.lock.release()
        if together:  # A launcher ends all ranks when the first one leaves unfinished.
            with contextlib.suppress(RuntimeError):
                collectives.barrier()
        if failure and status == "finished":
            raise OnwardError(failure)

    def _record_end(self, status: str, reason: str | None) -> str | None:
        if self.journal is None:
            return None
        try:
            self.check_lock()
        except OnwardError:
            if self.mirror is not None:
                self.mirror.close()
            return None
        with contextlib.suppress(*([] if status == "finished" else [OSError])):  # A full disk.
            self.note()
            self.journal.end(status, reason and self._secrets.scrub(reason), self.saved_step)
            if self.was_finished and not self._accepted:  # A launch that was refused.
                self.journal.update(status="finished", reason=None)

        def is_urgent() -> bool:
            return status == "crashed" or self.signals.arrived()

        if self.mirror is None or not (cause := self.mirror.finish(is_urgent)):
            return None
        failure = self._secrets.scrub(
            f"The mirror is not up to date: {cause}. The run is whole in {self.folder}; "
            "the same command tries the copy again."
        )
        logger.error("%s", failure, extra=NOT_ON_CONSOLE if status == "finished" else None)
        return failure

    def release(self) -> None:
        self.watch.close()
        self.signals.close()
        if self.lock is not None:
            self.lock.release()

    def _leave_now(self, reason: str, status: int) -> None:
        """From the watching thread, when the main one cannot be counted on."""
        try:
            logger.info("Leaving: %s", reason, extra=OWN_FILE_ONLY)
            self.finish_writing(10)
            self._record_end("paused" if status == PAUSED else "crashed", reason)
            if self.lock is not None:
                self.lock.release()
            sys.stdout.flush()
        finally:
            os._exit(status)


def _command() -> list[str]:
    """As the user would type it."""
    words = [word for word in sys.orig_argv[1:] if word != "-u"]
    return (
        ["onward", "run", "-n", str(world.world_size()), *words]
        if world.is_distributed()
        else ["python", *words]
    )
