"""What all ranks know of a pass: the chunks that are ready in each lane, and how much is used."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from onward.data.shards.chunks import Chunk, Mark
from onward.data.shards.lanes import Pass


class Position(NamedTuple):
    """Where a `Shards` stands between two steps. It does not depend on what was read ahead."""

    of: Pass
    steps: int = 0  # That have taken from it. This turns the slots' choice of lanes.
    marks: tuple[Mark | None, ...] = ()  # None for a lane that has ended. Empty at a pass's start.
    rest: tuple[int, ...] = ()  # The last tokens of lanes that have ended, for a row of their own.
    skipped: tuple[str, ...] = ()  # The key of each bad record so far.


class Ledger:
    """One lane's. It is the same on all ranks.

    Attributes:
        mark: The next unit.
        number: That of the chunk at `mark`.
        ready: The units in the known chunks, from `mark` on.
        used: The units that were used since this ledger was made.
        stop: The lane's end or an error, once one of them is known to follow those chunks.
    """

    def __init__(self, mark: Mark) -> None:
        self.mark, self.number, self.ready = mark, 0, -mark.used
        self.used = 0
        self.stop: Chunk | None = None
        self._chunks: collections.deque[Chunk] = collections.deque()

    @property
    def first_unknown(self) -> int:
        return self.number + len(self._chunks)

    def add(self, number: int, chunk: Chunk) -> None:
        """Several ranks may report one chunk."""
        if number != self.first_unknown or self.stop is not None:
            return
        if chunk.pointer is None:
            self.stop = chunk
        else:
            self._chunks.append(chunk)
            self.ready += chunk.units

    def use(self, units: int | None) -> Iterator[tuple[int, Chunk, slice]]:
        """Move past so many units, or past all chunks. Yield each chunk's number and used part."""
        while self._chunks and units != 0:
            chunk, number, start = self._chunks[0], self.number, self.mark.used
            assert chunk.pointer is not None
            end = chunk.units if units is None else min(chunk.units, start + units)
            count = end - start
            self.used += count
            self.ready, units = self.ready - count, None if units is None else units - count
            if end < chunk.units:
                self.mark = Mark(chunk.pointer, end, chunk.units)
            else:
                following = chunk.pointer._replace(chunk=chunk.pointer.chunk + 1)
                self.mark, self.number = Mark(following), number + 1
                self._chunks.popleft()
            yield number, chunk, slice(start, end)
