"""Quick digests of tensors and of trees of them, from a sample of the values."""

import math
import os
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from onward import backends, object_graph
from onward.checkpoints.shards import local_shard

_VALUES = 512  # Of one tensor.
_WHOLE_BYTES = 1 << 15  # A batch's tensor of this size is quicker to hash than to sample.
_ITEMS = 64  # Of one list or dict.
_DEPTH = 4


def spread(items: list[Any], most: int) -> list[Any]:
    """At most so many of the items, at equal distances and ending with the last."""
    return items[:: -(len(items) // most + 1)][::-1]


def tensor_digest(tensor: Any) -> int:
    """Only the sample leaves the device. A tensor that has no plain values gives 0."""
    ops: Any = backends.tensors_of(tensor)
    try:
        ops.identity(tensor := local_shard(tensor))
    except TypeError:
        return 0
    if not ops.is_dense(tensor):
        return 0
    if math.prod(tensor.shape) > _VALUES:
        each = math.ceil(_VALUES ** (1 / sum(size > 1 for size in tensor.shape)))
        tensor = tensor[tuple(slice(None, None, -(-size // each)) for size in tensor.shape)]
        tensor = tensor if ops is backends.arrays else tensor.contiguous()
    return xxhash.xxh3_64_intdigest(ops.to_numpy(tensor).tobytes())


def tensors_digest(tensors: Iterable[Any]) -> int:
    return xxhash.xxh3_64_intdigest(repr(list(map(tensor_digest, tensors))).encode())


def whole_digest(tensor: Any) -> int:
    """A digest of all the values of a dense tensor."""
    ops: Any = backends.tensors_of(tensor)
    array = np.ascontiguousarray(ops.to_numpy(tensor)).reshape(-1)
    return xxhash.xxh3_64_intdigest(array.view(np.uint8).data if array.size else b"")


def tree_digest(value: Any) -> int:
    """A digest of a state, which may be on a device."""
    digest = xxhash.xxh3_64()
    _add(digest, value, _DEPTH, reads_device=True)
    return digest.intdigest()


def add_batch(digest: xxhash.xxh3_64, batch: Any) -> None:
    """Add what a batch has on the host. This runs in every step, so it takes the shortest way."""
    for part in batch if type(batch) in (tuple, list) and len(batch) <= _ITEMS else (batch,):
        if (ops := backends.tensors_of(part)) is None:
            _add(digest, part, _DEPTH, reads_device=False)
        elif ops.device(part) is None and ops.is_dense(part):
            array: Any = ops.to_numpy(part).ravel()
            if array.dtype.kind in "biufc":
                is_small = array.nbytes <= _WHOLE_BYTES
                digest.update(array if is_small else array[:: array.size // _VALUES | 1].copy())


def _add(digest: xxhash.xxh3_64, value: Any, depth: int, *, reads_device: bool) -> None:
    if backends.tensors_of(value):
        if reads_device:
            digest.update(tensor_digest(value).to_bytes(8))
        else:
            add_batch(digest, value)
    elif isinstance(value, str | os.PathLike):  # Only a file's name, since its folder may move.
        digest.update(os.path.basename(value).encode(errors="replace"))
    elif isinstance(value, int | float | bytes | np.generic):
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
    elif depth:
        for member in spread(_members(value), _ITEMS):
            _add(digest, member, depth - 1, reads_device=reads_device)


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | deque):
        return list(value)
    mapping = value if isinstance(value, Mapping) else object_graph.attributes(value)
    return [mapping[key] for key in sorted(mapping, key=str)]
