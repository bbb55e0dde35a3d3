"""Dealing a pass's files out to lanes, and cutting a lane into chunks.

A file is cut into pieces, and a lane is a row of pieces. A piece is read a window at a time. Each
window is shuffled and cut into chunks, and a chunk is what `transform` gets. None of this depends
on ranks or workers. Stored runs rely on all the numbers here.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onward.backends.protocol import Array
from onward.data.permutation import permute
from onward.data.shards.files import File
from onward.data.shards.formats import LARGE, Format, Raw, Share
from onward.errors import OnwardError

# Few files are cut until there are so many pieces. More would cost more, since most files must be
# read from their start for each piece.
_FEWEST_PIECES = 8
_WINDOW_BYTES, _WINDOW_RECORDS = 1 << 20, range(32, 4096)
_CHUNK_BYTES, _CHUNK_RECORDS = 1 << 15, 256
_GOLDEN_RATIO = 0.6180339887498949


class Pass(NamedTuple):
    """All that the order of one pass depends on, besides the files."""

    epoch: int
    files: int  # How many it reads. Files that were added later follow those.
    lanes: int
    seed: int
    shuffle: bool
    in_order: bool = False  # Whether the lanes, one after another, are to give the files' order.


class Pointer(NamedTuple):
    """A chunk's place in its lane."""

    piece: int = 0
    offset: int = 0  # Of its window in the file, or 0 for a piece's first window.
    record: int = 0  # The number of the records before that window.
    chunk: int = 0  # Its number in the window.


class RawChunk(NamedTuple):
    pointer: Pointer
    file: int
    records: list[Raw]
    # If the file is damaged here: the offset of its last good record or None, and the error.
    damage: tuple[int | None, Exception] | None = None


class Lanes:
    """The lanes of one pass. There are fewer than were asked for if there are few pieces."""

    def __init__(self, files: Sequence[File], formats: Sequence[Format], of: Pass) -> None:
        self.of, self._files, self._formats = of, files, formats
        sizes = np.array([file.size for file in files[: of.files]], np.int64)
        weights = 1 + sizes // LARGE
        self._parts = -(-weights * min(of.lanes, _FEWEST_PIECES) // weights.sum())
        for number in np.flatnonzero(self._parts > 1).tolist() if of.in_order else ():
            self._parts[number] = (
                self._parts[number] if formats[number].range_bytes(files[number]) else 1
            )
        for number in np.flatnonzero(weights > 1).tolist() if of.lanes > 1 else ():
            if size := formats[number].range_bytes(files[number]):
                self._parts[number] = max(self._parts[number], 1 + sizes[number] // size)
        self._ends = self._parts.cumsum()  # Of each file's pieces.
        self._order = np.arange(self._ends[-1], dtype=np.int64)
        if of.shuffle:
            self._order = permute(self._order, len(self._order), of.seed, f"pieces/{of.epoch}")
        loads = (weights / self._parts).repeat(self._parts)[self._order]
        reach = loads.cumsum()
        lane = ((reach - loads / 2) * (of.lanes / reach[-1])).astype(np.int64)
        self._stops = np.append(np.flatnonzero(np.diff(lane)) + 1, len(lane))
        self._reach = reach[self._stops - 1] / reach[-1]

    def __len__(self) -> int:
        return len(self._stops)

    def of_slots(self, count: int, steps: range) -> Array:
        """For each of the steps, the lane of each of its `count` samples.

        Neighbouring slots have neighbouring lanes, so a rank needs only its own part of the lanes.
        A lane with more data has more slots, so that all lanes end at about the same time.
        """
        phases = np.arange(steps.start + 1, steps.stop + 1) * _GOLDEN_RATIO % 1
        return np.asarray(self._reach.searchsorted((np.arange(count) + phases[:, None]) / count))

    def chunks(self, lane: int, start: Pointer) -> Iterator[RawChunk]:
        """The chunks from `start` on. That may point just past the last chunk of a window."""
        pieces = self._order[self._stops[lane - 1] if lane else 0 : self._stops[lane]]
        for number in range(start.piece, len(pieces)):
            first = start if number == start.piece else Pointer(number)
            chunks = self._chunks_of(int(pieces[number]), first)
            yield from (chunk for chunk in chunks if chunk.pointer >= start)

    def _chunks_of(self, piece: int, start: Pointer) -> Iterator[RawChunk]:
        number = int(self._ends.searchsorted(piece, side="right"))
        file, kind, parts = self._files[number], self._formats[number], int(self._parts[number])
        share, whole = Share(piece - int(self._ends[number]) + parts, parts), Share(0, 1)
        by_range, stride = (share, whole) if kind.range_bytes(file) else (whole, share)
        windows = _windows(kind.records(file, by_range, start.offset), start, stride)
        for pointer, window, size, damage in windows:
            if self.of.shuffle:
                key = f"window/{self.of.epoch}/{piece}/{pointer.record}"
                order = permute(np.arange(len(window)), len(window), self.of.seed, key)
                window = [window[index] for index in order.tolist()]
            count = max(1, min(_CHUNK_RECORDS, _CHUNK_BYTES * len(window) // max(size, 1)))
            firsts = range(0, len(window), count)
            for chunk, first in enumerate(firsts):
                yield RawChunk(pointer._replace(chunk=chunk), number, window[first : first + count])
            if damage is not None:
                yield RawChunk(pointer._replace(chunk=len(firsts)), number, [], damage)


def _windows(
    records: Iterator[Raw], start: Pointer, stride: Share
) -> Iterator[tuple[Pointer, list[Raw], int, Any]]:
    """Yield each window's pointer, records and bytes, and any damage that follows it."""
    pointer, window, size, raw = start._replace(chunk=0), list[Raw](), 0, None
    (own, parts), fewest, most = stride, _WINDOW_RECORDS.start, _WINDOW_RECORDS.stop
    try:
        for number, raw in enumerate(records, start.record):
            if number % parts != own:
                continue
            if len(window) >= (fewest if size >= _WINDOW_BYTES else most):
                yield pointer, window, size, None
                pointer, window, size = Pointer(start.piece, raw[2], number), [], 0
            window.append(raw)
            size += raw[1]
    except Exception as error:
        if not is_damage(error):
            raise
        yield pointer, window, size, (raw and raw[2], error)
    else:
        yield pointer, window, size, None


def is_damage(error: Exception) -> bool:
    """Whether the data may be to blame. An error of the machine might not come again."""
    is_of_machine = isinstance(
        error, OnwardError | MemoryError | ImportError | ConnectionError | TimeoutError
    )
    return not (is_of_machine or getattr(error, "errno", None))
