"""Finding weights that have turned NaN or infinite."""

from collections.abc import Iterable

import numpy as np

from onward.backends.protocol import Array
from onward.checkpoints.tensor_file import TensorFile

_PIECE = 1 << 18  # Values checked at a time. Few enough that the masks stay in the CPU's cache.

# For the types that NumPy lacks: a value is not finite if its bits under the mask are the pattern.
_MASK_AND_PATTERN = {
    "bfloat16": (0x7F80, 0x7F80),
    "float8_e4m3fn": (0x7F, 0x7F),
    "float8_e4m3fnuz": (0xFF, 0x80),
    "float8_e5m2": (0x7C, 0x7C),
    "float8_e5m2fnuz": (0xFF, 0x80),
    "float8_e8m0fnu": (0xFF, 0xFF),
}


def not_finite(record: TensorFile, keys: Iterable[str]) -> list[str]:
    """The `keys` whose tensors in `record` hold NaN or an infinity."""
    return [key for key in keys if key in record.tensors and not _is_finite(*record.tensors[key])]


def _is_finite(dtype: str, array: Array) -> bool:
    """Whether a tensor, given as a `TensorFile` holds it, has no NaN and no infinity."""
    flat: Array = array.reshape(-1).view(np.float16) if dtype == "complex32" else array.reshape(-1)
    pieces = (flat[at : at + _PIECE] for at in range(0, len(flat), _PIECE))
    if dtype in _MASK_AND_PATTERN:
        mask, pattern = _MASK_AND_PATTERN[dtype]
        return not any((piece & mask == pattern).any() for piece in pieces)
    return flat.dtype.kind not in "fc" or all(np.isfinite(piece).all() for piece in pieces)
