"""`SentFiles`: sending a run's whole files to the mirror when their content is not there yet."""

import hashlib
import math
import time
from pathlib import Path

import msgspec
import xxhash

from onward.storage import Location

# The checksum of each whole file in a mirror. Having this file also marks a folder as a mirror.
CHECKSUMS = ".mirror.json"

_INDEX_SECONDS = 600.0
_SETTLED_NANOSECONDS = 2 * 10**9  # A second write within this time may leave a file's time alone.


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def checksums_in(location: Location) -> dict[str, str]:
    try:
        return msgspec.json.decode((location / CHECKSUMS).read(), type=dict[str, str])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


class SentFiles:
    """The mirror's list of checksums may lack a file, and is never wrong about one."""

    def __init__(self, folder: Path, location: Location) -> None:
        self._folder, self._location = folder, location
        present = location.files()
        self._listed = {k: v for k, v in checksums_in(location).items() if k in present}
        self._checksums = dict(self._listed)  # Also of the files that are not listed yet.
        self._stamps: dict[str, tuple[int, ...]] = {}  # Of the files that need no second look.
        self._listed_at = -math.inf

    def _stamp(self, name: str) -> tuple[int, ...]:
        status = (self._folder / name).stat()
        return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino

    def send(self, name: str) -> None:
        try:
            if self._stamps.get(name) == (stamp := self._stamp(name)):
                return
            is_settled = time.time_ns() - stamp[0] > _SETTLED_NANOSECONDS
            if (content := checksum(self._folder / name)) != self._checksums.get(name):
                self._upload(name, content)
            if is_settled:
                self._stamps[name] = stamp
        except FileNotFoundError:
            if (self._folder / name).exists():  # Otherwise the script has just removed it.
                raise

    def _upload(self, name: str, content: str) -> None:
        self._checksums.pop(name, None)
        if name in self._listed:
            self._write_list({k: v for k, v in self._listed.items() if k != name})
        (self._location / name).upload(self._folder / name)
        if checksum(self._folder / name) == content:  # The script may have written meanwhile.
            self._checksums[name] = content

    def list_checksums(self, *, is_last: bool) -> None:
        """The list serves only later attempts, and may be long, so it is written seldom."""
        is_due = is_last or time.monotonic() > self._listed_at + _INDEX_SECONDS
        if is_due and self._checksums != self._listed:
            self._write_list(dict(self._checksums))
            self._listed_at = time.monotonic()

    def _write_list(self, checksums: dict[str, str]) -> None:
        (self._location / CHECKSUMS).write(msgspec.json.encode(checksums))
        self._listed = checksums
