"""Tensors that are sharded over the ranks, as those of FSDP and of tensor parallelism are.

Each rank saves its shard with the region that it covers. A restore then copies out the region that
each rank needs, so the ranks and their plan may differ from those of the save.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.backends.protocol import Array, Region, Shard, Tensors, Terms
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tree import unflatten
from onward.errors import CheckpointError

Node = dict[str, Any]
_COMBINE: dict[str, Any] = {
    "sum": np.sum,
    "avg": np.mean,
    "max": np.max,
    "min": np.min,
    "product": np.prod,
}


class Part(NamedTuple):
    """One rank's shard of a tensor."""

    region: Region
    terms: Terms
    read: Callable[[], Array]


def part_in(file: TensorFile, node: Node) -> Part:
    key = node["tensor"]
    lengths = zip(node["offset"], file.shape_of(key), strict=True)
    runs = node.get("runs") or [[run] for run in lengths]
    region = tuple(tuple((start, length) for start, length in each) for each in runs)
    terms = tuple((axis, operation, own) for axis, operation, own in node.get("terms", ()))
    return Part(region, terms, lambda: file.tensors[key][1])


def _whole(shape: Sequence[int]) -> Region:
    return tuple(((0, length),) for length in shape)


@dataclasses.dataclass
class ShardedTensor:
    """A saved tensor whose shards stay in their files until a region of it is asked for."""

    shape: tuple[int, ...]
    dtype: str
    ops: Tensors
    first: Part
    others: Callable[[], list[Part]] = list
    is_own: bool = False  # Whether the first part is this rank's, on the same mesh.

    def array(self, wanted: Region) -> Array:
        """A new array with the values of that region, as a file holds them."""
        if self.first.region == wanted and not self.first.terms:
            return self.first.read().copy()
        by_terms: dict[Terms, dict[Region, Part]] = {}
        for part in (self.first, *self.others()):
            by_terms.setdefault(part.terms, {}).setdefault(part.region, part)
        arrays = [self._joined(by_terms[terms], wanted) for terms in sorted(by_terms)]
        return self._combined(arrays, max(by_terms)) if self.first.terms else arrays[0]

    def _joined(self, parts: dict[Region, Part], wanted: Region) -> Array:
        shape = [sum(length for _, length in runs) for runs in wanted]
        joined, filled = np.empty(shape, backends.arrays.CARRIERS.get(self.dtype, self.dtype)), 0
        for region, part in parts.items():
            boxes = list(itertools.product(*map(_overlaps, region, wanted)))
            values = part.read() if boxes else joined
            for box in boxes:
                piece = values[tuple(source for source, _ in box)]
                joined[tuple(target for _, target in box)], filled = piece, filled + piece.size
        if filled != joined.size:
            raise CheckpointError(
                f"The saved shards of a tensor of shape {self.shape} do not tile it."
            )
        return joined

    def _combined(self, arrays: list[Array], last: Terms) -> Array:
        numbers = np.stack([backends.arrays.from_numpy(each, self.dtype) for each in arrays])
        numbers = numbers.reshape(*(own + 1 for *_, own in last), *arrays[0].shape)
        for _, operation, _ in last:
            name, _, order = operation.partition(" ")
            numbers = (
                np.linalg.norm(numbers, float(order), 0) if order else _COMBINE[name](numbers, 0)
            )
        return self.ops.to_numpy(self.ops.cast(self.ops.from_numpy(np.array(numbers)), self.dtype))

    def like(self, live: Any) -> Any:
        """A new tensor that is sharded as `live` is, or whole if that has another shape or none."""
        shard = self.ops.shard(live) if is_sharded(live) and live.shape == self.shape else None
        if shard is None:
            return self.ops.from_numpy(self.array(_whole(self.shape)), self.dtype)
        first = self.first
        # Terms that are combined at once would give other bits than terms that stay apart.
        keeps_terms = all(operation in _COMBINE for _, operation, _ in first.terms)
        if self.is_own and first.region == shard.region and keeps_terms:
            values, terms = first.read().copy(), first.terms
        else:
            values, terms = self.array(shard.region), ()
        return self.ops.sharded_like(self.ops.from_numpy(values, self.dtype), live, terms)


def _overlaps(held: Any, wanted: Any) -> list[tuple[slice, slice]]:
    """Along one axis, each stretch that both lists of runs have, as it lies within each."""

    def placed(runs: Any) -> Iterator[tuple[int, int, int]]:
        """The start and the end of each run, and what turns an index into its place."""
        places = itertools.accumulate((length for _, length in runs), initial=0)
        return ((at, at + n, place - at) for (at, n), place in zip(runs, places, strict=False))

    return [
        (slice(low + a[2], high + a[2]), slice(low + b[2], high + b[2]))
        for a, b in itertools.product(placed(held), placed(wanted))
        if (low := max(a[0], b[0])) < (high := min(a[1], b[1]))
    ]


def state_of(
    files: Sequence[TensorFile],
    ops: Tensors,
    *,
    copy: bool,
    device: Any = None,
    is_own: bool = False,
) -> Any:
    """The first file's state. Each sharded tensor is a `ShardedTensor` over all the files."""
    tree, sharded = _tree_and_shards(files, ops, is_own)
    return unflatten(
        tree, lambda node: sharded.get(id(node)) or files[0].leaf(node, ops, copy, device)
    )


def whole_arrays(files: Sequence[TensorFile]) -> dict[str, tuple[str, Array]]:
    """The type and the whole array of each of a model's tensors, by name. It needs no framework.

    A sparse tensor gives its parts, under names such as `adjacency.indices`.
    """
    (tree, sharded), found = _tree_and_shards(files, backends.arrays, False), {}
    by_key = {}  # So that tied tensors stay one array.
    for name, node in _entries(tree):
        if isinstance(node, dict) and "tensor" in node:
            if (key := node["tensor"]) not in by_key:
                each = sharded.get(id(node))
                by_key[key] = (
                    (each.dtype, each.array(_whole(each.shape))) if each else files[0].tensors[key]
                )
            found[name] = by_key[key]
    return found


def _entries(mapping: Any) -> Iterator[tuple[str, Any]]:
    """The name and the node of each entry of a mapping's node, and of its sparse tensors' parts."""
    for name, node in next(iter(mapping.values())) if mapping else ():
        if isinstance(node, dict) and "sparse" in node:
            yield from ((f"{name}.{part}", inner) for part, inner in _entries(node["sparse"]))
        else:
            yield name, node


def _tree_and_shards(
    files: Sequence[TensorFile], ops: Tensors, is_own: bool
) -> tuple[Any, dict[int, ShardedTensor]]:
    """The first file's tree, and its sharded tensors by the `id` of their nodes.

    The other files are read only once a region is asked for that the first does not hold.
    """
    tree, nodes = parsed(first := files[0])
    others = functools.cache(lambda: [(each, parsed(each)[1]) for each in files[1:]])

    # Shards are matched by their position in the tree, not by their key. Tied tensors share a key,
    # but a rank whose shard is empty cannot see that it is tied, and gives it another.
    def parts(position: int) -> list[Part]:
        if any(len(theirs) != len(nodes) for _, theirs in others()):
            raise CheckpointError("The ranks have saved different sharded tensors. Use their mesh.")
        return [part_in(file, theirs[position]) for file, theirs in others()]

    return tree, {
        id(node): ShardedTensor(
            tuple(node["shape"]),
            first.dtype_of(node["tensor"]),
            ops,
            part_in(first, node),
            functools.partial(parts, position),
            is_own,
        )
        for position, node in enumerate(nodes)
    }


def parsed(file: TensorFile) -> tuple[Any, list[Node]]:
    """A file's tree, and the nodes of that tree that stand for shards."""
    nodes = []

    def note(node: Node) -> Node:
        if "offset" in node:
            nodes.append(node)
        return node

    return json.loads(file.tree, object_hook=note if file.is_sharded else None), nodes


def shard_of(value: Any) -> Shard | None:
    return ops.shard(value) if (ops := backends.tensors_of(value)) else None


def is_sharded(value: Any) -> bool:
    return shard_of(value) is not None


def is_dense(value: Any) -> bool:
    return bool((ops := backends.tensors_of(value)) and ops.is_dense(value))


def local_shard(tensor: Any) -> Any:
    """This rank's shard, or the tensor itself if it is whole."""
    return shard.values if (shard := shard_of(tensor)) else tensor


def fitted(saved: Any, like: Any) -> Any:
    """A new tensor with the `saved` values, sharded as `like` is.

    It is the whole tensor if `like` is not sharded or has another shape. Shards that are joined go
    to the device of `like` at once, so that the host never holds all the tensors of a state.
    """
    device = _device_of(like if isinstance(saved, ShardedTensor) else saved)
    if not isinstance(saved, ShardedTensor):
        ops: Any = backends.tensors_of(saved)
        shape, values = tuple(saved.shape), ops.to_numpy(saved)
        saved = ShardedTensor(shape, ops.dtype(saved), ops, Part(_whole(shape), (), lambda: values))
    made = saved.like(like)
    return made if device is None or is_sharded(made) else saved.ops.copy_to(made, device)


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
