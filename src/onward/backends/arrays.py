"""The `Tensors` protocol for NumPy arrays, which need no framework."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from onward.backends.protocol import Array, Terms
from onward.errors import OnwardError

NAME = "numpy"

# Each type that NumPy lacks, and the NumPy type that carries its bits.
CARRIERS = {
    "bfloat16": "uint16",
    "complex32": "uint32",
    "float8_e4m3fn": "uint8",
    "float8_e4m3fnuz": "uint8",
    "float8_e5m2": "uint8",
    "float8_e5m2fnuz": "uint8",
    "float8_e8m0fnu": "uint8",
}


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


def to_parts(x: Array) -> None:
    return None


def from_parts(parts: dict[str, Any]) -> Any:
    """NumPy has no sparse arrays, so the parts stay as they are."""
    return parts


def shard(x: Array) -> None:
    return None


def sharded_like(piece: Array, like: Array, terms: Terms = ()) -> Array:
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


wrap: Callable[[Array], Any] = from_numpy


def cast(x: Array, dtype: str) -> Array:
    return np.array(x, dtype=dtype)


def move(x: Array, device: Any) -> Array:
    return x


def copy_to(x: Array, device: Any) -> Array:
    return x.copy()


def assign(targets: Sequence[Array], sources: Sequence[Array]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[...] = source


def host_buffers(tensors: Sequence[Array]) -> list[Array]:
    return [np.empty(x.shape, x.dtype) for x in tensors]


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


def last_seed() -> int:
    """NumPy keeps its seed only until the first draw. After that, this is some other number."""
    state: Any = np.random.get_state(legacy=False)["state"]
    return int(state["key"][0]) if "key" in state else 0


def random_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        # `set_state` takes 2 µs for a list, and 58 µs for an array.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def set_random_state(state: Any) -> None:
    np.random.set_state(state)


def normal(shape: Sequence[int]) -> Array:
    return np.random.standard_normal(tuple(shape))
