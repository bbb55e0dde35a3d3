"""Setting the learning rates of torch's parameter groups, which keep their ratios.

What the ratios follow from is kept in the groups. They then survive a rate of 0, and they are saved
with the optimizer:

- `base_lr` is the rate that a group had at first.
- `base_scale`, in a group with timm's `lr_scale`, is the factor by which `base_lr` is already
  scaled. A group that was saved without this key goes on ignoring its `lr_scale`.
- `reference_lr`, in the first group, is the base rate of the groups that get the rate as given.
"""

import math
from typing import Any

from torch import Tensor

from onward.errors import OnwardError

Group = dict[str, Any]


def set_lr(groups: list[Group], defaults: dict[str, Any], lr: float) -> None:
    if "reference_lr" not in groups[0] or any("base_lr" not in group for group in groups):
        _note_ratios(groups, defaults)
    reference = groups[0]["reference_lr"]
    for group in groups:
        base = _unscaled(group, reference)
        rate = lr if base == reference or not reference else lr * (base / reference)
        if "base_scale" in group:
            rate *= group.get("lr_scale", 1.0)
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def _note_ratios(groups: list[Group], defaults: dict[str, Any]) -> None:
    """Add the keys that the groups lack. For a rate that is a tensor, this waits for its device."""
    default = float(defaults.get("lr", 0))
    new = [group for group in groups if "base_lr" not in group]
    for group in new:
        group["base_lr"] = float(group["initial_lr" if "initial_lr" in group else "lr"])
    for group in new:
        if "lr_scale" in group:
            group["base_scale"] = _scale_in_base(group, groups, default)
    if "reference_lr" not in groups[0]:  # Once, since a rate that is a tensor is changed in place.
        bases = [_unscaled(group, default) for group in groups]
        if "lr" in defaults and not default and default in bases and any(bases):
            raise OnwardError(
                f"The optimizer was made with a rate of 0, and its groups have {bases}, so they "
                "have no ratios to keep. Make it with the schedule's peak rate."
            )
        first = next(filter(None, bases), 0)
        if any("base_scale" in group for group in groups):  # Prefer a rate that was not divided.
            plain = (group["base_lr"] for group in groups if "base_scale" not in group)
            first = next((base for base in plain if _is_close(base, first)), first)
        groups[0]["reference_lr"] = default if default and default in bases else first


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)  # A rate that is a tensor has only float32's digits.


def _scale_in_base(group: Group, groups: list[Group], default: float) -> float:
    """The group's `lr_scale` if the script has multiplied its rate by that itself, or else 1.

    It has if the rate divided by the scale is the default rate, or is what another group's rate is
    when divided by a different scale.
    """
    scale = float(group["lr_scale"])
    others = [
        other["base_lr"] / other_scale
        for other in groups
        if (other_scale := other.get("lr_scale", 1.0)) not in (0, scale)
    ]
    if not scale:
        return 1.0
    unscaled = group["base_lr"] / scale
    return scale if any(_is_close(unscaled, rate) for rate in (default, *others)) else 1.0


def _unscaled(group: Group, usual: float) -> float:
    """The base rate without its scale. It is exactly `usual` if only rounding parts the two."""
    if "base_scale" not in group:
        return float(group["base_lr"])
    base = float(group["base_lr"] / group["base_scale"])
    return usual if _is_close(base, usual) else base
