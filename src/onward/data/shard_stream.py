"""`ShardStream`: the internal side of a `Loader` over `Shards`, or over a `Mix` that has some."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onward import backends
from onward.data import orders, own_generators, split
from onward.data.mix import Part, parts_of
from onward.data.shards.chunks import Bad, Recipe
from onward.data.shards.dataset import recipe_of
from onward.data.shards.ledger import Position
from onward.data.shards.reader import AtEnd, ShardReader, first_position, log_skip
from onward.data.shards.workers import Workers
from onward.data.source import Collate, EvaluatedBatch, batches, read_seeded
from onward.data.timeline import Segment, Timeline
from onward.dist import mesh
from onward.dist.seeding import Seeder, generators_kept
from onward.errors import OnwardError

_BATCHES_AT_ONCE = 64  # Over all ranks, in an evaluation whose batches must not depend on those.


class ShardStream:
    """It has no position. A run keeps that, and so does a plain loop.

    Attributes:
        recipes: One for each `Shards` among the `parts`.
    """

    def __init__(self, dataset: Any, collate_fn: Collate | None, shuffle: bool) -> None:
        self.dataset, self.parts, self.shuffle = dataset, parts_of(dataset), shuffle
        self.recipes = [recipe_of(part.dataset) for part in self.parts if part.is_shards]
        self._collate_fn = collate_fn

    @property
    def users_objects(self) -> list[Any]:
        indexed = [part.dataset for part in self.parts if not part.is_shards]
        return [*indexed, *(recipe.transform for recipe in self.recipes), self._collate_fn]

    def collator(self, seed: int) -> Callable[[tuple[list[Any], str]], Any]:
        """A function from some samples and the name of a moment to their batch."""
        if self._collate_fn is None:
            ops = backends.current_tensors()
            is_all_rows = (
                len(self.recipes) == len(self.parts) and len({x.pack for x in self.recipes}) == 1
            )
            if is_all_rows and self.recipes[0].pack:  # The framework would convert each row.
                return lambda job: ops.from_numpy(np.stack(job[0]))
            return lambda job: ops.collate(job[0])
        generators = own_generators.generators_in([self._collate_fn])
        return functools.partial(read_seeded, self._collate_fn, Seeder(seed), generators)

    def each_sample_once(
        self, name: str, size: int, seed: int, workers: int, *, equal_counts: bool, exact: bool
    ) -> Iterator[EvaluatedBatch]:
        """Yield this rank's batches of one pass, as `BatchReader.each_sample_once` does."""
        if len(self.parts) > 1:
            raise OnwardError(
                f"The data of `{name}` is a `Mix` with `Shards` in it, which has no end. Evaluate "
                "each of its datasets under a name of its own."
            )
        [recipe], ranks, collate = self.recipes, mesh.data_size(), self.collator(seed)
        count = _BATCHES_AT_ONCE if exact else ranks
        owners, own = owners_of([size] * count), split.shard_range(count, mesh.data_rank(), ranks)
        of = first_position(recipe, seed, shuffle=False).of._replace(in_order=True)
        batch, total = None, 0
        with contextlib.closing(Workers([recipe], workers)) as pool:
            reader = ShardReader(recipe, Position(of), of, pool, 0, log_skip)
            for first in itertools.count(0, count):
                with generators_kept():
                    samples, empty = reader.take(owners, AtEnd.STOP)
                total += len(owners) - len(empty)
                for n in own if len(empty) < len(owners) else ():
                    slots = [s for s in range(n * size, (n + 1) * size) if s in samples]
                    taken = [samples[slot] for slot in slots]
                    if taken:
                        with generators_kept():
                            batch = collate((taken, f"load/{name}/{first + n}"))
                    if taken or (equal_counts and batch is not None):
                        yield EvaluatedBatch(
                            first + n, len(taken), batch, [reader.places[s] for s in slots]
                        )
                    elif equal_counts:
                        raise OnwardError(_TOO_FEW.format(name=name, need="a batch for each rank"))
                if empty:
                    break
        if not total:
            raise OnwardError(_TOO_FEW.format(name=name, need="one row"))


_TOO_FEW = "The files of `{name}` do not fill {need}. Use a smaller batch or `pack`, or more data."


def owners_of(sizes: list[int]) -> list[int]:
    """The rank of each sample, in a step with micro-batches of these sizes."""
    shares = split.slices(split.even(len(sizes), mesh.data_size()))
    return [rank for rank, share in enumerate(shares) for _ in range(sum(sizes[share]))]


class StepReader:
    """Reads a stream's steps in order, until it is closed. All ranks must call `take` together."""

    def __init__(
        self,
        stream: ShardStream,
        starts: Sequence[tuple[Recipe, Position]],
        timeline: Timeline,
        owners_in: Callable[[int], list[int]],
        steps: range,
        seed: int,
        workers: int,
        on_skip: Callable[[Bad], None] = log_skip,
        solo_steps: int = 0,
    ) -> None:
        """`owners_in(step)` gives the rank of each of a step's samples."""
        self._parts, self._timeline, self._owners_in = stream.parts, timeline, owners_in
        self._workers = Workers([recipe for recipe, _ in starts], workers)
        self._readers = [
            ShardReader(
                recipe,
                position,
                first_position(recipe, seed + number, stream.shuffle).of,
                self._workers,
                number,
                on_skip,
                solo_steps=solo_steps,
            )
            for number, (recipe, position) in enumerate(starts)
        ]
        self._error: BaseException | None = None
        self._indexed = None
        if len(starts) < len(self._parts):
            generators = own_generators.generators_in([part.dataset for part in self._parts])
            read = functools.partial(_read_indexed, self._parts, Seeder(seed), generators)
            rank = mesh.data_rank()
            jobs = (_own_indices(timeline.segment(n), n, seed, owners_in(n), rank) for n in steps)
            self._indexed = batches(read, jobs, workers)

    @property
    def positions(self) -> tuple[Position, ...]:
        return tuple(reader.position for reader in self._readers)

    def take(self, step: int, at_end: AtEnd = AtEnd.GO_ON) -> tuple[dict[int, Any], int]:
        """Return this rank's samples by their slots, and how many slots of all ranks are empty."""
        if self._error is not None:
            raise self._error
        try:
            samples = dict(next(self._indexed)) if self._indexed else {}
            taken, empty = self._from_shards(self._timeline.segment(step), step, step, at_end)
            return samples | taken if samples else taken, empty
        except BaseException as error:
            self._error = error
            raise

    def skip(self, step: int, count: int, on_progress: Callable[[], None]) -> None:
        """Pass over so many steps' worth of each `Shards`. The timeline moves the other sources."""
        segment = self._timeline.before_skipping(step)
        for skipped in range(step, step + count):
            self._from_shards(segment, skipped, step, AtEnd.GO_ON)
            on_progress()

    def _from_shards(
        self, segment: Segment, step: int, cut_like: int, at_end: AtEnd
    ) -> tuple[dict[int, Any], int]:
        owners, readers = self._owners_in(cut_like), iter(self._readers)
        if len(self._parts) == 1:
            samples, empty = self._readers[0].take(owners, at_end)
            return samples, len(empty)
        samples = {}
        for part, slots in zip(self._parts, _slots_by_source(segment, step), strict=True):
            if part.is_shards and (reader := next(readers)) and slots:
                taken, _ = reader.take([owners[slot] for slot in slots], AtEnd.GO_ON)
                samples.update((slots[number], sample) for number, sample in taken.items())
        return samples, 0

    def close(self) -> None:
        self._workers.close()
        if self._indexed is not None:
            self._indexed.close()


def _slots_by_source(segment: Segment, step: int) -> list[list[int]]:
    """A source's slots are spread evenly, so that each rank has its own part of its lanes."""
    counts = segment.counts_at(step)
    places = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    slots = places.argsort(kind="stable").argsort().tolist()
    return [slots[cut] for cut in split.slices(counts)]


def _own_indices(
    segment: Segment, step: int, seed: int, owners: list[int], rank: int
) -> list[tuple[int, int, int, str]]:
    """The slot, the source, the row and the moment of each of a rank's samples with an index."""
    chosen = zip(
        _slots_by_source(segment, step), orders.indices_by_source(segment, seed, step), strict=True
    )
    return [
        (slot, source, index - sum(segment.lengths[1 : source + 1]), f"load/{step}/slot/{slot}")
        for source, (slots, indices) in enumerate(chosen)
        for slot, index in zip(slots, indices.tolist(), strict=True)
        if index >= 0 and owners[slot] == rank
    ]


def _read_indexed(
    parts: list[Part], seeder: Seeder, generators: list[Any], job: list[tuple[int, int, int, str]]
) -> list[tuple[int, Any]]:
    """Each sample is seeded for its slot, so that its draws do not depend on the ranks."""
    return [
        (slot, read_seeded(parts[source].samples, seeder, generators, (np.array([row]), moment))[0])
        for slot, source, row, moment in job
    ]
