"""`Attempt`: the lock, `run.json` and the mirror, for as long as one launch has the run."""

import contextlib
import json
import logging
import os
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from onward import files, launcher, user_code
from onward.checkpoints.manifest import BestScore, Manifest
from onward.config import stored
from onward.config.invocation import Invocation
from onward.config.secrets import Secrets, is_sealed
from onward.dist import world
from onward.errors import OnwardError, listed
from onward.logs.handler import NOT_ON_CONSOLE
from onward.metrics.services.protocol import RunFacts
from onward.rundir import metadata as run_metadata
from onward.rundir import provenance, timing
from onward.rundir.changed_files import ChangedFiles
from onward.rundir.claim import Claim
from onward.rundir.finding import Finding
from onward.rundir.metadata import STOP_FILE, AttemptRecord, RunMetadata, Status
from onward.rundir.mirror import Mirror

logger = logging.getLogger("onward")


class Attempt:
    """Only rank 0 has a claim, and only a claim with ownership may write to the run.

    Without one, the methods that would write do nothing, so that every rank can call them.
    """

    def __init__(
        self, folder: Path, claim: Claim | None, invocation: Invocation, secrets: Secrets
    ) -> None:
        self.folder = folder
        self._claim, self._invocation, self._secrets = claim, invocation, secrets
        self._ownership = claim.ownership if claim else None
        self._metadata = self._ownership.metadata if self._ownership else None
        self._written = ""  # The `repr` of what this attempt last wrote to `run.json`.
        self._metadata_lock = threading.Lock()  # The checkpoint writer's thread updates it too.
        self._mirror: Mirror | None = None
        self._changed_files: ChangedFiles | None = None
        self._has_accepted_changes = False
        self.was_finished = self._metadata is not None and self._metadata.status == "finished"
        self.earlier_attempts = claim.stored.attempts if claim and claim.stored else []
        # This attempt's number, from 1. It is None where the attempt may not write.
        self.number = len(self._metadata.attempts) + 1 if self._metadata else None
        self._remembered: dict[str, Any] = {}

    def command(self) -> list[str]:
        """This launch as the user would type it, without secrets."""
        if "--multiprocessing-fork" in sys.orig_argv:  # The script has spawned its ranks itself.
            return self._secrets.scrub_command(["python", *sys.argv])
        words = [word for word in sys.orig_argv[1:] if word != "-u"]
        ranks = world.world_size()
        program = ["onward", "run", "-n", str(ranks)] if ranks > 1 else ["python"]
        return self._secrets.scrub_command([*program, *words])

    def _update(self, change: Callable[[RunMetadata], RunMetadata], *, write: bool = True) -> None:
        with self._metadata_lock:
            if self._metadata is not None:
                self._metadata = change(self._metadata)
                if write and (content := repr(self._metadata)) != self._written:
                    run_metadata.write(self.folder, self._metadata)
                    self._written = content

    def count_changes(self) -> int:
        """How many attempts, with this one, have had another config or edited code."""
        changes = [each.changes for each in self.earlier_attempts]
        return sum(map(bool, [*changes, self._claim and self._claim.changes]))

    def has_changes_since(self, attempt: int) -> bool:
        """Whether the config or the code has changed since the attempt with this number."""
        later = (each.changes for each in self.earlier_attempts[attempt:])
        return any(later) or bool(self._claim and self._claim.changes)

    def begin(self, step: int, environment: dict[str, Any], remembered: dict[str, Any]) -> None:
        """Record that this attempt starts at `step`, with these versions and this hardware.

        `remembered` has the fields of `run.json` that later attempts take over from this one.
        """
        claim, metadata, self._remembered = self._claim, self._metadata, remembered
        if claim is None:
            return
        for line in claim.notes:
            logger.info("%s", line)
        doubtful = [key for key, text in claim.identity.config.items() if is_sealed(text)]
        if sure := [key for key in self._secrets.hidden_values if key not in doubtful]:
            message = "These keys hold secrets, so they are neither stored nor compared: %s."
            logger.info(message, listed(sure))
        if doubtful:
            message = "These keys may hold secrets, so only a hash of each is stored: %s."
            logger.info(message, listed(doubtful))
        for line in claim.changes:
            logger.warning("Changed since the last attempt: %s", line)
        if metadata is None:
            return
        ranks = world.world_size()
        if metadata.attempts and step:
            _warn_of_changes(metadata.attempts[-1].environment, environment, claim.identity.exact)
        record = AttemptRecord(
            started=files.timestamp(),
            status="running",
            reason=None,
            command=self.command(),
            cwd=os.getcwd(),
            host=socket.gethostname(),
            ranks=ranks,
            environment=environment,
            from_step=step,
            seed=claim.identity.seed,
            changes=[],
            submission=launcher.submission()[0],
            git_commit=None,
            id=uuid.uuid4().hex,
        )
        self._update(lambda metadata: metadata.with_attempt(record))
        if not step:
            self.accept_changes()
        self._changed_files = ChangedFiles(self.folder, len(metadata.attempts) + 1, self._secrets)
        self._changed_files.record()
        commit = self._changed_files.commit
        self._update(lambda metadata: metadata.replace_in_attempt(git_commit=commit))
        (self.folder / STOP_FILE).unlink(missing_ok=True)
        (self.folder / "media").mkdir(exist_ok=True)

    def accept_changes(self) -> None:
        """Make this attempt's config and code the run's, once the checkpoint is known to fit.

        Until then the launch may still be refused, and must leave the run and its mirror alone.
        """
        claim, ownership, metadata = self._claim, self._ownership, self._metadata
        if claim is None or ownership is None or metadata is None or self._has_accepted_changes:
            return
        self._has_accepted_changes = True
        secrets, invocation = self._secrets, self._invocation
        code = {name: digest for name in metadata.code if (digest := user_code.checksum(name))}
        configs = stored.to_store(secrets, invocation.tree)
        provenance.record_inputs(self.folder, len(metadata.attempts), configs, secrets)
        parsed = stored.PARSED in configs and stored.checksum(configs[stored.CONFIG])
        accepted = metadata.replace_in_attempt(changes=claim.changes, parsed=parsed).replace(
            identity=claim.identity,
            weights=secrets.scrub(str(claim.weights)) if claim.weights else None,
            code=code | user_code.own_modules(code),
            references=secrets.references(invocation.references),
            removals=sorted({*(metadata.removals or ()), *invocation.removals}),
            parsed=parsed,
            **self._remembered,
        )
        self._update(lambda _: accepted)
        if ownership.remote is not None:
            remote, mirrored = ownership.remote, ownership.mirrored
            self._mirror = Mirror(self.folder, remote, accepted, mirrored, self.check_lock)

    def facts(self) -> RunFacts | None:
        """For a tracking service. None where the attempt may not write."""
        if self._metadata is None or self._claim is None:
            return None
        identity = self._claim.identity
        config = {k: "???" if is_sealed(x) else json.loads(x) for k, x in identity.config.items()}
        return RunFacts(self._metadata.id, self.folder.name, config | {"seed": identity.seed})

    def record_timing(self, window: timing.Window) -> None:
        if self._has_accepted_changes and self.number is not None:
            timing.append(self.folder, self.number, window)

    def check_lock(self) -> None:
        """Raise if another job has taken the folder. Call this before each write to the run."""
        if self._ownership is not None:
            self._ownership.lock.check()

    def is_asked_to_stop(self) -> bool:
        """Whether `onward stop` has been run on the folder."""
        return self._ownership is not None and (self.folder / STOP_FILE).exists()

    def _record(self, *, write: bool = True, **fields: Any) -> None:
        """Update `run.json`, and add the modules that the script has imported in the meantime."""
        if self._has_accepted_changes:
            self.check_lock()
            self._update(
                lambda m: m.replace(code=m.code | user_code.own_modules(m.code), **fields),
                write=write,
            )
            if self._changed_files is not None:
                self._changed_files.record()

    def record_total_steps(self, steps: int | None) -> None:
        self._record(steps=steps)

    def record_latest_metrics(self, latest: dict[str, Any]) -> None:
        self._record(latest=latest)

    def record_best(self, best: BestScore) -> None:
        self._record(best=best)

    def record_findings(self, findings: Iterable[Finding]) -> None:
        self.check_lock()
        self._update(lambda metadata: metadata.replace(findings=tuple(findings)))

    def record_verdict(self, verdict: str, *, write: bool) -> None:
        """Without `write`, the verdict reaches the disk with the next change of `run.json`."""
        self.check_lock()
        self._update(lambda metadata: metadata.replace_in_attempt(verdict=verdict), write=write)

    def metrics_were_rewound(self) -> None:
        if self._mirror is not None:
            self._mirror.allow_metrics()

    def prepare_for_checkpoint(self) -> None:
        self.check_lock()
        files.sync(self.folder / "metrics.jsonl")  # The manifest holds this file's length.

    def record_checkpoint(self, manifest: Manifest) -> None:
        step, best, latest = manifest.step, manifest.best, manifest.metrics.latest
        self._update(lambda metadata: metadata.replace(step=step, best=best, latest=latest))
        if self._mirror is not None and not manifest.is_interim:
            self._mirror.soon()

    def end(
        self, status: Status, reason: str | None, step: int, is_signalled: Callable[[], bool]
    ) -> str | None:
        """Record the outcome, finish the mirror, and unlock the folder.

        `step` is that of the latest checkpoint. Returns a message if the mirror is left behind.
        """
        if self._ownership is None:
            return None
        try:
            self.check_lock()
        except OnwardError:  # The run is another job's now.
            if self._mirror is not None:
                self._mirror.close()
            problem = None
        else:
            self._record_end(status, reason and self._secrets.scrub(reason), step)
            problem = self._finish_mirror(status, is_signalled)
        self._ownership.lock.release()
        return problem

    def _record_end(self, status: Status, reason: str | None, step: int) -> None:
        # If the attempt is ending because the disk is full, that error is the one to show.
        with contextlib.suppress(*([] if status == "finished" else [OSError])):
            self._record(write=False)
            outcome = {"status": status, "reason": reason}
            # A launch that was refused leaves a finished run finished.
            was_refused = self.was_finished and not self._has_accepted_changes
            of_run = {"status": "finished", "reason": None} if was_refused else outcome
            self._update(
                lambda metadata: metadata.replace_in_attempt(
                    **outcome, ended=files.timestamp(), to_step=step
                ).replace(**of_run, step=step)
            )

    def _finish_mirror(self, status: Status, is_signalled: Callable[[], bool]) -> str | None:
        if self._mirror is None:
            return None
        if not (cause := self._mirror.finish(lambda: status == "crashed" or is_signalled())):
            return None
        problem = self._secrets.scrub(
            f"The mirror is not up to date: {cause}. The run is whole in {self.folder}; "
            "the same command compares the two copies again, and keeps what either has."
        )
        logger.error("%s", problem, extra=NOT_ON_CONSOLE if status == "finished" else None)
        return problem


def _warn_of_changes(before: dict[str, Any], now: dict[str, Any], exact: bool) -> None:
    for name, value in now.items():
        if before.get(name, value) != value and not (name == "ranks" and exact):
            logger.warning(
                "`%s` was %s and is now %s, so the bits may differ from an unbroken run's.",
                *(name, before[name], value),
            )
