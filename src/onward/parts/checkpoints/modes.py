"""Which layers are in eval mode and which parameters are frozen. No `state_dict` holds either.

A loop may switch them at one step, and a resume after that step does not come by there again.
"""

from typing import Any

from onward import backends
from onward.parts.checkpoints.objects import members

Names = dict[str, list[str]]  # Under "eval" and under "frozen".


class Modes:
    """Those of the models in one tracked object, from the start of a loop on."""

    def __init__(self, thing: Any) -> None:
        self._parts: dict[str, dict[str, tuple[Any, Any]]] = {"eval": {}, "frozen": {}}
        for number, model in enumerate(members(thing, "model")):
            ops = backends.owner_of_model(model, "track").training
            prefix = f"{number}/" if number else ""
            for switch, named in (("eval", ops.layers(model)), ("frozen", ops.parameters(model))):
                self._parts[switch].update({prefix + k: (part, ops) for k, part in named.items()})
        self._first = self._now()

    def _now(self) -> Names:
        layers, parameters = self._parts["eval"].items(), self._parts["frozen"].items()
        return {
            "eval": [name for name, (layer, _) in layers if not layer.training],
            "frozen": [name for name, (each, ops) in parameters if not ops.is_trainable(each)],
        }

    def state(self) -> dict[str, Names] | None:
        """None if everything has trained all along."""
        now = self._now()
        is_any_off = any((*self._first.values(), *now.values()))
        return {"first": self._first, "now": now} if is_any_off else None

    def restore(self, state: dict[str, Names] | None) -> None:
        """Less the modes that the script now sets up differently."""
        now = self._now()
        for switch, named in self._parts.items():
            first, saved = (state[when][switch] if state else () for when in ("first", "now"))
            edited = {*first} ^ {*self._first[switch]}
            off = ({*saved} - edited) | ({*now[switch]} & edited)
            for name, (part, ops) in named.items():  # Parents first, since they set their children.
                if switch == "eval" and part.training == (name in off):
                    part.eval() if part.training else part.train()
                elif switch == "frozen" and ops.is_trainable(part) == (name in off):
                    ops.set_trainable(part, name not in off)
