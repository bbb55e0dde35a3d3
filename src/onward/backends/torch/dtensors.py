"""Which values of a `DTensor` this rank holds."""

import functools
from typing import Any

from torch import Tensor

from onward.backends.protocol import Region, Shard, Terms

Runs = tuple[tuple[int, int], ...]


def is_dtensor(x: Any) -> bool:
    """By name, since importing the class takes half a second."""
    return type(x).__name__ == "DTensor"


def arrived(x: Any) -> Any:
    """Tensor parallelism gives out tensors whose collective may still be under way."""
    return x.wait() if type(x).__name__ == "AsyncCollectiveTensor" else x


def is_shard_like(placement: Any) -> bool:
    return not (placement.is_replicate() or placement.is_partial())


def shard(x: Any) -> Shard | None:
    if not is_dtensor(x):
        return None
    mesh, values = x.device_mesh, arrived(x._local_tensor).detach()
    if (coordinate := mesh.get_coordinate()) is None:
        raise TypeError("a tensor on a mesh that this rank is no part of")
    region, terms = _held(tuple(x.shape), x.placements, tuple(mesh.shape), tuple(coordinate))
    if tuple(values.shape) != tuple(sum(length for _, length in runs) for runs in region):
        raise TypeError(f"a tensor whose shard does not have the shape that {x.placements} gives")
    return Shard(values, region, terms)


@functools.lru_cache(maxsize=4096)
def _held(
    shape: tuple[int, ...], placements: Any, sizes: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[Region, Terms]:
    """Each axis of the mesh cuts what the earlier axes have left."""
    region: list[Runs] = [((0, length),) for length in shape]
    terms = []
    for axis, (placement, size, own) in enumerate(zip(placements, sizes, coordinate, strict=True)):
        if placement.is_partial():
            norm = getattr(placement, "norm_type", None)
            terms.append((axis, placement.reduce_op if norm is None else f"norm {norm}", own))
        elif not placement.is_replicate():
            # A strided shard, as FSDP makes over tensor parallelism, has a chunk of each block.
            count, runs = int(getattr(placement, "split_factor", 1)), region[placement.dim]
            chunks = (_chunk(_chunk(runs, count, block), size, own) for block in range(count))
            region[placement.dim] = _joined([run for chunk in chunks for run in chunk])
    return tuple(region), tuple(terms)


def _chunk(runs: Runs, count: int, number: int) -> Runs:
    """One of `count` parts, cut as `torch.chunk` does: the last ones may be short, or empty."""
    size = -(-sum(length for _, length in runs) // count)
    found, skip, room = [], size * number, size
    for start, length in runs:
        passed = min(skip, length)
        taken = min(room, length - passed)
        found.append((start + passed, taken))
        skip, room = skip - passed, room - taken
    return tuple(found)


def _joined(runs: list[tuple[int, int]]) -> Runs:
    joined: list[tuple[int, int]] = []
    for start, length in (run for run in runs if run[1]):
        if joined and sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + length
        else:
            joined.append((start, length))
    return tuple(joined or runs[-1:])


def sharded_like(piece: Tensor, like: Any, terms: Terms = ()) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    placements = [Replicate() if each.is_partial() else each for each in like.placements]
    for axis, operation, _ in terms:
        placements[axis] = Partial(operation)
    return DTensor.from_local(
        piece.to(like.device), like.device_mesh, placements, shape=like.shape, stride=like.stride()
    )
