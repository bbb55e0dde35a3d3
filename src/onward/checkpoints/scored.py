"""The weights as they were when they were scored.

A checkpoint is taken at the end of a step. If the script evaluates first and updates afterwards, or
swaps an average in for the evaluation only, the best step's checkpoint would not hold the weights
that earned its score. So those are copied when they are scored, and saved beside the others.
"""

import logging
from collections.abc import Collection
from typing import NamedTuple

from onward.checkpoints.checkpoint import extras_name, file_name, scored_name
from onward.checkpoints.rank_files import Content, constant
from onward.checkpoints.snapshot import Snapshots
from onward.checkpoints.tensor_file import checksum_of
from onward.checkpoints.tracked import Tracked
from onward.checkpoints.tracked_state import TrackedState
from onward.dist import collectives, world

logger = logging.getLogger("onward")


class _Copy(NamedTuple):
    state: Content
    extras: Content | None


class ScoredWeights:
    """Holds a copy of the scored objects, from the latest step that may be the best."""

    def __init__(self, tracked: TrackedState) -> None:
        self._tracked, self._snapshots = tracked, Snapshots()
        self._step: int | None = None
        self._copies: dict[str, _Copy] = {}

    def note(self, step: int, *, shards_only: bool) -> None:
        """Copy the objects now. No other rank needs to call."""
        objects = [self._tracked.objects[name] for name in self._tracked.scored()]
        wanted = [each for each in objects if each.is_split or not shards_only]
        self._step, self._copies = step, {each.name: self._copy(each) for each in wanted}

    def _copy(self, tracked: Tracked) -> _Copy:
        take, (tree, tensors) = self._snapshots.take, tracked.storable_extras()
        extras = None if tree is None else take(extras_name(tracked.name), tree, tensors)
        return _Copy(take(tracked.name, *tracked.storable()), extras)

    def files(
        self, step: int, saved: dict[str, Content], split: Collection[str]
    ) -> dict[str, Content]:
        """What this rank adds to the files `saved` for the best step. All ranks must call."""
        copies = self._copies if step == self._step else {}
        changed = {name: self._has_changed(name, copy, saved) for name, copy in copies.items()}
        by_rank = collectives.gather(changed)
        files: dict[str, Content] = {}
        for name in self._tracked.scored():
            ranks = [rank for rank, each in enumerate(by_rank) if name in each]
            if name not in split:
                if ranks and by_rank[ranks[0]][name]:
                    files |= _files_from(ranks[0], name, copies.get(name))
            elif any(each.get(name) for each in by_rank):
                files |= _sharded_files(name, copies[name] if len(ranks) == len(by_rank) else None)
        if files:  # The writing thread will read the buffers, so the next copy needs new ones.
            self._snapshots = Snapshots()
        self._step, self._copies = None, {}
        return files

    def _has_changed(self, name: str, copy: _Copy, saved: dict[str, Content]) -> bool:
        content = saved.get(file_name(name, world.rank()))
        tracked = self._tracked.objects[name]
        now = content().checksum if content else checksum_of(*tracked.storable())
        return copy.state().checksum != now


def _files_of(name: str, copy: _Copy) -> dict[str, Content]:
    extras = {file_name(extras_name(scored_name(name))): copy.extras} if copy.extras else {}
    return {file_name(scored_name(name)): copy.state, **extras}


def _files_from(source: int, name: str, copy: _Copy | None) -> dict[str, Content]:
    """On rank 0, the files of the copy that rank `source` has. All ranks must call."""
    files = _files_of(name, copy) if copy and world.rank() == source else {}
    if source:
        sent = collectives.broadcast({file: content() for file, content in files.items()}, source)
        files = {file: constant(content) for file, content in sent.items()}
    return files if world.is_main() else {}


def _sharded_files(name: str, copy: _Copy | None) -> dict[str, Content]:
    """This rank's shards. `copy` is None if some rank has taken no copy."""
    if copy is None:
        if world.is_main():
            logger.warning(
                "`%s` is sharded, and changed after only some ranks had logged its score. So the "
                "best checkpoint lacks the weights that were scored. Log the score on all ranks.",
                name,
            )
        return {}
    if world.is_main():
        return _files_of(name, copy)
    return {file_name(scored_name(name), world.rank()): copy.state}
