"""Helpers for optimizers and initial weights."""

import fnmatch
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from onward import backends
from onward.errors import OnwardError, nearest

T = TypeVar("T")


def set_lr(optimizer: Any, lr: float) -> None:
    """Set the learning rate, keeping the ratios between parameter groups.

    The groups that were made with the optimizer's own rate get `lr`; if there are none, the first
    group does. The ratios are those that the groups had at the first call.
    """
    backend = backends.owner_of(optimizer)
    if backend is None or backend.training.kind(optimizer) != "optimizer":
        raise OnwardError(f"`set_lr` takes an optimizer, not {type(optimizer).__name__}.")
    if callable(lr) or not lr >= 0:
        raise OnwardError(f"The learning rate is {lr!r}. Pass a number, such as `schedule(step)`.")
    backend.training.set_lr(optimizer, float(lr))


def decay_groups(
    model: Any, weight_decay: float, skip: Iterable[str] = (), skip_1d: bool = True
) -> list[dict[str, Any]]:
    """Parameter groups for an optimizer: those with `weight_decay`, then those with none.

    `skip` names parameters or layers, by their full names, their last parts or glob patterns. With
    `skip_1d`, vectors are skipped too: biases, and the scales of any norm layer, also if shaped
    like [1, C, 1, 1]. Each parameter comes once, and frozen ones are left out.
    """
    backend = backends.owner_of_model(model, "decay_groups")
    training = backend.training
    named = training.parameters(model)
    skipped: set[int] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        forms = (pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*")
        found = [p for name, p in named.items() if any(fnmatch.fnmatchcase(name, f) for f in forms)]
        if not found:
            parts = {part for name in named for part in (name, *name.split("."))}
            raise OnwardError(
                f"`{pattern}` in `skip` matches no parameter.{nearest(pattern, parts)}"
            )
        skipped.update(map(id, found))
    decayed: list[Any] = []
    spared: list[Any] = []
    for parameter in {id(p): p for p in named.values() if training.is_trainable(p)}.values():
        flat = skip_1d and _is_flat(tuple(parameter.shape))
        (spared if flat or id(parameter) in skipped else decayed).append(parameter)
    groups = ((decayed, float(weight_decay)), (spared, 0.0))
    return [
        {"params": members, **dict.fromkeys(training.DECAY_KEYS, decay)}
        for members, decay in groups
        if members
    ]


def _is_flat(shape: tuple[int, ...]) -> bool:
    """A home-made norm may keep its scale as [1, C, 1, 1]. A layer with one output is [1, C]."""
    return len(shape) <= 1 or (len(shape) > 2 and sum(size > 1 for size in shape) <= 1)


def orthogonal_(tensor: T, gain: float = 1.0) -> T:
    """Fill a tensor of two or more axes with an orthogonal matrix times `gain`, and return it.

    The matrix is the first axis against all the others, and its rows or its columns, whichever are
    fewer, are orthonormal. That holds for a linear layer stored either way round. The draws come
    from the tensor's framework.
    """
    ops = backends.tensors_of(tensor)
    shape = tuple(getattr(tensor, "shape", ()))
    if ops is None or len(shape) < 2 or "float" not in ops.dtype(tensor):
        raise OnwardError(
            f"`orthogonal_` takes a floating-point tensor of two or more axes, not {shape}. "
            "Leave out biases and norms."
        )
    rows, columns = shape[0], int(np.prod(shape[1:]))
    if rows and columns:
        q, r = np.linalg.qr(ops.normal((max(rows, columns), min(rows, columns))))
        q *= np.where(np.diag(r) < 0, -gain, gain)  # The signs make the draw uniform.
        matrix = np.ascontiguousarray(q.T if rows < columns else q)
        ops.assign([tensor], [ops.from_numpy(matrix.reshape(shape))])
    return tensor
