"""`Epochs`: the loop of `run.epochs`, and the passes within each epoch.

A step lasts until the script asks for the next. So the code before an epoch's batches belongs to
its first step, the code after them to its last, and an epoch without batches is one step.
"""

import contextlib
from collections.abc import Generator, Hashable
from typing import Any

from onward.checkpoints.manifest import ENDLESS, EpochPosition
from onward.data.loader import Loader
from onward.data.own_loader import OwnLoader
from onward.dist import collectives, mesh
from onward.errors import OnwardError
from onward.run import loop_entry
from onward.run.backward_guard import BackwardGuard
from onward.run.checks import passes
from onward.run.checks.step_watch import StepWatch
from onward.run.coordinator import Place
from onward.run.epoch_plan import plan_own_pass, plan_pass, skips_in_pass
from onward.run.epoch_starts import EpochStarts
from onward.run.feed import Feed
from onward.run.loop import InStep, Loop
from onward.run.micro_batches import MicroBatches
from onward.run.own_feed import OwnFeed, OwnStreamFeed, RangeFeed
from onward.run.parts import Parts
from onward.run.plain_step import PlainStep, check_equal_shares
from onward.run.plan import LoopRequest
from onward.run.step import Step

_CHECKED_EPOCHS = 2
_BETWEEN = (
    "The code between two passes makes {}, which a resume within the later pass could not make "
    "again. So saves and pauses there wait for the end of the epoch. To allow them, keep such "
    "values in a tracked object, and make the loaders before `run.epochs`."
)


class Epochs:
    """One object serves all the calls of `run.epochs`, one after another."""

    def __init__(self, parts: Parts, loop: Loop) -> None:
        self._parts, self._loop = parts, loop
        self._context, self._position = parts.context, parts.context.position
        self._starts = EpochStarts(parts.context.settings)
        self._feed: Feed | None = None  # The loop's own, which has no data. None outside the loop.
        self._pass: Feed | None = None  # Of the pass that the script is in.
        self._loaders: list[int] = []  # The `id` of each pass's loader in this epoch.
        self._watch: StepWatch | None = None  # Of the current step.
        self._rank_in_seeds = ""
        self._has_had_pass = False
        self._is_resumable = False  # Whether a resume could come back to this point of the epoch.
        self._has_new_loader = False  # Whether this pass's loader was made within the loop.
        # The untracked variables, as the last pass ended.
        self._after_pass: dict[str, Hashable] = {}

    @property
    def is_in_epoch(self) -> bool:
        return self._feed is not None

    @property
    def _at(self) -> EpochPosition:
        assert self._position.plan.epochs
        return self._position.plan.epochs

    @property
    def _step(self) -> InStep:
        self._loop.raise_if_interrupted()
        assert isinstance(self._loop.state, InStep)
        return self._loop.state

    @property
    def _is_catching_up(self) -> bool:
        return self._parts.resume.pending is not None

    def numbers(self, request: LoopRequest) -> Generator[int]:
        return self._loop.iterate(request, self._train)

    def lone_pass(self, loader: Loader | OwnLoader | range) -> Generator[Any]:
        """A pass outside `run.epochs` is a loop of one epoch."""
        epoch = self.numbers(LoopRequest(None, None, None, by_epochs=True))
        try:
            for _ in epoch:
                yield from self.one_pass(loader, as_steps=False)
        finally:
            epoch.close()

    def _train(self, feed: Feed) -> Generator[int]:
        plain = self._context.plain_backward
        seeds = mesh.gather_over_data(self._context.scripts_seed.look())
        self._rank_in_seeds = "" if len(set(seeds)) == 1 else f"/{mesh.data_rank()}"
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._parts.signals.deferred())
            stack.enter_context(plain.syncing() if plain else contextlib.nullcontext())
            stack.callback(self._forget_loop)
            self._feed = feed
            has_ended = not self._is_catching_up and self._loop.begin_training(feed)
            while not has_ended:
                self._begin_epoch(feed)
                try:
                    yield self._at.done
                except GeneratorExit:
                    self._close_pass()
                    if isinstance(step := self._loop.state, InStep):
                        self._loop.leave(step, lambda: self._between_epochs(is_last=True))
                    raise
                has_ended = self._end_epoch()

    def _forget_loop(self) -> None:
        self._close_pass()
        if self._feed is not None:
            self._feed.close()
        self._feed = None
        self._parts.coordinator.note_place(Place.BETWEEN_STEPS)

    def _begin_epoch(self, feed: Feed) -> None:
        self._loaders, self._is_resumable = [], self._at.has_start
        if self._is_catching_up:
            self._position.go_to(self._at.start)
            self._loop.enter_step(PlainStep(self._context, feed, self._at.start))
        else:
            self._starts.begin_timing(self._position.step)
            self._context.stopwatch.switch("training")
            self._begin_step(feed)
        self._seed("start")

    def _seed(self, moment: str) -> None:
        self._context.seeder(f"epoch/{self._at.done}/{moment}{self._rank_in_seeds}")

    def _begin_step(self, feed: Feed) -> None:
        self._watch = self._parts.checker.begin_step(feed)
        self._loop.enter_step(PlainStep(self._context, feed, self._position.step))
        if (probe := self._parts.probe) is not None:
            probe.before(self._position.step)

    def _end_epoch(self) -> bool:
        """Return whether the loop has ended."""
        self._close_pass()
        step, at = self._step, self._at
        if self._is_catching_up:
            raise _pass_is_missing(at)
        coordinator, is_last = self._parts.coordinator, at.done + 1 == at.total
        step.feed.note_place(step.index + self._has_batch(step))
        is_wanted = bool(at.passes) and self._starts.is_wanted(at.start, step.index + 1)
        if is_wanted:
            coordinator.request_save()
        if is_wanted or is_last or any(coordinator.waiting):
            coordinator.sync_after_this_step()
        saves = self._parts.writer.saves
        has_ended = self._loop.end_step(step, lambda: self._between_epochs(is_last=is_last))
        self._position.update_epochs(has_start=self._parts.writer.saves > saves)
        step.feed.close()
        return has_ended

    def _between_epochs(self, *, is_last: bool) -> None:
        """The epoch's last step is finished, and a checkpoint may follow."""
        if self._is_catching_up:
            raise _pass_is_missing(self._at)
        assert self._feed is not None
        parts, position, done = self._parts, self._position, self._at.done + 1
        position.update_epochs(done=done, start=position.step, passes=[])
        parts.loader_states.note_stream(None)
        parts.coordinator.note_place(Place.BETWEEN_STEPS)
        if done - position.plan.first_epoch <= _CHECKED_EPOCHS:
            parts.checker.end_epoch()
        parts.checker.use_feed(self._feed)
        if is_last:
            position.set_total(position.step)
            parts.attempt.record_total_steps(position.step)

    def one_pass(self, loader: Loader | OwnLoader | range, *, as_steps: bool) -> Generator[Any]:
        """Yield each `Step` or, without `as_steps`, each batch's number and the batch."""
        if self._pass is not None:
            raise OnwardError(
                "A pass was begun inside another pass. To read two loaders side by side, give one "
                "to `run.batches`, and track an `onward.cycle` of the other."
            )
        number, feed = len(self._loaders), None
        if not (self._has_had_pass or as_steps) and (wrapper := passes.counting_wrapper()):
            self._context.findings.notice("pass", wrapper, passes.COUNTED.format(wrapper=wrapper))
        try:
            try:
                feed = self._pass = self._open(loader)
                for layout in () if as_steps else feed.layouts.foreseen:
                    check_equal_shares(layout)
                goes_on = self._enter_pass(feed, number)
            except BaseException as error:  # A script that catches it must not train on.
                self._loop.interrupt(error)
                raise
            if goes_on:
                yield from self._steps_of(feed, as_steps=as_steps)
        finally:
            if feed is not None and feed is self._pass:
                self._close_pass()
                if not self._is_catching_up:  # What follows is most often the script's validation.
                    self._context.stopwatch.switch("other")
                self._seed(f"after/{number}")
                if self._is_resumable and not self._is_catching_up:
                    self._after_pass = passes.signatures(self._parts.untracked.survey())

    def _close_pass(self) -> None:
        """The last step stays open, so it makes no difference how the script has left the pass."""
        if self._pass is not None:
            self._pass.close()
            if (plain := self._context.plain_backward) is not None:
                plain.suspend(False)
        self._pass = None

    def _open(self, loader: Loader | OwnLoader | range) -> Feed:
        context, at, step, number = self._context, self._at, self._step, len(self._loaders)
        original = loader.loader if isinstance(loader, OwnLoader) else loader
        repeat, states = self._loaders.count(id(original)), self._parts.loader_states
        self._loaders.append(id(original))
        self._has_new_loader = not (repeat or isinstance(loader, range) or states.name_of(original))
        if self._is_catching_up:
            start = at.passes[number]
        else:
            start = step.index + self._has_batch(step)
            step.feed.note_place(start)
            name = states.name_of(original)
            self._position.update_epochs(
                passes=[*at.passes, start],
                ranks_are_fixed=at.ranks_are_fixed or original is not loader,
                data=at.data | ({name: states.data[name]} if name in states.data else {}),
            )
        if isinstance(loader, Loader):
            key = states.name_of(loader) or f"pass {number}"
            loop, skips = self._position.plan, self._position.skips
            plan, skips = plan_pass(loader, loop, start, key, repeat, skips, exact=context.exact)
            return Feed(context, loader, plan, start, key, skips)
        length = (
            len(loader)
            if isinstance(loader, range)
            else None
            if loader.is_stream
            else loader.length()
        )
        skips = skips_in_pass(self._position.skips, start, start + (length or ENDLESS))
        plan = plan_own_pass(self._position.plan, start, length and length - sum(skips.values()))
        if isinstance(loader, range):
            return RangeFeed(context, loader, plan, skips)
        states.note_pass(loader)
        moment = f"pass/{at.done}/{number}{self._rank_in_seeds}"
        self._parts.untracked.note_pass(original)
        if not loader.is_stream:
            return OwnFeed(context, loader, plan, moment, skips)
        # The run reads it, through an iterator of its own.
        self._parts.untracked.ignore((original,))
        return OwnStreamFeed(context, loader, plan, moment, states, skips)

    def _has_batch(self, step: InStep) -> bool:
        return isinstance(step, MicroBatches) or step.was_used

    def _enter_pass(self, feed: Feed, number: int) -> bool:
        """Return whether the pass may take steps."""
        parts, at = self._parts, self._at
        if (checkpoint := parts.resume.pending) is None:
            if parts.coordinator.waiting.stop:
                return False
            parts.checker.use_feed(feed)
            if number and self._is_resumable:
                self._look_between_passes()
        elif number + 1 < len(at.passes):
            self._position.go_to(max(at.start, at.passes[number + 1] - 1))
            return False
        place = Place.IN_EPOCH if self._is_resumable else Place.IN_UNSAVED_EPOCH
        parts.coordinator.note_place(place)
        if checkpoint is not None:
            self._position.end_step(finished=False)
            self._position.go_to(checkpoint.step)
            parts.coordinator.drop_requests()
            parts.loader_states.keep_replayed()
            loop_entry.arrive(parts, feed, within_epoch=True)
            self._loop.begin_training(feed)
            self._starts.begin_timing(checkpoint.step)
            self._begin_step(feed)
        if not self._has_had_pass:
            self._has_had_pass = True
            parts.checker.begin_first_pass(checkpoint)
        feed.watch_dataset()
        return True

    def _look_between_passes(self) -> None:
        """A resume gives the earlier pass no batch, so it could not make what came of that."""
        now = passes.signatures(self._parts.untracked.survey())
        made = [f"`{name}`" for name, each in now.items() if self._after_pass.get(name) != each]
        made += ["a new loader"] * self._has_new_loader
        if found := [name for names in collectives.gather(made) for name in names]:
            self._is_resumable = False
            self._context.findings.notice("pass", "between", _BETWEEN.format(found[0]), stops=False)

    def _steps_of(self, feed: Feed, *, as_steps: bool) -> Generator[Any]:
        context, loop, start = self._context, self._loop, feed.plan.start
        guard = BackwardGuard(context, feed) if as_steps else None
        if context.plain_backward is not None:
            context.plain_backward.suspend(as_steps)
        context.stopwatch.switch("training")
        step = self._step
        index = step.index + self._has_batch(step)
        while feed is self._pass and feed.has(index):
            if index > step.index and not self._go_on(step, feed):
                return
            feed.begin_step(index)
            if guard is None:
                loop.enter_step(step := PlainStep(context, feed, index))
                yield index - start, step.take_batch()
            else:
                loop.enter_step(step := MicroBatches(context, feed, guard, index, self._watch))
                context.seeder(f"step/{index}")
                yield Step(step)
            index += 1
        if feed is self._pass and context.replicas is not None:
            context.replicas.share_buffers()  # The script may now validate by itself.

    def _go_on(self, step: InStep, feed: Feed) -> bool:
        """End the step and begin the next. After `run.stop`, the step lasts to the epoch's end."""
        try:
            self._loop.end_step(step)
            if step.feed is not feed:
                step.feed.close()
            if self._parts.coordinator.waiting.stop:
                self._position.go_to(step.index)
                self._loop.enter_step(
                    PlainStep(self._context, step.feed, step.index, was_used=True)
                )
                return False
            self._begin_step(feed)
        except BaseException as error:
            self._loop.interrupt(error)
            raise
        return True


def _pass_is_missing(at: EpochPosition) -> OnwardError:
    return OnwardError(
        f"The checkpoint is from pass {len(at.passes)} of epoch {at.done}, and the script has now "
        "left that epoch before that pass. Whatever decides on it must be tracked."
    )
