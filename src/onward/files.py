"""Writing files so that a kill or a power cut leaves either the old content or all of the new."""

import datetime
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onward.errors import OnwardError


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    folder = path.is_dir()
    if folder and os.name == "nt":
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a new, empty file to write. It replaces `path` if the block ends without an error."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        draft.touch()
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def write_text(path: Path, text: str) -> None:
    """Replace the content of `path` in one step."""
    with replacing(path) as draft:
        draft.write_bytes(text.encode(errors="backslashreplace"))


def timestamp() -> str:
    """The local time with its zone, as stored files give it."""
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")


def unused(path: Path) -> Path:
    """`path`, or the first of `path-2`, `path-3`, ... that does not exist."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def local(path: str | os.PathLike[str], taker: str) -> Path:
    """Return a path that the user passed to the function named `taker`, and refuse a URL.

    `Path("s3://bucket/a")` would silently write to a local folder named `s3:`.
    """
    if "://" in os.fspath(path):
        raise OnwardError(f"`{taker}` takes a path, not a URL. For a run's files, set `mirror`.")
    return Path(path).expanduser()
