"""Sums and means over ranks."""

import builtins
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.dist import world
from onward.dist.collectives import Exchange
from onward.errors import OnwardError

# A tensor with fewer values than this is gathered together with the names. A larger one gets an
# all-reduce of its own afterwards.
_LARGE = 4096
_exchange = Exchange()  # A process has one group, and the slot's size must agree across its ranks.

Name = tuple[Any, ...]  # The keys that lead to a value in nested mappings. Empty for a bare value.


class _Form(NamedTuple):
    """What is needed to turn a tensor's sum or mean back into a tensor."""

    framework: str
    dtype: str
    shape: tuple[int, ...]


def mean(x: Any) -> Any:
    """The mean over all ranks of a number, a tensor, or a mapping of them. All ranks must call.

    The values are added in 64 bits. Mappings are matched by name, and a name is averaged over only
    the ranks that have it.

    Args:
        x: A number, a tensor or an array, or a mapping of those, which may be nested.

    Returns:
        The mean, in the structure of `x`. The mean of a tensor has no gradient, is on that tensor's
        device, and is float32 unless the tensor is float64.

    Raises:
        OnwardError: If a tensor's shape differs between the ranks, if only some ranks give a
            mapping, or if `x` holds something other than numbers and tensors.

    Examples:
        >>> mean({"loss": 0.5, "top": {1: 0.25, 5: 1}})  # With one rank.
        {'loss': 0.5, 'top': {1: 0.25, 5: 1.0}}
    """
    return _reduce(x, average=True)


def sum(x: Any) -> Any:
    """The sum over all ranks of a number, a tensor, or a mapping of them. All ranks must call.

    The values are added in 64 bits. Mappings are matched by name, and a rank may lack a name.

    Args:
        x: A number, a tensor or an array, or a mapping of those, which may be nested.

    Returns:
        The sum, in the structure of `x`. The sum of a tensor has no gradient and is on that
        tensor's device. Whole numbers stay whole, float64 stays float64, and tensors of any other
        float type give float32.

    Raises:
        OnwardError: If a tensor's shape differs between the ranks, if only some ranks give a
            mapping, or if `x` holds something other than numbers and tensors.

    Examples:
        >>> sum({"correct": 45, "seen": 50})  # With one rank.
        {'correct': 45, 'seen': 50}
    """
    return _reduce(x, average=False)


def _reduce(values: Any, average: bool) -> Any:
    local: dict[Name, Any] = {}
    _flatten(values, (), local)
    numbers, forms = _on_host(local)
    large = {n: x for n, x in numbers.items() if type(x) is np.ndarray and x.size >= _LARGE}

    columns: dict[Name, list[Any]] = {}  # Each rank's value, or None for a large tensor.
    all_forms: dict[Name, _Form] = {}
    message = {**numbers, **dict.fromkeys(large)}, forms
    for rank, (rank_numbers, rank_forms) in enumerate(_exchange(message)):
        for name, value in rank_numbers.items():
            columns.setdefault(name, []).append(value)
        for name, form in rank_forms.items():
            if all_forms.setdefault(name, form).shape != form.shape:
                raise OnwardError(
                    f"{_called(name)} has shape {form.shape} on rank {rank} and "
                    f"{all_forms[name].shape} on a lower rank. Use `dist.gather` for tensors of "
                    "unequal shapes."
                )
    if () in columns and len(columns) > 1:
        raise OnwardError(
            "Some ranks gave `dist.mean` or `dist.sum` a mapping, and others a single value. "
            "Give a mapping on all ranks or on none."
        )

    results = {}
    for name, column in columns.items():
        if column[0] is None:
            form = all_forms[name]
            total = large[name] if name in large else np.zeros(form.shape, _wide(form.dtype))
            if world.is_distributed():
                world.group().all_reduce(total.reshape(-1))
        else:
            total = builtins.sum(column[1:], column[0] + 0)
        results[name] = total / len(column) if average else total
    _make_tensors(
        results, {n: f for n, f in all_forms.items() if n in forms or n not in local}, local
    )
    return _nested(results)


def _nested(flat: dict[Name, Any]) -> Any:
    whole: dict[Any, Any] = {}
    for name, value in flat.items():
        if not name:
            return value
        holder = whole
        for key in name[:-1]:
            holder = holder.setdefault(key, {})
        holder[name[-1]] = value
    return whole


def _flatten(values: Any, name: Name, into: dict[Name, Any]) -> None:
    if type(values) is not float and isinstance(values, Mapping):
        for key, value in values.items():
            _flatten(value, (*name, key), into)
    else:
        into[name] = values


def _called(name: Name) -> str:
    return f"`{'.'.join(map(str, name))}`" if name else "The value"


def _wide(dtype: str) -> str:
    return "float64" if "float" in dtype else "complex128" if "complex" in dtype else "int64"


def _on_host(local: dict[Name, Any]) -> tuple[dict[Name, Any], dict[Name, _Form]]:
    """Each value as a number or a 64-bit array, and the form of each value that was a tensor."""
    numbers, forms = dict(local), {}
    alike: dict[Any, _Form] = {}  # Equal forms share one object, which pickle sends only once.
    waiting: dict[Any, list[Name]] = {}  # Scalars on a device, to be read with a single wait.
    for name, value in local.items():
        if (ops := backends.tensors_of(value)) is None:
            if not isinstance(value, float | int | np.number | np.bool_):
                raise OnwardError(
                    f"{_called(name)} is a {type(value).__name__}. `dist.mean` and `dist.sum` take "
                    "numbers, tensors and mappings of them; `dist.gather` takes anything."
                )
            numbers[name] = value.item() if isinstance(value, np.generic) else value
            continue
        if (key := (ops, value.dtype, *value.shape)) not in alike:
            alike[key] = _Form(ops.NAME, ops.dtype(value), tuple(value.shape))
        form = forms[name] = alike[key]
        if form.shape:
            host = backends.arrays.from_numpy(ops.to_numpy(value), form.dtype)
            numbers[name] = np.array(host, _wide(form.dtype), order="C")
        else:
            numbers[name] = held = ops.scalar(value)
            if type(held) not in (float, int, bool, complex):
                waiting.setdefault(ops, []).append(name)
    for ops, names in waiting.items():
        numbers.update(zip(names, ops.numbers([numbers[name] for name in names]), strict=True))
    return numbers, forms


def _make_tensors(
    results: dict[Name, Any], forms: dict[Name, _Form], local: dict[Name, Any]
) -> None:
    """Turn the `results` that have a form back into tensors, in place.

    Scalars of the same type and device are converted and moved together, in one copy.
    """
    batches: dict[Any, list[Name]] = {}
    for name, form in forms.items():
        like, result = local.get(name), results[name]
        device = None if like is None else backends.tensors_named(form.framework).device(like)
        batches.setdefault((form, device, type(result), form.shape and name), []).append(name)
    for (form, device, *_), names in batches.items():
        found = [results[name] for name in names]
        array = found[0] if form.shape else np.array(found)
        if array.dtype.kind == "f" and form.dtype != "float64":
            array = array.astype(np.float32)
        ops = backends.tensors_named(form.framework)
        # Each result gets separate memory and a separate autograd version counter, because the
        # script may change one of them in place.
        if device is None:
            each = [array] if form.shape else [array[n, ...] for n in range(len(names))]
            results.update(zip(names, map(ops.from_numpy, each), strict=True))
        else:
            moved = ops.move(ops.from_numpy(array), device)
            each = [moved] if form.shape else [ops.cast(x, ops.dtype(x)) for x in moved]
            results.update(zip(names, each, strict=True))
