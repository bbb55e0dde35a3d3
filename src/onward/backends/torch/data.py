"""The `Data` protocol for PyTorch."""

import multiprocessing
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, _utils
from torch.utils.data.dataloader import _BaseDataLoaderIter


def columns(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    return dataset.tensors if type(dataset) is TensorDataset else None


def subset(dataset: Any) -> tuple[Any, Sequence[int]] | None:
    return (dataset.dataset, dataset.indices) if type(dataset) is Subset else None


def position(iterator: Any) -> Hashable | None:
    return iterator._num_yielded if issubclass(type(iterator), _BaseDataLoaderIter) else None


def hide_worker() -> None:
    _utils.worker._worker_info = None


class _Jobs(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, job: Any) -> Any:
        return self._load(job)


def _unchanged(batch: Any) -> Any:
    return batch


def _pinnable(batch: Any) -> Any:
    """Make any expanded tensor, such as a broadcast mask, contiguous so that it can be pinned."""

    def is_expanded(x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.layout == torch.strided and 0 in x.stride()

    if not any(map(is_expanded, _pytree.tree_leaves(batch))):
        return batch
    return _pytree.tree_map(lambda x: x.contiguous() if is_expanded(x) else x, batch)


def workers(
    load: Callable[[Any], Any],
    jobs: Iterator[Any],
    count: int,
    setup: Callable[[int], None],
    pin: bool,
) -> tuple[Iterator[Any], Callable[[], None]]:
    default = "fork" if sys.platform == "linux" else None
    batches: Any = iter(
        DataLoader(
            _Jobs(load),
            batch_size=None,
            sampler=jobs,
            num_workers=count,
            collate_fn=_pinnable if pin else _unchanged,
            pin_memory=pin and torch.cuda.is_available(),
            worker_init_fn=setup,
            multiprocessing_context=multiprocessing.get_start_method(allow_none=True) or default,
            generator=torch.Generator(),  # Otherwise it draws a seed from the global generator.
        )
    )
    return batches, batches._shutdown_workers
