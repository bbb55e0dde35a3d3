"""Going from an object to the objects that it holds, without running any of their code."""

import builtins
import collections
import contextlib
import functools
import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from onward import user_code

PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes))
FROZEN_DICT: Any = getattr(builtins, "frozendict", dict)  # It came with Python 3.15.
CONTAINERS = (dict, FROZEN_DICT, list, tuple)

_OPAQUE = (type, ModuleType, logging.Logger)
_MOST_ITEMS = 1000  # Of one container.
_MOST_RECORDS = 64  # A longer container of plain values or of other containers is data.
_MOST_OBJECTS = 4000


@functools.lru_cache(maxsize=1024)
def _file_of(kind: type) -> str:
    module = sys.modules.get(kind.__module__)
    default = "<stdin>" if kind.__module__ == "__main__" else "<frozen>"
    return _dict_of(module).get("__file__") or default


def is_users(obj: Any) -> bool:
    """Whether the user has written the object's class."""
    return not user_code.is_library(_file_of(type(obj)))  # type: ignore[arg-type]


def is_onwards(obj: Any) -> bool:
    return user_code.is_onward(_file_of(type(obj)))  # type: ignore[arg-type]


def attributes(obj: Any) -> MutableMapping[str, Any]:
    """The object's own attributes, to read or to set. This does not call `__getattr__`.

    The slots of a library's class are left out, since many are caches, as a `Path`'s are.
    """
    return Attributes(obj) if _slots_of(type(obj)) and is_users(obj) else _dict_of(obj)  # type: ignore[arg-type]


class Attributes(MutableMapping[str, Any]):
    """A live view of an object's slots and its `__dict__`. It can set those of a frozen class."""

    def __init__(self, obj: Any) -> None:
        self._obj, self._dict = obj, _dict_of(obj)
        self._slots = _slots_of(type(obj))  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> Any:
        with contextlib.suppress(KeyError, AttributeError):  # It is no slot, or an empty one.
            return self._slots[name].__get__(self._obj)
        return self._dict[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots:
            self._slots[name].__set__(self._obj, value)
        else:
            self._dict[name] = value

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._obj, name)

    def __iter__(self) -> Iterator[str]:
        return iter([*(name for name in self._slots if name in self), *self._dict])

    def __len__(self) -> int:
        return sum(1 for _ in self)


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {k: v for base in bases for k, v in base.items() if type(v) is MemberDescriptorType}


def _dict_of(obj: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def is_proxy(obj: Any) -> bool:
    """Whether even `isinstance` would run the object's code, as it does a lazy object's."""
    return _is_proxy_class(type(obj))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_proxy_class(kind: type) -> bool:
    is_own = ("__class__" in vars(base) for base in kind.__mro__[:-1])
    return any(is_own) or isinstance(kind.__getattribute__, FunctionType)


def is_a(obj: Any, kinds: Any) -> bool:
    """`isinstance`, without asking a proxy for its `__class__`."""
    return issubclass(type(obj), kinds)


def reference(obj: Any) -> Callable[[], Any]:
    """A weak reference to the object or, if it can have none, a strong one."""
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj


def items(container: Any) -> list[tuple[Any, Any]]:
    """The keys and members of a dict, a list or a tuple. Of a long list of records, none."""
    if is_a(container, (dict, FROZEN_DICT)):
        base = dict if is_a(container, dict) else FROZEN_DICT
        pairs: Iterator[tuple[Any, Any]] = iter(base.items(container))
    else:
        pairs = enumerate((list if is_a(container, list) else tuple).__iter__(container))
    found = list(itertools.islice(pairs, _MOST_RECORDS + 1))
    if len(found) <= _MOST_RECORDS:
        return found
    if type(found[0][1]) in PLAIN or is_a(found[0][1], CONTAINERS):
        return []
    return found + list(itertools.islice(pairs, _MOST_ITEMS - len(found)))


def closure(function: FunctionType) -> dict[str, Any]:
    """The variables that a function has captured, by name."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _globals_read_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    yield from (namespace[name] for name in code.co_names if name in namespace)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_read_by(inner, namespace)


def _held_by(obj: Any) -> Iterable[Any]:
    if is_a(obj, CONTAINERS):
        return [item for _, item in items(obj)]
    if is_a(obj, FunctionType):
        if user_code.is_library(obj.__code__.co_filename):
            return closure(obj).values()
        return [*closure(obj).values(), *_globals_read_by(obj.__code__, obj.__globals__)]
    if is_a(obj, MethodType):
        return obj.__self__, obj.__func__
    if is_a(obj, functools.partial):
        return obj.func, obj.args, obj.keywords
    if is_onwards(obj) and not hasattr(type(obj), "__getitems__"):  # Only a `Mix` holds datasets.
        return ()
    held = [value for value in attributes(obj).values() if not _is_empty(value)]
    if is_users(obj):
        classes = (kind for kind in type(obj).__mro__ if not user_code.is_library(_file_of(kind)))
        held += [x for kind in classes for x in vars(kind).values() if is_a(x, FunctionType)]
    return held


def _is_empty(value: Any) -> bool:
    """A framework's layer has a dozen empty dicts for hooks."""
    return type(value) is collections.OrderedDict and not value


def reachable(roots: Iterable[Any], depth: int = 8) -> list[Any]:
    """The roots and the objects that they hold, nearest first. Plain values are left out."""
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(depth + 1):
        new = {
            id(obj): obj
            for obj in level
            if type(obj) not in PLAIN
            and id(obj) not in found
            and not is_a(obj, _OPAQUE)
            and not is_proxy(obj)
        }
        found |= (new := dict(itertools.islice(new.items(), _MOST_OBJECTS - len(found))))
        level = [held for obj in new.values() for held in _held_by(obj)]
    return list(found.values())
