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
        earlier, buffers = self._buffers.pop(name, {}), {}
        copies: dict[Any, tuple[list[Any], list[Any]]] = {}
        for key, tensor in tensors.items():
            ops: Any = backends.tensors_of(tensor)
            buffer = earlier.pop(key, None)
            if backends.tensors_of(buffer) is not ops or (
                (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype)
            ):
                buffer = ops.host_like(tensor)
            buffers[key] = buffer
            targets, sources = copies.setdefault(ops, ([], []))
            targets.append(buffer)
            sources.append(tensor)
        for ops, (targets, sources) in copies.items():
            ops.assign(targets, sources)
        self._buffers[name] = buffers
        return functools.cache(lambda: TensorFile.of_flat(tree, buffers))
