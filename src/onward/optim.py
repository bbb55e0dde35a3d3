"""Helpers for optimizers and initial weights."""

import fnmatch
from collections.abc import Iterable
from typing import Any

import numpy as np

from onward import backends
from onward.errors import OnwardError, nearest


def set_lr(optimizer: Any, lr: float) -> None:
    """Set the learning rate, keeping the ratios between parameter groups.

    The ratios are those that the groups had at the first call. A group with timm's `lr_scale` gets
    `lr * lr_scale`, whether or not its first rate was already scaled. This changes only the
    calling rank's optimizer, so every rank should call it with the same rate.

    Args:
        optimizer: A torch or Paddle optimizer, or a wrapper that stands in for one.
        lr: The new rate of the groups that were made with the optimizer's default rate. If there
            are no such groups, it is the rate of the first group.

    Raises:
        OnwardError: If `optimizer` is not an optimizer, or `lr` is negative, NaN or a function.
            Also if a torch optimizer was made with a rate of 0 while another group has a rate, or
            if a Paddle optimizer takes its rate from an `LRScheduler`.

    Examples:
        >>> import torch
        >>> body, head = torch.zeros(1), torch.zeros(1)
        >>> optimizer = torch.optim.SGD([{"params": [body]}, {"params": [head], "lr": 1.0}], lr=0.5)
        >>> set_lr(optimizer, 0.1)
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.1, 0.2]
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
    """Split a model's parameters into a group with weight decay and a group without.

    Each parameter appears once, even if it is tied. Frozen parameters are left out.

    Args:
        model: A torch module or a Paddle layer.
        weight_decay: The decay of the first group.
        skip: Parameters or layers that get no decay, by their full names, the last parts of their
            names, or glob patterns.
        skip_1d: Whether vectors get no decay. These are the biases and the scales of any norm
            layer, including a scale that is shaped like [1, C, 1, 1].

    Returns:
        Parameter groups for an optimizer, the one with decay first. An empty group is left out.

    Raises:
        OnwardError: If `model` is not a model, if a name in `skip` matches no parameter, or if a
            lazy layer has no shapes yet.

    Examples:
        >>> import torch
        >>> groups = decay_groups(torch.nn.Linear(3, 2), 0.1)
        >>> [(tuple(group["params"][0].shape), group["weight_decay"]) for group in groups]
        [((2, 3), 0.1), ((2,), 0.0)]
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
    undecayed: list[Any] = []
    distinct = {id(p): (name, p) for name, p in named.items() if training.is_trainable(p)}
    for name, parameter in distinct.values():
        flat = skip_1d and _is_flat(_shape_of(name, parameter))
        (undecayed if flat or id(parameter) in skipped else decayed).append(parameter)
    groups = ((decayed, float(weight_decay)), (undecayed, 0.0))
    return [
        {"params": members, **dict.fromkeys(training.DECAY_KEYS, decay)}
        for members, decay in groups
        if members
    ]


def _shape_of(name: str, parameter: Any) -> tuple[int, ...]:
    try:
        return tuple(parameter.shape)
    except RuntimeError:
        raise OnwardError(
            f"`{name}` belongs to a lazy layer and has no shape yet, so `decay_groups` cannot tell "
            "whether it is a vector. Do a dry run first: pass one batch through the model."
        ) from None


def _is_flat(shape: tuple[int, ...]) -> bool:
    """Whether a shape is a vector's. [1, C, 1, 1] is a norm's scale, but [1, C] is a matrix."""
    return len(shape) <= 1 or (len(shape) > 2 and sum(size > 1 for size in shape) <= 1)


def orthogonal_[T](tensor: T, gain: float = 1.0) -> T:
    """Fill a tensor, in place, with a random orthogonal matrix times `gain`.

    A tensor of shape [A, B, C] is treated as a matrix of shape [A, B * C]. Its rows or its columns,
    whichever are fewer, become orthonormal. That holds for a linear layer in torch's layout and in
    Paddle's. The random numbers come from the generator of the tensor's framework.

    Args:
        tensor: A floating-point tensor with two or more axes.
        gain: The factor that the orthogonal matrix is multiplied by.

    Returns:
        The same tensor.

    Raises:
        OnwardError: If `tensor` has fewer than two axes, or is not floating-point.

    Examples:
        >>> import torch
        >>> weight = orthogonal_(torch.empty(2, 5))
        >>> torch.allclose(weight @ weight.T, torch.eye(2), atol=1e-6)
        True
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
