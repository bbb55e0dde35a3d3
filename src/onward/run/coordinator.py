"""The commit point, and the meetings at which the ranks flush, save, stop or pause together."""

import dataclasses
import logging
import time
from typing import Any, NamedTuple

from onward.checkpoints.tracked_state import Keeper
from onward.checkpoints.writer import Saver
from onward.dist import collectives, world
from onward.dist.signals import Paused
from onward.dist.sync_points import SyncPoints
from onward.errors import OnwardError
from onward.metrics.entries import Entry
from onward.metrics.progress import Progress
from onward.run import validation
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.run.plan import Phase
from onward.run.reporter import Reporter
from onward.run.sync_schedule import Pace

logger = logging.getLogger("onward")


@dataclasses.dataclass
class Wishes:
    """What one rank asks of the next meeting."""

    save: bool = False
    stop: str | None = None
    pause: str | None = None


class _Message(NamedTuple):
    entries: list[Entry]
    wishes: Wishes
    step: int
    next_meeting: int
    has_left: bool


class Commits:
    """Holds the position in the run: what a checkpoint has beside the tracked state."""

    def __init__(self, context: Context, attempt: Attempt, keeper: Keeper, started: float) -> None:
        stored = keeper.checkpoint.manifest if keeper.checkpoint else {}
        self.step: int = stored.get("step", 0)
        self.phases = [Phase(**fields) for fields in stored.get("phases", ())]
        self.stopped: str | None = stored.get("stopped")
        # Of evaluations outside loops, as JSON, for a replay.
        self.results: dict[str, str] = stored.get("results", {})

        self.wishes = Wishes()
        self.evaluated = False  # In this step, as every rank knows.
        self.paused: Paused | None = None  # Once all ranks have agreed on it.
        self.progress: Progress | None = None
        self.saver = Saver(attempt, keeper, context.settings)
        self.reporter = Reporter(context.log, self.saver.check_weights, attempt.check_lock)
        self._context, self._attempt, self._keeper = context, attempt, keeper
        self._pace = Pace(context.settings, started)
        self._meetings, self._exchange = SyncPoints(attempt.board), collectives.Exchange()
        self._committed_at = started

    def begin(self) -> None:
        """The last of the `phases` is about to take its steps. It may end here already."""
        self._meetings.begin(self.step)
        self._pace.met(self.step)
        self._meet(entering=True)
        self._committed_at = time.monotonic()

    def commit(self) -> None:
        """A step is finished. Most of the time this asks nothing of other ranks, or of the disk."""
        context, pace, wishes, saver = self._context, self._pace, self.wishes, self.saver
        now = time.monotonic()
        self.step += 1
        context.watch.progress += 1
        pace.longest_step = max(pace.longest_step, now - self._committed_at)
        self._committed_at = now
        wishes.pause = wishes.pause or self._attempt.signals.received
        wanted = False
        if now >= pace.look_at:
            if saver.failure is not None:
                saver.wait()
            if pace.is_out_of_time(now, saver.longest):
                wishes.pause = wishes.pause or "the time limit"
            elif self._attempt.is_asked_to_stop():
                wishes.pause = wishes.pause or "`onward stop`"
            wanted = pace.is_overdue(now) and world.is_main()
        wanted = bool(wanted or wishes.save or wishes.stop or wishes.pause)
        scheduled = self.step >= pace.next_meeting
        if saver.rule is not None:  # A better score must save this very step.
            scheduled, self.evaluated = scheduled or self.evaluated, False
            wanted = wanted or context.log.has(saver.rule.name)
        if wanted or scheduled or self._attempt.board is not None:
            self._meetings.hold(self.step, scheduled, wanted, self._meet)
        if self.progress is not None and now >= self.progress.redraw_at:
            self.progress.draw(self.step)

    def end_early(self, index: int) -> None:
        """The script left the loop in step `index`."""
        if not self._meetings.hold(index + 1, False, True, lambda: self._meet(left=True)):
            raise self._left_alone()

    def _left_alone(self) -> OnwardError:
        return OnwardError(
            f"Some ranks left the loop at step {self.step}, and others went on. `break` on all of "
            "them or on none; to end the loop from one rank, call `run.stop(reason)`."
        )

    def _meet(self, *, entering: bool = False, left: bool = False) -> None:
        """The one exchange of a flush. It carries the logged values and each rank's wishes."""
        pace, saver, phase, step = self._pace, self.saver, self.phases[-1], self.step
        own, self.wishes = self.wishes, Wishes()
        own.save |= not entering and world.is_main() and pace.is_save_due(step, time.monotonic())
        proposal = pace.propose(step, phase.total)
        messages = self._exchange(_Message(self._context.log.drain(), own, step, proposal, left))
        if len({message.has_left for message in messages}) > 1:
            raise self._left_alone()
        # A step that was left counts if any rank has done something in it.
        step = self.step = max(message.step for message in messages)
        pace.met(step, messages[0].next_meeting)
        rows, line = self.reporter.write([message.entries for message in messages], in_loop=True)
        if self.progress is not None:
            self.progress.report(step, line)

        wishes = [message.wishes for message in messages]
        pause = next((wish.pause for wish in wishes if wish.pause), None)
        stop = next((wish.stop for wish in wishes if wish.stop), None)
        if (stop_at := self._context.settings.stop_at) is not None and step >= stop_at:
            pause = pause or f"`stop_at` is {stop_at}"
        if stop and world.is_main():
            logger.info("Stopped at step %d: %s", step, stop)
        if stop or left or step >= phase.total:
            phase.end, self.stopped = step, stop
        best = saver.better_in(rows, step)
        saver.best = best or saver.best
        final = phase.end is not None or pause is not None
        wished = best or final or any(wish.save for wish in wishes)
        # What the script did since the last loop's end, it does again on a resume, from that state.
        latest = saver.latest.manifest if saver.latest and saver.latest.step == step else None
        is_saved = latest and (
            len(latest["phases"]) < len(self.phases) or (entering and phase.end is None)
        )
        if wished and not is_saved:
            validation.check_rates(self._context, self._keeper.objects)
            saver.save(step, self._position(), wait=final)
            pace.saved()
        if pause:
            self.paused = Paused(pause)
            raise self.paused

    def _position(self) -> dict[str, Any]:
        return {
            "phases": [dataclasses.asdict(phase) for phase in self.phases],
            "stopped": self.stopped,
            "results": self.results,
            "metrics": self.reporter.position(),
        }

    def flush(self, *, replaying: bool) -> None:
        """Write what was logged outside a loop. All ranks must call."""
        rows, line = self.reporter.write(self._exchange(self._context.log.drain()), in_loop=False)
        if line and world.is_main() and not replaying:
            logger.info("step %d  %s", self.step, line)
        read_only = replaying or self._context.settings.eval_only
        if not read_only and (best := self.saver.better_in(rows, self.step)):
            self.saver.mark_best(best)

    def close(self) -> None:
        self.reporter.samples_of = lambda step: None  # Lets go of the loader and its workers.
        self.saver.abandon()
        self._meetings.close()
