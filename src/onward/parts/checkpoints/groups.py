"""Parameter groups that an optimizer was given on the way. Its state has only their sizes."""

from collections.abc import Mapping
from typing import Any

from onward import backends
from onward.parts.checkpoints.objects import members

Groups = list[list[str | None]]  # Each parameter by its name among the tracked models.


def count_in(thing: Any) -> int:
    return len(thing.param_groups) if hasattr(thing, "add_param_group") else 0


def _parameters(things: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{name}/{number}/{key}": parameter
        for name, thing in things.items()
        for number, model in enumerate(members(thing, "model"))
        for key, parameter in backends.owner_of_model(model, "track")
        .training.parameters(model)
        .items()
    }


def groups_of(optimizer: Any, things: Mapping[str, Any]) -> Groups:
    names = {id(parameter): name for name, parameter in _parameters(things).items()}
    return [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def add_missing(optimizer: Any, saved: Groups, things: Mapping[str, Any]) -> None:
    """Their hyperparameters come with the optimizer's state."""
    parameters = _parameters(things)
    for names in saved[count_in(optimizer) :]:
        found = [parameters[name] for name in names if name in parameters]
        optimizer.add_param_group({"params": found})
