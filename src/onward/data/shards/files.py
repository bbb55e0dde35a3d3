"""Finding the files of a `Shards`, and reading their bytes from a disk or through fsspec."""

import collections
import functools
import glob
import io
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import xxhash

from onward import storage
from onward.errors import OnwardError

_RETRY_SECONDS = (0.1, 0.5, 2, 5, 15, 30, 60)
_LOCAL_BUFFER, _REMOTE_BUFFER = 1 << 16, 1 << 21
_HASHED_WHOLE, _HASHED_END = 1 << 20, 1 << 16
_REMOTE_THREADS = 32
_NUMBERS = re.compile(r"\{(\d{1,7})\.\.(\d{1,7})\}")
_STAMPS = ("ETag", "etag", "mtime", "LastModified", "last_modified")


class File(NamedTuple):
    path: str  # Or a URL.
    size: int
    stamp: str  # It changes whenever the content does. It is empty if the store has none.

    @property
    def name(self) -> str:
        is_web = self.path.startswith(("http://", "https://"))
        return posixpath.basename(self.path.partition("?")[0] if is_web else self.path)

    @property
    def shown(self) -> str:
        """The path without a password or a query, for messages."""
        if not storage.is_url(self.path):
            return self.path
        return re.sub(r"(?<=://)[^/]*@", "", self.path).partition("?")[0]


def _with_retries[T](what: str, call: Callable[[], T]) -> T:
    waits = iter(_RETRY_SECONDS)
    while True:
        try:
            return call()
        except OnwardError:
            raise
        except Exception as error:
            is_final = isinstance(error, FileNotFoundError | PermissionError)
            if is_final or (wait := next(waits, None)) is None:
                raise OnwardError(f"Cannot read {what}: {type(error).__name__}.") from error
            time.sleep(wait)


def for_each[T](function: Callable[[Any], T], items: list[Any], *, remote: bool) -> list[T]:
    """Requests to a remote store are made side by side."""
    if not remote:
        return list(map(function, items))
    with ThreadPoolExecutor(_REMOTE_THREADS) as threads:
        return list(threads.map(function, items))


def find(patterns: Any) -> list[File]:
    """The files in the order of the patterns. Those of one glob are sorted."""
    given = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
    given = sorted(given, key=str) if isinstance(given, set | frozenset) else given
    if not isinstance(given, Iterable) or not (given := list(given)):
        raise OnwardError(f"`Shards` was given {patterns!r}. Give it a glob, or a list of files.")
    if wrong := [each for each in given if not isinstance(each, str | os.PathLike)]:
        raise OnwardError(f"`Shards` takes paths and URLs, not a {type(wrong[0]).__name__}.")
    names = [name for pattern in given for name in _expanded(os.fspath(pattern))]
    matches = for_each(_matches, names, remote=any(map(storage.is_url, names)))
    files = [file for each in matches for file in each]
    [(path, count)] = collections.Counter(file.path for file in files).most_common(1)
    if count > 1:
        raise OnwardError(
            f"{File(path, 0, '').shown} is given twice, so a pass would repeat its records. To "
            "give some files more weight, use a `Mix`."
        )
    return files


def _expanded(pattern: str) -> list[str]:
    """`a-{08..10}` stands for `a-08`, `a-09` and `a-10`."""
    if (match := _NUMBERS.search(pattern)) is None or os.path.exists(pattern):
        return [pattern]
    numbers = (str(n).zfill(len(match[1])) for n in range(int(match[1]), int(match[2]) + 1))
    ends = _expanded(pattern[match.end() :])
    return [pattern[: match.start()] + n + end for n in numbers for end in ends] or [pattern]


def _matches(pattern: str) -> list[File]:
    shown = File(pattern, 0, "").shown
    if storage.is_url(pattern):
        found = _with_retries(shown, functools.partial(_remote_matches, pattern))
    else:
        path = os.path.abspath(os.path.expanduser(pattern))
        paths = [path] if os.path.exists(path) else _globbed(os.path.expanduser(pattern))
        found = [_local_file(each) for each in paths if not os.path.isdir(each)]
    if not found:
        problem = f"{shown} is a folder" if os.path.isdir(pattern) else f"No file matches {shown}"
        raise OnwardError(f"{problem}. `Shards` takes files, or a glob such as `data/*.jsonl`.")
    return sorted(found)


def _globbed(pattern: str) -> list[str]:
    return list(map(os.path.abspath, glob.glob(pattern, recursive=True)))


def _local_file(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise OnwardError(f"Cannot read {path}: {error.strerror}.") from None
    return File(path, status.st_size, str(status.st_mtime_ns))


def _remote_matches(pattern: str) -> list[File]:
    filesystem, path = storage.open_filesystem(pattern)
    if re.search(r"[*\[]", path.partition("?")[0]) or ("?" in path and "http" not in pattern[:4]):
        # What stands before the path, such as a host, is the same for all matches.
        start = pattern[: pattern.rindex(path.lstrip("/"))]
        matches = filesystem.glob(path, detail=True).items()
        found = {start + name.lstrip("/"): info for name, info in matches}
    else:
        found = {pattern: filesystem.info(path)}
    if any(info.get("size") is None for info in found.values()):
        raise OnwardError(f"The server does not tell the size of {File(pattern, 0, '').shown}.")
    return [
        File(url, info["size"], next((str(info[key]) for key in _STAMPS if key in info), ""))
        for url, info in found.items()
        if info["type"] != "directory"
    ]


class _Remote(io.RawIOBase):
    """Reads by ranges, so that a failed request can simply be made again."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._opened: tuple[Any, str] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        if (count := min(len(buffer), self._file.size - start)) <= 0:
            return 0
        content = _with_retries(self._file.shown, lambda: self._range(start, start + count))
        if len(content) != count:
            raise OnwardError(
                f"{self._file.shown} gave {len(content)} bytes for a range of {count}. It has "
                "changed since the run began, or its server does not serve ranges."
            )
        buffer[:count], self._position = content, start + count
        return count

    def _range(self, start: int, end: int) -> bytes:
        opened, self._opened = self._opened, None  # After a failure, connect anew.
        filesystem, path = opened or storage.open_filesystem(self._file.path)
        content: bytes = filesystem.cat_file(path, start=start, end=end)
        self._opened = filesystem, path
        return content


def open_file(file: File, buffer: int = _REMOTE_BUFFER) -> BinaryIO:
    if storage.is_url(file.path):
        return io.BufferedReader(_Remote(file), buffer)
    if (size := _local_file(file.path).size) != file.size:
        raise OnwardError(
            f"{file.path} had {file.size} bytes when `Shards` was made, and now has {size}. A "
            "file must not change while it is in use."
        )
    return open(file.path, "rb", buffering=_LOCAL_BUFFER)


def checksum(file: File) -> str:
    """Of a small file's whole content, and of a large file's two ends."""
    with open_file(file, _HASHED_END) as opened:
        digest = xxhash.xxh3_64(
            opened.read(_HASHED_WHOLE if file.size <= _HASHED_WHOLE else _HASHED_END)
        )
        if file.size > _HASHED_WHOLE:
            opened.seek(-_HASHED_END, os.SEEK_END)
            digest.update(opened.read(_HASHED_END))
    return digest.hexdigest()
