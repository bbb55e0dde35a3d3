"""The live objects in a scheduler's state: the scheduler that follows a warm-up, or a function.

The script makes these again when it is resumed. So only their own state is saved, and a restore
puts that state into the objects that the live scheduler holds.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from onward import backends

# A stored key. A dict with this key stands for a held object, and has that object's state or None.
_HELD = "onward.held"


@dataclasses.dataclass(frozen=True)
class HeldObjects:
    state_access: Callable[[Any], Any]  # The function of that name in `kinds.py`.
    skips_optimizers: bool  # A scheduler only refers to its optimizer, which is tracked itself.

    def described(self, value: Any) -> Any:
        """`value`, a state, with each live object replaced by what can be stored of it."""
        if type(value) is dict:
            return {key: self.described(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.described, value))
        if access := self.state_access(value):
            if access.kind == "optimizer":
                return {_HELD: None} if self.skips_optimizers else value
            return {_HELD: access.get()}
        if inspect.isroutine(value) or isinstance(value, type):
            return {_HELD: None}
        if callable(value) and not backends.tensors_of(value):
            return {_HELD: self.described(getattr(value, "__dict__", {}))}
        return value

    def restored(self, saved: Any, live: Any) -> Any:
        """The inverse of `described`. The objects are taken from `live`, the current state."""
        if type(saved) is dict and _HELD in saved:
            return self._restored_object(saved[_HELD], live)
        if type(saved) is dict:
            known = live if isinstance(live, dict) else {}
            return {key: self.restored(item, known.get(key)) for key, item in saved.items()}
        if type(saved) in (list, tuple):
            known = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            return type(saved)(self.restored(item, known.get(i)) for i, item in enumerate(saved))
        return saved

    def _restored_object(self, state: Any, live: Any) -> Any:
        access = self.state_access(live)
        if access is None and not callable(live):
            raise ValueError(
                "it held a scheduler or a function that it does not hold now. Give it that "
                "object before `track`"
            )
        if state is not None and access is not None:
            access.put(state)
        elif state:
            vars(live).update(self.restored(state, vars(live)))
        return live
