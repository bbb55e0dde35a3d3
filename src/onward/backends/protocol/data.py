"""The protocol for data."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from onward.backends.protocol.tensors import Tensor


class Data(Protocol):
    """Datasets and worker processes."""

    def columns(self, dataset: Any) -> tuple[Tensor, ...] | None:
        """The tensors of a `TensorDataset`. None for anything else, even for a subclass."""

    def subset(self, dataset: Any) -> tuple[Any, Sequence[int]] | None:
        """The dataset and indices of a `Subset`. None for anything else, even for a subclass."""

    def position(self, iterator: Any) -> Hashable | None:
        """A value that changes as a `DataLoader`'s iterator is read. None for any other object."""

    def hide_worker(self) -> None:
        """Make the framework's `get_worker_info` return None in this process."""

    def workers(
        self,
        load: Callable[[Any], Any],
        jobs: Iterator[Any],
        count: int,
        setup: Callable[[int], None],
        pin: bool,
    ) -> tuple[Iterator[Any], Callable[[], None]]:
        """Start worker processes, without drawing from this process's global generators.

        Args:
            load: Makes the batch of one job, in a worker. What it raises is raised by the iterator.
            jobs: The jobs, which may have no end. A few are taken ahead of time.
            count: The number of workers.
            setup: Called in each worker before its first job, with the worker's number.
            pin: Whether to put the batches in pinned memory, where the framework can.

        Returns:
            An iterator of `load(job)` in the order of `jobs`, and a function that ends the workers.
        """
