"""A fingerprint of a dataset, to notice when ranks or attempts have split the data differently."""

import functools
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from onward import backends
from onward.backends.protocol import Array
from onward.data.mix import Mix, parts_of
from onward.data.source import Columns, unwrapped

# Checkpoints hold fingerprints, so a change to these limits would refuse stored runs.
_ROWS = 32  # Of a dataset, and items of a list or a dict.
_VALUES = 4096  # Of an array.
_DEPTH = 3  # Of lists and dicts inside a sample.


def fingerprint(dataset: Any, lengths: Sequence[int] = ()) -> list[Any]:
    """Describe a dataset in a few numbers, which `same_data` compares.

    The fingerprint covers a subset's indices, and up to 32 rows of arrays and lists. It runs none
    of the dataset's code, so it sees nothing inside a dataset class of the user's own. With
    `lengths`, it describes only so many samples at the start of the dataset, or of each in a mix.

    Returns:
        A hash of the integers and the text, followed by two numbers for each array of floats: a
        weighted sum, and the sum of the magnitudes of its terms. Floats are not hashed, because
        other hardware may have rounded them differently.
    """
    digest = _Digest()
    if type(dataset) is Mix and lengths:
        for part, length in zip(parts_of(dataset), lengths, strict=True):
            digest.add_dataset(*part, length)
    else:
        digest.add_dataset(*unwrapped(dataset), *lengths)
    return digest.result()


def same_data(one: list[Any], other: list[Any]) -> bool:
    """Whether two fingerprints have the same hash, and sums that differ by rounding at most."""
    if len(one) != len(other) or one[:1] != other[:1]:
        return False
    sums = zip(one[1::2], other[1::2], one[2::2], strict=True)
    return all(math.isclose(a, b, abs_tol=1e-4 * scale) for a, b, scale in sums)


@functools.lru_cache(maxsize=8)
def _ramp(count: int) -> Array:
    return np.linspace(1, 2, count)


class _Digest:
    """A fingerprint in the making."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_64()
        self._sums: list[float] = []

    def result(self) -> list[Any]:
        return [self._hash.hexdigest(), *self._sums]

    def add_dataset(self, dataset: Any, kept: Array | None, length: int = sys.maxsize) -> None:
        if kept is not None:
            self._hash.update(np.ascontiguousarray(kept[:length]).data)
            length = sys.maxsize
        members = vars(dataset) if hasattr(dataset, "__dict__") else {}
        if type(dataset) is Mix:
            for part in parts_of(dataset):
                self.add_dataset(part.dataset, part.kept)
        elif type(dataset).__name__ == "ConcatDataset":
            for inner in members.get("datasets", ()):
                if length > 0 or not len(inner):
                    self.add_dataset(*unwrapped(inner), length)
                length -= len(inner)
        elif members.get("_indices") is not None and hasattr(dataset, "_fingerprint"):
            # A Hugging Face dataset after `shuffle`, `select` or `train_test_split`.
            self._hash.update(members["_indices"].column(0).to_numpy()[:length].tobytes())
        elif type(dataset) in (Columns, list, tuple) and len(dataset):
            last = min(len(dataset), length) - 1
            for row in np.unique(np.linspace(0, last, _ROWS).astype(np.int64)).tolist():
                self._add_value(dataset[row], 0)

    def _add_value(self, value: Any, depth: int) -> None:
        if ops := backends.tensors_of(value):
            self._add_array(ops.to_numpy(value))
        elif isinstance(value, float | np.generic):
            self._add_array(np.asarray(value))
        elif isinstance(value, str | os.PathLike):  # Only a file's name, since its folder may move.
            self._hash.update(os.path.basename(value).encode(errors="replace"))
        elif isinstance(value, int):
            self._hash.update(str(value).encode())
        elif depth < _DEPTH and isinstance(value, tuple | list | Mapping):
            for item in list(value.values() if isinstance(value, Mapping) else value)[:_ROWS]:
                self._add_value(item, depth + 1)

    def _add_array(self, array: Array) -> None:
        array = array.reshape(-1)
        array = array[:: len(array) // _VALUES + 1]
        if array.dtype.kind == "f":
            terms = array.astype(np.float64)
            terms[~np.isfinite(terms)] = 0
            terms *= _ramp(len(terms))  # So that the order of the values counts.
            self._sums.extend((float(terms.sum()), float(np.abs(terms).sum())))
        elif array.dtype.kind != "O":
            self._hash.update(array.tobytes())
