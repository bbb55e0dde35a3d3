"""`pad`: tensors of unequal size as one batch, with a mask."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.errors import OnwardError

_SHORT = 1024  # Rows of tokens up to this length are copied in one call.


class Padded(NamedTuple):
    """A padded batch, as `pad` returns it. It unpacks like a tuple.

    Attributes:
        values: The stacked tensors, such as [batch, C, H, W] for images.
        is_padding: A boolean mask that is true where `values` is padding. It has the batch axis
            and the padded axes, such as [batch, H, W].
        sizes: Each tensor's size along each padded axis before padding, as int64. The shape is
            [batch, number of padded axes].

    Examples:
        >>> values, is_padding, sizes = pad([np.ones((3, 4, 6)), np.ones((3, 5, 2))])
        >>> values.shape, is_padding.shape, sizes.tolist()
        ((2, 3, 5, 6), (2, 5, 6), [[4, 6], [5, 2]])
    """

    values: Any
    is_padding: Any
    sizes: Any

    def to(self, device: Any, non_blocking: bool = False) -> "Padded":
        """Move all three tensors to a device. NumPy arrays stay as they are.

        Args:
            device: A device of the tensors' framework.
            non_blocking: Accepted as by a tensor's `to`, and ignored. A copy to a GPU never waits.

        Returns:
            A new `Padded`.

        Examples:
            >>> pad([np.array([1, 2]), np.array([3])]).to("cpu").values.tolist()
            [[1, 2], [3, 0]]
        """
        ops: Any = backends.tensors_of(self.values)
        return Padded(*(ops.move(member, device) for member in self))


def pad(
    tensors: Iterable[Any],
    multiple_of: int = 1,
    value: float = 0,
    dims: int | Sequence[int] | None = None,
) -> Padded:
    """Pad tensors of unequal size to a common size, and stack them.

    The type, the device and the gradients are kept. `pad` also works as a `collate_fn`, and it
    never waits for another rank.

    Args:
        tensors: One or more torch tensors, Paddle tensors or NumPy arrays, all of the same type.
        multiple_of: Each padded axis is rounded up to a multiple of this number.
        value: What is put after the end of each padded axis.
        dims: The axes to pad, numbered as in one tensor. The default is the first axis of [T] and
            [T, D], and the last two axes of [C, H, W] and of tensors with more axes.

    Returns:
        The stacked `values`, the mask `is_padding`, and the original `sizes`.

    Raises:
        OnwardError: If there are no tensors, they differ in type or along an axis that is not
            padded, or their type cannot hold `value`.

    Examples:
        >>> padded = pad([np.array([1, 2, 3]), np.array([4])], multiple_of=2)
        >>> padded.values.tolist(), padded.is_padding[1].tolist(), padded.sizes.tolist()
        ([[1, 2, 3, 0], [4, 0, 0, 0]], [False, True, True, True], [[3], [1]])
    """
    items = list(tensors)
    ops = backends.tensors_of(items[0]) if items else None
    if ops is None or any(
        backends.tensors_of(x) is not ops for x in {type(x): x for x in items}.values()
    ):
        kinds = sorted({type(item).__name__ for item in items}) or "nothing"
        raise OnwardError(
            f"`pad` takes one or more tensors or arrays of one kind, and got {kinds}."
        )
    if not isinstance(multiple_of, int) or multiple_of < 1:
        raise OnwardError(
            f"`multiple_of` is {multiple_of!r}. It must be a whole number, 1 or more."
        )
    shapes = [item.shape for item in items]
    axes = _axes(shapes, dims)
    dtypes = sorted(map(ops.dtype, {item.dtype: item for item in items}.values()))
    if len(dtypes) > 1:
        raise OnwardError(
            f"The tensors to pad have different types: {dtypes}. Convert them to one."
        )
    if "int" in dtypes[0] and not (
        np.iinfo(dtypes[0]).min <= value <= np.iinfo(dtypes[0]).max and value == int(value)
    ):
        raise OnwardError(
            f"{dtypes[0]} cannot hold the padding value {value}. Convert the tensors to "
            "a type that can, or choose another `value`."
        )

    sizes = np.array([[shape[axis] for shape in shapes] for axis in axes], np.int64).T.copy()
    common = (-(-sizes.max(axis=0) // multiple_of) * multiple_of).tolist()
    padded_shape = [
        common[axes.index(axis)] if axis in axes else n for axis, n in enumerate(shapes[0])
    ]
    values = ops.full([len(items), *padded_shape], value, items[0])
    ends = (np.arange(n) >= sizes[:, [number]] for number, n in enumerate(common))
    is_padding = functools.reduce(_either, ends)
    is_short_row = len(padded_shape) == 1 and padded_shape[0] <= _SHORT
    if is_short_row and "int" in dtypes[0] and ops.device(values) is None:
        # For short rows of tokens, one call for each row would cost more than the copying.
        ops.to_numpy(values)[~is_padding] = ops.to_numpy(ops.concatenate(items))
    else:
        for number, (item, shape) in enumerate(zip(items, shapes, strict=True)):
            if 0 not in shape:
                values[(number, *map(slice, shape))] = item
    padded = Padded(values, ops.from_numpy(is_padding), ops.from_numpy(sizes))
    return padded if ops.device(values) is None else padded.to(ops.device(values))


def _either(earlier: Any, last: Any) -> Any:
    """Add an axis to a mask: [batch, H] and [batch, W] give [batch, H, W]."""
    return earlier[..., None] | np.expand_dims(last, tuple(range(1, earlier.ndim)))


def _axes(shapes: list[tuple[int, ...]], dims: int | Sequence[int] | None) -> list[int]:
    """The axes to pad, sorted and not negative. The shapes must agree along all other axes."""
    count = len(shapes[0])
    asked = ([0] if count <= 2 else [-2, -1]) if dims is None else np.atleast_1d(dims).tolist()
    if not asked or not all(-count <= axis < count for axis in asked):
        raise OnwardError(f"A tensor of shape {tuple(shapes[0])} has no axes {asked} to pad.")
    axes = sorted({axis % count for axis in asked})
    others = [axis for axis in range(count) if axis not in axes]
    for shape in shapes if others else {len(shape): shape for shape in shapes}.values():
        if len(shape) != count or (others and any(shape[a] != shapes[0][a] for a in others)):
            raise OnwardError(
                f"Shapes {tuple(shapes[0])} and {tuple(shape)} differ outside the padded axes "
                f"{axes}. Name all the axes that may differ in `dims`."
            )
    return axes
