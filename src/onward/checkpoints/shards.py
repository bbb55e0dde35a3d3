"""Tensors that are sharded over the ranks, as FSDP's are.

Each rank saves its shard with the offset at which that shard starts. A restore then copies out the
region that each rank needs, so the number of ranks may differ from that of the save.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onward import backends
from onward.backends.protocol import Array, Tensors
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tree import unflatten

Parts = list[tuple[Sequence[int], Array]]  # The offset and the values of each of a tensor's shards.


@dataclasses.dataclass
class ShardedTensor:
    """A saved tensor whose shards stay in their files until a region of it is asked for."""

    shape: tuple[int, ...]
    dtype: str
    ops: Tensors
    parts: Parts

    def region(self, offset: Sequence[int], shape: Sequence[int]) -> Any:
        """A new tensor of this `shape`, with the values from `offset` on."""
        wanted = np.empty(tuple(shape), self.parts[0][1].dtype)
        for start, part in self.parts:
            low = np.maximum(start, offset)
            high = np.minimum(np.add(start, part.shape), np.add(offset, wanted.shape))
            if (low < high).all():
                overlap = tuple(map(slice, low - start, high - start))
                wanted[tuple(map(slice, low - offset, high - offset))] = part[overlap]
        return self.ops.from_numpy(wanted, self.dtype)


def state_of(records: list[TensorFile], ops: Tensors, *, copy: bool, device: Any = None) -> Any:
    """The first file's state. Each sharded tensor is a `ShardedTensor` over all the files."""
    first, (tree, parts) = records[0], _tree_and_parts(records)

    def leaf(node: dict[str, Any]) -> Any:
        if "offset" not in node:
            return first.leaf(node, ops, copy, device)
        dtype = first.tensors[node["tensor"]][0]
        return ShardedTensor(tuple(node["shape"]), dtype, ops, parts[id(node)])

    return unflatten(tree, leaf)


def whole_arrays(records: list[TensorFile]) -> dict[str, tuple[str, Array]]:
    """The type and the whole array of each of a model's tensors, by name. It needs no framework.

    A sparse tensor gives its parts, under names such as `adjacency.indices`.
    """
    tree, parts = _tree_and_parts(records)
    found = {}
    for name, node in _entries(tree):
        if isinstance(node, dict) and "tensor" in node:
            dtype, array = records[0].tensors[node["tensor"]]
            if "offset" in node:
                shape = tuple(node["shape"])
                sharded = ShardedTensor(shape, array.dtype.name, backends.arrays, parts[id(node)])
                array = sharded.region([0] * array.ndim, shape)
            found[name] = dtype, array
    return found


def _entries(mapping: Any) -> Iterator[tuple[str, Any]]:
    """The name and the node of each entry of a mapping's node, and of its sparse tensors' parts."""
    for name, node in next(iter(mapping.values())) if mapping else ():
        if isinstance(node, dict) and "sparse" in node:
            yield from ((f"{name}.{part}", inner) for part, inner in _entries(node["sparse"]))
        else:
            yield name, node


def _tree_and_parts(records: list[TensorFile]) -> tuple[Any, dict[int, Parts]]:
    """The first file's tree, and all files' shards by the `id` of their node in that tree."""
    trees, shard_nodes = zip(*map(_parsed, records), strict=True)
    # Shards are matched by their position in the tree, not by their key. Tied tensors share a key,
    # but a rank whose shard is empty cannot see that it is tied, and gives it another.
    parts = {id(nodes[0]): _parts(nodes, records) for nodes in zip(*shard_nodes, strict=True)}
    return trees[0], parts


def _parsed(record: TensorFile) -> tuple[Any, list[dict[str, Any]]]:
    """A file's tree, and the nodes of that tree that stand for shards."""
    nodes = []

    def note(node: dict[str, Any]) -> dict[str, Any]:
        if "offset" in node:
            nodes.append(node)
        return node

    return json.loads(record.tree, object_hook=note if record.is_sharded else None), nodes


def _parts(nodes: Sequence[dict[str, Any]], records: list[TensorFile]) -> Parts:
    pairs = zip(nodes, records, strict=True)
    return [(node["offset"], record.tensors[node["tensor"]][1]) for node, record in pairs]


def is_sharded(value: Any) -> bool:
    return bool((ops := backends.tensors_of(value)) and ops.shard(value))


def is_dense(value: Any) -> bool:
    return bool((ops := backends.tensors_of(value)) and ops.is_dense(value))


def local_shard(tensor: Any) -> Any:
    """This rank's shard, or the tensor itself if it is whole."""
    ops: Any = backends.tensors_of(tensor)
    return (ops.shard(tensor) or [tensor])[0]


def fitted(saved: Any, like: Any) -> Any:
    """A new tensor with the `saved` values, sharded as `like` is.

    It is the whole tensor if `like` is not sharded or has another shape. Shards that are joined go
    to the device of `like` at once, so that the host never holds all the tensors of a state.
    """
    device = _device_of(like if isinstance(saved, ShardedTensor) else saved)
    if not isinstance(saved, ShardedTensor):
        ops: Any = backends.tensors_of(saved)
        whole = [0] * len(saved.shape), ops.to_numpy(saved)
        saved = ShardedTensor(tuple(saved.shape), ops.dtype(saved), ops, [whole])
    if is_sharded(like) and tuple(like.shape) == saved.shape:
        shard, offset = saved.ops.shard(like)
        return saved.ops.sharded_like(saved.region(offset, shard.shape), like)
    joined = saved.region([0] * len(saved.shape), saved.shape)
    return joined if device is None else saved.ops.copy_to(joined, device)


def _device_of(value: Any) -> Any:
    return ops.device(value) if (ops := backends.tensors_of(value)) else None


def all_fitted(state: Any, like: Any, *, copy: bool) -> Any:
    """Apply `fitted`, in place, to each tensor in `state` that is sharded or has to become so.

    `like` is a tree with the same keys. Where it has a tensor and `state` has a subtree, all
    tensors of that subtree follow it, as an optimizer's moments follow their parameter. With
    `copy`, the other tensors are replaced by copies.
    """
    if isinstance(state, ShardedTensor) or (is_dense(state) and (copy or is_sharded(like))):
        return fitted(state, like)
    if isinstance(state, dict | list):
        for key in list(state) if isinstance(state, dict) else range(len(state)):
            inner = like.get(key) if isinstance(like, dict) else like
            if isinstance(like, list):
                inner = like[key] if isinstance(key, int) and key < len(like) else None
            state[key] = all_fitted(state[key], inner, copy=copy)
    return state
