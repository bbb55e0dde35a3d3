"""`Feed`: this rank's micro-batches for the rest of one loop."""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import xxhash

from onward import active_run
from onward.backends.protocol import Array
from onward.checkpoints.manifest import ENDLESS, LoopPlan
from onward.data.changes import DatasetWatch
from onward.data.loader import Loader, reader_of
from onward.data.source import Job, without_count
from onward.errors import OnwardError
from onward.metrics.progress import Progress
from onward.run import data_plan
from onward.run.context import Context
from onward.run.layout import Layout, Layouts
from onward.run.position import Position

logger = logging.getLogger("onward")

_RESTARTS_BEFORE_WARNING = 20
_STEPS_KEPT = 256  # Of those whose indices a user's function has chosen, as workers read ahead.
_hash = xxhash.xxh3_64_intdigest


def _one(order: Callable[[range], Sequence[Array]], index: int) -> Array:
    return order(range(index, index + 1))[0]


def _expected_end(plan: LoopPlan, position: Position) -> int | None:
    """Within `run.epochs`, the epochs to come are taken to be as long as those so far."""
    if plan.total == ENDLESS or not (at := plan.epochs):
        return None if plan.total == ENDLESS else plan.total
    loop = position.plan
    length = max(
        plan.total - at.start, (at.start - loop.start) // max(1, at.done - loop.first_epoch)
    )
    return plan.total + (at.total - at.done - 1) * length


class Feed:
    """For a dataset with indices, or no data. It also holds what the loop's steps have in common.

    Attributes:
        reader: The internal side of the loader, or None if the loop has no data.
        dataset: The dataset, if it has indices.
        fixed_layout: The layout of every step, or None if the steps may differ in size.
        may_reread: Whether a resume is to load the last batch before its checkpoint again.
        data_is_fixed: False once the script has changed the dataset within the loop.
    """

    is_stream = False  # A stream has no indices, and can go back by one step at most.

    def __init__(
        self,
        context: Context,
        loader: Loader | None,
        plan: LoopPlan,
        first: int,
        key: str = "",
        skips: Mapping[int, int] | None = None,
    ) -> None:
        """`first` is the index of the first step to take. `key` names the loader's anchor.

        The `skips` are by default those of the run's position that are still to come.
        """
        to_come = {step: n for step, n in context.position.skips.items() if step >= first}
        self._skips = to_come if skips is None else skips
        self.loader, self.plan, self._key, self._context = loader, plan, key, context
        self.reader = reader = None if loader is None else reader_of(loader)
        label = f"epoch {plan.first_epoch}, step" if plan.is_within_epoch else "step"
        self.dataset = None if loader is None or self.is_stream else loader.dataset
        self.may_reread = loader is not None
        self._timeline = (
            None if loader is None else data_plan.timeline_of(loader, plan, first, self._skips)
        )
        self.layouts = Layouts(context, loader, plan, first)
        self._has_own_order = reader is not None and reader.has_own_order
        sizes_vary = self._has_own_order or (loader is not None and callable(loader.batch_size))
        self.fixed_layout = None if sizes_vary else self.layouts.planned
        self._stopwatch = stopwatch = context.stopwatch
        self.progress = Progress(
            label, first, _expected_end(plan, context.position), lambda: stopwatch.waited
        )
        self._fixed_size = (
            self.fixed_layout.batch_size if loader is not None and self.fixed_layout else 0
        )
        self.data_is_fixed = True
        # Such a batch follows from its indices, so it needs no digest of its own in every step.
        # That needs all steps between two sync points to have one feed, which epochs do not give.
        self.is_from_arrays = bool(reader and not reader.users_objects and not plan.epochs)
        self._batches: Generator[Any] | None = None  # None until a batch is needed.
        self._next = first, 0  # The step and the local micro-batch that `_batches` gives next.
        self._openings = 0
        self._sample_digests: dict[int, int] = {}  # Of the steps that have been asked for.
        self._epoch: int | None = None  # The one that the dataset has been told.
        self._watch: DatasetWatch | None = None
        if reader is not None and not self.is_stream:
            self._order = functools.partial(reader.order, self._timeline, reader.seed)  # type: ignore[arg-type]
            self._indices = functools.lru_cache(_STEPS_KEPT)(functools.partial(_one, self._order))

    def layout(self, index: int) -> Layout:
        if self._timeline is None:
            return self.layouts.planned
        if self._has_own_order:
            return self.layouts.of_size(len(self._indices(index)))
        return self.layouts.of_size(self._timeline.segment(index).batch_size)

    def epoch_of(self, index: int) -> int:
        plan = self.plan
        if plan.epochs:
            return plan.first_epoch + (index >= plan.total)
        if self._timeline is None or self.is_stream:
            return plan.first_epoch
        return self._timeline.place(index).epoch

    def note_place(self, end: int) -> None:
        """Tell the run's position where the data stands when `end` steps are finished."""
        if self._timeline is not None and end > self.plan.start:
            self._context.position.note_anchor(self._key, self._timeline.anchor(end).to_stored())

    def step_back(self) -> bool:
        """Make the last finished step the next to be read, and return whether that is possible."""
        return True

    def has(self, index: int) -> bool:
        """Whether the data reaches to the step with this index."""
        return index < self.plan.total

    def watch_dataset(self) -> None:
        """The loop is about to begin. From now on, notice the script's changes to the dataset."""
        if self.reader is not None and self.reader.users_objects:
            self._watch = DatasetWatch(self.reader.users_objects)

    def begin_step(self, index: int) -> None:
        """Tell the dataset of a new epoch before the script's own code, which may overrule it."""
        if self._watch is not None and self.epoch_of(index) != self._epoch:
            self._apply_changes(self._watch)
            self._set_epoch(index)
            self._watch.has_changed()

    def _set_epoch(self, index: int) -> None:
        epoch, reader = self.epoch_of(index), self.reader
        is_new, self._epoch = epoch != self._epoch, epoch
        if reader is None or self.is_stream or active_run.get().first_format < 2:
            return
        if is_new and reader.set_epoch(epoch) and reader.num_workers:
            self._close_batches()

    def _apply_changes(self, watch: DatasetWatch) -> None:
        """Workers hold a copy of the dataset, so they start again if the script has changed it."""
        if not watch.has_changed():
            return
        self.data_is_fixed = False
        if self.reader and self.reader.num_workers and not self.is_stream:
            self._close_batches()
            if self._openings == _RESTARTS_BEFORE_WARNING:
                logger.warning(
                    "The workers start again each time the dataset is changed. It is slow."
                )

    def load(self, index: int, number: int, count: int) -> Any:
        """Micro-batch `number` of this rank's `count`, on the host. It may be a `ShortBatch`."""
        began, watch = time.monotonic(), self._watch
        if watch is not None:
            self._apply_changes(watch)
        if self._batches is None or self._next != (index, number):
            self._batches = self._open(index, number)
        if index + self.plan.offset < 2 and not number and self.reader and not self.is_stream:
            self.reader.note_read(index + self.plan.offset)
        try:
            batch = next(self._batches)
        except BaseException:
            self._close_batches()  # The script may catch the error, and try again.
            raise
        finally:
            if watch is not None:
                watch.reset()  # A dataset may change itself as it is read.
        self._next = (index, number + 1) if number + 1 < count else (index + 1, 0)
        samples = 0 if number else self._fixed_size or self._size_of(index)
        self._stopwatch.add_batch(time.monotonic() - began, samples)
        return batch

    def _size_of(self, index: int) -> int:
        """The number of samples that all ranks together have in a step."""
        return 0 if self.loader is None else self.layout(index).batch_size

    def reread(self, index: int) -> list[Any]:
        """This rank's micro-batches of a step that is finished. A stream must stand before it."""
        if index < self.plan.start:
            raise OnwardError(f"Step {index} belongs to an earlier pass.")
        self._set_epoch(index)
        count = len(self.layout(index).local)
        return [without_count(self.load(index, number, count)) for number in range(count)]

    def gathered(self, index: int) -> list[Any]:
        """This rank's micro-batches of any step, if they come from arrays. It moves nothing."""
        assert self.reader is not None
        return [self.reader.gather(self._indices(index)[cut]) for _, cut in self.layout(index).cuts]

    def _open(self, index: int, skip: int) -> Generator[Any]:
        """The micro-batches from step `index` on, without the first `skip`."""
        self._close_batches()
        self._openings += 1
        steps = range(index, max(self.plan.total, index + 1))
        if self.reader is None:
            return (None for _ in steps)
        jobs = itertools.chain.from_iterable(self._jobs(steps))
        pin = self._context.accelerator is not None
        return self.reader.read(itertools.islice(jobs, skip, None), pin=pin)

    def _jobs(self, steps: range) -> Iterator[list[Job]]:
        """Those of many steps at a time, since the processor's caches are cold between steps."""
        while steps:
            block = [self._indices(steps.start)] if self._has_own_order else self._order(steps)
            cuts = self.layouts.of_size(len(block[0])).cuts
            self._sample_digests.update(zip(steps, map(_hash, block), strict=False))
            yield [
                (indices[cut], f"load/{step}/{number}")
                for step, indices in zip(steps, block, strict=False)
                for number, cut in cuts
            ]
            steps = steps[len(block) :]

    def samples_of(self, index: int) -> list[int] | None:
        """The dataset's indices in a step, or None if the data has no indices."""
        if self.dataset is None or index < self.plan.start:
            return None
        return list(self._indices(index).tolist())

    def samples_digest(self, index: int) -> int:
        """A digest of the dataset's indices in a step, which is never 0."""
        digest = self._sample_digests.pop(index, None)
        if digest is None and self.dataset is not None:
            digest = _hash(self._indices(index).tobytes())
        return (digest or 0) & 0xFFFFFFFF | 1

    def _close_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    def close(self) -> None:
        self.progress.close()
        self._close_batches()
