"""Turning a lane's records into samples, in this process or in a worker."""

import contextlib
import dataclasses
import itertools
import struct
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.backends.protocol import Array
from onward.data import own_generators
from onward.data.shards.files import File
from onward.data.shards.formats import Format
from onward.data.shards.lanes import Lanes, Pass, Pointer, RawChunk, is_damage
from onward.data.source import read_seeded
from onward.dist.seeding import Seeder
from onward.errors import OnwardError


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of a `Shards`, checked."""

    files: tuple[File, ...]
    formats: tuple[Format, ...]  # One for each file.
    transform: Callable[[list[Any]], Any] | None
    pack: int | None
    lanes: int
    skip_bad: int

    def in_order(self, numbers: list[int]) -> "Recipe":
        files = tuple(self.files[number] for number in numbers)
        formats = tuple(self.formats[number] for number in numbers)
        return dataclasses.replace(self, files=files, formats=formats)


class Bad(NamedTuple):
    """A record that was left out, or the rest of a damaged file."""

    key: str  # It is the same in every pass, wherever the files are.
    message: str
    trace: str = ""  # Of an error in the user's code.


class Chunk(NamedTuple):
    """What every rank must know of a chunk. Only the ranks that use it have its content."""

    pointer: Pointer | None  # None stands for the end of the lane, and for an error.
    units: int = 0  # Its samples or, if they are packed, its tokens.
    bad: tuple[Bad, ...] = ()
    error: str = ""


class Mark(NamedTuple):
    """A lane's next sample, or its next token."""

    pointer: Pointer = Pointer()
    used: int = 0  # The units of that chunk that come before it.
    units: int = 0  # All that the chunk has, if some are used.


class Request(NamedTuple):
    """Asks for a chunk by its number. Numbers count from wherever the lane was first opened."""

    lane: int
    number: int
    known: Mark  # In an earlier chunk, or this one.
    known_number: int


class Answer(NamedTuple):
    chunk: Chunk
    content: Any = ()  # A list of samples, or an array of tokens.


class ChunkReader:
    """It keeps each lane open where the last request left it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._lanes: Lanes | None = None
        self._open: dict[int, tuple[int, Iterator[RawChunk]]] = {}  # With the next one's number.
        self._generators = own_generators.generators_in([recipe.transform])

    def read(self, of: Pass, requests: list[Request]) -> list[Answer]:
        if self._lanes is None or self._lanes.of != of:
            self._lanes, self._open = Lanes(self._recipe.files, self._recipe.formats, of), {}
        lanes, seeder = self._lanes, Seeder(of.seed)
        return [self._answer(lanes, request, seeder) for request in requests]

    def _answer(self, lanes: Lanes, request: Request, seeder: Seeder) -> Answer:
        number, chunks = self._open.pop(request.lane, (request.number + 1, None))
        if chunks is None or number > request.number:
            number, chunks = request.known_number, lanes.chunks(request.lane, request.known.pointer)
        try:
            raw = next(itertools.islice(chunks, request.number - number, None), None)
            self._open[request.lane] = request.number + 1, chunks
            if raw is None:
                return Answer(Chunk(None))
            piece, _, record, chunk = raw.pointer
            moment = f"shards/{lanes.of.epoch}/{request.lane}/{piece}/{record}/{chunk}"
            answer, (pointer, used, units) = self._made(raw, seeder, moment), request.known
            if used and raw.pointer == pointer and answer.chunk.units != units:
                # The transform has changed, so which of these records are used is not known.
                return Answer(answer.chunk._replace(units=used))
            return answer
        except OnwardError as error:
            return Answer(Chunk(None, error=str(error)))
        except Exception:
            return Answer(Chunk(None, error=f"Reading `Shards` failed:\n{traceback.format_exc()}"))

    def _made(self, raw: RawChunk, seeder: Seeder, moment: str) -> Answer:
        if raw.damage is not None:
            return Answer(Chunk(raw.pointer, 0, (self._damaged(raw.file, *raw.damage),)))
        bad: dict[int, Bad] = {}
        records = self._decoded(raw, bad)
        try:
            content = self._transformed(list(records.values()), seeder, moment)
        except Exception as error:
            if not is_damage(error):
                raise
            content = self._without_failing(raw, bad, seeder, moment, error)
        return Answer(Chunk(raw.pointer, len(content), tuple(bad.values())), content)

    def _decoded(self, raw: RawChunk, bad: dict[int, Bad]) -> dict[int, Any]:
        """The records by their offsets, without the `bad` ones. It adds to those."""
        decode, records = self._recipe.formats[raw.file].decode, {}
        for record, _, offset in raw.records:
            try:
                if offset not in bad:
                    records[offset] = decode(record)
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", None) or _described(error)
                bad[offset] = self._bad(raw.file, offset, f"is not JSON ({problem})")
        return records

    def _without_failing(
        self, raw: RawChunk, bad: dict[int, Bad], seeder: Seeder, moment: str, error: Exception
    ) -> Any:
        """Find the records on which `transform` fails, and transform the others."""
        known = len(bad)
        for offset, record in self._decoded(raw, bad).items():
            try:
                self._transformed([record], seeder, moment)
            except Exception as own:
                what = f"makes `transform` fail ({_described(own)})"
                bad[offset] = self._bad(raw.file, offset, what, traceback.format_exc())
        if len(bad) == known:
            raise error
        return self._transformed(list(self._decoded(raw, bad).values()), seeder, moment)

    def _transformed(self, records: list[Any], seeder: Seeder, moment: str) -> Any:
        if (transform := self._recipe.transform) is not None and records:
            # A transform may change its records, and be given them again if it fails.
            job = [each.copy() if type(each) is dict else each for each in records], moment
            records = read_seeded(lambda x: _listed(transform(x)), seeder, self._generators, job)
        return _joined(records) if self._recipe.pack else records

    def _bad(self, number: int, offset: int, what: str, trace: str = "") -> Bad:
        file, kind = self._recipe.files[number], self._recipe.formats[number]
        return Bad(f"{number}:{offset}", f"{file.shown}: {kind.place(file, offset)} {what}.", trace)

    def _damaged(self, number: int, offset: int | None, error: Exception) -> Bad:
        file, kind = self._recipe.files[number], self._recipe.formats[number]
        where = "from its start" if offset is None else f"after {kind.place(file, offset)}"
        message = (
            f"{file.shown} is cut or damaged, and cannot be read {where} ({_described(error)})."
        )
        trace = "".join(traceback.format_exception(error)) if kind.is_users else ""
        return Bad(f"{number}:damage", message, trace)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def _listed(samples: Any) -> list[Any]:
    if hasattr(samples, "keys") or isinstance(samples, str | bytes) or samples is None:
        raise OnwardError(
            f"`transform` returned a {type(samples).__name__}. It takes a list of records, and "
            'must return a list of samples, such as a tokenizer\'s `["input_ids"]`.'
        )
    return list(samples)


def _joined(sequences: list[Any]) -> Array:
    return np.frombuffer(bytearray().join(map(_as_int64, sequences)), np.int64)


def _as_int64(sequence: Any) -> bytes:
    if type(sequence) is list:
        with contextlib.suppress(struct.error):  # This is several times as fast as NumPy.
            return struct.Struct(f"{len(sequence)}q").pack(*sequence)
    ops = backends.tensors_of(sequence)
    array = np.asarray(ops.to_numpy(sequence) if ops else sequence)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise OnwardError(
            f"With `pack`, each sample must be a sequence of whole numbers, and one is "
            f"{repr(sequence)[:100]}. Give a `transform` that returns each record's tokens."
        )
    return array.astype(np.int64, copy=False).tobytes()
