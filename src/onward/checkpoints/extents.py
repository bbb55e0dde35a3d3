"""Where the bytes of a state file's tensors lie: in that file, or in shared files beside it."""

import functools
import json
import mmap
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from onward.backends.arrays import CARRIERS
from onward.backends.protocol import Array
from onward.checkpoints.lazy_tensors import Lazy
from onward.errors import DamageError

LONGEST_HEADER = 100_000_000  # safetensors' own limit.
HEAD_KEY = "onward"  # In the metadata: the format, the checksum, and what safetensors cannot say.


class Extent(NamedTuple):
    """Some consecutive bytes of a tensor."""

    file: str  # A shared file's name, or "" for the state file itself.
    offset: int
    length: int


def shared_name(step: int, checksum: str, file: str) -> str:
    """The name that a state file has in the later checkpoints that refer to it."""
    return f"shared-{step}-{checksum[:8]}-{file}"


def is_shared(name: str) -> bool:
    return bool(re.fullmatch(r"shared-\d+-[0-9a-f]{8}-\w[\w.-]*\.safetensors", name))


def map_file(file: IO[bytes]) -> Any:
    """The file may be closed or deleted afterwards. Writes to the result do not reach it."""
    is_empty = not os.fstat(file.fileno()).st_size
    return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def map_beside(path: Path, name: str) -> Any:
    """The content of a file in the folder of `path`."""
    if not (other := path.with_name(name)).is_file() or other.is_symlink():
        raise DamageError(f"{other} is {'a link' if other.is_symlink() else 'missing'}.")
    with other.open("rb") as file:
        return map_file(file)


def header_of(content: Any) -> tuple[dict[str, Any], dict[str, str], int]:
    """The entries of the tensors, the metadata, and the offset at which the values begin."""
    start = 8 + int.from_bytes(content[:8], "little")
    if start > min(len(content), LONGEST_HEADER + 8):
        raise ValueError
    header = json.loads(content[8:start])
    return header, header.pop("__metadata__", None) or {}, start


def extents_in(content: Any) -> dict[str, list[Extent]]:
    """Those of each tensor of a state file, with offsets from the start of their files."""
    header, metadata, start = header_of(content)
    found = {}
    for key, entry in header.items():
        first, last = entry["data_offsets"]
        found[key] = [Extent("", start + first, last - first)]
    for key, (_, _, stored) in json.loads(metadata[HEAD_KEY]).get("shared", {}).items():
        own = found[key][0].offset if key in found else 0
        found[key] = [Extent(name, offset + (0 if name else own), n) for name, offset, n in stored]
    return found


def in_pieces(
    shared: dict[str, Any], content: Any, content_of: Callable[[str], Any]
) -> dict[str, Lazy]:
    """The tensors that refer to shared files. `shared` has the type and the shape of each."""
    extents, found = extents_in(content), {}
    names = {extent.file for key in shared for extent in extents[key]} - {""}
    if not all(map(is_shared, names)):
        raise ValueError
    contents = {"": content} | {name: content_of(name) for name in names}
    for key, (dtype, shape, _) in shared.items():
        pieces = [np.frombuffer(contents[f], np.uint8, n, at) for f, at, n in extents[key]]
        size = np.prod(shape, dtype=np.int64) * np.dtype(CARRIERS.get(dtype, dtype)).itemsize
        if sum(map(len, pieces)) != size or np.dtype(CARRIERS.get(dtype, dtype)).hasobject:
            raise ValueError
        found[key] = Lazy(dtype, tuple(shape), functools.partial(_joined, dtype, shape, pieces))
    return found


def _joined(dtype: str, shape: list[int], pieces: list[Array]) -> tuple[str, Array]:
    flat = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    array = flat.view(CARRIERS.get(dtype, dtype)).reshape(shape)
    return dtype, array if array.flags.aligned else array.copy()
