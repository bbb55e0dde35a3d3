"""Which of two copies of a run descends from the other."""

import enum
from collections.abc import Hashable
from typing import NamedTuple

from onward.rundir.metadata import RunMetadata


class Copy(NamedTuple):
    metadata: RunMetadata
    step: int  # Of its latest checkpoint, or 0.


class Relation(enum.Enum):
    LOCAL_IS_AHEAD = "The local copy has all that the mirror has trained, and maybe more."
    MIRROR_IS_AHEAD = "The mirror has all that the local copy has trained."
    OVERTAKEN = "Another machine went on from the mirror, without the last local checkpoints."
    FORKED = "Each copy has gone on without the other."


def attempts_of(metadata: RunMetadata) -> list[Hashable]:
    """Each attempt, in a form that is equal in all copies of the run and in no other run."""
    numbered = enumerate(metadata.attempts)
    return [(metadata.id, n, each.id, each.started, each.host) for n, each in numbered]


def relation(local: Copy, mirror: Copy) -> Relation:
    """An attempt that left no checkpoint, such as a launch that was refused, does not count."""
    shared = len(set(attempts_of(local.metadata)) & set(attempts_of(mirror.metadata)))
    local_base, mirror_base = _base(local, shared), _base(mirror, shared)
    if local.step > local_base:
        is_alone = mirror.step <= min(mirror_base, local_base)
        return Relation.LOCAL_IS_AHEAD if is_alone else Relation.FORKED
    if mirror.step > mirror_base:
        return Relation.OVERTAKEN if local.step > mirror_base else Relation.MIRROR_IS_AHEAD
    local_reach, mirror_reach = (local.step, shared), (mirror.step, len(mirror.metadata.attempts))
    return Relation.MIRROR_IS_AHEAD if mirror_reach > local_reach else Relation.LOCAL_IS_AHEAD


def _base(copy: Copy, shared: int) -> int:
    """The step up to which the copy was trained by the first `shared` attempts."""
    return min([copy.step, *(each.from_step for each in copy.metadata.attempts[shared:])])
