"""`Shards`: a dataset in many files."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from onward.data.shards import files as shard_files
from onward.data.shards.chunks import Recipe
from onward.data.shards.formats import ByFunction, Format, format_of
from onward.data.shards.reader import AtEnd, ShardReader, first_position, log_skip
from onward.data.shards.workers import Workers
from onward.data.timeline import whole_number
from onward.dist import mesh
from onward.dist.seeding import generators_kept
from onward.errors import OnwardError

_MOST_LANES = 1 << 16


class Shards:
    """A dataset in many files, for a `Loader` or a `Mix`.

    A step's samples depend on the files, the seed and the batch sizes, and never on the ranks or
    the workers. Each rank reads about its own share. A pass uses each record once, and the next
    pass has another order. Every rank makes the same `Shards`.

    Args:
        files: A path, a URL or a glob, or a list of those. `{000..127}` stands for those numbers.
            The suffix tells the format: `.jsonl` or `.tar`, also with `.gz` or `.zst`, or
            `.parquet`.
        read: For any other format. `read(path)` yields a file's records, the same each time.
        transform: Takes a list of records, and returns a list of any number of samples. Its random
            draws are seeded. It must not remember anything from one call to the next.
        pack: Makes the samples, which must be sequences of tokens, into rows of this length.
        lanes: The number of places at which the files are read side by side. With fewer lanes
            than ranks, several ranks read the same records.
        skip_bad: How many broken records and damaged files to leave out, before one is an error.

    Raises:
        OnwardError: If a pattern matches no file, a file is given twice or has an unknown suffix,
            or a number is out of range.

    Examples:
        >>> import onward, pathlib
        >>> _ = pathlib.Path("a.jsonl").write_text('{"ids": [1, 2, 3]}\\n{"ids": [4, 5, 6]}')
        >>> tokens = Shards("*.jsonl", transform=lambda rs: [r["ids"] for r in rs], pack=2, lanes=1)
        >>> [batch.tolist() for batch in onward.Loader(tokens, 2, shuffle=False)]
        [[[1, 2], [3, 4]], [[5, 6]]]
    """

    def __init__(
        self,
        files: Any,
        *,
        read: Callable[[str], Iterable[Any]] | None = None,
        transform: Callable[[list[Any]], Iterable[Any]] | None = None,
        pack: int | None = None,
        lanes: int = 32,
        skip_bad: int = 0,
    ) -> None:
        for name, function in (("read", read), ("transform", transform)):
            if function is not None and not callable(function):
                raise OnwardError(
                    f"`{name}` is a {type(function).__name__}. It must be a function."
                )
        if whole_number("lanes", lanes, 1) > _MOST_LANES:
            raise OnwardError(f"`lanes` is {lanes}. It can be {_MOST_LANES} at most.")
        found = tuple(shard_files.find(files))
        formats: list[Format] = (
            [ByFunction(read)] * len(found) if read else list(map(format_of, found))
        )
        self._recipe = Recipe(
            files=found,
            formats=tuple(formats),
            transform=transform,
            pack=None if pack is None else whole_number("pack", pack, 1),
            lanes=whole_number("lanes", lanes, 1),
            skip_bad=whole_number("skip_bad", skip_bad, 0),
        )

    def __iter__(self) -> Iterator[Any]:
        """Yield all samples once, in the order of the files, in this process alone."""
        return _samples_in_order(self._recipe)


def recipe_of(shards: Shards) -> Recipe:
    return shards._recipe  # noqa: SLF001  Its public names belong to users.


def _samples_in_order(recipe: Recipe) -> Iterator[Any]:
    position = first_position(recipe := dataclasses.replace(recipe, lanes=1), 0, shuffle=False)
    reader = ShardReader(
        recipe, position, position.of, Workers([recipe], 0), 0, log_skip, solo_steps=sys.maxsize
    )
    empty: list[int] = []
    while not empty:
        with generators_kept():
            samples, empty = reader.take([mesh.data_rank()] * 64, AtEnd.STOP)
        yield from (samples[slot] for slot in sorted(samples))
