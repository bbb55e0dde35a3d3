"""Letting a changed learning rate or weight decay hold when an optimizer's state is restored.

A saved state cannot tell a value that the script gave from one that a scheduler made of it. So the
values as the script gave them are saved too, and only those that it now gives differently are put
in.
"""

import copy
from typing import Any

from onward import backends

KEY = "onward.declared"


def declared(obj: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The hyperparameters of an optimizer or a scheduler that has not been restored yet."""
    return {
        "class": type(obj).__name__,
        **_plain({k: v for k, v in state.items() if k != "state"}),
    }


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items() if key != "params"}
    if type(value) is list:
        return [_plain(item) for item in value]
    return value.tolist() if backends.tensors_of(value) else copy.deepcopy(value)


def carry_over(state: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Edit a saved `state` to have what is declared differently `now`, and say what that was."""
    before = state.pop(KEY)
    if before["class"] != now["class"]:
        raise ValueError(f"it is a {now['class']}, and a {before['class']} was saved")
    changes: list[str] = []
    _merge(state, before, now, changes)
    if changes and state.get("param_groups"):  # `set_lr` works it out again.
        state["param_groups"][0].pop("reference_lr", None)
    return list(dict.fromkeys(changes))


def _merge(saved: Any, before: Any, now: Any, changes: list[str]) -> None:
    for key in [key for key in now if key in before and key in saved and before[key] != now[key]]:
        old, new = before[key], now[key]
        if key in ("lr", "_last_lr", "position"):
            continue  # A scheduler has moved these. They follow their base, below.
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
        old, new = (group.get("initial_lr", group["lr"]) for group in (before, now))
        if old != new:
            saved["lr"] = _scaled(saved["lr"], old, new)
            if "base_lr" in saved:
                saved["base_lr"] = new
            changes.append(f"lr is now {new}, and was {old}.")
    if "position" in now and before["base_lr"] != now["base_lr"]:  # One of Paddle's schedulers.
        position = saved["position"]
        position["last_lr"] = _scaled(position["last_lr"], before["base_lr"], now["base_lr"])


def _scaled(rate: Any, old: float, new: float) -> Any:
    """Whatever a scheduler made of the old rate, made of the new one."""
    if backends.tensors_of(rate):
        return rate * (new / old) if old else rate * 0 + new
    return new if rate == old or not old else rate / old * new
