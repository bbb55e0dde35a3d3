"""`MicroBatches`: the script's passes over one step, and the gradient that they give."""

import enum
from collections.abc import Callable, Iterator
from typing import Any

from onward.data.source import to_device
from onward.dist import collectives, world
from onward.dist.seeding import generators_kept
from onward.errors import OnwardError
from onward.metrics import values
from onward.run.backward_guard import BackwardGuard
from onward.run.context import Context
from onward.run.feed import Feed


class StepState(enum.Enum):
    BETWEEN_PASSES = "The script is in the step, and outside `for batch in step`."
    IN_MICRO_BATCH = "The script has a micro-batch."
    PASS_ABANDONED = "The script has left `for batch in step` before its end."
    OVER = "The loop has moved on."


# Looking a member up on its enum is slow enough to show in the step of a small model.
_BETWEEN_PASSES, _IN_MICRO_BATCH, _PASS_ABANDONED, _OVER = StepState


class MicroBatches:
    """The working part of a `Step`. The loop holds this, and the script holds the `Step`."""

    def __init__(self, context: Context, feed: Feed, guard: BackwardGuard, index: int) -> None:
        self.index, self.feed = index, feed
        self.state = _BETWEEN_PASSES
        self._context, self._guard = context, guard
        self._loaded: list[Any] = []
        self._passes = 0
        self._round = 0  # Of the current micro-batch among this rank's, from 0.
        # The function and the result of each `sum` in the first micro-batch of this pass.
        self._sums: tuple[tuple[Any, float], ...] = ()
        self._sums_asked = 0  # In the current micro-batch.

    @property
    def is_in_pass(self) -> bool:
        """Whether a pass has begun and not reached its end."""
        return self.state in (_IN_MICRO_BATCH, _PASS_ABANDONED)

    @property
    def was_used(self) -> bool:
        """Whether the script has asked for any of the step's data."""
        return bool(self._passes or self._loaded)

    def _load(self, count: int) -> None:
        while len(self._loaded) < count:
            self._loaded.append(self.feed.load())

    def one_pass(self) -> Iterator[Any]:
        context, feed = self._context, self.feed
        local, sizes, seed = feed.local, feed.plan.micro_batches, context.seeder
        replicas = context.replicas if feed.is_divided else None
        if self.state is not _BETWEEN_PASSES:
            self._check_is_current()
            self._refuse_unfinished_pass()
        self.state, self._passes, self._sums = _PASS_ABANDONED, self._passes + 1, ()
        if replicas:
            replicas.begin_pass(len(sizes))
        try:
            for round_ in range(feed.rounds):
                # A rank that has no micro-batch left for this round repeats its last, unweighted.
                taken = round_ if round_ < len(local) else len(local) - 1
                if taken >= len(self._loaded):
                    self._load(taken + 1)
                batch, number = self._loaded[taken], local[taken]
                if context.accelerator is not None:
                    batch = to_device(batch, context.accelerator)
                seed(f"micro-batch/{self.index}/{number}/{self._passes}")
                context.entries.enter_micro_batch(number, sizes[number] if taken == round_ else 0)
                self.state, self._round, self._sums_asked = _IN_MICRO_BATCH, round_, 0
                context.watchdog.note_progress()
                yield batch
                if replicas:
                    if not self._guard.has_seen_backward:
                        self._guard.check_no_plain_backward()
                    replicas.end_micro_batch(number)
        finally:
            if self.state is not _OVER:
                self.state = _PASS_ABANDONED
                context.entries.leave_micro_batch()
                seed(f"after/{self.index}/{self._passes}")
        if replicas:
            replicas.end_pass()
        self.state = _BETWEEN_PASSES

    def backward(self, loss: Any, over: Any) -> None:
        feed, replicas, round_ = self.feed, self._context.replicas, self._round
        if self.state is not _IN_MICRO_BATCH:
            raise OnwardError(
                "`step.backward` was called outside a micro-batch, so the loss has no share of the "
                "batch. Call it inside `for batch in step:`."
            )
        if replicas is None or not hasattr(loss, "backward"):
            raise OnwardError(f"`step.backward` takes a tensor, not a {type(loss).__name__}.")
        if not self._guard.has_seen_backward:
            self._guard.note_first_backward()
        if round_ >= len(feed.local):
            share = 0.0
        elif over is None:
            share = replicas.scale * feed.plan.micro_batches[feed.local[round_]] / feed.batch_size
        elif (count := float(values.hold(over, "over"))) >= 0:
            share = replicas.scale / count if count else 0.0
        else:
            raise OnwardError(f"`over` is {count}. It is a count over the whole batch, 0 or more.")
        replicas.backward(loss if share == 1 else loss * share, round_ + 1 == feed.rounds)

    def sum(self, fn: Callable[[Any], Any]) -> float:
        self._check_is_current()
        source = getattr(fn, "__code__", type(fn))
        if self.state is _IN_MICRO_BATCH and self._round:
            return self._repeat_sum(source)
        with generators_kept():
            self._load(len(self.feed.local))
            local = [float(values.hold(fn(batch), "the count")) for batch in self._loaded]
        total = 0.0
        for part in (part for parts in collectives.gather(local) for part in parts):
            total += part
        total = int(total) if total.is_integer() else total
        if self.state is _IN_MICRO_BATCH:
            self._sums += ((source, total),)
        return total

    def _repeat_sum(self, source: Any) -> float:
        """Ranks may have unequal numbers of micro-batches, so only the first may communicate."""
        asked, self._sums_asked = self._sums_asked, self._sums_asked + 1
        if asked < len(self._sums) and self._sums[asked][0] is source:
            return self._sums[asked][1]
        raise OnwardError(
            "Call `step.sum` before the micro-batch loop, or in the same way in every micro-batch."
        )

    def _check_is_current(self) -> None:
        if self.state is _OVER:
            raise OnwardError(
                f"Step {self.index} is over. Use a step only in its own turn of the loop."
            )

    def _refuse_unfinished_pass(self) -> None:
        if world.is_distributed() or self._context.exact:
            raise OnwardError(
                f"The micro-batch loop of step {self.index} was left early, so the gradients were "
                "not synced. Go through all of `for batch in step:`; to skip one, use `continue`."
            )

    def finish(self) -> None:
        """The step counts as finished. The feed moves past data that the script did not take."""
        if self.state is not _BETWEEN_PASSES:
            self._refuse_unfinished_pass()
            self._context.entries.leave_micro_batch()
        self.state = _OVER
        if len(self._loaded) < len(self.feed.local):
            self._load(len(self.feed.local))
        self._loaded = []

    def abandon(self) -> None:
        """The script has left the loop."""
        self.state = _OVER
        self._context.entries.leave_micro_batch()
