"""This rank's batches for one pass over the script's own `DataLoader`, or over a range."""

import itertools
import time
from collections.abc import Generator, Iterator, Mapping, Sized
from typing import Any

import xxhash

from onward.checkpoints.manifest import LoopPlan
from onward.data.fingerprint import fingerprint, same_data
from onward.data.own_loader import OwnLoader
from onward.data.source import to_device
from onward.dist import collectives, mesh, world
from onward.errors import OnwardError
from onward.run.checks import sampling
from onward.run.context import Context
from onward.run.feed import Feed
from onward.run.loader_states import LoaderStates

_COMPARED_BATCHES = 32
_SAME_DATA = (
    "All ranks get the same batches from this DataLoader, so they would only repeat each other's "
    "work. Give it a `DistributedSampler`, or use an `onward.Loader`."
)


def _unequal(counts: str) -> OnwardError:
    return OnwardError(
        f"The ranks' DataLoaders give unequal numbers of batches ({counts}), so some ranks would "
        "wait for gradients that never come. Make the sampler or the dataset cut all to one length."
    )


def _number(plan: LoopPlan, skips: Mapping[int, int], index: int) -> int:
    """That of a step's batch in the pass."""
    skipped = sum(count for step, count in skips.items() if step <= index) if skips else 0
    return index - plan.start + skipped


class RangeFeed(Feed):
    """The script finds its data itself, from each number."""

    def __init__(
        self, context: Context, numbers: range, plan: LoopPlan, skips: Mapping[int, int]
    ) -> None:
        super().__init__(context, None, plan, plan.start, skips=skips)
        self._numbers = numbers

    def load(self, index: int, number: int, count: int) -> int:
        return self._numbers[_number(self.plan, self._skips, index)]


class OwnFeed(Feed):
    """For a dataset with indices. Making one lists the pass's batches. All ranks must do so."""

    def __init__(
        self,
        context: Context,
        own: OwnLoader,
        plan: LoopPlan,
        moment: str,
        skips: Mapping[int, int],
    ) -> None:
        super().__init__(context, None, plan, plan.start, skips=skips)
        self.dataset, self.may_reread = own.parts.dataset, False
        self._own, self._ranks = own, mesh.data_size()
        self._listing = listing = own.listing(context.seeder, moment)
        compared = repr(sampling.spread(listing.batches, _COMPARED_BATCHES)).encode()
        of_dataset = fingerprint(self.dataset) if world.is_distributed() else []
        count = len(listing.batches) if listing.is_whole else own.length()
        by_rank = collectives.gather((count, xxhash.xxh3_64_intdigest(compared), of_dataset))
        if mesh.rank_unlike_its_peers([each[:2] for each in by_rank]) is not None:
            raise OnwardError(mesh.PEERS_DIFFER)
        counts, digests, datasets = zip(*mesh.first_peers(by_rank), strict=True)
        if len(set(counts)) > 1:
            raise _unequal(", ".join(map(str, counts)))
        if count != 0 and digests[1:] and len(set(digests)) == 1:
            self._refuse_if_alike(all(same_data(datasets[0], each) for each in datasets))
        self._digest = repr(digests).encode()

    def _refuse_if_alike(self, look_alike: bool) -> None:
        """The ranks have equal indices. Each may still have a dataset of its own."""
        if look_alike:
            jobs = ((rows, "load/compared") for rows in self._listing.batches[:2])
            first = list(self._own.read(jobs, self._context.seeder))
            if len(set(mesh.gather_over_data(sampling.tree_digest(first)))) == 1:
                raise OnwardError(_SAME_DATA)

    def has(self, index: int) -> bool:
        return self._listing.has(_number(self.plan, self._skips, index))

    def _open(self, index: int, skip: int) -> Generator[Any]:
        self._close_batches()
        listing, rank = self._listing, mesh.data_rank()

        def jobs() -> Iterator[tuple[Any, str]]:
            for step in itertools.takewhile(self.has, itertools.count(index)):
                yield listing.batches[_number(self.plan, self._skips, step)], f"load/{step}/{rank}"

        batches, device = self._own.read(jobs(), self._context.seeder), self._own.parts.device
        return batches if device is None else (to_device(batch, device) for batch in batches)

    def _size_of(self, index: int) -> int:
        """If the ranks' batches differ in size, this rank's stands for all. It is 0 if unknown."""
        rows = self._listing.batches[_number(self.plan, self._skips, index)]
        return (
            len(rows) if self._own.parts.is_batched and isinstance(rows, Sized) else 0
        ) * self._ranks

    def samples_of(self, index: int) -> list[int] | None:
        is_listed = index >= self.plan.start and self.has(index) and self._own.parts.is_batched
        return (
            list(self._listing.batches[_number(self.plan, self._skips, index)] or ())
            if is_listed
            else None
        )

    def samples_digest(self, index: int) -> int:
        """One digest of all ranks' listings stands for each step's, so that no step pays for it."""
        return xxhash.xxh3_64_intdigest(self._digest, index) & 0xFFFFFFFF | 1


class OwnStreamFeed(Feed):
    """For an iterable dataset. It reads a batch ahead, to know whether the pass goes on."""

    def __init__(
        self,
        context: Context,
        own: OwnLoader,
        plan: LoopPlan,
        moment: str,
        states: LoaderStates,
        skips: Mapping[int, int],
    ) -> None:
        super().__init__(context, None, plan, plan.start, skips=skips)
        self.may_reread = False
        self._own, self._moment, self._states = own, moment, states
        self._stream: Generator[Any] | None = None
        self._ahead: tuple[int, Any] = -1, None  # A step, and its batch and the dataset's state.

    def has(self, index: int) -> bool:
        """All ranks must call."""
        if self._ahead[0] != index:
            skip = self._skips.get(index, 0)
            done = _number(self.plan, self._skips, index) - skip
            if self._stream is None:
                state = self._states.stream if done else None
                self._stream = self._own.stream(self._context.seeder, self._moment, done, state)
            began = time.monotonic()
            self._ahead = index, next(itertools.islice(self._stream, skip, None), None)
            samples = (self._own.parts.batch_size or 0) * mesh.data_size() if self._ahead[1] else 0
            self._stopwatch.add_batch(time.monotonic() - began, samples)
            self._compare_ranks(done)
        return self._ahead[1] is not None

    def _compare_ranks(self, done: int) -> None:
        item = self._ahead[1]
        digest = sampling.tree_digest(item[0]) if item and not done else None
        by_rank = collectives.gather((item is not None, digest))
        if mesh.rank_unlike_its_peers(by_rank) is not None:
            raise OnwardError(mesh.PEERS_DIFFER)
        has_more, digests = zip(*mesh.first_peers(by_rank), strict=True)
        if len(set(has_more)) > 1:
            raise _unequal(f"rank {has_more.index(False)} has only {done}")
        if digests[1:] and digest is not None and len(set(digests)) == 1:
            raise OnwardError(
                "All ranks get the same batches from this iterable dataset. Make it give each rank "
                "its own samples, or use an `onward.Loader` with `run.steps`."
            )

    def load(self, index: int, number: int, count: int) -> Any:
        if self._ahead[0] != index:
            raise OnwardError("An iterable dataset cannot give an earlier batch again.")
        batch, state = self._ahead[1]
        self._states.note_stream(state)
        return batch

    def close(self) -> None:
        super().close()
        if self._stream is not None:
            self._stream.close()
