"""`Mix`: several datasets as one."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from onward.backends.protocol import Array
from onward.data.shards.dataset import Shards
from onward.data.source import NoLengthError, is_stream, samples_of, unwrapped
from onward.data.timeline import Weights
from onward.errors import OnwardError


def checked_weights(weights: Any, count: int, of: str, name: str = "weights") -> Array:
    array = np.asarray(weights, np.float64)
    if array.shape != (count,) or not (np.isfinite(array).all() and array.min() >= 0 < array.max()):
        raise OnwardError(
            f"`{name}` needs one finite number for each of the {count} {of}, with none negative "
            f"and not all 0. It has shape {array.shape}."
        )
    return array


class Part(NamedTuple):
    """One source of a `Mix`."""

    dataset: Any
    kept: Array | None  # If the dataset came as a `Subset`, the rows that the subset keeps.

    @property
    def is_shards(self) -> bool:
        return isinstance(self.dataset, Shards)

    @property
    def length(self) -> int:
        """It is 0 for `Shards`."""
        return 0 if self.is_shards else len(self.dataset if self.kept is None else self.kept)

    def samples(self, rows: Array) -> Any:
        return samples_of(self.dataset, (rows if self.kept is None else self.kept[rows]).tolist())


class Mixture:
    """The internal side of a `Mix`. A mix inside it is replaced by its own sources.

    Attributes:
        varies: Whether any weights are a function of the step.
    """

    def __init__(self, datasets: Sequence[Any], weights: Any) -> None:
        self._inner = [mixture_of(x) if isinstance(x, Mix) else None for x in datasets]
        self._given = weights
        self.varies: bool = callable(weights) or any(x and x.varies for x in self._inner)
        self._constant = None if callable(weights) else self._checked(weights, "weights")
        self.parts: list[Part] = []
        for dataset, inner in zip(datasets, self._inner, strict=True):
            self.parts += inner.parts if inner else [_part(dataset)]
        if any(not (part.length or part.is_shards) for part in self.parts):
            lengths = [part.length for part in self.parts]
            raise OnwardError(
                f"A dataset in this mix is empty: the lengths are {lengths}. Leave it out."
            )

    def _checked(self, weights: Any, name: str) -> Weights:
        checked = checked_weights(weights, len(self._inner), "datasets", name)
        return tuple(map(Fraction, checked.tolist()))

    def weights(self, step: int) -> Weights:
        """One weight for each of `parts`."""
        own = self._constant or self._checked(self._given(step), f"weights({step})")
        found: list[Fraction] = []
        for weight, inner in zip(own, self._inner, strict=True):
            shares = inner.weights(step) if inner else ()
            found += [weight * share / sum(shares) for share in shares] or [weight]
        return tuple(found)


def _part(dataset: Any) -> Part:
    if isinstance(dataset, Shards):
        return Part(dataset, None)
    if is_stream(dataset):
        raise OnwardError(
            f"`Mix` takes `Shards` and datasets with a length, and a {type(dataset).__name__} is "
            "iterable. Interleave streams in an iterable dataset of your own."
        )
    return Part(*unwrapped(dataset))


class Mix:
    """Several datasets as one, which a `Loader` reads in given proportions.

    Each dataset goes through shuffled epochs of its own, so a small dataset with a large weight is
    repeated evenly. When the weights change, each goes on from where it was. As a dataset, the mix
    holds the first dataset's samples, then the second's, and so on. Every rank makes the same mix.

    Args:
        datasets: Datasets that have a length, or `Shards`. Any of them may be a `Mix` itself.
            With `Shards` in it, a mix has no length and no end.
        weights: One number for each dataset, or a function from `step.index` to those. With
            `[3, 1]`, three quarters of each batch come from the first dataset.

    Raises:
        OnwardError: If a dataset is empty or iterable, the number of weights is wrong, a weight
            is negative or not finite, or all weights are 0.

    Examples:
        >>> from onward import Loader
        >>> mix = Mix([["web"] * 100, ["code"] * 10], weights=[3, 1])
        >>> len(mix), next(iter(Loader(mix, 4, collate_fn=sorted)))
        (110, ['code', 'web', 'web', 'web'])
    """

    def __init__(
        self, datasets: Sequence[Any], weights: Sequence[float] | Callable[[int], Sequence[float]]
    ) -> None:
        self._mixture = Mixture(datasets, weights)
        self._parts = self._mixture.parts  # Here the run's checks find the datasets.
        self._starts = np.cumsum([0, *(part.length for part in self._parts)])

    def __len__(self) -> int:
        """The sum of the datasets' lengths.

        Raises:
            OnwardError: If the mix holds `Shards`. The error is also a `TypeError`.
        """
        if holds_shards(self):
            raise NoLengthError("A mix with `Shards` in it has no length. Use `steps=`.")
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        """The sample at `index`, which counts through the datasets in turn."""
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        """The samples at `indices`, with one request to each dataset that holds some of them."""
        wanted = np.asarray(indices)
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        found: dict[int, Any] = {}
        for owner in np.unique(owners):
            slots = np.flatnonzero(owners == owner)
            samples = self._parts[owner].samples(wanted[slots] - self._starts[owner])
            found.update(zip(slots.tolist(), samples, strict=True))
        return [found[slot] for slot in range(len(indices))]


def mixture_of(mix: Mix) -> Mixture:
    return mix._mixture  # noqa: SLF001  The mix's public names belong to users.


def parts_of(dataset: Any) -> list[Part]:
    """The sources of a mix. Any other dataset is its own only source."""
    return mixture_of(dataset).parts if isinstance(dataset, Mix) else [Part(dataset, None)]


def holds_shards(dataset: Any) -> bool:
    return any(part.is_shards for part in parts_of(dataset))
