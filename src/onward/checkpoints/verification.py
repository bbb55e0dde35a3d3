"""Verifying a checkpoint on all ranks together, so that none has to read the whole state."""

from pathlib import Path

from onward.checkpoints.checkpoint import Checkpoint, rank_of
from onward.dist import collectives, world
from onward.errors import DamageError


def verified(path: Path) -> Checkpoint:
    """All ranks must call, and all get the checkpoint or the same `DamageError`.

    Each verifies the files of its own number. If any cannot see them, rank 0 verifies all.
    """
    checkpoint = collectives.decided_by_main(lambda: Checkpoint.open(path))
    is_seen = all(collectives.gather(world.is_main() or checkpoint.is_on_this_machine()))
    ranks, rank, damage = world.world_size() if is_seen else 1, world.rank(), None
    try:
        checkpoint.verify(
            file for file in checkpoint.manifest.files if rank_of(file) % ranks == rank
        )
    except DamageError as error:
        damage = error
    for found in filter(None, collectives.gather(damage)):
        raise found
    return checkpoint


def newest_whole(paths: list[Path]) -> tuple[Checkpoint | None, dict[Path, DamageError]]:
    """The last of rank 0's `paths` that is whole, and the damage of those after it."""
    damaged: dict[Path, DamageError] = {}
    for path in reversed(collectives.broadcast(paths)):
        try:
            return verified(path), damaged
        except DamageError as error:
            damaged[path] = error
    return None, damaged
