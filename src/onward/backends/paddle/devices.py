"""The `Devices` protocol for Paddle."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from onward.backends.gpus import gpu_number


def select_device(wanted: str | None, local_rank: int) -> Any:
    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    if wanted == "cpu" or (wanted is None and not count):
        return paddle.set_device("cpu")
    if wanted in (None, "gpu") and (given := os.environ.get("FLAGS_selected_gpus", "")).isdecimal():
        return paddle.set_device(f"gpu:{given}")  # Paddle's launcher has chosen.
    return paddle.set_device(f"gpu:{gpu_number(wanted, local_rank, count)}")


def is_accelerator(device: Any) -> bool:
    return not isinstance(device, paddle.CPUPlace)


def place(model: Any, device: Any) -> None:
    if is_accelerator(device):
        model.to(device)


@contextmanager
def be_deterministic(device: Any) -> Iterator[None]:
    """Threads need no setting: on the CPU, Paddle uses one unless it is told otherwise."""
    wanted = {"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1}
    before = paddle.get_flags(list(wanted)) if is_accelerator(device) else {}
    paddle.set_flags({name: wanted[name] for name in before})
    try:
        yield
    finally:
        paddle.set_flags(before)


def environment(device: Any) -> dict[str, Any]:
    hardware = (
        paddle.device.cuda.get_device_name() if is_accelerator(device) else platform.machine()
    )
    return {"paddle": paddle.__version__, "device": hardware}
