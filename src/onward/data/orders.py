"""Which samples each batch holds. A batch's position counts on through the epochs."""

import inspect
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from onward.backends.protocol import Array
from onward.data.permutation import permute
from onward.data.source import samples_of, unwrapped
from onward.data.stream import is_stream
from onward.errors import OnwardError

Order = Callable[[int, int], Array]  # From a position and a seed to a full batch of indices.

_BLOCK = 1 << 14  # Indices worked out at a time: enough to hide NumPy's overhead.


class Epochs:
    """Each sample once in an epoch. A short last batch is topped up from the epoch's start."""

    def __init__(self, samples: int, batch_size: int, batches: int, shuffle: bool) -> None:
        self._samples, self._size, self._batches = samples, batch_size, batches
        self._shuffle = shuffle
        self._per_block = max(1, _BLOCK // batch_size)
        self._cached: tuple[Any, Array] = (None, np.empty(0))

    def __call__(self, position: int, seed: int) -> Array:
        epoch, batch = divmod(position, self._batches)
        block, within = divmod(batch, self._per_block)
        key, indices = self._cached
        if key != (seed, epoch, block):
            end = min((block + 1) * self._per_block, self._batches) * self._size
            indices = np.arange(block * self._per_block * self._size, end, dtype=np.int64)
            if end > self._samples:
                indices %= self._samples
            if self._shuffle:
                indices = permute(indices, self._samples, seed, epoch)
            self._cached = (seed, epoch, block), indices
        return indices[within * self._size : (within + 1) * self._size]


def custom(function: Callable[..., Any], samples: int, batch_size: int) -> Order:
    """From a user's `function(step)` or `function(step, rng)`."""
    parameters = inspect.signature(function).parameters.values()
    wants_rng = (
        sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1
    )

    def order(position: int, seed: int) -> Array:
        rng = [np.random.default_rng([seed, position])] if wants_rng else []
        indices = np.asarray(function(position, *rng))
        whole = indices.shape == (batch_size,) and indices.dtype.kind in "iu"
        if not whole or indices.min() < 0 or indices.max() >= samples:
            raise OnwardError(
                f"`order` gave {np.array2string(indices, threshold=8)} for step {position}. It "
                f"must give {batch_size} whole numbers (the batch size) from 0 to {samples - 1}."
            )
        return indices.astype(np.int64)

    return order


def _checked(weights: Any, count: int, of: str) -> Array:
    array = np.asarray(weights, np.float64)
    if array.shape != (count,) or not (np.isfinite(array).all() and array.min() >= 0 < array.max()):
        raise OnwardError(
            f"`weights` needs one finite number for each of the {count} {of}, with none negative "
            f"and not all 0. It has shape {array.shape}."
        )
    return array


def weighted(weights: Any, samples: int, batch_size: int) -> Callable[..., Array]:
    """Draw with replacement, each sample in proportion to its weight."""
    edges = np.cumsum(_checked(weights, samples, "samples"))

    def draw(step: int, rng: np.random.Generator) -> Array:
        return np.asarray(edges.searchsorted(rng.random(batch_size) * edges[-1], side="right"))

    return draw


class Mix:
    """Several datasets as one, which a `Loader` reads in fixed proportions.

    Each dataset goes through shuffled epochs of its own, so a small one with a large weight is
    repeated evenly. Indices count through the datasets in turn.

    Examples:
        >>> len(Mix([range(100), range(10)], weights=[3, 1]))
        110
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float]) -> None:
        self.parts: list[tuple[Any, Array | None]] = []
        self._weights: list[Fraction] = []
        checked = _checked(weights, len(datasets), "datasets").tolist()
        for dataset, weight in zip(datasets, map(Fraction, checked), strict=True):
            if isinstance(dataset, Mix):
                self.parts += dataset.parts
                self._weights += [weight * w / sum(dataset._weights) for w in dataset._weights]
            elif is_stream(dataset):
                raise OnwardError(
                    "`Mix` takes datasets with a length. Interleave streams yourself."
                )
            else:
                self.parts.append(unwrapped(dataset))
                self._weights.append(weight)
        self._lengths = [len(dataset if kept is None else kept) for dataset, kept in self.parts]
        if not all(self._lengths):
            raise OnwardError(f"A dataset in this mix is empty: the lengths are {self._lengths}.")
        self._starts = np.cumsum([0, *self._lengths])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        wanted = np.asarray(indices)
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        found: dict[int, Any] = {}
        for owner in np.unique(owners):
            (dataset, kept), places = self.parts[owner], np.flatnonzero(owners == owner)
            rows = wanted[places] - self._starts[owner]
            samples = samples_of(dataset, (rows if kept is None else kept[rows]).tolist())
            found.update(zip(places.tolist(), samples, strict=True))
        return [found[place] for place in range(len(indices))]

    def _counts(self, total: int) -> list[int]:
        """How many of the first `total` samples come from each dataset. None falls as it grows."""
        counts = []
        for part, weight in enumerate(self._weights):
            counts.append(int(total * weight / sum(self._weights[part:])) if weight else 0)
            total -= counts[-1]
        return counts

    def order(self, batch_size: int) -> Order:
        def order(position: int, seed: int) -> Array:
            before, after = (self._counts(n * batch_size) for n in (position, position + 1))
            chosen = []
            for part, length in enumerate(self._lengths):
                epochs, places = np.divmod(np.arange(before[part], after[part]), length)
                for epoch in np.unique(epochs).tolist():
                    key = epoch * len(self._lengths) + part
                    rows = permute(places[epochs == epoch], length, seed, key)
                    chosen.append(rows + self._starts[part])
            return np.random.default_rng([seed, position]).permutation(np.concatenate(chosen))

        return order
