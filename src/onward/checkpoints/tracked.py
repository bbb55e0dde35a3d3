"""`Tracked`: one object that was given to `run.track`, and the state that is saved for it."""

import collections
import copy
import functools
import json
from collections.abc import Iterable
from typing import Any

from onward import backends
from onward.checkpoints import gradients, hyperparameters, shards
from onward.checkpoints.kinds import kind_of, members, state_access, weights_of
from onward.checkpoints.restore import Restore
from onward.checkpoints.tensor_file import TensorFile, has_shards
from onward.checkpoints.tree import Inner, flatten
from onward.errors import CheckpointError

_MUTABLE_CONTAINERS = (dict, list, set, collections.deque)


class Tracked:
    """An object whose state is saved, with the hyperparameters that the script gave it."""

    def __init__(self, name: str, obj: Any, declared: hyperparameters.Cache | None = None) -> None:
        """All objects of a run share one `declared`, which begins as an empty dict.

        An optimizer that is tracked a second time then keeps the hyperparameters that it had the
        first time, even if a scheduler has changed them since.
        """
        has_state = state_access(obj) or backends.tensors_of(obj)
        if not (has_state or isinstance(obj, _MUTABLE_CONTAINERS)):
            raise CheckpointError(
                f"`{name}` is a {type(obj).__name__}, which cannot be restored in place. Put it "
                "in a dict and track that dict, or give it `state_dict` and `load_state_dict`."
            )
        self.name, self.obj, self.kind = name, obj, kind_of(obj)
        self._declared = {} if declared is None else declared

    @functools.cached_property
    def is_sharded(self) -> bool:
        """Whether each rank holds only a part of some tensor in the state."""
        holders = [*members(self.obj, "model"), *members(self.obj, "optimizer")]
        # A new optimizer has no state yet, but its state will be sharded if its parameters are.
        if any(shards.is_sharded(p) for holder in holders for p in weights_of(holder)):
            return True
        return self.kind != "model" and has_shards(
            json.dumps(self.flat()[0], separators=(",", ":"))
        )

    def flat(self) -> tuple[Any, dict[str, Any]]:
        """The state as a JSON tree, and the live tensors that the tree names.

        Raises:
            CheckpointError: If the state cannot be stored.
        """
        try:
            state = self._state_of(self.obj)
        except RecursionError:
            raise CheckpointError(
                f"`{self.name}` holds itself, so it cannot be stored. Remove the cycle."
            ) from None
        return flatten(state.state if isinstance(state, Inner) else state, self.name)

    def _state_of(self, obj: Any) -> Any:
        if access := state_access(obj):
            state = access.get()
            if access.kind in ("optimizer", "scheduler"):
                declared = hyperparameters.declared(obj, access.get, self._declared)
                state = {**state, hyperparameters.KEY: declared}
            if access.kind == "optimizer":
                state |= gradients.left_in(obj)
            return Inner(state)
        if isinstance(obj, dict):
            states = copy.copy(obj)  # This keeps the dict's class, and a defaultdict's factory.
            for key, item in obj.items():
                states[key] = self._state_of(item)
            return states
        return type(obj)(map(self._state_of, obj)) if type(obj) in (list, tuple) else obj

    def restore(
        self, records: list[TensorFile], device: Any = None, others: Iterable[Any] = ()
    ) -> None:
        """Put the saved state back into the object, in place.

        A tensor in a dict or a list is replaced, not written to, if it shares its memory with
        another entry or another object. The two may have been separate when they were saved.

        Args:
            records: The object's file, followed by the other ranks' files if it is sharded.
            device: Where to put new tensors that were on a device when they were saved.
            others: The `identity_of` each tensor that another tracked object holds too.

        Raises:
            CheckpointError: If the saved state does not fit the object.
        """
        Restore(
            self.obj, records, is_sharded=self.is_sharded, declared=self._declared, shared=others
        ).run(self.name, device)
