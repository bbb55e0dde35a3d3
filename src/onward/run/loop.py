"""`Loop`: entering each `run.steps`, taking its steps, and leaving it."""

import contextlib
import dataclasses
from collections.abc import Generator

from onward.checkpoints.manifest import LoopPlan
from onward.dist.signals import Paused
from onward.errors import OnwardError
from onward.run import leaving
from onward.run.backward_guard import BackwardGuard
from onward.run.coordinator import Decision
from onward.run.feed import Feed
from onward.run.loop_entry import enter_loop
from onward.run.micro_batches import MicroBatches
from onward.run.parts import Parts
from onward.run.plan import LoopRequest
from onward.run.step import Step


@dataclasses.dataclass(frozen=True)
class CutShort:
    """An exception left the loop in the middle of the step with this index."""

    index: int
    feed: Feed


@dataclasses.dataclass(frozen=True)
class Interrupted:
    """The loop has raised a pause, or has an error to raise at the script's next call."""

    error: BaseException


# None is outside a step, and `MicroBatches` is inside one.
LoopState = None | MicroBatches | CutShort | Interrupted


class Loop:
    """One object serves all the loops of a run, one after another."""

    def __init__(self, parts: Parts) -> None:
        self.state: LoopState = None
        self._parts, self._context, self._position = parts, parts.context, parts.context.position
        self._coordinator, self._signals = parts.coordinator, parts.signals

    def raise_if_interrupted(self) -> None:
        if isinstance(self.state, Interrupted):
            raise self.state.error

    def steps(self, request: LoopRequest) -> Generator[Step, None, None]:
        self.raise_if_interrupted()
        if isinstance(self.state, CutShort):
            raise OnwardError(
                f"An exception left the last loop in step {self.state.index}, which is half done, "
                "so training cannot go on from here. Catch the exception inside the loop, "
                "or run the command again."
            )
        if (plan := enter_loop(self._parts, request)) is not None:
            yield from self._train(request, plan)
            self._signals.raise_if_received()
        self._seed_after_loop()

    def _train(self, request: LoopRequest, plan: LoopPlan) -> Generator[Step, None, None]:
        context, position, probe = self._context, self._position, self._parts.probe
        feed = Feed(context, request.loader, plan, position.step)
        guard = BackwardGuard(context, feed.is_divided)
        # A signal that arrives in this block waits for the end of the step.
        with self._signals.deferred(), contextlib.closing(feed):
            has_ended = self._carry_out(self._coordinator.before_loop(), feed, before_loop=True)
            self._coordinator.begin_timing()
            while not has_ended:
                step = self.state = MicroBatches(context, feed, guard, position.step)
                position.begin_step()
                context.seeder(f"step/{step.index}")
                try:
                    if probe is not None:
                        probe.before(step.index)
                    yield Step(step)
                except GeneratorExit:
                    self._leave(step)
                    raise
                self.state = None
                step.finish()
                if probe is not None:
                    probe.after(step.index, feed)
                position.end_step()
                context.watchdog.note_progress()
                if (decision := self._coordinator.after_step()) is not None:
                    has_ended = self._carry_out(decision, feed)
                feed.progress.redraw(position.step)

    def _carry_out(self, decision: Decision, feed: Feed, *, before_loop: bool = False) -> bool:
        """Return whether the loop has ended."""
        if decision.ends_loop:
            self._position.end_loop(decision.step, decision.stop)
        if self._parts.committer.commit(decision, feed, before_loop=before_loop):
            self._coordinator.note_save()
        if decision.pause:
            self.state = Interrupted(Paused(decision.pause, agreed=True))
            raise self.state.error
        return decision.ends_loop

    def _leave(self, step: MicroBatches) -> None:
        """The script has dropped the loop's iterator, by `break` or by an exception.

        Python ignores errors from a generator that is being closed, so they are kept for later.
        """
        self.state = None
        try:
            if leaving.was_on_purpose():
                self._break(step)
            else:
                self.state = CutShort(step.index, step.feed)
        except BaseException as error:
            self.state = Interrupted(error)
        step.abandon()
        self._position.end_step(finished=False)
        self._seed_after_loop()

    def _break(self, step: MicroBatches) -> None:
        if step.is_in_pass:
            raise OnwardError(
                f"The loop was left inside the micro-batch loop of step {step.index}, so that "
                "step is half done and nothing was saved. To end a loop early, `break` after "
                "the micro-batches, or call `run.stop(reason)`."
            )
        counts = step.was_used or self._context.entries.has_any()
        if counts:
            step.finish()
        self._position.end_step(finished=counts)
        self._carry_out(self._coordinator.after_break(step.index), step.feed)
        self._signals.raise_if_received()

    def _seed_after_loop(self) -> None:
        self._context.seeder(f"after-loop/{self._position.loops_entered}")
