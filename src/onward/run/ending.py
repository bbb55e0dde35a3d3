"""`Ending`: closing a run, whatever ends it. `docs/architecture.md` has a diagram."""

import contextlib
import enum
import logging
import weakref
from collections.abc import Generator
from typing import Any

from onward import at_exit
from onward.checkpoints.retention import Lifetime
from onward.config.invocation import Invocation
from onward.dist import collectives, world
from onward.dist.signals import Paused, Suspended
from onward.errors import OnwardError, nearest
from onward.run import outcome as outcomes
from onward.run.evaluator import Evaluator
from onward.run.leaving import Leaving
from onward.run.loop import ITERATOR_IS_HELD, CutShort, InStep, Interrupted, Loop, Waiting
from onward.run.outcome import Outcome
from onward.run.parts import Parts
from onward.run.program_exit import ProgramExit
from onward.run.resume import Mode

logger = logging.getLogger("onward")


class RunState(enum.Enum):
    OPEN = "The script may use the run."
    FINISHING = "The script is done, and the ranks are making their last exchanges."
    CLOSED = "The outcome is recorded, and the process is as it was before `start`."


class Ending:
    def __init__(
        self,
        parts: Parts,
        loop: Loop,
        evaluator: Evaluator,
        invocation: Invocation,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """Closing `cleanup` undoes what `start` did to the process."""
        self.state = RunState.OPEN
        self._parts, self._loop, self._evaluator = parts, loop, evaluator
        self._invocation, self._cleanup = invocation, cleanup
        self._iterator: weakref.ref[Generator[Any]] | None = None
        self._program_exit = cleanup.enter_context(contextlib.closing(ProgramExit()))
        at_exit.register(self._at_exit)

    def watch(self, iterator: Generator[Any]) -> None:
        """If the script still holds this loop's iterator when the run ends, it is closed first."""
        self._iterator = weakref.ref(iterator)

    def give_way(self) -> None:
        """Another run is starting in this process, as when a notebook's cell is run again."""
        state, is_unfinished = self._loop.state, self._parts.resume.pending is not None
        if isinstance(state, Interrupted):  # The script has already seen that error.
            self.close(state.error)
        else:
            self.close(
                SystemExit() if is_unfinished or isinstance(state, InStep | CutShort) else None
            )

    def _at_exit(self) -> None:
        self.close(
            self._program_exit.cause(has_trained=self._parts.context.position.loops_entered > 0)
        )

    def close(self, error: BaseException | None) -> None:
        """End the attempt. `error` is the exception that is leaving the script, if there is one."""
        if self.state is not RunState.OPEN:
            return
        if self._iterator is not None and (iterator := self._iterator()) is not None:
            iterator.close()
        error = self._cause(error)
        try:
            if error is None:
                self.state = RunState.FINISHING
                self._finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self.state = RunState.CLOSED
            at_exit.unregister(self._at_exit)
            with self._cleanup, self._parts.signals.deferred():
                self._record(error)

    def _cause(self, error: BaseException | None) -> BaseException | None:
        """What ends the attempt before the run is finished, or None if nothing does."""
        state = self._loop.state
        # The script may have caught a pause, or an exception from inside the loop.
        if error is None and isinstance(state, Interrupted) and isinstance(state.error, Paused):
            return state.error
        if isinstance(error, Suspended) or (error is None and isinstance(state, Waiting)):
            return Paused("interrupted", agreed=True)
        error = error or self._parts.signals.raised
        if isinstance(state, CutShort) and (error or state.how is Leaving.BY_EXCEPTION):
            return error or Paused(f"the script left step {state.index} unfinished")
        is_plain_exit = isinstance(error, SystemExit) and not error.code
        return None if is_plain_exit and not self._parts.resume.pending else error

    def _finish(self) -> None:
        """The script has done its work. All ranks come here."""
        parts = self._parts
        self._loop.raise_if_interrupted()
        if isinstance(self._loop.state, CutShort):
            raise OnwardError(ITERATOR_IS_HELD.format(index=self._loop.state.index))
        parts.resume.check_script_is_done()
        parts.committer.flush_outside_loop(catching_up=False)
        parts.attempt.record_latest_metrics(parts.reporter.latest)
        if parts.resume.mode is Mode.EVALUATING:
            return
        self._save_if_asked()
        unread = collectives.gather(self._invocation.unread(in_run=True))
        if not world.is_main():
            return
        position, rule = parts.context.position, parts.writer.rule
        if rule and not parts.writer.best and position.loops_entered:
            hint = nearest(rule.name, parts.reporter.latest)
            logger.warning("No checkpoint is the best: `%s` had no value.%s", rule.name, hint)
        if all(unread):
            logger.warning("%s", unread[0])
        logger.info("Finished at step %d. The run is in %s.", position.step, parts.attempt.folder)

    def _save_if_asked(self) -> None:
        """For a `run.save()` that no step has followed."""
        parts = self._parts
        if not (lifetime := max(collectives.gather(parts.coordinator.requests.save))):
            return
        if parts.writer.latest is None:
            raise OnwardError(
                "`run.save()` was called in a run that took no step, so there is no checkpoint to "
                "add to. Use `onward.save(path, state)`."
            )
        parts.attempt.check_lock()
        parts.writer.check_final_is_whole()
        if lifetime is Lifetime.KEPT:
            parts.writer.keep_latest()
        collectives.decided_by_main(parts.writer.save_final)

    def _record(self, error: BaseException | None) -> None:
        parts, context = self._parts, self._parts.context
        if error is not None:
            outcome = outcomes.outcome_of(error, context, parts.attempt, parts.writer)
        elif parts.resume.mode is Mode.EVALUATING:
            outcome = Outcome("evaluated", context.position.stopped, together=True)
        else:
            outcome = Outcome("finished", context.position.stopped, together=True)
        if isinstance(self._loop.state, CutShort) and not world.is_distributed():
            # The steps that were finished since the last flush often explain the failure.
            with contextlib.suppress(OnwardError, RuntimeError):
                finished = [e for e in context.entries.drain() if e[0] <= context.position.step]
                parts.committer.write_rows([finished], self._loop.state.feed)
        parts.writer.abandon()
        parts.coordinator.close()
        self._evaluator.end_workers()
        context.watchdog.close()
        parts.timekeeper.write()
        try:
            outcomes.record(outcome, parts.attempt, parts.writer, parts.signals)
        finally:
            parts.services.close(outcome.status)
