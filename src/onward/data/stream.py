"""Iterable datasets: reading a step at a time, and going on from a saved position."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from onward import backends
from onward.data import split
from onward.data.fingerprint import fingerprint, same_data
from onward.data.source import Collate, batches
from onward.dist import collectives, world
from onward.dist.seeding import Seeder, generators_kept
from onward.errors import OnwardError


def _has_shuffle_buffer(source: Any) -> bool:
    """Hugging Face's streams leave that out of their state, and would lose the samples in it."""
    inner = [getattr(source, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(source, "ex_iterables", ())
    return type(source).__name__.startswith("BufferShuffled") or any(
        _has_shuffle_buffer(each) for each in inner if each is not None
    )


class Stream:
    def __init__(self, dataset: Any, collate_fn: Collate | None, sharded: bool) -> None:
        self.dataset, self.sharded = dataset, sharded
        self._collate_fn = collate_fn
        # As of the last step that was handed out. A run tracks it.
        self.position: dict[str, Any] = {"epoch": 0, "taken": 0, "steps": 0, "state": None}
        self._last: _Reader | None = None  # That of the last loop.

    def _reader(self, seed: int, epoch: int, name: str = "") -> "_Reader":
        collate = self._collate_fn or backends.current_tensors().collate
        # The same draws on all ranks, or a shuffle before the dataset's sharding would overlap.
        return _Reader(self.dataset, collate, Seeder(seed), name, epoch)

    def steps(
        self,
        steps: range,
        sizes: list[int],
        seed: int,
        workers: int,
        replayed: Callable[[int, int], None],
    ) -> Generator[Any, None, None]:
        """This rank's micro-batches, step after step. All ranks must take the first together."""
        own = split.shard_range(len(sizes), world.rank(), world.world_size())
        cuts = (
            split.slices(sizes[own.start : own.stop])
            if self.sharded
            else split.slices(sizes)[own.start : own.stop]
        )
        count = cuts[-1].stop if self.sharded else sum(sizes)
        # A reader in this process goes on. One in a worker had its own copy of the dataset.
        reader, replay = self._last or self._reader(seed, 0), 0
        if self.position["state"] is None:
            # From the very start, since an epoch may leave the dataset shuffled for the next.
            replay = self.position["steps"] - reader.steps
        elif reader.steps != self.position["steps"]:
            (reader := self._reader(seed, 0)).resume(self.position)
        self._last = reader
        reader.to_sketch = min(sizes) if self.sharded else count
        jobs = itertools.chain(
            itertools.repeat((count, []), replay),
            (
                (count, [(cut, f"load/{step}/{n}") for cut, n in zip(cuts, own, strict=True)])
                for step in steps
            ),
        )
        # One worker at most, so that the order does not depend on how a dataset splits among them.
        loaded = batches(reader.read, jobs, min(workers, 1))
        try:
            for number in range(replay):
                next(loaded)
                replayed(number + 1, replay)
            for micro_batches, position, sketch in loaded:
                if sketch is not None:
                    self._check_ranks(sketch)
                self.position.update(position)
                yield from micro_batches
        finally:
            loaded.close()

    def _check_ranks(self, sketch: list[Any]) -> None:
        sketches = collectives.gather(sketch)
        alike = [same_data(sketches[0], other) for other in sketches[1:]]
        if not self.sharded and not all(alike):
            raise OnwardError(
                "The ranks read different samples from this stream, and each would drop the "
                "others' shares. If it gives each rank its own samples, "
                "pass `sharded=True` to the Loader."
            )
        if self.sharded and alike and all(alike) and not same_data(sketch, fingerprint([])):
            raise OnwardError(
                "The Loader has `sharded=True`, but all ranks read the same samples. "
                "Leave that out."
            )

    def each_sample_once(self, name: str, size: int, seed: int) -> Iterator[tuple[int, int, Any]]:
        reader, rank, ranks = self._reader(seed, 0, name), world.rank(), world.world_size()
        for number in itertools.count():
            with generators_kept():
                if not (samples := reader.take(size)):
                    return
                if not self.sharded and number % ranks != rank:
                    continue
                batch = reader.collate(samples, f"load/{name}/{number}")
            yield number * ranks + rank if self.sharded else number, len(samples), batch

    def plain_pass(
        self, epoch: int, batch_size: int, most: int, whole_only: bool, seed: int
    ) -> Iterator[Any]:
        """This rank's share of each batch, in pieces of at `most` that many samples."""
        reader = self._reader(seed, epoch, "plain")
        own = split.shard_range(batch_size, world.rank(), world.world_size())
        count, first = (len(own), 0) if self.sharded else (batch_size, own.start)
        largest = -(-batch_size // world.world_size())  # All ranks must have equally many pieces.
        cuts = split.slices(split.even(len(own), -(-largest // most)), first)
        for number in itertools.count():
            with generators_kept():
                samples = reader.take(count)
                if len(samples) < (count if whole_only else 1):
                    return
                pieces = [
                    reader.collate(
                        samples[cut], f"load/plain/{epoch}/{number}/{own.start}/{cut.start}"
                    )
                    for cut in cuts
                    if samples[cut]
                ]
            yield from pieces


class _Reader:
    """Reads in this process or in a worker. Randomness is seeded by the place in the stream."""

    def __init__(
        self, dataset: Any, collate: Collate, seeder: Seeder, key: str, epoch: int
    ) -> None:
        self._dataset, self._collate, self._seeder, self._key = dataset, collate, seeder, key
        self._epoch, self._taken = epoch, 0
        self.steps = 0
        self._stateful = hasattr(dataset, "state_dict") and not _has_shuffle_buffer(dataset)
        self._state: Any = None
        self._samples: Iterator[Any] | None = None
        self.to_sketch = 0  # How many of the next samples to compare with other ranks'.

    def resume(self, position: dict[str, Any]) -> None:
        self._epoch, self._taken, self.steps = (position[k] for k in ("epoch", "taken", "steps"))
        self._state = copy.deepcopy(position["state"])

    def take(self, count: int) -> list[Any]:
        """Fewer than `count` at the end of the epoch."""
        self._seeder(f"stream/{self._key}/{self._epoch}/{self._taken}")
        if self._samples is None:
            for backend in backends.imported():  # Or the dataset might read otherwise in a worker.
                backend.data.hide_worker()
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(self._epoch)
            if self._state is not None:
                self._dataset.load_state_dict(self._state)
            self._samples, self._state = iter(self._dataset), None
        samples = list(itertools.islice(self._samples, count))
        self._taken += len(samples)
        return samples

    def collate(self, samples: list[Any], moment: str) -> Any:
        self._seeder(moment)
        return self._collate(samples)

    def read(self, job: tuple[int, list[tuple[slice, str]]]) -> Any:
        """A step's micro-batches and the position after it. A short step is topped up."""
        count, cuts = job
        samples = self.take(count)
        while len(samples) < count:
            if not self._taken:
                raise OnwardError(f"The dataset gave no samples in epoch {self._epoch}.")
            self._epoch, self._taken, self._samples = self._epoch + 1, 0, None
            samples += self.take(count - len(samples))
        self.steps += 1
        if not cuts:
            return None
        state = copy.deepcopy(self._dataset.state_dict()) if self._stateful else None
        sketch = fingerprint(samples[: self.to_sketch]) if self.to_sketch else None
        self.to_sketch = 0
        position = {"epoch": self._epoch, "taken": self._taken, "steps": self.steps, "state": state}
        return [self.collate(samples[cut], moment) for cut, moment in cuts], position, sketch
