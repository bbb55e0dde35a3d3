"""The protocol for data."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from onward.backends.protocol.tensors import Tensor


class LoaderParts(NamedTuple):
    """What a framework's `DataLoader` is made of."""

    dataset: Any
    sampler: Any  # It gives each batch's indices or, if nothing is batched, each sample's index.
    batch_size: int | None  # None if the sampler decides it, or if nothing is batched.
    is_batched: bool
    drop_last: bool
    collate: Callable[[Any], Any]  # From the samples to the batch, as the loader would give it.
    has_default_collate: bool
    workers: int
    generator: Any  # The loader's own, or None.
    device: Any  # Where the loader puts its batches, or None for the host.


class Data(Protocol):
    """Datasets and worker processes."""

    def parts_of(self, loader: Any) -> LoaderParts | None:
        """None for anything but a `DataLoader`, and for a subclass with its own `__iter__`."""

    def begin_pass(self, loader: Any) -> None:
        """Make the random draws that `iter(loader)` makes before the sampler's."""

    def iterate(
        self, loader: Any, setup: Callable[[int], None]
    ) -> tuple[Iterator[Any], Callable[[], None]]:
        """A pass over a loader that has workers, with new ones, and a function that ends them.

        Each worker calls `setup` with its number, and then the loader's `worker_init_fn`.
        """

    def columns(self, dataset: Any) -> tuple[Tensor, ...] | None:
        """The tensors of a `TensorDataset`. None for anything else, even for a subclass."""

    def subset(self, dataset: Any) -> tuple[Any, Sequence[int]] | None:
        """The dataset and indices of a `Subset`. None for anything else, even for a subclass."""

    def position(self, iterator: Any) -> Hashable | None:
        """A value that changes as a `DataLoader`'s iterator is read. None for any other object."""

    def hide_worker(self) -> None:
        """Make the framework's `get_worker_info` return None in this process."""

    def use_one_thread(self) -> None:
        """Compute on one thread from now on, as the framework's own workers do."""

    def workers(
        self,
        load: Callable[[Any], Any],
        jobs: Iterator[Any],
        count: int,
        setup: Callable[[int], None],
        pin: bool,
        like: Any = None,
    ) -> tuple[Iterator[Any], Callable[[], None]]:
        """Start worker processes, without drawing from this process's global generators.

        Args:
            load: Makes the batch of one job, in a worker. What it raises is raised by the iterator.
            jobs: The jobs, which may have no end. A few are taken ahead of time.
            count: The number of workers.
            setup: Called in each worker before its first job, with the worker's number.
            pin: Whether to put the batches in pinned memory, where the framework can.
            like: A `DataLoader` that the workers stand in for. They take its options and run its
                `worker_init_fn`, and `get_worker_info` gives its dataset.

        Returns:
            An iterator of `load(job)` in the order of `jobs`, and a function that ends the workers.
        """
