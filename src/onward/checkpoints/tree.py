"""A tree of state as JSON plus a flat set of tensors, and back. Nothing here can run code.

Text, whole numbers, finite floats, booleans, None and lists are stored as they are. Any other value
becomes a JSON object whose first key, the tag, names its type. For example, `{"w": (x, 1)}` with a
tensor `x` becomes `{"dict": [["w", {"tuple": [{"tensor": "w.0"}, 1]}]]}`, and `x` gets the key
`"w.0"`. The tags are part of the stored format.
"""

import collections
import dataclasses
import math
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from onward import active_run, backends
from onward.checkpoints.attributes import NATIVE_ADVICE
from onward.errors import CheckpointError
from onward.object_graph import FROZEN_DICT

MAX_DEPTH = 100

Flat = tuple[Any, dict[str, Any]]  # A JSON tree, and the tensors that it names.

_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
    "frozen": FROZEN_DICT,
}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


@dataclasses.dataclass
class Inner:
    """Marks the state of an object in a dict or a list, to tell that state from plain values."""

    state: Any


@dataclasses.dataclass
class Unreadable:
    """Stands for a state that could not be read, for `flatten` to refuse."""

    problem: str  # It continues a sentence that begins with the state's name.


def flatten(state: Any, name: str, refusals: list[str] | None = None) -> Flat:
    """The JSON tree, and the tensors that it names. Tied tensors are included once.

    A value that cannot be stored is an error. If a list of `refusals` is given, the error's message
    is added to that list instead, and the value is stored as None.
    """
    flattener = _Flattener(name, refusals)
    return flattener.node(state, ()), flattener.tensors


class _Flattener:
    def __init__(self, name: str, refusals: list[str] | None) -> None:
        self.tensors: dict[str, Any] = {}
        self._name, self._refusals = name, refusals
        self._secrets = active_run.get().secret_names or None
        self._keys: dict[Any, str] = {}  # Each tensor's key, by the identity of its memory.
        self._ancestors: set[int] = set()  # The `id` of each container around the current value.

    def _report(self, path: tuple[Any, ...], problem: str) -> None:
        message = f"`{'.'.join(map(str, (self._name, *path[:8])))}` {problem}"
        if self._refusals is None:
            raise CheckpointError(message) from None
        self._refusals.append(message)

    def _refuse(self, path: tuple[Any, ...], what: str) -> Any:
        """Raise, or else note the refusal and return the node that takes the value's place."""
        self._report(
            path,
            f"is {what}, which cannot be stored without pickle. Store tensors, arrays, numbers, "
            f"text, and dicts, lists or tuples of them. {NATIVE_ADVICE}",
        )
        return None

    def node(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool):
            return value if self._secrets is None else self._without_secrets(value, path)
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if ops := backends.tensors_of(value):
            parts = ops.to_parts(value)
            return self._sparse(parts, path) if parts else self._tensor(value, ops, path)
        if len(path) > MAX_DEPTH or id(value) in self._ancestors:
            return self._refuse(path, f"nested more than {MAX_DEPTH} deep, or holds itself")
        if not isinstance(value, Mapping | list | tuple | set | frozenset | collections.deque):
            return self._other(value, path)
        self._ancestors.add(id(value))
        if isinstance(value, Mapping):
            node = self._mapping(value, path)
        else:
            node = self._collection(value, path)
        self._ancestors.remove(id(value))
        return node

    def _without_secrets(self, value: Any, path: tuple[Any, ...]) -> Any:
        parts = self._secrets and type(value) in (str, int) and self._secrets.split(value, path)
        return {"secret": parts} if parts else value

    def _sparse(self, parts: dict[str, Any], path: tuple[Any, ...]) -> Any:
        node = self._mapping(parts, path)
        return None if any(part is None for _, part in node["dict"]) else {"sparse": node}

    def _collection(self, value: Any, path: tuple[Any, ...]) -> Any:
        if hasattr(value, "_fields"):
            return self._refuse(path, f"the named tuple {type(value).__name__}")
        members = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        items = [self.node(item, (*path, i)) for i, item in enumerate(members)]
        if isinstance(value, collections.deque):
            return {"deque": items, "maxlen": value.maxlen}
        tag = next((tag for tag, base in _COLLECTIONS.items() if isinstance(value, base)), None)
        return {tag: items} if tag else items

    def _other(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if isinstance(value, np.generic):
            array = self.node(np.asarray(value), path)
            return array and {"scalar": array}
        if kind is bytes:
            return {"bytes": self.node(np.frombuffer(value, np.uint8), path)}
        if kind is complex:
            return {"complex": repr(value)}
        if isinstance(value, pathlib.PurePath):
            return {"path": self.node(str(value), path)}
        if kind is Inner:
            return {"inner": self.node(value.state, path)}
        if kind is Unreadable:
            self._report(path, value.problem)
            return None
        return self._refuse(path, f"a {kind.__name__}")

    def _mapping(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> Any:
        pairs = [[self.node(k, path), self.node(v, (*path, k))] for k, v in mapping.items()]
        if isinstance(mapping, collections.defaultdict) and mapping.default_factory:
            if mapping.default_factory in _FACTORIES.values():
                return {"defaults": pairs, "factory": mapping.default_factory.__name__}
            if path:  # A tracked dict itself is restored in place, and keeps its factory.
                self._refuse(path, "a defaultdict with a custom factory")
        return {
            next((tag for tag, kind in _MAPPINGS.items() if type(mapping) is kind), "dict"): pairs
        }

    def _tensor(self, value: Any, ops: Any, path: tuple[Any, ...]) -> Any:
        whole = value
        try:
            value = shard.values if (shard := ops.shard(whole)) else whole
            identity = ops.NAME, ops.identity(value)
        except TypeError as error:
            return self._refuse(path, str(error))
        if identity not in self._keys:
            key = ".".join(map(str, path)).encode(errors="backslashreplace").decode() or "value"
            while key in self.tensors or key == "__metadata__":
                key += "'"
            self._keys[identity], self.tensors[key] = key, value
        node: dict[str, Any] = {
            "array" if ops is backends.arrays else "tensor": self._keys[identity]
        }
        if shard:
            node.update(offset=[runs[0][0] for runs in shard.region], shape=list(whole.shape))
            if any(len(runs) > 1 for runs in shard.region):
                node["runs"] = shard.region
            if shard.terms:
                node["terms"] = shard.terms
        return node if ops.device(value) is None else {**node, "device": True}


def leaves(state: Any) -> Iterator[Any]:
    """All that a state's dicts, lists and tuples hold."""
    state = state.state if isinstance(state, Inner) else state
    if not isinstance(state, Mapping | list | tuple):
        yield state
        return
    for item in state.values() if isinstance(state, Mapping) else state:
        yield from leaves(item)


def unflatten(tree: Any, leaf: Callable[[dict[str, Any]], Any]) -> Any:
    """The inverse of `flatten`. `leaf` makes a tensor or an array from its node, once per key."""
    made: dict[str, Any] = {}

    def value(node: Any) -> Any:
        if type(node) is list:
            return [value(item) for item in node]
        if type(node) is not dict:
            return node
        tag, content = next(iter(node.items()))
        if tag in ("tensor", "array"):
            if content not in made:
                made[content] = leaf(node)
            return made[content]
        if tag in _MAPPINGS or tag == "defaults":
            pairs = {value(key): value(item) for key, item in content}
            if tag == "defaults":
                return collections.defaultdict(_FACTORIES[node["factory"]], pairs)
            return _MAPPINGS[tag](pairs)
        if tag == "deque":
            return collections.deque(value(content), node["maxlen"])
        return _MAKERS[tag](value(content))

    return value(tree)


def _sparse_tensor(parts: dict[str, Any]) -> Any:
    ops: Any = backends.tensors_of(parts["values"])
    try:
        return ops.from_parts(parts)
    except (ValueError, KeyError) as error:
        raise CheckpointError(
            f"A saved sparse tensor is not valid: {error}. Use an earlier checkpoint or file."
        ) from None


def _with_secrets(parts: list[str]) -> Any:
    names = active_run.get().secret_names
    return "???".join(parts[::2]) if names is None else names.join(parts)


_MAKERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "float": float,
    "complex": complex,
    "path": pathlib.Path,
    "scalar": lambda array: array[()],
    "bytes": lambda array: array.tobytes(),
    "inner": Inner,
    "secret": _with_secrets,
    "sparse": _sparse_tensor,
}
