"""The records of a file: JSON Lines, Parquet, WebDataset's tar files, or what `read` gives.

Each format lists a file's raw records from any offset on. An offset counts the bytes of the
uncompressed content or, in Parquet and with `read`, the records.
"""

import codecs
import contextlib
import gzip
import importlib
import itertools
import json
import posixpath
import sys
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from onward.data.shards.files import File, open_file
from onward.errors import OnwardError

# A raw record, about how many bytes it has, and its offset.
Raw = tuple[Any, int, int]

LARGE = 1 << 24  # In bytes. Below this, a file's size has no say in the order of the records.

_LONGEST_LINE = 1 << 28
_LINES_COUNTED_UP_TO = 1 << 30  # Beyond this byte, a message names the byte instead.
_GZIP, _ZSTD = (".gz", ".tgz"), (".zst", ".zstd")
_UNKNOWN_SIZE = 2048  # Of a record from `read`.


class Share(NamedTuple):
    """The part with this number, of a file that is cut into so many parts."""

    number: int
    parts: int

    def of(self, total: int) -> range:
        return range(total * self.number // self.parts, total * (self.number + 1) // self.parts)


def _imported(module: str, extra: str, file: File) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise OnwardError(
            f"Reading {file.name} needs `{module}`. Install onward's `{extra}` extra."
        ) from None


def _zstd(file: File) -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return _imported(module, "zstd", file)


@contextlib.contextmanager
def _uncompressed(file: File) -> Iterator[Any]:
    name = file.name.lower()
    with open_file(file) as opened:
        if name.endswith(_GZIP):
            yield gzip.GzipFile(fileobj=opened)
        elif name.endswith(_ZSTD):
            zstd = _zstd(file)  # Some corpora are compressed with `--long=31`.
            yield zstd.ZstdFile(opened, options={zstd.DecompressionParameter.window_log_max: 31})
        else:
            yield opened


class Format:
    is_users = False  # Whether reading runs the user's code.

    def range_bytes(self, file: File) -> int | None:
        """The size of the ranges to cut a file into, or None if it must be read from its start."""
        return None

    def records(self, file: File, share: Share, start: int) -> Iterator[Raw]:
        """Those of a range from offset `start` on or, if `start` is 0, from the range's start."""
        raise NotImplementedError

    def decode(self, raw: Any) -> Any:
        return raw

    def place(self, file: File, offset: int) -> str:
        return f"record {offset + 1}"


class JsonLines(Format):
    def range_bytes(self, file: File) -> int | None:
        is_plain = not file.name.lower().endswith(_GZIP + _ZSTD)
        return LARGE if is_plain and file.size >= LARGE else None

    def records(self, file: File, share: Share, start: int) -> Iterator[Raw]:
        """A line belongs to the range in which it begins."""
        own = share.of(file.size) if share.parts > 1 else range(sys.maxsize)
        with _uncompressed(file) as opened:
            offset = opened.seek(start or max(0, own.start - 1))
            if own.start and not start:
                offset += len(opened.readline(_LONGEST_LINE))
            end, read = own.stop, opened.readline
            while offset < end and (line := read(_LONGEST_LINE)):
                if len(line) == _LONGEST_LINE:
                    raise ValueError(f"A line has more than {_LONGEST_LINE >> 20} MiB")
                if not offset and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    raise OnwardError(f"{file.shown} is in UTF-16. Save it as UTF-8.")
                record = (line if offset else line.removeprefix(codecs.BOM_UTF8)).strip()
                if not offset and record in (b"[", b"{"):
                    raise OnwardError(
                        f"{file.shown} is one JSON document, and not one to a line. Give `read=`, "
                        "such as `lambda path: json.load(open(path))`."
                    )
                if record:
                    yield record, len(record), offset
                offset += len(line)

    def decode(self, raw: bytes) -> Any:
        try:
            return msgspec.json.decode(raw)
        except (msgspec.DecodeError, UnicodeError):
            # Python's own parser is slower, but takes the NaN and lone surrogates that it writes.
            return json.loads(raw.decode("utf-8-sig"))

    def place(self, file: File, offset: int) -> str:
        if offset > _LINES_COUNTED_UP_TO:
            return f"byte {offset}"
        lines = 1
        with _uncompressed(file) as opened:
            while offset and (block := opened.read(min(offset, 1 << 20))):
                lines, offset = lines + block.count(b"\n"), offset - len(block)
        return f"line {lines}"


class Parquet(Format):
    def range_bytes(self, file: File) -> int | None:
        return 8 * LARGE

    def records(self, file: File, share: Share, start: int) -> Iterator[Raw]:
        parquet = _imported("pyarrow.parquet", "parquet", file)
        with open_file(file) as opened:
            table = parquet.ParquetFile(opened, buffer_size=1 << 20, pre_buffer=False)
            own, end = share.of(table.metadata.num_rows), 0
            start = start or own.start
            for number in range(table.num_row_groups):
                group = table.metadata.row_group(number)
                row, end = end, end + group.num_rows
                if row >= own.stop or end <= start or row == end:
                    continue
                size = group.total_byte_size // group.num_rows + 1
                rows = max(1, min(1024, (1 << 18) // size))
                for batch in table.iter_batches(rows, [number], use_threads=False):
                    first, stop = max(row, start), min(row + len(batch), own.stop)
                    if first < stop:
                        records = batch.slice(first - row, stop - first).to_pylist()
                        yield from zip(records, itertools.repeat(size), itertools.count(first))
                    if (row := row + len(batch)) >= own.stop:
                        return

    def place(self, file: File, offset: int) -> str:
        return f"row {offset + 1}"


class Tar(Format):
    """A record has the bytes of neighbouring files that differ only in their suffixes."""

    def records(self, file: File, share: Share, start: int) -> Iterator[Raw]:
        record: dict[str, Any] = {}
        size = 0
        with _uncompressed(file) as opened:
            opened.seek(start)
            for member, content in _members(opened):
                folder, name = posixpath.split(member.name)
                stem, _, suffix = name.partition(".")
                if not (stem and suffix):  # Such as the hidden files that macOS adds.
                    continue
                if (key := posixpath.join(folder, stem)) != record.get("__key__"):
                    if record:
                        yield record, size, start
                    record, size, start = {"__key__": key}, 0, member.offset
                if suffix.lower() in record:
                    raise ValueError(f"{member.name} is in the archive twice")
                record[suffix.lower()], size = content, size + len(content)
        if record:
            yield record, size, start

    def place(self, file: File, offset: int) -> str:
        return f"the sample at byte {offset}"


def _members(opened: Any) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    archive: Any = tarfile.TarFile(fileobj=opened, encoding="utf-8")
    while member := archive.next():
        archive.members.clear()  # It would keep every header.
        if member.isfile():
            if len(content := opened.read(member.size)) < member.size:
                raise EOFError(f"It ends within {member.name}")
            yield member, content
    # `tarfile` takes a header that is cut or damaged for the end of the archive.
    opened.seek(archive.offset)
    if opened.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("A header is missing or damaged")
    while opened.read(1 << 16):  # A compressed file's checksum is at its end.
        pass


class ByFunction(Format):
    is_users = True

    def __init__(self, read: Callable[[str], Iterable[Any]]) -> None:
        self._read = read

    def records(self, file: File, share: Share, start: int) -> Iterator[Raw]:
        numbered = zip(self._read(file.path), itertools.repeat(_UNKNOWN_SIZE), itertools.count())
        yield from itertools.islice(numbered, start, None)


def format_of(file: File) -> Format:
    """It raises now if a library is missing, and not when the file's turn comes."""
    name = file.name.lower()
    stem, suffix = posixpath.splitext(name)
    if suffix in _ZSTD:
        _zstd(file)
    if suffix == ".parquet":
        _imported("pyarrow.parquet", "parquet", file)
        return Parquet()
    inner = posixpath.splitext(stem)[1] if suffix in (".gz", *_ZSTD) else suffix
    if inner in (".jsonl", ".ndjson", ".json"):
        return JsonLines()
    if inner in (".tar", ".tgz"):
        return Tar()
    raise OnwardError(
        f"`Shards` cannot tell the format of {file.shown}. It knows `.jsonl` and `.tar`, also "
        "with `.gz` or `.zst`, and `.parquet`. Narrow the glob, or give `read=`, a function from "
        "a path to its records."
    )
