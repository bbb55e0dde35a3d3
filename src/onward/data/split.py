"""Cutting a step's samples into micro-batches, and dealing those to the ranks."""

import itertools

from onward.errors import OnwardError


def even(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger ones first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def by_size(total: int, size: int) -> list[int]:
    return [min(size, total - start) for start in range(0, total, size)]


def check_feeds_all_ranks(batch_size: int, ranks: int) -> None:
    """Raise unless a global batch has at least one sample for each rank."""
    if ranks > batch_size:
        raise OnwardError(
            f"A batch of {batch_size} cannot feed {ranks} ranks, since `batch_size` is global. "
            f"Use at most {batch_size} ranks, or a larger batch."
        )


def micro_batch_sizes(
    batch_size: int, micro_batch_size: int | None, ranks: int, before: list[int] | None
) -> list[int]:
    """`before` is how this run has cut such a batch so far."""
    check_feeds_all_ranks(batch_size, ranks)
    sizes = by_size(batch_size, micro_batch_size) if micro_batch_size else before or []
    return sizes if len(sizes) >= ranks else even(batch_size, ranks)


def shard_range(count: int, rank: int, ranks: int) -> range:
    """Which of `count` objects in a row are this rank's."""
    shares = even(count, ranks)
    return range(sum(shares[:rank]), sum(shares[: rank + 1]))


def slices(sizes: list[int], start: int = 0) -> list[slice]:
    edges = itertools.accumulate(sizes, initial=start)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
