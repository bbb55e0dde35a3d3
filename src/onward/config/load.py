"""`load_config`, `merge` and `fill`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onward.config.frozen import (
    Config,
    attach_invocation,
    attached_invocation,
    path_of,
    thawed,
    tree_of,
)
from onward.config.layers import Layers
from onward.config.overrides import override
from onward.config.references import resolve
from onward.config.tree import Section
from onward.errors import ConfigError


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read a config file with its bases, apply overrides, and resolve its references.

    Loading runs no code from the file.

    Args:
        path: A YAML, JSON or TOML file.
        overrides: Changes to make, in order. Each is `key=value`, `+key=value` to add a key, `~key`
            to remove one, or `key=@file` to replace a section with a file.

    Returns:
        The finished, read-only config.

    Raises:
        ConfigError: If a file or an override cannot be understood. It names the file and the line.

    Examples:
        >>> _ = Path("small.yaml").write_text("{root: /data, train: '${root}/train'}")
        >>> load_config("small.yaml", ["root=/small"]).train
        '/small/train'
    """
    tree = Layers().file(None, Path(path).expanduser())
    for argument in [overrides] if isinstance(overrides, str) else overrides:
        override(tree, argument)
    return Config(resolve(tree))


def merge(*mappings: Mapping[Any, Any]) -> Any:
    """Merge mappings recursively into a new one.

    Args:
        *mappings: The mappings, which are not changed. A later value replaces an earlier one, and
            a list is replaced as a whole.

    Returns:
        A `Config` if any argument is one, and otherwise a dict.

    Raises:
        ConfigError: If an argument is not a mapping.

    Examples:
        >>> merge({"a": {"b": 1, "c": [1]}}, {"a": {"c": [2]}})
        {'a': {'b': 1, 'c': [2]}}
    """
    merged = _like(mappings, _merged(*(_section(mapping, "merge") for mapping in mappings)))
    # The flags that were parsed with a config also hold for a changed copy of it.
    if invocation := next(filter(None, map(attached_invocation, mappings)), None):
        attach_invocation(merged, invocation)
    return merged


def fill(section: Mapping[Any, Any], key: str = "base") -> Any:
    """Use one entry of a section as the defaults of the others.

    Args:
        section: A mapping, which is not changed. The defaults are merged under each mapping in it,
            and under each mapping in its lists. Other values stay as they are.
        key: The entry that holds the defaults. If it is missing or null, there are none.

    Returns:
        A copy of `section` without `key`: a `Config` if `section` is one, and otherwise a dict.

    Raises:
        ConfigError: If `section` or its defaults are not a mapping.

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


def _section(mapping: Any, caller: str) -> Section:
    if not isinstance(mapping, Mapping):
        raise ConfigError(f"{caller} must be given a mapping, not {type(mapping).__name__}.")
    if isinstance(mapping, Config):
        mapping.to_dict()  # Reads of the copy cannot be traced, so mark every key as read.
    tree: Section = mapping if isinstance(mapping, Section) else tree_of(mapping)
    return tree


def _merged(*trees: Section) -> Section:
    layers, target = Layers(inherit=False), Section()
    for tree in trees:
        target = layers.over(target, tree)
    return target


def _like(sources: Iterable[Mapping[Any, Any]], tree: Section) -> Any:
    """Return `tree` as a `Config` if one of its `sources` is one, and otherwise as a dict."""
    for source in sources:
        if isinstance(source, Config):
            return Config(tree, path_of(source))
    return thawed(tree)
