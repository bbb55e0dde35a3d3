"""Writing only what has changed, by referring to the files of an earlier checkpoint.

Those files are hard links in the new checkpoint's folder, so each folder is whole by itself. Bytes
are compared with what is on the disk, so a part that has been damaged there is written again.
"""

import collections
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from onward.backends.protocol import Array
from onward.checkpoints import extents
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.extents import Extent
from onward.checkpoints.manifest import FileEntry
from onward.checkpoints.tensor_file import TensorFile, as_flat_bytes
from onward.errors import DamageError

_BLOCK = 1 << 20  # In bytes, as are the next three. Each block is shared or written as a whole.
_PROBE = 1 << 12  # Most blocks that differ do so at once.
_SMALLEST_TENSOR = 1 << 10
_LEAST_SAVED = 1 << 20
_LEAST_USED = 1 / 4  # Of a shared file, whose other bytes take room for nothing.
_MOST_FILES = 32


class Shared(NamedTuple):
    extents: dict[str, list[Extent]]  # Of each tensor that has bytes in a shared file.
    entries: dict[str, FileEntry]  # Of those files, for the manifest.


NOTHING = Shared({}, {})


def _inodes(checkpoint: Checkpoint) -> set[int]:
    with os.scandir(checkpoint.path) as entries:
        return {entry.inode() for entry in entries}


def source_for(earlier: list[Checkpoint], survivor: Checkpoint | None) -> Checkpoint | None:
    """The newest checkpoint that has no file in common with the `survivor`.

    That is the checkpoint on which a resume would fall back. So one damaged file never spoils both.
    """
    with contextlib.suppress(OSError):
        taken = _inodes(survivor) if survivor else set()
        return next((each for each in reversed(earlier) if taken.isdisjoint(_inodes(each))), None)
    return None


def link_unchanged(content: TensorFile, file: str, source: Checkpoint, draft: Path) -> Shared:
    """Link into `draft` those files of `source` that hold much of `content`."""
    file = file.replace(".scored.", ".")
    if file not in source.manifest.files or not _is_large(content):
        return NOTHING
    try:
        found = dict(_compared(content, file, source))
    except (OSError, DamageError, ValueError, KeyError, TypeError):  # Then it is all written.
        return NOTHING
    used: collections.Counter[str] = collections.Counter()
    for extent in (extent for pieces in found.values() for extent in pieces if extent.file):
        used[extent.file] += extent.length
    names, entries = {}, {}
    for name, size in used.most_common(_MOST_FILES):
        entry = source.manifest.files.get(name)
        if entry is None or size < max(_LEAST_SAVED, _LEAST_USED * entry.size):
            continue
        linked = name if name != file else extents.shared_name(source.step, entry.checksum, name)
        try:
            with contextlib.suppress(FileExistsError):  # The scored weights use it too.
                os.link(source.path / name, draft / linked)
        except OSError:  # This file system has no hard links.
            continue
        names[name], entries[linked] = linked, entry
    merged = {key: _merged(pieces, names) for key, pieces in found.items()}
    return Shared({k: x for k, x in merged.items() if any(each.file for each in x)}, entries)


def _is_large(content: TensorFile) -> bool:
    return sum(array.nbytes for _, array in content.own_tensors.values()) >= _LEAST_SAVED


def _compared(
    content: TensorFile, file: str, source: Checkpoint
) -> Iterator[tuple[str, list[Extent]]]:
    """Each tensor's blocks. Those that `source` has at the same place in it name their file."""
    earlier = extents.extents_in(extents.map_beside(source.path / file, file))
    with contextlib.ExitStack() as stack:
        opened: dict[str, IO[bytes]] = {}
        for key, (_, array) in content.own_tensors.items():
            if array.nbytes < _SMALLEST_TENSOR or key not in earlier:
                continue
            flat, blocks = as_flat_bytes(array), []
            for name, offset, length in _blocks(earlier[key], file):
                if not len(block := flat[:length]):
                    break
                if name not in opened:
                    opened[name] = stack.enter_context((source.path / name).open("rb", buffering=0))
                    if os.fstat(opened[name].fileno()).st_size != source.manifest.files[name].size:
                        raise DamageError(name)
                is_same = _has(opened[name], offset, block[:_PROBE]) and _has(
                    opened[name], offset, block
                )
                blocks.append(Extent(name if is_same else "", offset, len(block)))
                flat = flat[length:]
            yield key, [*blocks, Extent("", 0, len(flat))] if len(flat) else blocks


def _blocks(pieces: list[Extent], own_file: str) -> Iterator[Extent]:
    for name, offset, length in pieces:
        for start in range(0, length, _BLOCK):
            yield Extent(name or own_file, offset + start, min(_BLOCK, length - start))


def _has(file: IO[bytes], offset: int, block: Array) -> bool:
    file.seek(offset)
    return np.array_equal(np.frombuffer(file.read(len(block)), np.uint8), block)


def _merged(blocks: list[Extent], names: dict[str, str]) -> list[Extent]:
    """With the files' new names, and with neighbours joined. A file with no name is not used."""
    merged: list[Extent] = []
    for file, offset, length in blocks:
        name, last = names.get(file, ""), merged[-1] if merged else None
        if last and last.file == name and (not name or last.offset + last.length == offset):
            merged[-1] = last._replace(length=last.length + length)
        else:
            merged.append(Extent(name, offset, length))
    return merged
