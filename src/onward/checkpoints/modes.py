"""Which layers are in eval mode and which parameters are frozen. No `state_dict` holds either.

A loop may unfreeze a layer at step 100. A resume at step 200 does not run that step again, so the
checkpoint has to hold the modes.
"""

from collections.abc import Iterator
from typing import Any

from onward import backends
from onward.backends.protocol import Training
from onward.checkpoints.kinds import members

# Stored keys.
_EVAL, _FROZEN = "eval", "frozen"
_FIRST, _NOW = "first", "now"  # At the start of the loop, and at the checkpoint.

Names = dict[str, list[str]]  # The layers in eval mode and the frozen parameters, by those keys.


def always_frozen(state: dict[str, Names] | None) -> set[str]:
    """From what `Modes.state` gave: the parameters that were frozen at the start, and still are."""
    return {*state[_FIRST][_FROZEN]} & {*state[_NOW][_FROZEN]} if state else set()


class Modes:
    """The modes of the models in one tracked object. Make it when a loop starts."""

    def __init__(self, obj: Any) -> None:
        self._obj = obj
        self._first = self._now()

    def _models(self) -> Iterator[tuple[str, Any, Training]]:
        """Each model with its names' prefix. Not cached, because a loop may replace a model."""
        for number, model in enumerate(members(self._obj, "model")):
            prefix = f"{number}/" if number else ""
            yield prefix, model, backends.owner_of_model(model, "track").training

    def _now(self) -> Names:
        off: Names = {_EVAL: [], _FROZEN: []}
        for prefix, model, ops in self._models():
            layers, parameters = ops.layers(model).items(), ops.parameters(model).items()
            off[_EVAL] += [prefix + name for name, layer in layers if not layer.training]
            off[_FROZEN] += [prefix + name for name, p in parameters if not ops.is_trainable(p)]
        return off

    def state(self) -> dict[str, Names] | None:
        """What to save. None if everything trains now and did so at the start of the loop."""
        now = self._now()
        is_any_off = any((*self._first.values(), *now.values()))
        return {_FIRST: self._first, _NOW: now} if is_any_off else None

    def restore(self, state: dict[str, Names] | None) -> None:
        """Switch each layer and parameter to its saved mode.

        If the script was edited to start the loop with other modes, such as other frozen
        parameters, those edits override the checkpoint.
        """
        off = {}
        for switch, now in self._now().items():
            first, saved = (state[when][switch] if state else () for when in (_FIRST, _NOW))
            edited = {*first} ^ {*self._first[switch]}
            off[switch] = ({*saved} - edited) | ({*now} & edited)
        for prefix, model, ops in self._models():
            # Parents come first, because switching a layer also switches its children.
            for name, layer in ops.layers(model).items():
                if layer.training == (prefix + name in off[_EVAL]):
                    layer.eval() if layer.training else layer.train()
            for name, parameter in ops.parameters(model).items():
                if (trainable := ops.is_trainable(parameter)) == (prefix + name in off[_FROZEN]):
                    ops.set_trainable(parameter, not trainable)
