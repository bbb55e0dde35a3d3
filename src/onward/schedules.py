"""Learning rates as functions of the step, so that there is no state to save."""

import bisect
import math
from collections.abc import Callable, Iterable

from onward.errors import OnwardError

__all__ = [
    "Schedule",
    "warmup_constant",
    "warmup_cosine",
    "warmup_linear",
    "warmup_stable_decay",
    "warmup_step",
]

Schedule = Callable[[int], float]


def _warmed_up(peak: float, warmup: int, start: float, after: Schedule) -> Schedule:
    if warmup < 0:
        raise OnwardError(f"`warmup` is {warmup}. It is a number of steps, 0 or more.")
    if 0 < warmup < 1:
        raise OnwardError(f"`warmup` is {warmup}. It is a number of steps, not a fraction of them.")

    def schedule(step: int) -> float:
        return start + (peak - start) * step / warmup if step < warmup else after(step)

    return schedule


def _decay(
    peak: float, end: float, first: int, last: int, shape: Callable[[float], float]
) -> Schedule:
    """Hold `peak` until step `first`, then follow `shape` from 1 to 0 until step `last`."""
    if first > last:
        raise OnwardError(
            f"The warm-up ({first} steps) is longer than the schedule ({last} steps). "
            "`steps` includes the warm-up, so lower `warmup` or raise `steps`."
        )

    def schedule(step: int) -> float:
        if step <= first:
            return float(peak)
        return end + (peak - end) * shape(1.0 if step >= last else (step - first) / (last - first))

    return schedule


def warmup_cosine(
    peak: float,
    *,
    steps: int,
    warmup: int = 0,
    start: float = 0.0,
    end: float = 0.0,
    cycles: float = 0.5,
) -> Schedule:
    """Rise linearly to `peak`, then follow a cosine down to `end` and stay there.

    Args:
        peak: The highest learning rate, reached when the warm-up ends.
        steps: The length of the schedule, including the warm-up.
        warmup: The number of steps of linear warm-up.
        start: The learning rate at step 0, if there is a warm-up.
        end: The learning rate at the cosine's lowest point.
        cycles: How many periods of the cosine to run through. With the default, the rate falls
            once from `peak` to `end`. After `steps`, the schedule keeps its last value.

    Returns:
        A function from the step's index to its learning rate.

    Raises:
        OnwardError: If `warmup` is negative, between 0 and 1, or more than `steps`.

    Examples:
        >>> schedule = warmup_cosine(2.0, steps=30, warmup=10)
        >>> [schedule(step) for step in (0, 5, 10, 20, 30, 99)]
        [0.0, 1.0, 2.0, 1.0, 0.0, 0.0]
    """

    def shape(progress: float) -> float:
        return (1 + math.cos(2 * math.pi * cycles * progress)) / 2

    return _warmed_up(peak, warmup, start, _decay(peak, end, warmup, steps, shape))


def warmup_linear(
    peak: float, *, steps: int, warmup: int = 0, start: float = 0.0, end: float = 0.0
) -> Schedule:
    """Rise linearly to `peak`, then fall linearly to `end` and stay there.

    Args:
        peak: The highest learning rate, reached when the warm-up ends.
        steps: The length of the schedule, including the warm-up.
        warmup: The number of steps of linear warm-up.
        start: The learning rate at step 0, if there is a warm-up.
        end: The learning rate from step `steps` on.

    Returns:
        A function from the step's index to its learning rate.

    Raises:
        OnwardError: If `warmup` is negative, between 0 and 1, or more than `steps`.

    Examples:
        >>> schedule = warmup_linear(2.0, steps=30, warmup=10)
        >>> [schedule(step) for step in (5, 10, 25, 99)]
        [1.0, 2.0, 0.5, 0.0]
    """
    return _warmed_up(peak, warmup, start, _decay(peak, end, warmup, steps, lambda done: 1 - done))


def warmup_constant(peak: float, *, warmup: int = 0, start: float = 0.0) -> Schedule:
    """Rise linearly to `peak`, and stay there.

    Args:
        peak: The learning rate after the warm-up.
        warmup: The number of steps of linear warm-up.
        start: The learning rate at step 0, if there is a warm-up.

    Returns:
        A function from the step's index to its learning rate.

    Raises:
        OnwardError: If `warmup` is negative or between 0 and 1.

    Examples:
        >>> [warmup_constant(2.0, warmup=10)(step) for step in (5, 10, 99)]
        [1.0, 2.0, 2.0]
    """
    return _warmed_up(peak, warmup, start, lambda _: float(peak))


def warmup_step(
    peak: float,
    *,
    milestones: Iterable[int],
    factor: float = 0.1,
    warmup: int = 0,
    start: float = 0.0,
) -> Schedule:
    """Rise linearly to `peak`, then multiply the rate by `factor` at each milestone.

    Args:
        peak: The highest learning rate, reached when the warm-up ends.
        milestones: The steps at which the rate drops, counted from step 0 and not from the end of
            the warm-up.
        factor: What the rate is multiplied by at each milestone.
        warmup: The number of steps of linear warm-up.
        start: The learning rate at step 0, if there is a warm-up.

    Returns:
        A function from the step's index to its learning rate.

    Raises:
        OnwardError: If `warmup` is negative or between 0 and 1.

    Examples:
        >>> [warmup_step(2.0, milestones=[10, 20], factor=0.5)(step) for step in (9, 10, 20)]
        [2.0, 1.0, 0.5]
    """
    ordered = sorted(milestones)
    return _warmed_up(
        peak, warmup, start, lambda step: peak * factor ** bisect.bisect(ordered, step)
    )


def warmup_stable_decay(
    peak: float, *, steps: int, decay: int, warmup: int = 0, start: float = 0.0, end: float = 0.0
) -> Schedule:
    """Rise linearly to `peak`, hold it, then fall linearly to `end` and stay there.

    Args:
        peak: The highest learning rate, reached when the warm-up ends.
        steps: The length of the schedule, including the warm-up.
        decay: The number of steps of linear decay, which ends at step `steps`.
        warmup: The number of steps of linear warm-up.
        start: The learning rate at step 0, if there is a warm-up.
        end: The learning rate from step `steps` on.

    Returns:
        A function from the step's index to its learning rate.

    Raises:
        OnwardError: If `warmup` or `decay` is negative or between 0 and 1, or if together they are
            more than `steps`.

    Examples:
        >>> schedule = warmup_stable_decay(2.0, steps=100, warmup=10, decay=20)
        >>> [schedule(step) for step in (5, 50, 80, 90, 100)]
        [1.0, 2.0, 2.0, 1.0, 0.0]
    """
    if decay < 0 or 0 < decay < 1 or warmup + decay > steps:
        raise OnwardError(
            f"A warm-up of {warmup} and a decay of {decay} do not fit in {steps} steps. "
            "Both are numbers of steps, and `steps` includes them."
        )
    falling = _decay(peak, end, steps - decay, steps, lambda done: 1 - done)
    return _warmed_up(peak, warmup, start, falling)
