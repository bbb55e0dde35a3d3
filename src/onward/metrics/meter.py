"""`Meter`: a weighted mean."""

import math
from typing import Any

from onward import backends
from onward.dist import collectives, mesh, reduce, world
from onward.errors import OnwardError
from onward.metrics import values


class Meter:
    """A weighted mean of numbers or one-element tensors, summed in 64 bits.

    It keeps no autograd graph, uses bounded memory, and waits for the device only when it is read.
    Each rank has its own meter, and only `over_ranks` needs the other ranks to call.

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
        """Forget all values.

        Examples:
            >>> meter = Meter()
            >>> meter.update(2.0)
            >>> meter.reset()
            >>> meter.count
            0
        """
        self._sum: Any = 0.0
        self._count: Any = 0

    def update(self, value: Any, n: Any = 1) -> None:
        """Add the mean of `n` samples. It does not wait for the device.

        Args:
            value: A number or a one-element tensor.
            n: The number of samples that `value` is the mean of, as a number or a one-element
                tensor. If it is 0, `value` is left out, even if it is NaN.

        Raises:
            OnwardError: If `value` or `n` is not a single real number, or if `n` is a negative
                number.

        Examples:
            >>> meter = Meter()
            >>> meter.update(0.5, n=32)
            >>> meter.update(float("nan"), n=0)
            >>> meter.mean
            0.5
        """
        value, n = values.hold(value, "value"), values.hold(n, "n")
        if type(value) is str or type(n) is str or (type(n) in values.PLAIN and not n >= 0):
            raise OnwardError(
                f"`Meter.update` takes a number and a count of 0 or more, not {value!r} and {n!r}."
            )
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
        """The sum of `value * n` over all updates."""
        return _read(self._sum)

    @property
    def count(self) -> float:
        """The sum of `n` over all updates. It is an `int` if it is a whole number."""
        count = _read(self._count)
        return int(count) if count.is_integer() else count

    @property
    def mean(self) -> float:
        """`sum / count`, or NaN while the count is 0."""
        return self.sum / count if (count := self.count) else math.nan

    def over_ranks(self) -> "Meter":
        """Combine the meters of all ranks. All ranks must call.

        Returns:
            A new meter with the sums and counts of all ranks. This meter is unchanged.

        Examples:
            >>> meter = Meter()
            >>> meter.update(0.25, n=8)
            >>> meter.over_ranks()  # With one rank.
            Meter(mean=0.25, count=8)
        """
        whole = Meter()
        state, current = self.state_dict(), mesh.current()
        if current.has_peers:  # They have the same samples, though not all may have seen a value.
            peers = current.along(current.axes.keys() - {*current.data}, world.rank())
            has_values = collectives.gather(bool(state["count"]))
            counting = max(1, sum(has_values[rank] for rank in peers))
            state = {name: value / counting for name, value in state.items()}
        whole.load_state_dict(reduce.sum(state))
        return whole

    def state_dict(self) -> dict[str, float]:
        """The meter's state, which lets `run.track` save it.

        Returns:
            The sum and the count, as plain numbers.

        Examples:
            >>> meter = Meter()
            >>> meter.update(2.0, n=3)
            >>> meter.state_dict()
            {'sum': 6.0, 'count': 3}
        """
        return {"sum": self.sum, "count": self.count}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Replace the meter's state.

        Args:
            state: What `state_dict` returned.

        Examples:
            >>> meter = Meter()
            >>> meter.load_state_dict({"sum": 6.0, "count": 3})
            >>> meter.mean
            2.0
        """
        self._sum, self._count = state["sum"], state["count"]

    def __repr__(self) -> str:
        return f"Meter(mean={self.mean:.6g}, count={self.count})"


def _read(held: Any) -> float:
    return float(held if type(held) in values.PLAIN else values.read([held])[0])


def _wide(held: Any) -> Any:
    """A tensor as float64, or as float32 on Apple's MPS, which has no float64."""
    ops = backends.tensors_of(held)
    if ops is None:
        return held
    return ops.cast(held, "float32" if "mps" in str(ops.device(held)) else "float64")
