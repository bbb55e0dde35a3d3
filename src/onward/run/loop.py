"""`Loop`: entering each `run.steps`, taking its steps, and leaving it."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Generator
from typing import Any

from onward import object_graph
from onward.data.mix import parts_of
from onward.dist.signals import Paused, Suspended
from onward.errors import OnwardError
from onward.run import leaving
from onward.run.backward_guard import BackwardGuard
from onward.run.coordinator import Decision
from onward.run.feed import Feed
from onward.run.leaving import Leaving
from onward.run.loop_entry import enter_loop
from onward.run.micro_batches import MicroBatches
from onward.run.parts import Parts
from onward.run.plain_step import PlainStep
from onward.run.plan import LoopRequest
from onward.run.step import Step

COLLECTED = (
    "The steps of `run.steps` are being collected, as by `list`. A step counts as finished once "
    "the next is asked for, so the run would end untrained. Write `for step in run.steps(...):`."
)
ITERATOR_IS_HELD = (
    "The loop was left in step {index} while a variable held its iterator, as after `numbered = "
    "enumerate(run.steps(...))`. The run could not see when, so it has not saved the step. "
    "Wrap `run.steps(...)` in the `for` line itself, or end the loop with `run.stop(reason)`."
)


@dataclasses.dataclass(frozen=True)
class CutShort:
    """The script left the loop in the middle of the step with this index, and not by `break`."""

    index: int
    feed: Feed
    how: Leaving


@dataclasses.dataclass(frozen=True)
class Interrupted:
    """The loop has raised a pause or an error, or has one to raise at the script's next call."""

    error: BaseException


@dataclasses.dataclass(frozen=True)
class Waiting:
    """An interrupt has ended a notebook's cell after a save. The next loop is this one again."""


InStep = MicroBatches | PlainStep
# None is outside a step.
LoopState = None | InStep | CutShort | Interrupted | Waiting


class Loop:
    """One object serves all the loops of a run, one after another."""

    def __init__(self, parts: Parts) -> None:
        self.state: LoopState = None
        self._parts, self._context, self._position = parts, parts.context, parts.context.position
        self._coordinator, self._signals = parts.coordinator, parts.signals
        self._checker = parts.checker
        self._sources: list[Callable[[], Any]] = []  # The datasets of the latest loop.

    def raise_if_interrupted(self) -> None:
        if isinstance(self.state, Interrupted):
            raise self.state.error

    def steps(self, request: LoopRequest) -> Generator[Step]:
        return self.iterate(request, self._train)

    def iterate[Item](
        self, request: LoopRequest, train: Callable[[Feed], Generator[Item]]
    ) -> Generator[Item]:
        """Enter a loop, and yield what `train` does if it has steps to take."""
        self.raise_if_interrupted()
        if isinstance(self.state, CutShort):
            if self.state.how is Leaving.UNKNOWN:
                raise OnwardError(ITERATOR_IS_HELD.format(index=self.state.index))
            raise OnwardError(
                f"An exception left the last loop in step {self.state.index}, which is half done, "
                "so training cannot go on from here. Catch the exception inside the loop, "
                "or run the command again."
            )
        is_again, self.state = isinstance(self.state, Waiting), None
        try:
            feed = enter_loop(self._parts, request, [x() for x in self._sources], is_again=is_again)
            self._remember_sources(request)
            if feed is not None:
                yield from train(feed)
                self._signals.raise_if_received()
        except Exception as error:  # If the script catches it, the run is still not finished.
            self.state = Interrupted(error)
            raise
        finally:
            self._checker.leave_loop()
            if self._context.stopwatch.phase == "training":
                self._context.stopwatch.switch("other")
        self._seed_after_loop()

    def _remember_sources(self, request: LoopRequest) -> None:
        """A container is known by its fingerprint, and a reference would keep its memory."""
        datasets = (
            [part.dataset for part in parts_of(request.loader.dataset)]
            if request.loader is not None
            else []
        )
        self._sources = [
            object_graph.reference(None if type(x) in (tuple, list, dict) else x) for x in datasets
        ]

    def _train(self, feed: Feed) -> Generator[Step]:
        context, position, probe = self._context, self._position, self._parts.probe
        guard, checker = BackwardGuard(context, feed), self._checker
        first_steps: list[weakref.ref[Step]] = []
        # A signal that arrives in this block waits for the end of the step.
        with self._signals.deferred(), contextlib.closing(feed):
            has_ended = self.begin_training(feed)
            while not has_ended:
                index = position.step
                if not feed.is_from_arrays:
                    feed.begin_step(index)
                watch = checker.begin_step(feed)
                step = self.state = MicroBatches(context, feed, guard, index, watch)
                position.begin_step()
                context.seeder(f"step/{index}")
                try:
                    if probe is not None:
                        probe.before(index)
                    yield Step(step) if watch is None else _noted(Step(step), first_steps)
                except GeneratorExit:
                    self.leave(step)
                    raise
                if watch is not None:
                    self._refuse_collecting(step, first_steps)
                has_ended = self.end_step(step)

    def begin_training(self, feed: Feed) -> bool:
        """The sync point before a loop's first step. Return whether the loop has already ended."""
        has_ended = self._carry_out(self._coordinator.before_loop(), feed, before_loop=True)
        feed.watch_dataset()
        self._coordinator.begin_timing()
        self._context.stopwatch.switch("training")
        return has_ended

    def enter_step(self, step: InStep) -> None:
        """Begin a step, or hand the one that has begun over to another feed."""
        self.state = step
        self._position.begin_step()

    def end_step(self, step: InStep, before_sync: Callable[[], None] | None = None) -> bool:
        """The script has asked for what follows the step. Return whether the loop has ended."""
        self.state, feed, checker, has_ended = None, step.feed, self._checker, False
        step.finish()
        if (probe := self._parts.probe) is not None:
            probe.after(step.index, feed)
        self._position.end_step()
        is_early = checker.end_step(feed)
        if before_sync is not None:
            before_sync()
        if (decision := self._coordinator.after_step()) is not None:
            has_ended = self._carry_out(decision, feed)
        if is_early:
            checker.raise_if_refused()
        if feed.progress.is_live:
            feed.progress.redraw(self._position.step)
        return has_ended

    def interrupt(self, error: BaseException) -> None:
        """Even if the script catches the error, the run raises it again at its next call."""
        if not isinstance(self.state, Waiting):
            self.state = Interrupted(error)

    def _refuse_collecting(self, step: MicroBatches, first_steps: list[weakref.ref[Step]]) -> None:
        """The script still holds all of three steps, and has done nothing in the third."""
        is_idle = not (step.was_used or self._context.entries.has_any())
        if is_idle and len(first_steps) > 2 and all(each() for each in first_steps):
            raise OnwardError(COLLECTED)

    def _carry_out(self, decision: Decision, feed: Feed, *, before_loop: bool = False) -> bool:
        """Return whether the loop has ended."""
        self._context.watchdog.note_progress()
        if not before_loop:
            feed.note_place(decision.step)
        if decision.ends_loop:
            self._position.end_loop(decision.step, decision.stop)
        if (
            stall := self._parts.committer.commit(decision, feed, before_loop=before_loop)
        ) is not None:
            self._coordinator.note_save(stall)
        self._checker.raise_if_refused()
        if decision.pause and self._signals.take_interrupt():
            self.state = None if decision.ends_loop else Waiting()
            raise Suspended(f"Step {decision.step} is saved. Run the loop again to go on.")
        if decision.pause:
            self.state = Interrupted(Paused(decision.pause, agreed=True))
            raise self.state.error
        return decision.ends_loop

    def leave(self, step: InStep, before_sync: Callable[[], None] | None = None) -> None:
        """The script has dropped the loop's iterator, by `break` or by an exception.

        Python ignores errors from a generator that is being closed, so they are kept for later.
        """
        self.state = None
        try:
            if (how := leaving.how(thorough=True)) is Leaving.ON_PURPOSE:
                self._break(step, before_sync)
            else:
                self.state = CutShort(step.index, step.feed, how)
        except BaseException as error:
            self.state = Interrupted(error)
        self._checker.leave_step(on_purpose=False)
        step.abandon()
        self._position.end_step(finished=False)
        self._seed_after_loop()

    def _break(self, step: InStep, before_sync: Callable[[], None] | None) -> None:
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
        self._checker.leave_step(on_purpose=True)
        if before_sync is not None:
            before_sync()
        self._carry_out(self._coordinator.after_break(step.index), step.feed)
        self._signals.raise_if_received()

    def _seed_after_loop(self) -> None:
        self._context.seed_outside_loop(f"after-loop/{self._position.loops_entered}")


def _noted(step: Step, references: list[weakref.ref[Step]]) -> Step:
    references.append(weakref.ref(step))
    return step
