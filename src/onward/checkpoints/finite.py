"""Finding weights that have turned NaN or infinite."""

from collections.abc import Iterable

import numpy as np

from onward.backends import arrays
from onward.checkpoints.tensor_file import TensorFile

_PIECE = 1 << 18  # Values checked at a time. Few enough that the masks stay in the CPU's cache.


def not_finite(record: TensorFile, keys: Iterable[str]) -> list[str]:
    """The `keys` whose tensors in `record` hold NaN or an infinity."""
    found = []
    for key in keys:
        dtype, array = record.tensors.get(key, ("", np.empty(0)))
        if dtype not in ("bfloat16", "float16", "float32", "float64"):
            continue
        flat = array.reshape(-1)
        pieces = (
            arrays.from_numpy(flat[at : at + _PIECE], dtype) for at in range(0, len(flat), _PIECE)
        )
        if not all(np.isfinite(piece).all() for piece in pieces):
            found.append(key)
    return found
