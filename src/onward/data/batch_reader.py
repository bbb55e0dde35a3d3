"""`BatchReader`: the internal side of a `Loader`, which chooses samples and reads batches."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from onward import active_run
from onward.backends.protocol import Array
from onward.data import orders, pairing, split
from onward.data.changes import DatasetWatch
from onward.data.source import Collate, Job, ShortBatch, Source, batches, is_stream
from onward.data.stream import Stream
from onward.dist import seeding, world
from onward.errors import OnwardError

Batches = Generator[Any, None, None]


class BatchReader:
    """Reads the batches of one loader, for a run's steps, an evaluation or a plain `for` loop.

    The reader does not refer to its loader, and the generators that it keeps open do not refer to
    the reader. With no reference cycle, dropping the loader ends its workers at once.

    Attributes:
        stream: The iterable dataset and its position, or None if the dataset has indices.
        samples: The length of the dataset, or 0 for a stream.
        steps_per_epoch: The number of global batches in an epoch, or 0 for a stream.
        order: A function from a position and a seed to the indices of that global batch.
            A stream has no such attribute.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool,
        drop_last: bool,
        seed: int | None,
        num_workers: int,
        collate_fn: Collate | None,
        order: Callable[..., Any] | None,
        weights: Any,
        sharded: bool,
    ) -> None:
        self._batch_size, self._shuffle, self._seed = batch_size, shuffle, seed
        self.num_workers, self._dataset = num_workers, dataset
        # For each use, where its last pass ended and the batches that follow. They stay open, so
        # that workers read ahead into the next pass, unless the script changes the dataset.
        self._open: dict[str, tuple[Any, Batches, DatasetWatch | None]] = {}
        self.stream: Stream | None = None
        self.samples = self.steps_per_epoch = 0
        self._starts: list[int] | None = None  # Of an evaluation's batches, if their sizes vary.
        if is_stream(dataset):
            if order is not None or weights is not None:
                raise OnwardError(
                    "`order` and `weights` need a dataset that has indices, but this one is "
                    "iterable. Leave them out, or give the dataset `__len__` and `__getitem__`."
                )
            self.stream = Stream(dataset, collate_fn, sharded)
            return
        if sharded:
            raise OnwardError(
                "`sharded` is for iterable datasets. This dataset has indices, so the loader "
                "divides it among the ranks. Leave out `sharded`."
            )
        self._source = Source(dataset, collate_fn)
        self.samples = len(self._source)
        full_batches, rest = divmod(self.samples, batch_size)
        self.steps_per_epoch = full_batches + bool(rest and not drop_last)
        self.order = self._choose_order(dataset, order, weights)

    def _choose_order(
        self, dataset: Any, function: Callable[..., Any] | None, weights: Any
    ) -> orders.Order:
        if weights is not None:
            if function is not None:
                raise OnwardError("`order` and `weights` both choose the samples. Give only one.")
            function = orders.weighted(weights, self.samples, self._batch_size)
        if function is not None:
            return orders.custom(function, self.samples, self._batch_size)
        if isinstance(dataset, orders.Mix):
            return orders.mixed(dataset, self._batch_size)
        if isinstance(self._source.dataset, orders.Mix):
            raise OnwardError(
                "A subset of a `Mix` has no proportions. Take a subset of each dataset, and mix "
                "the subsets."
            )
        return orders.Epochs(self.samples, self._batch_size, self.steps_per_epoch, self._shuffle)

    @property
    def seed(self) -> int:
        """The loader's own seed, or else that of the open run, or else 0."""
        return self._seed if self._seed is not None else active_run.get().seed

    def use_workers(self, count: int) -> None:
        """Set the number of workers for the batches that are opened after this call."""
        self.num_workers = count

    def indices(self, position: int) -> Array:
        """The indices of the global batch at `position`, which counts on through the epochs."""
        return self.order(position, self.seed)

    @property
    def users_objects(self) -> list[Any]:
        """The objects whose code runs when a batch is read. Workers hold copies of them."""
        return self._source.users_objects if self.stream is None else [self.stream.dataset]

    def set_epoch(self, epoch: int) -> bool:
        """Tell the epoch to each dataset that has `set_epoch`. Return whether there is one."""
        inner = self._source.dataset
        datasets = (
            [part.dataset for part in orders.parts_of(inner)]
            if type(inner) is orders.Mix
            else [inner]
        )
        told = [dataset for dataset in datasets if hasattr(dataset, "set_epoch")]
        for dataset in told:
            dataset.set_epoch(epoch)
        return bool(told)

    def note_read(self, position: int) -> None:
        """The script is about to get the global batch at `position`, which is 0 or 1."""
        if self._seed is None and self._shuffle and isinstance(self.order, orders.Epochs):
            pairing.note_read(self._dataset, self.samples, self._batch_size, position)

    def read(self, jobs: Iterator[Job], pin: bool = False) -> Batches:
        """Yield each job's batch, or a `ShortBatch`. Without workers, this reseeds generators."""
        return batches(self._source.reader(seeding.Seeder(self.seed)), jobs, self.num_workers, pin)

    def gather(self, indices: Array) -> Any:
        """One batch of a dataset of arrays, read in this process."""
        return self._source.reader(seeding.Seeder(self.seed))((indices, ""))

    def plain_layout(self, micro_batch_size: int | None) -> "PlainLayout":
        """How a plain `for` loop over the loader cuts an epoch into this rank's batches."""
        # Ranks that shuffle are taken to be training, where DDP needs a last batch on each rank.
        tops_up = self._shuffle and world.world_size() > 1
        last_size = self._batch_size
        if not tops_up and isinstance(self.order, orders.Epochs):
            rest = self.samples - (self.steps_per_epoch - 1) * self._batch_size
            last_size = min(rest, self._batch_size)
        return PlainLayout(self._batch_size, micro_batch_size, self.steps_per_epoch, last_size)

    def plain_pass(
        self, layout: "PlainLayout", epoch: int, done: int
    ) -> contextlib.AbstractContextManager[Callable[[], Any]]:
        """Open an epoch after its first `done` batches. The result reads one batch a call."""
        jobs = layout.jobs(self.order, self.seed, epoch, done)
        return self._reading("plain", (epoch, done), (epoch + 1, 0), jobs)

    def cut_into(self, sizes: list[int]) -> None:
        """Make `each_sample_once` give batches of these sizes."""
        self._starts = [0, *itertools.accumulate(sizes)]

    def each_sample_once(
        self, name: str, size: int, pin: bool, equal_counts: bool
    ) -> Iterator[tuple[int, int, Any]]:
        """Read every sample once, in order, with the ranks taking batches in turn.

        Args:
            name: The name of the evaluation. It seeds the random draws in the dataset.
            size: The number of samples in a batch.
            pin: Whether workers put the batches in pinned memory.
            equal_counts: Whether all ranks must get the same number of batches. A rank that would
                have one fewer then gets batch 0 again, with a sample count of 0.

        Yields:
            For each of this rank's batches: its number, its count of samples, and the batch.
        """
        if self.stream is not None:
            if equal_counts:
                raise OnwardError(
                    "A sharded model needs to know the number of batches, and an iterable dataset "
                    "does not tell it. Use a dataset with a length."
                )
            yield from self.stream.each_sample_once(name, size, self.seed)
            return
        starts = self._starts or [*range(0, self.samples, size), self.samples]
        count, ranks = len(starts) - 1, world.world_size()
        numbers = range(world.rank(), -(-count // ranks) * ranks if equal_counts else count, ranks)

        def jobs() -> Iterator[Job]:
            for number in itertools.cycle(numbers):
                taken = number if number < count else 0
                yield np.arange(starts[taken], starts[taken + 1]), f"load/{name}/{number}"

        start = size, equal_counts  # Each pass ends where the next one starts.
        with self._reading(f"once/{name}", start, start, jobs(), pin) as read:
            for number in numbers:
                batch, taken = read(), starts[number + 1] - starts[number] if number < count else 0
                if type(batch) is ShortBatch:
                    batch, taken = batch.batch, min(taken, batch.samples)
                yield number, taken, batch

    @contextlib.contextmanager
    def _reading(
        self, use: str, start: Any, end: Any, jobs: Iterator[Job], pin: bool = False
    ) -> Iterator[Callable[[], Any]]:
        """Give a function that reads the next batch, for one pass from `start` to `end`.

        If the last pass for this `use` ended at `start`, its workers go on and `jobs` is not used.
        """
        context = self.seed, world.rank(), world.world_size()
        ended_at, opened, watch = self._open.pop(use, (None, None, None))
        if opened is None or ended_at != (context, start) or (watch and watch.has_changed()):
            opened = self.read(jobs, pin)
            watch = DatasetWatch(self.users_objects) if self.num_workers else None

        def read() -> Any:
            with seeding.generators_kept():
                return next(opened)

        try:
            yield read if self._source.may_draw and not self.num_workers else opened.__next__
        except BaseException:
            opened.close()
            raise
        self._open[use] = (context, end), opened, watch

    def close(self) -> None:
        """End the workers that were kept for a next pass."""
        while self._open:
            _, (_, opened, _) = self._open.popitem()
            opened.close()


class PlainLayout:
    """Which part of each global batch this rank yields in a plain `for` loop, and in what pieces.

    Attributes:
        per_step: The number of micro-batches that this rank makes of a full global batch.
        per_epoch: The number of micro-batches that this rank yields in an epoch.
    """

    def __init__(
        self, batch_size: int, micro_batch_size: int | None, steps: int, last_size: int
    ) -> None:
        """An epoch has `steps` global batches, and the last one has `last_size` samples."""
        rank, ranks = world.rank(), world.world_size()
        split.check_feeds_all_ranks(batch_size, ranks)
        largest_share = -(-batch_size // ranks)
        # The count is the same on each rank, since unequal counts would hang the script's own DDP.
        needed = -(-largest_share // (micro_batch_size or largest_share))
        self.per_step = min(needed, batch_size // ranks)

        def cuts(size: int) -> list[slice]:
            local = split.shard_range(size, rank, ranks)
            sizes = [n for n in split.even(len(local), self.per_step) if n]
            return split.slices(sizes, local.start)

        self._steps, self._cuts, self._last_cuts = steps, cuts(batch_size), cuts(last_size)
        self.per_epoch = steps and (steps - 1) * self.per_step + len(self._last_cuts)

    def jobs(self, order: orders.Order, seed: int, epoch: int, done: int) -> Iterator[Job]:
        """The jobs that follow the first `done` micro-batches of `epoch`, without end."""
        step, skip = divmod(done, self.per_step)
        for position in itertools.count(epoch * self._steps + step):
            indices = order(position, seed)
            is_last = (position + 1) % self._steps == 0
            for cut in (self._last_cuts if is_last else self._cuts)[skip:]:
                yield indices[cut], f"load/plain/{position}/{cut.start}"
            skip = 0
