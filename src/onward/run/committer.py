"""`Committer`: writing the metrics and the checkpoint that a sync point calls for."""

import logging
import math
import time

from onward.checkpoints.manifest import SavedPosition
from onward.checkpoints.retention import Lifetime
from onward.checkpoints.writer import CheckpointWriter
from onward.dist import collectives, world
from onward.metrics.entries import Entry
from onward.metrics.services import Services
from onward.metrics.writer import NotFinite
from onward.run.checks.checker import Checker
from onward.run.context import Context
from onward.run.coordinator import Decision
from onward.run.feed import Feed
from onward.run.reporter import Flush, Reporter
from onward.run.timekeeper import Timekeeper

logger = logging.getLogger("onward")

_WEIGHT_CHECK_SECONDS = 60.0


class Committer:
    """All ranks must call each method together."""

    def __init__(
        self,
        context: Context,
        checker: Checker,
        writer: CheckpointWriter,
        reporter: Reporter,
        timekeeper: Timekeeper,
        services: Services,
    ) -> None:
        self._timekeeper, self._services = timekeeper, services
        self._context, self._position = context, context.position
        self._checker, self._writer, self._reporter = checker, writer, reporter
        self._has_warned = False  # Of a logged value that is not finite.
        self._weights_checked_at = -math.inf

    def commit(self, decision: Decision, feed: Feed, *, before_loop: bool = False) -> float | None:
        """Carry out a decision, which the position already reflects.

        If it saves, it returns the seconds that this took, without any wait for the last write.
        """
        self._checker.at_sync(decision, feed)
        flush = self.write_rows(decision.entries, feed)
        self._timekeeper.at_sync(decision.usages, flush.sums, ends_window=decision.ends_loop)
        if not before_loop:
            feed.progress.report(decision.step, flush.line, self._timekeeper.per_step)
        if decision.stop and world.is_main():
            logger.info("Stopped at step %d: %s", decision.step, decision.stop)
        stall = self._save_if_due(decision, flush, before_loop)
        self._services.send_if_due()  # After the save, which a service that hangs must not delay.
        return stall

    def _save_if_due(self, decision: Decision, flush: Flush, before_loop: bool) -> float | None:
        is_best = self._writer.consider_score(flush.rows, decision.step)
        is_last = decision.ends_loop or decision.pause is not None
        lifetime = max(decision.save, Lifetime.ROTATED if is_best or is_last else Lifetime.NO_SAVE)
        if not lifetime:
            return None
        if self._is_saved(decision, before_loop):
            if lifetime is Lifetime.KEPT:
                self._writer.keep_latest()
            return None
        with self._context.stopwatch.during("checkpoints"):
            self._writer.wait()
            began = time.monotonic()
            self._writer.save(self._saved_position(), lifetime, wait=is_last)
        self._timekeeper.write()
        return time.monotonic() - began

    def write_rows(self, by_rank: list[list[Entry]], feed: Feed) -> Flush:
        """Write what was logged in a loop, and look into any value that is not finite."""
        flush = self._reporter.write(by_rank, in_loop=True)
        if value := flush.not_finite:
            self._warn(value, feed.samples_of(value.step - 1))
            self._check_weights(self._position.step)
        return flush

    def _is_saved(self, decision: Decision, before_loop: bool) -> bool:
        """Whether this step already has a checkpoint that must not, or need not, be replaced.

        An earlier loop's last checkpoint must stay as it is. A resume runs the code between the
        loops again, and that code has to start from the state that the earlier loop left.
        """
        latest = self._writer.latest
        if latest is None or latest.step != decision.step:
            return False
        is_of_earlier_loop = len(latest.manifest.loops) < len(self._position.loops)
        return is_of_earlier_loop or (before_loop and not decision.ends_loop)

    def _saved_position(self) -> SavedPosition:
        position, reporter = self._position, self._reporter
        return SavedPosition(
            position.step,
            position.loops,
            position.stopped,
            reporter.results,
            reporter.position(),
            self._checker.at_save(),
        )

    def flush_outside_loop(self, *, catching_up: bool) -> None:
        """Write what was logged before, between or after the loops."""
        step, by_rank = self._position.step, collectives.gather(self._context.entries.drain())
        flush = self._reporter.write(by_rank, in_loop=False)
        if flush.not_finite:
            self._warn(flush.not_finite, None)
        if catching_up:
            return
        if flush.line and world.is_main():
            logger.info("step %d  %s", step, flush.line)
        if not self._context.settings.eval_only:
            self._writer.consider_late_score(flush.rows, step)

    def _warn(self, value: NotFinite, samples: list[int] | None) -> None:
        if not self._has_warned:
            where = f" Its samples are {samples}." if samples else ""
            logger.warning("`%s` is not finite at step %d.%s", value.name, value.step, where)
        self._has_warned = True

    def _check_weights(self, step: int) -> None:
        """Not every time: a loss scaler often gives infinite norms, and the check reads it all."""
        if time.monotonic() - self._weights_checked_at > _WEIGHT_CHECK_SECONDS:
            self._weights_checked_at = time.monotonic()
            self._writer.check_weights(step)
