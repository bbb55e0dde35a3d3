"""Which layers are in eval mode and which parameters are frozen. No `state_dict` holds either.

A loop may switch them at one step, and a resume after that step does not come by there again.
"""

from collections.abc import Iterator
from typing import Any

from onward import backends
from onward.backends.protocol import Training
from onward.checkpoints.tracked import members

Names = dict[str, list[str]]  # Under "eval" and under "frozen".


class Modes:
    """Those of the models in one tracked object, from the start of a loop on."""

    def __init__(self, obj: Any) -> None:
        self._thing = obj
        self._first = self._now()

    def _models(self) -> Iterator[tuple[str, Any, Training]]:
        """Looked up each time, since a loop may replace a part."""
        for number, model in enumerate(members(self._thing, "model")):
            prefix = f"{number}/" if number else ""
            yield prefix, model, backends.owner_of_model(model, "track").training

    def _now(self) -> Names:
        off: Names = {"eval": [], "frozen": []}
        for prefix, model, ops in self._models():
            layers, parameters = ops.layers(model).items(), ops.parameters(model).items()
            off["eval"] += [prefix + name for name, layer in layers if not layer.training]
            off["frozen"] += [prefix + name for name, p in parameters if not ops.is_trainable(p)]
        return off

    def state(self) -> dict[str, Names] | None:
        """None if everything has trained all along."""
        now = self._now()
        is_any_off = any((*self._first.values(), *now.values()))
        return {"first": self._first, "now": now} if is_any_off else None

    def restore(self, state: dict[str, Names] | None) -> None:
        """Less the modes that the script now sets up differently."""
        off = {}
        for switch, now in self._now().items():
            first, saved = (state[when][switch] if state else () for when in ("first", "now"))
            edited = {*first} ^ {*self._first[switch]}
            off[switch] = ({*saved} - edited) | ({*now} & edited)
        for prefix, model, ops in self._models():
            for name, layer in ops.layers(model).items():  # A parent also sets its children.
                if layer.training == (prefix + name in off["eval"]):
                    layer.eval() if layer.training else layer.train()
            for name, parameter in ops.parameters(model).items():
                if (trainable := ops.is_trainable(parameter)) == (prefix + name in off["frozen"]):
                    ops.set_trainable(parameter, not trainable)
