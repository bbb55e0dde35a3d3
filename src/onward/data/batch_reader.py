"""`BatchReader`: the internal side of a `Loader`, which chooses samples and reads batches."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from onward import active_run
from onward.backends.protocol import Array
from onward.data import orders, pairing
from onward.data.changes import DatasetWatch
from onward.data.mix import Mix, holds_shards, mixture_of, parts_of
from onward.data.shard_stream import ShardStream
from onward.data.source import Collate, EvaluatedBatch, Job, ShortBatch, Source, batches, is_stream
from onward.data.stream import Stream
from onward.data.timeline import Rules
from onward.dist import mesh, seeding
from onward.errors import OnwardError

Batches = Generator[Any]


def _no_weights(step: int) -> tuple[()]:
    return ()


class BatchReader:
    """Reads the batches of one loader, for a run's steps, an evaluation or a plain `for` loop.

    The reader does not refer to its loader, and the generators that it keeps open do not refer to
    the reader. With no reference cycle, dropping the loader ends its workers at once.

    Attributes:
        stream: What reads an iterable dataset or `Shards`. None if the dataset has indices.
        samples: The length of the dataset, or 0 for a stream.
        rules: The batch size and the weights of each step.
        has_own_order: Whether a function of the user's chooses the indices, and their number.
        order: Chooses each step's indices. A stream has no such attribute.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | Callable[[int], int],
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
        self.shuffle, self._seed, self.has_own_order = shuffle, seed, order is not None
        self.num_workers, self._dataset = num_workers, dataset
        # For each use, where its last pass ended and the batches that follow. They stay open, so
        # that workers read ahead into the next pass, unless the script changes the dataset.
        self._open: dict[str, tuple[Any, Batches, DatasetWatch | None]] = {}
        self.stream: Stream | ShardStream | None = None
        self.samples = 0
        self._starts: list[int] | None = None  # Of an evaluation's batches, if their sizes vary.
        if holds_shards(dataset):
            self.stream = ShardStream(dataset, collate_fn, shuffle)
        elif is_stream(dataset):
            self.stream = Stream(dataset, collate_fn, sharded)
        if sharded and not isinstance(self.stream, Stream):
            raise OnwardError(
                "`sharded` is for iterable datasets. The loader divides this dataset among the "
                "ranks itself. Leave out `sharded`."
            )
        if self.stream is None:
            self._source = Source(dataset, collate_fn)
            self.samples = len(self._source)
            self.order = self._choose_order(dataset, order, weights)
        elif order is not None or weights is not None:
            raise OnwardError(
                "`order` and `weights` need a dataset that has indices, but this one is "
                "iterable. Leave them out, or give the dataset `__len__` and `__getitem__`."
            )
        mixture = mixture_of(dataset) if isinstance(dataset, Mix) else None
        self.rules = Rules(
            batch_size,
            mixture.weights if mixture else _no_weights,
            (self.samples, *(part.length for part in (mixture.parts if mixture else ()))),
            drop_last,
            vary=callable(batch_size) or bool(mixture and mixture.varies),
        )

    def _choose_order(
        self, dataset: Any, function: Callable[..., Any] | None, weights: Any
    ) -> orders.Order:
        if weights is not None:
            if function is not None:
                raise OnwardError("`order` and `weights` both choose the samples. Give only one.")
            return orders.weighted(weights, self.samples)
        if function is not None:
            return orders.Custom(function, self.samples)
        if isinstance(dataset, Mix):
            return orders.mixed
        if isinstance(self._source.dataset, Mix):
            raise OnwardError(
                "A subset of a `Mix` has no proportions. Take a subset of each dataset, and mix "
                "the subsets."
            )
        return orders.Epochs(self.shuffle)

    @property
    def seed(self) -> int:
        """The loader's own seed, or else that of the open run, or else 0."""
        return self._seed if self._seed is not None else active_run.get().seed

    def use_workers(self, count: int) -> None:
        """Set the number of workers for the batches that are opened after this call."""
        self.num_workers = count

    @property
    def users_objects(self) -> list[Any]:
        """The objects whose code runs when a batch is read. Workers hold copies of them."""
        return self._source.users_objects if self.stream is None else self.stream.users_objects

    def set_epoch(self, epoch: int) -> bool:
        """Tell the epoch to each dataset that has `set_epoch`. Return whether there is one."""
        datasets = [part.dataset for part in parts_of(self._source.dataset)]
        told = [dataset for dataset in datasets if hasattr(dataset, "set_epoch")]
        for dataset in told:
            dataset.set_epoch(epoch)
        return bool(told)

    def note_read(self, position: int) -> None:
        """The script is about to get the global batch at `position`, which is 0 or 1."""
        if self._seed is None and self.shuffle and isinstance(self.order, orders.Epochs):
            pairing.note_read(self._dataset, self.samples, self.rules.size(0), position)

    def read(self, jobs: Iterator[Job], pin: bool = False) -> Batches:
        """Yield each job's batch, or a `ShortBatch`. Without workers, this reseeds generators."""
        return batches(self._source.reader(seeding.Seeder(self.seed)), jobs, self.num_workers, pin)

    def gather(self, indices: Array) -> Any:
        """One batch of a dataset of arrays, read in this process."""
        return self._source.reader(seeding.Seeder(self.seed))((indices, ""))

    def cut_into(self, sizes: list[int]) -> None:
        """Make `each_sample_once` give batches of these sizes."""
        self._starts = [0, *itertools.accumulate(sizes)]

    def each_sample_once(
        self, name: str, size: int, pin: bool, *, equal_counts: bool, exact: bool
    ) -> Iterator[EvaluatedBatch]:
        """Read every sample once, in order, with the ranks taking batches in turn.

        Args:
            name: The name of the evaluation. It seeds the random draws in the dataset.
            size: The number of samples in a batch.
            pin: Whether workers put the batches in pinned memory.
            equal_counts: Whether all ranks must get the same number of batches. A rank that would
                have one fewer then gets batch 0 again, with a sample count of 0.
            exact: Whether the batches must not depend on the number of ranks.

        Yields:
            This rank's batches.
        """
        if isinstance(self.stream, ShardStream):
            yield from self.stream.each_sample_once(
                name, size, self.seed, self.num_workers, equal_counts=equal_counts, exact=exact
            )
            return
        if self.stream is not None:
            if equal_counts:
                raise OnwardError(
                    "A sharded model needs to know the number of batches, and an iterable dataset "
                    "does not tell it. Use a dataset with a length."
                )
            yield from self.stream.each_sample_once(name, size, self.seed)
            return
        starts = self._starts or [*range(0, self.samples, size), self.samples]
        count, ranks = len(starts) - 1, mesh.data_size()
        numbers = range(
            mesh.data_rank(), -(-count // ranks) * ranks if equal_counts else count, ranks
        )

        def jobs() -> Iterator[Job]:
            for number in itertools.cycle(numbers):
                taken = number if number < count else 0
                yield np.arange(starts[taken], starts[taken + 1]), f"load/{name}/{number}"

        start = size, equal_counts  # Each pass ends where the next one starts.
        with self.reading(f"once/{name}", start, start, lambda: self.read(jobs(), pin)) as read:
            for number in numbers:
                batch, taken = read(), starts[number + 1] - starts[number] if number < count else 0
                if type(batch) is ShortBatch:
                    batch, taken = batch.batch, min(taken, batch.samples)
                yield EvaluatedBatch(number, taken, batch)

    @contextlib.contextmanager
    def reading(
        self, use: str, start: Any, end: Any, begin: Callable[[], Batches]
    ) -> Iterator[Callable[[], Any]]:
        """Give a function that reads the next batch, for one pass from `start` to `end`.

        If the last pass for this `use` ended at `start`, its workers go on in place of `begin`.
        """
        context = self.seed, mesh.data_rank(), mesh.data_size()
        ended_at, opened, watch = self._open.pop(use, (None, None, None))
        if opened is None or ended_at != (context, start) or (watch and watch.has_changed()):
            opened = begin()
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
