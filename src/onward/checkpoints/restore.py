"""Putting saved state back into live objects, in place.

The script holds references to its models, tensors and containers. So wherever it is possible, a
restore writes into the existing object and does not replace it.
"""

import collections
import contextlib
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onward import backends
from onward.backends.protocol import Tensors
from onward.checkpoints import attributes, gradients, hyperparameters, shards
from onward.checkpoints.kinds import (
    StateAccess,
    dicts_of_optimizers,
    identity_of,
    kind_of,
    owned_by_rank,
    state_access,
    weights_of,
)
from onward.checkpoints.stages import Saved
from onward.checkpoints.tree import Inner
from onward.errors import CheckpointError, OnwardError, listed
from onward.object_graph import FROZEN_DICT

logger = logging.getLogger("onward")

_OF_OBJECTS = frozenset((attributes.OBJECT, attributes.SAME, attributes.KEPT))
_ANOTHER_OBJECT = 0  # Stands in for a saved tensor's `id`, which is never 0.


class Restore:
    """One restore of one tracked object. Make it, call `run` once, and drop it."""

    def __init__(
        self,
        obj: Any,
        saved: Saved,
        *,
        is_sharded: bool,
        declared: hyperparameters.Cache,
        shared: Iterable[Any],
    ) -> None:
        """`shared` has what other objects hold too: a tensor's `identity_of`, or a dict's `id`."""
        self.changes: list[str] = []  # The hyperparameters that the script now sets differently.
        self._root, self._saved, self._declared = obj, saved, declared
        # If so, it takes only a part of what the files have, and copies no more than that.
        self._is_sharded = is_sharded or saved.is_rearranged
        self._was_sharded = saved.stages[0][0].is_sharded
        # For the memory of each live tensor, the `id` of the saved tensor that may write to it.
        self._writers: dict[Any, int] = dict.fromkeys(shared, _ANOTHER_OBJECT)
        self._objects: list[Any] = []  # The plain objects, in the order in which they were saved.
        self._filled: set[int] = set()  # Their ids.

    def run(self, name: str, device: Any) -> None:
        """`name` is for messages. New tensors go to `device` if they were saved from a device."""
        root = self._root
        # Models and shards copy their values out of the mapped file. Any other object may keep
        # the tensors that it is given, so it must get copies.
        is_model = kind_of(root) == "model"
        copy = not is_model and not self._is_sharded
        # Whole tensors that are to be sharded stay in the file, since they may not fit the device.
        fit_device = copy or (self._was_sharded and not is_model)
        backend = backends.owner_of(root)
        ops = backend.tensors if backend else backends.current_tensors()
        state = self._saved.state(
            root, kind_of(root), ops, copy=copy, device=device if fit_device else None
        )
        if not state_access(root):
            self._writers |= dict.fromkeys(dicts_of_optimizers(root), _ANOTHER_OBJECT)
            self._reserve(root, state, is_in_object=False)
        if state is None:
            _warn_of_nothing_saved(name)
        elif self._value(root, Inner(state) if state_access(root) else state, name) is not root:
            raise CheckpointError(
                f"`{name}` is {_described(root)}, but the checkpoint has {_described(state)} "
                "under that name. Track each object under the name that it was saved with."
            )

    def _reserve(self, live: Any, saved: Any, *, is_in_object: bool) -> None:
        """Keep the memory of the models and optimizers in a container for their own saved state."""
        if isinstance(saved, Inner):
            if (access := state_access(live)) and access.kind in ("model", "optimizer"):
                self._reserve(access.get(), saved.state, is_in_object=True)
        elif is_in_object and backends.tensors_of(live):
            with contextlib.suppress(TypeError):  # A lazy layer has no memory yet.
                self._writers.setdefault(identity_of(live), id(saved))
        elif isinstance(saved, dict | list | tuple):
            entries = _entries(live)
            for key, item in _entries(saved).items():
                self._reserve(entries.get(key), item, is_in_object=is_in_object)

    def _value(self, live: Any, saved: Any, name: str) -> Any:
        """`live` with the saved content if it can take that content, or else its replacement."""
        if isinstance(saved, shards.ShardedTensor) or (self._is_sharded and shards.is_dense(saved)):
            saved = shards.fitted(saved, live)
        if isinstance(saved, Inner):
            live = _generator_for(saved.state) if live is None else live
            self._object(live, saved.state, name)
            return live
        if type(saved) is dict and not _OF_OBJECTS.isdisjoint(saved):
            return self._plain_object(live, saved, name)
        if (ops := backends.tensors_of(saved)) and backends.tensors_of(live) is ops:
            return self._tensor(live, saved, ops)
        if isinstance(saved, dict):
            return self._dict(live, saved, name)
        if type(saved) is FROZEN_DICT:
            members = dict(live) if type(live) is FROZEN_DICT else None
            return FROZEN_DICT(self._dict(members, dict(saved), name))
        if type(saved) in (list, tuple):
            return self._sequence(live, saved, name)
        if isinstance(saved, collections.deque):
            items = self._sequence([], list(saved), name)
            saved = collections.deque(items, saved.maxlen)
        if isinstance(saved, set | collections.deque) and isinstance(live, type(saved)):
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(saved)
            return live
        return saved

    def _plain_object(self, live: Any, saved: dict[str, Any], name: str) -> Any:
        if attributes.SAME in saved:
            return self._objects[saved[attributes.SAME]]
        if attributes.KEPT in saved:
            return attributes.kept(live, saved[attributes.KEPT], name)
        if attributes.ITEMS in saved:
            items = self._sequence([], saved[attributes.ITEMS], name)
            return attributes.made(saved, items, name)
        # A class may have moved to another module, and the tracked object itself been renamed.
        is_alike = saved[attributes.OBJECT].endswith(f":{type(live).__qualname__}")
        is_alike |= live is self._root and attributes.is_plain_object(live)
        # Objects that were two when they were saved may be one now, as in `[Node()] * 2`.
        live = (
            live
            if is_alike and id(live) not in self._filled
            else attributes.made(saved, None, name)
        )
        self._objects.append(live)
        self._filled.add(id(live))
        values = self._dict(attributes.attributes_of(live), saved[attributes.ATTRIBUTES], name)
        attributes.set_attributes(live, values)
        return live

    def _tensor(self, live: Any, saved: Any, ops: Tensors) -> Any:
        if (tuple(live.shape), ops.dtype(live)) != (tuple(saved.shape), ops.dtype(saved)):
            return saved
        if ops.is_dense(live) != ops.is_dense(saved):
            return saved
        # Two entries may share memory now although they were apart when they were saved, such as
        # a model and `best = model.state_dict()`. A write to one would overwrite the other.
        replaceable = live is not self._root and not _is_parameter(live)
        if replaceable and self._writers.setdefault(identity_of(live), id(saved)) != id(saved):
            return saved
        ops.assign([live], [saved])
        return live

    def _dict(self, live: Any, saved: dict[Any, Any], name: str) -> Any:
        is_own = isinstance(live, dict) and (live is self._root or id(live) not in self._writers)
        target, existing = (live, live) if is_own else (saved, {})
        items = {
            key: self._value(existing.get(key), item, f"{name}.{key}")
            for key, item in saved.items()
        }
        target.clear()
        for key, item in items.items():  # Not `update`, which has another meaning for a Counter.
            target[key] = item
        return target

    def _sequence(self, live: Any, saved: Any, name: str) -> Any:
        existing = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        items = [self._value(existing.get(i), item, f"{name}.{i}") for i, item in enumerate(saved)]
        if not isinstance(live, list) or type(saved) is tuple:
            return type(saved)(items)
        live[:] = items
        return live

    def _object(self, obj: Any, state: Any, name: str) -> None:
        """Load the state of a model, an optimizer or anything else that `state_access` knows."""
        access = state_access(obj)
        if access is None:
            raise CheckpointError(
                f"The checkpoint has the state of an object at `{name}`, but the script has no "
                "such object there. Make that object before `track`."
            )
        if state is None:
            _warn_of_nothing_saved(name)
            return
        if access.kind == "model":
            _check_model_fits(obj, access.get(), state, name)
        # Format 1 has only the plain `state_dict` of a wrapper around an optimizer.
        is_plain = not isinstance(state, dict) or hyperparameters.KEY not in state
        try:
            if access.kind == "optimizer" and not is_plain:
                gradients.put_back(obj, state)
            if access.kind in ("optimizer", "scheduler") and not is_plain:
                declared = hyperparameters.declared(obj, access.get, self._declared)
                changes = hyperparameters.carry_over(state, declared)
                self.changes += (f"`{name}`: {change}" for change in changes)
            access.put(self._resharded(obj, access, state))
        except (ValueError, KeyError, RuntimeError, TypeError, OnwardError) as error:
            raise CheckpointError(f"`{name}` does not fit the checkpoint: {error}") from error

    def _resharded(self, obj: Any, access: StateAccess, state: Any) -> Any:
        """`state`, with each tensor sharded or whole as the live object needs it."""
        if access.kind == "optimizer" and "state" in state:
            if (owned := owned_by_rank(obj)) is not None:
                state["state"] = {n: each for n, each in state["state"].items() if n in owned}
            # A new optimizer has no moments yet. They are sharded as their parameters are.
            like = {"state": dict(enumerate(weights_of(obj)))}
            return shards.all_fitted(state, like, copy=self._is_sharded)
        if self._is_sharded or self._was_sharded:
            return shards.all_fitted(state, access.get(), copy=access.kind != "model")
        return state


def _entries(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _generator_for(state: Any) -> Any:
    """An environment makes its NumPy generator only at its first reset. None for other states."""
    name = state.get("bit_generator") if isinstance(state, dict) else None
    is_known = name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
    return np.random.Generator(getattr(np.random, str(name))()) if is_known else None


def _warn_of_nothing_saved(name: str) -> None:
    logger.warning("The checkpoint has no state for `%s`, which is left as it is.", name)


def _check_model_fits(model: Any, live: Mapping[str, Any], saved: Any, name: str) -> None:
    if not mismatches(live, saved):
        return
    # Only a parameter's shape must match. Each layer decides whether to accept a buffer of another
    # shape, because quantization observers resize theirs.
    parameters = backends.owner_of_model(model, "track").training.parameters(model)
    if problems := "; ".join(mismatches(live, saved, shaped=parameters)):
        raise CheckpointError(f"`{name}` does not fit the checkpoint: {problems}.")


def _is_parameter(tensor: Any) -> bool:
    return bool(getattr(tensor, "requires_grad", False))


def _described(value: Any) -> str:
    if ops := backends.tensors_of(value):
        return f"a {ops.dtype(value)} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def mismatches(
    live: Mapping[str, Any], saved: Any, shaped: Iterable[str] | None = None
) -> list[str]:
    """How the keys and shapes of a model's `live` state differ from the saved ones, for a message.

    If `shaped` is given, only the shapes under those keys are compared.
    """
    if not isinstance(saved, Mapping):
        return [f"the saved state is {_described(saved)}, not the state of a model"]
    reshaped = [
        f"{key}: {shape_of(saved[key])} saved, {shape_of(live[key])} here"
        for key in (live if shaped is None else shaped)
        if key in live and key in saved and shape_of(live[key]) != shape_of(saved[key])
    ]
    problems = {
        "not in the saved weights": [key for key in live if key not in saved],
        "not in the model": [key for key in saved if key not in live],
        "of another shape": reshaped,
    }
    return [f"{problem}: {listed(keys)}" for problem, keys in problems.items() if keys]


def shape_of(value: Any) -> tuple[int, ...] | None:
    """The whole shape of a tensor, sharded or not. None for any other value."""
    is_tensor = backends.tensors_of(value) or isinstance(value, shards.ShardedTensor)
    return tuple(value.shape) if is_tensor else None
