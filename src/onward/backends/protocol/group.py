"""The protocols for what the ranks share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from onward.backends.protocol.tensors import Array, Tensor


class KeyValueStore(Protocol):
    """Keys that all ranks share. No method waits for another rank, and any thread may call."""

    def put(self, key: str, text: str) -> None:
        """Set the text of a key, replacing any that it had."""

    def get(self, key: str) -> str | None:
        """The text of a key, or None if no rank has put it yet."""

    def count(self, key: str) -> int:
        """Add one to a counter that starts at 0, and return the new total, in one atomic step."""


class Group(Protocol):
    """The process group.

    All ranks must call each collective, in the same order. The collectives write their results in
    place, into contiguous arrays or tensors.
    """

    def position(self) -> tuple[int, int] | None:
        """This process's rank and the number of ranks, or None if there is no group."""

    def join(self, rank: int, size: int, local_rank: int, store_file: str | None) -> None:
        """Make the group of `size` ranks. All ranks must call.

        The ranks find each other through `store_file` if there is one and the framework can use
        it, or else at MASTER_ADDR and MASTER_PORT. The group uses an interface by which the ranks
        reach each other, whatever the hostname resolves to.
        """

    def leave(self) -> None:
        """End the group, so that the process can exit cleanly. A second call does nothing."""

    def kept(self) -> AbstractContextManager[None]:
        """Keep the group for the length of the block, whatever the script's own set-up does.

        The script's call to make the group does nothing there, and its call to end it is put off.
        """

    def store(self) -> KeyValueStore:
        """The group's key-value store."""

    def counting(self) -> AbstractContextManager[Callable[[], int]]:
        """Give a function whose result rises with each gather or sum over all ranks in the block.

        It counts the script's collectives as well as ours.
        """

    def all_gather(self, rows: Array, local: Array) -> None:
        """Fill row N of `rows` with rank N's one-dimensional `local`."""

    def all_reduce(self, array: Array) -> None:
        """Replace `array` with its sum over the ranks."""

    def broadcast(self, array: Array, source: int) -> None:
        """Replace `array` with that of rank `source`."""

    def broadcast_tensors(self, tensors: Sequence[Tensor], /) -> None:
        """Give the tensors rank 0's values, on their own device. Their types may be mixed."""

    def sum_tensor(self, x: Tensor) -> Tensor:
        """The sum over the ranks of a contiguous tensor, on its own device. It may reuse `x`."""

    def trade_rows(self, rows: Tensor | None, received: Tensor, senders: Sequence[int]) -> None:
        """An all-to-all in which only some ranks send.

        Args:
            rows: On a sender, one row for each rank: row N goes to rank N. Elsewhere, None.
            received: Filled with one row from each sender, in the order of `senders`.
            senders: The ranks that send, in ascending order. The list is the same on all ranks.
        """

    def gather_rows(self, rows: Tensor, local: Tensor) -> None:
        """`all_gather` for tensors, on their own device."""
