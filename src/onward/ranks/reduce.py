"""Sums and means over ranks."""

import builtins
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.ground.errors import OnwardError
from onward.ranks import world
from onward.ranks.exchange import Exchange

_LARGE = 4096  # Smaller tensors travel with the names. Larger ones are all-reduced afterwards.
_exchange = Exchange()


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
    own: dict[tuple[Any, ...], Any] = {}
    _flatten(values, (), own)
    numbers, forms, large = {}, {}, {}
    for name, value in own.items():
        if type(value) not in (float, int, bool):
            value, form = _widened(value, name)
            if form is not None:
                forms[name] = tuple(form)
            if isinstance(value, np.ndarray) and value.size >= _LARGE:
                large[name], value = value, None
        numbers[name] = value

    columns: dict[tuple[Any, ...], list[Any]] = {}
    all_forms: dict[tuple[Any, ...], Any] = {}
    for rank, (their_numbers, their_forms) in enumerate(_exchange((numbers, forms))):
        for name, value in their_numbers.items():
            columns.setdefault(name, []).append(value)
        for name, theirs in their_forms.items():
            if all_forms.setdefault(name, theirs)[2] != theirs[2]:
                raise OnwardError(
                    f"{_called(name)} has shape {theirs[2]} on rank {rank} and "
                    f"{all_forms[name][2]} on an earlier one. Use `dist.gather` for unequal shapes."
                )
    if () in columns and len(columns) > 1:
        raise OnwardError("Some ranks gave a mapping and others one value. Give the same kind.")

    results: dict[Any, Any] = {}
    for name, column in columns.items():
        form = _Form(*all_forms[name]) if name in all_forms else None
        if form is not None and column[0] is None:
            total = large[name] if name in large else np.zeros(form.shape, _wide(form.dtype))
            if world.is_distributed():
                world.group().all_reduce(total.reshape(-1))
        else:
            total = builtins.sum(column[1:], column[0] + 0)
        result = total / len(column) if average else total
        if form is not None and (name in forms or name not in own):
            result = _tensor(result, form, own.get(name))
        if not name:
            return result
        holder = results
        for key in name[:-1]:
            holder = holder.setdefault(key, {})
        holder[name[-1]] = result
    return results


def _flatten(values: Any, name: tuple[Any, ...], into: dict[tuple[Any, ...], Any]) -> None:
    if type(values) is not float and isinstance(values, Mapping):
        for key, value in values.items():
            _flatten(value, (*name, key), into)
    else:
        into[name] = values


def _called(name: tuple[Any, ...]) -> str:
    return f"`{'.'.join(map(str, name))}`" if name else "The value"


def _wide(dtype: str) -> str:
    return "float64" if "float" in dtype else "complex128" if "complex" in dtype else "int64"


def _widened(value: Any, name: tuple[Any, ...]) -> tuple[Any, _Form | None]:
    if isinstance(value, np.number | np.bool_):
        return value.item(), None
    ops = backends.tensors_of(value)
    if ops is None:
        raise OnwardError(
            f"{_called(name)} is a {type(value).__name__}. `dist.mean` and `dist.sum` take "
            "numbers, tensors and mappings of them; `dist.gather` takes anything."
        )
    form = _Form(ops.NAME, ops.dtype(value), tuple(value.shape))
    if not form.shape:
        return value.item(), form
    host = backends.arrays.from_numpy(ops.to_numpy(value), form.dtype)
    return np.array(host, _wide(form.dtype), order="C"), form


def _tensor(result: Any, form: _Form, like: Any) -> Any:
    array = np.asarray(result)
    if array.dtype.kind == "f" and form.dtype != "float64":
        array = array.astype(np.float32)
    ops = backends.tensors_named(form.framework)
    device = None if like is None else ops.device(like)
    return ops.from_numpy(array) if device is None else ops.move(ops.from_numpy(array), device)
