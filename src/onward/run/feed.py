"""`Feed`: this rank's micro-batches for the rest of one loop."""

import logging
import time
from collections.abc import Generator, Iterator
from typing import Any

import xxhash

from onward import active_run
from onward.checkpoints.manifest import ENDLESS, LoopPlan
from onward.data import split
from onward.data.changes import DatasetWatch
from onward.data.loader import Loader, reader_of
from onward.data.source import Job, without_count
from onward.data.stream import Stream
from onward.dist import world
from onward.errors import OnwardError
from onward.metrics.progress import Progress
from onward.run.context import Context

logger = logging.getLogger("onward")

_RESTARTS_BEFORE_WARNING = 20
_EPOCHS_APART = 1_000_003


class Feed:
    """It also holds what all the steps of the loop have in common.

    Attributes:
        reader: The internal side of the loader, or None if the loop has no data.
        dataset: The dataset, if it has indices.
        may_reread: Whether a resume is to load the last batch before its checkpoint again.
        data_is_fixed: False once the script has changed the dataset within the loop.
    """

    def __init__(
        self, context: Context, loader: Loader | None, plan: LoopPlan, first: int, repeat: int = 0
    ) -> None:
        """`first` is the index of the first step to take.

        `repeat` counts the earlier passes over this loader in one epoch. Each has its own order.
        """
        self.loader, self.plan = loader, plan
        self.reader = None if loader is None else reader_of(loader)
        label = f"epoch {plan.first_epoch}, step" if plan.is_within_epoch else "step"
        self.progress = Progress(label, first, None if plan.total == ENDLESS else plan.total)
        self.dataset = None if loader is None or self.stream else loader.dataset
        self.may_reread = loader is not None
        count, ranks = len(plan.micro_batches), world.world_size()
        self.local = split.shard_range(count, world.rank(), ranks)  # This rank's micro-batches.
        self.batch_size = sum(plan.micro_batches)
        # A sharded model needs every rank in every forward pass, so each has as many as rank 0.
        self.rounds = -(-count // ranks) if context.in_lockstep else len(self.local)
        # With a single micro-batch, its gradient is the step's however the script computes it.
        self.is_divided = count > 1 or context.exact
        self.data_is_fixed = True
        # Such a batch follows from its indices, so it needs no digest of its own in every step.
        # That needs all steps between two sync points to have one feed, which epochs do not give.
        self.is_from_arrays = bool(
            self.reader and not self.reader.users_objects and not plan.epochs
        )
        self._offset = plan.offset + repeat * plan.per_epoch * _EPOCHS_APART
        self._context = context
        self._batches: Generator[Any, None, None] | None = None  # None until a batch is needed.
        self._next = first, 0  # The step and the local micro-batch that `_batches` gives next.
        self._openings = 0
        self._sample_digests: dict[int, int] = {}  # Of the steps that have been asked for.
        self._epoch: int | None = None  # The one that the dataset has been told.
        self._watch: DatasetWatch | None = None

    @property
    def stream(self) -> Stream | None:
        return self.reader.stream if self.reader else None

    def has(self, index: int) -> bool:
        """Whether the data reaches to the step with this index."""
        return index < self.plan.total

    def watch_dataset(self) -> None:
        """The loop is about to begin. From now on, notice the script's changes to the dataset."""
        if self.reader is not None and self.reader.users_objects:
            self._watch = DatasetWatch(self.reader.users_objects)

    def begin_step(self, index: int) -> None:
        """Tell the dataset of a new epoch before the script's own code, which may overrule it."""
        if self._watch is not None and self.plan.epoch_of(index) != self._epoch:
            self._apply_changes(self._watch)
            self._set_epoch(index)
            self._watch.has_changed()

    def _set_epoch(self, index: int) -> None:
        epoch, reader = self.plan.epoch_of(index), self.reader
        is_new, self._epoch = epoch != self._epoch, epoch
        if reader is None or reader.stream is not None or active_run.get().first_format < 2:
            return
        if is_new and reader.set_epoch(epoch) and reader.num_workers:
            self._close_batches()

    def _apply_changes(self, watch: DatasetWatch) -> None:
        """Workers hold a copy of the dataset, so they start again if the script has changed it."""
        if not watch.has_changed():
            return
        self.data_is_fixed = False
        if self.reader and self.reader.num_workers and self.stream is None:
            self._close_batches()
            if self._openings == _RESTARTS_BEFORE_WARNING:
                logger.warning(
                    "The workers start again each time the dataset is changed. It is slow."
                )

    def load(self, index: int, number: int) -> Any:
        """This rank's micro-batch `number` of a step, on the host. It may be a `ShortBatch`."""
        began, watch = time.monotonic(), self._watch
        if watch is not None:
            self._apply_changes(watch)
        if self._batches is None or self._next != (index, number):
            self._batches = self._open(index, number)
        if not number and index + self._offset < 2 and self.reader and self.stream is None:
            self.reader.note_read(index + self._offset)
        try:
            batch = next(self._batches)
        except BaseException:
            self._close_batches()  # The script may catch the error, and try again.
            raise
        finally:
            if watch is not None:
                watch.reset()  # A dataset may change itself as it is read.
        self._next = (index, number + 1) if number + 1 < len(self.local) else (index + 1, 0)
        self.progress.add_wait(time.monotonic() - began)
        return batch

    def reread(self, index: int) -> list[Any]:
        """This rank's micro-batches of a step that is finished. A stream must stand before it."""
        if index < self.plan.start:
            raise OnwardError(f"Step {index} belongs to an earlier pass.")
        self._set_epoch(index)
        return [without_count(self.load(index, number)) for number in range(len(self.local))]

    def gathered(self, index: int) -> list[Any]:
        """This rank's micro-batches of any step, if they come from arrays. It moves nothing."""
        assert self.reader is not None
        indices, cuts = (
            self.reader.indices(index + self._offset),
            split.slices(self.plan.micro_batches),
        )
        return [self.reader.gather(indices[cuts[number]]) for number in self.local]

    def _open(self, index: int, skip: int) -> Generator[Any, None, None]:
        """The micro-batches from step `index` on, without the first `skip`."""
        self._close_batches()
        self._openings += 1
        steps, reader = range(index, max(self.plan.total, index + 1)), self.reader
        if reader is None:
            return (None for _ in steps)
        if reader.stream is not None:
            return self._open_stream(reader.stream, steps)
        local, offset, seed, digests = (
            self.local,
            self._offset,
            reader.seed,
            self._sample_digests,
        )
        slices = split.slices(self.plan.micro_batches)[local.start : local.stop]
        cuts = list(zip(local, slices, strict=True))

        def jobs() -> Iterator[Job]:
            for step in steps:
                indices = reader.order(step + offset, seed)
                digests[step] = xxhash.xxh3_64_intdigest(indices.tobytes())
                for number, cut in cuts[skip:] if step == index else cuts:
                    yield indices[cut], f"load/{step}/{number}"

        return reader.read(jobs(), pin=self._context.accelerator is not None)

    def _open_stream(self, stream: Stream, steps: range) -> Generator[Any, None, None]:
        assert self.reader is not None
        bars: list[Progress] = []
        watchdog = self._context.watchdog

        def show_rereading(done: int, total: int) -> None:
            bars[:] = bars or [Progress("rereading", 0, total)]
            watchdog.note_progress()
            bars[0].tick(done)

        sizes, seed, workers = self.plan.micro_batches, self.reader.seed, self.reader.num_workers
        return stream.steps(steps, sizes, seed, workers, show_rereading, self._openings == 1)

    def pass_over_stream(self) -> None:
        """Bring a stream to its saved position, without taking a step."""
        assert self.stream is not None
        self._openings += 1
        for _ in self._open_stream(self.stream, range(0)):
            pass

    def samples_of(self, index: int) -> list[int] | None:
        """The dataset's indices in a step, or None if the data has no indices."""
        if self.reader is None or self.stream is not None or index < self.plan.start:
            return None
        return list(self.reader.indices(index + self._offset).tolist())

    def samples_digest(self, index: int) -> int:
        """A digest of the dataset's indices in a step, which is never 0."""
        digest = self._sample_digests.pop(index, None)
        if digest is None and self.reader is not None and self.stream is None:
            digest = xxhash.xxh3_64_intdigest(self.reader.indices(index + self._offset).tobytes())
        return (digest or 0) & 0xFFFFFFFF | 1

    def _close_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    def close(self) -> None:
        self.progress.close()
        self._close_batches()
