"""The `Data` protocol for Paddle."""

import io
import pickle
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from onward.backends.paddle import tensors
from onward.backends.protocol import Tensor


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
) -> tuple[Iterator[Any], Callable[[], None]]:
    before = np.random.get_state()  # Paddle draws the workers' seed from NumPy's generator.
    loader = paddle.io.DataLoader(
        _Jobs(load),
        batch_sampler=([job] for job in jobs),
        collate_fn=_only,
        places=paddle.CPUPlace(),
        num_workers=count,
        worker_init_fn=setup,
    )
    batches = iter(loader)
    np.random.set_state(before)

    def close() -> None:
        batches._try_shutdown_all(timeout=0.2)
        for worker in batches._workers:  # A worker in the middle of a batch is still running.
            worker.terminate()
            worker.join()

    return map(_unpack, batches), close
