"""The `Tensors` protocol for Paddle."""

import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from onward.backends import arrays
from onward.backends.protocol import Array, Tensor, Terms
from onward.errors import OnwardError

NAME = "paddle"

_HOST = paddle.CPUPlace()


def is_tensor(value: Any) -> bool:
    return isinstance(value, paddle.Tensor)


def is_dense(x: Tensor) -> bool:
    return bool(x.is_dense())


def dtype(x: Tensor) -> str:
    return str(x.dtype)[len("paddle.") :]


def device(x: Tensor) -> Any:
    return None if x.place.is_cpu_place() else x.place


def identity(x: Tensor) -> Hashable:
    if x.is_dist() or not x.is_dense() or not (0 in x.shape or x._is_initialized()):
        raise TypeError("a sparse or sharded tensor, or one with no values yet")
    return id(x) if 0 in x.shape else (x.data_ptr(), x.dtype, tuple(x.shape), tuple(x.strides))


def to_parts(x: Tensor) -> dict[str, Any] | None:
    if not x.is_sparse():
        return None
    parts = (
        {"layout": "coo", "indices": x.indices(), "is_coalesced": False}
        if x.is_sparse_coo()
        else {"layout": "csr", "crow_indices": x.crows(), "col_indices": x.cols()}
    )
    return {**parts, "shape": list(x.shape), "values": x.values()}


def from_parts(parts: dict[str, Any]) -> Tensor:
    """Paddle does not check indices, and one out of range would write outside the tensor."""
    layout, shape, values = parts["layout"], parts["shape"], parts["values"]
    if layout == "coo":
        indices = to_numpy(parts["indices"])
        if (indices < 0).any() or (np.array(shape[: len(indices)]) <= indices.T).any():
            raise ValueError(f"an index lies outside the shape {shape}")
        return paddle.sparse.sparse_coo_tensor(parts["indices"], values, shape, place=values.place)
    if layout != "csr":
        raise ValueError(f"Paddle has no {layout} layout")
    starts, columns = parts["crow_indices"], parts["col_indices"]
    by_matrix, indices = to_numpy(starts).reshape(-1, shape[-2] + 1), to_numpy(columns)
    if (indices < 0).any() or (indices >= shape[-1]).any():
        raise ValueError(f"an index lies outside the shape {shape}")
    counts = np.diff(by_matrix)
    if by_matrix[:, 0].any() or (counts < 0).any() or counts.sum() != len(indices):
        raise ValueError(f"the rows do not add up to {len(indices)} entries")
    return paddle.sparse.sparse_csr_tensor(starts, columns, values, shape, place=values.place)


def shard(x: Tensor) -> None:
    return None


def sharded_like(piece: Tensor, like: Tensor, terms: Terms = ()) -> Tensor:
    return piece


def to_numpy(x: Tensor) -> Array:
    bits = arrays.CARRIERS.get(dtype(x))
    if device(x) is not None or 0 in x.shape or bits:
        array: Array = x.numpy()  # A copy, which for these types holds the bits.
        return array.view(bits) if bits else array
    view = np.from_dlpack(x.detach())
    if view.flags.writeable:
        return view
    # Older versions of NumPy make every such view read-only.
    interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=view))


def from_numpy(array: Array, dtype: str | None = None) -> Tensor:
    if dtype in arrays.CARRIERS:
        if not hasattr(paddle, dtype):
            raise OnwardError(f"Paddle has no {dtype}. Load this with the framework that saved it.")
        signed = from_numpy(array.reshape(-1).view(f"int{array.itemsize * 8}"))
        return (
            signed.view(dtype).reshape(array.shape)
            if array.size
            else paddle.empty(array.shape, dtype)
        )
    if array.dtype.name in ("uint16", "uint32", "uint64"):
        # Paddle would read uint16 as bfloat16, and it lacks the other two types.
        array = array.astype(np.int64)
    if array.size and array.ndim and array.flags.writeable and array.flags.c_contiguous:
        # Not `from_dlpack`, whose tensors can deadlock when they are freed.
        return paddle.Tensor(value=array, place=_HOST, zero_copy=True)
    return paddle.to_tensor(array, place=_HOST)


wrap: Callable[[Array], Any] = from_numpy


def cast(x: Tensor, dtype: str) -> Tensor:
    converted = x.detach().astype(dtype)
    return converted.clone() if converted.dtype == x.dtype else converted


def move(x: Tensor, device: Any) -> Tensor:
    return x.to(device, blocking=False)


def copy_to(x: Tensor, device: Any) -> Tensor:
    moved = x.to(device, blocking=True)
    return moved.clone() if moved.place.is_cpu_place() else moved


def assign(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if 0 in target.shape:
            continue
        if target.is_sparse():
            target.copy_(source, True)
            continue
        source = source.detach().astype(target.dtype).contiguous()
        if device(target) is None and dtype(target) not in arrays.CARRIERS:
            to_numpy(target)[...] = to_numpy(source)
        else:
            paddle.assign(source.to(target.place), target.detach())


def host_buffers(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(map(_host_like, tensors))


def _host_like(x: Tensor) -> Tensor:
    name = dtype(x)
    return from_numpy(np.empty(x.shape, arrays.CARRIERS.get(name, name)), name)


def full(shape: Sequence[int], value: Any, like: Tensor) -> Tensor:
    name = dtype(like)
    if device(like) is None and name not in arrays.CARRIERS:
        return from_numpy(arrays.full(shape, value, np.empty(0, name)))
    return paddle.full(list(shape), value, name).to(like.place)


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    return paddle.concat(list(parts))


def rows(x: Tensor, indices: Array) -> Tensor:
    positions = paddle.to_tensor(indices, place=_HOST)
    return paddle.gather(x, positions if device(x) is None else move(positions, x.place))


def pick(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return paddle.take_along_axis(x, indices, axis, broadcast=False)


def scalar(x: Tensor) -> Any:
    if x.size != 1:
        raise ValueError(f"a tensor with {x.size} elements")
    return x.item() if device(x) is None else x.detach().reshape([]).clone()


def numbers(copies: Sequence[Tensor]) -> list[Any]:
    read = paddle.stack([x.astype("float64") for x in copies]).tolist()
    return [v if x.is_floating_point() else int(v) for x, v in zip(copies, read, strict=True)]


def collate(samples: Sequence[Any]) -> Any:
    return _tensors(paddle.io.dataloader.collate.default_collate_fn(list(samples)))


def _tensors(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _tensors(value) for key, value in batch.items()}
    if isinstance(batch, list):
        return [_tensors(value) for value in batch]
    return from_numpy(batch) if isinstance(batch, np.ndarray) else batch


def seeders() -> list[Callable[[int], object]]:
    return [paddle.seed]


def last_seed() -> int:
    return int(paddle.get_rng_state("cpu")[0].current_seed())


def random_state() -> Any:
    return {name: paddle.get_rng_state(name) for name in {"cpu", paddle.get_device()}}


def set_random_state(state: Any) -> None:
    for name, saved in state.items():
        paddle.set_rng_state(saved, name)


def normal(shape: Sequence[int]) -> Array:
    array: Array = paddle.randn(list(shape), "float64").numpy()
    return array
