"""`Feed`: this rank's micro-batches for the rest of one loop."""

import time
from collections.abc import Generator, Iterator
from typing import Any

from onward.checkpoints.manifest import LoopPlan
from onward.data import split
from onward.data.loader import Loader, reader_of
from onward.data.source import Job
from onward.data.stream import Stream
from onward.dist import world
from onward.metrics.progress import Progress
from onward.run.context import Context


class Feed:
    """It also holds what all the steps of the loop have in common."""

    def __init__(self, context: Context, loader: Loader | None, plan: LoopPlan, first: int) -> None:
        """`first` is the index of the first step to load."""
        self.loader, self.plan = loader, plan
        self.progress = Progress("step", first, plan.total)
        count, ranks = len(plan.micro_batches), world.world_size()
        self.local = split.shard_range(count, world.rank(), ranks)  # This rank's micro-batches.
        self.batch_size = sum(plan.micro_batches)
        # A sharded model needs every rank in every forward pass, so each has as many as rank 0.
        self.rounds = -(-count // ranks) if context.in_lockstep else len(self.local)
        # With a single micro-batch, its gradient is the step's however the script computes it.
        self.is_divided = count > 1 or context.exact
        self._context = context
        self._batches = self._open(range(first, plan.total))

    def _open(self, steps: range) -> Generator[Any, None, None]:
        if self.loader is None:
            return (None for _ in steps)
        reader, seed = reader_of(self.loader), self.loader.seed
        if reader.stream is not None:
            return self._open_stream(self.loader, reader.stream, steps)
        local, offset = self.local, self.plan.offset
        slices = split.slices(self.plan.micro_batches)[local.start : local.stop]
        cuts = list(zip(local, slices, strict=True))

        def jobs() -> Iterator[Job]:
            for step in steps:
                indices = reader.order(step + offset, seed)
                for number, cut in cuts:
                    yield indices[cut], f"load/{step}/{number}"

        return reader.read(jobs(), pin=self._context.accelerator is not None)

    def _open_stream(
        self, loader: Loader, stream: Stream, steps: range
    ) -> Generator[Any, None, None]:
        bars: list[Progress] = []
        watchdog = self._context.watchdog

        def show_rereading(done: int, total: int) -> None:
            bars[:] = bars or [Progress("rereading", 0, total)]
            watchdog.note_progress()
            bars[0].tick(done)

        sizes = self.plan.micro_batches
        return stream.steps(steps, sizes, loader.seed, loader.num_workers, show_rereading)

    def load(self) -> Any:
        """The next micro-batch, on the host."""
        began = time.monotonic()
        batch = next(self._batches)
        self.progress.add_wait(time.monotonic() - began)
        return batch

    def exhaust(self) -> None:
        """Read all that is left, and drop it."""
        for _ in self._batches:
            pass

    def samples_of(self, index: int) -> list[int] | None:
        """The dataset's indices in a step, or None if the data has no indices."""
        if self.loader is None or (reader := reader_of(self.loader)).stream is not None:
            return None
        return list(reader.indices(index + self.plan.offset).tolist())

    def close(self) -> None:
        self.progress.close()
        self._batches.close()
