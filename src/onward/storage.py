"""Files on any file system that fsspec reaches.

Object storage such as S3 has no append, no rename and no folders, so nothing here relies on them.
"""

import bisect
import contextlib
import os
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.files import replacing

PARTS = ".parts"
_FEW_PARTS = 32
_TAIL = 1 << 16
_SFTP = ("sftp://", "ssh://")


def is_url(location: object) -> bool:
    return "://" in str(location)


def common_length(first: bytes, second: bytes) -> int:
    """The length of the longest start that both have."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(lengths, False, key=lambda n: first[:n] != second[:n])


def open_filesystem(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for `url`, and the path within it."""
    from fsspec.core import url_to_fs

    try:
        # A cached listing would hide what other machines have written. SFTP has no such cache, and
        # fsspec would hand out a cached connection again after it has broken.
        is_sftp = url.startswith(_SFTP)
        options = {"skip_instance_cache": True} if is_sftp else {"use_listings_cache": False}
        filesystem, path = url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise OnwardError(f"Cannot reach {url.partition('://')[0]}:// URLs: {error}") from None
    return filesystem, path


class Location:
    """A file or a prefix, by its path or URL. A file that is written appears whole or not at all.

    Attributes:
        url: The path or URL as it was given.
        path: The name that the file system uses, such as `bucket/key`.
    """

    def __init__(self, url: str | os.PathLike[str], _opened: tuple[Any, str] | None = None) -> None:
        self.url = os.fspath(url).rstrip("/")
        self._filesystem, self.path = _opened or open_filesystem(self.url)
        self._local = "local" in self._filesystem.protocol
        self._has_folders = self._local or "sftp" in self._filesystem.protocol

    def __truediv__(self, name: str) -> "Location":
        return self.beside(f"/{name}")

    def beside(self, suffix: str) -> "Location":
        """Return the location with `suffix` added to this name, on the same file system."""
        return Location(self.url + suffix, (self._filesystem, self.path + suffix))

    def files(self) -> dict[str, int]:
        """The size of each file below this prefix, by its relative name."""
        found = self._filesystem.find(self.path, detail=True)
        prefix = self.path.strip("/") + "/"
        # Older versions of fsspec give a file that is asked for by its own path no details.
        sizes = {name.lstrip("/"): info.get("size", 0) for name, info in found.items()}
        return {
            name[len(prefix) :]: size for name, size in sizes.items() if name.startswith(prefix)
        }

    def folders(self) -> list[str]:
        """The names directly below this prefix."""
        with contextlib.suppress(FileNotFoundError):
            names = self._filesystem.ls(self.path, detail=False)
            return sorted(posixpath.basename(name.rstrip("/")) for name in names)
        return []

    def size(self) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return int(self._filesystem.size(self.path))
        return None

    def read(self, start: int | None = None) -> bytes:
        content: bytes = self._filesystem.cat_file(self.path, start=start)
        return content

    def write(self, content: bytes) -> None:
        with self._writing(self.path) as path:
            self._filesystem.pipe_file(path, content)

    def upload(self, file: Path) -> None:
        with self._writing(self.path) as path:
            self._filesystem.put_file(str(file), path)

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            self._filesystem.get_file(self.path, str(draft))

    def copy_to(self, other: "Location") -> bool:
        """Copy a file that never changes, if that needs no upload. Return whether it was done."""
        try:
            if self._local:
                os.makedirs(posixpath.dirname(other.path), exist_ok=True)
                Path(other.path).unlink(missing_ok=True)
                os.link(self.path, other.path)
            elif not self._has_folders:
                self._filesystem.cp_file(self.path, other.path)
        except (OSError, NotImplementedError):
            return False
        return self._local or not self._has_folders

    def move_to(self, other: "Location", last: Callable[[str], int]) -> None:
        """Move all files below this prefix. An object store copies them, and then removes them.

        Files are copied in the order that `last` gives their names, and removed in the reverse.
        """
        if self._has_folders:
            rename = os.rename if self._local else self._filesystem.mv
            rename(self.path, other.path)
            return
        names = sorted(self.files(), key=last)
        for name in names:
            with self._writing((other / name).path) as path:
                self._filesystem.cp_file((self / name).path, path)
        for name in reversed(names):
            (self / name).remove()

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self.path)
        if self._has_folders:
            with contextlib.suppress(OSError):
                self._filesystem.rmdir(posixpath.dirname(self.path))

    @contextlib.contextmanager
    def _writing(self, path: str) -> Iterator[str]:
        """Yield the name to write to. Except in an object store, it is a draft for `path`."""
        folder, name = posixpath.split(path)
        if "s3" not in self._filesystem.protocol:  # On S3 this would try to make the bucket.
            self._filesystem.makedirs(folder, exist_ok=True)
        if self._local:
            with replacing(Path(path)) as draft:
                yield str(draft)
        elif self._has_folders:
            yield f"{folder}/.{name}.partial"
            self._filesystem.mv(f"{folder}/.{name}.partial", path)
        else:
            yield path


class GrowingFile:
    """A file that grows on a file system with no append.

    New bytes go to `NAME.parts/OFFSET`. Once there are many parts, and together they are as large
    as `NAME`, they are joined onto it. So the traffic stays linear in the file's size.
    """

    def __init__(self, location: Location) -> None:
        self._joined = location
        self._parts = location.beside(PARTS)
        self._layout: tuple[int, dict[int, int]] | None = None

    def _sizes(self) -> tuple[int, dict[int, int]]:
        """The size of the joined file, and of each part by its offset."""
        if self._layout is None:
            parts = {int(n): size for n, size in self._parts.files().items() if n.isdecimal()}
            self._layout = self._joined.size() or 0, dict(sorted(parts.items()))
        return self._layout

    def _part(self, offset: int) -> Location:
        return self._parts / f"{offset:015d}"

    def _following(self) -> list[int]:
        """The parts that continue the joined file without a gap."""
        end, parts = self._sizes()
        offsets = []
        while parts.get(end):
            offsets.append(end)
            end += parts[end]
        return offsets

    def size(self) -> int:
        joined, parts = self._sizes()
        return joined + sum(parts[offset] for offset in self._following())

    def read(self, start: int = 0) -> bytes:
        """The content from byte `start` on, which is counted from the end if it is negative."""
        try:
            return self._read(start)
        except FileNotFoundError:  # A live run has just joined the parts.
            self._layout = None
            return self._read(start)

    def _read(self, start: int) -> bytes:
        (joined, parts), content = self._sizes(), []
        start = start if start >= 0 else max(0, self.size() + start)
        for offset, length in [(0, joined), *((each, parts[each]) for each in self._following())]:
            if (skipped := max(0, start - offset)) < length:
                piece = self._part(offset) if offset else self._joined
                content.append(piece.read(skipped or None)[: length - skipped])
        return b"".join(content)

    def length_in_common(self, file: Path) -> int:
        """How many bytes at its start a local file has too. If the last ones agree, all do."""
        with file.open("rb") as local:
            end = min(self.size(), os.fstat(local.fileno()).st_size)
            local.seek(start := max(0, end - _TAIL))
            if self.read(start)[: end - start] == local.read(end - start):
                return end
            local.seek(0)
            return common_length(self.read(), local.read(end))

    def append(self, content: bytes) -> None:
        if not content:
            return
        end, (joined, parts) = self.size(), self._sizes()
        self._layout = None  # If the write fails, it may still have arrived, so list again.
        (self._part(end) if end else self._joined).write(content)
        self._layout = (joined, {**parts, end: len(content)}) if end else (len(content), parts)
        if len(parts) >= _FEW_PARTS and end >= 2 * joined:
            self.join_parts()

    def join_parts(self) -> None:
        """Write the whole content to `NAME`, and remove the parts."""
        if parts := self._sizes()[1]:
            content = self.read()
            self._layout = None
            self._joined.write(content)
            for offset in parts:
                self._part(offset).remove()

    def cut(self, size: int) -> None:
        """Keep only the first `size` bytes."""
        joined, parts = self._sizes()
        self._layout = None
        # Work from the end. Otherwise an interruption could leave old parts behind a gap, and they
        # would count as content again once the file had grown up to them.
        for offset, length in reversed([(0, joined), *parts.items()]):
            piece = self._part(offset) if offset else self._joined
            if offset >= size and length:
                piece.remove()
            elif offset + length > size:
                piece.write(piece.read()[: size - offset])
