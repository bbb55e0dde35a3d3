"""`ShardReader`: a step's samples from the lanes of one `Shards`.

Each slot of a batch takes the next sample of one lane. When a lane has ended, its slots go to the
next lane that has not, and the pass is over when all have ended. So every rank must know how much
each lane has left, though it reads only its own. Whenever that is not known for the next step, the
ranks tell each other the lengths of the chunks that they have read ahead.
"""

import bisect
import enum
import logging
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from onward.backends.protocol import Array
from onward.data.shards.chunks import Bad, Mark, Recipe
from onward.data.shards.lanes import Lanes, Pass
from onward.data.shards.ledger import Ledger, Position
from onward.data.shards.supply import DIFFERENT, Supply
from onward.data.shards.workers import Workers
from onward.dist import collectives, mesh, world
from onward.errors import OnwardError

logger = logging.getLogger("onward")

_STEPS_AHEAD, _STEPS_AHEAD_OF_ROWS = 8, 32  # Rows of tokens take little memory.
_OTHER_PASS = (
    "The ranks are in different passes over `Shards`, as when one of them alone has begun a pass "
    "to look at a batch. Call `loader.set_epoch(0)` after that."
)


class AtEnd(enum.Enum):
    """What a step does when it comes to the end of the pass."""

    GO_ON = "It goes on with the next pass."
    TOP_UP = "It does so only if it already has a sample."
    STOP = "It leaves the other slots empty."


def log_skip(bad: Bad) -> None:
    if world.is_main():
        logger.warning("Skipped: %s", bad.message)


def first_position(recipe: Recipe, seed: int, shuffle: bool, epoch: int = 0) -> Position:
    return Position(Pass(epoch, len(recipe.files), recipe.lanes, seed, shuffle))


class ShardReader:
    """All ranks must call `take` together. After an error, it cannot be used again.

    Attributes:
        places: In a pass that is `in_order`, a key for each slot that this rank has just taken.
            Sorting all ranks' samples by their keys gives the order of the files.
    """

    def __init__(
        self,
        recipe: Recipe,
        position: Position,
        later: Pass,
        workers: Workers,
        source: int,
        on_skip: Callable[[Bad], None],
        *,
        solo_steps: int = 0,
    ) -> None:
        """`later` has the settings of later passes. `source` is the recipe's number in `workers`.

        For its first `solo_steps`, this rank reads all lanes that they need, and talks to no other.
        """
        self._recipe, self._later, self._on_skip = recipe, later, on_skip
        self._workers, self._source = workers, source
        self._unit, self._rank = recipe.pack or 1, mesh.data_rank()
        self.places: dict[int, tuple[int, int]] = {}
        self._rests: dict[int, list[int]] = {}  # By lane, until a pass that is in order ends.
        self._steps, self._rest, self._skipped = position.steps, position.rest, position.skipped
        self._taken = 0  # The steps since this reader was made.
        self._solo_steps = solo_steps if mesh.data_size() > 1 else sys.maxsize
        self._exchange = collectives.Exchange()
        self._open(
            position.of if position.marks else later._replace(epoch=position.of.epoch),
            position.marks,
        )

    def _open(self, of: Pass, marks: tuple[Mark | None, ...]) -> None:
        self._lanes = Lanes(self._recipe.files, self._recipe.formats, of)
        every = enumerate(marks or [Mark()] * len(self._lanes))
        self._ledgers = {lane: Ledger(mark) for lane, mark in every if mark is not None}
        self._supply = Supply(self._workers, self._source, of, self._ledgers)
        self._has_given = bool(marks)  # Whether this pass is known to have any data.
        self._find_heirs()

    def _find_heirs(self) -> None:
        """The lane that serves the slots of each lane."""
        live, every = list(self._ledgers) or [0], range(len(self._lanes))
        self._heirs = np.array([live[bisect.bisect_left(live, lane) % len(live)] for lane in every])

    @property
    def _is_solo(self) -> bool:
        return self._taken < self._solo_steps

    @property
    def position(self) -> Position:
        ledgers = map(self._ledgers.get, range(len(self._lanes)))
        marks = tuple([ledger.mark if ledger else None for ledger in ledgers])
        return Position(self._lanes.of, self._steps, marks, self._rest, self._skipped)

    def take(self, owners: list[int], at_end: AtEnd) -> tuple[dict[int, Any], list[int]]:
        """Fill one slot for each item of `owners`, which is the rank that the slot belongs to.

        Returns:
            This rank's samples by their slots, and the slots of all ranks that were left empty.
        """
        samples: dict[int, Any] = {}
        empty, self.places = list(range(len(owners))), {}
        while empty:
            if len(self._rest) >= self._unit:
                row, self._rest = self._rest[: self._unit], self._rest[self._unit :]
                if owners[slot := empty.pop(0)] == self._rank:
                    samples[slot] = np.array(row, np.int64)
                    self.places[slot] = len(self._lanes), -len(self._rest)
            elif self._ledgers:
                empty = self._fill(empty, owners, samples)
            elif not self._has_given:
                raise OnwardError(
                    f"A whole pass over {self._recipe.files[0].shown} and the other files gave no "
                    "sample. They are empty, or `transform` drops all records or fails on them."
                )
            elif at_end is AtEnd.STOP or (at_end is AtEnd.TOP_UP and len(empty) == len(owners)):
                break
            else:
                self._open(self._later._replace(epoch=self._lanes.of.epoch + 1), ())
        self._steps, self._taken = self._steps + 1, self._taken + 1
        self._read_ahead(owners)
        return samples, empty

    def _lanes_of(self, count: int, steps: int) -> Array:
        lanes: Array = self._heirs[
            self._lanes.of_slots(count, range(self._steps, self._steps + steps))
        ]
        return lanes

    def _fill(self, empty: list[int], owners: list[int], samples: dict[int, Any]) -> list[int]:
        """Give each empty slot a sample of its lane. Return those whose lanes have ended."""
        lanes, rank, unit = self._lanes_of(len(owners), 1)[0].tolist(), self._rank, self._unit
        by_lane: dict[int, list[int]] = {}
        for slot in empty:
            by_lane.setdefault(lanes[slot], []).append(slot)
        own = {lane for lane, slots in by_lane.items() for s in slots if owners[s] == rank}
        own = set(by_lane) if self._is_solo else own
        wanted = {lane: len(slots) * unit for lane, slots in by_lane.items()}
        self._learn(wanted, {lane: units for lane, units in wanted.items() if lane in own})
        left: list[int] = []
        for lane, slots in by_lane.items():
            count = min(len(slots), max(0, self._ledgers[lane].ready) // unit)
            content = self._use(lane, count * unit, is_own=lane in own)
            rows = content.reshape(count, unit) if self._recipe.pack and lane in own else content
            samples.update((s, x) for s, x in zip(slots, rows, strict=False) if owners[s] == rank)
            if self._lanes.of.in_order:
                self.places |= {
                    s: (lane, self._ledgers[lane].used - (count - n) * unit)
                    for n, s in enumerate(slots[:count])
                }
            if count < len(slots):
                self._end_lane(lane, owners[slots[count]])
                left += slots[count:]
        return sorted(left)

    def _learn(self, wanted: dict[int, int], own: dict[int, int]) -> None:
        """Make sure that all ranks know whether these lanes have so many units."""
        ledgers = self._ledgers
        if all(ledgers[lane].ready >= n or ledgers[lane].stop for lane, n in wanted.items()):
            return
        self._supply.wait_for(own)
        own_news = self._lanes.of, self._supply.news()
        for of, news in [own_news] if self._is_solo else self._exchange(own_news):
            if of != self._lanes.of:
                raise OnwardError(_OTHER_PASS)
            for lane, number, chunk in news:
                # What happens to be ready differs by rank, and the ledgers must not.
                if not self._is_solo or (lane in wanted and ledgers[lane].ready < wanted[lane]):
                    ledgers[lane].add(number, chunk)
        if not all(ledgers[lane].ready >= n or ledgers[lane].stop for lane, n in wanted.items()):
            raise OnwardError(DIFFERENT)

    def _use(self, lane: int, units: int | None, *, is_own: bool) -> Any:
        """Move past a lane's next units, or past all that are left. Only its ranks get them."""
        ledger, pieces = self._ledgers[lane], []
        answers = (
            self._supply.contents(lane, ledger.ready if units is None else units) if is_own else {}
        )
        for number, chunk, part in ledger.use(units):
            self._has_given |= bool(chunk.units)
            for bad in chunk.bad:
                self._skip(bad)
            if is_own and part.start < part.stop:
                if answers[number].chunk.units != chunk.units:
                    raise OnwardError(DIFFERENT)
                pieces.append(answers[number].content[part])
        if not (self._recipe.pack and is_own):
            return [sample for piece in pieces for sample in piece]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.zeros(0, np.int64), *pieces])

    def _skip(self, bad: Bad) -> None:
        if bad.key in self._skipped:
            return
        if (count := len(self._skipped) + 1) > self._recipe.skip_bad:
            earlier = f" It is bad record number {count}." if count > 1 else ""
            raise OnwardError(
                f"{bad.message}{earlier} To go on without it, give `Shards` "
                f"`skip_bad={count}` or more.\n{bad.trace}".rstrip()
            )
        self._skipped += (bad.key,)
        self._on_skip(bad)

    def _end_lane(self, lane: int, reader: int) -> None:
        """The rank `reader` has read the lane to its end, and tells the others its last tokens."""
        ledger = self._ledgers[lane]
        has_rest = ledger.ready > 0
        rest = self._use(lane, None, is_own=self._is_solo or reader == self._rank)
        if ledger.stop and ledger.stop.error:
            raise OnwardError(ledger.stop.error)
        if has_rest:
            self._rests[lane] = (
                rest if self._is_solo else mesh.first_peers(self._exchange(rest))[reader]
            ).tolist()
        del self._ledgers[lane]
        # In the order of the lanes, the rows do not depend on the batch size.
        if not (self._lanes.of.in_order and self._ledgers):
            self._rest += tuple(token for n in sorted(self._rests) for token in self._rests.pop(n))
        self._supply.forget(lane)
        self._find_heirs()

    def _read_ahead(self, owners: list[int]) -> None:
        """Order what the next steps will need if they are like this one.

        Without workers that saves no time, but it spares several ranks an exchange in each step.
        """
        count = self._workers.count
        if not (self._ledgers and (count or (self._taken > self._solo_steps + 1))):
            return
        steps = max(
            _STEPS_AHEAD_OF_ROWS if self._recipe.pack and count else _STEPS_AHEAD, 2 * count
        )
        if self._taken > steps and self._taken % (_STEPS_AHEAD // 2):
            return  # Fewer and larger jobs cost less.
        lanes = self._lanes_of(len(owners), min(steps, self._taken))
        units = (np.bincount(lanes.ravel()) * self._unit).tolist()
        own = dict.fromkeys(lanes[:, np.array(owners) == self._rank].ravel().tolist())
        self._supply.order({lane: units[lane] for lane in own})
