"""`Loader`: batches whose content is a function of a seed and a position."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from onward import active_run
from onward.backends.protocol import Array
from onward.data import orders, split
from onward.data.source import Collate, Job, Source, batches
from onward.data.stream import Stream, is_stream
from onward.dist import seeding, world
from onward.errors import OnwardError


class NoLengthError(OnwardError, TypeError):
    """A TypeError too, which is what `list` and progress bars expect."""


def _count(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise OnwardError(f"`{name}` is {value!r}. It must be a whole number, {least} or more.")


class Loader:
    """Batches of a dataset, in an order that depends only on the seed and the epoch.

    `batch_size` is global: the ranks share each batch. A dataset is anything with `__len__` and
    `__getitem__`, or an array, or a tuple or dict of arrays. Without `seed`, a loader takes the
    open run's, or else 0. In place of shuffling, `weights` draws samples with replacement, and
    `order(step)` or `order(step, rng)` gives each step's indices.

    An iterable dataset is read in its own order. Each rank reads all of it and keeps its share,
    unless `sharded` says that the dataset already gives each rank samples of its own.

    Iterating gives this rank's share of one epoch, and the next pass is the next epoch. Random
    draws in the dataset do not depend on workers, and leave the caller's generators as they were.

    Examples:
        >>> loader = Loader(range(5), 2, shuffle=False, collate_fn=list)
        >>> len(loader), list(loader)
        (3, [[0, 1], [2, 3], [4]])
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        order: Callable[..., Any] | None = None,
        weights: Any = None,
        sharded: bool = False,
    ) -> None:
        self.dataset = dataset
        self.batch_size = _count("batch_size", batch_size, 1)
        self.micro_batch_size = micro_batch_size and _count("micro_batch_size", micro_batch_size, 1)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.num_workers = _count("num_workers", num_workers, 0)
        self._seed = seed if seed is None else _count("seed", seed, 0)
        self.stream: Stream | None = None
        if is_stream(dataset):
            if order is not None or weights is not None:
                raise OnwardError("`order` and `weights` need a dataset that has indices.")
            self.stream, self.samples = Stream(dataset, collate_fn, sharded), 0
        else:
            if sharded:
                raise OnwardError(
                    "`sharded` is for iterable datasets. The loader shares out this one."
                )
            self._source = Source(dataset, collate_fn)
            self.samples = len(self._source)
            self.order = self._choose_order(order, weights)
        self.epoch = 0  # Of the pass in progress, or else of the next.
        self._done = 0  # Batches of that epoch handed out.
        self._continues = True
        # Open for as long as the loader lives, so that workers read ahead across its passes.
        self._open: dict[str, tuple[Any, Generator[Any, None, None]]] = {}

    def _choose_order(self, function: Callable[..., Any] | None, weights: Any) -> orders.Order:
        if weights is not None:
            if function is not None:
                raise OnwardError("`order` and `weights` both choose the samples. Give one.")
            function = orders.weighted(weights, self.samples, self.batch_size)
        if function is not None:
            return orders.custom(function, self.samples, self.batch_size)
        if isinstance(self.dataset, orders.Mix):
            return self.dataset.order(self.batch_size)
        if isinstance(self._source.dataset, orders.Mix):
            raise OnwardError("A subset of a `Mix` has no proportions. Mix subsets instead.")
        return orders.Epochs(self.samples, self.batch_size, len(self), self.shuffle)

    @property
    def seed(self) -> int:
        return self._seed if self._seed is not None else active_run.get().seed

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        if self.stream is not None:
            raise NoLengthError("An iterable dataset has no epochs to count. Use `steps=`.")
        whole, rest = divmod(self.samples, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def indices(self, position: int) -> Array:
        """The samples of the full batch at `position`, which counts on through the epochs."""
        return self.order(position, self.seed)

    def read(self, jobs: Iterator[Job], pin: bool = False) -> Generator[Any, None, None]:
        """The batch of each job. Without workers this reseeds the global generators."""
        return batches(self._source.reader(seeding.Seeder(self.seed)), jobs, self.num_workers, pin)

    def __iter__(self) -> Iterator[Any]:
        if not self._continues:
            self.epoch, self._done = self.epoch + 1, 0
        self._continues = False
        if hasattr(self.dataset, "set_epoch"):  # Workers would keep their copy of the last epoch's.
            self.close()
        if self.stream is not None:
            whole_only = self.drop_last or world.is_distributed()  # Unequal counts would hang.
            most = self.micro_batch_size or self.batch_size
            return self.stream.plain(self.epoch, self.batch_size, most, whole_only, self.seed)
        return self._pass(self.epoch, self._done)

    def _pass(self, epoch: int, done: int) -> Iterator[Any]:
        shares = _Shares(self)
        count = shares.count
        with self._reading(
            "plain", (epoch, done), (epoch + 1, 0), shares.jobs(epoch, done)
        ) as read:
            for self._done in range(done + 1, count + 1):
                yield read()
        if self.epoch == epoch:
            self.epoch, self._done, self._continues = epoch + 1, 0, True

    def once(self, name: str, size: int, pin: bool, level: bool) -> Iterator[tuple[int, int, Any]]:
        """This rank's part of every sample once, in order: each batch's number, size and content.

        With `level`, a rank that has a batch fewer gets batch 0 again, with a size of 0.
        """
        if self.stream is not None:
            if level:
                raise OnwardError(
                    "A sharded model needs to know the number of batches. "
                    "Use a dataset with a length."
                )
            yield from self.stream.once(name, size, self.seed)
            return
        samples, ranks = self.samples, world.world_size()
        count = -(-samples // size)
        numbers = range(world.rank(), -(-count // ranks) * ranks if level else count, ranks)

        def jobs() -> Iterator[Job]:
            for number in itertools.cycle(numbers):
                first = number * size if number < count else 0
                yield np.arange(first, min(first + size, samples)), f"load/{name}/{number}"

        with self._reading(f"once/{name}", (size, level), (size, level), jobs(), pin) as read:
            for number in numbers:
                yield number, max(0, min(size, samples - number * size)), read()

    @contextlib.contextmanager
    def _reading(
        self, use: str, start: Any, end: Any, jobs: Iterator[Job], pin: bool = False
    ) -> Iterator[Callable[[], Any]]:
        """Go on with the batches that a finished pass left at `start`, or else open new ones."""
        context = self.seed, world.rank(), world.world_size()
        left_at, stream = self._open.pop(use, (None, None))
        if stream is None or left_at != (context, start):
            stream = self.read(jobs, pin)

        def read() -> Any:
            with seeding.generators_kept():
                return next(stream)

        try:
            yield stream.__next__ if self._source.gathers or self.num_workers else read
        except BaseException:
            stream.close()
            raise
        self._open[use] = (context, end), stream

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A position loaded within that epoch is kept."""
        if not (self._continues and epoch == self.epoch):
            self.epoch, self._done, self._continues = _count("epoch", epoch, 0), 0, True

    def _shape(self) -> dict[str, Any]:
        names = ("samples", "batch_size", "drop_last", "shuffle", "seed")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that plain iteration handed out. It is tiny."""
        if self.stream is not None:
            raise OnwardError(
                "A stream's position is saved by `run.steps`, or by its own `state_dict`."
            )
        shares = _Shares(self)
        finished = self._done >= shares.count > 0
        epoch, done = (self.epoch + 1, 0) if finished else (self.epoch, self._done)
        step, piece = divmod(done, shares.pieces)
        return {**self._shape(), "epoch": epoch, "step": step, "micro_batch": piece}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass gives the rest of that epoch, on any number of ranks."""
        for name, value in self._shape().items():
            if state[name] != value:
                raise OnwardError(
                    f"This position was saved with {name}={state[name]}, and the loader has "
                    f"{name}={value}, so its batches differ. Use the saved value, or start anew."
                )
        self.epoch, self._continues = state["epoch"], True
        self._done = state["step"] * _Shares(self).pieces + state["micro_batch"]

    def close(self) -> None:
        """End the workers now, and not when the loader is collected. A new pass starts others."""
        while self._open:
            self._open.popitem()[1][1].close()


class _Shares:
    """This rank's batches in plain iteration. It holds no reference to the loader."""

    def __init__(self, loader: Loader) -> None:
        rank, ranks = world.rank(), world.world_size()
        split.micro_batch_sizes(loader.batch_size, None, ranks, None)
        self.order, self._seed, self._steps = loader.order, loader.seed, len(loader)
        largest = -(-loader.batch_size // ranks)
        # As many on each rank, since unequal counts would hang the user's own DDP.
        self.pieces = -(-largest // (loader.micro_batch_size or largest))
        self.pieces = min(self.pieces, loader.batch_size // ranks)

        def cuts(size: int) -> list[slice]:
            own = split.shard_range(size, rank, ranks)
            return split.slices([n for n in split.even(len(own), self.pieces) if n], own.start)

        short = loader.samples - (self._steps - 1) * loader.batch_size
        tops_up = (loader.shuffle and ranks > 1) or not isinstance(self.order, orders.Epochs)
        self._cuts = cuts(loader.batch_size)
        self._last_cuts = self._cuts if tops_up else cuts(min(short, loader.batch_size))
        self.count = self._steps and (self._steps - 1) * self.pieces + len(self._last_cuts)

    def jobs(self, epoch: int, done: int) -> Iterator[Job]:
        step, skip = divmod(done, self.pieces)
        for position in itertools.count(epoch * self._steps + step):
            indices = self.order(position, self._seed)
            last = (position + 1) % self._steps == 0
            for cut in (self._last_cuts if last else self._cuts)[skip:]:
                yield indices[cut], f"load/plain/{position}/{cut.start}"
            skip = 0
