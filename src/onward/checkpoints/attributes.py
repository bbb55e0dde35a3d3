"""Plain objects, which have no `state_dict`. Their attributes are saved, and restored in place.

In a stored tree, such an object is a dict with the key `OBJECT`, which holds the name of its class.
A function or a class among its attributes is not saved: the script makes it again.
"""

import dataclasses
import enum
import functools
import inspect
import logging
import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from onward import object_graph
from onward.errors import CheckpointError

# Stored keys.
OBJECT, ATTRIBUTES, ITEMS = "onward.object", "attributes", "items"
SAME = "onward.same"  # Stands for an object that came earlier. It holds how many came before that.
KEPT = "onward.kept"  # Stands for a value that is not saved. It holds a name to know that by.

NATIVE_ADVICE = (
    "For any other state, give the object that has it `state_dict` and `load_state_dict`:\n"
    "    def state_dict(self):\n"
    '        return {"position": self.position}  # All that changes, as arrays and plain values.\n'
    "    def load_state_dict(self, state):\n"
    '        self.position = state["position"]'
)

_STATELESS = (type, ModuleType, logging.Logger, functools.partial, np.ufunc, re.Pattern)
_CONSTANTS = (np.dtype, range, slice, enum.Enum)
_FRAMEWORK_CONSTANTS = ("dtype", "device", "layout", "memory_format", "DataType", "Place")


def is_plain_object(value: Any) -> bool:
    """Whether Python itself holds all of the value's state, in attributes."""
    return _is_plain_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_plain_class(kind: type) -> bool:
    if kind is object or issubclass(kind, (Mapping, os.PathLike, *_STATELESS, *_CONSTANTS)):
        return False
    # A class that is written in C has a `__new__` of its own, or no room for attributes.
    bases = [base for base in kind.__mro__[:-1] if base is not SimpleNamespace]
    is_native = any(inspect.isbuiltin(vars(base).get("__new__")) for base in bases)
    return not is_native and bool(kind.__dictoffset__ or hasattr(kind, "__slots__"))


def attributes_of(obj: Any) -> dict[str, Any]:
    return dict(object_graph.Attributes(obj))


def name_if_kept(value: Any) -> str | None:
    """A name for a value that has no state of its own, or None for any other value."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, _CONSTANTS) or type(value).__name__ in _FRAMEWORK_CONSTANTS:
        return "a device" if type(value).__name__ in ("device", "Place") else str(value)
    if inspect.isroutine(value) or isinstance(value, _STATELESS):
        return str(getattr(value, "__name__", type(value).__name__))
    # A trainer also holds the run, its config and its loaders, which the script makes again.
    is_loader = "batch_sampler" in object_graph.attributes(value)
    is_made_again = is_loader or type(value).__name__ in ("Run", "Config", "DictConfig")
    is_ours_or_a_librarys = not object_graph.is_users(value)
    return type(value).__name__ if is_made_again and is_ours_or_a_librarys else None


def class_name(obj: Any) -> str:
    module = type(obj).__module__.replace("__mp_main__", "__main__")
    return f"{module}:{type(obj).__qualname__}"


def kept(live: Any, saved_name: str | None, name: str) -> Any:
    """The live value that a `KEPT` stands for. One with no name is a container around it."""
    if isinstance(live, enum.Enum) and saved_name in type(live).__members__:
        return type(live)[saved_name or ""]
    if live is None or (saved_name is not None and name_if_kept(live) != saved_name):
        raise CheckpointError(
            f"`{name}` was {saved_name or 'a container around it'}, which no checkpoint holds, "
            "and the script has another value there. Set it before `track`."
        )
    return live


def made(saved: dict[str, Any], items: list[Any] | None, name: str) -> Any:
    """A new named tuple, or an object without attributes. None of its class's code runs."""
    module, _, path = saved[OBJECT].partition(":")
    kind: Any = sys.modules.get(module)
    for part in path.split("."):
        kind = inspect.getattr_static(kind, part, None)
    if kind is SimpleNamespace:
        return SimpleNamespace()
    if isinstance(kind, type) and items is not None and issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    is_harmless = isinstance(kind, type) and _is_plain_class(kind) and not hasattr(kind, "__del__")
    if is_harmless:
        blank = object.__new__(kind)
        if dataclasses.is_dataclass(kind) or object_graph.is_users(blank):
            return blank
    raise CheckpointError(
        f"`{name}` was a {path}, and the script has none there. Make that object before `track`, "
        "or define its class at the top level of a module."
    )


def set_attributes(obj: Any, values: dict[str, Any]) -> None:
    """Give the object exactly these attributes, even if its class is frozen."""
    attributes = object_graph.Attributes(obj)
    for name in attributes.keys() - values.keys():
        del attributes[name]
    attributes.update(values)
