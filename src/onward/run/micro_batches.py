"""`MicroBatches`: the script's passes over one step, and the gradient that they give."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from onward.data.source import ShortBatch, to_device
from onward.dist import mesh, world
from onward.dist.replicas import Replicas
from onward.dist.seeding import generators_kept
from onward.errors import OnwardError
from onward.metrics import values
from onward.run import leaving
from onward.run.backward_guard import BackwardGuard
from onward.run.checks.step_watch import StepWatch
from onward.run.context import Context
from onward.run.feed import Feed


class StepState(enum.Enum):
    BETWEEN_PASSES = "The script is in the step, and outside `for batch in step`."
    IN_MICRO_BATCH = "The script has a micro-batch."
    PASS_ABANDONED = "The script has left `for batch in step` before its end."
    OVER = "The loop has moved on."


_DROPPED = (
    "`collate_fn` has dropped unreadable samples, so the micro-batches no longer have the shares "
    "that `step.backward` gives their mean losses. Pass it the summed loss, and the number of "
    "samples that are left: `step.backward(loss, over=step.sum(lambda batch: len(batch[0])))`."
)

# Looking a member up on its enum is slow enough to show in the step of a small model.
_BETWEEN_PASSES, _IN_MICRO_BATCH, _PASS_ABANDONED, _OVER = StepState


class _FailedPass(NamedTuple):
    """A pass that an exception has ended. If the script tries again, it leaves no trace."""

    first_entry: int
    end_entry: int


class MicroBatches:
    """The working part of a `Step`. The loop holds this, and the script holds the `Step`."""

    def __init__(
        self,
        context: Context,
        feed: Feed,
        guard: BackwardGuard,
        index: int,
        watch: StepWatch | None,
    ) -> None:
        self.index, self.feed = index, feed
        self.layout = feed.fixed_layout or feed.layout(index)
        self.state, self._count = _BETWEEN_PASSES, len(self.layout.local)
        self._context, self._guard, self._watch = context, guard, watch
        self._failed: _FailedPass | None = None
        self._samples: dict[int, int] = {}  # Of the micro-batches that `collate_fn` has shortened.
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

    def _load_next(self) -> Any:
        feed, number = self.feed, len(self._loaded)
        batch = feed.load(self.index, number, self._count)
        if not feed.is_from_arrays:
            if type(batch) is ShortBatch:
                batch, self._samples[number] = batch
            self._context.recorder.note_batch(batch)
        self._loaded.append(batch)
        return batch

    def _load_rest(self) -> None:
        while len(self._loaded) < self._count:
            self._load_next()

    def one_pass(self) -> Iterator[Any]:
        context, (sizes, _, local, _, rounds, is_divided) = self._context, self.layout
        seed, replicas = context.seeder, context.replicas if is_divided else None
        if self.state is not _BETWEEN_PASSES:
            self._begin_again()
        self.state, self._passes, self._sums = _PASS_ABANDONED, self._passes + 1, ()
        first_entry, watch = len(context.entries), self._watch
        if replicas:
            replicas.begin_pass(len(sizes))
        try:
            for round_ in range(rounds):
                # A rank that has no micro-batch left for this round repeats its last, unweighted.
                taken = round_ if round_ < self._count else self._count - 1
                batch = self._loaded[taken] if taken < len(self._loaded) else self._load_next()
                number = local[taken]
                if context.accelerator is not None:
                    batch = to_device(batch, context.accelerator)
                seed(f"micro-batch/{self.index}/{number}/{self._passes}")
                samples = self._samples.get(taken, sizes[number]) if taken == round_ else 0
                context.entries.enter_micro_batch(number, samples)
                self.state, self._round, self._sums_asked = _IN_MICRO_BATCH, round_, 0
                context.watchdog.note_progress()
                if watch is not None:
                    watch.script_continues()
                yield batch
                if replicas:
                    self._end_micro_batch(replicas, number)
        except BaseException as error:
            self._note_failure(error, first_entry)
            raise
        finally:
            if self.state is not _OVER:
                self.state = _PASS_ABANDONED
                context.entries.leave_micro_batch()
                seed(f"after/{self.index}/{self._passes}")
        if replicas:
            replicas.end_pass()
        self.state = _BETWEEN_PASSES

    def _end_micro_batch(self, replicas: Replicas, number: int) -> None:
        if not self._guard.has_seen_backward:
            self._guard.look_for_gradients()
        if self._watch is not None and self._passes == 1:
            self._watch.end_micro_batch()
        replicas.end_micro_batch(number)

    def _note_failure(self, error: BaseException, first_entry: int) -> None:
        """A read has failed, or the script has left the pass, which may have been on purpose."""
        if self.state is _OVER:
            return
        is_left = isinstance(error, GeneratorExit)
        if not is_left or leaving.how(thorough=False) is leaving.Leaving.BY_EXCEPTION:
            self._failed = _FailedPass(first_entry, len(self._context.entries))

    def _begin_again(self) -> None:
        """After a failed pass, the new one gets its draws and none of what it left."""
        self._check_is_current()
        self._refuse_unfinished_pass()
        if (failed := self._failed) is None:
            return
        self._failed, self._passes = None, self._passes - 1
        self._context.entries.drop(*failed)
        if self._passes == 0:
            self._context.recorder.forget_losses()
        if self._context.replicas is not None and self.layout.is_divided:
            self._context.replicas.undo_pass()

    def backward(self, loss: Any, over: Any) -> None:
        layout, replicas, round_ = self.layout, self._context.replicas, self._round
        if self.state is not _IN_MICRO_BATCH:
            raise OnwardError(
                "`step.backward` was called outside a micro-batch, so the loss has no share of the "
                "batch. Call it inside `for batch in step:`."
            )
        if replicas is None or not hasattr(loss, "backward"):
            raise OnwardError(f"`step.backward` takes a tensor, not a {type(loss).__name__}.")
        if not self._guard.has_seen_backward:
            self._guard.note_first_backward()
        if self._watch is not None:
            self._watch.script_calls_run()
        if self._samples and over is None and layout.is_divided:
            self._context.findings.notice("collate", "dropped", _DROPPED)
        self._context.recorder.note_loss(loss)
        if round_ >= self._count or not (size := layout.sizes[layout.local[round_]]):
            share = 0.0
        elif over is None:
            share = replicas.scale * size / layout.batch_size
        elif (count := float(values.hold(over, "over"))) >= 0:
            share = replicas.scale / count if count else 0.0
        else:
            raise OnwardError(f"`over` is {count}. It is a count over the whole batch, 0 or more.")
        replicas.backward(loss if share == 1 else loss * share, round_ + 1 == layout.rounds)
        if self._watch is not None:
            self._watch.script_continues()

    def sum(self, fn: Callable[[Any], Any]) -> float:
        self._check_is_current()
        source = getattr(fn, "__code__", type(fn))
        if self.state is _IN_MICRO_BATCH and self._round:
            return self._repeat_sum(source)
        with generators_kept():
            self._load_rest()
            local = [float(values.hold(fn(batch), "the count")) for batch in self._loaded]
        local, total = local if self.layout.sizes[self.layout.local[0]] else [], 0.0
        for part in (part for parts in self._gather(local) for part in parts):
            total += part
        total = int(total) if total.is_integer() else total
        if self.state is _IN_MICRO_BATCH:
            self._sums += ((source, total),)
        return total

    def _gather(self, local: list[float]) -> list[list[float]]:
        watch = self._watch if self.state is _IN_MICRO_BATCH else None
        if watch is not None:
            watch.script_calls_run()
        by_rank = mesh.gather_over_data(local)
        if watch is not None:
            watch.script_continues()
        return by_rank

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
        # After a failed read, the script has chosen to go on without these samples.
        if len(self._loaded) < self._count and (not self._failed or self.feed.is_stream):
            self._load_rest()
        self._loaded = []
        if not self._guard.has_seen_backward:
            self._guard.end_step()
        if not self._passes and self._context.replicas is not None:
            self._context.replicas.end_step_without_pass()

    def abandon(self) -> None:
        """The script has left the loop."""
        self.state = _OVER
        self._context.entries.leave_micro_batch()
