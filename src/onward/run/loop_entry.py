"""Everything between the script's call of `run.steps` and the loop's first step."""

import contextlib
from typing import Any

from onward.checkpoints.manifest import LoopPlan
from onward.data.loader import Loader, reader_of
from onward.dist import collectives, world
from onward.run.feed import Feed
from onward.run.parts import Parts
from onward.run.plan import LoopRequest, plan_loop
from onward.run.resume import LoopRole, Mode


def enter_loop(
    parts: Parts, request: LoopRequest, previous_dataset: Any, *, is_again: bool
) -> Feed | None:
    """Return the loop's feed, or None if it has no step to take. All ranks must call."""
    position = parts.context.position
    parts.context.seeder.find_frameworks()
    number = position.enter_loop(is_again=is_again)
    parts.streams.track(request.loader)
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
        plan = _plan(parts, request, stored, previous_dataset)
        feed = Feed(parts.context, request.loader, plan, position.step)
        with contextlib.ExitStack() as unless_training:
            unless_training.callback(feed.close)
            _prepare(parts, feed)
            if plan.end is None:
                unless_training.pop_all()
                return feed
    assert plan is not None
    _pass_over_stream(parts, request.loader, plan)
    return None


def _plan(
    parts: Parts, request: LoopRequest, stored: LoopPlan | None, previous_dataset: Any
) -> LoopPlan:
    context, position, best = parts.context, parts.context.position, parts.writer.best
    saved = parts.resume.pending.manifest if parts.resume.pending else None
    gathers = bool(saved and saved.checks and saved.checks.gathers)
    plan = plan_loop(
        request,
        position.loops[position.loops_entered - 2] if position.loops_entered > 1 else None,
        stored,
        step=position.step,
        best_step=best.step if best else None,
        exact=context.exact,
        previous_dataset=previous_dataset,
        # A loss that gathers over the ranks then still sees the whole batch.
        one_per_rank=gathers and saved is not None and saved.ranks != world.world_size(),
    )
    return plan if parts.probe is None else parts.probe.adjusted(plan)


def _prepare(parts: Parts, feed: Feed) -> None:
    context, position, checkpoint = parts.context, parts.context.position, parts.resume.pending
    parts.checker.before_restore(feed, checkpoint)
    parts.resume.arrive()
    parts.checker.after_restore(feed, checkpoint)
    # Everything that could refuse this launch has passed, so the run may now be changed.
    parts.attempt.accept_changes()
    if checkpoint is not None:
        context.entries.drain()  # The file already has what was logged while catching up.
        parts.reporter.open_at(checkpoint.manifest.metrics, warn_if_short=parts.probe is None)
    parts.committer.flush_outside_loop(catching_up=False)
    position.set_plan(feed.plan)
    parts.attempt.record_total_steps(max(feed.plan.total, position.step))


def _pass_over_stream(parts: Parts, loader: Loader | None, skipped: LoopPlan) -> None:
    """Read a skipped loop's part of a stream now, before the script changes the dataset."""
    if loader is None or reader_of(loader).stream is None or loader.num_workers:
        return
    if parts.resume.mode is Mode.EVALUATING or collectives.broadcast(parts.attempt.was_finished):
        return
    with contextlib.closing(Feed(parts.context, loader, skipped, skipped.total)) as feed:
        feed.pass_over_stream()
