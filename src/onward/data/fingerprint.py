"""A small sketch of a dataset, to notice when ranks or attempts have split the data differently."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from onward import backends
from onward.data.orders import Mix, parts_of
from onward.data.source import Columns, unwrapped

_ROWS = 32
_VALUES = 4096


def fingerprint(dataset: Any) -> list[Any]:
    """A hash, then sums of floats, which may differ by rounding on other hardware.

    It looks at a subset's indices, and at a few rows of arrays and lists. It runs none of the
    dataset's code, so it sees nothing inside a class of the user's own.
    """
    exact, rough = xxhash.xxh3_64(), list[float]()

    def of_value(value: Any, depth: int) -> None:
        if backends.tensors_of(value) or isinstance(value, float | np.generic):
            ops = backends.tensors_of(value)
            array = (ops.to_numpy(value) if ops else np.asarray(value)).reshape(-1)
            array = array[:: len(array) // _VALUES + 1]
            if array.dtype.kind == "f":
                terms = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
                terms *= np.linspace(1, 2, len(terms))
                rough.extend((float(terms.sum()), float(np.abs(terms).sum())))
            elif array.dtype.kind != "O":
                exact.update(array.tobytes())
        elif isinstance(value, str | os.PathLike):  # A data folder may move.
            exact.update(os.path.basename(value).encode(errors="replace"))
        elif isinstance(value, int):
            exact.update(str(value).encode())
        elif depth < 3 and isinstance(value, tuple | list | Mapping):
            for item in list(value.values() if isinstance(value, Mapping) else value)[:_ROWS]:
                of_value(item, depth + 1)

    def of_dataset(dataset: Any, kept: Any) -> None:
        if kept is not None:
            exact.update(np.ascontiguousarray(kept).data)
        members = vars(dataset) if hasattr(dataset, "__dict__") else {}
        if type(dataset) is Mix:
            for part in parts_of(dataset):
                of_dataset(part.dataset, part.kept)
        elif type(dataset).__name__ == "ConcatDataset":
            for part in members.get("datasets", ()):
                of_dataset(*unwrapped(part))
        elif members.get("_indices") is not None and hasattr(dataset, "_fingerprint"):
            # A Hugging Face dataset after `shuffle`, `select` or `train_test_split`.
            exact.update(members["_indices"].column(0).to_numpy().tobytes())
        elif type(dataset) in (Columns, list, tuple) and len(dataset):
            for row in np.unique(np.linspace(0, len(dataset) - 1, _ROWS).astype(np.int64)).tolist():
                of_value(dataset[row], 0)

    of_dataset(*unwrapped(dataset))
    return [exact.hexdigest(), *rough]


def same_data(one: list[Any], other: list[Any]) -> bool:
    if len(one) != len(other) or one[:1] != other[:1]:
        return False
    sums = zip(one[1::2], other[1::2], one[2::2], strict=True)
    return all(math.isclose(a, b, abs_tol=1e-4 * scale) for a, b, scale in sums)
