"""Moving Python objects between ranks."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from onward import backends
from onward.backends.protocol import Array, Group
from onward.errors import OnwardError
from onward.dist import world

T = TypeVar("T")

_SMALLEST_SLOT = 1 << 10
_LARGEST_SLOT = 1 << 18
_LARGE = 1 << 16  # From this size, bytes travel from and to their own memory.


def _tensor(framework: str, array: Array, dtype: str) -> Any:
    return backends.named(framework).tensors.from_numpy(array, dtype)


class _Pickler(pickle.Pickler):
    """Sends tensors as arrays, so that they need no copy and arrive on the host."""

    def reducer_override(self, value: Any) -> Any:
        ops = backends.tensors_of(value)
        if ops is None or ops.NAME == "numpy" or not ops.is_dense(value):
            return NotImplemented
        array = ops.to_numpy(value)
        return _tensor, (
            ops.NAME,
            array if array.flags.writeable else array.copy(),
            ops.dtype(value),
        )


def _pack(value: Any) -> tuple[bytes, list[Array]]:
    """A short description, and the large buffers that it leaves out."""
    buffers: list[Array] = []

    def inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _LARGE:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return buffer.raw().nbytes < _LARGE

    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=inline).dump(value)
    if not buffers and stream.tell() < _LARGEST_SLOT - 64:
        return b"S" + stream.getvalue(), []
    buffers.insert(0, np.frombuffer(stream.getbuffer(), np.uint8))
    return b"L" + pickle.dumps([len(buffer) for buffer in buffers]), buffers


def _deliver(group: Group, head: bytes, source: int, own: list[Array] | None) -> Any:
    """Finish one object's journey from `source`. There, `own` holds its buffers."""
    if head[:1] == b"S":
        return pickle.loads(head[1:]) if own is None else None
    if own is not None:
        for buffer in own:
            group.broadcast(buffer if buffer.flags.writeable else buffer.copy(), source)
        return None
    buffers = [np.empty(size, np.uint8) for size in pickle.loads(head[1:])]
    for buffer in buffers:
        group.broadcast(buffer, source)
    return pickle.loads(buffers[0].data, buffers=[buffer.data for buffer in buffers[1:]])


class Exchange:
    """Gathers objects. It takes one collective once it has seen objects of about that size."""

    def __init__(self) -> None:
        self._slot = _SMALLEST_SLOT
        self._too_roomy = 0

    def __call__(self, value: T) -> list[T]:
        size = world.world_size()
        if size == 1:
            return [value]
        group, rank = world.group(), world.rank()
        head, buffers = _pack(value)
        gathered = [
            _deliver(group, theirs, source, buffers if source == rank else None)
            for source, theirs in enumerate(self._heads(group, head, size))
        ]
        gathered[rank] = value
        return gathered

    def _heads(self, group: Group, head: bytes, size: int) -> list[bytes]:
        message = np.frombuffer(len(head).to_bytes(8) + head, np.uint8)
        while True:
            slot = self._slot
            own, rows = np.zeros(slot, np.uint8), np.empty((size, slot), np.uint8)
            own[: len(message)] = message[:slot]
            group.all_gather(rows, own)
            ends = [8 + int.from_bytes(row[:8].data) for row in rows]
            # Every rank sees the same lengths, so all choose the same slot for the next time.
            fitting = max(_SMALLEST_SLOT, 1 << (max(ends) * 5 // 4).bit_length())
            self._too_roomy = self._too_roomy + 1 if fitting < slot else 0
            if max(ends) > slot or self._too_roomy > 100:
                self._slot, self._too_roomy = fitting, 0
            if max(ends) <= slot:
                return [row[8:end].tobytes() for row, end in zip(rows, ends, strict=True)]


_general = Exchange()


def gather(obj: T) -> list[T]:
    """Every rank's `obj`, in rank order. All ranks must call.

    It may be anything that pickles. Other ranks' tensors arrive on the host, without gradients.
    """
    return _general(obj)


def broadcast(obj: T, source: int = 0) -> T:
    """The `obj` of rank `source`. All ranks must call."""
    if not 0 <= source < world.world_size():
        raise OnwardError(
            f"There is no rank {source} among {world.world_size()} to broadcast from."
        )
    return gather(obj if world.rank() == source else None)[source]  # type: ignore[return-value]


def barrier() -> None:
    """Wait until all ranks have called."""
    gather(None)


def decided_by_main(decide: Callable[[], T]) -> T:
    """What `decide` gives on rank 0. If it finds a user's mistake, every rank raises that."""
    outcome: tuple[Any, OnwardError | None] = (None, None)
    if world.is_main():
        try:
            outcome = decide(), None
        except OnwardError as error:
            outcome = None, error
    result, mistake = broadcast(outcome)
    if mistake is not None:
        raise mistake
    return result  # type: ignore[no-any-return]


@contextmanager
def main_first() -> Iterator[None]:
    """Run a block on rank 0, then on each other machine's first rank, then on the rest.

    It is for downloads and caches, on a shared disk or not. All ranks must enter. If the block
    raises on an earlier rank, the later ones raise too instead of waiting.
    """
    own = 0 if world.is_main() else 1 if world.is_node_main() else 2

    def end_turn(failure: str | None = None) -> None:
        failures = [(rank, text) for rank, text in enumerate(gather(failure)) if text]
        if failures and not failure:
            raise OnwardError("The `main_first` block failed on rank {}: {}".format(*failures[0]))

    for _ in range(own):
        end_turn()
    try:
        yield
    except BaseException as error:
        if own < 2:
            end_turn(repr(error))
        raise
    for _ in range(own, 2):
        end_turn()
