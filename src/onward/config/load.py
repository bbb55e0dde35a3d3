"""`load_config`, `merge` and `fill`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onward.config.frozen import Config, path_of, thawed, tree_of
from onward.config.layers import Layers
from onward.config.overrides import override
from onward.config.references import resolve
from onward.config.tree import Section
from onward.errors import ConfigError


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read a YAML, JSON or TOML file with its bases, apply `overrides`, and resolve references.

    Each override is `key=value`, `+key=value`, `~key` or `key=@file`. No code is run.
    """
    tree = Layers().file(None, Path(path).expanduser())
    for argument in [overrides] if isinstance(overrides, str) else overrides:
        override(tree, argument)
    return Config(resolve(tree))


def merge(*mappings: Mapping[Any, Any]) -> Any:
    """Merge mappings recursively into a new one. Later values win, and lists are replaced.

    The result is a `Config` if any argument is one, and otherwise a dict.

    Examples:
        >>> merge({"a": {"b": 1, "c": [1]}}, {"a": {"c": [2]}})
        {'a': {'b': 1, 'c': [2]}}
    """
    merged = _like(mappings, _merged(*(_section(mapping, "merge") for mapping in mappings)))
    for source in mappings:  # What is made of a parsed config was asked for in the same way.
        if isinstance(source, Config) and "_invocation" in vars(source):
            vars(merged).setdefault("_invocation", vars(source)["_invocation"])
    return merged


def fill(section: Mapping[Any, Any], key: str = "base") -> Any:
    """Merge `section[key]` under each sibling mapping, and each mapping in a sibling list.

    The result is new, and has no `key`.

    Examples:
        >>> fill({"base": {"lr": 0.1}, "head": {}, "tails": [{"lr": 0.2}]})
        {'head': {'lr': 0.1}, 'tails': [{'lr': 0.2}]}
    """
    tree = _section(section, "fill")
    base = Section() if tree.get(key) is None else _section(tree[key], f"fill's `{key}`")

    def filled(node: Any) -> Any:
        return _merged(base, node) if isinstance(node, Section) else node

    result = Section()
    for name, node in tree.items():
        if name != key:
            node = [filled(item) for item in node] if isinstance(node, list) else filled(node)
            result.put(name, node, tree.origins[name])
    return _like([section], result)


def _section(mapping: Any, taker: str) -> Section:
    if not isinstance(mapping, Mapping):
        raise ConfigError(f"{taker} must be given a mapping, not {type(mapping).__name__}.")
    if isinstance(mapping, Config):
        mapping.to_dict()  # What the script reads from the copy cannot be followed back.
    tree: Section = mapping if isinstance(mapping, Section) else tree_of(mapping)
    return tree


def _merged(*trees: Section) -> Section:
    layers, target = Layers(inherit=False), Section()
    for tree in trees:
        target = layers.over(target, tree)
    return target


def _like(sources: Iterable[Mapping[Any, Any]], tree: Section) -> Any:
    for source in sources:
        if isinstance(source, Config):
            return Config(tree, path_of(source))
    return thawed(tree)
