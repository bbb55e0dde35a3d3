"""The processes that read chunks. Each keeps its lanes open, so a request must reach a given one.

The frameworks' own workers take jobs in turn, and cannot be asked whether an answer is ready.
"""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from onward import backends, start_method
from onward.data.shards.chunks import Answer, ChunkReader, Recipe, Request
from onward.data.shards.lanes import Pass
from onward.data.shards.parcel import Parcel
from onward.dist import signals
from onward.errors import OnwardError

_DIED = (
    "A worker that reads `Shards` has died. It may have run out of memory. With `num_workers=0`, "
    "an error of its own would show."
)

_readers: list[ChunkReader] = []  # It is filled only in a worker, which serves one `Workers`.


def _set_up(parent: int, number: int, recipes: Sequence[Recipe]) -> None:
    signals.exit_with_parent(parent, number)
    for backend in backends.imported():  # A parent's pool of threads does not survive a fork.
        backend.data.use_one_thread()
    _readers[:] = map(ChunkReader, recipes)


def _read(source: int, of: Pass, requests: list[Request]) -> Parcel:
    return Parcel(_readers[source].read(of, requests))


class Job:
    """The answers to some requests, which may be yet to come."""

    def __init__(self, answers: "list[Answer] | Future[Parcel]") -> None:
        self._answers = answers

    @property
    def is_done(self) -> bool:
        return isinstance(self._answers, list) or self._answers.done()

    def take(self, index: int) -> Answer:
        """Wait for one answer, and let go of its content."""
        if not isinstance(self._answers, list):
            try:
                self._answers = list(self._answers.result().open())
            except (BrokenProcessPool, ConnectionError, FileNotFoundError):
                raise OnwardError(_DIED) from None
        answer = self._answers[index]
        self._answers[index] = Answer(answer.chunk)
        return answer


class Workers:
    """With a `count` of 0, this process reads."""

    def __init__(self, recipes: Sequence[Recipe], count: int) -> None:
        self.count = count
        self._readers = [] if count else list(map(ChunkReader, recipes))
        context = multiprocessing.get_context(start_method.for_workers())
        self._pools = [
            ProcessPoolExecutor(1, context, _set_up, (os.getpid(), number, recipes))
            for number in range(count)
        ]
        with signals.blocked_for_workers():
            for pool in self._pools:
                pool.submit(int)  # This starts its process.

    def submit(self, worker: int, source: int, of: Pass, requests: list[Request]) -> Job:
        if not self.count:
            return Job(self._readers[source].read(of, requests))
        try:
            return Job(self._pools[worker].submit(_read, source, of, requests))
        except BrokenProcessPool:
            raise OnwardError(_DIED) from None

    def close(self) -> None:
        self._readers = []
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
