"""Taking the state out of a live object, and putting it back in place."""

import collections
import copy
import functools
import json
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.checkpoints import gradients, hyperparameters, shards
from onward.checkpoints.tensor_file import TensorFile, has_shards
from onward.checkpoints.tree import Inner, flatten
from onward.errors import CheckpointError, OnwardError, listed

logger = logging.getLogger("onward")

_LEAVES = (type(None), int, float, str, bool)


class _Access(NamedTuple):
    kind: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]


def _access(obj: Any) -> _Access | None:
    """How to reach the state of an object that has some."""
    if type(obj) in _LEAVES or type(obj) in (dict, list) or backends.tensors_of(obj):
        return None
    if backend := backends.owner_of(obj):
        ops = backend.training
        return _Access(ops.kind(obj) or "", lambda: ops.state(obj), lambda s: ops.load(obj, s))
    if isinstance(obj, np.random.Generator):
        bits = obj.bit_generator
        return _Access("generator", lambda: bits.state, lambda s: setattr(bits, "state", s))
    if isinstance(obj, np.random.RandomState):
        return _Access("generator", obj.get_state, obj.set_state)
    if isinstance(obj, random.Random):
        return _Access("generator", obj.getstate, obj.setstate)
    put = getattr(obj, "load_state_dict", None) or getattr(obj, "set_state_dict", None)
    if hasattr(obj, "state_dict") and put:
        return _Access("object", obj.state_dict, put)
    return None


def kind_of(obj: Any) -> str:
    return access.kind if (access := _access(obj)) else "values"


def members(obj: Any, kind: str) -> Iterator[Any]:
    """The objects of one kind: `obj` itself, or those in its dicts and lists."""
    if kind_of(obj) == kind:
        yield obj
    elif isinstance(obj, dict | list | tuple):
        for item in obj.values() if isinstance(obj, dict) else obj:
            yield from members(item, kind)


def weights_of(holder: Any) -> list[Any]:
    """The parameters of a model or of an optimizer."""
    training: Any = getattr(backends.owner_of(holder), "training", None)
    is_model = training.kind(holder) == "model"
    return list(training.parameters(holder).values() if is_model else training.optimized(holder))


class Tracked:
    """An object whose state is saved, with the hyperparameters that the script gave it."""

    def __init__(self, name: str, obj: Any, declared: dict[int, Any] | None = None) -> None:
        """`declared` is shared by a run's objects, so that tracking one again changes nothing."""
        in_place = (dict, list, set, collections.deque)
        if not (_access(obj) or backends.tensors_of(obj) or isinstance(obj, in_place)):
            raise CheckpointError(
                f"`{name}` is a {type(obj).__name__}, which cannot be restored in place. Put it "
                "in a dict and track that, or give it `state_dict` and `load_state_dict`."
            )
        self.name, self.obj, self.kind = name, obj, kind_of(obj)
        self._declared = {} if declared is None else declared
        self._taken: dict[Any, int] = {}
        self._in_pieces = False

    @functools.cached_property
    def is_sharded(self) -> bool:
        holders = [*members(self.obj, "model"), *members(self.obj, "optimizer")]
        # A new optimizer has no state yet, so its parameters have to tell.
        if any(shards.is_sharded(p) for holder in holders for p in weights_of(holder)):
            return True
        return self.kind != "model" and has_shards(
            json.dumps(self.flat()[0], separators=(",", ":"))
        )

    def flat(self) -> tuple[Any, dict[str, Any]]:
        """The state as `flatten` gives it. Raises if it cannot be stored."""
        return flatten(self.state(), self.name)

    def state(self) -> Any:
        """Refers to the live tensors."""
        try:
            state = self._state(self.obj)
        except RecursionError:
            raise CheckpointError(f"`{self.name}` holds itself, so it cannot be stored.") from None
        return state.state if isinstance(state, Inner) else state

    def _state(self, obj: Any) -> Any:
        if access := _access(obj):
            state = access.get()
            if access.kind in ("optimizer", "scheduler"):
                state = {**state, hyperparameters.KEY: self._declared_for(obj, access)}
            if access.kind == "optimizer":
                state |= gradients.left_in(obj)
            return Inner(state)
        if isinstance(obj, dict):
            states = copy.copy(obj)
            for key, item in obj.items():
                states[key] = self._state(item)
            return states
        return type(obj)(map(self._state, obj)) if type(obj) in (list, tuple) else obj

    def _declared_for(self, obj: Any, access: _Access) -> Any:
        if id(obj) not in self._declared:
            self._declared[id(obj)] = obj, hyperparameters.declared(obj, access.get())
        return self._declared[id(obj)][1]

    def restore(
        self, records: list[TensorFile], device: Any = None, others: Iterable[Any] = ()
    ) -> None:
        """A tensor in a dict or a list is replaced, not written to, if its memory is also that of
        one of the `others` or of another entry: they need not have been one when this was saved.
        """
        self._taken = dict.fromkeys(others, 0)
        # A model copies from the mapped file, and so do shards. Others may keep what they get.
        copied = self.kind != "model" and not self.is_sharded
        backend = backends.owner_of(self.obj)
        ops = backend.tensors if backend else backends.current_tensors()
        state = shards.state_of(records, ops, copy=copied, device=device if copied else None)
        self._in_pieces = records[0].is_sharded
        saved = Inner(state) if _access(self.obj) else state
        if self._restore(self.obj, saved, self.name) is not self.obj:
            raise CheckpointError(
                f"`{self.name}` is {_described(self.obj)}, and the checkpoint has "
                f"{_described(state)} under that name."
            )

    def _restore(self, obj: Any, saved: Any, name: str) -> Any:
        """`obj` with the saved content if it can take it, or else a replacement."""
        if isinstance(saved, shards.ShardedTensor) or (
            self.is_sharded and backends.tensors_of(saved)
        ):
            saved = shards.fitted(saved, obj)
        if isinstance(saved, Inner):
            self._load(obj, saved.state, name)
        elif (ops := backends.tensors_of(saved)) and backends.tensors_of(obj) is ops:
            if (tuple(obj.shape), ops.dtype(obj)) != (tuple(saved.shape), ops.dtype(saved)):
                return saved
            is_plain = obj is not self.obj and not _is_parameter(obj)
            if is_plain and self._taken.setdefault(identity_of(obj), id(saved)) != id(saved):
                return saved
            ops.assign([obj], [saved])
        elif isinstance(saved, dict):
            obj = obj if isinstance(obj, dict) else saved
            items = {
                key: self._restore(None if obj is saved else obj.get(key), item, f"{name}.{key}")
                for key, item in saved.items()
            }
            obj.clear()
            for key, item in items.items():
                obj[key] = item
        elif type(saved) in (list, tuple):
            own = dict(enumerate(obj)) if isinstance(obj, list | tuple) else {}
            listing = [
                self._restore(own.get(i), item, f"{name}.{i}") for i, item in enumerate(saved)
            ]
            if not isinstance(obj, list) or type(saved) is tuple:
                return type(saved)(listing)
            obj[:] = listing
        elif isinstance(saved, set | collections.deque) and isinstance(obj, type(saved)):
            obj.clear()
            (obj.update if isinstance(obj, set) else obj.extend)(saved)
        else:
            return saved
        return obj

    def _load(self, obj: Any, state: Any, name: str) -> None:
        access = _access(obj)
        if access is None:
            raise CheckpointError(
                f"The checkpoint has the state of an object at `{name}`, where there is none now. "
                "Make that object before `track`."
            )
        if access.kind == "model" and mismatches(own := access.get(), state):
            # A buffer of another shape is for the layer to judge: observers resize theirs.
            parameters = backends.owner_of_model(obj, "track").training.parameters(obj)
            if problems := "; ".join(mismatches(own, state, shaped=parameters)):
                raise CheckpointError(f"`{name}` does not fit the checkpoint: {problems}.")
        try:
            if access.kind == "optimizer":
                gradients.put_back(obj, state)
            if access.kind in ("optimizer", "scheduler"):
                for change in hyperparameters.carry_over(state, self._declared_for(obj, access)):
                    logger.info("`%s`: %s", name, change)
            if access.kind == "optimizer" and "state" in state:
                like = {"state": dict(enumerate(weights_of(obj)))}
                state = shards.all_fitted(state, like, copy=self.is_sharded)
            elif self.is_sharded or self._in_pieces:
                state = shards.all_fitted(state, access.get(), copy=access.kind != "model")
            access.put(state)
        except (ValueError, KeyError, RuntimeError, TypeError, OnwardError) as error:
            raise CheckpointError(f"`{name}` does not fit the checkpoint: {error}") from error


def identity_of(tensor: Any) -> Any:
    """Equal for tensors that are the same memory."""
    ops: Any = backends.tensors_of(tensor)
    return ops.identity(shards.own_part(tensor))


def _is_parameter(tensor: Any) -> bool:
    return bool(getattr(tensor, "requires_grad", False))


def _described(value: Any) -> str:
    if ops := backends.tensors_of(value):
        return f"a {ops.dtype(value)} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def mismatches(
    own: Mapping[str, Any], saved: Any, shaped: Iterable[str] | None = None
) -> list[str]:
    """How a model's keys differ from the saved ones, and the shapes of those that are `shaped`."""
    if not isinstance(saved, Mapping):
        return [f"it holds {_described(saved)}, not a model"]
    reshaped = [
        f"{key}: {shape_of(saved[key])} saved, {shape_of(own[key])} here"
        for key in (own if shaped is None else shaped)
        if key in own and key in saved and shape_of(own[key]) != shape_of(saved[key])
    ]
    kinds = {
        "not in the saved weights": [key for key in own if key not in saved],
        "not in the model": [key for key in saved if key not in own],
        "of another shape": reshaped,
    }
    return [f"{kind}: {listed(keys)}" for kind, keys in kinds.items() if keys]


def shape_of(value: Any) -> tuple[int, ...] | None:
    return (
        tuple(value.shape)
        if backends.tensors_of(value) or isinstance(value, shards.ShardedTensor)
        else None
    )
