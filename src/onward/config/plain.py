"""Converting whatever a script uses as its config to plain values, which can be stored."""

import argparse
import dataclasses
import enum
import os
from collections.abc import Mapping, Set
from typing import Any

from onward.config.frozen import Config, is_list, tree_of
from onward.config.tree import MAX_DEPTH, UNKNOWN, KeyPath, Section, dotted, too_deep
from onward.errors import ConfigError


def plain_tree(config: Any) -> Section:
    """Convert a mapping, a dataclass instance, a namespace or None to a tree."""
    tree = plain({} if config is None else config)
    if not isinstance(tree, Section):
        raise ConfigError(
            f"A config is a mapping, a dataclass instance or a Namespace, not "
            f"{type(config).__name__}. To read a file, pass `onward.load_config(path)`."
        )
    return tree


def take_origins(tree: Any, source: Any) -> None:
    """Copy the origin from `source` to each value of `tree` that is the same in both."""
    if isinstance(tree, list) and isinstance(source, list):
        for pair in zip(tree, source, strict=False):
            take_origins(*pair)
    elif isinstance(tree, Section) and isinstance(source, Section):
        for key in tree.keys() & source.keys():
            take_origins(tree[key], source[key])
            if tree[key] == source[key]:
                tree.origins[key] = source.origins[key]


def plain(value: Any, path: KeyPath = ()) -> Any:
    """Convert a value to sections, lists, text, numbers, booleans and None."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if len(path) > MAX_DEPTH:
        raise too_deep(UNKNOWN)
    if (members := _members(value)) is not None:
        section, origins = Section(), getattr(members, "origins", {})
        for key, item in members.items():
            name = plain(key, path)
            name = str(name) if isinstance(name, list | dict) else name
            section.put(name, plain(item, (*path, name)), origins.get(key, UNKNOWN))
        return section
    if isinstance(value, Set):
        return sorted((plain(item, path) for item in value), key=repr)
    if is_list(value) or isinstance(value, tuple | range):
        return [plain(item, (*path, i)) for i, item in enumerate(value)]
    if isinstance(value, enum.Enum):
        return plain(value.value, path)
    if hasattr(value, "__qualname__"):  # A class or a function.
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "tolist"):  # An array or one of its scalars.
        return plain(value.tolist(), path)
    return _as_text(value, path)


def _as_text(value: Any, path: KeyPath) -> str:
    text = str(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if " at 0x" in text:
        raise ConfigError(
            f"`{dotted(path)}` in the config is a {type(value).__name__}, which prints as a memory "
            "address, so the next attempt would not recognize the config. Put its name or its "
            "arguments there instead."
        )
    return text


def _members(value: Any) -> Mapping[Any, Any] | None:
    """Return the keys and values of anything that is stored as a mapping, and otherwise None."""
    if isinstance(value, Config):
        tree: Section = tree_of(value)
        return tree
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)}
    if isinstance(value, argparse.Namespace) or type(value).__name__ == "SimpleNamespace":
        return dict(vars(value))
    return None
