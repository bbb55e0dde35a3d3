"""Which rank writes which file of a checkpoint.

Rank 0 saves everything. Another rank saves its shards, and each object whose checksum differs from
rank 0's. No object is assumed to be the same on all ranks: an optimizer may keep each moment on one
rank only.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from onward.checkpoints.checkpoint import extras_name, file_name
from onward.checkpoints.folder import CheckpointFolder
from onward.checkpoints.snapshot import Snapshots
from onward.checkpoints.tensor_file import TensorFile, checksum_of
from onward.checkpoints.tracked import Tracked
from onward.checkpoints.tree import Flat
from onward.dist import collectives, world

# Up to this many values of a rank are sent to rank 0 even if the disk is shared. A checkpoint then
# does not wait for another rank's write because of a generator.
_FEW_VALUES = 1 << 16

Content = Callable[[], TensorFile]  # Any thread may call it.


class Files(NamedTuple):
    """One rank's share of a save."""

    contents: dict[str, Content]  # By file name.
    others_write: bool  # Whether the checkpoint has files that other ranks than 0 write.


class RankFiles:
    """Copies the state that this rank has to save, into buffers that the next call overwrites."""

    def __init__(self, folder: CheckpointFolder) -> None:
        self._folder, self._snapshots = folder, Snapshots()

    def collect(self, objects: Mapping[str, Tracked], split: Collection[str]) -> Files:
        """All ranks must call. Each has a file of its own for each of the `split` objects."""
        rank = world.rank()
        extras = {extras_name(name): each.storable_extras() for name, each in objects.items()}
        live = {name: each.storable() for name, each in objects.items()} | extras
        sharded = [name for name in objects if name in split]
        copies = {name: self._copy(name, live) for name in (sharded if rank else live)}
        differing = _differing({n: flat for n, flat in live.items() if n not in sharded}, copies)
        # If any rank has extras, rank 0's file is written even if it is empty.
        empty = {name for name, (tree, _) in extras.items() if tree is None}.difference(*differing)
        contents = {file_name(name, rank): copies[name] for name in copies if name not in empty}
        if not any(differing):
            return Files(contents, others_write=bool(sharded))
        own = {file_name(name, rank): self._copy(name, live) for name in differing[rank]}
        is_large = any(sum(sizes.values()) > _FEW_VALUES for sizes in differing)
        if is_large and self._disk_is_shared:
            return Files(contents | own, others_write=True)
        for source in (source for source, sizes in enumerate(differing) if sizes):
            local = {file: content() for file, content in own.items()} if rank == source else {}
            sent = collectives.broadcast(local, source)
            if world.is_main():
                contents |= {file: constant(content) for file, content in sent.items()}
        return Files(contents, others_write=bool(sharded))

    def _copy(self, name: str, live: dict[str, Flat]) -> Content:
        return self._snapshots.take(name, *live[name])

    @functools.cached_property
    def _disk_is_shared(self) -> bool:
        """Whether all ranks see rank 0's folder. All ranks must ask at the same time."""
        with self._folder.marked() if world.is_main() else contextlib.nullcontext("") as mark:
            return all(collectives.gather(self._folder.has_mark(collectives.broadcast(mark))))


def constant(content: TensorFile) -> Content:
    return lambda: content


def _differing(live: dict[str, Flat], copies: dict[str, Content]) -> list[dict[str, int]]:
    """For each rank, the states that are not as rank 0's, each with its number of values.

    Rank 0 hashes its `copies`, whose files need that checksum anyway. The others copy nothing.
    """
    if not world.is_distributed():
        return [{}]
    local = {
        name: (
            copies[name]().checksum if world.is_main() else checksum_of(tree, tensors),
            sum(math.prod(tensor.shape) for tensor in tensors.values()),
        )
        for name, (tree, tensors) in live.items()
    }
    by_rank = collectives.gather(local)
    return [
        {name: size for name, (checksum, size) in each.items() if checksum != by_rank[0][name][0]}
        for each in by_rank
    ]
