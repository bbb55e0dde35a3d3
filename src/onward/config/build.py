"""`build`: call what a piece of config names."""

import functools
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from onward.config.frozen import is_list, path_of
from onward.config.tree import KeyPath, dotted
from onward.errors import ConfigError, listed, nearest

_HYDRA_KEYS = ("_partial_", "_args_", "_recursive_", "_convert_")
_ABSENT = object()


def build(spec: Any, /, *args: Any, within: Any = None, **kwargs: Any) -> Any:
    """Call the class or function that `spec` names, with its arguments and the caller's.

    `spec` has `type` with its arguments beside it or under `args`, or has `_target_`. A list of
    specs gives a list. A dotted name is imported. A bare one is looked up in `within`: a module,
    a mapping, or a list of them. Nested `_target_` specs are built, and nested `type` mappings
    are passed on as data. Unlike loading a config, this runs the code that the config names.

    Examples:
        >>> build({"type": "fractions.Fraction", "denominator": 4}, 3)
        Fraction(3, 4)
    """
    if is_list(spec) or isinstance(spec, tuple):
        return [build(item, *args, within=within, **kwargs) for item in spec]
    places = [] if within is None else within if isinstance(within, list | tuple) else [within]
    return _build(spec, path_of(spec), list(places), args, kwargs)


def _build(
    spec: Any, path: KeyPath, places: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    where = f"`{dotted(path)}`" if path else "the spec"
    if not isinstance(spec, Mapping):
        raise ConfigError(f"`build` takes a mapping with `type` or `_target_`, not {spec!r}.")
    naming = "_target_" if "_target_" in spec else "type"
    if naming not in spec:
        raise ConfigError(f"Nothing to build: {where} has no `type` or `_target_`. Add one.")
    if naming == "type" and "args" in spec and not isinstance(spec["args"], str | int | float):
        # Keys beside `args` are for the script to read.
        given, at = spec["args"] or {}, (*path, "args")
    else:
        given, at = {k: spec[k] for k in spec if k != naming and k not in _HYDRA_KEYS}, path
    positional = [] if isinstance(given, Mapping) else given
    named = given if isinstance(given, Mapping) else {}
    if twice := [key for key in named if key in kwargs]:
        raise ConfigError(
            f"{listed(twice)} is given both by {where} in the config and by the call to `build`. "
            "Remove one."
        )

    nested = places if spec.get("_recursive_", True) else None
    args = (*args, *_argument([*positional, *spec.get("_args_", ())], at, nested))
    kwargs = {**{key: _argument(named[key], (*at, key), nested) for key in named}, **kwargs}
    try:
        target = _find(spec[naming], places, where)
        if spec.get("_partial_"):
            return functools.partial(target, *args, **kwargs)
        return target(*args, **kwargs)
    except Exception as error:
        error.add_note(f"while building {where} in the config ({naming}: {spec[naming]})")
        raise


def _argument(value: Any, path: KeyPath, places: list[Any] | None) -> Any:
    if isinstance(value, Mapping):
        if "_target_" in value and places is not None:
            return _build(value, path, places, (), {})
        return {key: _argument(item, (*path, key), places) for key, item in value.items()}
    if is_list(value):
        return [_argument(item, (*path, i), places) for i, item in enumerate(value)]
    return value


def _find(name: Any, places: list[Any], where: str) -> Any:
    if callable(name):
        return name
    if not isinstance(name, str) or not all(name.split(".")):
        raise ConfigError(f"{where} names {name!r}, which is not a class or a function.")
    first, *rest = name.split(".")
    for place in places:
        if isinstance(place, Mapping) and name in place:
            return place[name]
        found = place.get(first, _ABSENT) if isinstance(place, Mapping) else _member(place, first)
        if found is not _ABSENT:
            break
    else:
        found = _import(first) if rest else _ABSENT
    if found is _ABSENT:
        known = [
            n for place in places for n in (place if isinstance(place, Mapping) else dir(place))
        ]
        raise ConfigError(
            f"{where} names `{name}`, but `{first}` was not found."
            + (nearest(first, known) or " Give its full dotted path, or pass `within=` to `build`.")
        )
    for word in rest:
        owner, found = found, _member(found, word)
        if found is _ABSENT:
            raise ConfigError(
                f"{where} names `{name}`, but `{word}` was not found.{nearest(word, dir(owner))}"
            )
    if not callable(found):
        raise ConfigError(f"{where} names `{name}`, which is not a class or a function.")
    return found


def _member(owner: Any, name: str) -> Any:
    found = getattr(owner, name, _ABSENT)
    if found is _ABSENT and isinstance(owner, ModuleType) and hasattr(owner, "__path__"):
        return _import(f"{owner.__name__}.{name}")
    return found


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # The module is there, and something that it imports is not.
            raise
        return _ABSENT
