"""How a model's tensors lie on the mesh, and the exchanges that its own plan leaves undone."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from onward import backends
from onward.backends.protocol import Backend, Tensors
from onward.dist import mesh, world
from onward.errors import OnwardError

_BUCKET_VALUES = 1 << 24

Axes = frozenset[str]


def axes_of(tensor: Any) -> Axes:
    """The long axes of the run's mesh over which the framework has spread a tensor."""
    ops = backends.tensors_of(tensor)
    if ops is None or ops.shard(tensor) is None:
        return frozenset()
    meshes: Any = backends.named(ops.NAME).meshes
    return mesh.current().axes_within(meshes.ranks_of(tensor), world.rank())


def span_of(tensors: Iterable[Any]) -> Axes:
    """The axes along which ranks hold the same stage of a model. The others are a pipeline's."""
    current = mesh.current()
    data = current.long(current.data)
    return data.union(*map(axes_of, tensors)) if current.has_peers else data


def unshared_batch(what: str, peers: Collection[int]) -> str | None:
    """A message if any of the ranks that compute together gets other samples than this one."""
    data_ranks, rank = mesh.current().data_ranks, world.rank()
    if not (others := sorted(peer for peer in peers if data_ranks[peer] != data_ranks[rank])):
        return None
    advice = (
        "Give it an axis of `run.mesh` that is not among `data`."
        if mesh.is_declared()
        else "Take the mesh from the run, as in `mesh = run.mesh(dp=-1, tp=2)` or `pp=2`."
    )
    return (
        f"Ranks {rank} and {others[0]} compute with this {what} together, so they need the same "
        f"batch, but the run would give them different samples. {advice}"
    )


def check_peers_share_batch(model: Any, backend: Backend) -> None:
    peers = backend.meshes.peers_of(model) if backend.meshes and world.is_distributed() else ()
    if problem := unshared_batch(type(model).__name__, peers):
        raise OnwardError(
            f"{problem} If the script itself passes samples between the ranks of a data axis, take "
            "that axis from `run.mesh`, and write `run.parallel(model, sync=False)`."
        )


def check_mesh_is_known(model: Any, tensors: list[Any], backend: Backend) -> None:
    """Otherwise the run could not tell with which ranks to average the gradients."""
    for x in tensors:
        if backend.meshes is not None and backend.tensors.shard(x) is not None:
            ranks = sorted(backend.meshes.ranks_of(x))
            if ranks != mesh.current().along(axes_of(x), world.rank()):
                raise OnwardError(
                    f"This {type(model).__name__} is spread over the ranks {ranks}, and the run "
                    "does not know what the other ranks hold. Take the mesh from the run, as in "
                    "`mesh = run.mesh(pp=2, dp=-1)`, in place of `init_device_mesh`."
                )


def by_missing_axes(tensors: Iterable[Any], wanted: Collection[str]) -> dict[Axes, list[Any]]:
    """The tensors, by those of the `wanted` axes over which they are not spread, if any."""
    found: dict[Axes, list[Any]] = {}
    long = mesh.current().long(wanted)
    for x in tensors if long else ():
        if missing := long - axes_of(x):
            found.setdefault(missing, []).append(x)
    return found


def local_values(x: Any, ops: Tensors) -> Any:
    return shard.values if x is not None and (shard := ops.shard(x)) else x


def share(tensors: dict[Axes, list[Any]], backend: Backend) -> None:
    """Give the tensors the values of the first rank along their axes."""
    for axes, alike in tensors.items():
        local = [local_values(x, backend.tensors) for x in alike]
        for group in mesh.current().groups_along(axes):
            group.broadcast_tensors(local)


def average_gradients(parameters: dict[Axes, list[Any]], backend: Backend) -> None:
    """Average the gradients of those that are not frozen, along their axes."""
    for axes, alike in parameters.items():
        for bucket in _buckets(list(filter(backend.training.is_trainable, alike)), backend):
            _average(bucket, axes, backend)


def _buckets(parameters: list[Any], backend: Backend) -> Iterator[list[Any]]:
    """Parameters of one type, in an order that a resume repeats."""
    dtype = backend.tensors.dtype
    for _, alike in itertools.groupby(sorted(parameters, key=dtype), dtype):
        bucket, values = list[Any](), 0
        for parameter in alike:
            if values > _BUCKET_VALUES:
                yield bucket
                bucket, values = [], 0
            bucket.append(parameter)
            values += math.prod(parameter.shape)
        yield bucket


def _average(parameters: list[Any], axes: Axes, backend: Backend) -> None:
    """A parameter that has no gradient on any rank keeps none."""
    ops, training = backend.tensors, backend.training
    if backend.meshes is not None:
        backend.meshes.settle_gradients(parameters)

    def gradient(parameter: Any) -> Any:
        return local_values(training.gradient(parameter), ops)

    local = [local_values(parameter, ops) for parameter in parameters]
    like, gradients = local[0].detach(), list(map(gradient, parameters))
    if not all(each is None or ops.is_dense(each) for each in gradients):
        raise OnwardError(
            "`run.parallel` cannot average a sparse gradient after a plain `backward`, or in a "
            "sharded model. Wrap the model in DDP yourself, or use `run.steps` and `step.backward`."
        )
    sizes = [math.prod(x.shape) for x in local]
    pieces = [
        ops.full([size], 0, like) if each is None else each.detach().reshape([-1])
        for size, each in zip(sizes, gradients, strict=True)
    ]
    # One more value for each parameter counts the ranks on which it has a gradient.
    missing = [number for number, each in enumerate(gradients) if each is None]
    marks = ops.full([len(parameters)], 1, like)
    for number in missing:
        marks[number] = 0
    flat = ops.concatenate([*pieces, marks])
    flat /= mesh.current().size(axes)
    for group in mesh.current().groups_along(axes):
        flat = group.sum_tensor(flat)
    is_used = ops.to_numpy(flat[-len(parameters) :] != 0) if missing else None
    for number in (number for number in missing if is_used is not None and is_used[number]):
        training.set_gradient(parameters[number], training.new_gradient(parameters[number]))
        gradients[number] = gradient(parameters[number])
    ends = itertools.accumulate(sizes)
    pairs = [
        (each, flat[end - size : end].reshape(each.shape))
        for each, size, end in zip(gradients, sizes, ends, strict=True)
        if each is not None
    ]
    ops.assign([target for target, _ in pairs], [mean for _, mean in pairs])
