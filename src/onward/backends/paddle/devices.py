"""The `Devices` protocol for Paddle."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle

from onward.backends.gpus import gpu_number

_DETERMINISTIC = {"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1}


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


def peak_memory(device: Any) -> int:
    return int(paddle.device.cuda.max_memory_allocated(device)) if is_accelerator(device) else 0


def fixed_threads() -> AbstractContextManager[None]:
    """On the CPU, Paddle uses one thread unless it is told otherwise."""
    return nullcontext()


@contextmanager
def deterministic_kernels(
    device: Any, strict: bool, overrule: bool, report: Callable[[str], None]
) -> Iterator[None]:
    """Paddle does not tell which operations lack such a kernel, so `strict` adds nothing."""
    before = paddle.get_flags(list(_DETERMINISTIC)) if is_accelerator(device) else {}
    paddle.set_flags(
        {name: _DETERMINISTIC[name] for name in before if overrule or name not in os.environ}
    )
    try:
        yield
    finally:
        paddle.set_flags(before)


def is_deterministic(device: Any) -> bool:
    return not is_accelerator(device) or all(paddle.get_flags(list(_DETERMINISTIC)).values())


def environment(device: Any) -> dict[str, Any]:
    hardware = (
        paddle.device.cuda.get_device_name() if is_accelerator(device) else platform.machine()
    )
    return {"paddle": paddle.__version__, "device": hardware}
