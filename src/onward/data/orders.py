"""Which samples each step holds."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onward import active_run
from onward.backends.protocol import Array
from onward.data.mix import checked_weights
from onward.data.permutation import permute
from onward.data.timeline import Place, Segment, Timeline
from onward.errors import OnwardError

# Given a timeline, a seed and some steps, an order gives the indices of the first step, and of as
# many of the others as it is quicker to compute with them.
Order = Callable[[Timeline, int, range], Sequence[Array]]

_BLOCK = 1 << 14  # How many indices are computed at a time, to hide the cost of NumPy's calls.


class Epochs:
    """The default order: each sample once in an epoch.

    If the last batch is short, it is filled up with the epoch's first samples.
    """

    def __init__(self, shuffle: bool) -> None:
        self._shuffle = shuffle

    def __call__(self, timeline: Timeline, seed: int, steps: range) -> Sequence[Array]:
        segment = timeline.segment(steps.start)
        place, size = segment.whole_at(steps.start), segment.batch_size
        most = max(1, min(len(steps), segment.steps_left(place), _BLOCK // size))
        end = place.taken + timeline.alike(steps.start, most) * size
        indices = np.arange(place.taken, end, dtype=np.int64)
        if end > place.length:
            indices %= place.length
        if self._shuffle:
            indices = permute(indices, place.length, seed, place.epoch)
        return list(indices.reshape(-1, size))


class Custom:
    """The order that a user's `function(step)` or `function(step, rng)` gives, checked."""

    def __init__(self, function: Callable[..., Any], samples: int) -> None:
        parameters = inspect.signature(function).parameters.values()
        required = (p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._function, self._samples, self._wants_rng = function, samples, sum(required) > 1

    def __call__(self, timeline: Timeline, seed: int, steps: range) -> Sequence[Array]:
        step = timeline.number(steps.start) - (
            timeline.offset if active_run.get().first_format >= 2 else 0
        )
        rng = [np.random.default_rng([seed, step])] if self._wants_rng else []
        indices = np.asarray(self._function(step, *rng))
        well_formed = indices.ndim == 1 and indices.size and indices.dtype.kind in "iu"
        if not well_formed or indices.min() < 0 or indices.max() >= self._samples:
            raise OnwardError(
                f"`order` gave {np.array2string(indices, threshold=8)} for step {step}. It "
                f"must give one or more whole numbers from 0 to {self._samples - 1}."
            )
        return [indices.astype(np.int64, order="C")]


def weighted(weights: Any, samples: int) -> Order:
    """Draw with replacement, each sample in proportion to its weight."""
    edges = np.cumsum(checked_weights(weights, samples, "samples"))

    def order(timeline: Timeline, seed: int, steps: range) -> Sequence[Array]:
        rng = np.random.default_rng([seed, timeline.number(steps.start)])
        draws = rng.random(timeline.segment(steps.start).batch_size) * edges[-1]
        return [np.asarray(edges.searchsorted(draws, side="right"), np.int64)]

    return order


def mixed(timeline: Timeline, seed: int, steps: range) -> Sequence[Array]:
    """The order of a `Mix`: each batch takes the next samples of each dataset's own epochs."""
    chosen = np.concatenate(indices_by_source(timeline.segment(steps.start), seed, steps.start))
    return [np.random.default_rng([seed, timeline.number(steps.start)]).permutation(chosen)]


def indices_by_source(segment: Segment, seed: int, step: int) -> list[Array]:
    """A step's indices into a mix. A source with no length has -1 for each of its samples."""
    places, lengths, chosen = segment.sources_at(step), segment.lengths[1:], []
    for source, count in enumerate(segment.counts_at(step)):
        place, pieces = places[source], [np.full(0 if lengths[source] else count, -1, np.int64)]
        while count and lengths[source]:
            rows = _next_rows(place, count)
            key = place.epoch * len(lengths) + source  # Each has its own shuffle.
            pieces.append(permute(rows, place.length, seed, key) + sum(lengths[:source]))
            place, count = place.after(len(rows), lengths[source]), count - len(rows)
        chosen.append(np.concatenate(pieces))
    return chosen


def _next_rows(place: Place, most: int) -> Array:
    return np.arange(place.taken, min(place.length, place.taken + most), dtype=np.int64)
