"""`build`: call what a piece of config names."""

import functools
import importlib
import types
from collections.abc import Mapping
from typing import Any

from onward.config.frozen import is_list, path_of
from onward.config.tree import KeyPath, dotted
from onward.errors import ConfigError, listed, nearest

_HYDRA_KEYS = ("_partial_", "_args_", "_recursive_", "_convert_")
_ABSENT = object()


def build(spec: Any, /, *args: Any, within: Any = None, **kwargs: Any) -> Any:
    """Call the class or function that a piece of config names.

    Unlike loading a config, this runs the code that the config names, so build only configs that
    you trust. An exception from that code comes through, with a note that names the config's key.

    Args:
        spec: A mapping that has `type`, with the arguments beside it or under `args`, or that has
            `_target_` as in Hydra. It may also be a list of such mappings. A nested `_target_`
            mapping is built first, and a nested `type` mapping is passed on as data.
        *args: Positional arguments, which go before those of the spec.
        within: Where to look up a bare name such as `SGD`: a module, a mapping, or a list of them.
            A dotted name that is not found there is imported.
        **kwargs: Keyword arguments, in addition to those of the spec.

    Returns:
        What the call returns, or a list of results for a list of specs.

    Raises:
        ConfigError: If the spec names nothing that can be called, or if a keyword is given both by
            the spec and by `kwargs`.

    Examples:
        >>> build({"type": "fractions.Fraction", "denominator": 4}, 3)
        Fraction(3, 4)
    """
    if is_list(spec) or isinstance(spec, tuple):
        return [build(item, *args, within=within, **kwargs) for item in spec]
    namespaces = [] if within is None else within if isinstance(within, list | tuple) else [within]
    return _build(spec, path_of(spec), list(namespaces), args, kwargs)


def _build(
    spec: Any, path: KeyPath, namespaces: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    where = f"`{dotted(path)}`" if path else "the spec"
    if not isinstance(spec, Mapping):
        raise ConfigError(f"`build` takes a mapping with `type` or `_target_`, not {spec!r}.")
    name_key = "_target_" if "_target_" in spec else "type"
    if name_key not in spec:
        raise ConfigError(f"Nothing to build: {where} has no `type` or `_target_`. Add one.")
    if name_key == "type" and "args" in spec and not isinstance(spec["args"], str | int | float):
        # Keys beside `args` are for the script to read.
        given, at = spec["args"] or {}, (*path, "args")
    else:
        given, at = {k: spec[k] for k in spec if k != name_key and k not in _HYDRA_KEYS}, path
    positional = [] if isinstance(given, Mapping) else given
    named = given if isinstance(given, Mapping) else {}
    if twice := [key for key in named if key in kwargs]:
        raise ConfigError(
            f"{listed(twice)} is given both by {where} in the config and by the call to `build`. "
            "Remove one."
        )

    nested = namespaces if spec.get("_recursive_", True) else None
    args = (*args, *_argument([*positional, *spec.get("_args_", ())], at, nested))
    kwargs = {**{key: _argument(named[key], (*at, key), nested) for key in named}, **kwargs}
    try:
        target = _find(spec[name_key], namespaces, where)
        if spec.get("_partial_"):
            return functools.partial(target, *args, **kwargs)
        return target(*args, **kwargs)
    except Exception as error:
        error.add_note(f"while building {where} in the config ({name_key}: {spec[name_key]})")
        raise


def _argument(value: Any, path: KeyPath, namespaces: list[Any] | None) -> Any:
    """Copy an argument as plain values, and build its nested specs unless `namespaces` is None."""
    if isinstance(value, Mapping):
        if "_target_" in value and namespaces is not None:
            return _build(value, path, namespaces, (), {})
        return {key: _argument(item, (*path, key), namespaces) for key, item in value.items()}
    if is_list(value):
        return [_argument(item, (*path, i), namespaces) for i, item in enumerate(value)]
    return value


def _find(name: Any, namespaces: list[Any], where: str) -> Any:
    if callable(name):
        return name
    if not isinstance(name, str) or not all(name.split(".")):
        raise ConfigError(f"{where} names {name!r}, which is not a class or a function.")
    first, *rest = name.split(".")
    for namespace in namespaces:
        if isinstance(namespace, Mapping) and name in namespace:
            return _resolved(namespace[name])
        found = (
            _resolved(namespace.get(first, _ABSENT))
            if isinstance(namespace, Mapping)
            else _member(namespace, first)
        )
        if found is not _ABSENT:
            break
    else:
        found = _import(first) if rest else _ABSENT
    if found is _ABSENT:
        known = [
            n
            for namespace in namespaces
            for n in (namespace if isinstance(namespace, Mapping) else dir(namespace))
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


def _resolved(value: Any) -> Any:
    """`globals()` holds a placeholder for what Python 3.15's `lazy import` has not imported yet."""
    return value.resolve() if type(value) is getattr(types, "LazyImportType", None) else value


def _member(owner: Any, name: str) -> Any:
    """Return an attribute of `owner`, or a submodule that has not been imported yet."""
    found = getattr(owner, name, _ABSENT)
    if found is _ABSENT and isinstance(owner, types.ModuleType) and hasattr(owner, "__path__"):
        return _import(f"{owner.__name__}.{name}")
    return found


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # The module exists, but one of its own imports is missing.
            raise
        return _ABSENT
