"""The secrets of a config, and keeping them out of whatever is stored or shown."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from onward.config import secret_patterns as patterns
from onward.config.secret_patterns import PATTERNS, SHORTEST, may_be_secret
from onward.config.tree import MISSING, UNKNOWN, KeyPath, Origin, Section, dotted, leaves
from onward.config.write import Placeholder

_SEALED = f"{MISSING} "
_SHORTEST_WORD = 12  # Of a secret with several words, which `pprint` may wrap.


class _Mask:
    """Replaces the secret parts of a config's values with `???`."""

    def __init__(
        self, rules: patterns.Patterns, in_config: set[str], searched: Iterable[str]
    ) -> None:
        self._rules, self._in_config = rules, sorted(in_config)
        self._searched = _longest_first(set(searched))

    def __call__(self, path: KeyPath, value: Any, origin: Origin) -> Any:
        if self._rules.is_secret_at(path, value):
            return MISSING
        if not isinstance(value, str):
            return value
        for secret in self._searched:
            value = value.replace(secret, MISSING)
        if "://" in value or self._rules is PATTERNS:
            value = self._rules.hide_in(value)
        for name in _names_referred_to(origin):
            for secret in self._in_config:  # A reference may bring in a short secret.
                if self._rules.is_secret_at(tuple(name.split(".")), secret):
                    value = value.replace(secret, MISSING)
        return value


class Secrets:
    """The secrets of one config, and of the environment that it may have taken them from.

    Attributes:
        in_config: The config's secret values, and the doubtful ones that are hidden like them.
        variables: The environment's secret variables, by name.
    """

    def __init__(self, tree: Section, known: Iterable[str] = ()) -> None:
        """Find the secrets in `tree`. Those in `known` are hidden too, under any key."""
        self._tree = tree
        self.variables = {name: text for name, text in os.environ.items() if _hides(name, text)}
        self._sure = set(_secrets_in(tree, PATTERNS))
        doubtful = set(known)
        for path, value, origin in leaves(tree):
            self._sure.update(filter(None, map(self.variables.get, _names_referred_to(origin))))
            if path and may_be_secret("_".join(map(str, path[-2:])), value):
                doubtful.add(value)
        self.in_config = frozenset(self._sure | doubtful)
        self._hidden = _Mask(PATTERNS, self._sure, {*self.in_config, *self.variables.values()})
        every = (*self.in_config, *self.variables.values())
        self._searched = _longest_first({form for text in every for form in _forms_of(text)})

    def scrub(self, text: str) -> str:
        """Replace each known secret in `text` with `???`, and whatever has the form of one."""
        for secret in self._searched:
            text = text.replace(secret, MISSING)
        return PATTERNS.hide_in(text)

    def scrub_assignments(self, text: str, *, source: bool = False) -> str:
        """Scrub `text`, and also hide whatever follows a name such as `password:`.

        This finds a secret that a file holds but the run never saw, because it was overridden. If
        `text` is Python `source`, only a quoted string counts as a value.
        """

        def hide(match: re.Match[str]) -> str:
            is_secret = _hides(match[1], match[2]) and match[2] != "$"
            return patterns.hide_last_group(match) if is_secret else match[0]

        text = patterns.LOGIN.sub(patterns.hide_last_group, self.scrub(text))
        if source:
            return patterns.hide_in_telling_lines(patterns.LITERAL.sub(hide, text))
        return patterns.ASSIGNMENT.sub(hide, text)

    def scrub_command(self, words: list[str]) -> list[str]:
        """Scrub a command line, in which a secret may follow `key=` or `--key`."""
        scrubbed = []
        for before, word in zip(["", *words], words, strict=False):
            key, equals, value = word.partition("=")
            if equals and PATTERNS.is_secret_at(tuple(key.lstrip("+-").split(".")), value):
                word = word if "${" in value and self.scrub(word) == word else f"{key}={MISSING}"
            elif before.startswith("--") and "=" not in before and _hides(before[2:], word):
                word = MISSING
            scrubbed.append(self.scrub_assignments(word))
        return scrubbed

    def shown(self, node: Any, path: KeyPath = ()) -> Any:
        """The config, or the part of it at `path`, with `???` for all that is hidden."""
        return _mapped(node, path, UNKNOWN, self._hidden)

    def storable(self) -> dict[Any, Any]:
        """The config with each secret replaced by the reference that gave it, or else `???`."""

        def leaf(path: KeyPath, value: Any, origin: Origin) -> Any:
            if self._hidden(path, value, origin) == value:
                return value
            reference = origin.text or ""
            # A reference may hold the secret itself, as in `${oc.env:KEY,the-secret}`.
            safe = "${" in reference and not any(
                secret in re.sub(r"\$\{(oc\.env:)?[\w.]+\}", "", reference)
                for secret in (*self.in_config, *self._searched)
            )
            return Placeholder(reference if safe else MISSING)

        stored: dict[Any, Any] = _mapped(self._tree, (), UNKNOWN, leaf)
        return stored

    @functools.cached_property
    def hidden_values(self) -> dict[str, str | int]:
        """The values that are hidden, wholly or in part, by their dotted keys."""
        return {
            dotted(path): value
            for path, value, origin in leaves(self._tree)
            if isinstance(value, str | int) and self._hidden(path, value, origin) != value
        }

    @functools.cached_property
    def unmistakable_variables(self) -> dict[str, str]:
        """The secret variables that no ordinary value could equal by chance."""
        return {name: text for name, text in self.variables.items() if patterns.looks_random(text)}

    def references(self, written: Sequence[tuple[KeyPath, str]]) -> list[tuple[KeyPath, str]]:
        """Select the references that can be stored: those to other keys that hold no secret."""
        return [
            (path, text)
            for path, text in written
            if ":" not in "".join(re.findall(r"\$\{[^}]*", text))
            if self.scrub(text) == text and not PATTERNS.is_secret_at(path, text)
        ]

    def comparable(self) -> dict[Any, Any]:
        """The config with `???` only for what is surely secret, so that it may be changed freely.

        The result must not be stored, since it still has the doubtful values.
        """
        distinctive = filter(patterns.is_distinctive, self._sure)
        mask = _Mask(PATTERNS, self._sure, {*distinctive, *self.unmistakable_variables.values()})

        def leaf(path: KeyPath, value: Any, origin: Origin) -> Any:
            """A machine that lacks a token still continues the run."""
            is_unset = value in (None, "") and PATTERNS.is_secret_at(path[-2:], "a")
            return MISSING if is_unset else mask(path, value, origin)

        return dict(_mapped(self._tree, (), UNKNOWN, leaf))

    def comparable_in_format_1(self) -> dict[Any, Any]:
        """What the identity of a run in format 1 was made from."""
        rules = patterns.OF_FORMAT_1
        variables = (text for name, text in os.environ.items() if rules.is_secret(name, text))
        in_config = set(_secrets_in(self._tree, rules))
        mask = _Mask(rules, in_config, {*in_config, *variables})
        return dict(_mapped(self._tree, (), UNKNOWN, mask))


@functools.lru_cache(maxsize=256)
def sealed(key: str, text: str) -> str:
    """What a run stores to recognise a doubtful value: a hash that is slow to guess from."""
    content, salt = (each.encode(errors="backslashreplace") for each in (text, key))
    return json.dumps(_SEALED + hashlib.scrypt(content, salt=salt, n=1 << 14, r=8, p=1).hex()[:12])


def is_sealed(text: str) -> bool:
    return text.startswith(f'"{_SEALED}')


def _hides(key: str, value: str) -> bool:
    return PATTERNS.is_secret(key, value) or may_be_secret(key, value)


def _secrets_in(tree: Section, rules: patterns.Patterns) -> Iterator[str]:
    for path, value, origin in leaves(tree):
        if rules.is_secret_at(path, value):
            yield str(value)
            yield from set(patterns.DEFAULT.findall(origin.text or "")) - {"null"}
        elif isinstance(value, str):
            yield from rules.found_in(value)
            pairs = patterns.ASSIGNMENT.findall(value) if "=" in value else ()
            yield from (text for name, text in pairs if rules.is_secret(name, text))


def _names_referred_to(origin: Origin) -> list[str]:
    return re.findall(r"\$\{(?:oc\.env:)?([\w.]+)", origin.text) if origin.text else []


def _forms_of(secret: str) -> set[str]:
    """A secret as it may be printed: line by line, or inside a dict, JSON or YAML."""
    words = (word for word in secret.split() if len(word) >= _SHORTEST_WORD)
    parts = {secret, *map(str.strip, secret.splitlines()), *words}
    return {form for part in parts for form in (part, repr(part)[1:-1], json.dumps(part)[1:-1])}


def _longest_first(secrets: set[str]) -> list[str]:
    return sorted((text for text in secrets if len(text) >= SHORTEST), key=lambda x: (-len(x), x))


def _mapped(
    node: Any, path: KeyPath, origin: Origin, leaf: Callable[[KeyPath, Any, Origin], Any]
) -> Any:
    if isinstance(node, Section):
        return {k: _mapped(v, (*path, k), node.origins[k], leaf) for k, v in node.items()}
    if isinstance(node, list):
        return [_mapped(item, (*path, i), UNKNOWN, leaf) for i, item in enumerate(node)]
    return node if not isinstance(node, str | int | None) else leaf(path, node, origin)
