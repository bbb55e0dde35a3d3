"""Applying one `key=value`, `+key=value`, `~key` or `key=@file` to a tree."""

import contextlib
import re
from pathlib import Path
from typing import Any

from onward.config.layers import Layers, is_pending
from onward.config.read import SUFFIXES
from onward.config.read_yaml import bare_value, read_yaml
from onward.config.references import resolve
from onward.config.scalars import scalar
from onward.config.tree import (
    COMMAND_LINE,
    MAX_DEPTH,
    Ambiguous,
    KeyPath,
    Section,
    at_path,
    child,
    dotted,
    leaves,
    too_deep,
)
from onward.errors import ConfigError, nearest


def override(root: Section, argument: str, *, typed: bool = True) -> KeyPath | None:
    """Edit `root` in place, and return the path that was set. A removal returns None.

    With `typed`, the old value gives the type of the new one: `lr=1` gives 1.0 if `lr` was 0.1.
    """
    name, equals, text = argument.partition("=")
    adding, removing = name.startswith("+"), name.startswith("~")
    name = name.lstrip("+~")
    words = re.sub(r"\[(-?\d+)\]", r".\1", name).split(".")
    if not all(words) or bool(equals) == removing:
        raise ConfigError(f"`{name}` is not an override. Write key=value, +key=value or ~key.")
    if len(words) > MAX_DEPTH:
        raise too_deep(COMMAND_LINE)

    origin = COMMAND_LINE._replace(text=text)
    node: Any = root
    path: KeyPath = ()
    # List items have no origins of their own, so the nearest mapping and key hold theirs.
    owner = root, None
    while True:
        key, words = child(node, words) or _add_key(root, node, path, words, argument[:1])
        path = (*path, key)
        owner = (node, key) if isinstance(node, Section) else owner
        if not words:
            break
        if adding and node[key] is None:
            node[key] = Section()
        node = node[key]

    owner[0].origins[owner[1]] = origin if node is owner[0] else COMMAND_LINE
    if removing:
        del node[key]
        return None
    old = node[key] if typed else None
    if is_pending(old):
        old = at_path(resolve(root, strict=False), path)
    node[key] = _value(name, text, old, len(path))
    return path


def _add_key(
    root: Section, node: Any, path: KeyPath, words: list[str], sign: str
) -> tuple[Any, list[str]]:
    """Add a key that `node` lacks, if that is allowed. Return it and the remaining words."""
    name, parent, adding = dotted((*path, *words)), dotted(path), sign == "+"
    if isinstance(node, list):
        if adding and words[0] == str(len(node)):
            node.append(None)
            return len(node) - 1, words[1:]
        raise ConfigError(
            f"`{name}` does not exist: `{parent}` is a list of {len(node)}, counted from 0. "
            f"To append, write +{parent}.{len(node)}=VALUE."
        )
    if not isinstance(node, Section):
        raise ConfigError(
            f"`{name}` does not exist: `{parent}` is a single value or a reference. "
            f"Override `{parent}` as a whole, or the key that it refers to."
        )
    if adding or (*path, words[0])[0] == "onward":  # Settings need not be in the file.
        key = scalar(words[0]) if words[0].isdecimal() else words[0]
        node.put(key, Section() if words[1:] else None, COMMAND_LINE)
        return key, words[1:]
    known = {dotted(p[:n]) for p, _, _ in leaves(root) for n in range(1, len(p) + 1)}
    same_end = sorted(other for other in known if other.endswith(f".{name}"))
    hint = nearest(same_end[0] if same_end else name, known)
    way = "" if sign == "~" else f" To add it, write +{name}=VALUE."
    raise ConfigError(f"`{name}` is not in the config.{hint}{way}")


def _value(name: str, text: str, old: Any, depth: int) -> Any:
    """Read the `text` after the `=` as a value that can replace `old`."""
    if text.startswith("@") and (isinstance(old, dict) or text.lower().endswith(SUFFIXES)):
        return Layers().file(None, Path(text[1:]).expanduser(), None, depth)
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_text = type(old) is not Ambiguous and isinstance(old, str) and not is_pending(old)
    if is_text and not quoted:
        return None if text and scalar(text) is None else text
    source = f"{COMMAND_LINE.source} (`{name}`)"
    value = (
        read_yaml(text, source) if quoted or text[:1] in ("[", "{") else bare_value(text, source)
    )
    if isinstance(value, list) and isinstance(old, list) and old:
        like = old[0] if all(type(item) is type(old[0]) for item in old) else None
        value = [Layers().over(like, v) if type(v) is Ambiguous else v for v in value]
    value = Layers().over(None, value, COMMAND_LINE, depth)
    if isinstance(old, int | float) and is_pending(value):
        return Layers().over(old, value)
    if old is None or isinstance(old, str) or is_pending(value) or (value is None and text):
        return value
    return _like(old, value, name, text)


def _like(old: Any, value: Any, name: str, text: str) -> Any:
    """Convert `value` to the type of `old`, or raise if that is not possible."""
    converted: Any
    if isinstance(old, bool):
        converted, expected = _as_boolean(value), "true or false"
    elif isinstance(old, int | float):
        converted, expected = _as_number(old, value, text), "a number"
    elif isinstance(old, list):
        converted, expected = value if isinstance(value, list) else None, "a list such as [1,2]"
    elif isinstance(old, dict):
        converted = value if isinstance(value, dict) else None
        expected = f"a mapping: set {name}.KEY=VALUE, or swap it with {name}=@FILE"
    else:
        return value
    if converted is None:
        raise ConfigError(f"`{name}` cannot be `{text}`. It takes {expected}.")
    return converted


def _as_boolean(value: Any) -> bool | None:
    if isinstance(value, Ambiguous):
        return value.truth
    return bool(value) if isinstance(value, int) and value in (0, 1) else None


def _as_number(old: float, value: Any, text: str) -> float | None:
    if type(value) is int:
        return type(old)(value)
    if type(value) is not float and text.lstrip("+-").lower() not in ("inf", "nan"):
        return None
    # An integer stays one for `epochs=1e3`. But `weight_decay: 0` may be overridden with 0.1.
    with contextlib.suppress(OverflowError, ValueError):
        if isinstance(old, int) and int(value) == value:
            return int(value)
    return float(value)
