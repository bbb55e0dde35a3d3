"""Holding a logged value without waiting for the device, and averaging such values."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from onward import backends
from onward.errors import OnwardError

PLAIN = frozenset((float, int, bool, str))


def hold(value: Any, name: str) -> Any:
    """`value` as a plain number or text. `name` is for messages.

    Reading a tensor on a device would wait for that device. Such a tensor is copied instead, and
    `read` turns the copy into a number later.
    """
    if type(value) in PLAIN:
        return value
    if ops := backends.tensors_of(value):
        try:
            held = ops.scalar(value)
        except (ValueError, RuntimeError):
            if np.prod(value.shape) == 1:
                raise
            raise OnwardError(
                f"`{name}` has shape {tuple(value.shape)}, not one value. Take its mean first."
            ) from None
        if type(held) is not complex:
            return held
    elif isinstance(value, str):
        return str(value)
    elif isinstance(value, numbers.Real | np.bool_):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise OnwardError(f"`{name}` is a {type(value).__name__}, not a real number or text.")


def read(held: list[Any]) -> list[Any]:
    """Turn the tensor copies that `hold` gave into numbers. This waits for the device."""
    ops = backends.tensors_of(held[0]) if held else None
    return ops.numbers(held) if ops else held


def mean(weighted: Iterable[tuple[float, Any]]) -> Any:
    """The weighted mean of (weight, value) pairs, added in their order.

    Pairs of weight 0 are left out, and the result is None if no pair is left. If the values are all
    equal, or if any of them is text, the result is the first value.
    """
    pairs = [(weight, value) for weight, value in weighted if weight]
    if not pairs:
        return None
    first = pairs[0][1]
    if all(value == first for _, value in pairs) or any(type(value) is str for _, value in pairs):
        return first
    total = weights = 0.0
    for weight, value in pairs:  # Not `sum`, whose rounding changed in Python 3.12.
        total += weight * value
        weights += weight
    return total / weights
