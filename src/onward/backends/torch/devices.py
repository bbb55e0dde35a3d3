"""The `Devices` protocol for PyTorch."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from onward.backends.gpus import gpu_number
from onward.backends.torch import kernels, tensors


def select_device(wanted: str | None, local_rank: int) -> torch.device:
    if wanted in ("cpu", "mps") or (wanted is None and not torch.cuda.is_available()):
        chosen = torch.device(wanted or "cpu")
    else:
        chosen = torch.device("cuda", gpu_number(wanted, local_rank, torch.cuda.device_count()))
        torch.cuda.set_device(chosen)
    tensors.use_generator_of(chosen)
    return chosen


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def place(model: nn.Module, device: torch.device) -> None:
    model.to(device)


def peak_memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0


@contextmanager
def fixed_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def deterministic_kernels(
    device: torch.device, strict: bool, overrule: bool, report: Callable[[str], None]
) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(kernels.reported(report))
        if overrule or not torch.are_deterministic_algorithms_enabled():
            stack.enter_context(kernels.deterministic(strict))
        if device.type == "cuda":
            stack.enter_context(kernels.deterministic_on_cuda(overrule))
        yield


def is_deterministic(device: torch.device) -> bool:
    if device.type == "cpu" and torch.get_num_threads() == 1:
        return True
    is_tuning = device.type == "cuda" and torch.backends.cudnn.benchmark
    return torch.are_deterministic_algorithms_enabled() and not is_tuning


def environment(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return {"torch": str(torch.__version__), "threads": torch.get_num_threads(), "device": hardware}
