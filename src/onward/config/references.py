"""Resolving `${a.b}` and `${oc.env:NAME,default}`, in OmegaConf's syntax, after all merging."""

import os
import re
from typing import Any

from onward.config.scalars import scalar
from onward.config.tree import (
    FINAL,
    MAX_BYTES,
    MAX_DEPTH,
    MAX_VALUES,
    MISSING,
    UNKNOWN,
    Ambiguous,
    ForScalar,
    KeyPath,
    Origin,
    Section,
    Verbatim,
    child,
    dotted,
    too_deep,
    too_large,
)
from onward.errors import ConfigError, nearest

_MARK = re.compile(r"(\\*)\$\{|\}")


def resolve(root: Section, *, strict: bool = True) -> Section:
    """Return a copy of `root` in which each reference is replaced by its value.

    A broken reference, a `???` or a bare `yes` is an error if `strict`, and else stays as text.
    """
    resolved: Section = _Resolver(root, strict).value(root, (), UNKNOWN, 0)
    return resolved


class _Resolver:
    def __init__(self, root: Section, strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._chain: list[KeyPath] = []
        self._scalars: dict[KeyPath, Any] = {}
        self._values = 0
        self._characters = 0

    def value(self, node: Any, path: KeyPath, origin: Origin, depth: int) -> Any:
        if self._values > MAX_VALUES:
            raise too_large(origin)
        if isinstance(node, str):
            if type(node) is Verbatim or not (
                type(node) is Ambiguous or node == MISSING or "${" in node
            ):
                return str(node)
            try:
                return self._special_text(node, path, origin, depth)
            except ConfigError:
                if self._strict or self._chain or self._values > MAX_VALUES:
                    raise
                return str(node)
        if not isinstance(node, Section | list):
            return node
        if depth >= MAX_DEPTH:
            raise too_deep(origin)
        self._values += len(node)
        if isinstance(node, list):
            return [self.value(item, (*path, i), origin, depth + 1) for i, item in enumerate(node)]
        return self._section(node, path, depth)

    def _section(self, node: Section, path: KeyPath, depth: int) -> Section:
        section = Section()
        for key, item in node.items():
            here = node.origins[key]
            if type(item) in (str, ForScalar) and "${" in item:
                here = here._replace(text=item)
            key = str(key) if type(key) is Verbatim else key
            section[key] = (
                item if type(item) in FINAL else self.value(item, (*path, key), here, depth + 1)
            )
            section.origins[key] = here
        return section

    def _special_text(self, text: str, path: KeyPath, origin: Origin, depth: int) -> Any:
        """Resolve text that has a reference. Raise for a `???` or a bare `yes`."""
        name = dotted(path)
        if isinstance(text, Ambiguous):
            raise ConfigError(
                f"{origin}: `{name}` is `{text}`, which could be a boolean or text. "
                f"Write {str(text.truth).lower()}, or put it in quotes."
            )
        if text == MISSING:
            raise ConfigError(f"{origin}: `{name}` is `???` and must be given: pass {name}=VALUE.")
        if path in self._scalars:
            return self._scalars[path]
        if path in self._chain:
            chain = " -> ".join(map(dotted, (*self._chain[self._chain.index(path) :], path)))
            raise ConfigError(f"{origin}: references go in a circle: {chain}. Give one a value.")
        if len(self._chain) >= MAX_DEPTH:
            raise too_deep(origin)
        self._chain.append(path)
        try:
            value = self._expand(text, path, origin, depth)
        finally:
            self._chain.pop()
        if isinstance(text, ForScalar) and isinstance(value, str):  # From the environment.
            value = scalar(value)
            value = value.truth if isinstance(value, Ambiguous) else value
        if not isinstance(value, Section | list):
            self._scalars[path] = value
        return value

    def _expand(self, text: str, path: KeyPath, origin: Origin, depth: int) -> Any:
        """Replace each `${...}`. A lone reference keeps its type, and others become text."""
        # A stack: the pieces of text outside any reference, then those inside each open `${`.
        open_parts: list[list[Any]] = [[]]
        position = 0
        for mark in _MARK.finditer(text):
            open_parts[-1].append(text[position : mark.start()])
            position = mark.end()
            if mark[0] != "}":
                pairs, escaped = divmod(len(mark[1]), 2)
                open_parts[-1].append("\\" * pairs + "${" * escaped)
                if not escaped:
                    open_parts.append([])
            elif len(open_parts) == 1:
                open_parts[0].append("}")
            else:
                inside = "".join(map(str, open_parts.pop())).strip()
                open_parts[-1].append(self._follow(inside, path, origin, depth))
                if len(open_parts) == 1 and position == len(text) and text.startswith("${"):
                    parts = open_parts[0]
                    if len(parts) == 3:  # Two empty pieces, and then the lone reference's value.
                        return parts[2]
        if len(open_parts) > 1:
            raise ConfigError(
                f"{origin}: `{dotted(path)}` has a `${{` with no `}}`. Close it, or write `\\${{`."
            )
        pieces = [*map(str, open_parts[0]), text[position:]]
        self._characters += sum(map(len, pieces))
        if self._characters > MAX_BYTES:
            raise ConfigError(f"{origin}: references expand to over {MAX_BYTES >> 20} MiB of text.")
        return "".join(pieces)

    def _follow(self, reference: str, path: KeyPath, origin: Origin, depth: int) -> Any:
        """Return the value of one reference, given the text between its braces."""
        where = f"{origin}: `{dotted(path)}`"
        resolver, colon, arguments = reference.partition(":")
        if colon and resolver == "oc.env":
            return _environment(arguments, where)
        if colon:
            raise ConfigError(
                f"{where} uses the resolver `{resolver}`, and only `oc.env` is known here. "
                "Compose the config with Hydra or OmegaConf and pass the result to `onward.start`."
            )
        name = re.sub(r"\[([^]]*)\]", r".\1", reference.lstrip(".")).lstrip(".")
        dots = len(reference) - len(reference.lstrip("."))
        at = path[:-dots] if dots else ()
        node: Any = self._root
        for key in at:
            node = node[key]
        words, there = name.split("."), origin
        while words:
            if type(node) is str and "${" in node:  # The path leads through another reference.
                node = _verbatim(self.value(node, at, there, depth))
            found = child(node, words) if dots <= len(path) else None
            if found is None:
                hint = nearest(words[0], node if isinstance(node, dict) else ())
                if reference in os.environ:
                    hint = f" For the environment variable, write ${{oc.env:{reference}}}."
                raise ConfigError(
                    f"{where} refers to `{reference}`, which is not in the config."
                    + (hint or " Add it, or compose this file with the one that has it.")
                )
            key, words = found
            there = node.origins[key] if isinstance(node, Section) else there
            node, at = node[key], (*at, key)
        return self.value(node, at, there, depth)


def _verbatim(node: Any) -> Any:
    """Mark the text in a resolved node, so that resolving it again changes nothing."""
    if isinstance(node, list):
        return [_verbatim(item) for item in node]
    if isinstance(node, Section):
        node.update({key: _verbatim(item) for key, item in node.items()})
    return Verbatim(node) if isinstance(node, str) else node


def _environment(arguments: str, where: str) -> str | None:
    name, comma, default = (part.strip() for part in arguments.partition(","))
    if name in os.environ:
        return os.environ[name]
    if not comma:
        raise ConfigError(
            f"{where} needs the environment variable {name}. Set it, or give a default: "
            f"${{oc.env:{name},DEFAULT}}."
        )
    if len(default) > 1 and default[0] == default[-1] and default[0] in "'\"":
        return default[1:-1]
    return None if default == "null" else default
