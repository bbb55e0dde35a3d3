"""The life of a run's loops: entering one, stepping, and leaving it.

A resumed script runs from its top. Until it reaches the `run.steps` that the checkpoint was taken
in, it is being replayed: earlier loops yield nothing, and what it logs is in the file already.
"""

import contextlib
import json
import logging
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from onward.ground.errors import OnwardError, nearest
from onward.parts.data.loader import Loader
from onward.parts.metrics.entries import Entry
from onward.ranks import exchange, world
from onward.ranks.seeding import Seeder
from onward.ranks.signals import Paused
from onward.run import phase as phases
from onward.run import reporter
from onward.run.attempt import Attempt
from onward.run.commits import Commits
from onward.run.context import Context
from onward.run.keeper import Keeper
from onward.run.phase import Phase
from onward.run.probe import Probe
from onward.run.saver import Taken
from onward.run.step import Feed, Step

logger = logging.getLogger("onward")


class _Left(NamedTuple):
    """A loop that was left, by `break` or by an exception: only what happens next can tell."""

    step: int  # Its index.
    entries: list[Entry]
    state: Taken | Exception | None  # None in the middle of a micro-batch loop.


class Loop:
    def __init__(self, context: Context, attempt: Attempt, keeper: Keeper, started: float) -> None:
        self.commits = Commits(context, attempt, keeper, started)
        self.current: Step | None = None
        self.left: _Left | None = None
        self._context, self._attempt, self._keeper = context, attempt, keeper
        self._eval_only = context.settings.eval_only
        self._probe = Probe.asked_for(context, keeper)
        self._entered = self._results_seen = 0
        self._streams: list[Any] = []
        context.log.step = context.watch.step = self.commits.step
        context.log.hold_back()
        if not self._replaying:
            self._open_metrics()

    @property
    def _replaying(self) -> bool:
        return self._keeper.checkpoint is not None and not self._eval_only

    @property
    def in_earlier_loop(self) -> bool:
        """Whether a loop that is being replayed still lies ahead."""
        return self._entered < len(self.commits.phases) - 1

    def _open_metrics(self) -> None:
        log, attempt, checkpoint = self._context.log, self._attempt, self._keeper.checkpoint
        if checkpoint is not None and self._eval_only:
            log.open(attempt.folder / "eval-only" / "metrics.jsonl")
            return
        position: Any = checkpoint.manifest["metrics"] if checkpoint else reporter.START
        log.drain()
        log.open(attempt.folder / "metrics.jsonl", position["bytes"])
        self.commits.reporter.rewound(position)
        if world.is_main() and log.size < position["bytes"] and self._probe is None:
            logger.warning("metrics.jsonl is shorter than it was. Some rows are lost.")
        if attempt.mirror is not None:
            attempt.mirror.metrics_rewound = True

    def run(
        self, loader: Loader | None, steps: int | None, epochs: int | None
    ) -> Generator[Step, None, None]:
        context, commits, probe = self._context, self.commits, self._probe
        self.settle()
        phase = self._enter(loader, steps, epochs)
        if phase is not None:
            feed = Feed(context, loader, phase, commits.step)
            with self._finishing_first(), contextlib.closing(feed):
                commits.begin()
                commits.progress = feed.progress
                while phase.end is None:
                    step = self.current = Step(feed, commits.step)
                    context.log.step = context.watch.step = commits.step + 1
                    context.seed(f"step/{commits.step}")
                    if probe is not None:
                        probe.before(step.index)
                    try:
                        yield step
                    except GeneratorExit:
                        self._leave(step)
                        return
                    step._end()
                    if probe is not None:
                        probe.after(step.index, loader, phase)
                    self.current = None
                    commits.commit()
            self._heed_signal()
        context.seed(f"after-loop/{self._entered}")

    @contextlib.contextmanager
    def _finishing_first(self) -> Iterator[None]:
        """In this block a signal waits for the next commit."""
        self._attempt.signals.deferring = True
        try:
            yield
        finally:
            self._attempt.signals.deferring = False
            self.current = self.commits.progress = None

    def _heed_signal(self) -> None:
        signals = self._attempt.signals
        if signals.received:
            signals.raised = Paused(signals.received)
            raise signals.raised

    def _enter(self, loader: Loader | None, steps: int | None, epochs: int | None) -> Phase | None:
        """The phase to run, or None if this loop has no step to take."""
        context, keeper, commits, number = self._context, self._keeper, self.commits, self._entered
        context.seed = Seeder(context.seed.seed)  # For a framework that was imported since.
        replayed, self._entered = self.in_earlier_loop, number + 1
        if loader is not None and loader.stream is not None and loader.stream not in self._streams:
            self._streams.append(loader.stream)
            keeper.track(f"_stream{len(self._streams)}", loader.stream.position, replayed)
        stored = commits.phases[number] if number < len(commits.phases) else None
        if replayed or (commits.stopped and stored is None):
            return None
        if self._eval_only:
            keeper.enter()
            return None
        phase = phases.plan(loader, steps, epochs, commits.phases[:number], stored, context.exact)
        if self._probe is not None:
            self._probe.adjust(phase)
        if stored is not None:
            self._open_metrics()
        keeper.enter()
        commits.flush(replaying=False)
        commits.phases[number:] = [phase]
        self._attempt.note(steps=max(phase.total, commits.step))
        if stored is not None and (phase.end is not None or phase.total <= commits.step):
            phase.end = commits.step
            return None
        commits.stopped = None
        commits.reporter.samples_of = lambda step: phase.samples_of(loader, step)
        return phase

    def _leave(self, step: Step) -> None:
        """Keep the state as it is now, before the code after the loop can change it."""
        context, commits = self._context, self.commits
        try:
            if not step._in_pass and (step._passes or step._loaded or context.log.has_any()):
                step._end()
                commits.step += 1
            state = None if step._in_pass else commits.saver.take()
            self.left = _Left(step.index, context.log.drain(), state)
        except Exception as error:  # It must not hide the exception that may be on its way up.
            self.left = _Left(step.index, [], error)
        step._over, context.log.step = True, commits.step
        step._leave_micro_batch()
        context.seed(f"after-loop/{self._entered}")

    def settle(self) -> None:
        """The script goes on after leaving a loop, so that was a `break`: end the phase there."""
        if (left := self.left) is None:
            return
        self.left = None
        if isinstance(left.state, Exception):
            raise left.state
        if left.state is None:
            raise OnwardError(
                f"The loop was left inside the micro-batch loop of step {left.step}, so that step "
                "is half done and nothing was saved. To end a loop early, `break` after the "
                "micro-batches, or call `run.stop(reason)`."
            )
        with self._finishing_first():
            self.commits.end_early(left.step, left.entries, left.state)
        self._heed_signal()

    def evaluated(self, name: str, results: dict[str, Any]) -> dict[str, Any]:
        """Log an evaluation's results and give them back. A replay gets the first time's."""
        log, commits = self._context.log, self.commits
        if self.current is None and not self._eval_only:
            seen, self._results_seen = self._results_seen, self._results_seen + 1
            if self._replaying and seen < len(commits.results):
                return dict(json.loads(commits.results[seen]))
            commits.results[seen:] = [json.dumps(results)]
        if world.is_main():
            log.add_row(row := {f"{name}/{key}": value for key, value in results.items()})
            if row:
                logger.info("step %d  %s", log.step, log.columns.line(row))
        if self.current is None:
            commits.flush(replaying=self._replaying)
        commits.evaluated = self.current is not None
        return results

    def finish(self) -> None:
        """The script is done. All ranks must call."""
        self.settle()
        keeper, commits, saver = self._keeper, self.commits, self.commits.saver
        if self._replaying:
            raise OnwardError(
                f"The script ended after {self._entered} loops, and the checkpoint is from loop "
                f"{len(commits.phases)}, so the run did not go on. To only evaluate, "
                "use --eval-only."
            )
        if self._eval_only and not self._entered:
            keeper.enter()
        commits.flush(replaying=False)
        self._attempt.note(latest=commits.reporter.latest)
        if self._eval_only:
            return
        wished = any(exchange.gather(commits.wishes.save))
        if wished and (saver.latest is None or keeper.differing_from(saver.latest)):
            raise OnwardError(
                "`run.save()` came after the last step, and a checkpoint holds only what steps "
                "have made. To keep other state, use `onward.save(run.dir / NAME, state)`."
            )
        if saver.rule and not saver.best and self._entered and world.is_main():
            hint = nearest(saver.rule.name, commits.reporter.latest)
            logger.warning("No checkpoint is the best: `%s` had no value.%s", saver.rule.name, hint)

    def close(self, *, failed: bool) -> None:
        if failed and self.left is not None and not world.is_distributed():
            # The finished steps since the last flush are often what explains the failure.
            with contextlib.suppress(OnwardError):
                finished = [entry for entry in self.left.entries if entry[0] <= self.left.step]
                self.commits.reporter.write([finished], in_loop=True)
        self.commits.close()
