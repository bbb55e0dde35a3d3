"""Where each step stands in its data, counted in samples.

A run's steps fall into segments, within which the batch size, a mix's weights and the datasets'
lengths are constant. A step's place follows from the start of its segment by arithmetic, so a
checkpoint needs to hold only one segment.
"""

import bisect
import contextlib
import dataclasses
import operator
import sys
import threading
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from onward.errors import OnwardError

Weights = tuple[Fraction, ...]

# A fraction of a sample is kept in these units, in which thirds, tenths and the like are exact.
_ONE = 720720 << 32
_MOST_SEGMENTS = 1 << 16  # Earlier ones are computed again, should they be asked for.


def whole_number(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise OnwardError(f"`{name}` is {value!r}. It must be a whole number, {least} or more.")


class Place(NamedTuple):
    """How far a dataset has been read."""

    epoch: int
    taken: int  # The samples of that epoch that have been used.
    length: int  # That of the dataset when the epoch began. It is 0 if the dataset has none.
    owed: int = 0  # In a mix, the fraction of a sample that rounding has held back.

    def after(self, samples: int, later_length: int) -> "Place":
        """The place after so many more samples, where later epochs have `later_length`."""
        taken = self.taken + samples
        if taken < self.length or not self.length:
            return self._replace(taken=taken)
        epochs, taken = divmod(taken - self.length, later_length)
        return Place(self.epoch + 1 + epochs, taken, later_length, self.owed)

    def with_length(self, length: int) -> "Place":
        """An epoch that has begun keeps its length."""
        return self if self.taken else self._replace(length=length)


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a loader asks of each step.

    Attributes:
        lengths: That of the whole dataset and then, for a mix, that of each source.
        vary: Whether the batch size or the weights are a function of the step.
    """

    batch_size: int | Callable[[int], Any]
    weights: Callable[[int], Weights]
    lengths: tuple[int, ...]
    drop_last: bool
    vary: bool

    def size(self, step: int) -> int:
        if isinstance(self.batch_size, int):
            return self.batch_size
        if type(size := self.batch_size(step)) is int and size > 0:
            return size
        return whole_number(f"batch_size({step})", size, 1)

    def steps_per_epoch(self, step: int) -> int:
        """As many as there would be if all had the batch size of `step`."""
        return _steps_in(self.lengths[0], self.size(step), self.drop_last)

    def first_segment(self, step: int, offset: int = 0) -> "Segment":
        """A segment that has `step + offset` batches like that of `step` before that step."""
        whole, *sources = (Place(0, 0, length) for length in self.lengths)
        constants = self.size(step), self.weights(step), self.lengths, self.drop_last
        return Segment(-offset, *constants, whole, tuple(sources))


def _steps_in(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


class Segment(NamedTuple):
    """The steps from `start` on, while nothing changes. The places are those at `start`."""

    start: int
    batch_size: int
    weights: Weights
    lengths: tuple[int, ...]  # As in `Rules`. They hold for the epochs that have yet to begin.
    drop_last: bool
    whole: Place
    sources: tuple[Place, ...]
    skipped: int = 0  # The steps' worth of data that has been passed over before `start`.

    def steps_left(self, place: Place) -> int:
        """The steps from a place in the whole dataset to the end of its epoch."""
        return _steps_in(place.length - place.taken, self.batch_size, self.drop_last)

    @property
    def _steps_per_epoch(self) -> int:
        return max(1, _steps_in(self.lengths[0], self.batch_size, self.drop_last))

    def whole_at(self, step: int) -> Place:
        """The place in the whole dataset. A step never reaches into the next epoch."""
        steps, first = step - self.start, self.whole
        if steps < (left := self.steps_left(first)) or not first.length:
            return Place(first.epoch, first.taken + steps * self.batch_size, first.length)
        epochs, steps = divmod(steps - left, self._steps_per_epoch)
        return Place(first.epoch + 1 + epochs, steps * self.batch_size, self.lengths[0])

    def first_step_of(self, epoch: int) -> int:
        """For an epoch that began before this segment, some step before the segment."""
        if (later := epoch - self.whole.epoch) <= 0:
            return self.start - bool(later or self.whole.taken)
        return self.start + self.steps_left(self.whole) + (later - 1) * self._steps_per_epoch

    def _shares(self, step: int) -> list[tuple[int, int]]:
        """The samples that each source gives from `start` up to `step`, and what it is owed then.

        Each source takes its part of what the earlier ones leave, so no count ever falls.
        """
        shares, left, weight_left = [], (step - self.start) * self.batch_size, sum(self.weights)
        for weight, place in zip(self.weights, self.sources, strict=True):
            due = left * _ONE * weight // weight_left if weight else 0
            shares.append(divmod(place.owed + due, _ONE))
            left, weight_left = left - shares[-1][0], weight_left - weight
        return shares

    def sources_at(self, step: int) -> tuple[Place, ...]:
        each = zip(self.sources, self._shares(step), self.lengths[1:], strict=True)
        return tuple(
            place.after(n, length)._replace(owed=owed) for place, (n, owed), length in each
        )

    def counts_at(self, step: int) -> list[int]:
        """How many samples each source gives to this step."""
        pairs = zip(self._shares(step), self._shares(step + 1), strict=True)
        return [after - before for (before, _), (after, _) in pairs]

    def changed(self, step: int, size: int, weights: Weights, rules: Rules) -> "Segment":
        """The segment that follows this one at `step`."""
        places = self.whole_at(step), *self.sources_at(step)
        whole, *sources = map(Place.with_length, places, rules.lengths)
        return Segment(
            step, size, weights, rules.lengths, rules.drop_last, whole, tuple(sources), self.skipped
        )

    def after_skipping(self, steps: int) -> "Segment":
        """The same steps, with the data that so many steps later would have had."""
        whole, sources = self.whole_at(self.start + steps), self.sources_at(self.start + steps)
        return self._replace(whole=whole, sources=sources, skipped=self.skipped + steps)


class Anchor(NamedTuple):
    """All that a checkpoint needs to hold of a timeline."""

    segment: Segment
    end: int  # The steps before this one are past, and the last of them is in `segment`.

    def to_stored(self) -> dict[str, Any]:
        segment = self.segment
        return {
            "start": segment.start,
            "end": self.end,
            "batch_size": segment.batch_size,
            "weights": list(map(str, segment.weights)),
            "lengths": list(segment.lengths),
            "drop_last": segment.drop_last,
            "places": list(map(list, (segment.whole, *segment.sources))),
            "skipped": segment.skipped,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Anchor":
        whole, *sources = (Place(*place) for place in stored["places"])
        weights, lengths = tuple(map(Fraction, stored["weights"])), tuple(stored["lengths"])
        constants = stored["batch_size"], weights, lengths, stored["drop_last"]
        return cls(
            Segment(stored["start"], *constants, whole, tuple(sources), stored["skipped"]),
            stored["end"],
        )


class Timeline:
    """The segments from an anchor on. Paddle's workers ask from a thread of their own.

    Attributes:
        offset: A step's index plus this is the number of its batch, but for any that were skipped.
    """

    def __init__(
        self,
        rules: Rules,
        anchor: Anchor,
        *,
        offset: int = 0,
        stop: int = sys.maxsize,
        skips: Mapping[int, int] | None = None,
    ) -> None:
        """The rules are never asked about the step `stop`, or a later one.

        `skips` has, by a step's index, the number of steps' worth of data to pass over before it.
        """
        self.offset, self._rules, self._anchor, self._stop = offset, rules, anchor, stop
        self._skips = dict(skips or {})
        self._segments, self._known = [anchor.segment], anchor.end
        self._lock = threading.Lock()

    def segment(self, step: int) -> Segment:
        with self._lock:
            if step < self._segments[0].start:
                self._segments, self._known = [self._anchor.segment], self._anchor.end
            while self._known <= min(step, self._stop - 1):
                self._follow_rules(self._known)
                self._known = self._next_change(self._known, is_any_step=self._rules.vary)
            after = bisect.bisect(self._segments, step, key=operator.itemgetter(0))
            return self._segments[max(0, after - 1)]

    def _next_change(self, step: int, *, is_any_step: bool) -> int:
        """The first step after this one at which a new segment may begin."""
        if is_any_step or step < self._anchor.end:
            return step + 1
        return min((later for later in self._skips if later > step), default=sys.maxsize)

    def _follow_rules(self, step: int) -> None:
        rules, latest, skip = self._rules, self._segments[-1], self._skips.get(step, 0)
        size, weights = rules.size(step), rules.weights(step)
        if skip or (size, weights, rules.lengths) != (
            latest.batch_size,
            latest.weights,
            latest.lengths,
        ):
            changed = latest.changed(step, size, weights, rules)
            self._segments.append(changed.after_skipping(skip) if skip else changed)
            if len(self._segments) > _MOST_SEGMENTS:
                del self._segments[: _MOST_SEGMENTS // 2]

    def before_skipping(self, step: int) -> Segment:
        """The segment that would have begun at this step, had no data been skipped there."""
        now = self.segment(step)
        earlier = self.segment(step - 1) if step > self._anchor.end else self._anchor.segment
        return earlier.changed(step, now.batch_size, now.weights, self._rules)

    def alike(self, step: int, most: int) -> int:
        """How many steps from `step` on are in one segment, up to `most`."""
        first, later = self.segment(step), step
        while later < step + most and self.segment(later) is first:
            later = self._next_change(later, is_any_step=self._rules.vary)
        return min(most, later - step)

    def number(self, step: int) -> int:
        """That of the step's batch, which seeds its random choices."""
        return step + self.offset + self.segment(step).skipped

    def place(self, step: int) -> Place:
        return self.segment(step).whole_at(step)

    def first_step_of(self, epoch: int, earliest: int) -> int:
        """The search begins at `earliest`, and calls a batch size's function for each step."""
        step, first = earliest, self.segment(earliest - 1).first_step_of(epoch)
        while first > step:
            first = self.segment(step).first_step_of(epoch)
            if first <= step:
                return step  # A larger batch, or a skip, has ended the epoch early.
            step = min(first, self._next_change(step, is_any_step=callable(self._rules.batch_size)))
        return first

    def anchor(self, end: int) -> Anchor:
        return Anchor(self.segment(end - 1), end)
