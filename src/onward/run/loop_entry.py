"""Everything between the script's call of `run.steps` and the loop's first step."""

import contextlib

from onward.checkpoints.manifest import LoopPlan
from onward.data.loader import Loader, reader_of
from onward.dist import collectives
from onward.run import validation
from onward.run.feed import Feed
from onward.run.parts import Parts
from onward.run.plan import LoopRequest, plan_loop
from onward.run.resume import LoopRole, Mode


def enter_loop(parts: Parts, request: LoopRequest) -> LoopPlan | None:
    """Return the loop's plan, or None if it has no step to take. All ranks must call."""
    position = parts.context.position
    parts.context.seeder.find_frameworks()
    number = position.enter_loop()
    parts.streams.track(request.loader)
    stored = position.loops[number] if number < len(position.loops) else None
    if number and stored is not None:
        # Drop save and stop requests from code that is being rerun. The first attempt already
        # acted on them.
        parts.coordinator.drop_requests()
    role = parts.resume.enter_loop(number)
    if role is LoopRole.IDLE:
        return None
    plan = _prepare(parts, request, number, stored) if role is LoopRole.TRAIN else stored
    assert plan is not None
    if role is LoopRole.TRAIN and plan.end is None:
        return plan
    _pass_over_stream(parts, request.loader, plan)
    return None


def _prepare(parts: Parts, request: LoopRequest, number: int, stored: LoopPlan | None) -> LoopPlan:
    context, position, best = parts.context, parts.context.position, parts.writer.best
    plan = plan_loop(
        request,
        position.loops[number - 1] if number else None,
        stored,
        step=position.step,
        best_step=best.step if best else None,
        exact=context.exact,
    )
    if parts.probe is not None:
        plan = parts.probe.adjusted(plan)
    checkpoint = parts.resume.pending
    parts.resume.arrive()
    validation.check_parallel(context, parts.tracked.objects)
    # Everything that could refuse this launch has passed, so the run may now be changed.
    parts.attempt.accept_changes()
    if checkpoint is not None:
        context.entries.drain()  # The file already has what was logged while catching up.
        parts.reporter.open_at(checkpoint.manifest.metrics, warn_if_short=parts.probe is None)
    parts.committer.flush_outside_loop(catching_up=False)
    position.set_plan(plan)
    parts.attempt.record_total_steps(max(plan.total, position.step))
    return plan


def _pass_over_stream(parts: Parts, loader: Loader | None, skipped: LoopPlan) -> None:
    """Read a skipped loop's part of a stream now, before the script changes the dataset."""
    if loader is None or reader_of(loader).stream is None or loader.num_workers:
        return
    if parts.resume.mode is Mode.EVALUATING or collectives.broadcast(parts.attempt.was_finished):
        return
    with contextlib.closing(Feed(parts.context, loader, skipped, skipped.total)) as feed:
        feed.exhaust()
