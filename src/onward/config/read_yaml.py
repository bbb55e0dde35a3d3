"""Reading YAML text into a tree.

This works on the parser's events, because they carry line numbers and construct no Python objects.
It can also stop before deep nesting crashes the parser, or nested aliases fill the memory.
"""

import re
from typing import Any

import yaml

from onward.config.scalars import scalar
from onward.config.tree import (
    MAX_DEPTH,
    MAX_VALUES,
    Ambiguous,
    KeyPath,
    Origin,
    Section,
    Verbatim,
    too_deep,
    too_large,
)
from onward.errors import ConfigError

_STANDARD = "tag:yaml.org,2002:"
_TYPES = {"int": int, "float": float, "bool": bool, "null": type(None)}
_CLASS_TAG = re.compile(r"!([A-Za-z_][\w.]*)")
_QUOTED_OR_PARENTHESIS = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')|[()]""")
_MERGE = object()


def read_yaml(text: str, source: str) -> Any:
    """Read the one document in `text`. Do not edit the result: aliases share their nodes."""
    try:
        return _Reader(text, source).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        if _is_too_deep(error):
            raise too_deep(Origin(source, line)) from None
        context = f" ({error.context})" if error.context else ""
        raise ConfigError(
            f"{Origin(source, line)}: not valid YAML: {error.problem}{context}. Check the "
            "indentation (spaces, not tabs), the quotes and the brackets."
        ) from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _is_too_deep(error: yaml.YAMLError) -> bool:
    """The parser reads ahead, so newer versions reach their own limit on depth before ours."""
    return "nesting depth" in str(error)


def bare_value(text: str, source: str) -> Any:
    """Read an unquoted value: a scalar, or a Python tuple, which becomes a list."""
    if text[:1] != "(" or text[-1] != ")" or not ("," in text or text == "()"):
        return scalar(text)
    brackets = _QUOTED_OR_PARENTHESIS.sub(lambda m: m[1] or "[]"[m[0] == ")"], text)
    try:
        items = _Reader(brackets, source).document()
    except yaml.YAMLError as error:
        if _is_too_deep(error):
            raise too_deep(Origin(source)) from None
        return text
    return items if isinstance(items, list) else text


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        self._next: Any = yaml.CBaseLoader(text).get_event
        self._source = source
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0  # Counted as if every alias were written out.

    def document(self) -> Any:
        self._next()
        root = None
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent | yaml.DocumentEndEvent):
                continue
            node = self._node(event, (), False)
            if root is not None and node is not None:
                raise self._error(event, "a second document begins here. Give each its own file.")
            root = root if node is None else node
        return root

    def _origin(self, event: Any) -> Origin:
        return Origin(self._source, event.start_mark.line + 1)

    def _error(self, event: Any, message: str) -> ConfigError:
        return ConfigError(f"{self._origin(event)}: {message}")

    def _node(self, event: Any, path: KeyPath, in_flow: bool) -> Any:
        kind, before = type(event), self._values
        self._values += 1
        if self._values > MAX_VALUES:
            raise too_large(self._origin(event))
        if kind is yaml.AliasEvent:
            return self._alias(event)
        if kind is yaml.ScalarEvent:
            node = self._scalar(event, in_flow)
        elif len(path) >= MAX_DEPTH:
            raise too_deep(self._origin(event))
        elif kind is yaml.MappingStartEvent:
            node = self._mapping(event, path)
        else:
            node = self._list(event, path)
        if event.anchor is not None:
            self._anchors[event.anchor] = node, self._values - before
        return node

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise self._error(
                event,
                f"`*{event.anchor}` has no finished `&{event.anchor}` before it. Define the "
                "anchor first, outside this value, or put the text in quotes.",
            )
        node, size = self._anchors[event.anchor]
        self._values += size - 1
        if self._values > MAX_VALUES:
            raise too_large(self._origin(event))
        return node

    def _scalar(self, event: Any, in_flow: bool) -> Any:
        text: str = event.value
        if event.tag is not None:
            return self._tagged_scalar(event)
        if event.style:
            return text
        if in_flow and text[:1] == "(" and ")" not in text:
            raise self._error(
                event, f"`{text}, ...)` is split at its commas inside [] or {{}}. Write it with []."
            )
        return bare_value(text, self._source)

    def _tagged_scalar(self, event: Any) -> Any:
        name = event.tag.removeprefix(_STANDARD)
        if name in ("str", "!"):
            return Verbatim(event.value)
        if name in _TYPES:
            value = scalar(event.value)
            if isinstance(value, Ambiguous):
                value = value.truth
            if name == "float" and type(value) is int:
                value = float(value)
            if type(value) is not _TYPES[name]:
                raise self._error(event, f"`{event.value}` is not a valid !!{name}.")
            return value
        if event.value:
            raise self._bad_tag(event)
        return self._section(event)

    def _bad_tag(self, event: Any) -> ConfigError:
        tag = event.tag.replace(_STANDARD, "!!")
        if "python" in tag:
            return self._error(
                event, f"the tag `{tag}` would run Python code. Write out the value it stands for."
            )
        return self._error(
            event,
            f"the tag `{tag}` is not supported here. `!ClassName` goes on a mapping, and `_base_` "
            "includes another file.",
        )

    def _section(self, event: Any) -> Section:
        if event.tag in (None, f"{_STANDARD}map"):
            return Section()
        if not (name := _CLASS_TAG.fullmatch(event.tag)):
            raise self._bad_tag(event)
        section = Section(tagged=True)
        section.put("_target_", name[1], self._origin(event))
        return section

    def _list(self, start: Any, path: KeyPath) -> list[Any]:
        if start.tag not in (None, f"{_STANDARD}seq"):
            raise self._bad_tag(start)
        items: list[Any] = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            items.append(self._node(event, (*path, len(items)), start.flow_style))
        return items

    def _mapping(self, start: Any, path: KeyPath) -> Section:
        section, merged = self._section(start), []
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._key(event, path)
            value = self._node(self._next(), (*path, key), start.flow_style)
            if start.flow_style and value is None and ":" in str(key) and not event.style:
                raise self._error(
                    event, f"`{key}` is read as one word. Put a space after the colon."
                )
            if key is not _MERGE:
                section.put_once(key, value, self._origin(event), path)
                continue
            merged += value if isinstance(value, list) else [value]
            if not all(isinstance(other, Section) for other in merged):
                raise self._error(event, "`<<` takes a mapping or a list of mappings.")
        if not merged:
            return section
        whole = Section(tagged=section.tagged)
        for other in (*reversed(merged), section):
            whole.update(other)
            whole.origins.update(other.origins)
        return whole

    def _key(self, event: Any, path: KeyPath) -> Any:
        key = self._node(event, (*path, "?"), False)
        if isinstance(key, dict | list):
            raise self._error(event, "a key must be text or a number. Put it in quotes.")
        if key == "<<" and event.implicit[0]:
            return _MERGE
        return str(key) if type(key) is Ambiguous else key
