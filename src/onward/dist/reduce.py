"""Sums and means over ranks."""

import builtins
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.errors import OnwardError
from onward.dist import world
from onward.dist.collectives import Exchange

_LARGE = 4096  # Smaller tensors travel with the names. Larger ones are all-reduced afterwards.
_exchange = Exchange()

Name = tuple[Any, ...]


class _Form(NamedTuple):
    """What a tensor's result should look like."""

    framework: str
    dtype: str
    shape: tuple[int, ...]


def mean(x: Any) -> Any:
    """The mean over ranks of a number, a tensor, or a mapping of them. All ranks must call.

    Mappings are matched by name, and a name counts only on the ranks that have it. Sums are taken
    in 64 bits. A tensor's result has no gradient, is on its device, and is float32 unless the
    tensor is float64.
    """
    return _reduce(x, average=True)


def sum(x: Any) -> Any:
    """As `mean`, but the sum. Whole numbers stay whole."""
    return _reduce(x, average=False)


def _reduce(values: Any, average: bool) -> Any:
    own: dict[Name, Any] = {}
    _flatten(values, (), own)
    numbers, forms = _on_host(own)
    large = {n: x for n, x in numbers.items() if type(x) is np.ndarray and x.size >= _LARGE}

    columns: dict[Name, list[Any]] = {}
    all_forms: dict[Name, _Form] = {}
    message = {**numbers, **dict.fromkeys(large)}, forms
    for rank, (their_numbers, their_forms) in enumerate(_exchange(message)):
        for name, value in their_numbers.items():
            columns.setdefault(name, []).append(value)
        for name, theirs in their_forms.items():
            if all_forms.setdefault(name, theirs).shape != theirs.shape:
                raise OnwardError(
                    f"{_called(name)} has shape {theirs.shape} on rank {rank} and "
                    f"{all_forms[name].shape} on an earlier one. Use `dist.gather` for unequal "
                    "shapes."
                )
    if () in columns and len(columns) > 1:
        raise OnwardError("Some ranks gave a mapping and others one value. Give the same kind.")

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
    _make_tensors(results, {n: f for n, f in all_forms.items() if n in forms or n not in own}, own)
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


def _on_host(own: dict[Name, Any]) -> tuple[dict[Name, Any], dict[Name, _Form]]:
    """Each value as a number or a wide array, and the form of those that were tensors."""
    numbers, forms = dict(own), {}
    alike: dict[Any, _Form] = {}  # One object for each form, which is then sent once.
    waiting: dict[Any, list[Name]] = {}
    for name, value in own.items():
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


def _make_tensors(results: dict[Name, Any], forms: dict[Name, _Form], own: dict[Name, Any]) -> None:
    """Single values of one kind are converted, and sent to their device, together."""
    batches: dict[Any, list[Name]] = {}
    for name, form in forms.items():
        like, result = own.get(name), results[name]
        device = None if like is None else backends.tensors_named(form.framework).device(like)
        batches.setdefault((form, device, type(result), form.shape and name), []).append(name)
    for (form, device, *_), names in batches.items():
        found = [results[name] for name in names]
        array = found[0] if form.shape else np.array(found)
        if array.dtype.kind == "f" and form.dtype != "float64":
            array = array.astype(np.float32)
        ops = backends.tensors_named(form.framework)
        # Each result has memory and a version of its own, as the script may change it in place.
        if device is None:
            each = [array] if form.shape else [array[n, ...] for n in range(len(names))]
            results.update(zip(names, map(ops.from_numpy, each), strict=True))
        else:
            moved = ops.move(ops.from_numpy(array), device)
            each = [moved] if form.shape else [ops.cast(x, ops.dtype(x)) for x in moved]
            results.update(zip(names, each, strict=True))
