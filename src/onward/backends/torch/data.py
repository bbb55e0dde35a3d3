"""The `Data` protocol for PyTorch."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, _utils
from torch.utils.data.dataloader import _BaseDataLoaderIter

from onward import start_method
from onward.backends.protocol import LoaderParts

_OPTIONS = ("prefetch_factor", "timeout", "multiprocessing_context")


def parts_of(loader: Any) -> LoaderParts | None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    is_batched = loader.batch_sampler is not None
    return LoaderParts(
        dataset=loader.dataset,
        sampler=loader.batch_sampler if is_batched else loader.sampler,
        batch_size=loader.batch_size,
        is_batched=is_batched,
        drop_last=loader.drop_last,
        collate=loader.collate_fn,
        has_default_collate=loader.collate_fn is _utils.collate.default_collate,
        workers=loader.num_workers,
        generator=loader.generator,
        device=None,
    )


def begin_pass(loader: Any) -> None:
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # The workers' seed.


def _set_up_worker(setup: Callable[[int], None], dataset: Any, init: Any, number: int) -> None:
    setup(number)
    object.__setattr__(_utils.worker._worker_info, "dataset", dataset)  # It is frozen.
    if init is not None:
        init(number)


def _setup_like(loader: Any, setup: Callable[[int], None]) -> Callable[[int], None]:
    return functools.partial(_set_up_worker, setup, loader.dataset, loader.worker_init_fn)


def iterate(loader: Any, setup: Callable[[int], None]) -> tuple[Iterator[Any], Callable[[], None]]:
    fresh = copy.copy(loader)
    vars(fresh).update(persistent_workers=False, worker_init_fn=_setup_like(loader, setup))
    fresh.multiprocessing_context = loader.multiprocessing_context or start_method.for_workers()
    batches: Any = iter(fresh)
    return batches, batches._shutdown_workers


def columns(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    return dataset.tensors if type(dataset) is TensorDataset else None


def subset(dataset: Any) -> tuple[Any, Sequence[int]] | None:
    return (dataset.dataset, dataset.indices) if type(dataset) is Subset else None


def position(iterator: Any) -> Hashable | None:
    return iterator._num_yielded if issubclass(type(iterator), _BaseDataLoaderIter) else None


def hide_worker() -> None:
    _utils.worker._worker_info = None


def use_one_thread() -> None:
    torch.set_num_threads(1)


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
    like: Any = None,
) -> tuple[Iterator[Any], Callable[[], None]]:
    options: dict[str, Any] = {"multiprocessing_context": start_method.for_workers()}
    if like is not None:
        options |= {name: getattr(like, name) for name in _OPTIONS if getattr(like, name)}
        setup, pin = _setup_like(like, setup), like.pin_memory
    batches: Any = iter(
        DataLoader(
            _Jobs(load),
            batch_size=None,
            sampler=jobs,
            num_workers=count,
            collate_fn=_pinnable if pin else _unchanged,
            pin_memory=pin and torch.cuda.is_available(),
            worker_init_fn=setup,
            generator=torch.Generator(),  # Otherwise it draws a seed from the global generator.
            **options,
        )
    )
    return batches, batches._shutdown_workers
