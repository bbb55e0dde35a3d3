"""The `Tensors` protocol for PyTorch."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from onward.backends import arrays
from onward.backends.protocol import Array
from onward.backends.torch import dtensors, pinned

NAME = "torch"

_CARRIERS = {
    getattr(torch, name): getattr(torch, bits)
    for name, bits in arrays.CARRIERS.items()
    if hasattr(torch, name)
}
# The methods that give the indices of each compressed sparse layout.
_COMPRESSED = {
    "csr": ("crow_indices", "col_indices"),
    "bsr": ("crow_indices", "col_indices"),
    "csc": ("ccol_indices", "row_indices"),
    "bsc": ("ccol_indices", "row_indices"),
}
_STORABLE = {*_CARRIERS} | {getattr(torch, np.dtype(code).name) for code in "?bhiqBHIQefdFD"}
# From this many bytes on, NumPy asks for huge pages and torch does not. Large tensors on the host
# are therefore allocated by NumPy, which saves a page fault for each 4 KiB.
_LARGE = 1 << 22


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def dtype(x: Tensor) -> str:
    return str(x.dtype)[len("torch.") :]


def device(x: Tensor) -> torch.device | None:
    return None if x.is_cpu else x.device


def identity(x: Tensor) -> Hashable:
    if torch.nn.parameter.is_lazy(x) or x.is_meta:
        raise TypeError("a tensor with no values yet (run one batch through a lazy layer first)")
    if not is_dense(x) or x.is_quantized or x.dtype not in _STORABLE:
        raise TypeError(f"a sparse, quantized, nested or packed tensor ({x.layout}, {x.dtype})")
    return x.data_ptr() or id(x), x.device, x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()


def to_parts(x: Tensor) -> dict[str, Any] | None:
    layout = "" if x.layout == torch.strided else str(x.layout).removeprefix("torch.sparse_")
    if layout == "coo":
        x = x.detach()
        parts = {"indices": x._indices(), "values": x._values(), "is_coalesced": x.is_coalesced()}
    elif layout in _COMPRESSED:
        parts = {name: getattr(x.detach(), name)() for name in (*_COMPRESSED[layout], "values")}
    else:
        return None
    return {"layout": layout, "shape": list(x.shape), **parts}


def from_parts(parts: dict[str, Any]) -> Tensor:
    """Made on the host, since on a device the check would wait with the interpreter's lock."""
    return _checked_on_host(parts).to(parts["values"].device)


def _checked_on_host(parts: dict[str, Any]) -> Tensor:
    layout, values = parts["layout"], parts["values"].cpu()
    # Checked, since an index out of range would let later operations write outside the tensor.
    options = {"size": parts["shape"], "device": values.device, "check_invariants": True}
    try:
        if layout == "coo":
            is_coalesced = parts["is_coalesced"]
            return torch.sparse_coo_tensor(
                parts["indices"].cpu(), values, is_coalesced=is_coalesced, **options
            )
        compressed, plain = (parts[name].cpu() for name in _COMPRESSED[layout])
        return torch.sparse_compressed_tensor(
            compressed, plain, values, layout=getattr(torch, f"sparse_{layout}"), **options
        )
    except RuntimeError as error:
        raise ValueError(str(error)) from None


shard, sharded_like = dtensors.shard, dtensors.sharded_like


def to_numpy(x: Tensor) -> Array:
    if type(x) is not Tensor:
        x = dtensors.arrived(x)
    if x.dtype in _CARRIERS:
        x = x.detach().resolve_conj().view(_CARRIERS[x.dtype])
    # `numpy` would wait for the device while it holds the interpreter's lock. This rank's other
    # threads could then not answer the other ranks, for which the device may itself be waiting.
    return (x if x.is_cpu else x.detach().cpu()).numpy(force=True)


def from_numpy(array: Array, dtype: str | None = None) -> Tensor:
    x = torch.from_numpy(array)
    return x.view(getattr(torch, dtype)) if dtype and dtype in arrays.CARRIERS else x


wrap: Callable[[Array], Any] = torch.from_numpy


def cast(x: Tensor, dtype: str) -> Tensor:
    return x.detach().to(getattr(torch, dtype), copy=True)


def _pins(device: torch.device) -> bool:
    """Whether the device has its own memory, and copies from and to pinned memory as it works."""
    return device.type not in ("cpu", "mps", "meta")


def move(x: Tensor, device: Any) -> Tensor:
    if not _pins(torch.device(device)):
        return x.to(device)
    # A copy from pageable memory would wait for the device. An expanded tensor cannot be pinned.
    if x.is_cpu and not x.requires_grad and is_dense(x) and 0 not in x.stride():
        x = x.pin_memory()
    return x.to(device, non_blocking=True)


def copy_to(x: Tensor, device: Any) -> Tensor:
    return x.to(device, copy=True)


def assign(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    waiting = set()
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            if target.layout != torch.strided:  # The number of its entries may change.
                source = source.to(target.device)
                (target if target.is_sparse else target.resize_as_sparse_(source)).copy_(source)
            elif not source.is_cpu and target.is_cpu and _pins(source.device):
                waiting.add(source.device)
                target.copy_(source, non_blocking=True)
            else:
                target.copy_(source)
    for gpu in waiting:
        torch.get_device_module(gpu).current_stream(gpu).synchronize()


def _from_host(allocate: Any, shape: Sequence[int], like: Tensor) -> Tensor:
    count = int(np.prod(shape)) * like.element_size()
    return torch.from_numpy(allocate(count, np.uint8)).view(like.dtype).view(tuple(shape))


def host_buffers(tensors: Sequence[Tensor]) -> list[Tensor]:
    shared = pinned.buffers_for({n: x for n, x in enumerate(tensors) if _pins(x.device)})
    return [shared[n] if n in shared else _host_like(x) for n, x in enumerate(tensors)]


def _host_like(x: Tensor) -> Tensor:
    if x.nbytes >= _LARGE:
        return _from_host(np.empty, x.shape, x)
    return torch.empty(x.shape, dtype=x.dtype, device="cpu")


def full(shape: Sequence[int], value: Any, like: Tensor) -> Tensor:
    if like.is_cpu and np.prod(shape) * like.element_size() >= _LARGE:
        zeros = _from_host(np.zeros, shape, like)
        return zeros if value == 0 else zeros.fill_(value)
    return like.new_full(tuple(shape), value)


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts))


def rows(x: Tensor, indices: Array) -> Tensor:
    positions = torch.from_numpy(indices)
    return x.index_select(0, positions if x.is_cpu else move(positions, x.device))


def pick(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return x.gather(axis, indices)


def scalar(x: Any) -> Any:
    if type(x) is not Tensor and hasattr(x, "full_tensor"):  # Such as a sharded gradient's norm.
        x = x.full_tensor()
    # A copy, since the script may change `x` in place before the value is read.
    return x.item() if x.is_cpu else x.detach().reshape(()).clone()


def numbers(copies: Sequence[Tensor]) -> list[Any]:
    alike: dict[tuple[Any, Any], list[int]] = {}
    for position, x in enumerate(copies):
        alike.setdefault((x.device, x.dtype), []).append(position)
    read: dict[int, Any] = {}
    for positions in alike.values():
        values = torch.stack([copies[position] for position in positions]).tolist()
        read.update(zip(positions, values, strict=True))
    return [read[position] for position in range(len(copies))]


def collate(samples: Sequence[Any]) -> Any:
    """As `default_collate`, which is slow to make a tensor of the usual samples' labels."""
    if set(map(type, samples)) != {tuple} or len(set(map(len, samples))) != 1:
        return default_collate(list(samples))
    return [
        torch.from_numpy(np.array(column, np.int64))
        if type(column[0]) is int and set(map(type, column)) == {int}
        else default_collate(column)  # type: ignore[arg-type]
        for column in zip(*samples, strict=True)
    ]


_on_host = torch.default_generator
_on_device: list[torch.Generator] = []  # That of the process's current device, unless it is a CPU.


def use_generator_of(device: torch.device) -> None:
    """Seed, save and restore this device's generator together with the host's.

    `torch.manual_seed` is not used, because it seeds every GPU and takes over 100 µs.
    """
    _on_device.clear()
    if device.type == "mps":
        _on_device.append(torch.mps._get_default_mps_generator())
    elif device.type != "cpu":
        module = torch.get_device_module(device)
        module.init()
        _on_device.append(module.default_generators[device.index])


def _generators() -> list[torch.Generator]:
    """The generators in use. A forked worker has only the host's, as it must not touch CUDA."""
    return [_on_host, *(() if torch.cuda._is_in_bad_fork() else _on_device)]


def seeders() -> list[Callable[[int], object]]:
    def seed_all(seed: int) -> None:
        for generator in _generators():
            generator.manual_seed(seed)

    return [seed_all if _on_device else _on_host.manual_seed]


def last_seed() -> int:
    return _on_host.initial_seed()


def random_state() -> Any:
    return [(generator, generator.get_state()) for generator in _generators()]


def set_random_state(state: Any) -> None:
    for generator, saved in state:
        generator.set_state(saved)


def normal(shape: Sequence[int]) -> Array:
    return torch.randn(tuple(shape), dtype=torch.float64, device="cpu").numpy()
