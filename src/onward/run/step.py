"""`Step`: one step of the loop, and its micro-batches."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from onward import backends
from onward.checkpoints.shards import own_part
from onward.checkpoints.tracked import weights_of
from onward.data import split
from onward.data.loader import Loader
from onward.data.source import Job, to_device
from onward.dist import collectives, world
from onward.dist.seeding import generators_kept
from onward.errors import OnwardError
from onward.metrics import values
from onward.metrics.progress import Progress
from onward.run.context import Context
from onward.run.plan import Phase


def _size(gradient: Any) -> float:
    """Of this rank's part. A sparse one counts as there, and no more."""
    if (ops := backends.tensors_of(gradient)) is None or not ops.is_dense(gradient):
        return float(gradient is not None)
    return float(ops.cast(own_part(gradient), "float32").abs().sum())


class Feed:
    """This rank's micro-batches for the rest of a phase, and what all its steps have in common."""

    def __init__(self, context: Context, loader: Loader | None, phase: Phase, first: int) -> None:
        self.context, self.phase = context, phase
        self.progress = Progress("step", first, phase.total)
        sizes, ranks = phase.micro_batches, world.world_size()
        self.own = split.shard_range(len(sizes), world.rank(), ranks)
        self.batch_size = sum(sizes)
        self.rounds = -(-len(sizes) // ranks) if context.in_lockstep else len(self.own)
        # If not, a rank's own gradient is the whole step's, however the script gets it.
        self.is_divided = len(sizes) > 1 or context.exact
        self.saw_backward = False
        # A resume, or an earlier loop, may have left gradients that are nobody's mistake.
        self.gradients_before = self.gradient_sizes() if self.is_divided else []
        self.batches = self._open(loader, range(first, phase.total))

    def _open(self, loader: Loader | None, steps: range) -> Generator[Any, None, None]:
        if loader is None:
            return (None for _ in steps)
        own, phase = self.own, self.phase
        if loader.stream is not None:
            replay: list[Progress] = []

            def replayed(done: int, total: int) -> None:
                replay[:] = replay or [Progress("replay", 0, total)]
                self.context.watch.progress += 1
                replay[0].tick(done)

            return loader.stream.steps(
                steps, phase.micro_batches, loader.seed, loader.num_workers, replayed
            )
        cuts = list(zip(own, split.slices(phase.micro_batches)[own.start : own.stop], strict=True))

        def jobs() -> Iterator[Job]:
            order, seed, offset = loader.order, loader.seed, phase.offset
            for step in steps:
                indices = order(step + offset, seed)
                for number, cut in cuts:
                    yield indices[cut], f"load/{step}/{number}"

        return loader.read(jobs(), pin=self.context.accelerator is not None)

    def gradient_sizes(self) -> list[float]:
        training = self.context.backend and self.context.backend.training
        weights = (p for model in self.context.models for p in weights_of(model))
        gradients = [training.gradient(p) for p in weights] if training else []
        return [_size(each) for each in gradients]

    def close(self) -> None:
        self.progress.close()
        self.batches.close()


class Step:
    """Iterate it for this rank's micro-batches. Each pass gives the same ones, with new randomness.

    `index` counts from 0, through all the run's loops.
    """

    _passes = 0
    _in_pass = _over = False
    _place: int | None = None  # Of the current micro-batch, among this rank's.
    _sums: tuple[tuple[Any, float], ...] = ()  # Those asked for in the first micro-batch.
    _sums_asked = 0

    def __init__(self, feed: Feed, index: int) -> None:
        self.index = index
        self._feed = feed
        self._loaded: list[Any] = []

    @property
    def epoch(self) -> int:
        """It counts from 0."""
        return self._feed.phase.epoch_of(self.index)

    @property
    def ends_epoch(self) -> bool:
        """True on an epoch's last step."""
        return self._feed.phase.epoch_of(self.index + 1) > self.epoch

    def every(self, n: int) -> bool:
        """True on each nth step, and on the loop's last."""
        if not n >= 1:
            raise OnwardError(f"`every({n})` needs a number of steps, 1 or more.")
        return (self.index + 1) % n == 0 or self.index + 1 == self._feed.phase.total

    def _load(self, count: int) -> None:
        began = time.monotonic()
        while len(self._loaded) < count:
            self._loaded.append(next(self._feed.batches))
        self._feed.progress.waited += time.monotonic() - began

    def __iter__(self) -> Iterator[Any]:
        feed = self._feed
        context, own, sizes = feed.context, feed.own, feed.phase.micro_batches
        log, replicas = context.log, context.replicas if feed.is_divided else None
        if self._over or self._in_pass:
            self._check_current()
            self._refuse_unfinished_pass()
        self._in_pass, self._passes, self._sums = True, self._passes + 1, ()
        if replicas:
            replicas.begin_pass(len(sizes))
        try:
            for place in range(feed.rounds):
                # A sharded model needs every rank in every round, so a spare one repeats its last.
                real = place if place < len(own) else len(own) - 1
                self._load(real + 1)
                batch = self._loaded[real]
                if context.accelerator is not None:
                    batch = to_device(batch, context.accelerator)
                context.seed(f"micro-batch/{self.index}/{own[real]}/{self._passes}")
                log.place, log.weight, log.muted = own[real], sizes[own[real]], place != real
                self._place, self._sums_asked = place, 0
                context.watch.progress += 1
                yield batch
                if replicas:
                    if not feed.saw_backward:
                        self._refuse_bare_backward()
                    replicas.end_micro_batch(own[real])
        finally:
            if not self._over:
                self._leave_micro_batch()
                context.seed(f"after/{self.index}/{self._passes}")
        if replicas:
            replicas.end_pass()
        self._in_pass = False

    def _leave_micro_batch(self) -> None:
        log = self._feed.context.log
        self._place, log.place, log.weight, log.muted = None, 0, 1, False

    def backward(self, loss: Any, over: Any = None) -> None:
        """Add this micro-batch's part to the gradient of the whole global batch.

        `loss` is a mean over the micro-batch's samples. If it is a sum, `over` is the global count
        to divide by, from `sum`; when that is 0, so is the gradient. The gradient is whole once the
        micro-batch loop has ended. All ranks must call it equally often in their last micro-batch.
        """
        feed, place = self._feed, self._place
        replicas = feed.context.replicas
        if place is None:
            raise OnwardError(
                "`step.backward` was called outside a micro-batch, so the loss has no share of the "
                "batch. Call it inside `for batch in step:`."
            )
        if replicas is None or not hasattr(loss, "backward"):
            raise OnwardError(f"`step.backward` takes a tensor, not a {type(loss).__name__}.")
        if (
            not feed.saw_backward
            and not replicas.models
            and (world.is_distributed() or feed.context.exact)
        ):
            raise OnwardError(
                "No model was given to `run.parallel`, so no gradient would be synced."
            )
        feed.saw_backward = True
        if place >= len(feed.own):
            share = 0.0
        elif over is None:
            share = replicas.scale * feed.phase.micro_batches[feed.own[place]] / feed.batch_size
        elif (count := float(values.hold(over, "over"))) >= 0:
            share = replicas.scale / count if count else 0.0
        else:
            raise OnwardError(f"`over` is {count}. It is a count over the whole batch, 0 or more.")
        replicas.backward(loss if share == 1 else loss * share, place + 1 == feed.rounds)

    def sum(self, fn: Callable[[Any], Any]) -> float:
        """The sum of `fn(batch)` over the whole step's micro-batches. All ranks must call.

        `fn` gets each batch on the host, so nothing waits for the device.
        """
        self._check_current()
        source = getattr(fn, "__code__", type(fn))
        if self._place:  # Ranks have unequal numbers of micro-batches, so only the first may talk.
            asked, self._sums_asked = self._sums_asked, self._sums_asked + 1
            if asked < len(self._sums) and self._sums[asked][0] is source:
                return self._sums[asked][1]
            raise OnwardError(
                "Call `step.sum` before the micro-batch loop, or alike in every micro-batch."
            )
        with generators_kept():
            self._load(len(self._feed.own))
            own = [float(values.hold(fn(batch), "the count")) for batch in self._loaded]
        total = 0.0
        for part in (part for parts in collectives.gather(own) for part in parts):
            total += part
        total = int(total) if total.is_integer() else total
        if self._place is not None:
            self._sums += ((source, total),)
        return total

    def _check_current(self) -> None:
        if self._over:
            raise OnwardError(
                f"Step {self.index} is over. Use a step only in its turn of the loop."
            )

    def _refuse_unfinished_pass(self) -> None:
        if self._in_pass and (world.is_distributed() or self._feed.context.exact):
            raise OnwardError(
                f"The micro-batch loop of step {self.index} was left early, so the gradients were "
                "not synced. Go through all of `for batch in step:`; to skip one, use `continue`."
            )

    def _refuse_bare_backward(self) -> None:
        sizes = zip(self._feed.gradient_sizes(), self._feed.gradients_before, strict=False)
        if any(now > 0 and now != before for now, before in sizes):
            raise OnwardError(
                "There are gradients, but `step.backward` was never called, so they are not those "
                "of the whole batch. Write `step.backward(loss)` in place of `loss.backward()`."
            )

    def _end(self) -> None:
        """The loop is moving on. For the run only."""
        if self._in_pass:
            self._refuse_unfinished_pass()
            self._leave_micro_batch()
        self._over = True
        if len(self._loaded) < len(self._feed.own):
            self._load(len(self._feed.own))
        self._loaded = []
