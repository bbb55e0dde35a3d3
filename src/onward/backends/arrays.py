"""The `Tensors` protocol for NumPy arrays, which need no framework."""

import ctypes
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from onward.backends.protocol import Array
from onward.errors import OnwardError

NAME = "numpy"

# Each type that NumPy lacks, and the NumPy type that carries its bits.
CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def is_dense(x: Array) -> bool:
    return True


def dtype(x: Array) -> str:
    return x.dtype.name if x.dtype.kind in "biufc" else x.dtype.str


def device(x: Array) -> None:
    return None


def identity(x: Array) -> Hashable:
    if x.dtype.kind in "OVT" or isinstance(x, np.ma.MaskedArray):
        raise TypeError("an array of objects, records or masked values")
    return id(x)


def shard(x: Array) -> None:
    return None


def sharded_like(piece: Array, like: Array) -> Array:
    return piece


def to_numpy(x: Array) -> Array:
    return x


def from_numpy(array: Array, dtype: str | None = None) -> Array:
    """bfloat16 becomes float32, which holds it exactly."""
    if dtype == "bfloat16":
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    if dtype in CARRIERS:
        raise OnwardError(f"NumPy has no {dtype}. Import the framework that saved this first.")
    return array


def cast(x: Array, dtype: str) -> Array:
    return np.array(x, dtype=dtype)


def move(x: Array, device: Any) -> Array:
    return x


def assign(targets: Sequence[Array], sources: Sequence[Array]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[...] = source


def host_like(x: Array) -> Array:
    return np.empty(x.shape, x.dtype)


def full(shape: Sequence[int], value: Any, like: Array) -> Array:
    return np.zeros(shape, like.dtype) if value == 0 else np.full(shape, value, like.dtype)


def concatenate(parts: Sequence[Array]) -> Array:
    return np.concatenate(parts)


def rows(x: Array, indices: Array) -> Array:
    return np.asarray(x[indices])


def pick(x: Array, indices: Array, axis: int) -> Array:
    return np.take_along_axis(x, indices, axis)


def scalar(x: Array) -> Any:
    return x.item()


def numbers(copies: Sequence[Array]) -> list[Any]:
    return [x.item() for x in copies]


def collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        columns = [collate(column) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    return list(samples) if isinstance(first, str | bytes) else np.stack(samples)


def seeders() -> list[Callable[[int], object]]:
    return [lambda seed: np.random.seed(seed & 0xFFFFFFFF)]


# The raw bytes of the process's global generator when it was last read, and that state.
_last_read: tuple[bytes, Any] = b"", None


def _raw_state() -> bytes:
    """The global generator's 624 words and its position. Empty if it is not the usual MT19937.

    The address is part of NumPy's public interface. The bytes are only compared, never decoded.
    """
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_usual = type(generator) is np.random.MT19937
    return ctypes.string_at(generator.ctypes.state_address, 4 * 625) if is_usual else b""


def random_state() -> Any:
    """The global generator's state, which is read again only if the generator has changed.

    A plain loop over a `Loader` saves and restores the state around each batch. That takes 9 µs
    this way, and 63 µs through `get_state`, which copies the words one by one. Swapping in another
    generator with `set_bit_generator` is no way out, because it drops the cached Gaussian.
    """
    global _last_read
    state: Any
    if (raw := _raw_state()) and raw == _last_read[0]:
        # NumPy makes Gaussians in pairs, and caches the second one outside those bytes. If a draw
        # leaves the bytes unchanged, it was the cached one. Setting the state undoes the draw.
        drawn = np.random.standard_normal()
        state = {**_last_read[1], "has_gauss": _raw_state() == raw, "gauss": drawn}
        set_random_state(state)
        return state
    state = np.random.get_state(legacy=False)
    if raw:  # `set_state` takes 2 µs for a list, and 58 µs for an array.
        state["state"]["key"] = state["state"]["key"].tolist()
    _last_read = raw, state
    return state


def set_random_state(state: Any) -> None:
    np.random.set_state(state)


def normal(shape: Sequence[int]) -> Array:
    return np.random.standard_normal(tuple(shape))
