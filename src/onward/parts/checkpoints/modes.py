"""Which layers are in eval mode and which parameters are frozen. No `state_dict` holds either.

A loop may switch them at one step, and a resume after that step does not come by there again.
"""

from typing import Any

from onward import backends
from onward.parts.checkpoints.objects import members

Modes = dict[str, list[str]]  # The names under "eval" and under "frozen".


def _parts(thing: Any) -> dict[str, dict[str, tuple[Any, Any]]]:
    """Each layer and each parameter by its name, with its framework's operations."""
    found: dict[str, dict[str, tuple[Any, Any]]] = {"eval": {}, "frozen": {}}
    for number, model in enumerate(members(thing, "model")):
        ops = backends.owner_of_model(model, "track").training
        for switch, named in (("eval", ops.layers(model)), ("frozen", ops.parameters(model))):
            prefix = f"{number}/" if number else ""
            found[switch].update({prefix + name: (part, ops) for name, part in named.items()})
    return found


def _is_off(switch: str, part: Any, ops: Any) -> bool:
    return not (part.training if switch == "eval" else ops.is_trainable(part))


def modes_of(thing: Any) -> Modes:
    return {
        switch: [name for name, part in named.items() if _is_off(switch, *part)]
        for switch, named in _parts(thing).items()
    }


def switch_to(thing: Any, saved: Modes, first_then: Modes, first_now: Modes) -> None:
    """Take on the `saved` modes, less those that the script now sets up differently."""
    for switch, named in _parts(thing).items():
        off, edited = set(saved[switch]), {*first_then[switch]} ^ {*first_now[switch]}
        wanted = {
            name: _is_off(switch, *part) if name in edited else name in off
            for name, part in named.items()
        }
        for name, (part, ops) in named.items():  # Parents first, since they set their children.
            if _is_off(switch, part, ops) == wanted[name]:
                continue
            if switch == "frozen":
                ops.set_trainable(part, not wanted[name])
            else:
                part.eval() if wanted[name] else part.train()
