"""The loop's life: its phases, the commit point, and the meetings at which ranks flush and save.

A resumed script runs from its top. Until it reaches the `run.steps` that the checkpoint was taken
in, it is being replayed: earlier loops yield nothing, and what it logs is in the file already.
"""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Generator
from typing import Any, NamedTuple

from onward.ground.errors import OnwardError, nearest
from onward.parts.data.loader import Loader
from onward.parts.metrics.entries import Entry
from onward.ranks import exchange, world
from onward.ranks.meetings import Meetings
from onward.ranks.seeding import Seeder
from onward.ranks.signals import Paused
from onward.run import phase as phases
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.run.keeper import Keeper
from onward.run.pace import Pace
from onward.run.phase import Phase
from onward.run.reporter import Reporter
from onward.run.saver import Saver, Taken
from onward.run.step import Feed, Step

logger = logging.getLogger("onward")


@dataclasses.dataclass
class Wishes:
    """What one rank asks of the next meeting."""

    save: bool = False
    stop: str | None = None
    pause: str | None = None


class _Left(NamedTuple):
    """A loop that was left, by `break` or by an exception: only what happens next can tell."""

    step: Step
    entries: list[Entry]
    state: Taken | Exception | None  # None in the middle of a micro-batch loop.


class Loop:
    def __init__(self, context: Context, attempt: Attempt, keeper: Keeper, started: float) -> None:
        self.wishes = Wishes()
        self.current: Step | None = None
        self.paused: Paused | None = None  # Once all ranks have agreed on it.
        self.left: _Left | None = None
        self.saver = Saver(attempt, keeper, context.settings)
        self._context, self._attempt, self._keeper = context, attempt, keeper
        self._reporter = Reporter(context.log, self.saver.check_weights)
        self._pace = Pace(context.settings, started)
        self._meetings, self._exchange = Meetings(attempt.board), exchange.Exchange()
        self._feed: Feed | None = None
        self._entered = 0
        self._streams: list[Any] = []
        self._evaluated = False
        self._names: set[str] = set()

        stored = keeper.checkpoint.manifest if keeper.checkpoint else {}
        self.step: int = stored.get("step", 0)
        self.stopped: str | None = stored.get("stopped")
        self._phases = [Phase(**fields) for fields in stored.get("phases", ())]
        self._results: list[str] = stored.get("results", [])  # Of evaluations between loops.
        self._results_seen = 0
        context.log.step = context.watch.step = self.step
        if not stored or context.settings.eval_only:
            self._open_metrics()

    @property
    def in_earlier_loop(self) -> bool:
        """Whether a loop that is being replayed still lies ahead."""
        return self._entered < len(self._phases) - 1

    def _open_metrics(self) -> None:
        log, attempt, checkpoint = self._context.log, self._attempt, self._keeper.checkpoint
        if checkpoint is not None and self._context.settings.eval_only:
            log.open(attempt.folder / "eval-only" / "metrics.jsonl")
            return
        position: dict[str, Any] = (
            checkpoint.manifest["metrics"] if checkpoint else {"bytes": 0, "last": {"step": -1}}
        )
        log.drain()
        log.open(attempt.folder / "metrics.jsonl", position["bytes"])
        self._reporter.rewound(position)
        if world.is_main() and log.size < position["bytes"]:
            logger.warning(
                "metrics.jsonl is shorter than it was at step %d. Some rows are lost.", self.step
            )
        if attempt.mirror is not None:
            attempt.mirror.metrics_rewound = True

    def run(
        self, loader: Loader | None, steps: int | None, epochs: int | None
    ) -> Generator[Step, None, None]:
        context, pace = self._context, self._pace
        self.settle()
        if (phase := self._enter(loader, steps, epochs)) is not None:
            feed = self._feed = Feed(context, loader, phase, self.step)
            try:
                self._attempt.signals.deferring = True
                before = time.monotonic()
                while phase.end is None:
                    step = self.current = Step(feed, self.step)
                    context.log.step = context.watch.step = self.step + 1
                    context.seed(f"step/{self.step}")
                    try:
                        yield step
                    except GeneratorExit:
                        self._leave(step)
                        return
                    step._end()
                    self.current, self.step, now = None, self.step + 1, time.monotonic()
                    pace.longest_step, before = max(pace.longest_step, now - before), now
                    self._commit(now)
                    if now >= feed.progress.redraw_at:
                        feed.progress.draw(self.step)
            finally:
                self.current = self._feed = None
                self._attempt.signals.deferring = False
                feed.close()
                context.seed(f"after-loop/{self._entered}")
            self._heed_signal()
        context.seed(f"after-loop/{self._entered}")

    def _heed_signal(self) -> None:
        if reason := self._attempt.signals.received:
            self._attempt.signals.raised = Paused(reason)
            raise self._attempt.signals.raised

    def _enter(self, loader: Loader | None, steps: int | None, epochs: int | None) -> Phase | None:
        """The phase to run, or None if this loop has no step to take."""
        context, keeper, number = self._context, self._keeper, self._entered
        context.seed = Seeder(context.seed.seed)  # For a framework that was imported since.
        if loader is not None and loader.stream is not None and loader.stream not in self._streams:
            self._streams.append(loader.stream)
            keeper.track(
                f"_stream{len(self._streams)}", loader.stream.position, self.in_earlier_loop
            )
        replayed, self._entered = self.in_earlier_loop, number + 1
        if replayed or (self.stopped and number >= len(self._phases)):
            return None
        if context.settings.eval_only:
            keeper.enter()
            return None
        stored = self._phases[number] if number < len(self._phases) else None
        phase = phases.plan(loader, steps, epochs, self._phases[:number], stored, context.exact)
        if stored is not None:
            self._open_metrics()
        keeper.enter()
        self._meetings.begin(self.step)
        self.flush()
        self._phases[number:] = [phase]
        self._attempt.note(steps=max(phase.total, self.step))
        if stored is not None and stored.total != phase.total:
            self.stopped = None
        if stored is not None and (phase.end is not None or phase.total <= self.step):
            phase.end = self.step
            return None
        if loader is not None and loader.stream is None:
            self._reporter.samples_of = lambda step: loader.indices(step + phase.offset).tolist()
        self._pace.met(self.step)
        self._meet(entering=True)
        return phase

    def _commit(self, now: float) -> None:
        context, pace, wishes, saver = self._context, self._pace, self.wishes, self.saver
        context.watch.progress += 1
        wishes.pause = wishes.pause or self._attempt.signals.received
        wanted = bool(wishes.save or wishes.stop or wishes.pause)
        if now >= pace.look_at:
            if saver.failure is not None:
                saver.wait()
            if pace.is_out_of_time(now, saver.longest):
                wishes.pause = wishes.pause or "the time limit"
            elif self._attempt.is_asked_to_stop():
                wishes.pause = wishes.pause or "`onward stop`"
            wanted |= (pace.is_overdue(now) and world.is_main()) or bool(wishes.pause)
        wanted = wanted or (saver.rule is not None and context.log.has(saver.rule.name))
        scheduled, self._evaluated = self.step >= pace.next_meeting or self._evaluated, False
        self._meetings.hold(self.step, scheduled, wanted, self._meet)

    def _meet(self, *, entering: bool = False, left: _Left | None = None) -> None:
        """The one exchange of a flush. It carries the logged values and each rank's wishes."""
        context, pace, saver, phase, step = (
            self._context,
            self._pace,
            self.saver,
            self._phases[-1],
            self.step,
        )
        own, self.wishes = self.wishes, Wishes()
        own.save |= not entering and world.is_main() and pace.is_save_due(step, time.monotonic())
        entries = context.log.drain() if left is None else left.entries
        everyone = self._exchange((entries, own, pace.propose(step, phase.total), left is not None))
        if len({theirs[3] for theirs in everyone}) > 1:
            raise _left_alone(step)
        pace.met(step, everyone[0][2])
        rows, line = self._reporter.write([theirs[0] for theirs in everyone], in_loop=True)
        if self._feed is not None:
            self._feed.progress.report(step, line)
        wishes: list[Wishes] = [theirs[1] for theirs in everyone]
        pause = next((w.pause for w in wishes if w.pause), None)
        if context.settings.stop_at is not None and step >= context.settings.stop_at:
            pause = pause or f"`stop_at` is {context.settings.stop_at}"
        if stop := next((w.stop for w in wishes if w.stop), None):
            self.stopped = stop
            if world.is_main():
                logger.info("Stopped at step %d: %s", step, stop)
        if stop or left is not None or step >= phase.total:
            phase.end = step
        best = saver.better_in(rows, step)
        saver.best = best or saver.best
        final = phase.end is not None or pause is not None
        if best or final or any(w.save for w in wishes):
            state = saver.take() if left is None else left.state
            assert isinstance(state, dict)
            saver.save(step, state, self._position(), wait=final)
            pace.saved()
        if pause:
            self.paused = Paused(pause)
            raise self.paused

    def _position(self) -> dict[str, Any]:
        return {
            "phases": [dataclasses.asdict(phase) for phase in self._phases],
            "stopped": self.stopped,
            "results": self._results,
            "metrics": self._reporter.position(),
        }

    def _leave(self, step: Step) -> None:
        """Keep the state as it is now, before the code after the loop can change it."""
        state: Taken | Exception | None = None
        try:
            if not step._in_pass:
                if step._passes or step._loaded or self._context.log.has_any():
                    step._end()
                    self.step += 1
                state = self.saver.take()
            self.left = _Left(step, self._context.log.drain(), state)
        except Exception as error:  # It must not hide the exception that may be on its way up.
            self.left = _Left(step, [], error)
        step._over, self._context.log.step = True, self.step
        step._leave_micro_batch()

    def settle(self) -> None:
        """The script goes on after leaving a loop, so that was a `break`: end the phase there."""
        if (left := self.left) is None:
            return
        self.left = None
        if isinstance(left.state, Exception):
            raise left.state
        if left.state is None:
            raise OnwardError(
                f"The loop was left inside the micro-batch loop of step {left.step.index}, so that "
                "step is half done and nothing was saved. To end a loop early, `break` after the "
                "micro-batches, or call `run.stop(reason)`."
            )
        self._attempt.signals.deferring = True
        try:
            if not self._meetings.hold(
                left.step.index + 1, False, True, lambda: self._meet(left=left)
            ):
                raise _left_alone(self.step)
        finally:
            self._attempt.signals.deferring = False
        self._heed_signal()

    def evaluated(self, name: str, results: dict[str, Any]) -> dict[str, Any]:
        """Log an evaluation's results and give them back. A replay gets the first time's."""
        context = self._context
        if self.current is None and not context.settings.eval_only:
            seen, self._results_seen = self._results_seen, self._results_seen + 1
            if self._keeper.checkpoint is not None and seen < len(self._results):
                return dict(json.loads(self._results[seen]))
            self._results[seen:] = [json.dumps(results)]  # As text, since it may hold NaN.
        row = {f"{name}/{key}": value for key, value in results.items()}
        self._names.update(row)
        if world.is_main():
            context.log.add_row(row)
            logger.info(
                "step %d  %s",
                context.log.step,
                context.log.columns.line(row) or f"{name} logged nothing",
            )
        self._evaluated = self.current is not None and self.saver.rule is not None
        if self.current is None:
            self.flush()
        return results

    def flush(self) -> None:
        """Write what was logged outside a loop. All ranks must call."""
        rows, line = self._reporter.write(self._exchange(self._context.log.drain()), in_loop=False)
        if self._keeper.checkpoint is not None and not self._context.settings.eval_only:
            return
        if line and world.is_main():
            logger.info("step %d  %s", self.step, line)
        if not self._context.settings.eval_only and (best := self.saver.better_in(rows, self.step)):
            self.saver.mark_best(best)

    def finish(self) -> None:
        """The script is done. All ranks must call."""
        self.settle()
        keeper, saver, settings = self._keeper, self.saver, self._context.settings
        if keeper.checkpoint is not None and not settings.eval_only:
            raise OnwardError(
                f"The script ended after {self._entered} loops, and {keeper.checkpoint.path} is "
                f"from loop {len(self._phases)}, so the run did not go on. To only evaluate, "
                "use --eval-only."
            )
        if settings.eval_only and not self._entered:
            keeper.enter()
        self.flush()
        if any(exchange.gather(self.wishes.save)) and (
            not saver.latest or keeper.differing_from(saver.latest)
        ):
            raise OnwardError(
                "`run.save()` came after the last step, and a checkpoint holds only what steps "
                "have made. To keep other state, use `onward.save(run.dir / NAME, state)`."
            )
        if (
            saver.rule
            and not saver.best
            and self._entered
            and not settings.eval_only
            and world.is_main()
        ):
            hint = nearest(saver.rule.name, [*self._names, *self._context.log.latest])
            logger.warning(
                "No checkpoint is the best, as `%s` never had a value.%s", saver.rule.name, hint
            )

    def close(self, *, failed: bool) -> None:
        if failed and self.left is not None and not world.is_distributed():
            # The finished steps since the last flush are often what explains the failure.
            with contextlib.suppress(OnwardError):
                finished = [
                    entry for entry in self.left.entries if entry[0] <= self.left.step.index
                ]
                self._reporter.write([finished], in_loop=True)
        self._reporter.samples_of = lambda step: None  # Lets go of the loader and its workers.
        self.saver.abandon()
        self._meetings.close()


def _left_alone(step: int) -> OnwardError:
    return OnwardError(
        f"Some ranks left the loop at step {step}, and others went on. `break` on all of them or "
        "on none; to end the loop from one rank, call `run.stop(reason)`."
    )
