"""The `Devices` protocol for PyTorch."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from onward.backends.gpus import gpu_number
from onward.backends.torch import tensors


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


@contextmanager
def be_deterministic(device: torch.device) -> Iterator[None]:
    threads, strict = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    tuning = torch.backends.cudnn.benchmark
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or 1))
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.use_deterministic_algorithms(strict)
            torch.backends.cudnn.benchmark = tuning


def environment(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return {"torch": str(torch.__version__), "threads": torch.get_num_threads(), "device": hardware}
