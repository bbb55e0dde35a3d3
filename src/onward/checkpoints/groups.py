"""Parameter groups that an optimizer was given on the way. Its state has only their sizes."""

from collections.abc import Mapping
from typing import Any

from onward import backends
from onward.checkpoints.tracked import members

Groups = list[list[str | None]]  # Each parameter by its name among the tracked models.


def _optimizers(obj: Any) -> list[Any]:
    return [each for each in members(obj, "optimizer") if hasattr(each, "add_param_group")]


def counts_in(obj: Any) -> list[int]:
    return [len(optimizer.param_groups) for optimizer in _optimizers(obj)]


def _parameters(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{name}/{number}/{key}": parameter
        for name, obj in objects.items()
        for number, model in enumerate(members(obj, "model"))
        for key, parameter in backends.owner_of_model(model, "track")
        .training.parameters(model)
        .items()
    }


def groups_of(obj: Any, objects: Mapping[str, Any]) -> list[Groups]:
    names = {id(parameter): name for name, parameter in _parameters(objects).items()}
    return [
        [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]
        for optimizer in _optimizers(obj)
    ]


def add_missing(obj: Any, saved: list[Groups], objects: Mapping[str, Any]) -> None:
    """Their hyperparameters, and any names, come with the optimizer's state."""
    parameters = _parameters(objects)
    for optimizer, groups in zip(_optimizers(obj), saved, strict=False):
        for names in groups[len(optimizer.param_groups) :]:
            found = {name: parameters[name] for name in names if name in parameters}
            named = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group({"params": list(found.items() if named else found.values())})
