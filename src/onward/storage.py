"""Files on any store that fsspec reaches. Assumes no append, no rename and no folders."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.files import replacing

PARTS = ".parts"
_FEW_PARTS = 32


def is_url(place: object) -> bool:
    return "://" in str(place)


class Location:
    """A file or a prefix on a store. A file appears whole or not at all."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        import fsspec

        self.url = os.fspath(url).rstrip("/")
        # A cached listing would hide what other machines have written.
        options: dict[str, Any] = {"use_listings_cache": False}
        try:
            self._store, self._path = fsspec.url_to_fs(self.url, **options)
        except (ImportError, ValueError) as error:
            raise OnwardError(
                f"Cannot reach {self.url.partition('://')[0]}:// URLs: {error}"
            ) from None
        self._local = "local" in self._store.protocol

    def __truediv__(self, name: str) -> "Location":
        return self.beside(f"/{name}")

    def beside(self, suffix: str) -> "Location":
        """The place whose name is this one's with `suffix` added."""
        other: Location = object.__new__(Location)
        vars(other).update(vars(self), url=self.url + suffix, _path=self._path + suffix)
        return other

    def files(self) -> dict[str, int]:
        """The size of each file below this prefix, by its relative name."""
        found = self._store.find(self._path, detail=True)
        prefix = self._path.strip("/") + "/"
        sizes = {name.lstrip("/"): info["size"] for name, info in found.items()}
        return {
            name[len(prefix) :]: size for name, size in sizes.items() if name.startswith(prefix)
        }

    def folders(self) -> list[str]:
        """The names directly below this prefix."""
        with contextlib.suppress(FileNotFoundError):
            names = self._store.ls(self._path, detail=False)
            return sorted(posixpath.basename(name.rstrip("/")) for name in names)
        return []

    def size(self) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return int(self._store.size(self._path))
        return None

    def read(self) -> bytes:
        content: bytes = self._store.cat_file(self._path)
        return content

    def write(self, content: bytes) -> None:
        with self._draft() as path:
            self._store.pipe_file(path, content)

    def upload(self, file: Path) -> None:
        with self._draft() as path:
            self._store.put_file(str(file), path)

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            self._store.get_file(self._path, str(draft))

    def copy_to(self, other: "Location") -> None:
        with other._draft() as path:
            self._store.cp_file(self._path, path)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._store.rm_file(self._path)
        if self._local:
            with contextlib.suppress(OSError):
                os.rmdir(posixpath.dirname(self._path))

    @contextlib.contextmanager
    def _draft(self) -> Iterator[str]:
        if not self._local:
            if "s3" not in self._store.protocol:  # There it would try to make the bucket.
                self._store.makedirs(posixpath.dirname(self._path), exist_ok=True)
            yield self._path
            return
        Path(self._path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(self._path)) as draft:
            yield str(draft)


class GrowingFile:
    """A file that grows on a store with no append.

    New bytes go to `NAME.parts/OFFSET`. When the parts outweigh `NAME` they are joined onto it,
    so the traffic stays linear in the file's size.
    """

    def __init__(self, place: Location) -> None:
        self._place = place
        self._parts = place.beside(PARTS)
        self._layout: tuple[int, dict[int, int]] | None = None

    def _sizes(self) -> tuple[int, dict[int, int]]:
        """The size of the joined file, and of each part by its offset."""
        if self._layout is None:
            parts = {int(n): size for n, size in self._parts.files().items() if n.isdecimal()}
            self._layout = self._place.size() or 0, dict(sorted(parts.items()))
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

    def read(self) -> bytes:
        joined = self._place.read() if self._sizes()[0] else b""
        self._layout = len(joined), self._sizes()[1]
        return b"".join([joined, *(self._part(offset).read() for offset in self._following())])

    def append(self, content: bytes) -> None:
        if not content:
            return
        end, (joined, parts) = self.size(), self._sizes()
        self._layout = None  # After a failure, only the store knows whether the write arrived.
        (self._part(end) if end else self._place).write(content)
        self._layout = (joined, {**parts, end: len(content)}) if end else (len(content), parts)
        if len(parts) >= _FEW_PARTS and end >= 2 * joined:
            self.join_parts()

    def join_parts(self) -> None:
        """Make it one file."""
        if parts := self._sizes()[1]:
            content = self.read()
            self._layout = None
            self._place.write(content)
            for offset in parts:
                self._part(offset).remove()

    def cut(self, size: int) -> None:
        """Keep only the first `size` bytes."""
        joined, parts = self._sizes()
        self._layout = None
        # From the end, so that an interruption leaves no gap for stale parts to hide behind.
        for offset, length in reversed([(0, joined), *parts.items()]):
            piece = self._part(offset) if offset else self._place
            if offset >= size and length:
                piece.remove()
            elif offset + length > size:
                piece.write(piece.read()[: size - offset])
