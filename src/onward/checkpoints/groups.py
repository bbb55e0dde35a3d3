"""Parameter groups that the script added to an optimizer during a loop.

A resumed script skips the step that called `add_param_group`, and an optimizer's state says only
how many parameters each group has. So the checkpoint also names the parameters of each group.
"""

from collections.abc import Mapping
from typing import Any

from onward import backends
from onward.checkpoints.kinds import members

# One optimizer's groups. Each parameter has a name such as "model/0/head.weight", or None if it is
# in no tracked model.
Groups = list[list[str | None]]


def _optimizers(obj: Any) -> list[Any]:
    return [each for each in members(obj, "optimizer") if hasattr(each, "add_param_group")]


def counts_in(obj: Any) -> list[int]:
    """The number of parameter groups of each optimizer in `obj`."""
    return [len(optimizer.param_groups) for optimizer in _optimizers(obj)]


def _parameters(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of all tracked models, by the names that manifests store."""
    return {
        f"{name}/{number}/{key}": parameter
        for name, obj in objects.items()
        for number, model in enumerate(members(obj, "model"))
        for key, parameter in backends.owner_of_model(model, "track")
        .training.parameters(model)
        .items()
    }


def groups_of(obj: Any, objects: Mapping[str, Any]) -> list[Groups]:
    """The groups of each optimizer in `obj`. `objects` has all tracked objects by name."""
    return [names_in(optimizer, objects) for optimizer in _optimizers(obj)]


def names_in(optimizer: Any, objects: Mapping[str, Any]) -> Groups:
    names = {id(parameter): name for name, parameter in _parameters(objects).items()}
    return [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def add_missing(obj: Any, saved: list[Groups], objects: Mapping[str, Any]) -> None:
    """Add to the optimizers in `obj` the `saved` groups that they do not have yet.

    The groups get their hyperparameters and `param_names` later, from the optimizer's saved state.
    """
    parameters = _parameters(objects)
    for optimizer, groups in zip(_optimizers(obj), saved, strict=False):
        for names in groups[len(optimizer.param_groups) :]:
            found = {name: parameters[name] for name in names if name in parameters}
            named = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group({"params": list(found.items() if named else found.values())})
