"""A plain `for` loop over a `Loader` whose dataset has indices."""

import collections
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from onward.backends.protocol import Array
from onward.data import orders, split
from onward.data.batch_reader import Batches, BatchReader
from onward.data.source import Job, ShortBatch
from onward.data.timeline import Anchor, Timeline
from onward.dist import mesh

# How much of an epoch is done: so many steps, and then so many of this rank's micro-batches.
Done = tuple[int, int]

_ALL: Done = -1, 0


class _Jobs:
    """Lists the micro-batches. Workers that are kept refer to this, so it refers to no reader."""

    def __init__(self, reader: BatchReader, micro_batch_size: int | None) -> None:
        self.order, self._rules, self._shuffle = reader.order, reader.rules, reader.shuffle
        self._micro_batch_size = micro_batch_size
        self._starts = [0]  # The first step of each epoch, if the batch size is a function.

    @functools.cached_property
    def timeline(self) -> Timeline:
        return Timeline(self._rules, Anchor(self._rules.first_segment(0), 0))

    def steps_of(self, epoch: int) -> range:
        if not (count := self._rules.steps_per_epoch(0)) or isinstance(self._rules.batch_size, int):
            return range(epoch * count, (epoch + 1) * count)
        while len(starts := self._starts) < epoch + 2:
            starts.append(self.timeline.first_step_of(len(starts), starts[-1]))
        return range(starts[epoch], starts[epoch + 1])

    def _cuts(self, step: int, size: int, is_last: bool) -> list[slice]:
        # Ranks that shuffle are taken to be training, where DDP needs a last batch on each rank.
        rank, ranks, used = mesh.data_rank(), mesh.data_size(), size
        if is_last and isinstance(self.order, orders.Epochs) and not (self._shuffle and ranks > 1):
            place = self.timeline.place(step)
            used = min(size, place.length - place.taken)
        return split.plain_cuts(size, used, self._micro_batch_size, rank, ranks)

    def _batches_in(self, steps: range, seed: int) -> Iterator[Array]:
        while steps:
            block = self.order(self.timeline, seed, steps)
            steps = steps[len(block) :]
            yield from block

    def of_epoch(self, seed: int, epoch: int, done: Done) -> Iterator[tuple[Job, Done]]:
        """This rank's jobs after `done`, each with what is done after it."""
        (first, skip), steps, size, cuts = done, self.steps_of(epoch), 0, list[slice]()
        last = len(steps) - 1
        for number, indices in enumerate(self._batches_in(steps[first:], seed), first):
            step = steps.start + number
            if len(indices) != size or number == last:
                cuts = self._cuts(step, size := len(indices), number == last)
            for taken, cut in enumerate(cuts[skip:], skip + 1):
                after = (number, taken) if taken < len(cuts) else (number + 1, 0)
                yield (indices[cut], f"load/plain/{step}/{cut.start}"), after
            skip = 0

    def endless(self, seed: int, epoch: int, done: Done, marks: Any) -> Iterator[Job]:
        """Append to `marks` what is done after each job, which is `_ALL` after an epoch's last."""
        for later in itertools.count(epoch):
            jobs = itertools.chain(self.of_epoch(seed, later, done), [None])
            for pair, following in itertools.pairwise(jobs):
                assert pair is not None
                marks.append(pair[1] if following else _ALL)
                yield pair[0]
            done = 0, 0


class PlainPasses:
    """The place of a plain `for` loop within its epoch."""

    def __init__(self, reader: BatchReader, micro_batch_size: int | None) -> None:
        self._reader, self._jobs = reader, _Jobs(reader, micro_batch_size)
        self._done: Done = 0, 0
        self._marks: collections.deque[Done] = collections.deque()  # Of the jobs that are listed.

    def length(self, epoch: int) -> int:
        return len(self._jobs.steps_of(epoch))

    def indices(self, step: int) -> Array:
        return self._jobs.order(self._jobs.timeline, self._reader.seed, range(step, step + 1))[0]

    def restart(self) -> None:
        self._done = 0, 0

    def state(self, epoch: int) -> dict[str, Any]:
        epoch, done = (epoch + 1, (0, 0)) if self._done == _ALL else (epoch, self._done)
        return {"epoch": epoch, "step": done[0], "micro_batch": done[1]}

    def go_to(self, state: dict[str, Any]) -> None:
        self._done = state["step"], state["micro_batch"]

    def _begin(self, epoch: int, done: Done) -> Batches:
        self._marks = collections.deque()
        return self._reader.read(self._jobs.endless(self._reader.seed, epoch, done, self._marks))

    def batches(self, epoch: int) -> Generator[Any]:
        """The rest of the epoch."""
        reader, done = self._reader, self._done
        # This rank may have no share of the last step.
        is_near_end = done[0] >= self.length(epoch) - 2
        if done == _ALL or (is_near_end and not any(self._jobs.of_epoch(reader.seed, epoch, done))):
            return
        begin = functools.partial(self._begin, epoch, done)
        with reader.reading("plain", (epoch, done), (epoch + 1, (0, 0)), begin) as read:
            marks = self._marks
            while done != _ALL:
                if not epoch and done in ((0, 0), (1, 0)):
                    reader.note_read(done[0])
                batch = read()
                self._done = done = marks.popleft()
                yield batch.batch if type(batch) is ShortBatch else batch
