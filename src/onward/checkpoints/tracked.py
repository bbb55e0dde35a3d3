"""`Tracked`: one object that was given to `run.track`, and the state that is saved for it."""

import collections
import copy
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from onward import backends
from onward.checkpoints import attributes, gradients, hyperparameters, shards
from onward.checkpoints.attributes import NATIVE_ADVICE, is_plain_object
from onward.checkpoints.extras import Extras
from onward.checkpoints.kinds import (
    StateAccess,
    kind_of,
    members,
    owned_by_rank,
    state_access,
    weights_of,
)
from onward.checkpoints.restore import Restore
from onward.checkpoints.stages import Saved
from onward.checkpoints.tensor_file import LONGEST_TREE, TensorFile, as_json, has_shards
from onward.checkpoints.tree import MAX_DEPTH, Flat, Inner, Unreadable, flatten, leaves
from onward.dist import mesh, spread, world
from onward.errors import CheckpointError, OnwardError
from onward.object_graph import FROZEN_DICT, PLAIN

logger = logging.getLogger("onward")

_MUTABLE_CONTAINERS = (dict, list, set, collections.deque)


class Tracked:
    """An object whose state is saved, with the hyperparameters that the script gave it."""

    def __init__(self, name: str, obj: Any, declared: hyperparameters.Cache | None = None) -> None:
        """All objects of a run share one `declared`, which begins as an empty dict.

        An optimizer that is tracked a second time then keeps the hyperparameters that it had the
        first time, even if a scheduler has changed them since.
        """
        has_state = state_access(obj) or backends.tensors_of(obj)
        if not (has_state or isinstance(obj, _MUTABLE_CONTAINERS) or is_plain_object(obj)):
            is_value = type(obj) in PLAIN or isinstance(obj, (tuple, FROZEN_DICT))
            advice = "Put it in a dict, and track that dict." if is_value else NATIVE_ADVICE
            raise CheckpointError(
                f"`{name}` is a {type(obj).__name__}, which cannot be restored in place. {advice}"
            )
        self.name, self.obj, self.kind = name, obj, kind_of(obj)
        self.extras = Extras(name, obj)
        self._declared = {} if declared is None else declared
        self._changes: set[str] = set()  # That were logged. A resume restores several times.

    @functools.cached_property
    def is_sharded(self) -> bool:
        """Whether each rank holds only a part of some tensor in the state."""
        holders = [*members(self.obj, "model"), *members(self.obj, "optimizer")]
        # A new optimizer has no state yet, but its state will be sharded if its parameters are.
        if any(shards.is_sharded(p) for holder in holders for p in weights_of(holder)):
            return True
        return self.kind != "model" and has_shards(as_json(self.storable()[0]))

    @functools.cached_property
    def stage_ranks(self) -> list[int]:
        """The ranks that hold the same stage of the object as this one does. See `stages.py`."""
        current, rank = mesh.current(), world.rank()
        holders = [*members(self.obj, "model"), *members(self.obj, "optimizer")]
        tensors = [p for holder in holders for p in weights_of(holder)]
        if not holders and current.has_peers:
            tensors = list(
                filter(shards.is_sharded, leaves(self._state_of(self.obj, (), False, {})))
            )
        if owned_by_rank(self.obj) is not None:
            return current.along(frozenset().union(*map(spread.axes_of, tensors)), rank)
        return current.along(spread.span_of(tensors) if holders or tensors else current.axes, rank)

    @property
    def is_split(self) -> bool:
        """Whether each rank always writes a file of it. ZeRO's files may also go through rank 0."""
        is_stage = mesh.current().has_peers and len(self.stage_ranks) < world.world_size()
        return self.is_sharded or is_stage

    def flat(self) -> Flat:
        """The state as a JSON tree, and the live tensors that the tree names.

        Raises:
            CheckpointError: If the state cannot be stored.
        """
        refusals: list[str] = []
        flat = self._flat(refusals)
        if refusals:
            raise CheckpointError(refusals[0])
        return flat

    def storable(self) -> Flat:
        """The same, with None in place of whatever cannot be stored."""
        return self._flat([])

    def storable_extras(self) -> Flat:
        """The same for what the `state_dict` leaves out. The tree is None if there is nothing."""
        return self._flattened(self.extras.state(), [])

    def refusal(self) -> str | None:
        """Why some of the state cannot be stored, or None if all can. This reads no tensor."""
        refusals: list[str] = []
        self._flat(refusals, with_gradients=False)
        self._flattened(self.extras.candidates(), refusals)
        return next(iter(refusals), None)

    def _flat(self, refusals: list[str], *, with_gradients: bool = True) -> Flat:
        state = self._state_of(self.obj, (), with_gradients, {})
        return self._flattened(state.state if isinstance(state, Inner) else state, refusals)

    def _flattened(self, state: Any, refusals: list[str]) -> Flat:
        tree, tensors = flatten(state, self.name, refusals)
        if len(as_json(tree)) <= LONGEST_TREE:
            return tree, tensors
        refusals.append(
            f"`{self.name}` has over 50 MB of plain values, too much for a safetensors header. "
            "Keep long lists as arrays or tensors."
        )
        return None, {}

    def _state_of(
        self, obj: Any, ancestors: tuple[int, ...], with_gradients: bool, numbers: dict[int, int]
    ) -> Any:
        """`ancestors` has the `id` of each container and each plain object that `obj` lies in.

        `numbers` numbers the plain objects so far by their `id`, so that each is saved once.
        """
        if type(obj) in PLAIN or backends.tensors_of(obj):
            return obj
        if access := state_access(obj):
            return Inner(self._read(obj, access, with_gradients))
        if id(obj) in numbers:
            return {attributes.SAME: numbers[id(obj)]}
        is_object, in_object = is_plain_object(obj), any(each in numbers for each in ancestors)
        if in_object and ((name := attributes.name_if_kept(obj)) or id(obj) in ancestors):
            return {attributes.KEPT: name}
        if not (is_object or isinstance(obj, dict | list | tuple | collections.deque)):
            return obj
        if id(obj) in ancestors or len(ancestors) > MAX_DEPTH:
            return Unreadable(
                f"holds itself, or is nested more than {MAX_DEPTH} deep, so it cannot be stored. "
                "Remove the cycle."
            )
        if is_object:
            numbers[id(obj)] = len(numbers)
        inside = (*ancestors, id(obj)), with_gradients, numbers
        return _mapped(obj, lambda item: self._state_of(item, *inside))

    def _read(self, obj: Any, access: StateAccess, with_gradients: bool) -> Any:
        try:
            state = access.get()
            if access.kind in ("optimizer", "scheduler"):
                declared = hyperparameters.declared(obj, access.get, self._declared)
                state = {**state, hyperparameters.KEY: declared}
            if access.kind == "optimizer" and with_gradients:
                state |= gradients.left_in(obj)
        except Exception as error:  # The script's own code must not cost the other objects' save.
            cause = (
                error if isinstance(error, OnwardError) else f"Its `state_dict` raised {error!r}."
            )
            return Unreadable(f"cannot be stored. {cause}")
        return state

    def restore(
        self,
        saved: Saved,
        device: Any = None,
        others: Iterable[Any] = (),
        extras: TensorFile | None = None,
    ) -> None:
        """Put the saved state back into the object, in place.

        A tensor in a dict or a list is replaced, not written to, if it shares its memory with
        another entry or another object. The two may have been separate when they were saved.

        Args:
            saved: The object's files.
            device: Where to put new tensors that were on a device when they were saved.
            others: The `identity_of` each tensor that another tracked object holds too, and the
                `id` of each such dict.
            extras: The file of the object's extras, if the checkpoint has one.

        Raises:
            CheckpointError: If the saved state does not fit the object.
        """
        is_part = self.is_sharded or owned_by_rank(self.obj) is not None
        restore = Restore(
            self.obj, saved, is_sharded=is_part, declared=self._declared, shared=others
        )
        saved_extras = self.extras.read(extras, device)
        self.extras.restore_buffers(saved_extras)
        try:
            restore.run(self.name, device)
        except CheckpointError:
            self.extras.undo()
            raise
        self.extras.restore_metrics(saved_extras)
        for change in (each for each in restore.changes if each not in self._changes):
            self._changes.add(change)
            logger.info("%s", change)


def _mapped(obj: Any, state_of: Callable[[Any], Any]) -> Any:
    """A container or a plain object, in a form that can be stored, with its members' states."""
    if isinstance(obj, dict):
        states = copy.copy(obj)  # This keeps the dict's class, and a defaultdict's factory.
        for key, item in obj.items():
            states[key] = state_of(item)
        return states
    if isinstance(obj, collections.deque):
        return collections.deque(map(state_of, obj), obj.maxlen)
    if isinstance(obj, list | tuple) and not hasattr(obj, "_fields"):
        return (list if isinstance(obj, list) else tuple)(map(state_of, obj))
    if isinstance(obj, tuple):
        content: dict[str, Any] = {attributes.ITEMS: list(map(state_of, obj))}
    else:
        content = {attributes.ATTRIBUTES: _mapped(attributes.attributes_of(obj), state_of)}
    return {attributes.OBJECT: attributes.class_name(obj), **content}
