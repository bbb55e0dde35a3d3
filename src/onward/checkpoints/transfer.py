"""Sending a checkpoint's file from rank 0 to the machines that do not share its disk.

The file travels in pieces, and each such machine writes it once, to a temporary file that all its
ranks map. So no rank holds the file in its own memory.
"""

import contextlib
import dataclasses
import socket
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from onward.checkpoints import extents
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.tensor_file import TensorFile
from onward.dist import collectives, world
from onward.errors import CheckpointError

_PIECE = 1 << 24  # Bytes that are sent at a time.


class _Copy(NamedTuple):
    """A machine's temporary file. It has no name, so it goes when its last user ends."""

    file: IO[bytes]
    is_writer: bool  # Whether this rank is the one that fills it.


def read_from_main(checkpoint: Checkpoint, file: str, *, wanted: bool) -> TensorFile | None:
    """The content of one of rank 0's files, or None if it is not `wanted`. All ranks must call."""

    def check() -> list[str]:
        checkpoint.read(file, verify=False)
        return [file, *checkpoint.shared_by(file)]

    names = collectives.decided_by_main(check)
    is_lacking = wanted and not world.is_main() and not checkpoint.is_on_this_machine()
    contents = {}
    for name in names if any(collectives.gather(is_lacking)) else ():
        with contextlib.ExitStack() as stack:
            copy = _copy_on_this_machine(stack, is_lacking=is_lacking)
            _send(checkpoint, name, copy.file if copy and copy.is_writer else None)
            if copy:
                contents[name] = extents.map_file(copy.file)
    received = dataclasses.replace(checkpoint, contents=contents)
    return received.read(file, verify=False) if wanted else None


def _copy_on_this_machine(stack: contextlib.ExitStack, *, is_lacking: bool) -> _Copy | None:
    """Each rank that lacks the file offers an empty one, and takes the first that it can see."""
    machine, copy = socket.gethostname(), None
    with contextlib.ExitStack() as named:
        own = None
        if is_lacking:
            own = Path(named.enter_context(tempfile.NamedTemporaryFile(prefix="onward-")).name)
        offers = [path for host, path in collectives.gather((machine, own)) if host == machine]
        if is_lacking:
            first = next(path for path in offers if path and path.exists())
            copy = _Copy(stack.enter_context(first.open("r+b", buffering=0)), first == own)
        collectives.barrier()  # The names must last until all ranks have opened their choice.
    return copy


def _send(checkpoint: Checkpoint, file: str, target: IO[bytes] | None) -> None:
    """When this returns, every rank's `target` is complete. All ranks must call."""
    size, failure = checkpoint.manifest.files[file].size, None
    whole = np.memmap(checkpoint.path / file, np.uint8, "c") if world.is_main() else None
    buffer = np.empty(min(size, _PIECE), np.uint8)
    for start in range(0, size, _PIECE):
        piece = buffer[: size - start]
        if whole is not None:
            piece[...] = whole[start : start + _PIECE]
        world.group().broadcast(piece, 0)
        try:
            while target is not None and len(piece):  # A write may take only a part.
                piece = piece[target.write(piece.data) :]
        except OSError as error:  # This rank goes on receiving, since the others go on too.
            target, failure = None, f"{tempfile.gettempdir()}: {error.strerror}"
    for rank, problem in enumerate(collectives.gather(failure)):
        if problem:
            raise CheckpointError(
                f"Rank {rank} does not see {checkpoint.path}, and cannot write a copy of {file} "
                f"({size:,} bytes) to {problem}. Set TMPDIR to a folder with room for it."
            )
