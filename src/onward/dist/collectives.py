"""Moving Python objects between ranks.

One all-gather carries a "head" from every rank. A small object is pickled into its head. For a
large object the head lists only the sizes of its buffers, and each buffer is then broadcast.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from onward import backends
from onward.backends.protocol import Array, Group
from onward.dist import world
from onward.errors import OnwardError

# A slot is the number of bytes that each rank sends in the all-gather.
_SMALLEST_SLOT = 1 << 10
_LARGEST_SLOT = 1 << 18
_LARGE = 1 << 16  # A buffer of this many bytes is sent directly, not copied into the pickle.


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
            array if array.flags.writeable and array.flags.c_contiguous else array.copy(),
            ops.dtype(value),
        )


def pickled(value: Any, buffers: list[Array]) -> io.BytesIO:
    """A pickle in which tensors are arrays. Large ones are left out, and added to `buffers`."""

    def inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _LARGE:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return buffer.raw().nbytes < _LARGE

    _Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=inline).dump(value)
    return stream


def _pack(value: Any) -> tuple[bytes, list[Array]]:
    """The head, which begins with S (small) or L (large), and the buffers to send after it."""
    stream = pickled(value, buffers := list[Array]())
    if not buffers and stream.tell() < _LARGEST_SLOT - 64:
        return b"S" + stream.getvalue(), []
    buffers.insert(0, np.frombuffer(stream.getbuffer(), np.uint8))
    return b"L" + pickle.dumps([len(buffer) for buffer in buffers]), buffers


def _deliver(group: Group, head: bytes, source: int, local: list[Array] | None) -> Any:
    """Receive the object of rank `source`. That rank passes its `local` buffers and gets None."""
    if head[:1] == b"S":
        return pickle.loads(head[1:]) if local is None else None
    if local is not None:
        for buffer in local:
            group.broadcast(buffer if buffer.flags.writeable else buffer.copy(), source)
        return None
    buffers = [np.empty(size, np.uint8) for size in pickle.loads(head[1:])]
    for buffer in buffers:
        group.broadcast(buffer, source)
    return pickle.loads(buffers[0].data, buffers=[buffer.data for buffer in buffers[1:]])


class Exchange:
    """Gathers one object from every rank. All ranks must call.

    It remembers how large the recent objects were. A small object of the usual size then takes a
    single collective, so a caller that gathers at every step should keep an `Exchange` to itself.
    """

    def __init__(self) -> None:
        self._slot = _SMALLEST_SLOT
        self._oversized_calls = 0  # The calls in a row that a smaller slot would have served.

    def __call__[T](self, value: T) -> list[T]:
        size = world.world_size()
        if size == 1:
            return [value]
        group, rank = world.group(), world.rank()
        head, buffers = _pack(value)
        gathered = [
            _deliver(group, source_head, source, buffers if source == rank else None)
            for source, source_head in enumerate(self._heads(group, head, size))
        ]
        gathered[rank] = value
        return gathered

    def _heads(self, group: Group, head: bytes, size: int) -> list[bytes]:
        """Every rank's head. If one does not fit the slot, all try again with a larger slot."""
        message = np.frombuffer(len(head).to_bytes(8) + head, np.uint8)
        while True:
            slot = self._slot
            local, rows = np.zeros(slot, np.uint8), np.empty((size, slot), np.uint8)
            local[: len(message)] = message[:slot]
            group.all_gather(rows, local)
            ends = [8 + int.from_bytes(row[:8].data) for row in rows]
            # Every rank sees the same lengths, so all choose the same slot for the next time.
            fitting = max(_SMALLEST_SLOT, 1 << (max(ends) * 5 // 4).bit_length())
            self._oversized_calls = self._oversized_calls + 1 if fitting < slot else 0
            if max(ends) > slot or self._oversized_calls > 100:
                self._slot, self._oversized_calls = fitting, 0
            if max(ends) <= slot:
                return [row[8:end].tobytes() for row, end in zip(rows, ends, strict=True)]


_general = Exchange()  # A process has one group, and the slot's size must agree across its ranks.


def gather[T](obj: T) -> list[T]:
    """Collect an object from every rank. All ranks must call.

    Args:
        obj: Anything that can be pickled. Its size and type may differ between the ranks.

    Returns:
        Every rank's `obj`, in rank order. This rank's entry is `obj` itself. Other ranks' tensors
        arrive in the host's memory, without gradients.

    Examples:
        >>> gather({"samples": 3})  # With one rank.
        [{'samples': 3}]
    """
    return _general(obj)


def broadcast[T](obj: T, source: int = 0) -> T:
    """Send an object from one rank to all the others. All ranks must call.

    Args:
        obj: On rank `source`, anything that can be pickled. On the other ranks it is ignored.
        source: The rank that sends.

    Returns:
        The `obj` of rank `source`. On the other ranks its tensors arrive in the host's memory,
        without gradients.

    Raises:
        OnwardError: If there is no rank `source`.

    Examples:
        >>> from onward import dist
        >>> dist.broadcast("chosen by rank 0" if dist.is_main() else None)
        'chosen by rank 0'
    """
    if not 0 <= source < world.world_size():
        raise OnwardError(
            f"There is no rank {source} to broadcast from. "
            f"Give a `source` from 0 to {world.world_size() - 1}."
        )
    return gather(obj if world.rank() == source else None)[source]  # type: ignore[return-value]


def barrier() -> None:
    """Wait until every rank has reached this call. All ranks must call.

    Examples:
        >>> from pathlib import Path
        >>> from onward import dist
        >>> if dist.is_main():
        ...     Path("ready").touch()
        >>> dist.barrier()
        >>> Path("ready").exists()
        True
    """
    gather(None)


def decided_by_main[T](decide: Callable[[], T]) -> T:
    """Call `decide` on rank 0, and return its result on every rank. All ranks must call.

    If `decide` raises an `OnwardError`, every rank raises that error.
    """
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

    Use it to download a dataset or fill a cache once, whether or not the machines share a disk.
    All ranks must enter the block.

    Raises:
        OnwardError: If the block raised on a rank with an earlier turn. The later ranks then do
            not run the block, and are not left waiting.

    Examples:
        >>> from pathlib import Path
        >>> with main_first():
        ...     if not Path("vocabulary.txt").exists():
        ...         _ = Path("vocabulary.txt").write_text("a b c")
        ...     words = Path("vocabulary.txt").read_text().split()
        >>> words
        ['a', 'b', 'c']
    """
    turn = 0 if world.is_main() else 1 if world.is_node_main() else 2

    def end_turn(failure: str | None = None) -> None:
        """Every rank calls this twice: at the end of turn 0 and at the end of turn 1."""
        failures = [(rank, text) for rank, text in enumerate(gather(failure)) if text]
        if failures and not failure:
            raise OnwardError("The `main_first` block failed on rank {}: {}".format(*failures[0]))

    for _ in range(turn):
        end_turn()
    try:
        yield
    except BaseException as error:
        if turn < 2:
            end_turn(repr(error))
        raise
    for _ in range(turn, 2):
        end_turn()
