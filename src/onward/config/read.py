"""Reading one YAML, JSON or TOML file into a tree."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onward.config.read_yaml import read_yaml
from onward.config.tree import (
    MAX_BYTES,
    MAX_DEPTH,
    KeyPath,
    Origin,
    Section,
    Verbatim,
    brief,
    too_deep,
)
from onward.errors import ConfigError, nearest

_JSON_TOKEN = r'"(?:[^"\\]|\\.)*"(\s*:)?'
_TOML_NAME = r"""[\w-]+|"[^"\n]*"|'[^'\n]*'"""
_TOML_KEY = rf"(?:{_TOML_NAME})(?:[ \t]*\.[ \t]*(?:{_TOML_NAME}))*"
_TOML_TOKEN = (
    rf"^[ \t]*(?P<open>\[\[?)[ \t]*(?P<table>{_TOML_KEY})[ \t]*\]\]?[ \t]*(?:#.*)?$"
    rf"|^[ \t]*(?P<key>{_TOML_KEY})[ \t]*="
    r"""|"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|#.*"""
)
_TOML_TEXT = r""""{3}(?:\\.|[\s\S])*?"{3}|'{3}[\s\S]*?'{3}|#.*"""
_TOML_PART = r"""[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+'"""
# Text and comments match without the group, so that the dots in them do not count.
_LONG_TOML_KEY = (
    rf"{_TOML_TEXT}|((?:(?:{_TOML_PART})[ \t]*+\.[ \t]*+){{{MAX_DEPTH + 1}}})|{_TOML_PART}"
)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object with its repeated keys still in it."""


def _with_lines(pattern: str, text: str) -> Iterator[tuple[re.Match[str], int]]:
    line, position = 1, 0
    for match in re.finditer(pattern, text, re.MULTILINE):
        line += text.count("\n", position, match.start())
        position = match.start()
        yield match, line


def _located(node: Any, path: KeyPath, origin: Origin, line_of: Callable[[KeyPath], int]) -> Any:
    """Convert what `json` or `tomllib` gave to sections, with the line of each key.

    `line_of` is called once for each key, in the order of the file.
    """
    if not isinstance(node, dict | list):
        return node.isoformat() if hasattr(node, "isoformat") else node
    if len(path) >= MAX_DEPTH:
        raise too_deep(origin)
    if type(node) is list:
        return [_located(item, (*path, i), origin, line_of) for i, item in enumerate(node)]
    section = Section()
    for key, value in node.items() if isinstance(node, dict) else node:
        here = Origin(origin.source, line_of((*path, key)) or origin.line)
        section.put_once(key, _located(value, (*path, key), here, line_of), here, path)
    return section


def _read_json(text: str, source: str) -> Any:
    import json

    try:
        root = json.loads(text, object_pairs_hook=_Pairs) if text.strip() else None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{source}:{error.lineno}: not valid JSON: {error.msg}. JSON allows no comments, "
            "single quotes or trailing commas."
        ) from None
    lines = (line for match, line in _with_lines(_JSON_TOKEN, text) if match[1])
    return _located(root, (), Origin(source), lambda _: next(lines))


def _toml_lines(text: str) -> dict[KeyPath, int]:
    """Find the line of each table and key, which `tomllib` does not report."""
    lines: dict[KeyPath, int] = {}
    last_item: dict[KeyPath, int] = {}
    table: KeyPath = ()
    for match, line in _with_lines(_TOML_TOKEN, text):
        path = () if match["table"] else table
        names = re.findall(_TOML_NAME, match["table"] or match["key"] or "")
        for count, name in enumerate(names, 1):
            path = (*path, name.strip("\"'"))
            lines.setdefault(path, line)
            if match["open"] == "[[" and count == len(names):
                last_item[path] = last_item.get(path, -1) + 1
            if path in last_item:
                path = (*path, last_item[path])
        if match["table"]:
            table = path
    return lines


def _read_toml(text: str, source: str) -> Any:
    import tomllib

    # `tomllib` takes minutes over a key with 100,000 parts.
    for match, number in _with_lines(_LONG_TOML_KEY, text):
        if match[1]:
            raise too_deep(Origin(source, number))
    try:
        root = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        origin = Origin(source, int(line[1]) if line else 0)
        raise ConfigError(f"{origin}: not valid TOML: {error}.") from None
    lines = _toml_lines(text)
    return _located(root, (), Origin(source), lambda path: lines.get(path, 0))


_READERS = {".yaml": read_yaml, ".yml": read_yaml, ".json": _read_json, ".toml": _read_toml}
SUFFIXES = tuple(_READERS)


_files_read: set[str] = set()  # By this process, as real paths.


def files_read() -> set[str]:
    return set(_files_read)


def read_file(path: Path, named_at: Origin | None = None) -> Section:
    """Read the mapping in a file as it is written, without following its bases or references."""
    prefix = f"{named_at}: " if named_at else ""
    if path.suffix.lower() not in _READERS:
        raise ConfigError(f"{prefix}{path} is not a config: it must end in {', '.join(SUFFIXES)}.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is over {MAX_BYTES >> 20} MiB. Keep data out of configs.")
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        hint = nearest(path.name, (other.name for other in path.parent.glob("*.*")))
        raise ConfigError(f"{prefix}cannot read {path}: {error.strerror}.{hint}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    _files_read.add(os.path.realpath(path))
    return read_text(text, path)


def read_text(text: str, path: Path) -> Section:
    """Read the content of a file. `path` gives its format, and names it in errors."""
    source, text = str(path), text.removeprefix("\ufeff")
    _refuse_no_break_spaces(text, source)
    try:
        root = _READERS[path.suffix.lower()](text, source)
    except RecursionError:
        raise too_deep(Origin(source)) from None
    if root is None:
        return Section()
    if not isinstance(root, Section):
        raise ConfigError(f"{path} holds {brief(root)}, not a mapping. Write `key: value` lines.")
    _refuse_hydra(root)
    return root


def _refuse_no_break_spaces(text: str, source: str) -> None:
    """Text pasted from a web page often has no-break spaces, which YAML reads as part of a key."""
    for _, line in _with_lines(r'^[ -]*(?:"?[\w.-]+"? ?[:=])?\xa0', text) if "\xa0" in text else ():
        raise ConfigError(
            f"{source}:{line}: this line has a no-break space (U+00A0). Type a plain space instead."
        )


def _refuse_hydra(root: Section) -> None:
    entries = root.get("defaults")
    if not entries or not isinstance(entries, list):
        return
    groups = all(isinstance(e, str) or (isinstance(e, dict) and len(e) == 1) for e in entries)
    if groups and not any(type(key) is Verbatim and key == "defaults" for key in root):
        raise ConfigError(
            f"{root.origins['defaults']}: `defaults` is a Hydra defaults list. Compose the config "
            "with Hydra and pass the result to `onward.start`."
        )
