"""`Loader`: batches whose content is a function of a seed and a position."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from onward.backends.protocol import Array
from onward.data.batch_reader import BatchReader
from onward.data.plain_passes import PlainPasses
from onward.data.shard_passes import ShardPasses
from onward.data.shard_stream import ShardStream
from onward.data.source import Collate, NoLengthError
from onward.data.stream import Stream
from onward.data.timeline import whole_number
from onward.dist import mesh
from onward.errors import OnwardError


class Loader:
    """Batches of a dataset, in an order that depends only on the seed and the epoch.

    Pass the loader to `run.steps` or `run.evaluate`, or iterate over it yourself. Iterating gives
    this rank's share of one epoch, and the next pass gives the next epoch. Random draws in the
    dataset do not depend on the number of workers, and iterating leaves your own generators as
    they were.

    Every rank makes its own loader, with the same arguments and the whole dataset. The loader's
    methods never wait for another rank, except that all ranks must iterate over `Shards` together.

    Args:
        dataset: Anything with `__len__` and `__getitem__`; an array or a tensor; a tuple or dict
            of arrays; `Shards`; a `Mix`; or an iterable dataset, which is read in its own order.
        batch_size: The global batch size. With 256 on 4 ranks, each rank gets 64 samples a step.
            It may be a function of `step.index` or, in a plain loop, of the batch's number.
        micro_batch_size: The most samples that a rank gets at once. A larger share of a batch
            comes in several micro-batches.
        shuffle: Whether each epoch has a random order of its own.
        drop_last: Whether to leave out an epoch's last batch if it is not full.
        seed: The seed of the order and of the dataset's random draws. The default is the seed of
            the open run, or 0 if no run is open.
        num_workers: The number of processes that read ahead. With 0, this process reads.
        collate_fn: Makes a batch from a list of samples. The default is the framework's own.
        order: Replaces shuffling. `order(step)` or `order(step, rng)` returns the indices of
            that step, which may be more or fewer than `batch_size`. `rng` is a NumPy generator
            that is seeded for the step.
        weights: Replaces shuffling. With one weight for each sample, samples are drawn with
            replacement in proportion to their weights.
        sharded: Says that an iterable dataset already gives each rank its own samples. Otherwise
            each rank reads the whole of an iterable dataset and keeps its share.

    Attributes:
        epoch: The epoch of the pass in progress, or else of the next pass.

    Raises:
        OnwardError: If `dataset` is not a dataset, a number is out of range, or the arguments
            conflict, as `order` and `weights` do.

    Examples:
        >>> loader = Loader(range(5), 2, shuffle=False, collate_fn=list)
        >>> len(loader), list(loader)
        (3, [[0, 1], [2, 3], [4]])
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | Callable[[int], int],
        *,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        order: Callable[..., Any] | None = None,
        weights: Any = None,
        sharded: bool = False,
    ) -> None:
        self.dataset = dataset
        self.batch_size = (
            batch_size if callable(batch_size) else whole_number("batch_size", batch_size, 1)
        )
        self.micro_batch_size = micro_batch_size and whole_number(
            "micro_batch_size", micro_batch_size, 1
        )
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self._reader = BatchReader(
            dataset,
            self.batch_size,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
            num_workers=whole_number("num_workers", num_workers, 0),
            seed=seed if seed is None else whole_number("seed", seed, 0),
            collate_fn=collate_fn,
            order=order,
            weights=weights,
            sharded=sharded,
        )
        self.epoch = 0
        self._passes: PlainPasses | ShardPasses | None = None  # It has the place in that epoch.
        if (stream := self._reader.stream) is None:
            self._passes = PlainPasses(self._reader, self.micro_batch_size)
        elif isinstance(stream, ShardStream):
            self._passes = ShardPasses(self._reader, stream, self.micro_batch_size)
        self._continues = True  # Whether the next pass goes on from there, or starts a new epoch.
        self._loads = 0  # The calls of `load_state_dict`, which a pass in progress must follow.

    @property
    def seed(self) -> int:
        """The seed that the loader was given, or else that of the open run, or else 0."""
        return self._reader.seed

    @property
    def num_workers(self) -> int:
        """The number of processes that read ahead."""
        return self._reader.num_workers

    @num_workers.setter
    def num_workers(self, count: int) -> None:
        self._reader.use_workers(whole_number("num_workers", count, 0))

    def __len__(self) -> int:
        """The number of steps, or global batches, in the epoch `epoch`.

        Raises:
            OnwardError: If the dataset is iterable. The error is also a `TypeError`.
        """
        if not isinstance(self._passes, PlainPasses):
            raise NoLengthError("An iterable dataset has no epochs to count. Use `steps=`.")
        return self._passes.length(self.epoch)

    def indices(self, position: int) -> Array:
        """Say which samples a global batch holds, without reading them.

        Args:
            position: The number of the batch. It counts from 0, on through the epochs.

        Returns:
            The indices into the dataset. A short last batch is topped up.

        Examples:
            >>> Loader(range(5), 2, shuffle=False).indices(2).tolist()
            [4, 0]
        """
        if not isinstance(self._passes, PlainPasses):
            raise OnwardError("An iterable dataset has no indices.")
        return self._passes.indices(position)

    def __iter__(self) -> Iterator[Any]:
        """Yield this rank's batches of one epoch. After a `break`, the next pass is a new epoch."""
        if not self._continues:
            self._go_to_start_of(self.epoch + 1)
        self._continues = False
        if hasattr(self.dataset, "set_epoch"):  # Each worker's copy still has the previous epoch.
            self.close()
        if not isinstance(stream := self._reader.stream, Stream):
            return self._pass(self.epoch, self._loads)
        # A short last batch would give the ranks unequal numbers of batches, and DDP would hang.
        drop_last = self.drop_last or mesh.data_size() > 1
        size = self._reader.rules.size
        return stream.plain_pass(self.epoch, size, self.micro_batch_size, drop_last, self.seed)

    def _pass(self, epoch: int, loads: int) -> Iterator[Any]:
        while True:
            # The script may have made this iterator before it loaded a position.
            if loads != self._loads:
                epoch, loads, self._continues = self.epoch, self._loads, False
                self.close()
            with contextlib.closing(self._place().batches(epoch)) as batches:
                for batch in batches:
                    yield batch
                    if loads != self._loads:
                        break
            if loads == self._loads:
                break
        if self.epoch == epoch:  # Otherwise the script has chosen another epoch during the pass.
            self._go_to_start_of(epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass.

        If `load_state_dict` has set a position within that epoch, the pass still starts there.

        Args:
            epoch: The number of the epoch, counted from 0.

        Raises:
            OnwardError: If `epoch` is not a whole number, 0 or more.

        Examples:
            >>> loader = Loader(range(6), 2, collate_fn=list)
            >>> first = list(loader)
            >>> loader.set_epoch(0)
            >>> list(loader) == first
            True
        """
        if not (self._continues and epoch == self.epoch):
            self._go_to_start_of(whole_number("epoch", epoch, 0))

    def _go_to_start_of(self, epoch: int) -> None:
        self.epoch, self._continues = epoch, True
        if self._passes is not None:
            self._passes.restart()

    def _place(self) -> PlainPasses | ShardPasses:
        if self._passes is None:
            raise OnwardError(
                "A loader cannot tell its position in an iterable dataset. Train with `run.steps`, "
                "which saves the position, or save the dataset's own `state_dict`."
            )
        return self._passes

    def _order_settings(self) -> dict[str, Any]:
        """What the order of the batches depends on. Saved positions hold these keys."""
        return {
            "samples": self._reader.samples,
            "batch_size": batch_size_of(self),
            "drop_last": self.drop_last,
            "shuffle": self.shuffle,
            "seed": self.seed,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that iterating over the loader yielded.

        `run.steps` does not need this, since it works out the position from the step.

        Returns:
            A dict of a few numbers, for `load_state_dict`.

        Raises:
            OnwardError: If the dataset is iterable, and not `Shards`.

        Examples:
            >>> loader = Loader(range(6), 2, collate_fn=list)
            >>> batch = next(iter(loader))
            >>> state = loader.state_dict()
            >>> state["epoch"], state["step"]
            (0, 1)
        """
        return {**self._order_settings(), **self._place().state(self.epoch)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position, so that the next pass gives the rest of that epoch.

        The number of ranks may have changed since the position was saved.

        Args:
            state: What `state_dict` returned.

        Raises:
            OnwardError: If the dataset's length, `batch_size`, `drop_last`, `shuffle` or the seed
                differs from the saved value.

        Examples:
            >>> old, new = (Loader(range(6), 2, shuffle=False, collate_fn=list) for _ in range(2))
            >>> next(iter(old))
            [0, 1]
            >>> new.load_state_dict(old.state_dict())
            >>> list(new)
            [[2, 3], [4, 5]]
        """
        for name, value in self._order_settings().items():
            if state[name] != value:
                raise OnwardError(
                    f"This position was saved with {name}={state[name]}, and the loader has "
                    f"{name}={value}, so its batches differ. Use the saved value, or start anew."
                )
        self._place().go_to(state)
        self.epoch, self._continues, self._loads = state["epoch"], True, self._loads + 1

    def close(self) -> None:
        """End the worker processes, which otherwise live as long as the loader.

        The loader can still be used: the next pass starts new workers.

        Examples:
            >>> loader = Loader(range(2), 2, shuffle=False, collate_fn=list)
            >>> loader.close()
            >>> list(loader)
            [[0, 1]]
        """
        self._reader.close()


def reader_of(loader: Loader) -> BatchReader:
    """The internal side of a loader, for the rest of `onward`."""
    return loader._reader  # noqa: SLF001  The loader's public names belong to users.


def batch_size_of(loader: Any) -> int | str | None:
    """The batch size of any loader, as it is stored."""
    return "a function" if callable(loader.batch_size) else loader.batch_size


def has_position(loader: Loader) -> bool:
    """Whether `state_dict` works."""
    return not isinstance(reader_of(loader).stream, Stream)


def next_epoch_of(loader: Loader) -> int:
    """The epoch that a new pass over the loader would give."""
    return loader.epoch + (not loader._continues)  # noqa: SLF001
