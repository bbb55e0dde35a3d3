"""Merging one tree over another, and following the files that a tree inherits from."""

import os
import re
from pathlib import Path
from typing import Any

from onward.config.read import SUFFIXES, read_file
from onward.config.tree import (
    BASE_KEYS,
    FINAL,
    MAX_BASES,
    MAX_DEPTH,
    MAX_VALUES,
    UNKNOWN,
    Ambiguous,
    ForScalar,
    Origin,
    Section,
    Verbatim,
    brief,
    too_deep,
    too_large,
)
from onward.errors import ConfigError

_DIRECTIVES = frozenset((*BASE_KEYS, "_delete_"))


class Layers:
    """Merges trees into a target, which it changes in place. The tree on top is only copied.

    A file is merged into a mapping only once, before all the files that inherit from it. So when
    two bases share a base of their own, the second does not undo what the first changed.

    One instance serves one config, because it counts files and values against the limits.
    """

    def __init__(self, *, inherit: bool = True) -> None:
        self._inherit = inherit
        self._chain: dict[str, Path] = {}
        self._values = 0
        self._bases = 0

    def file(self, target: Any, path: Path, at: Origin | None = None, depth: int = 0) -> Section:
        """Merge a file, after its bases, over `target`. `at` is the line that named the file."""
        identity = os.path.realpath(path)
        if identity in self._chain:
            chain = " -> ".join(map(str, (*self._chain.values(), path)))
            raise ConfigError(f"{at}: inheritance goes in a circle: {chain}. Remove one link.")
        if isinstance(target, Section) and at is not None and identity in target.bases:
            return target
        self._bases += 1
        if self._bases > MAX_BASES or len(self._chain) >= MAX_DEPTH:
            raise ConfigError(
                f"{at}: inherits from more than {MAX_BASES:,} files, or through more than "
                f"{MAX_DEPTH}. Look for files that include each other many times over."
            )
        self._chain[identity] = path
        merged: Section = self.over(target, read_file(path, at), Origin(str(path)), depth)
        del self._chain[identity]
        merged.bases.add(identity)
        return merged

    def over(self, below: Any, node: Any, origin: Origin = UNKNOWN, depth: int = 0) -> Any:
        """Merge `node` over `below`. Mappings merge, and any other value replaces the old one."""
        if self._values > MAX_VALUES:
            raise too_large(origin)
        if type(node) is Ambiguous:
            if isinstance(below, bool):
                return node.truth
            return str(node) if type(below) is str and not is_pending(below) else node
        if type(node) is str and isinstance(below, int | float | ForScalar):
            if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?,\d*", node):
                raise ConfigError(
                    f"{origin}: `{node}` replaces a number, but is text. Remove the comma, "
                    "or use a decimal point."
                )
            return ForScalar(node) if "${" in node else node
        if not isinstance(node, Section | list):
            return node
        if depth >= MAX_DEPTH:
            raise too_deep(origin)
        self._values += len(node)
        if isinstance(node, list):
            return [self.over(None, item, origin, depth + 1) for item in node]
        return self._mapping(below, node, depth)

    def _mapping(self, below: Any, node: Section, depth: int) -> Section:
        directives = {
            key: node[key]
            for key in node
            if key in _DIRECTIVES and self._is_directive(key, node[key])
        }
        # A `!ClassName` tag for another class drops the arguments of the inherited class.
        replaces = self._deletes(directives, node) or not isinstance(below, Section)
        if replaces or (node.tagged and below.get("_target_") != node["_target_"]):
            below = Section()
        target: Section = below
        for key, names in directives.items():
            for path in () if key == "_delete_" else _base_paths(key, names, node.origins[key]):
                target = self.file(target, path, node.origins[key], depth)
        for key, value in node.items():
            if key not in directives:
                origin = node.origins[key]
                is_final = type(value) in FINAL
                target[key] = (
                    value if is_final else self.over(target.get(key), value, origin, depth + 1)
                )
                target.origins[key] = origin
        return target

    def _is_directive(self, key: str, value: Any) -> bool:
        """Whether a key such as `_base_` tells how to merge, and is not one of the user's keys."""
        if type(key) is Verbatim:
            return False
        if key == "BASE" and self._inherit:  # Also an ordinary word, as in `BASE: resnet`.
            names = value if isinstance(value, list) else [value]
            return all(
                isinstance(n, str) and (not n or n.lower().endswith(SUFFIXES)) for n in names
            )
        return self._inherit or key == "_delete_"

    @staticmethod
    def _deletes(directives: dict[str, Any], node: Section) -> bool:
        value = directives.get("_delete_", False)
        if not isinstance(value, bool | Ambiguous):
            raise ConfigError(f"{node.origins['_delete_']}: `_delete_` takes true or false.")
        return value if isinstance(value, bool) else value.truth


def is_pending(value: Any) -> bool:
    """Whether `value` is a `???` or a reference, whose real value is not known yet."""
    return type(value) in (str, ForScalar) and (value == "???" or "${" in value)


def _base_paths(key: str, names: Any, origin: Origin) -> list[Path]:
    names = names if isinstance(names, list) else [names]
    for name in names:
        if name is not None and not isinstance(name, str):
            raise ConfigError(
                f"{origin}: `{key}` takes a path or a list of paths, not {brief(name)}."
            )
    folder = Path(origin.source).parent
    return [_tidy(folder / os.path.expanduser(name)) for name in names if name]


def _tidy(path: Path) -> Path:
    """Remove the `..` parts of `path`, unless a symbolic link would make that another file."""
    short = os.path.normpath(path)
    return Path(short) if os.path.realpath(short) == os.path.realpath(path) else path
