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
from onward.ground.errors import CheckpointError, OnwardError, listed
from onward.parts.checkpoints import gradients, hyperparameters, shards
from onward.parts.checkpoints.record import Record, has_shards
from onward.parts.checkpoints.tree import Inner, flatten

logger = logging.getLogger("onward")

_LEAVES = (type(None), int, float, str, bool)


class _Access(NamedTuple):
    kind: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]


def _access(thing: Any) -> _Access | None:
    """How to reach the state of an object that has some."""
    if type(thing) in _LEAVES or type(thing) in (dict, list) or backends.tensors_of(thing):
        return None
    if backend := backends.owner_of(thing):
        ops = backend.training
        return _Access(
            ops.kind(thing) or "", lambda: ops.state(thing), lambda s: ops.load(thing, s)
        )
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return _Access("generator", lambda: bits.state, lambda s: setattr(bits, "state", s))
    if isinstance(thing, np.random.RandomState):
        return _Access("generator", thing.get_state, thing.set_state)
    if isinstance(thing, random.Random):
        return _Access("generator", thing.getstate, thing.setstate)
    put = getattr(thing, "load_state_dict", None) or getattr(thing, "set_state_dict", None)
    if hasattr(thing, "state_dict") and put:
        return _Access("object", thing.state_dict, put)
    return None


def kind_of(thing: Any) -> str:
    return access.kind if (access := _access(thing)) else "values"


def members(thing: Any, kind: str) -> Iterator[Any]:
    """The objects of one kind: `thing` itself, or those in its dicts and lists."""
    if kind_of(thing) == kind:
        yield thing
    elif isinstance(thing, dict | list | tuple):
        for item in thing.values() if isinstance(thing, dict) else thing:
            yield from members(item, kind)


def weights_of(holder: Any) -> list[Any]:
    """The parameters of a model or of an optimizer."""
    training: Any = getattr(backends.owner_of(holder), "training", None)
    is_model = training.kind(holder) == "model"
    return list(training.parameters(holder).values() if is_model else training.optimized(holder))


class Tracked:
    """An object whose state is saved, with the hyperparameters that the script gave it."""

    def __init__(self, name: str, thing: Any, declared: dict[int, Any] | None = None) -> None:
        """`declared` is shared by a run's objects, so that tracking one again changes nothing."""
        in_place = (dict, list, set, collections.deque)
        if not (_access(thing) or backends.tensors_of(thing) or isinstance(thing, in_place)):
            raise CheckpointError(
                f"`{name}` is a {type(thing).__name__}, which cannot be restored in place. Put it "
                "in a dict and track that, or give it `state_dict` and `load_state_dict`."
            )
        self.name, self.thing, self.kind = name, thing, kind_of(thing)
        self._declared = {} if declared is None else declared
        self._taken: dict[Any, int] = {}
        self._in_pieces = False

    @functools.cached_property
    def is_sharded(self) -> bool:
        holders = [*members(self.thing, "model"), *members(self.thing, "optimizer")]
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
            state = self._state(self.thing)
        except RecursionError:
            raise CheckpointError(f"`{self.name}` holds itself, so it cannot be stored.") from None
        return state.state if isinstance(state, Inner) else state

    def _state(self, thing: Any) -> Any:
        if access := _access(thing):
            state = access.get()
            if access.kind in ("optimizer", "scheduler"):
                state = {**state, hyperparameters.KEY: self._declared_for(thing, access)}
            if access.kind == "optimizer":
                state |= gradients.left_in(thing)
            return Inner(state)
        if isinstance(thing, dict):
            states = copy.copy(thing)
            for key, item in thing.items():
                states[key] = self._state(item)
            return states
        return type(thing)(map(self._state, thing)) if type(thing) in (list, tuple) else thing

    def _declared_for(self, thing: Any, access: _Access) -> Any:
        if id(thing) not in self._declared:
            self._declared[id(thing)] = thing, hyperparameters.declared(thing, access.get())
        return self._declared[id(thing)][1]

    def restore(
        self, records: list[Record], device: Any = None, others: Iterable[Any] = ()
    ) -> None:
        """A tensor in a dict or a list is replaced, not written to, if its memory is also that of
        one of the `others` or of another entry: they need not have been one when this was saved.
        """
        self._taken = dict.fromkeys(others, 0)
        # A model copies from the mapped file, and so do shards. Others may keep what they get.
        copied = self.kind != "model" and not self.is_sharded
        backend = backends.owner_of(self.thing)
        ops = backend.tensors if backend else backends.current_tensors()
        state = shards.state_of(records, ops, copy=copied, device=device if copied else None)
        self._in_pieces = records[0].is_sharded
        saved = Inner(state) if _access(self.thing) else state
        if self._restore(self.thing, saved, self.name) is not self.thing:
            raise CheckpointError(
                f"`{self.name}` is {_described(self.thing)}, and the checkpoint has "
                f"{_described(state)} under that name."
            )

    def _restore(self, thing: Any, saved: Any, name: str) -> Any:
        """`thing` with the saved content if it can take it, or else a replacement."""
        if isinstance(saved, shards.Pieces) or (self.is_sharded and backends.tensors_of(saved)):
            saved = shards.fitted(saved, thing)
        if isinstance(saved, Inner):
            self._load(thing, saved.state, name)
        elif (ops := backends.tensors_of(saved)) and backends.tensors_of(thing) is ops:
            if (tuple(thing.shape), ops.dtype(thing)) != (tuple(saved.shape), ops.dtype(saved)):
                return saved
            is_plain = thing is not self.thing and not _is_parameter(thing)
            if is_plain and self._taken.setdefault(identity_of(thing), id(saved)) != id(saved):
                return saved
            ops.assign([thing], [saved])
        elif isinstance(saved, dict):
            thing = thing if isinstance(thing, dict) else saved
            items = {
                key: self._restore(
                    None if thing is saved else thing.get(key), item, f"{name}.{key}"
                )
                for key, item in saved.items()
            }
            thing.clear()
            for key, item in items.items():
                thing[key] = item
        elif type(saved) in (list, tuple):
            own = dict(enumerate(thing)) if isinstance(thing, list | tuple) else {}
            listing = [
                self._restore(own.get(i), item, f"{name}.{i}") for i, item in enumerate(saved)
            ]
            if not isinstance(thing, list) or type(saved) is tuple:
                return type(saved)(listing)
            thing[:] = listing
        elif isinstance(saved, set | collections.deque) and isinstance(thing, type(saved)):
            thing.clear()
            (thing.update if isinstance(thing, set) else thing.extend)(saved)
        else:
            return saved
        return thing

    def _load(self, thing: Any, state: Any, name: str) -> None:
        access = _access(thing)
        if access is None:
            raise CheckpointError(
                f"The checkpoint has the state of an object at `{name}`, where there is none now. "
                "Make that object before `track`."
            )
        if access.kind == "model" and mismatches(own := access.get(), state):
            # A buffer of another shape is for the layer to judge: observers resize theirs.
            parameters = backends.owner_of_model(thing, "track").training.parameters(thing)
            if problems := "; ".join(mismatches(own, state, shaped=parameters)):
                raise CheckpointError(f"`{name}` does not fit the checkpoint: {problems}.")
        try:
            if access.kind == "optimizer":
                gradients.put_back(thing, state)
            if access.kind in ("optimizer", "scheduler"):
                for change in hyperparameters.carry_over(state, self._declared_for(thing, access)):
                    logger.info("`%s`: %s", name, change)
            if access.kind == "optimizer" and "state" in state:
                like = {"state": dict(enumerate(weights_of(thing)))}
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
        if backends.tensors_of(value) or isinstance(value, shards.Pieces)
        else None
    )
