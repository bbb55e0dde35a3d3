"""Letting a changed learning rate or weight decay override an optimizer's saved state.

A saved learning rate of 0.01 may be what the script asked for, or what a scheduler made of 0.1. So
the checkpoint also holds the "declared" values: those that the optimizer or scheduler had when it
was first tracked. On a resume, only the values that the script declares differently are changed.
"""

import copy
from collections.abc import Callable
from typing import Any

from onward import backends
from onward.checkpoints.kinds import owned_by_rank

KEY = "onward.declared"  # Where the declared values are stored in the object's state.

# By an object's `id`: the object, which keeps that `id` from being reused, and its declared values.
Cache = dict[int, Any]

# A scheduler changes these as it runs. `_rescale_rate` and `_rescale_paddle_rate` handle them.
_SCHEDULED = ("lr", "_last_lr", "position")


def declared(obj: Any, get_state: Callable[[], dict[str, Any]], cache: Cache) -> Any:
    """The hyperparameters that an optimizer or a scheduler had at the first call for it."""
    if id(obj) not in cache:
        values = _plain({key: value for key, value in get_state().items() if key != "state"})
        backend, is_split = backends.owner_of(obj), owned_by_rank(obj) is not None
        # ZeRO's state is that of the optimizer within it, so either can take the other's.
        kind = type(backend.training.inner_optimizers(obj)[0] if backend and is_split else obj)
        cache[id(obj)] = obj, {"class": kind.__name__, **values}
    return cache[id(obj)][1]


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items() if key != "params"}
    if type(value) is list:
        return [_plain(item) for item in value]
    return value.tolist() if backends.tensors_of(value) else copy.deepcopy(value)


def carry_over(state: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Write into a saved `state` the values that the script declares differently `now`.

    Returns:
        A sentence for each change, such as "lr is now 0.2, and was 0.1."
    """
    before = state.pop(KEY)
    if before["class"] != now["class"]:
        raise ValueError(f"it is a {now['class']}, but a {before['class']} was saved")
    changes: list[str] = []
    _merge(state, before, now, changes)
    if changes and state.get("param_groups"):  # `set_lr` will work out its reference rate again.
        state["param_groups"][0].pop("reference_lr", None)
    return list(dict.fromkeys(changes))


def _merge(saved: Any, before: Any, now: Any, changes: list[str]) -> None:
    for key in [key for key in now if key in before and key in saved and before[key] != now[key]]:
        old, new = before[key], now[key]
        if key in _SCHEDULED:
            continue
        if type(new) is dict and type(old) is dict:
            _merge(saved[key], old, new, changes)
        elif type(new) is list and new and type(new[0]) is dict:  # Groups, or inner schedulers.
            for parts in zip(saved[key], old, new, strict=False):
                if all(type(part) is dict for part in parts):
                    _merge(*parts, changes)
        else:
            saved[key] = copy.deepcopy(new)
            changes.append(f"{key} is now {new}, and was {old}.")
    if "lr" in now and "lr" in before and "lr" in saved:
        _rescale_rate(saved, before, now, changes)
    if "position" in now:
        _rescale_paddle_rate(saved, before, now)


def _rescale_rate(saved: Any, before: Any, now: Any, changes: list[str]) -> None:
    """Make a parameter group's current rate follow the rate that its schedule starts from."""
    old, new = (group.get("initial_lr", group["lr"]) for group in (before, now))
    if old != new:
        saved["lr"] = _scaled(saved["lr"], old, new)
        if "base_lr" in saved:
            saved["base_lr"] = new
        changes.append(f"lr is now {new}, and was {old}.")


def _rescale_paddle_rate(saved: Any, before: Any, now: Any) -> None:
    """The same for one of Paddle's schedulers, which holds the current rate itself."""
    position = saved["position"]
    if before["base_lr"] != now["base_lr"]:
        position["last_lr"] = _scaled(position["last_lr"], before["base_lr"], now["base_lr"])
    # After a warm-up, the current rate is that of the inner scheduler, which is already rescaled.
    for name in before.get("inner", {}).keys() & now.get("inner", {}).keys():
        old, new = (each["inner"][name]["base_lr"] for each in (before, now))
        rate = saved["inner"][name]["position"]["last_lr"]
        if old != new and _scaled(position["last_lr"], old, new) == rate:
            position["last_lr"] = rate


def _scaled(rate: Any, old: float, new: float) -> Any:
    """Keep the scheduler's decay: if it had lowered 0.1 to 0.01, a new rate of 0.2 gives 0.02."""
    if backends.tensors_of(rate):
        return rate * (new / old) if old else rate * 0 + new
    return new if rate == old or not old else rate / old * new
