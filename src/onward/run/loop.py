"""The life of a run's loops: entering one, stepping, and leaving it.

A resumed script runs from its top. Until it reaches the `run.steps` that the checkpoint was taken
in, it is being replayed: earlier loops yield nothing and leave the state that they ended with,
and what it logs is in the file already.
"""

import collections
import contextlib
import json
import logging
from collections.abc import Generator, Iterator
from typing import Any

from onward.checkpoints.tracked_state import Keeper
from onward.data.loader import Loader
from onward.dist import collectives, world
from onward.dist.seeding import Seeder
from onward.dist.signals import Paused
from onward.errors import OnwardError, nearest
from onward.run import leaving, reporter
from onward.run import plan as phases
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.run.coordinator import Commits, Wishes
from onward.run.plan import Phase
from onward.run.probe import Probe
from onward.run.step import Feed, Step

logger = logging.getLogger("onward")


class Loop:
    def __init__(self, context: Context, attempt: Attempt, keeper: Keeper, started: float) -> None:
        self.commits = Commits(context, attempt, keeper, started)
        self.current: Step | None = None
        self.cut_short: int | None = None  # The step that an exception left the loop in.
        self._deferred: BaseException | None = None
        self._context, self._attempt, self._keeper = context, attempt, keeper
        self._eval_only = context.settings.eval_only
        self._probe = Probe.asked_for(context, keeper)
        self._entered = 0
        self._evaluations: collections.Counter[str] = collections.Counter()
        self.streams: list[Any] = []
        context.log.step = context.watch.step = self.commits.step
        context.log.hold_back()
        if keeper.checkpoint is None:
            self._open_metrics(reporter.START)
        elif self._eval_only:
            context.log.open(attempt.folder / "eval-only" / "metrics.jsonl")

    @property
    def _replaying(self) -> bool:
        return self._keeper.checkpoint is not None and not self._eval_only

    @property
    def in_earlier_loop(self) -> bool:
        """Whether a loop that is being replayed still lies ahead."""
        return self._entered < len(self.commits.phases) - 1

    def _open_metrics(self, position: Any) -> None:
        log, attempt = self._context.log, self._attempt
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
        self.raise_deferred()
        if self.cut_short is not None:
            raise OnwardError(
                f"An exception left the last loop in step {self.cut_short}, which is half done, so "
                "training cannot go on from here. Catch it inside the loop, "
                "or run the command again."
            )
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
        if loader is not None and loader.stream is not None and loader.stream not in self.streams:
            if any(each.dataset is loader.dataset for each in self.streams):
                raise OnwardError(
                    "An earlier loop has read this stream through another Loader, whose position "
                    "this one does not have. Use that Loader again, or a new dataset object."
                )
            self.streams.append(loader.stream)
            keeper.track({f"_stream{len(self.streams)}": loader.stream.position}, replayed)
        keeper.note_set_up()
        stored = commits.phases[number] if number < len(commits.phases) else None
        if number and stored is not None:  # What the script wished for on its way here, it has had.
            commits.wishes = Wishes()
        if replayed:
            keeper.revisit(number, commits.phases[number + 1].start)
            self._catch_up(loader, commits.phases[number])
        if replayed or (commits.stopped and stored is None):
            return None
        if self._eval_only:
            keeper.enter()
            return None
        phase = phases.plan(loader, steps, epochs, commits.phases[:number], stored, context.exact)
        best = commits.saver.best["step"] if commits.saver.best else None
        phase.best_before = stored.best_before if stored else best
        if self._probe is not None:
            self._probe.adjust(phase)
        position = keeper.checkpoint and keeper.checkpoint.manifest["metrics"]
        keeper.enter()
        self._attempt.accept_changes()
        if position:
            self._open_metrics(position)
        commits.flush(replaying=False)
        commits.phases[number:] = [phase]
        self._attempt.note(steps=max(phase.total, commits.step))
        if stored is not None and (phase.end is not None or phase.total <= commits.step):
            phase.end = commits.step
            self._catch_up(loader, phase)
            return None
        commits.stopped = None
        commits.reporter.samples_of = lambda step: phase.samples_of(loader, step)
        return phase

    def _catch_up(self, loader: Loader | None, skipped: Phase) -> None:
        """Read a skipped loop's part of a stream now, before the script changes the dataset."""
        if loader is None or loader.stream is None or loader.num_workers or self._eval_only:
            return
        if not collectives.broadcast(self._attempt.was_finished):
            with contextlib.closing(Feed(self._context, loader, skipped, skipped.total)) as feed:
                list(feed.batches)

    def _leave(self, step: Step) -> None:
        """After `break`, end the phase here. Python would ignore what this raises, so it waits."""
        context, commits = self._context, self.commits
        try:
            if not leaving.was_on_purpose():
                self.cut_short = step.index
            elif step._in_pass:
                raise OnwardError(
                    f"The loop was left inside the micro-batch loop of step {step.index}, so that "
                    "step is half done and nothing was saved. To end a loop early, `break` after "
                    "the micro-batches, or call `run.stop(reason)`."
                )
            else:
                if step._passes or step._loaded or context.log.has_any():
                    step._end()
                    commits.step += 1
                commits.end_early(step.index)
                self._heed_signal()
        except BaseException as error:
            self._deferred = error
        step._over, context.log.step = True, commits.step
        step._leave_micro_batch()
        context.seed(f"after-loop/{self._entered}")

    def raise_deferred(self) -> None:
        if self._deferred is not None:
            raise self._deferred

    def evaluated(self, name: str, results: dict[str, Any]) -> dict[str, Any]:
        """Log an evaluation's results and give them back. A replay gets the first time's."""
        log, commits = self._context.log, self.commits
        if self.current is None and not self._eval_only:
            self._evaluations[place := f"{self._entered}/{name}"] += 1
            key = f"{place}/{self._evaluations[place]}"
            if self._replaying and key in commits.results:
                return dict(json.loads(commits.results[key]))
            commits.results[key] = json.dumps(results)
        if world.is_main():
            log.add_row(row := {f"{name}/{key}": value for key, value in results.items()})
            if row:
                logger.info("step %d  %s", log.step, log.columns.line(row))
        if self.current is None and self.cut_short is None:
            commits.flush(replaying=self._replaying)
        commits.evaluated = self.current is not None
        return results

    def finish(self) -> None:
        """The script is done. All ranks must call."""
        self.raise_deferred()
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
        wished = any(collectives.gather(commits.wishes.save))
        if wished and (saver.latest is None or keeper.differing_from(saver.latest)):
            raise OnwardError(
                "`run.save()` came after the last step, and a checkpoint holds only what steps "
                "have made. To keep other state, use `onward.save(run.dir / NAME, state)`."
            )
        if saver.rule and not saver.best and self._entered and world.is_main():
            hint = nearest(saver.rule.name, commits.reporter.latest)
            logger.warning("No checkpoint is the best: `%s` had no value.%s", saver.rule.name, hint)

    def close(self) -> None:
        if self.cut_short is not None and not world.is_distributed():
            # The finished steps since the last flush are often what explains the failure.
            with contextlib.suppress(OnwardError, RuntimeError):
                entries = [e for e in self._context.log.drain() if e[0] <= self.cut_short]
                self.commits.reporter.write([entries], in_loop=True)
        self.commits.close()
