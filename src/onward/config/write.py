"""Writing a tree as YAML that reads back equal."""

import json
import math
from collections.abc import Iterator
from typing import Any

import yaml

from onward.config.layers import is_pending
from onward.config.scalars import scalar
from onward.config.tree import BASE_KEYS

_SPECIAL_KEYS = (*BASE_KEYS, "_delete_", "defaults")


class Placeholder(str):
    """A `???` or a reference that keeps its meaning when it is read back.

    Ordinary text that looks like one is written with `!!str`, so that it stays text.
    """


def flat(node: Any, name: str = "") -> dict[str, str]:
    """Return each value as JSON under its dotted name. A list of plain values is one value.

    Examples:
        >>> flat({"optim": {"betas": [0.9, 0.99]}, "layers": [{"size": 8}]})
        {'optim.betas': '[0.9, 0.99]', 'layers.0.size': '8'}
    """
    nested = isinstance(node, list) and any(isinstance(item, dict) for item in node)
    if not nested and not (isinstance(node, dict) and (node or not name)):
        return {name: json.dumps(node, ensure_ascii=False)}
    members = node.items() if isinstance(node, dict) else enumerate(node)
    parts = (flat(item, f"{name}.{key}" if name else str(key)) for key, item in members)
    return {key: text for part in parts for key, text in part.items()}


def to_yaml(node: Any) -> str:
    """Plain values, dicts and lists as YAML."""
    start = yaml.StreamStartEvent(), yaml.DocumentStartEvent()
    events = (*start, *_events(node), yaml.DocumentEndEvent(), yaml.StreamEndEvent())
    text: str = yaml.emit(events, Dumper=yaml.CSafeDumper, width=2**30, allow_unicode=True)
    return text


def _events(node: Any) -> Iterator[yaml.Event]:
    if isinstance(node, dict):
        yield yaml.MappingStartEvent(None, None, True, flow_style=False)
        for key, value in node.items():
            yield _scalar(key, verbatim=key in _SPECIAL_KEYS)
            yield from _events(value)
        yield yaml.MappingEndEvent()
    elif isinstance(node, list):
        one_line = not any(isinstance(item, dict | list) for item in node)
        yield yaml.SequenceStartEvent(None, None, True, flow_style=one_line)
        for item in node:
            yield from _events(item)
        yield yaml.SequenceEndEvent()
    else:
        yield _scalar(node, verbatim=is_pending(node))


def _scalar(value: Any, verbatim: bool) -> yaml.ScalarEvent:
    if not isinstance(value, str):
        return yaml.ScalarEvent(None, None, (True, False), _spelling(value))
    text = str(value)
    if verbatim:
        return yaml.ScalarEvent(None, "tag:yaml.org,2002:str", (False, False), text, style='"')
    # Text that starts with a digit is quoted, because other YAML readers take `1:30` for 90.
    bare = type(scalar(text)) is str and text[0] not in "(<=0123456789" and text.isprintable()
    return yaml.ScalarEvent(None, None, (bare, True), text, style=None if bare else '"')


def _spelling(value: bool | int | float | None) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    text = repr(value)
    if isinstance(value, int):
        return text
    if not math.isfinite(value):
        return text.replace("inf", ".inf").replace("nan", ".nan")
    return text if "." in text else text.replace("e", ".0e")  # YAML 1.1 needs the point.
