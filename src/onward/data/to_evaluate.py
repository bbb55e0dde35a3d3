"""Turning a script's own `DataLoader` into a `Loader` that gives each of its samples once."""

import itertools
from typing import Any

from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader, reader_of
from onward.data.own_loader import OwnLoader
from onward.data.source import samples_of
from onward.dist import collectives, mesh
from onward.dist.seeding import Seeder, generators_kept
from onward.errors import OnwardError

# These give the whole dataset, apart from what they drop or repeat to make the ranks' shares equal.
_OF_WHOLE_DATASET = ("SequentialSampler", "SequenceSampler", "DistributedSampler")
_PLAIN_BATCHING = ("BatchSampler", "DistributedBatchSampler")


class _Chosen:
    """Some samples of a dataset, by indices of any type."""

    def __init__(self, dataset: Any, indices: list[Any]) -> None:
        self.dataset, self._indices = dataset, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self._indices[index]]

    def __getitems__(self, rows: list[int]) -> Any:
        return samples_of(self.dataset, [self._indices[row] for row in rows])


def loader_to_evaluate(own: OwnLoader, seeder: Seeder) -> Loader:
    """All ranks must call. The samples are those that any rank's sampler gives."""
    parts, ranks = own.parts, mesh.data_size()
    if not parts.is_batched:
        raise OnwardError(
            "`run.evaluate` cannot count the samples of a DataLoader with `batch_size=None`. Give "
            "it a batch size or a batch sampler."
        )
    options: dict[str, Any] = {
        "shuffle": False,
        "collate_fn": parts.collate,
        "num_workers": parts.workers,
    }

    def loader(dataset: Any, size: int, **more: Any) -> Loader:
        return Loader(dataset, size * ranks, micro_batch_size=size, **(options | more))

    with generators_kept():
        seeder("evaluation/samples")
        if own.is_stream:
            return loader(parts.dataset, parts.batch_size or 1, sharded=_is_sharded(parts.dataset))
        is_plain = _is_from_framework(parts.sampler, _PLAIN_BATCHING)
        inner: Any = getattr(parts.sampler, "sampler", None)
        if is_plain and (inner is None or _is_from_framework(inner, _OF_WHOLE_DATASET)):
            return loader(parts.dataset, parts.sampler.batch_size)
        listed: list[Any] = [list(inner)] if is_plain else [list(x) for x in parts.sampler]
    batches = _without_repeats(itertools.chain.from_iterable(collectives.gather(listed)))
    indices = [index for batch in batches for index in batch]
    if is_plain:
        return loader(_Chosen(parts.dataset, sorted(indices)), parts.sampler.batch_size)
    made = loader(_Chosen(parts.dataset, indices), 1)
    reader_of(made).cut_into(list(map(len, batches)))
    return made


def _is_from_framework(sampler: Any, names: tuple[str, ...]) -> bool:
    kind = type(sampler)
    return kind.__name__ in names and kind.__module__.startswith(("torch.", "paddle."))


def _without_repeats(batches: Any) -> list[list[Any]]:
    seen: set[Any] = set()
    kept = []
    for batch in batches:
        indices = (x.item() if hasattr(x, "item") else x for x in batch)
        kept.append([index for index in dict.fromkeys(indices) if index not in seen])
        seen.update(kept[-1])
    return list(filter(None, kept))


def _is_sharded(stream: Any) -> bool:
    """Whether an iterable dataset gives each rank its own samples, judged by the first ones."""
    if mesh.data_size() == 1:
        return False
    first, *others = mesh.gather_over_data(fingerprint(list(itertools.islice(stream, 8))))
    return not all(same_data(first, other) for other in others)
