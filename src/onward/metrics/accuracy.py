"""`accuracy`: the top-k fraction."""

from collections.abc import Sequence
from typing import Any

from onward import backends
from onward.errors import OnwardError


def accuracy(
    logits: Any, target: Any, k: int | Sequence[int] = 1, *, ignore_index: int | None = -100
) -> Any:
    """The fraction of targets among the `k` highest logits, from 0 to 1, as a tensor.

    A tie scores what breaking it at random would score on average. A row with NaN counts as wrong,
    and an empty batch scores 0. It does not wait for the device, and no other rank needs to call.

    Args:
        logits: A tensor or an array with the classes on its last axis, or on axis 1 as in
            [N, C, H, W]. There must be two or more classes.
        target: Class numbers, or soft or one-hot labels with the classes on their last axis.
        k: How many of the highest logits count as a hit, or a tuple of such numbers.
        ignore_index: Samples with this target are left out. With None, all samples count.

    Returns:
        A tensor with one value, or a tuple of them if `k` is a tuple.

    Raises:
        OnwardError: If the shapes of `logits` and `target` do not fit, if they are not tensors of
            the same framework, or if `k` is less than 1.

    Examples:
        >>> import numpy as np
        >>> logits = np.array([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]])
        >>> [float(top) for top in accuracy(logits, np.array([1, 1]), k=(1, 2))]
        [0.5, 1.0]
    """
    ops = backends.tensors_of(logits)
    if ops is None or backends.tensors_of(target) is not ops:
        kinds = f"{type(logits).__name__} and {type(target).__name__}"
        raise OnwardError(f"`accuracy` takes two tensors of one framework, not {kinds}.")
    tops = list(k) if isinstance(k, Sequence) else [k]
    if not all(isinstance(top, int) and top >= 1 for top in tops):
        raise OnwardError(f"`k` is {k!r}. It must be 1 or more, or a tuple of such numbers.")
    if ops.dtype(logits) not in ("float32", "float64"):
        logits = ops.cast(logits, "float32")
    axis, target = _class_numbers(ops, logits, target)
    shape = [1 if at == axis else size for at, size in enumerate(logits.shape)]
    if 0 in shape:
        scores = [ops.full([], 0, ops.cast(logits, "float32")) for _ in tops]
        return tuple(scores) if isinstance(k, Sequence) else scores[0]

    def count(flags: Any) -> Any:
        return ops.cast(flags.sum(axis), "float32")

    target = target.reshape(shape)
    known = target.clip(0, logits.shape[axis] - 1)
    picked = ops.pick(logits, known, axis)  # The logit of each sample's target.
    above, tied, below = count(logits > picked), count(logits == picked), count(logits < picked)
    counted = count(target != ignore_index if ignore_index is not None else target == target)
    # A NaN is not above, equal to or below anything, so its row does not add up.
    no_nan = ops.cast(above + tied + below == logits.shape[axis], "float32")
    credit = counted * no_nan * count(known == target)
    total = counted.sum().clip(1, None)
    scores = [
        (((top - above) / tied.clip(1, None)).clip(0, 1) * credit).sum() / total for top in tops
    ]
    return tuple(scores) if isinstance(k, Sequence) else scores[0]


def _class_numbers(ops: Any, logits: Any, target: Any) -> tuple[int, Any]:
    """The axis of the classes, and the target as class numbers."""
    full, given = tuple(logits.shape), tuple(target.shape)
    last = len(full) - 1
    if given == full and last > 2:
        raise OnwardError(
            f"A target of shape {given} could have its classes on axis 1 or last. "
            "Pass its `argmax` over the classes instead."
        )
    if full and full[-1] > 1 and given == full and last:
        return last, ops.cast(target, "float32").argmax(last)
    for axis in (last, 1) if last >= 1 else ():
        fits = given in (full[:axis] + full[axis + 1 :], (*full[:axis], 1, *full[axis + 1 :]))
        if fits and full[axis] > 1:
            return axis, ops.cast(target, "int64")
    raise OnwardError(
        f"Logits of shape {full} do not fit a target of shape {given}. Logits are [N, ..., C] or "
        "[N, C, ...] with two or more classes. If each sample has a single logit, compare that "
        "logit with 0 instead."
    )
