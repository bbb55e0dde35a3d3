"""Checksums of the labels and arrays in a dataset, to notice an edit between two attempts.

A fingerprint looks at a few rows, and allows for rounding. These read whole columns, exactly.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from onward import backends, object_graph
from onward.data.mix import Mix, parts_of
from onward.data.source import Columns, unwrapped

_MOST_NUMBERS = 2_000_000  # Of a larger column, some rows are taken.
_ROWS = 512
_MOST_RECORDS = 20_000  # Of a list of samples.
_DEPTH = 4  # Of datasets inside datasets.
# The attributes of a dataset class that say which samples it has. Others may be caches.
_DEFINING = re.compile(r"label|target|^_?ys?$|indices|^_?(idxs?|ids|rows|samples)$", re.IGNORECASE)


class Content(NamedTuple):
    """Floats have their own checksum, because other hardware may have rounded them differently."""

    integers: str
    floats: str


def content_of(dataset: Any) -> Content:
    """This runs none of the dataset's code."""
    hashes = xxhash.xxh3_64(), xxhash.xxh3_64()
    for array in _arrays_in(dataset, _DEPTH):
        hashes[array.dtype.kind in "fc"].update(
            np.ascontiguousarray(array).reshape(-1).view("u1").data
        )
    return Content(*(each.hexdigest() for each in hashes))


def _arrays_in(dataset: Any, depth: int) -> Iterator[Any]:
    dataset = unwrapped(dataset)[0]
    attributes = object_graph.attributes(dataset)
    if type(dataset) is Columns or type(dataset) in (list, tuple):
        for column in dataset.arrays if type(dataset) is Columns else [dataset]:
            yield from _values_of(column)
    elif "_fingerprint" in attributes and hasattr(attributes.get("_data"), "columns"):
        for column in attributes["_data"].columns:  # A Hugging Face dataset.
            if re.fullmatch(r"u?int\d+|bool", str(column.type)) and len(column) <= _MOST_NUMBERS:
                yield column.to_numpy()
    else:
        for name in filter(_DEFINING.search, attributes):
            yield from _values_of(attributes[name])
        for inner in _datasets_in(dataset) if depth else ():
            yield from _arrays_in(inner, depth - 1)


def _datasets_in(dataset: Any) -> list[Any]:
    if type(dataset) is Mix:
        return [part.dataset for part in parts_of(dataset)]
    attributes = object_graph.attributes(dataset)
    several: Any = attributes.get("datasets")
    inner = [attributes.get("dataset"), *(several if type(several) in (list, tuple) else ())]
    return [each for each in inner if hasattr(each, "__getitem__") and not _is_table(each)]


def _is_table(obj: Any) -> bool:
    """A dataset class may keep its records in something that `unwrapped` would refuse."""
    return isinstance(obj, Mapping | tuple) or hasattr(obj, "iloc")


def _values_of(column: Any) -> Iterator[Any]:
    if (ops := backends.tensors_of(column)) and ops.is_dense(column):
        if (size := int(np.prod(column.shape))) > _MOST_NUMBERS:
            count = max(2, min(_ROWS, _MOST_NUMBERS * column.shape[0] // size))
            column = ops.rows(column, np.linspace(0, column.shape[0] - 1, count).astype(np.int64))
        if (array := ops.to_numpy(column)).dtype.kind in "biufc":
            yield array
    elif type(column) in (list, tuple) and column:
        if len(column) <= _MOST_NUMBERS and set(map(type, column)) == {int}:
            yield np.array(column, np.float64).view(np.int64)
            return
        items = column[:: len(column) // _MOST_RECORDS + 1]
        numbers = [x for item in items for x in _fields(item)]
        integers = [int(x) % 2**63 for x in numbers if isinstance(x, int | np.integer)]
        yield np.array(integers, np.int64)
        yield np.array([x for x in numbers if isinstance(x, float | np.floating)], np.float64)


def _fields(item: Any) -> Any:
    """A sample's top level, where its label is."""
    if type(item) is dict:
        return item.values()
    return item[:8] if type(item) in (list, tuple) else (item,)
