"""Tensors that were saved in pieces by several ranks, or that are wanted in pieces."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from onward import backends
from onward.backends.protocol import Array, Tensors
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tree import unflatten


@dataclasses.dataclass
class ShardedTensor:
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


def state_of(records: list[TensorFile], ops: Tensors, *, copy: bool, device: Any = None) -> Any:
    """The first record's state, with `ShardedTensor` from all the records for each sharded tensor."""
    first = records[0]
    trees, shard_nodes = zip(*map(_parsed, records), strict=True)
    # Matched by their place in the tree. A rank whose shard is empty cannot see that it is tied.
    parts = {id(nodes[0]): _parts(nodes, records) for nodes in zip(*shard_nodes, strict=True)}

    def leaf(node: dict[str, Any]) -> Any:
        if "offset" not in node:
            return first.leaf(node, ops, copy, device)
        return ShardedTensor(
            tuple(node["shape"]), first.tensors[node["tensor"]][0], ops, parts[id(node)]
        )

    return unflatten(trees[0], leaf)


def _parsed(record: TensorFile) -> tuple[Any, list[dict[str, Any]]]:
    """The tree, and those of its nodes that are shards."""
    nodes = []

    def note(node: dict[str, Any]) -> dict[str, Any]:
        if "offset" in node:
            nodes.append(node)
        return node

    return json.loads(record.tree, object_hook=note if record.is_sharded else None), nodes


def whole_arrays(records: list[TensorFile]) -> dict[str, tuple[str, Array]]:
    """A model's tensors by name, each with its type, whole and with no framework."""
    trees, shard_nodes = zip(*map(_parsed, records), strict=True)
    groups, first, found = (
        {id(nodes[0]): nodes for nodes in zip(*shard_nodes, strict=True)},
        records[0],
        {},
    )
    for name, node in next(iter(trees[0].values())):
        if isinstance(node, dict) and "tensor" in node:
            dtype, array = first.tensors[node["tensor"]]
            if "offset" in node:
                parts = _parts(groups[id(node)], records)
                pieces = ShardedTensor(
                    tuple(node["shape"]), array.dtype.name, backends.arrays, parts
                )
                array = pieces.region([0] * array.ndim, pieces.shape)
            found[name] = dtype, array
    return found


def _parts(
    nodes: Sequence[dict[str, Any]], records: list[TensorFile]
) -> list[tuple[Sequence[int], Array]]:
    pairs = zip(nodes, records, strict=True)
    return [(node["offset"], record.tensors[node["tensor"]][1]) for node, record in pairs]


def is_sharded(value: Any) -> bool:
    return bool((ops := backends.tensors_of(value)) and ops.shard(value))


def own_part(tensor: Any) -> Any:
    """This rank's shard, or the tensor itself if it is whole."""
    ops: Any = backends.tensors_of(tensor)
    return (ops.shard(tensor) or [tensor])[0]


def fitted(saved: Any, like: Any) -> Any:
    """A new tensor: this rank's shard if `like` is sharded and of that shape, or else the whole."""
    if not isinstance(saved, ShardedTensor):
        ops: Any = backends.tensors_of(saved)
        whole = [0] * len(saved.shape), ops.to_numpy(saved)
        saved = ShardedTensor(tuple(saved.shape), ops.dtype(saved), ops, [whole])
    if is_sharded(like) and tuple(like.shape) == saved.shape:
        piece, offset = saved.ops.shard(like)
        return saved.ops.sharded_like(saved.region(offset, piece.shape), like)
    return saved.region([0] * len(saved.shape), saved.shape)


def all_fitted(state: Any, like: Any, *, copy: bool) -> Any:
    """`fitted` for each tensor that needs it, in place. A tensor in `like` stands for all below."""
    if isinstance(state, ShardedTensor) or (
        backends.tensors_of(state) and (copy or is_sharded(like))
    ):
        return fitted(state, like)
    if isinstance(state, dict | list):
        for key in list(state) if isinstance(state, dict) else range(len(state)):
            inner = like.get(key) if isinstance(like, dict) else like
            if isinstance(like, list):
                inner = like[key] if isinstance(key, int) and key < len(like) else None
            state[key] = all_fitted(state[key], inner, copy=copy)
    return state
