"""The `Group` protocol for Paddle."""

import contextlib
import os
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from onward import launcher
from onward.backends import handshake, network
from onward.backends.gpus import gpu_number
from onward.backends.paddle import tensors
from onward.backends.protocol import Array, KeyValueStore, Tensor

_STORE_SECONDS = 900  # The timeout of Paddle's store, which cannot be set.
_COUNTED = (
    ("all_gather", "_all_gather_in_dygraph"),
    ("all_gather", "_all_gather_into_tensor_in_dygraph"),
    ("all_reduce", "_all_reduce_in_dygraph"),
)


def position() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None


def join(rank: int, size: int, local_rank: int, store_file: str | None) -> None:
    """Paddle cannot use `store_file`. It reads its own variables, which only its launcher sets."""
    other_launcher = "PADDLE_TRAINER_ID" not in os.environ
    if other_launcher:
        master = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        os.environ.update(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_TRAINERS_NUM=str(size),
            PADDLE_MASTER=master,
            PADDLE_CURRENT_ENDPOINT=master,
            PADDLE_TRAINER_ENDPOINTS=",".join([master] * size),
        )
    kind, _, number = paddle.get_device().partition(":")
    if kind == "gpu":
        # GPU 0 on a later rank means that nothing has chosen a GPU for this rank yet.
        if other_launcher and number == "0" and local_rank:
            number = str(gpu_number(None, local_rank, paddle.device.cuda.device_count()))
        os.environ["FLAGS_selected_gpus"] = number  # `init_parallel_env` goes to this one.
    else:
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    if rank and other_launcher:
        _wait_for_store(os.environ["PADDLE_MASTER"])

    def gather(text: str) -> list[str]:
        return handshake.gather(Store(), "onward-addresses", rank, size, text, _STORE_SECONDS)

    network.choose_gloo_interface(network.own_address(launcher.master_host(), gather))
    dist.init_parallel_env()
    hosts_store = other_launcher and not rank
    if hosts_store and os.environ["MASTER_ADDR"] == "127.0.0.1" and sys.platform == "linux":
        _keep_to_loopback(int(os.environ["MASTER_PORT"]))


def _keep_to_loopback(port: int) -> None:
    """Bind the store's socket to loopback. Paddle listens on all interfaces, whatever it is told.

    Paddle does not expose the socket, so it is found among the process's descriptors by its port.
    """
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It was closed meanwhile.
            # Closing a copy of a file's descriptor would drop the process's lock on that file.
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as found:
                listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and found.getsockname()[1:2] == (port,):
                    found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _wait_for_store(address: str) -> None:
    """Wait until rank 0 listens. If Paddle's first try to connect fails, it sleeps for 3 s."""
    host, _, port = address.rpartition(":")
    for _ in range(200):
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), timeout=1):
            return
        time.sleep(0.02)


def leave() -> None:
    """Paddle ends its group itself when the process exits."""


class Store:
    _lock = threading.Lock()  # Paddle's client is one socket.

    def __init__(self) -> None:
        self._shared = paddle.base.core.create_or_get_global_tcp_store()

    def put(self, key: str, text: str) -> None:
        with self._lock:
            self._shared.set(key, text)
        self.count(f"{key}/set")

    def get(self, key: str) -> str | None:
        # Paddle's `get` waits for the key, and there is no `check`. So `put` also raises a counter,
        # which can be read without waiting.
        with self._lock:
            return self._shared.get(key).decode() if self._shared.add(f"{key}/set", 0) else None

    def count(self, key: str) -> int:
        with self._lock:
            return int(self._shared.add(key, 1))


def kept() -> contextlib.AbstractContextManager[None]:
    """A second `init_parallel_env` already does nothing, and scripts do not end Paddle's group."""
    return contextlib.nullcontext()


def store() -> KeyValueStore:
    return Store()


@contextlib.contextmanager
def counting() -> Iterator[Callable[[], int]]:
    """Paddle keeps no count, so this wraps the functions that all its public forms end in."""
    calls: list[str] = []

    def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            calls.append(name)
            return function(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as stack:
        for collective, name in _COUNTED:
            module = sys.modules[f"paddle.distributed.communication.stream.{collective}"]
            stack.callback(setattr, module, name, function := getattr(module, name))
            setattr(module, name, counted(name, function))
        yield calls.__len__


def _on_device(array: Array) -> Tensor:
    x = tensors.from_numpy(array)
    return x if paddle.get_device() == "cpu" else x.to(paddle.get_device())


def all_gather(rows: Array, local: Array) -> None:
    whole = _on_device(rows.reshape(-1))
    dist.stream.all_gather(whole, _on_device(local))
    rows[...] = tensors.to_numpy(whole).reshape(rows.shape)


def all_reduce(array: Array) -> None:
    dist.all_reduce(x := _on_device(array))
    array[...] = tensors.to_numpy(x)


def broadcast(array: Array, source: int) -> None:
    dist.broadcast(x := _on_device(array), source)
    array[...] = tensors.to_numpy(x)


def broadcast_tensors(values: Sequence[Tensor], /) -> None:
    if paddle.get_device() != "cpu":
        for x in values:
            dist.broadcast(x.detach(), 0)
        return
    # Sent as bytes, since that takes only one collective and Paddle's gloo lacks some types.
    hosted = [np.ascontiguousarray(tensors.to_numpy(x)) for x in values]
    flat = np.concatenate([array.reshape(-1).view(np.uint8) for array in hosted])
    broadcast(flat, 0)
    pieces = np.split(flat, np.cumsum([array.nbytes for array in hosted])[:-1])
    tensors.assign(
        values,
        [
            tensors.from_numpy(piece.copy().view(array.dtype).reshape(x.shape), tensors.dtype(x))
            for piece, array, x in zip(pieces, hosted, values, strict=True)
        ],
    )


def sum_tensor(x: Tensor) -> Tensor:
    is_short = tensors.dtype(x) in ("float16", "bfloat16") and tensors.device(x) is None
    dist.all_reduce(total := x.astype("float32") if is_short else x)  # gloo would give inf.
    return total.astype(x.dtype) if is_short else total


def trade_rows(rows: Tensor | None, received: Tensor, senders: Sequence[int]) -> None:
    for slot, sender in enumerate(senders):  # Paddle's gloo has no all-to-all.
        row = received[slot].clone()
        parts = rows if rows is not None and sender == dist.get_rank() else None
        dist.scatter(row, None if parts is None else [part.clone() for part in parts], sender)
        received[slot] = row


def gather_rows(rows: Tensor, local: Tensor) -> None:
    dist.stream.all_gather(rows.reshape([-1]), local.clone())
