"""Turning indices into a batch, in this process or in worker processes."""

import copy
import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onward import active_run, backends
from onward.backends.protocol import Array
from onward.data import own_generators
from onward.dist import signals
from onward.dist.seeding import Seeder
from onward.errors import OnwardError

Collate = Callable[[list[Any]], Any]
# A batch to read: its indices, and the name of the moment that seeds the dataset's random draws.
Job = tuple[Array, str]


class NoLengthError(OnwardError, TypeError):
    """A stream has no length. It is also a TypeError, which `list` and progress bars expect."""


class ShortBatch(NamedTuple):
    """A batch from which `collate_fn` had to drop unreadable samples."""

    batch: Any
    samples: int  # How many were readable.


class EvaluatedBatch(NamedTuple):
    number: int
    samples: int
    batch: Any
    # If the batches are not in the dataset's order: a key for each sample, which sorts them so.
    places: list[tuple[int, int]] | None = None


def is_iterable_dataset(dataset: Any) -> bool:
    """Whether it derives from a framework's `IterableDataset`."""
    return any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)


def is_stream(dataset: Any) -> bool:
    """Whether the dataset is iterated, and not indexed. Raises if it is no dataset at all."""
    iterable = is_iterable_dataset(dataset)
    if not iterable and hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return False
    one_shot = isinstance(dataset, Iterator) and not hasattr(dataset, "state_dict")
    if not hasattr(dataset, "__iter__") or one_shot:
        raise OnwardError(
            f"A {type(dataset).__name__} is not a dataset. A dataset has `__len__` and "
            "`__getitem__`, or an `__iter__` that starts again each time."
        )
    if hasattr(dataset, "batch_sampler"):
        raise OnwardError(
            f"This {type(dataset).__name__} is a loader already. Pass its `.dataset` instead."
        )
    return True


class Columns:
    """Arrays of equal length, whose rows are the samples."""

    def __init__(self, arrays: Sequence[Any], names: list[Any] | None, kind: Any = tuple) -> None:
        """With `names`, a sample is a dict. Otherwise it is a tuple, or a named tuple of `kind`.

        If `kind` is None there is only one array, and a sample is a row of that array.
        """
        lengths = [int(array.shape[0]) if len(array.shape) else 0 for array in arrays]
        if len(set(lengths)) > 1:
            raise OnwardError(
                f"The dataset's arrays have different lengths: {lengths}. Each must have one row "
                "for each sample."
            )
        self.arrays = arrays
        self._names = names
        self._make = getattr(kind, "_make", tuple) if kind else operator.itemgetter(0)
        self.is_tuple = names is None and self._make is tuple

    def __len__(self) -> int:
        return int(self.arrays[0].shape[0])

    def __getitem__(self, index: int) -> Any:
        return self.shaped([array[index] for array in self.arrays])

    def shaped(self, values: list[Any]) -> Any:
        """Put one value for each array into the form of a sample."""
        if self._names is not None:
            return dict(zip(self._names, values, strict=True))
        return self._make(values)


def unwrapped(dataset: Any) -> tuple[Any, Array | None]:
    """Look through any `Subset`s around a dataset.

    Returns:
        The dataset inside, as `Columns` if it is made of arrays; and the rows of it that the
        subsets keep, or None if there is no subset.
    """
    kept = None
    for backend in backends.imported():
        while subset := backend.data.subset(dataset):
            dataset, indices = subset[0], np.asarray(subset[1], np.int64) % max(len(subset[0]), 1)
            kept = indices if kept is None else indices[kept]
        if columns := backend.data.columns(dataset):
            return Columns(columns, None), kept
    if backends.tensors_of(dataset):
        return Columns([dataset], None, None), kept
    if hasattr(dataset, "iloc"):
        raise OnwardError("A data frame is not a dataset. Pass a dict of its columns' arrays.")
    named = isinstance(dataset, Mapping) and 0 not in dataset
    if (named or isinstance(dataset, tuple)) and len(dataset):
        arrays = list(dataset.values() if named else dataset)
        if all(map(backends.tensors_of, arrays)):
            return Columns(arrays, list(dataset) if named else None, type(dataset)), kept
        lists = all(isinstance(each, list) for each in arrays)
        if named or lists or any(map(backends.tensors_of, arrays)):
            raise OnwardError(
                "A tuple or dict is read as columns, so each member must be an array or a tensor. "
                "Convert the others with `numpy.asarray`, or pass a list of samples."
            )
    return dataset, kept


class Source:
    """Reads batches of a dataset that has a length."""

    def __init__(self, dataset: Any, collate_fn: Collate | None) -> None:
        self.dataset, self.kept = unwrapped(dataset)
        self._collate_fn = collate_fn
        # Gathering rows runs none of the user's code, so it needs no seeding.
        self.gathers = isinstance(self.dataset, Columns) and collate_fn is None
        # Nor does looking samples up in a list.
        self.may_draw = collate_fn is not None or type(self.dataset) not in (Columns, list, range)

    def __len__(self) -> int:
        return len(self.dataset if self.kept is None else self.kept)

    def reader(self, seeder: Seeder) -> Callable[[Job], Any]:
        """A function from a job to its batch, which can be sent to a worker."""
        framework = backends.current_tensors().NAME
        if self.gathers:
            return _Gatherer(self.dataset, self.kept, framework).read
        if not self.may_draw:
            return functools.partial(self._read_unseeded, framework)
        seeds_its_own = active_run.get().first_format >= 2
        generators = own_generators.generators_in(self.users_objects) if seeds_its_own else []
        collated = functools.partial(self._collated, framework)
        return functools.partial(read_seeded, collated, seeder, generators)

    @property
    def users_objects(self) -> list[Any]:
        """The objects whose code runs when a batch is read."""
        return [] if self.gathers else [self.dataset, self._collate_fn]

    def _read_unseeded(self, framework: str, job: Job) -> Any:
        return self._collated(framework, job[0])

    def _collated(self, framework: str, indices: Array) -> Any:
        rows = (indices if self.kept is None else self.kept[indices]).tolist()
        samples = samples_of(self.dataset, rows)
        if self._collate_fn is None:
            return backends.tensors_named(framework).collate(samples)
        unreadable = sum(map(_is_unreadable, samples)) if type(samples) is list else 0
        batch = self._collate_fn(samples)
        if unreadable and len(rows) not in _lengths(batch):
            return ShortBatch(batch, len(rows) - unreadable)
        return batch


def read_seeded(
    read: Callable[[Any], Any], seeder: Seeder, generators: list[Any], job: tuple[Any, str]
) -> Any:
    """Read a job's rows, with the global generators and `generators` seeded for its moment."""
    rows, moment = job
    seeder(moment)
    if not generators:
        return read(rows)
    with own_generators.seeded(generators, seeder.seed, moment):
        return read(rows)


def _is_unreadable(sample: Any) -> bool:
    """Datasets give None, or None in place of the input, for a sample that they cannot read."""
    return sample is None or (type(sample) is tuple and bool(sample) and sample[0] is None)


def _lengths(batch: Any) -> list[int]:
    """The lengths of a batch's tensors. If one is full, the missing samples were replaced."""
    if backends.tensors_of(batch):
        return list(batch.shape[:1])
    parts = batch.values() if isinstance(batch, Mapping) else batch
    is_nested = isinstance(batch, Mapping | tuple | list)
    return [length for part in parts for length in _lengths(part)] if is_nested else []


def without_count(batch: Any) -> Any:
    return batch.batch if type(batch) is ShortBatch else batch


class _Gatherer:
    """Reads batches of `Columns` with one call for each array.

    A batch takes microseconds, so how to read each array is decided once, ahead of time.
    """

    def __init__(self, columns: Columns, kept: Array | None, framework: str) -> None:
        self._arguments = columns, kept, framework
        self._shaped, self._kept = tuple if columns.is_tuple else columns.shaped, kept
        self._columns = [self._functions_for(array, framework) for array in columns.arrays]

    @staticmethod
    def _functions_for(
        array: Any, framework: str
    ) -> tuple[Callable[[Array, int], Any], Callable[[Any], Any]]:
        """A function that takes rows of the array, and one that makes a batch of those rows."""
        ops: Any = backends.tensors_of(array)
        if not ops.is_dense(array):
            raise OnwardError(
                "A sparse tensor cannot be a dataset. Wrap it in a class that gives dense rows."
            )
        plain = ops.device(array) is None and ops.dtype(array) not in backends.arrays.CARRIERS
        if not plain or getattr(array, "requires_grad", False):
            return lambda rows, _: ops.rows(array, rows), lambda rows: rows
        host = np.asarray(ops.to_numpy(array))
        make = (backends.tensors_named(framework) if ops is backends.arrays else ops).wrap
        # `take` is faster than indexing, but it first copies all of a non-contiguous array.
        take: Any = host.take if host.flags.c_contiguous else lambda rows, _: host[rows]
        if not host.dtype.isnative:  # As in IDX and FITS files.
            return take, lambda rows: make(rows.astype(rows.dtype.newbyteorder("=")))
        return take, make if host.dtype.kind in "biufc" else np.ndarray.tolist

    def read(self, job: Job) -> Any:
        rows = job[0] if self._kept is None else self._kept[job[0]]
        batch = []
        for take, make in self._columns:
            batch.append(make(take(rows, 0)))
        return self._shaped(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Gatherer, self._arguments


def samples_of(dataset: Any, rows: list[int]) -> Any:
    """The samples at `rows`, in one call if the dataset has `__getitems__`."""
    read_many = getattr(dataset, "__getitems__", None)
    return read_many(rows) if read_many else [dataset[row] for row in rows]


def batches(
    read: Callable[[Any], Any],
    jobs: Iterator[Any],
    workers: int,
    pin: bool = False,
    like: Any = None,
) -> Generator[Any]:
    """Yield `read(job)` for each job, in order.

    Workers start when the first batch is asked for, and live until the generator is closed. They
    take the options of the framework's loader that they are `like`, if one is given.
    """
    backend = backends.current()
    if not workers or backend is None:
        for job in jobs:  # Not `map`, which would take a dataset's StopIteration for the end.
            yield read(job)
        return
    setup = functools.partial(signals.exit_with_parent, os.getpid())
    with signals.blocked_for_workers():
        loaded, close = backend.data.workers(read, jobs, workers, setup, pin, like)
    try:
        yield from loaded
    finally:
        close()


def to_device(batch: Any, device: Any) -> Any:
    """A batch of the same form, with its tensors and all else that has `to` moved to `device`."""
    if ops := backends.tensors_of(batch):
        return ops.move(batch, device)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, tuple | list):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        for key, item in batch.items():
            moved[key] = to_device(item, device)
        return moved
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        clone = copy.copy(batch)
        for name, item in fields.items():
            object.__setattr__(clone, name, to_device(item, device))  # It may be frozen.
        return clone
    return batch
