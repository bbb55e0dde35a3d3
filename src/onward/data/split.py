"""Cutting a step's samples into micro-batches, and dividing those among the ranks."""

import itertools

from onward.errors import OnwardError


def even(total: int, parts: int) -> list[int]:
    """Cut `total` into sizes that differ by at most one: 7 in 3 parts is [3, 2, 2]."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def by_size(total: int, size: int) -> list[int]:
    """Cut `total` into pieces of `size`, and a rest: 7 by 3 is [3, 3, 1]."""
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
    """The sizes of the micro-batches of one global batch, over all ranks.

    Without a `micro_batch_size`, the run keeps the sizes that it has used so far, which are
    `before`, or their number if the batch size has changed. If there would be fewer micro-batches
    than ranks, each rank gets one instead.
    """
    check_feeds_all_ranks(batch_size, ranks)
    sizes = by_size(batch_size, micro_batch_size) if micro_batch_size else before or []
    if sizes and sum(sizes) != batch_size:
        sizes = even(batch_size, min(batch_size, len(sizes)))
    return sizes if len(sizes) >= ranks else even(batch_size, ranks)


def shard_range(count: int, rank: int, ranks: int) -> range:
    """This rank's share of `count` items: of 7 on 3 ranks, rank 1 has `range(3, 5)`."""
    shares = even(count, ranks)
    return range(sum(shares[:rank]), sum(shares[: rank + 1]))


def slices(sizes: list[int], start: int = 0) -> list[slice]:
    """Consecutive slices of these sizes: [3, 2] gives `0:3` and `3:5`."""
    edges = itertools.accumulate(sizes, initial=start)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def plain_cuts(
    size: int, used: int, micro_batch_size: int | None, rank: int, ranks: int
) -> list[slice]:
    """This rank's micro-batches in a plain loop, of a batch of `size` that has `used` samples."""
    check_feeds_all_ranks(size, ranks)
    largest_share = -(-size // ranks)
    # The count is the same on each rank, since unequal counts would hang the script's own DDP.
    count = min(-(-largest_share // (micro_batch_size or largest_share)), size // ranks)
    local = shard_range(used, rank, ranks)
    return slices([n for n in even(len(local), count) if n], local.start)
