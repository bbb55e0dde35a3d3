"""`Coverage`: which of a script's objects a resume brings back, or need not bring back."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any

from onward import backends, object_graph
from onward.checkpoints.attributes import attributes_of, is_plain_object
from onward.checkpoints.kinds import identity_of, kind_of, state_access, weights_of
from onward.checkpoints.tree import flatten
from onward.data.cycle import Cycle
from onward.data.own_generators import global_generators
from onward.object_graph import is_a
from onward.run.checks import sampling

_LOOKS_LIKE_SCHEDULER = re.compile("sched|warm|lr$", re.IGNORECASE)


def plain_kind(obj: Any) -> str:
    """`kind_of` for any variable. It asks the class, since an object may answer any attribute."""
    return kind_of(obj) if _may_have_state(type(obj)) else "values"  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _may_have_state(kind: type) -> bool:
    marks = ("state_dict", "bit_generator", "get_state", "getstate")
    return any(hasattr(kind, mark) for mark in marks)


class Coverage:
    """The tracked and the ignored objects, and their parts. Make it anew for each look."""

    def __init__(self, tracked: Iterable[Any], ignored: Iterable[Any]) -> None:
        self.models: list[Any] = []
        self.optimizers: list[Any] = []
        self.scheduled: set[int] = set()  # The optimizers that a tracked scheduler drives.
        self.unsaved_parts: dict[int, set[int]] = {}  # The inner optimizers of each wrapper.
        self._tensors: list[Any] = []
        self._objects: dict[int, Any] = {id(each): each for each in global_generators()}
        for obj in tracked:
            self._add(obj)
        self.add_whole(ignored)

    def add_whole(self, roots: Iterable[Any]) -> None:
        """Cover these objects and all that they hold."""
        for obj in object_graph.reachable(roots, depth=4):
            self._objects[id(obj)] = obj
            if backends.tensors_of(obj):
                self._tensors.append(obj)
            elif is_a(obj, Cycle):
                self.add_whole([obj.loader])

    def _add(self, obj: Any) -> None:
        if id(obj) in self._objects or type(obj) in object_graph.PLAIN:
            return
        self._objects[id(obj)], kind = obj, kind_of(obj)
        if kind == "model":
            self.models.append(obj)
            if hasattr(obj, "get_extra_state") and "get_extra_state" in vars(type(obj)):
                self.add_whole(object_graph.attributes(obj).values())
        elif kind in ("optimizer", "scheduler") or (
            kind == "object" and _LOOKS_LIKE_SCHEDULER.search(type(obj).__name__)
        ):
            self._add_parts_of(obj, is_optimizer=kind == "optimizer")
        elif kind == "object":
            self.add_whole([obj])
        elif backends.tensors_of(obj):
            self._tensors.append(obj)
        elif is_a(obj, object_graph.CONTAINERS) or is_plain_object(obj):
            for _, item in object_graph.items(attributes_of(obj) if is_plain_object(obj) else obj):
                self._add(item)

    def _add_parts_of(self, obj: Any, *, is_optimizer: bool) -> None:
        """A scheduler's state leaves out its optimizer's, and so may a wrapper's, as SAM's does."""
        if is_optimizer:
            self.optimizers.append(obj)
        for part in object_graph.reachable(object_graph.attributes(obj).values(), depth=1):
            if (kind := plain_kind(part)) == "optimizer" and not is_optimizer:
                self.scheduled.add(id(part))
            elif kind == "optimizer" and not _saves_moments_of(obj, part):
                self.unsaved_parts.setdefault(id(obj), set()).add(id(part))
            elif kind in ("optimizer", "scheduler"):
                self._add(part)

    @functools.cached_property
    def weights(self) -> list[Any]:
        """The parameters of the tracked models."""
        return [p for model in self.models for p in weights_of(model)]

    @functools.cached_property
    def _memory(self) -> set[Any]:
        owners = [(model, backends.owner_of_model(model, "track")) for model in self.models]
        states = (owner.training.state(model).values() for model, owner in owners)
        tensors = [x for state in states for x in state if backends.tensors_of(x)]
        return set(map(_memory_of, (*tensors, *self._tensors)))

    @functools.cached_property
    def _layers(self) -> set[int]:
        owners = [(model, backends.owner_of_model(model, "track")) for model in self.models]
        return {id(x) for model, owner in owners for x in owner.training.layers(model).values()}

    def has(self, obj: Any) -> bool:
        if id(obj) in self._objects:
            return True
        if backends.tensors_of(obj):
            return _memory_of(obj) in self._memory
        return plain_kind(obj) == "model" and id(obj) in self._layers


def _saves_moments_of(outer: Any, inner: Any) -> bool:
    """Judged by the inner optimizer's largest tensor, which the outer one's state may copy."""

    def tensors(state: Any) -> list[Any]:
        return list(flatten(state, "optimizer", [])[1].values())

    access: Any = state_access(outer), state_access(inner)
    if not (moments := tensors(access[1].get().get("state"))):
        return True
    largest = max(moments, key=lambda x: math.prod(x.shape))
    alike = (x for x in tensors(access[0].get()) if tuple(x.shape) == tuple(largest.shape))
    return sampling.tensor_digest(largest) in map(sampling.tensor_digest, alike)


def _memory_of(tensor: Any) -> Any:
    try:
        return identity_of(tensor)
    except TypeError:
        return id(tensor)
