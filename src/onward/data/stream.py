"""Iterable datasets: reading them a step at a time, and continuing from a saved position."""

import bisect
import copy
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from onward import active_run, backends
from onward.data import split
from onward.data.fingerprint import fingerprint, same_data
from onward.data.source import Collate, EvaluatedBatch, batches
from onward.dist import collectives, mesh
from onward.dist.seeding import Seeder, generators_kept
from onward.errors import OnwardError


def _has_shuffle_buffer(source: Any) -> bool:
    """Whether this is a Hugging Face stream that shuffles through a buffer.

    Its `state_dict` leaves out the buffer, so a resume from that state would lose those samples.
    """
    inner = [getattr(source, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(source, "ex_iterables", ())
    return type(source).__name__.startswith("BufferShuffled") or any(
        _has_shuffle_buffer(each) for each in inner if each is not None
    )


def has_own_position(dataset: Any) -> bool:
    """Whether the dataset's `state_dict` is enough to go on from."""
    return hasattr(dataset, "state_dict") and not _has_shuffle_buffer(dataset)


def _count_at(counts: list[list[int]], step: int) -> int:
    return counts[bisect.bisect(counts, step, key=lambda change: change[0]) - 1][1]


class Stream:
    """An iterable dataset, and how far a run has read it.

    Attributes:
        dataset: The user's dataset.
        sharded: Whether the dataset gives each rank its own samples. Otherwise each rank reads
            all the samples and keeps its share.
        position: Where the stream stood after the last step that was handed out: the "epoch", the
            samples "taken" in that epoch, the "steps" read in all, and the dataset's own "state"
            or None. With a state, "before" is the position one step earlier. "counts" has each
            step at which the samples to a step changed, with their new number. The run tracks this
            dict, so checkpoints hold its keys.
    """

    def __init__(self, dataset: Any, collate_fn: Collate | None, sharded: bool) -> None:
        self.dataset, self.sharded = dataset, sharded
        self._collate_fn = collate_fn
        self.position: dict[str, Any] = {"epoch": 0, "taken": 0, "steps": 0, "state": None}
        self._last: _Reader | None = None  # The reader of the last call of `steps`.
        self._plain_steps = 0

    @property
    def users_objects(self) -> list[Any]:
        return [self.dataset]

    def take_over(self, earlier: "Stream") -> None:
        """Go on from where another loader over the same dataset has left it."""
        self.position, self._last = earlier.position, earlier.hand_over()
        if self._last is not None:
            self._last.use_collate(self._collate())

    def hand_over(self) -> "_Reader | None":
        last, self._last = self._last, None
        return last

    def step_back(self) -> bool:
        """Make the last step the next one to read, if the position allows it."""
        if self.position["state"] is None:
            self.position["steps"] -= 1
        elif "before" in self.position:
            self.position.update(self.position.pop("before"))
        else:
            return False
        return True

    def _collate(self) -> Collate:
        return self._collate_fn or backends.current_tensors().collate

    def _reader(self, seed: int, epoch: int, name: str = "") -> "_Reader":
        # All ranks get the same draws. Otherwise a dataset that shuffles and then takes its rank's
        # shard would give the ranks overlapping samples.
        return _Reader(self.dataset, self._collate(), Seeder(seed), name, epoch)

    def steps(
        self,
        steps: range,
        sizes_of: Callable[[int], list[int]],
        seed: int,
        workers: int,
        on_reread: Callable[[int, int], None],
        skips: Mapping[int, int],
        compare_ranks: bool = True,
    ) -> Generator[Any]:
        """Yield this rank's micro-batches, step after step.

        All ranks must ask for the first one together, because they then compare their samples.

        Args:
            steps: The indices of the steps to read.
            sizes_of: Gives the sizes of a step's micro-batches, over all ranks.
            seed: The loader's seed.
            workers: The loader's number of workers.
            on_reread: A dataset with no state of its own gets back to `position` by being read
                again. This is called after each such step, with the steps done and their total.
            skips: By a step's index, the number of steps' worth of samples to pass over before it.
            compare_ranks: False if this rank alone opens the stream again, after a failed read.
        """
        reader, behind = self._nearest_reader(seed)
        first = sizes_of(steps.start)
        if compare_ranks:
            reader.fingerprint_next(min(first) if self.sharded else sum(first))
        # Format 1 stores no counts while they are constant.
        counts = self.position.get("counts") or [[0, self._job(sizes_of, steps.start - 1)[0]]]
        done = self.position["steps"]
        passed = ((_count_at(counts, step), list[Any]()) for step in range(done - behind, done))
        wanted = (self._jobs(sizes_of, step, skips.get(step, 0)) for step in steps)
        jobs = itertools.chain(passed, itertools.chain.from_iterable(wanted))
        # One worker at most, so that the order does not depend on how a dataset splits among them.
        loaded = batches(reader.read, jobs, min(workers, 1))
        try:
            for number in range(behind):
                next(loaded)
                on_reread(number + 1, behind)
            for step, read in enumerate(filter(None, loaded), steps.start):
                micro_batches, position, first_samples = read
                if first_samples is not None:
                    self._check_ranks(first_samples)
                if (count := self._job(sizes_of, step)[0]) != _count_at(counts, done):
                    counts = [*counts, [done, count]]
                self._advance(position, counts)
                done = position["steps"]
                yield from micro_batches
        except Exception:
            self._last = None  # It has stopped within a step.
            raise
        finally:
            loaded.close()

    def _advance(self, position: dict[str, Any], counts: list[list[int]]) -> None:
        is_new_run = active_run.get().first_format >= 2
        self.position.pop("before", None)
        is_next = position["steps"] == self.position["steps"] + 1  # Not so after a skip.
        if position["state"] is not None and is_new_run and is_next:
            self.position["before"] = {key: self.position[key] for key in position}
        if len(counts) > 1 or is_new_run:
            self.position["counts"] = counts
        self.position.update(position)

    def _jobs(self, sizes_of: Callable[[int], list[int]], step: int, skip: int) -> Iterator[Any]:
        count, cuts = self._job(sizes_of, step)
        return itertools.chain(itertools.repeat((count, []), skip), [(count, cuts)])

    def _nearest_reader(self, seed: int) -> tuple["_Reader", int]:
        """A reader, and the number of steps by which it is behind the position.

        If the last loop read in this process, its reader is at the position and goes on. If a
        worker read, only the worker's copy advanced, and this reader has to catch up.
        """
        reader, behind = self._last or self._reader(seed, 0), 0
        if self.position["state"] is None:
            # Read the earlier epochs again too, since each may leave the dataset shuffled anew.
            behind = self.position["steps"] - reader.steps
        elif reader.steps != self.position["steps"]:
            (reader := self._reader(seed, 0)).resume(self.position)
        self._last = reader
        return reader, behind

    def _job(
        self, sizes_of: Callable[[int], list[int]], step: int
    ) -> tuple[int, list[tuple[slice, str]]]:
        sizes = sizes_of(step)
        local = split.shard_range(len(sizes), mesh.data_rank(), mesh.data_size())
        own = sizes[local.start : local.stop]
        cuts = split.slices(own, 0 if self.sharded else sum(sizes[: local.start]))
        moments = (f"load/{step}/{number}" for number in local)
        return sum(own if self.sharded else sizes), list(zip(cuts, moments, strict=True))

    def _check_ranks(self, local: list[Any]) -> None:
        """Check that `sharded` is right, from each rank's fingerprint of its first samples."""
        by_rank = collectives.gather(local)
        first, *others = firsts = mesh.first_peers(by_rank)
        if not all(
            same_data(x, firsts[n]) for x, n in zip(by_rank, mesh.current().data_ranks, strict=True)
        ):
            raise OnwardError(mesh.PEERS_DIFFER)
        alike = [same_data(first, other) for other in others]
        if not self.sharded and not all(alike):
            raise OnwardError(
                "The ranks read different samples from this stream, and each would drop the "
                "others' shares. If it gives each rank its own samples, "
                "pass `sharded=True` to the Loader."
            )
        if self.sharded and alike and all(alike) and not same_data(local, fingerprint([])):
            raise OnwardError(
                "The Loader has `sharded=True`, but all ranks read the same samples. "
                "Leave out `sharded`, so that each rank keeps only its share of them."
            )

    def each_sample_once(self, name: str, size: int, seed: int) -> Iterator[EvaluatedBatch]:
        """Yield this rank's batches of one pass, as `BatchReader.each_sample_once` does."""
        reader, rank, ranks = self._reader(seed, 0, name), mesh.data_rank(), mesh.data_size()
        for number in itertools.count():
            with generators_kept():
                if not (samples := reader.take(size)):
                    return
                if not self.sharded and number % ranks != rank:
                    continue
                batch = reader.collate(samples, f"load/{name}/{number}")
            yield EvaluatedBatch(
                number * ranks + rank if self.sharded else number, len(samples), batch
            )

    def plain_pass(
        self,
        epoch: int,
        size_of: Callable[[int], int],
        micro_batch_size: int | None,
        drop_last: bool,
        seed: int,
    ) -> Iterator[Any]:
        """Yield this rank's share of each global batch of one epoch, in micro-batches."""
        reader = self._reader(seed, epoch, "plain")
        for number in itertools.count():
            batch_size = size_of(self._plain_steps)
            local = split.shard_range(batch_size, mesh.data_rank(), mesh.data_size())
            count, first = (len(local), 0) if self.sharded else (batch_size, local.start)
            # The largest share sets the number of micro-batches, so that it is equal on all ranks.
            largest = -(-batch_size // mesh.data_size())
            sizes = split.even(len(local), -(-largest // (micro_batch_size or largest)))
            cuts = split.slices(sizes, first)
            with generators_kept():
                samples = reader.take(count)
                if len(samples) < (count if drop_last else 1):
                    return
                pieces = [
                    reader.collate(
                        samples[cut], f"load/plain/{epoch}/{number}/{local.start}/{cut.start}"
                    )
                    for cut in cuts
                    if samples[cut]
                ]
            self._plain_steps += 1
            yield from pieces


class _Reader:
    """Reads a stream, in this process or in a worker.

    The dataset's random draws are seeded from the epoch and the number of samples taken so far.
    """

    def __init__(
        self, dataset: Any, collate: Collate, seeder: Seeder, key: str, epoch: int
    ) -> None:
        self._dataset, self._collate, self._seeder, self._key = dataset, collate, seeder, key
        self._epoch, self._taken = epoch, 0
        self.steps = 0
        self._stateful = has_own_position(dataset)
        self._state: Any = None
        self._samples: Iterator[Any] | None = None
        self._to_fingerprint = 0

    def use_collate(self, collate: Collate) -> None:
        self._collate = collate

    def fingerprint_next(self, count: int) -> None:
        """Make the next step that is handed out come with a fingerprint of `count` samples."""
        self._to_fingerprint = count

    def resume(self, position: dict[str, Any]) -> None:
        """Go to a position that holds the dataset's own state. Call this before any reading."""
        self._epoch, self._taken, self.steps = (position[k] for k in ("epoch", "taken", "steps"))
        self._state = copy.deepcopy(position["state"])

    def take(self, count: int) -> list[Any]:
        """The next `count` samples, or fewer at the end of the epoch."""
        self._seeder(f"stream/{self._key}/{self._epoch}/{self._taken}")
        if self._samples is None:
            # A dataset that saw that it is in a worker might give other samples there.
            for backend in backends.imported():
                backend.data.hide_worker()
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(self._epoch)
            if self._state is not None:
                self._dataset.load_state_dict(self._state)
            self._samples, self._state = iter(self._dataset), None
        samples = list(itertools.islice(self._samples, count))
        self._taken += len(samples)
        return samples

    def collate(self, samples: list[Any], moment: str) -> Any:
        self._seeder(moment)
        return self._collate(samples)

    def read(self, job: tuple[int, list[tuple[slice, str]]]) -> Any:
        """Read one step. If the epoch ends within the step, the next epoch fills it up.

        Args:
            job: The number of samples to take, and the slice and the moment of each of this
                rank's micro-batches. With no micro-batches, the step is only passed over.

        Returns:
            The micro-batches, the position after the step, and a fingerprint if one was asked
            for. None for a step that is passed over.
        """
        count, cuts = job
        samples = self.take(count)
        while len(samples) < count:
            if not self._taken:
                raise OnwardError(
                    f"The dataset gave no samples in epoch {self._epoch}. Check that it is not "
                    "empty, and that its `__iter__` starts again each time it is called."
                )
            self._epoch, self._taken, self._samples = self._epoch + 1, 0, None
            samples += self.take(count - len(samples))
        self.steps += 1
        if not cuts:
            return None
        state = copy.deepcopy(self._dataset.state_dict()) if self._stateful else None
        first = fingerprint(samples[: self._to_fingerprint]) if self._to_fingerprint else None
        self._to_fingerprint = 0
        position = {"epoch": self._epoch, "taken": self._taken, "steps": self.steps, "state": state}
        return [self.collate(samples[cut], moment) for cut, moment in cuts], position, first
