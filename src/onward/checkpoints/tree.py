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
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onward import backends
from onward.errors import CheckpointError

MAX_DEPTH = 100

_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


@dataclasses.dataclass
class Inner:
    """Marks the state of an object in a dict or a list, to tell that state from plain values."""

    state: Any


def flatten(state: Any, name: str) -> tuple[Any, dict[str, Any]]:
    """The JSON tree, and the tensors that it names. Tied tensors are included once."""
    flattener = _Flattener(name)
    return flattener.node(state, ()), flattener.tensors


class _Flattener:
    def __init__(self, name: str) -> None:
        self.tensors: dict[str, Any] = {}
        self._name = name
        self._keys: dict[Any, str] = {}  # Each tensor's key, by the identity of its memory.

    def _refusal(self, path: tuple[Any, ...], what: str) -> CheckpointError:
        return CheckpointError(
            f"`{'.'.join(map(str, (self._name, *path[:8])))}` is {what}, which cannot be stored "
            "without pickle. Store tensors, arrays, numbers, text, and dicts, lists or tuples of "
            "them, or give the object that holds it `state_dict` and `load_state_dict`."
        )

    def node(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if ops := backends.tensors_of(value):
            return self._tensor(value, ops, path)
        if len(path) > MAX_DEPTH:
            raise self._refusal(path, f"nested more than {MAX_DEPTH} deep, or holds itself")
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            return self._collection(value, path)
        return self._other(value, path)

    def _collection(self, value: Any, path: tuple[Any, ...]) -> Any:
        if hasattr(value, "_fields"):
            raise self._refusal(path, f"the named tuple {type(value).__name__}")
        members = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        items = [self.node(item, (*path, i)) for i, item in enumerate(members)]
        if isinstance(value, collections.deque):
            return {"deque": items, "maxlen": value.maxlen}
        tag = next((tag for tag, base in _COLLECTIONS.items() if isinstance(value, base)), None)
        return {tag: items} if tag else items

    def _other(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if isinstance(value, np.generic):
            return {"scalar": self.node(np.asarray(value), path)}
        if kind is bytes:
            return {"bytes": self.node(np.frombuffer(value, np.uint8), path)}
        if kind is complex:
            return {"complex": repr(value)}
        if isinstance(value, pathlib.PurePath):
            return {"path": str(value)}
        if kind is Inner:
            return {"inner": self.node(value.state, path)}
        raise self._refusal(path, f"a {kind.__name__}")

    def _mapping(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> Any:
        pairs = [[self.node(k, path), self.node(v, (*path, k))] for k, v in mapping.items()]
        if isinstance(mapping, collections.defaultdict) and mapping.default_factory:
            if mapping.default_factory in _FACTORIES.values():
                return {"defaults": pairs, "factory": mapping.default_factory.__name__}
            if path:  # A tracked dict itself is restored in place, and keeps its factory.
                raise self._refusal(path, "a defaultdict with a custom factory")
        return {
            next((tag for tag, kind in _MAPPINGS.items() if type(mapping) is kind), "dict"): pairs
        }

    def _tensor(self, value: Any, ops: Any, path: tuple[Any, ...]) -> Any:
        whole = value
        try:
            value, offset = ops.shard(whole) or (whole, None)
            identity = ops.NAME, ops.identity(value)
        except TypeError as error:
            raise self._refusal(path, str(error)) from None
        if identity not in self._keys:
            key = ".".join(map(str, path)).encode(errors="backslashreplace").decode() or "value"
            while key in self.tensors or key == "__metadata__":
                key += "'"
            self._keys[identity], self.tensors[key] = key, value
        node: dict[str, Any] = {
            "array" if ops is backends.arrays else "tensor": self._keys[identity]
        }
        if offset is not None:
            node.update(offset=list(offset), shape=list(whole.shape))
        return node if ops.device(value) is None else {**node, "device": True}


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


_MAKERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "float": float,
    "complex": complex,
    "path": pathlib.Path,
    "scalar": lambda array: array[()],
    "bytes": lambda array: array.tobytes(),
    "inner": Inner,
}
