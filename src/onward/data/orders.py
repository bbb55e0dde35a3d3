"""Which samples each batch holds.

A batch's position counts on through the epochs: with 10 batches to an epoch, position 12 is the
third batch of the second epoch.
"""

import inspect
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from onward.backends.protocol import Array
from onward.data.permutation import permute
from onward.data.source import is_stream, samples_of, unwrapped
from onward.errors import OnwardError

Order = Callable[[int, int], Array]  # From a position and a seed to a full batch of indices.

_BLOCK = 1 << 14  # How many indices are computed at a time, to hide the cost of NumPy's calls.


class Epochs:
    """The default order: each sample once in an epoch.

    If the last batch is short, it is filled up with the epoch's first samples.
    """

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
    """The order that a user's `function(step)` or `function(step, rng)` gives, checked."""
    parameters = inspect.signature(function).parameters.values()
    wants_rng = (
        sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1
    )

    def order(position: int, seed: int) -> Array:
        rng = [np.random.default_rng([seed, position])] if wants_rng else []
        indices = np.asarray(function(position, *rng))
        well_formed = indices.shape == (batch_size,) and indices.dtype.kind in "iu"
        if not well_formed or indices.min() < 0 or indices.max() >= samples:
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


class Part(NamedTuple):
    """One dataset of a `Mix`."""

    dataset: Any
    kept: Array | None  # If the dataset came as a `Subset`, the rows that the subset keeps.
    weight: Fraction

    @property
    def length(self) -> int:
        return len(self.dataset if self.kept is None else self.kept)


class Mix:
    """Several datasets as one, which a `Loader` reads in fixed proportions.

    Each dataset goes through shuffled epochs of its own, so a small dataset with a large weight is
    repeated evenly. As a dataset, the mix holds the first dataset's samples, then the second's,
    and so on. Every rank makes the same mix.

    Args:
        datasets: Datasets that have a length. Any of them may be a `Mix` itself.
        weights: One number for each dataset. With `[3, 1]`, three quarters of each batch come
            from the first dataset.

    Raises:
        OnwardError: If a dataset is empty or iterable, the number of weights is wrong, a weight
            is negative or not finite, or all weights are 0.

    Examples:
        >>> from onward import Loader
        >>> mix = Mix([["web"] * 100, ["code"] * 10], weights=[3, 1])
        >>> len(mix), next(iter(Loader(mix, 4, collate_fn=sorted)))
        (110, ['code', 'web', 'web', 'web'])
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float]) -> None:
        self._parts: list[Part] = []
        checked = _checked(weights, len(datasets), "datasets").tolist()
        for dataset, weight in zip(datasets, map(Fraction, checked), strict=True):
            if isinstance(dataset, Mix):
                inner = parts_of(dataset)
                scale = weight / sum(part.weight for part in inner)
                self._parts += [part._replace(weight=part.weight * scale) for part in inner]
            elif is_stream(dataset):
                raise OnwardError(
                    f"`Mix` takes datasets with a length, and a {type(dataset).__name__} is "
                    "iterable. Interleave streams in an iterable dataset of your own."
                )
            else:
                self._parts.append(Part(*unwrapped(dataset), weight))
        lengths = [part.length for part in self._parts]
        if not all(lengths):
            raise OnwardError(
                f"A dataset in this mix is empty: the lengths are {lengths}. Leave it out."
            )
        self._starts = np.cumsum([0, *lengths])

    def __len__(self) -> int:
        """The sum of the datasets' lengths."""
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
            (dataset, kept, _), slots = self._parts[owner], np.flatnonzero(owners == owner)
            rows = wanted[slots] - self._starts[owner]
            samples = samples_of(dataset, (rows if kept is None else kept[rows]).tolist())
            found.update(zip(slots.tolist(), samples, strict=True))
        return [found[slot] for slot in range(len(indices))]


def parts_of(mix: Mix) -> list[Part]:
    """The datasets of a mix. A mix inside it is replaced by its own datasets."""
    return mix._parts  # noqa: SLF001  The mix's public names belong to users.


def _counts(weights: list[Fraction], total: int) -> list[int]:
    """How many of the first `total` samples each dataset gives. No count falls as `total` grows."""
    counts = []
    for number, weight in enumerate(weights):
        counts.append(int(total * weight / sum(weights[number:])) if weight else 0)
        total -= counts[-1]
    return counts


def mixed(mix: Mix, batch_size: int) -> Order:
    """The order of a `Mix`: each batch takes the next samples of each dataset's own epochs."""
    weights = [part.weight for part in parts_of(mix)]
    lengths = [part.length for part in parts_of(mix)]
    starts = np.cumsum([0, *lengths])

    def order(position: int, seed: int) -> Array:
        before, after = (_counts(weights, n * batch_size) for n in (position, position + 1))
        chosen = []
        for part, length in enumerate(lengths):
            epochs, offsets = np.divmod(np.arange(before[part], after[part]), length)
            for epoch in np.unique(epochs).tolist():
                key = epoch * len(lengths) + part  # Each epoch of each dataset has its own shuffle.
                chosen.append(permute(offsets[epochs == epoch], length, seed, key) + starts[part])
        return np.random.default_rng([seed, position]).permutation(np.concatenate(chosen))

    return order
