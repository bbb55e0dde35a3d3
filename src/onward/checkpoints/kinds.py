"""What kind of object a tracked one is, and how to read and write its state.

The kinds are "model", "optimizer", "scheduler" and "generator", then "object" for anything else
that has a `state_dict`, and "values" for tensors and containers. Manifests store these names.

To support a new kind of object, add a case to `state_access`, or to a backend's `training` module
if the object belongs to a framework.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.checkpoints import attributes, held, shards
from onward.checkpoints.tree import MAX_DEPTH

_PLAIN_TYPES = (type(None), int, float, str, bool, dict, list)


class StateAccess(NamedTuple):
    """An object's kind, and the two functions that read and write its state."""

    kind: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]


def state_access(obj: Any) -> StateAccess | None:
    """How to reach the state of `obj`. None for a tensor, a container or a plain value."""
    if type(obj) in _PLAIN_TYPES or backends.tensors_of(obj):
        return None
    if backend := backends.owner_of(obj):
        ops = backend.training
        kind = ops.kind(obj) or ""
        access = StateAccess(kind, lambda: ops.state(obj), lambda s: ops.load(obj, s))
        return _with_held_objects(obj, access) if kind == "scheduler" else access
    if isinstance(obj, np.random.Generator):
        bits = obj.bit_generator
        return StateAccess("generator", lambda: bits.state, lambda s: setattr(bits, "state", s))
    if isinstance(obj, np.random.RandomState):
        return StateAccess("generator", obj.get_state, obj.set_state)
    if isinstance(obj, random.Random):
        return StateAccess("generator", obj.getstate, obj.setstate)
    put = getattr(obj, "load_state_dict", None) or getattr(obj, "set_state_dict", None)
    if hasattr(obj, "state_dict") and put:
        return _with_held_objects(obj, StateAccess("object", obj.state_dict, put))
    return None


def _with_held_objects(obj: Any, access: StateAccess) -> StateAccess:
    """A scheduler's `state_dict` has all its attributes, with live objects among them."""
    parts = held.HeldObjects(state_access, skips_optimizers=access.kind == "scheduler")

    def is_scheduler() -> bool:
        """One that has no base class, such as timm's, is known by the optimizer that it holds."""
        attributes = getattr(obj, "__dict__", {}).values()
        return access.kind == "scheduler" or "optimizer" in map(kind_of, attributes)

    def get() -> Any:
        return parts.described(access.get()) if is_scheduler() else access.get()

    def put(state: Any) -> None:
        access.put(parts.restored(state, access.get()) if is_scheduler() else state)

    return StateAccess(access.kind, get, put)


def kind_of(obj: Any) -> str:
    return access.kind if (access := state_access(obj)) else "values"


def members(obj: Any, kind: str) -> Iterator[Any]:
    """`obj` itself if it is of this kind, or else all such objects that it holds."""
    return _members(obj, kind, set(), MAX_DEPTH)


def _members(obj: Any, kind: str, opened: set[int], depth: int) -> Iterator[Any]:
    """`opened` has the `id` of each holder so far, since objects may refer to each other."""
    if kind_of(obj) == kind:
        yield obj
    elif depth and id(obj) not in opened and (items := _inside(obj)):
        opened.add(id(obj))
        for item in items:
            yield from _members(item, kind, opened, depth - 1)


def _inside(obj: Any) -> Any:
    if isinstance(obj, list | tuple):
        return obj
    is_object = attributes.is_plain_object(obj) and state_access(obj) is None
    is_object = is_object and not attributes.name_if_kept(obj)
    holder = attributes.attributes_of(obj) if is_object else obj
    return holder.values() if isinstance(holder, dict) else ()


def weights_of(holder: Any) -> list[Any]:
    """The parameters of a model, or those that an optimizer updates."""
    training: Any = getattr(backends.owner_of(holder), "training", None)
    is_model = training.kind(holder) == "model"
    return list(training.parameters(holder).values() if is_model else training.optimized(holder))


def owned_by_rank(obj: Any) -> set[int] | None:
    """For an optimizer such as ZeRO, the numbers of the parameters whose state this rank has."""
    backend = backends.owner_of(obj)
    return backend.meshes.owned_by_rank(obj) if backend and backend.meshes else None


def dicts_of_optimizers(obj: Any) -> set[int]:
    """The `id` of each dict in which an optimizer in `obj` keeps one parameter's state.

    torch's `state_dict` gives out these very dicts, so the script may hold them elsewhere too.
    """
    found: set[int] = set()
    for optimizer in members(obj, "optimizer"):
        backend: Any = backends.owner_of(optimizer)
        for each in (optimizer, *backend.training.inner_optimizers(optimizer)):
            if isinstance(state := getattr(each, "state", None), dict):
                found.update(id(item) for item in state.values() if isinstance(item, dict))
    return found


def identity_of(tensor: Any) -> Any:
    """A hashable value that is equal for two tensors if they are the same memory."""
    ops: Any = backends.tensors_of(tensor)
    parts = ops.to_parts(tensor)
    return ops.identity(parts["values"] if parts else shards.local_shard(tensor))
