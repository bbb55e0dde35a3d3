"""A dataclass as the defaults and the types of a config."""

import dataclasses
import enum
import pathlib
import re
import types
import typing
from typing import Any

import msgspec

from onward.config.frozen import thawed
from onward.config.layers import is_pending
from onward.config.plain import plain
from onward.config.tree import (
    MISSING,
    UNKNOWN,
    Ambiguous,
    KeyPath,
    Origin,
    Section,
    child,
    dotted,
)
from onward.errors import ConfigError, listed, nearest


def defaults_of(default: Any) -> Section:
    """The values of a dataclass or of an instance. A field without a default is `???`."""
    kind = default if isinstance(default, type) else type(default)
    hints, section = _hints(kind), Section()
    for field in _fields(kind).values():
        if default is not kind:
            value = getattr(default, field.name)
        elif field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            value = field.default
        else:
            value = hints[field.name] if dataclasses.is_dataclass(hints[field.name]) else MISSING
        value = defaults_of(value) if dataclasses.is_dataclass(value) else plain(value)
        section.put(field.name, value, Origin(kind.__name__))
    return section


def apply_types(node: Any, hint: Any, path: KeyPath = (), origin: Origin = UNKNOWN) -> Any:
    """Refuse keys that are not fields, and read each ambiguous word by its declared type.

    For example, `no` becomes False for a `bool` field, and `007` stays text for a `str` field.
    """
    options = _options(hint)
    if isinstance(node, Section):
        for key in node:
            here = node.origins[key]
            node[key] = apply_types(
                node[key], _member(options, key, path, here), (*path, key), here
            )
        return node
    if isinstance(node, list):
        here = origin._replace(text=None)
        return [
            apply_types(item, _member(options, i, path, here), (*path, i), here)
            for i, item in enumerate(node)
        ]
    if Any in options or node is None or is_pending(node):
        return node
    if bool in options and (type(node) is Ambiguous or (origin.text and node in (0, 1))):
        return node.truth if isinstance(node, Ambiguous) else bool(node)
    if type(node) is Ambiguous:
        return str(node)
    for kind in options:
        if isinstance(kind, enum.EnumType) and len(options) - (type(None) in options) == 1:
            known: Any = kind.__members__
            members = {name.lower(): m.value for name, m in known.items()}
            if node not in members.values() and str(node).lower() not in members:
                raise ConfigError(
                    f"{origin}: `{dotted(path)}` takes one of {listed(members.values())}."
                )
            return node if node in members.values() else members[str(node).lower()]
    only_text = all(kind in (str, pathlib.Path, type(None)) for kind in options)
    return origin.text if only_text and origin.text and not isinstance(node, str) else node


def instantiate(kind: type, tree: Section) -> Any:
    """An instance of the dataclass `kind`, with every value checked against its type."""
    try:
        # Not strict, because environment variables are text and `1e3` is a float.
        return msgspec.convert(thawed(tree), kind, strict=False, dec_hook=_custom)
    except msgspec.ValidationError as error:
        problem, _, at = str(error).partition(" - at `$")
        words = re.findall(r"\w+", at)
        node, origin, rest = tree, Origin(kind.__name__), words
        while rest and (found := child(node, rest)):
            origin = node.origins[found[0]] if isinstance(node, Section) else origin
            node, rest = node[found[0]], found[1]
        where = f"`{'.'.join(words)}`: " if words else ""
        way = " Put it in quotes." if problem.startswith("Expected `str") else ""
        raise ConfigError(f"{origin}: {where}{problem}.{way}") from None
    except TypeError as error:
        if "supported" not in str(error):  # It comes from the class's own `__post_init__`.
            raise
        raise ConfigError(
            f"A field of {kind.__name__} has a type that a config cannot hold: {error}."
        ) from None


def _custom(kind: type, value: Any) -> Any:
    if issubclass(kind, pathlib.PurePath):
        return kind(value)
    raise TypeError(f"a config cannot hold a {kind.__name__}")


def _fields(kind: type) -> dict[str, "dataclasses.Field[Any]"]:
    """Return the fields that the constructor takes, by name."""
    for field in dataclasses.fields(kind):
        if not field.init and field.default is field.default_factory is dataclasses.MISSING:
            field.default = None  # Otherwise msgspec requires a field that `__post_init__` sets.
    return {field.name: field for field in dataclasses.fields(kind) if field.init}


def _hints(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind)
    except NameError as error:
        raise ConfigError(
            f"The types of {kind.__name__}'s fields cannot be checked: {error}. Import or define "
            "that name at the top level of the module, and outside `if TYPE_CHECKING:`."
        ) from None


def _options(hint: Any) -> list[Any]:
    """List the types that a hint allows: `int | None` gives `int` and `NoneType`."""
    if isinstance(hint, typing.TypeAliasType):
        return _options(hint.__value__)
    generic = typing.get_origin(hint)
    if generic in (typing.Union, types.UnionType):
        return [option for part in typing.get_args(hint) for option in _options(part)]
    return [type(value) for value in typing.get_args(hint)] if generic is typing.Literal else [hint]


def _member(options: list[Any], key: Any, path: KeyPath, origin: Origin) -> Any:
    """The declared type of a field or an item."""
    for kind in options:
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            if key not in _fields(kind):
                raise ConfigError(
                    f"{origin}: `{dotted((*path, key))}` is not a field of {kind.__name__}."
                    f"{nearest(key, _fields(kind))}"
                )
            return _hints(kind)[key]
        if arguments := [part for part in typing.get_args(kind) if part is not ...]:
            by_position = typing.get_origin(kind) is tuple and isinstance(key, int)
            return arguments[min(key, len(arguments) - 1) if by_position else -1]
    return Any
