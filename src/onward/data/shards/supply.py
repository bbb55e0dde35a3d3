"""`Supply`: the chunks that this rank has asked its workers for, in one pass."""

import collections

from onward.data.shards.chunks import Answer, Chunk, Request
from onward.data.shards.lanes import Pass
from onward.data.shards.ledger import Ledger
from onward.data.shards.workers import Job, Workers
from onward.errors import OnwardError

_MOST_AHEAD = 256  # Chunks of one lane, however few samples they give.
DIFFERENT = (
    "Two ranks have made different samples of the same records. `read` and `transform` must not "
    "depend on the rank, on the clock, or on what they were given before."
)


class _Lane:
    def __init__(self) -> None:
        self.answers: dict[int, Answer] = {}  # By their numbers.
        self.asked: collections.deque[tuple[int, Job, int]] = collections.deque()
        self.next = 0  # The number to ask for next.
        self.units = 0  # In `answers`.
        self.has_stopped = False


class Supply:
    def __init__(self, workers: Workers, source: int, of: Pass, ledgers: dict[int, Ledger]) -> None:
        """It only reads the ledgers."""
        self._workers, self._source, self._of, self._ledgers = workers, source, of, ledgers
        self._lanes: dict[int, _Lane] = {}
        self._seats: dict[int, int] = {}  # The order in which the lanes were first wanted.
        self._units = self._chunks = 0  # Of all that has arrived.

    def _lane(self, lane: int) -> _Lane:
        """Without the chunks that other ranks have used up in the meantime."""
        own, number = self._lanes.get(lane) or _Lane(), self._ledgers[lane].number
        while own.answers and (first := next(iter(own.answers))) < number:
            own.units -= own.answers.pop(first).chunk.units
        while own.asked and own.asked[0][0] < number:
            own.asked.popleft()
        self._lanes[lane], own.next = own, max(own.next, number)
        return own

    def order(self, wanted: dict[int, int]) -> None:
        """Ask for the chunks that are likely to give these lanes so many units from their marks."""
        counts, per_chunk = {}, max(1, self._units // max(1, self._chunks))
        for lane, units in wanted.items():
            own = self._lane(lane)
            self._seats.setdefault(lane, len(self._seats))
            missing = units + self._ledgers[lane].mark.used - own.units
            if missing > 0 and not own.has_stopped:
                likely = -(-missing // per_chunk) if self._chunks else 1
                counts[lane] = min(likely, _MOST_AHEAD) - len(own.asked)
        self._ask({lane: count for lane, count in counts.items() if count > 0})

    def _ask(self, counts: dict[int, int]) -> None:
        # With more workers than lanes, several workers read one lane and share its chunks.
        workers = max(1, self._workers.count)
        sharing = -(-workers // max(1, len(self._seats)))
        requests: dict[int, list[Request]] = {}
        for turn in range(max(counts.values(), default=0)):
            for lane in (lane for lane, count in counts.items() if count > turn):
                number, ledger = self._lanes[lane].next + turn, self._ledgers[lane]
                worker = (self._seats[lane] * sharing + number % sharing) % workers
                request = Request(lane, number, ledger.mark, ledger.number)
                requests.setdefault(worker, []).append(request)
        asked = []
        for worker, each in requests.items():
            job = self._workers.submit(worker, self._source, self._of, each)
            asked += [(x.lane, x.number, job, index) for index, x in enumerate(each)]
        for lane, number, job, index in sorted(asked, key=lambda each: each[1]):
            self._lanes[lane].asked.append((number, job, index))
            self._lanes[lane].next = number + 1

    def _receive(self, lane: int, own: _Lane) -> None:
        """Wait for the lane's next chunk."""
        if not own.asked:
            self._seats.setdefault(lane, len(self._seats))
            self._ask({lane: 1})
        number, job, index = own.asked.popleft()
        own.answers[number] = answer = job.take(index)
        own.units += answer.chunk.units
        if answer.chunk.pointer is None:
            own.has_stopped = True
            own.asked.clear()
        else:
            self._units, self._chunks = self._units + answer.chunk.units, self._chunks + 1

    def wait_for(self, wanted: dict[int, int]) -> None:
        """Wait until these lanes have so many units from their marks, or have stopped."""
        while wanted:
            self.order(wanted)
            short = {}
            for lane, units in wanted.items():
                own, needed = self._lanes[lane], units + self._ledgers[lane].mark.used
                while own.asked and own.units < needed:
                    self._receive(lane, own)
                if own.units < needed and not own.has_stopped:
                    short[lane] = units
            wanted = short

    def news(self) -> list[tuple[int, int, Chunk]]:
        """The lane, the number and the facts of each chunk that is ready, and not in a ledger."""
        found = []
        for lane in self._lanes.keys() & self._ledgers.keys():
            own, number = self._lane(lane), self._ledgers[lane].first_unknown
            while own.asked and own.asked[0][1].is_done:
                self._receive(lane, own)
            while number in own.answers and self._ledgers[lane].stop is None:
                found.append((lane, number, own.answers[number].chunk))
                number += 1
        return found

    def contents(self, lane: int, units: int) -> dict[int, Answer]:
        """The chunks that have the lane's next units, by their numbers."""
        own, needed = self._lane(lane), units + self._ledgers[lane].mark.used
        while own.units < needed:
            if own.has_stopped:  # Another rank has read further than this one could.
                error = next(reversed(own.answers.values())).chunk.error
                raise OnwardError(error or DIFFERENT)
            self._receive(lane, own)
        return own.answers

    def forget(self, lane: int) -> None:
        self._lanes.pop(lane, None)
