"""Joining a tensor from all data ranks, so that gradients flow back to each rank's part."""

from typing import Any

from onward.backends.protocol import Backend
from onward.dist import collectives, mesh, world
from onward.errors import OnwardError


def joined(x: Any, backend: Backend) -> Any:
    """A part's gradient is the sum over all ranks' losses, which the ranks' mean then divides."""
    ops, group, rank, current = backend.tensors, mesh.data_group(), mesh.data_rank(), mesh.current()
    of_all = collectives.gather((tuple(x.shape), ops.dtype(x), backend.training.is_trainable(x)))
    by_rank = [of_all[each] for each in current.along(current.data, world.rank())]
    if len({(shape[1:], *rest) for shape, *rest in by_rank}) > 1:
        raise OnwardError(
            "The ranks gave `run.gather` tensors that differ in more than their length. Each has "
            f"this shape, type and need of a gradient: {by_rank}."
        )
    lengths, local = [shape[0] for shape, *_ in by_rank], x.detach()
    padding = ops.full([max(lengths) - lengths[rank], *x.shape[1:]], 0, local)
    padded = ops.concatenate([local, padding]).reshape([-1])
    rows = ops.full([len(lengths), padded.shape[0]], 0, local)
    group.gather_rows(rows, padded)
    rows = rows.reshape([len(lengths), max(lengths), *x.shape[1:]])
    whole = ops.concatenate([x if n == rank else rows[n][:size] for n, size in enumerate(lengths)])
    if not backend.training.is_trainable(whole):
        return whole
    whole.register_hook(lambda grad: group.sum_tensor(ops.cast(grad, ops.dtype(grad)).contiguous()))
    return whole
