"""The `Data` protocol for Paddle."""

import copy
import functools
import io
import pickle
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from onward.backends.paddle import tensors
from onward.backends.protocol import LoaderParts, Tensor


def parts_of(loader: Any) -> LoaderParts | None:
    kind = paddle.io.DataLoader
    if not isinstance(loader, kind) or type(loader).__iter__ is not kind.__iter__:
        return None
    defaults, is_batched = paddle.io.dataloader.collate, loader.auto_collate_batch
    default = defaults.default_collate_fn if is_batched else defaults.default_convert_fn
    is_indexed = not isinstance(loader.dataset, paddle.io.IterableDataset)
    unbatched = range(len(loader.dataset)) if is_indexed else None
    return LoaderParts(
        dataset=loader.dataset,
        sampler=loader.batch_sampler if is_batched else unbatched,
        batch_size=loader.batch_size,
        is_batched=is_batched,
        drop_last=loader.drop_last,
        collate=functools.partial(_collated, loader.collate_fn or default),
        has_default_collate=loader.collate_fn is None,
        workers=loader.num_workers,
        generator=None,
        device=None if loader.places[0].is_cpu_place() else loader.places[0],
    )


def _collated(collate: Callable[[Any], Any], samples: Any) -> Any:
    return _as_loaded(collate(samples))


def _as_loaded(batch: Any) -> Any:
    """Paddle's loader makes a tensor of each array, and a list of each tuple."""
    if isinstance(batch, Mapping):
        return {key: _as_loaded(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [_as_loaded(value) for value in batch]
    return tensors.from_numpy(batch) if isinstance(batch, np.ndarray) else batch


def begin_pass(loader: Any) -> None:
    """Paddle draws only if there are workers, and their number must not change the order."""


def _set_up_worker(setup: Callable[[int], None], dataset: Any, init: Any, number: int) -> None:
    setup(number)
    vars(paddle.io.get_worker_info())["dataset"] = dataset
    if init is not None:
        init(number)


def _setup_like(loader: Any, setup: Callable[[int], None]) -> Callable[[int], None]:
    return functools.partial(_set_up_worker, setup, loader.dataset, loader.worker_init_fn)


def iterate(loader: Any, setup: Callable[[int], None]) -> tuple[Iterator[Any], Callable[[], None]]:
    fresh = copy.copy(loader)
    vars(fresh).update(_persistent_workers=False, worker_init_fn=_setup_like(loader, setup))
    batches = iter(fresh)
    return batches, functools.partial(_end_workers, batches)


def _end_workers(batches: Any) -> None:
    batches._try_shutdown_all(timeout=0.2)
    for worker in batches._workers:  # A worker in the middle of a batch is still running.
        worker.terminate()
        worker.join()


def columns(dataset: Any) -> tuple[Tensor, ...] | None:
    return tuple(dataset.tensors) if type(dataset) is paddle.io.TensorDataset else None


def subset(dataset: Any) -> tuple[Any, Sequence[int]] | None:
    return (dataset.dataset, dataset.indices) if type(dataset) is paddle.io.Subset else None


def position(iterator: Any) -> Hashable | None:
    """Paddle keeps no count. It queues each batch's structure, and drops that as it is read."""
    if not issubclass(type(iterator), paddle.io.dataloader.dataloader_iter._DataLoaderIterBase):
        return None
    sampler = getattr(iterator._sampler_iter, "gi_frame", None)
    return len(iterator._structure_infos), sampler and repr(sampler.f_locals.get("idx"))


def hide_worker() -> None:
    paddle.io.dataloader.worker._worker_info = None


def use_one_thread() -> None:
    paddle.base.core.set_num_threads(1)


class _Jobs(paddle.io.Dataset):  # type: ignore[misc]
    """Hands a batch over as a flat list, since Paddle's loader would change any other structure.

    The first item is the pickled structure, and the others are the tensors that it refers to.
    """

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, job: Any) -> list[Any]:
        flat: list[Any] = [None]

        class Packer(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not tensors.is_tensor(value) or 0 in value.shape:
                    return None
                flat.append(tensors.to_numpy(value).copy(order="C"))
                return len(flat) - 1

        structure = io.BytesIO()
        try:
            Packer(structure).dump((self._load(job), None))
        except Exception as error:  # Paddle would replace it with an error about its queue.
            error.add_note(f"in a worker process:\n{traceback.format_exc()}")
            structure = io.BytesIO(pickle.dumps((None, error)))
        flat[0] = np.frombuffer(structure.getbuffer(), np.uint8)
        return flat


def _unpack(flat: list[Tensor]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, position: int) -> Tensor:
            return flat[position]

    batch, error = Unpacker(io.BytesIO(flat[0].numpy().tobytes())).load()
    if error is not None:
        raise error
    return batch


def _only(batch: list[Any]) -> Any:
    return batch[0]


def workers(
    load: Callable[[Any], Any],
    jobs: Iterator[Any],
    count: int,
    setup: Callable[[int], None],
    pin: bool,
    like: Any = None,
) -> tuple[Iterator[Any], Callable[[], None]]:
    before = np.random.get_state()  # Paddle draws the workers' seed from NumPy's generator.
    loader = paddle.io.DataLoader(
        _Jobs(load),
        batch_sampler=([job] for job in jobs),
        collate_fn=_only,
        places=paddle.CPUPlace(),
        num_workers=count,
        worker_init_fn=setup if like is None else _setup_like(like, setup),
    )
    batches = iter(loader)
    np.random.set_state(before)
    return map(_unpack, batches), functools.partial(_end_workers, batches)
