"""Everything between the script's call of `run.steps` and the loop's first step."""

import contextlib
import logging
from typing import Any

import msgspec

from onward import active_run
from onward.checkpoints import new_schedule
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.manifest import ENDLESS, EpochPosition, LoopPlan
from onward.data.loader import Loader, reader_of
from onward.data.stream import Stream
from onward.dist import collectives, mesh, world
from onward.errors import OnwardError
from onward.run import data_plan, loader_states
from onward.run.epoch_plan import check_loaders, plan_epochs
from onward.run.feed import Feed
from onward.run.parts import Parts
from onward.run.plan import LoopRequest, plan_loop
from onward.run.resume import LoopRole, Mode
from onward.run.stream_feeds import StreamFeed

logger = logging.getLogger("onward")

_MANY_LOOPS = 2  # Before the one at which a script is told of `run.epochs`.
_RANKS_ARE_FIXED = (
    "The run has trained on {} ranks, and now has {}. Each rank read its own DataLoader, whose "
    "batches depend on the number of ranks. Use as many as before. A run that may change that "
    "number needs an `onward.Loader`."
)


def enter_loop(
    parts: Parts, request: LoopRequest, previous_sources: list[Any], *, is_again: bool
) -> Feed | None:
    """Return the loop's feed, or None if it has no step to take. All ranks must call."""
    position = parts.context.position
    parts.context.seeder.find_frameworks()
    number = position.enter_loop(is_again=is_again)
    parts.streams.track(request.loader)
    parts.writer.forget_final()
    if request.by_epochs:
        parts.loader_states.find(parts.untracked.survey())
        parts.tracked.add(loader_states.TRACKED_AS, parts.loader_states)
    stored = position.loops[number] if number < len(position.loops) else None
    if number and stored is not None:
        # Drop save and stop requests from code that is being rerun. The first attempt already
        # acted on them.
        parts.coordinator.drop_requests()
    role = parts.resume.enter_loop(number, is_again=is_again)
    if role is LoopRole.IDLE:
        return None
    plan = stored
    if role is LoopRole.TRAIN:
        plan = _plan(parts, request, stored, previous_sources)
        feed = parts.streams.feed(request.loader, plan, position.step)
        if plan.is_within_epoch and is_again:
            raise OnwardError(
                "The loop was interrupted within an epoch, and is saved. To go on with that epoch, "
                "run the cells again from `onward.start`."
            )
        if plan.is_within_epoch:  # The script arrives when its pass begins.
            parts.resume.go_to_start_of_epoch()
            parts.checker.after_restore(feed, parts.resume.pending)
            position.set_plan(plan)
            return feed
        if stored is None and number == _MANY_LOOPS and world.is_main():
            _advise_epochs(position.loops, plan)
        with contextlib.ExitStack() as unless_training:
            unless_training.callback(feed.close)
            arrive(parts, feed)
            position.set_plan(plan)
            parts.attempt.record_total_steps(
                None if plan.total == ENDLESS else max(plan.total, position.step)
            )
            if plan.end is None:
                unless_training.pop_all()
                return feed
    assert plan is not None
    _pass_over_stream(parts, request.loader, plan)
    return None


def _plan(
    parts: Parts, request: LoopRequest, stored: LoopPlan | None, previous_sources: list[Any]
) -> LoopPlan:
    context, position, best = parts.context, parts.context.position, parts.writer.best
    saved = parts.resume.pending.manifest if parts.resume.pending else None
    checks = saved.checks if saved and saved.data_size != mesh.data_size() else None
    previous = position.loops[position.loops_entered - 2] if position.loops_entered > 1 else None
    if request.by_epochs:
        plan = plan_epochs(
            request, previous, stored, step=position.step, best_step=best.step if best else None
        )
        if saved is not None and stored is not None and (epochs := plan.epochs):
            if epochs.ranks_are_fixed and saved.data_size != mesh.data_size() and plan.end is None:
                raise OnwardError(_RANKS_ARE_FIXED.format(saved.data_size, mesh.data_size()))
            if plan.end is None or saved.data_size == mesh.data_size():
                return _with_loaders_checked(parts, plan, epochs)
        return plan
    plan = plan_loop(
        request,
        previous,
        stored,
        step=position.step,
        best_step=best.step if best else None,
        exact=context.exact,
        previous_sources=previous_sources,
        # A loss that gathers then still sees the whole batch, and a plain `backward` stays right.
        one_per_rank=bool(checks and (checks.gathers or checks.has_plain_backward)),
        accepts_changes=bool(context.settings.resume),
        skips=position.skips,
    )
    if stored is not None:
        changed = data_plan.differences(stored.data, plan.data)
        _note_changes(parts, [data_plan.described(key, stored.data, plan.data) for key in changed])
    return plan if parts.probe is None else parts.probe.adjusted(plan)


def _with_loaders_checked(parts: Parts, plan: LoopPlan, epochs: EpochPosition) -> LoopPlan:
    states, accepts = parts.loader_states, bool(parts.context.settings.resume)
    changes = collectives.decided_by_main(
        lambda: check_loaders(epochs, states.data, states.flexible, accepts=accepts)
    )
    if not changes:
        return plan
    _note_changes(parts, changes)
    data = {name: states.data.get(name, before) for name, before in epochs.data.items()}
    return msgspec.structs.replace(plan, epochs=msgspec.structs.replace(epochs, data=data))


def _note_changes(parts: Parts, changes: list[str]) -> None:
    for change in changes:
        message = (
            f"{change}. Each source goes on from where it was. New samples join its next pass."
        )
        subject = f"{parts.context.position.step}: {change}"
        parts.context.findings.notice("data", subject, message, stops=False)


def _advise_epochs(earlier: list[LoopPlan], plan: LoopPlan) -> None:
    """Tell a script that makes a loop for each epoch what that costs."""

    def is_one_epoch(loop: LoopPlan) -> bool:
        if loop.epochs:
            return loop.epochs.total == loop.first_epoch + 1
        return loop.total - loop.start == loop.per_epoch

    if all(map(is_one_epoch, (*earlier, plan))):
        logger.warning(
            "The script makes one loop for each epoch. So every epoch's checkpoint is kept, and a "
            "resume runs the code between all of them again. Write `for epoch in run.epochs(n):` "
            "around `run.batches(loader)` or `run.steps(loader)`."
        )


def arrive(parts: Parts, feed: Feed, *, within_epoch: bool = False) -> None:
    """Make all ready for the next step of `feed`. This ends any catching up."""
    context, checkpoint = parts.context, parts.resume.pending
    parts.checker.before_restore(feed, checkpoint)
    parts.resume.arrive()
    parts.meshing.before_use()
    if checkpoint is not None and feed.plan.end is None:
        _follow_new_schedule(parts, checkpoint)
    if not within_epoch:
        parts.checker.after_restore(feed, checkpoint)
    # Everything that could refuse this launch has passed, so the run may now be changed.
    parts.attempt.accept_changes()
    parts.streams.accept_files()
    if checkpoint is not None:
        context.entries.drain()  # The file already has what was logged while catching up.
        parts.reporter.open_at(checkpoint.manifest.metrics, warn_if_short=parts.probe is None)
    parts.committer.flush_outside_loop(catching_up=False)


def _follow_new_schedule(parts: Parts, checkpoint: Checkpoint) -> None:
    saved, backend = checkpoint.manifest.checks, parts.context.backend
    if saved is None or backend is None or active_run.get().first_format < 2:
        return
    if collectives.broadcast(parts.attempt.has_changes_since(saved.attempt)):
        new_schedule.follow(parts.tracked.objects, checkpoint, backend)


def _pass_over_stream(parts: Parts, loader: Loader | None, skipped: LoopPlan) -> None:
    """Read a skipped loop's part of a stream now, before the script changes the dataset."""
    if (
        loader is None
        or not isinstance(stream := reader_of(loader).stream, Stream)
        or loader.num_workers
    ):
        return
    if parts.resume.mode is Mode.EVALUATING or collectives.broadcast(parts.attempt.was_finished):
        return
    with contextlib.closing(
        StreamFeed(parts.context, loader, skipped, skipped.total, stream)
    ) as feed:
        feed.pass_over()
