"""The run's mesh: which ranks share out a batch, and which are peers that get the same one.

A rank's data rank is its number along the data axes. Without `run.mesh` that is its rank.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from onward import active_run
from onward.backends.protocol import Subgroup
from onward.dist import collectives, world

PEERS_DIFFER = (
    "Ranks that differ only along an axis that is not among the mesh's `data` need the same batch, "
    "and they have different ones. Use an `onward.Loader`, or give your sampler or dataset the "
    'rank and the size of the data axis: `mesh["dp"].get_local_rank()` and `mesh["dp"].size()`. '
    "A dataset must not draw from a generator that it makes without a seed."
)


@dataclasses.dataclass(frozen=True)
class Mesh:
    """All ranks in a grid, in which the last axis changes fastest.

    Examples:
        >>> mesh = Mesh({"dp": 2, "tp": 3}, data=("dp",))
        >>> mesh.data_ranks, mesh.along(["dp"], 4), mesh.along(["tp"], 4)
        ((0, 0, 0, 1, 1, 1), [1, 4], [3, 4, 5])
    """

    axes: Mapping[str, int]
    data: tuple[str, ...]
    # This rank's group along each of some sets of axes.
    groups: Mapping[frozenset[str], Subgroup] = dataclasses.field(default_factory=dict)

    def long(self, names: Collection[str]) -> frozenset[str]:
        """Those of the axes that have more than one rank."""
        return frozenset(name for name in names if self.axes[name] > 1)

    def size(self, names: Collection[str]) -> int:
        return math.prod(self.axes[name] for name in names)

    @property
    def has_peers(self) -> bool:
        return self.size(self.data) < self.size(self.axes)

    def along(self, names: Collection[str], rank: int) -> list[int]:
        """The ranks that differ from `rank` only along these axes, in order and with itself."""
        steps, stride = [], self.size(self.axes)
        for name, size in self.axes.items():
            stride //= size
            own = rank // stride % size
            steps.append([n * stride for n in (range(size) if name in names else [own])])
        return list(map(sum, itertools.product(*steps)))

    def partition(self, names: Collection[str]) -> list[list[int]]:
        """Each set of ranks that differ only along these axes."""
        return [self.along(names, first) for first in self.along(self.axes.keys() - {*names}, 0)]

    @functools.cached_property
    def data_ranks(self) -> tuple[int, ...]:
        """That of each rank."""
        found = {rank: n for ranks in self.partition(self.data) for n, rank in enumerate(ranks)}
        return tuple(found[rank] for rank in sorted(found))

    def axes_within(self, ranks: Collection[int], rank: int) -> frozenset[str]:
        """The long axes along which all of a rank's neighbours are among `ranks`."""
        long = self.long(self.axes)
        return frozenset(name for name in long if {*self.along([name], rank)} <= {*ranks})

    def groups_along(self, names: Collection[str]) -> list[Subgroup]:
        """A sum or a broadcast in each of these groups in turn is one along all these axes."""
        if not (long := self.long(names)):
            return []
        if long == self.long(self.axes):
            return [world.group()]
        if long in self.groups:
            return [self.groups[long]]
        return [self.groups[frozenset([name])] for name in self.axes if name in long]


@functools.cache
def _flat(ranks: int) -> Mesh:
    return Mesh({"dp": ranks}, ("dp",))


def is_declared() -> bool:
    """Whether the open run has called `run.mesh`."""
    return active_run.get().mesh is not None


def current() -> Mesh:
    return active_run.get().mesh or _flat(world.world_size())


def data_rank() -> int:
    return current().data_ranks[world.rank()]


def data_size() -> int:
    """The number of data ranks."""
    return current().data_ranks[-1] + 1


def data_group() -> Subgroup:
    """This rank, and those with the other shares of its batch. There must be some."""
    return current().groups_along(current().data)[0]


def first_peers[T](by_rank: Sequence[T]) -> list[T]:
    """Of one item for each rank, one for each data rank: that of the first of its peers."""
    mesh = current()
    return [by_rank[rank] for rank in mesh.along(mesh.data, 0)]


def gather_over_data[T](obj: T) -> list[T]:
    """`gather`, with one item for each data rank. All ranks must call."""
    return first_peers(collectives.gather(obj))


def rank_unlike_its_peers(by_rank: Sequence[object]) -> int | None:
    """The first rank whose item is not that of the first of its peers."""
    firsts, data_ranks = first_peers(by_rank), current().data_ranks
    return next((n for n, item in enumerate(by_rank) if item != firsts[data_ranks[n]]), None)
