"""A config while it is being put together: mappings that remember where each value came from."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from onward.errors import ConfigError

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 500_000
MAX_BASES = 1_000

MISSING = "???"
BASE_KEYS = ("_base_", "_BASE_", "BASE")

FINAL = frozenset((int, float, bool, type(None)))  # Merging and resolving skip these.

KeyPath = tuple[Any, ...]


class Origin(NamedTuple):
    """Where a value was written. For an override or a reference, `text` is what was typed."""

    source: str
    line: int = 0
    text: str | None = None

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


UNKNOWN = Origin("the config")
COMMAND_LINE = Origin("the command line")


class Section(dict[Any, Any]):
    """A mapping with the origin of each key. Items of a list have the origin of the list."""

    __slots__ = ("bases", "origins", "tagged")

    def __init__(self, tagged: bool = False) -> None:
        self.origins: dict[Any, Origin] = {}
        self.bases: set[str] = set()  # The files already merged in, so that each is merged once.
        self.tagged = tagged  # Whether its `_target_` was written as a `!ClassName` tag.

    def put(self, key: Any, value: Any, origin: Origin) -> None:
        self[key] = value
        self.origins[key] = origin

    def put_once(self, key: Any, value: Any, origin: Origin, path: KeyPath) -> None:
        """Add a key from a file. Raise if the file already gave that key another value."""
        if key in self and repr(self[key]) != repr(value):
            raise ConfigError(
                f"{origin}: `{dotted((*path, key))}` is set twice ({brief(self[key])} on line "
                f"{self.origins[key].line}, {brief(value)} here). Remove one."
            )
        self[key] = value
        self.origins[key] = origin


class Ambiguous(str):
    """A bare yes, no, on or off. The old value or a type decides if it is a boolean or text."""

    @property
    def truth(self) -> bool:
        return self.lower() in ("yes", "on")


class ForScalar(str):
    """A reference that replaces a number or a boolean. If it gives the text `8`, that means 8."""


class Verbatim(str):
    """Text with no special meaning, even if it reads `???`, `${a}` or `_base_`."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def brief(value: Any) -> str:
    """Describe a value in at most 40 characters, for a message."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return repr(value) if len(repr(value)) <= 40 else f"{repr(value)[:37]}..."


def leaves(
    node: Any, path: KeyPath = (), origin: Origin = UNKNOWN
) -> Iterator[tuple[KeyPath, Any, Origin]]:
    """Each scalar and each empty container below `node`, with its path and origin."""
    if isinstance(node, dict) and (node or not path):
        origins = getattr(node, "origins", {})
        for key, value in node.items():
            yield from leaves(value, (*path, key), origins.get(key, origin))
    elif isinstance(node, list) and node:
        for index, value in enumerate(node):
            yield from leaves(value, (*path, index), origin)
    else:
        yield path, node, origin


def at_path(node: Any, path: Iterable[Any]) -> Any:
    for key in path:
        node = node[key]
    return node


def child(node: Any, words: list[str]) -> tuple[Any, list[str]] | None:
    """The key or index of `node` that starts a dotted path, and the words left over.

    Keys may be numbers, and may contain dots themselves: the longest match wins.
    """
    if isinstance(node, list):
        found = words[0].removeprefix("-").isdecimal() and -len(node) <= int(words[0]) < len(node)
        return (int(words[0]) % len(node), words[1:]) if found else None
    if not isinstance(node, dict):
        return None
    for keys in (node, None):
        keys = keys or {str(key): key for key in node}
        for count in range(len(words), 0, -1):
            if (name := ".".join(words[:count])) in keys:
                return (name if keys is node else keys[name]), words[count:]
    return None


def too_deep(origin: Origin) -> ConfigError:
    return ConfigError(f"{origin}: nested more than {MAX_DEPTH} levels deep. Flatten the config.")


def too_large(origin: Origin) -> ConfigError:
    return ConfigError(
        f"{origin}: the config expands to more than {MAX_VALUES:,} values. Look for aliases or "
        "references that multiply, and keep data in a file of its own."
    )
