"""`cycle`: any loader, without end."""

from collections.abc import Iterator
from typing import Any

from onward.errors import OnwardError


class Cycle:
    """What `cycle` returns. `epoch` is that of the latest batch, and `len` that of one epoch."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.epoch: int = getattr(loader, "epoch", 0)
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "Cycle":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        if self._batches is not None:
            for batch in self._batches:
                return batch
            self.epoch += 1
        self._batches = self._begin()
        for batch in self._batches:
            return batch
        raise OnwardError(
            f"The loader gave no batch in epoch {self.epoch}, so it cannot be cycled. Is it empty, "
            "smaller than a batch with `drop_last`, or a generator that can be read only once?"
        )

    def _begin(self) -> Iterator[Any]:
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
        """The position, if the loader can give its own, as `onward.Loader` can."""
        if not hasattr(self.loader, "state_dict"):
            raise OnwardError(
                f"A {type(self.loader).__name__} cannot tell its position. "
                "Cycle an `onward.Loader`."
            )
        return {"epoch": self.epoch, "loader": self.loader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(state["loader"])
        self.epoch, self._batches = getattr(self.loader, "epoch", state["epoch"]), None


def cycle(loader: Any) -> Cycle:
    """Iterate over `loader` again and again, keeping no batch.

    Before each pass, `set_epoch` is called on the loader, its samplers and its dataset, where they
    have it.

    Examples:
        >>> batches = cycle([1, 2])
        >>> [next(batches) for _ in range(3)], batches.epoch
        ([1, 2, 1], 1)
    """
    return Cycle(loader)
