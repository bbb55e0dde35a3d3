"""`cycle`: any loader, without end."""

from collections.abc import Iterator
from typing import Any

from onward.data.loader import Loader, has_position
from onward.data.mix import holds_shards
from onward.errors import OnwardError


class Cycle:
    """An iterator that starts a loader again each time it ends. `cycle` makes it.

    Attributes:
        loader: The loader that is repeated.
        epoch: The epoch of the latest batch.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.epoch: int = getattr(loader, "epoch", 0)
        self._batches: Iterator[Any] | None = None
        self._may_be_restored = isinstance(loader, Loader) and holds_shards(loader.dataset)

    def __iter__(self) -> "Cycle":
        return self

    def __len__(self) -> int:
        """The length of one epoch of the loader."""
        return len(self.loader)

    def __next__(self) -> Any:
        if self._batches is not None:
            for batch in self._batches:
                return batch
            self.epoch += 1
        if isinstance(self.loader, Loader) and has_position(self.loader):
            self.epoch = max(self.epoch, self.loader.epoch)  # Its position may have been restored.
        self._batches = self._begin()
        was_restored, self._may_be_restored = self._may_be_restored, False
        for batch in self._batches:
            return batch
        if was_restored:  # The position may have been saved after an epoch's last batch.
            return next(self)
        raise OnwardError(
            f"The loader gave no batch in epoch {self.epoch}, so it cannot be cycled. Is it empty, "
            "smaller than a batch with `drop_last`, or a generator that can be read only once?"
        )

    def _begin(self) -> Iterator[Any]:
        """Tell the epoch, once each, to all that have `set_epoch`, and start a pass."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        others = (getattr(self.loader, "sampler", None), getattr(batch_sampler, "sampler", None))
        holders: tuple[Any, ...] = (
            self.loader,
            batch_sampler,
            *others,
            getattr(self.loader, "dataset", None),
        )
        for holder in {id(holder): holder for holder in holders}.values():
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.epoch)
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the loader's position in it.

        Raises:
            OnwardError: If the loader has no `state_dict`. An `onward.Loader` has one.
        """
        if not hasattr(self.loader, "state_dict"):
            raise OnwardError(
                f"A {type(self.loader).__name__} cannot tell its position, since it has no "
                "`state_dict`. Cycle an `onward.Loader` instead."
            )
        return {"epoch": self.epoch, "loader": self.loader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the position that `state_dict` returned."""
        self.loader.load_state_dict(state["loader"])
        self.epoch, self._batches = getattr(self.loader, "epoch", state["epoch"]), None
        self._may_be_restored = True


def cycle(loader: Any) -> Cycle:
    """Iterate over `loader` again and again, without end.

    Unlike `itertools.cycle`, this keeps no batch: each pass reads the loader anew. Before each
    pass, `set_epoch` is called on the loader, its samplers and its dataset, where they have it.
    It never waits for another rank.

    Args:
        loader: An `onward.Loader`, a framework's `DataLoader`, or anything else that can be
            iterated more than once.

    Returns:
        An iterator over the batches. Its `epoch` is the epoch of the latest batch, and its `len`
        is the length of one epoch. Its `state_dict` and `load_state_dict` work if the loader's do.

    Raises:
        OnwardError: From `next`, if a pass gives no batch.

    Examples:
        >>> batches = cycle([1, 2])
        >>> [next(batches) for _ in range(3)], batches.epoch
        ([1, 2, 1], 1)
    """
    return Cycle(loader)
