"""Copies of state that stay as they are while training goes on."""

import functools
from collections.abc import Callable
from typing import Any

from onward import backends
from onward.checkpoints.tensor_file import TensorFile


class Snapshots:
    """Copies state into host buffers. Each copy overwrites the previous one of the same name."""

    def __init__(self) -> None:
        self._buffers: dict[str, dict[str, Any]] = {}

    def take(self, name: str, tree: Any, tensors: dict[str, Any]) -> Callable[[], TensorFile]:
        """Copy the `tensors` now, and return a function that makes a `TensorFile` of the copies.

        Any thread may call that function, so the training loop waits only for the copy.
        """
        by_framework: dict[Any, list[str]] = {}
        for key, tensor in tensors.items():
            by_framework.setdefault(backends.tensors_of(tensor), []).append(key)
        buffers = _reusable(self._buffers.pop(name, {}), tensors)
        for ops, keys in by_framework.items():
            new = [key for key in keys if key not in buffers]
            buffers.update(zip(new, ops.host_buffers([tensors[key] for key in new]), strict=True))
            ops.assign([buffers[key] for key in keys], [tensors[key] for key in keys])
        self._buffers[name] = ordered = {key: buffers[key] for key in tensors}
        return functools.cache(lambda: TensorFile.of_flat(tree, ordered))


def _reusable(buffers: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """The `buffers` that fit the tensors of their keys.

    Those for a device's tensors share their memory, so they are kept or dropped together. Otherwise
    one small buffer could keep a large allocation alive.
    """
    fitting = {key for key, x in tensors.items() if _fits(buffers.get(key), x)}
    on_device = {key for key, x in tensors.items() if _is_on_device(x)}
    return {key: buffers[key] for key in (fitting if on_device <= fitting else fitting - on_device)}


def _fits(buffer: Any, tensor: Any) -> bool:
    is_alike = backends.tensors_of(buffer) is backends.tensors_of(tensor)
    return is_alike and (buffer.shape, buffer.dtype) == (tensor.shape, tensor.dtype)


def _is_on_device(tensor: Any) -> bool:
    ops: Any = backends.tensors_of(tensor)
    return ops.device(tensor) is not None
