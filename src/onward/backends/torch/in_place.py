"""Keeping an optimizer's tensors in their memory when its state is loaded.

`load_state_dict` replaces them. A captured CUDA graph of `optimizer.step()` would go on updating
the old memory, which nothing saves any more.
"""

import collections
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from onward.backends.torch import tensors

Place = tuple[Any, ...]  # The keys that lead to a tensor.


@contextmanager
def memory_kept(optimizers: Sequence[Any]) -> Iterator[None]:
    """After the block, the tensors that the optimizers had are back, with the loaded values."""
    before = dict(_tensors_in(_states(optimizers), ()))
    yield
    if not before:
        return
    states = _states(optimizers)
    loaded = dict(_tensors_in(states, ()))
    weights = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    # A state may begin as a view of its parameter or of the gradient, which must not be written.
    taken = {_storage(x) for p in weights for x in (p, p.grad) if x is not None and _is_plain(x)}
    old_places, new_places, kept = _places(before), _places(loaded), {}
    for place, new in loaded.items():
        old = before.get(place)
        if old is None or id(new) in kept or not _can_hold(old, new) or _storage(old) in taken:
            continue
        # Entries that were saved apart must not come to share memory, nor the reverse.
        if old_places[_address(old)] == new_places[_address(new)]:
            tensors.assign([old], [new])
            kept[id(new)] = old
    _replaced(states, kept)


def _states(optimizers: Sequence[Any]) -> list[Any]:
    """For each optimizer, the dict of each of its parameters, and its groups."""
    states = (getattr(each, "state", None) for each in optimizers)
    moments = [{id(k): v for k, v in x.items()} if isinstance(x, dict) else {} for x in states]
    return [moments, [each.param_groups for each in optimizers]]


def _entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if key != "params"]
    return list(enumerate(value)) if type(value) in (list, tuple) else []


def _tensors_in(value: Any, place: Place) -> Iterator[tuple[Place, Tensor]]:
    if isinstance(value, Tensor) and _is_plain(value):
        yield place, value
    for key, item in _entries(value):
        yield from _tensors_in(item, (*place, key))


def _replaced(value: Any, kept: dict[int, Tensor]) -> Any:
    """`value`, with each tensor whose `id` is in `kept` exchanged. Only tuples are made anew."""
    items = {key: _replaced(item, kept) for key, item in _entries(value)}
    if all(items[key] is item for key, item in _entries(value)):
        return kept.get(id(value), value)
    if type(value) is tuple:
        return tuple(items.values())
    for key, item in items.items():
        value[key] = item
    return value


def _is_plain(x: Tensor) -> bool:
    return tensors.is_dense(x) and not torch.nn.parameter.is_lazy(x) and not x.is_quantized


def _local(x: Tensor) -> Tensor:
    """This rank's shard of a `DTensor`, or else `x`."""
    return getattr(x, "_local_tensor", x)


def _address(x: Tensor) -> int:
    return _local(x).data_ptr() or id(x)


def _storage(x: Tensor) -> int:
    """Where the memory begins that `x` is a view of."""
    return _address(x) - int(_local(x).storage_offset()) * x.element_size()


def _places(found: dict[Place, Tensor]) -> dict[int, set[Place]]:
    places = collections.defaultdict(set)
    for place, x in found.items():
        places[_address(x)].add(place)
    return places


def _can_hold(old: Tensor, new: Tensor) -> bool:
    is_expanded = any(n > 1 and not step for n, step in zip(old.shape, old.stride(), strict=True))
    forms = [(type(x), x.shape, x.dtype, x.device) for x in (old, new)]
    return old is not new and forms[0] == forms[1] and not is_expanded and not old.requires_grad
