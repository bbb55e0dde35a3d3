"""Tensors that were saved in pieces by several ranks, or that are wanted in pieces."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from onward import backends
from onward.backends.protocol import Array, Tensors
from onward.parts.checkpoints.record import Record
from onward.parts.checkpoints.tree import unflatten


@dataclasses.dataclass
class Pieces:
    """A tensor that stays in its files until it is known which part of it this rank wants."""

    shape: tuple[int, ...]
    dtype: str
    ops: Tensors
    parts: list[tuple[Sequence[int], Array]]  # Where each starts, and its values.

    def region(self, offset: Sequence[int], shape: Sequence[int]) -> Any:
        wanted = np.empty(tuple(shape), self.parts[0][1].dtype)
        for start, part in self.parts:
            low = np.maximum(start, offset)
            high = np.minimum(np.add(start, part.shape), np.add(offset, wanted.shape))
            if (low < high).all():
                there = tuple(map(slice, low - start, high - start))
                wanted[tuple(map(slice, low - offset, high - offset))] = part[there]
        return self.ops.from_numpy(wanted, self.dtype)


def state_of(records: list[Record], ops: Tensors, *, copy: bool, device: Any = None) -> Any:
    """The first record's state, with `Pieces` from all the records for each sharded tensor."""
    first = records[0]
    parts: dict[str, list[tuple[Sequence[int], Array]]] = {}
    for record in records if first.is_sharded else ():
        nodes: list[dict[str, Any]] = []
        json.loads(record.tree, object_hook=nodes.append)
        for node in nodes:
            if "offset" in node:
                part = node["offset"], record.tensors[node["tensor"]][1]
                parts.setdefault(node["tensor"], []).append(part)

    def leaf(node: dict[str, Any]) -> Any:
        if "offset" not in node:
            return first.leaf(node, ops, copy, device)
        key = node["tensor"]
        return Pieces(tuple(node["shape"]), first.tensors[key][0], ops, parts[key])

    return unflatten(json.loads(first.tree), leaf)


def is_sharded(value: Any) -> bool:
    return bool((ops := backends.tensors_of(value)) and ops.shard(value))


def fitted(saved: Any, like: Any) -> Any:
    """A new tensor: this rank's shard if `like` is sharded and of that shape, or else the whole."""
    if not isinstance(saved, Pieces):
        ops: Any = backends.tensors_of(saved)
        whole = [0] * len(saved.shape), ops.to_numpy(saved)
        saved = Pieces(tuple(saved.shape), ops.dtype(saved), ops, [whole])
    if is_sharded(like) and tuple(like.shape) == saved.shape:
        piece, offset = saved.ops.shard(like)
        return saved.ops.sharded_like(saved.region(offset, piece.shape), like)
    return saved.region([0] * len(saved.shape), saved.shape)


def all_fitted(state: Any, like: Any, *, copy: bool) -> Any:
    """`fitted` for each tensor that needs it, in place. A tensor in `like` stands for all below."""
    if isinstance(state, Pieces) or (backends.tensors_of(state) and (copy or is_sharded(like))):
        return fitted(state, like)
    if isinstance(state, dict | list):
        for key in list(state) if isinstance(state, dict) else range(len(state)):
            inner = like.get(key) if isinstance(like, dict) else like
            if isinstance(like, list):
                inner = like[key] if isinstance(key, int) and key < len(like) else None
            state[key] = all_fitted(state[key], inner, copy=copy)
    return state
