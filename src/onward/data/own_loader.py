"""Reading the batches of a script's own `DataLoader`, from any batch on."""

import copy
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from onward import backends
from onward.backends.protocol import Backend, LoaderParts
from onward.data import own_generators
from onward.data.source import Source, batches, is_iterable_dataset, read_seeded, samples_of
from onward.data.stream import has_own_position
from onward.dist import signals
from onward.dist.seeding import Seeder, generators_kept

_MOST_INDICES = 1 << 22  # That are listed at a time, since a sampler may have no end.


def own_loader(loader: Any) -> "OwnLoader | None":
    """None if `loader` is no framework's `DataLoader`."""
    for backend in backends.imported():
        if parts := backend.data.parts_of(loader):
            return OwnLoader(loader, parts, backend)
    return None


class OwnLoader:
    """It refers to the loader's parts as they are now, so make it anew for each pass."""

    def __init__(self, loader: Any, parts: LoaderParts, backend: Backend) -> None:
        self.loader, self.parts, self._backend = loader, parts, backend
        self.is_stream = is_iterable_dataset(parts.dataset)

    def length(self) -> int | None:
        """The number of batches, if the loader claims to know it."""
        try:
            return len(self.loader)
        except (TypeError, ValueError, NotImplementedError):
            return None

    def listing(self, seeder: Seeder, moment: str) -> "Listing":
        """Ask the sampler for a pass, with the draws that the loader itself would make now."""
        sampler = iter(self.parts.sampler)
        self._backend.data.begin_pass(self.loader)
        is_frameworks = type(self.parts.sampler).__module__.startswith(("torch.", "paddle."))
        return Listing(sampler if is_frameworks else map(_own_copy, sampler), seeder, moment)

    def read(self, jobs: Iterator[tuple[Any, str]], seeder: Seeder) -> Generator[Any]:
        """Yield the batch of each job: what the sampler gave, and the moment that seeds it."""
        parts, source, collate = self.parts, None, self.parts.collate
        if parts.has_default_collate and parts.is_batched:
            source, collate = self._source_of_arrays(), self._backend.tensors.collate
        if source is not None:  # Gathering rows is quicker than any worker.
            gather = source.reader(seeder)
            return (list(gather((np.array(rows, np.int64), ""))) for rows, _ in jobs)
        generators = own_generators.generators_in([parts.dataset, parts.collate])
        fetch = functools.partial(_fetch, parts.dataset, collate, parts.is_batched)
        read = functools.partial(read_seeded, fetch, seeder, generators)
        return batches(read, jobs, parts.workers, like=self.loader)

    def _source_of_arrays(self) -> Source | None:
        data, inner = self._backend.data, self.parts.dataset
        while subset := data.subset(inner):
            inner = subset[0]
        columns = data.columns(inner) or ()
        is_plain = columns and all(map(self._backend.tensors.is_tensor, columns))
        return Source(self.parts.dataset, None) if is_plain else None

    def stream(self, seeder: Seeder, moment: str, done: int, state: Any) -> Generator[Any]:
        """Yield an iterable dataset's batches after the first `done`, each with its state.

        That state is None unless the dataset can go on from it. If `state` is one such, the earlier
        batches are not read.
        """
        if self.parts.workers:
            return self._stream_in_workers(seeder, moment, done)
        return self._stream_here(seeder, moment, done, state)

    def _stream_here(self, seeder: Seeder, moment: str, done: int, state: Any) -> Generator[Any]:
        parts, samples = self.parts, None
        generators = own_generators.generators_in([parts.collate])
        has_state = has_own_position(parts.dataset)
        if state is not None:
            parts.dataset.load_state_dict(state)
        for number in itertools.count(0 if state is None else done):
            seeder(f"{moment}/{number}")
            samples = samples or iter(parts.dataset)
            taken = list(itertools.islice(samples, size := parts.batch_size or 1))
            if len(taken) < (size if parts.drop_last else 1):
                return
            if number >= done:
                job = taken if parts.is_batched else taken[0], f"{moment}/{number}/collate"
                batch = read_seeded(parts.collate, seeder, generators, job)
                yield batch, copy.deepcopy(parts.dataset.state_dict()) if has_state else None

    def _stream_in_workers(self, seeder: Seeder, moment: str, done: int) -> Generator[Any]:
        """The dataset shares its samples out among the workers, so the framework must run them."""
        seeder(moment)
        with signals.blocked_for_workers():
            setup = functools.partial(_set_up_worker, os.getpid(), seeder, moment)
            loaded, close = self._backend.data.iterate(self.loader, setup)
        try:
            yield from ((batch, None) for batch in itertools.islice(loaded, done, None))
        finally:
            close()


def _own_copy(rows: Any) -> Any:
    """A batch sampler may clear its list and fill it again."""
    return rows.copy() if type(rows) is list else rows


def _set_up_worker(parent: int, seeder: Seeder, moment: str, number: int) -> None:
    signals.exit_with_parent(parent, number)
    seeder(f"{moment}/worker/{number}")


def _fetch(dataset: Any, collate: Callable[[Any], Any], is_batched: bool, rows: Any) -> Any:
    return collate(samples_of(dataset, rows) if is_batched else dataset[rows])


class Listing:
    """What a sampler gives in one pass. An ordinary epoch is listed whole, when this is made.

    Attributes:
        batches: What has been listed so far. Items that are long past are replaced with None.
        is_whole: Whether the sampler has ended.
    """

    def __init__(self, sampler: Iterator[Any], seeder: Seeder, moment: str) -> None:
        self.batches: list[Any] = []
        self.is_whole = False
        self._sampler, self._seeder, self._moment = sampler, seeder, moment
        self._parts = [0]  # Where each of the last listings began.
        self._list_more()

    def _list_more(self) -> None:
        room = _MOST_INDICES
        for rows in self._sampler:
            self.batches.append(rows)
            if (room := room - (len(rows) if type(rows) is list else 16)) <= 0:
                return
        self.is_whole = True

    def has(self, number: int) -> bool:
        while number >= len(self.batches) and not self.is_whole:
            self._parts.append(len(self.batches))
            if len(self._parts) > 2:
                first, end = self._parts.pop(0), self._parts[0]
                self.batches[first:end] = [None] * (end - first)
            with generators_kept():
                self._seeder(f"{self._moment}/{len(self.batches)}")
                self._list_more()
        return number < len(self.batches)
