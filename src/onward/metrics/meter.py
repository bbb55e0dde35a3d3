"""`Meter`: a weighted mean."""

import math
from typing import Any

from onward import backends
from onward.dist import reduce
from onward.errors import OnwardError
from onward.metrics import values


class Meter:
    """A weighted mean of numbers or one-element tensors, summed in 64 bits.

    It keeps no graph, uses bounded memory, and waits for the device only when it is read.

    Examples:
        >>> meter = Meter()
        >>> meter.update(1.0, n=3)
        >>> meter.update(5.0)
        >>> meter.mean, meter.sum, meter.count
        (2.0, 8.0, 4)
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._sum: Any = 0.0
        self._count: Any = 0

    def update(self, value: Any, n: Any = 1) -> None:
        """`value` is the mean of `n` samples. With `n` of 0 it is left out, NaN or not."""
        value, n = values.hold(value, "value"), values.hold(n, "n")
        if type(value) is str or type(n) is str or (type(n) in values.PLAIN and not n >= 0):
            raise OnwardError(f"A meter takes a number and a count, not {value!r} and {n!r}.")
        if type(value) in values.PLAIN and type(n) in values.PLAIN:
            term: Any = value * n if n else 0.0
        else:
            term = _wide(value) * _wide(n) if type(n) not in values.PLAIN or n else 0.0
            if type(n) not in values.PLAIN:
                term = term.masked_fill(n == 0, 0.0)
        self._sum = self._sum + term
        self._count = self._count + (n if type(n) in values.PLAIN else _wide(n))

    @property
    def sum(self) -> float:
        return float(self._sum if type(self._sum) in values.PLAIN else self._sum.item())

    @property
    def count(self) -> float:
        count = float(self._count if type(self._count) in values.PLAIN else self._count.item())
        return int(count) if count.is_integer() else count

    @property
    def mean(self) -> float:
        """NaN while the count is 0."""
        return self.sum / count if (count := self.count) else math.nan

    def over_ranks(self) -> "Meter":
        """A new meter that holds what all ranks' meters hold. All ranks must call."""
        whole = Meter()
        whole.load_state_dict(reduce.sum(self.state_dict()))
        return whole

    def state_dict(self) -> dict[str, float]:
        return {"sum": self.sum, "count": self.count}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._sum, self._count = state["sum"], state["count"]

    def __repr__(self) -> str:
        return f"Meter(mean={self.mean:.6g}, count={self.count})"


def _wide(held: Any) -> Any:
    ops = backends.tensors_of(held)
    if ops is None:
        return held
    return ops.cast(held, "float32" if "mps" in str(ops.device(held)) else "float64")
