"""The state of torch's optimizers: plain ones, wrappers, and those that are split over ranks."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onward.backends.torch import in_place

# A stored key in "state". It holds a wrapper's `state_dict` if that does not have torch's layout.
_WRAPPER = "onward.wrapper"


def is_wrapper(obj: Any) -> bool:
    """Whether an object of another class stands in for an optimizer, as Lookahead does."""
    try:
        return (
            isinstance(groups := getattr(obj, "param_groups", None), list)
            and any(isinstance(p, Tensor) for group in groups for p in group["params"])
            and callable(obj.state_dict)
            and callable(obj.load_state_dict)
        )
    except Exception:  # `obj` may be anything, with a `__getattr__` that raises anything.
        return False


def inner(optimizer: Any) -> list[Any]:
    found = [optimizer]
    for holder in found:  # The list grows meanwhile.
        for value in list(getattr(holder, "__dict__", {}).values()):
            is_new = all(value is not known for known in found)
            if is_new and (isinstance(value, Optimizer) or is_wrapper(value)):
                found.append(value)
    return found[1:]


def parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_split(optimizer: Any) -> bool:
    """Whether it is like `ZeroRedundancyOptimizer`, whose `optim` has this rank's moments."""
    local = getattr(optimizer, "optim", None)
    return isinstance(local, Optimizer) and hasattr(optimizer, "consolidate_state_dict")


def owned(split: Any) -> list[int]:
    """The numbers of the parameters whose moments this rank has."""
    numbers = {id(parameter): number for number, parameter in enumerate(parameters(split))}
    return [numbers[id(parameter)] for parameter in parameters(split.optim)]


def _has_torchs_layout(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() == {"state", "param_groups"}


def _numbered_groups(optimizer: Any) -> list[dict[str, Any]]:
    numbers = itertools.count()
    return [
        {**group, "params": [next(numbers) for _ in group["params"]]}
        for group in optimizer.param_groups
    ]


def state(optimizer: Any) -> dict[Any, Any]:
    if is_split(optimizer):  # Its own `state_dict` needs all ranks' moments on one rank.
        local = optimizer.optim.state
        moments = {n: local[p] for n, p in enumerate(parameters(optimizer)) if p in local}
        return {"state": moments, "param_groups": _numbered_groups(optimizer)}
    content = optimizer.state_dict()
    if isinstance(optimizer, Optimizer) or _has_torchs_layout(content):
        return dict(content)
    return {"state": {_WRAPPER: content}, "param_groups": _numbered_groups(optimizer)}


def load(optimizer: Any, state: dict[Any, Any]) -> None:
    if is_split(optimizer):
        _load_split(optimizer, state)
        return
    holders = [each for each in (optimizer, *inner(optimizer)) if hasattr(each, "param_groups")]
    with in_place.memory_kept(holders):
        _load_whole(optimizer, holders, state)


def _load_whole(optimizer: Any, holders: list[Any], state: dict[Any, Any]) -> None:
    held = [list(holder.param_groups) for holder in holders]
    is_nested = _has_torchs_layout(state) and _WRAPPER in state["state"]
    optimizer.load_state_dict(state["state"][_WRAPPER] if is_nested else state)
    for holder, groups in zip(holders, held, strict=True):
        _keep_groups(holder, groups)
    if is_nested:  # The outer copy of the groups has the values that the script has changed.
        _set_groups(optimizer, state["param_groups"])
    elif isinstance(optimizer, Optimizer):
        _keep_formats(optimizer, state)
    elif _has_torchs_layout(state) and isinstance(holders[-1], Optimizer):
        _keep_formats(holders[-1], state)


def _load_split(optimizer: Any, state: dict[Any, Any]) -> None:
    _set_groups(optimizer, state["param_groups"])
    moments = {i: state["state"][n] for i, n in enumerate(owned(optimizer)) if n in state["state"]}
    pairs = zip(_numbered_groups(optimizer.optim), state["param_groups"], strict=True)
    groups = [{**local, **saved, "params": local["params"]} for local, saved in pairs]
    load(optimizer.optim, {"state": moments, "param_groups": groups})


def _set_groups(optimizer: Any, saved: list[dict[str, Any]]) -> None:
    """Give the optimizer's groups the saved hyperparameters."""
    now, then = ([len(g["params"]) for g in groups] for groups in (optimizer.param_groups, saved))
    if now != then:
        raise ValueError(f"its groups have {now} parameters, and {then} were saved")
    for group, values in zip(optimizer.param_groups, saved, strict=True):
        _overwrite(group, {**values, "params": group["params"]})


def _keep_groups(optimizer: torch.optim.Optimizer, held: list[dict[str, Any]]) -> None:
    """Put the loaded values into the `held` groups, which the optimizer had before loading.

    Loading makes new dicts, but the script may still refer to an old group, or to its `lr` tensor.
    """
    for number, (old, new) in enumerate(zip(held, optimizer.param_groups, strict=False)):
        _overwrite(old, dict(new))
        optimizer.param_groups[number] = old


def _overwrite(group: dict[str, Any], values: dict[str, Any]) -> None:
    if isinstance(group.get("lr"), Tensor) and isinstance(values.get("lr"), Tensor):
        values["lr"] = group["lr"].fill_(values["lr"].item())
    group.clear()
    group.update(values)


def _keep_formats(optimizer: torch.optim.Optimizer, state: dict[Any, Any]) -> None:
    """Give each loaded moment its saved type, and its parameter's memory layout.

    torch rounds moments to their parameter's type when it loads them, and a stored tensor has lost
    a layout such as `channels_last`.
    """
    numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
    for number, parameter in zip(numbers, parameters(optimizer), strict=False):
        for name, saved in state["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if not isinstance(saved, Tensor) or not isinstance(loaded, Tensor):
                continue
            if saved.layout != torch.strided or parameter.layout != torch.strided:
                continue
            strided = saved.shape == parameter.shape and not parameter.is_contiguous()
            if strided or loaded.dtype != saved.dtype:
                like = parameter if strided else loaded
                optimizer.state[parameter][name] = torch.empty_like(like, dtype=saved.dtype).copy_(
                    saved
                )
