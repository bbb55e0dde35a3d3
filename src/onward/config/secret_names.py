"""`SecretNames`: tracked state holds the name of a secret, and a restore looks its value up."""

import os
import re
from typing import Any

from onward.config.secret_patterns import PATTERNS, SHORTEST, is_distinctive
from onward.config.secrets import Secrets
from onward.config.tree import MISSING, KeyPath, Section, dotted, leaves


class SecretNames:
    """A name is a dotted key of the config, or `$` and a variable.

    Only values that the run knows are replaced. A pattern could match the script's data, which a
    restore would then be unable to put back.
    """

    def __init__(self, tree: Section, secrets: Secrets) -> None:
        self._tree = tree
        variables = {f"${name}": text for name, text in secrets.variables.items()}
        self._names = {value: name for name, value in (variables | secrets.hidden_values).items()}
        # A password such as `dragon` is replaced only under its own key. Data may have it too.
        known = (*secrets.unmistakable_variables.values(), *secrets.hidden_values.values())
        texts = (text for text in known if isinstance(text, str) and len(text) >= SHORTEST)
        long = set(filter(is_distinctive, texts))
        choices = "|".join(map(re.escape, sorted(long, key=len, reverse=True)))
        self._search = re.compile(f"({choices})") if long else None

    def __bool__(self) -> bool:
        return bool(self._names)

    def split(self, value: str | int, path: KeyPath) -> list[str] | None:
        """Plain text and names of secrets by turns, or None if the value holds no secret."""
        if (name := self._names.get(value)) is not None:
            has_same_key = bool(path) and re.split("[$.]", name)[-1] == str(path[-1])
            if has_same_key or PATTERNS.is_secret_at(path, value):
                return ["", name, ""]
        parts = self._search.split(value) if self._search and isinstance(value, str) else []
        parts[1::2] = [self._names[secret] for secret in parts[1::2]]
        return parts if len(parts) > 1 else None

    def join(self, parts: list[str]) -> Any:
        """The inverse of `split`, with the values that the secrets have in this attempt."""
        known = {dotted(path): value for path, value, _ in leaves(self._tree)}
        known |= {f"${name}": text for name, text in os.environ.items()}
        joined: list[Any] = list(parts)
        joined[1::2] = [known.get(name, MISSING) for name in parts[1::2]]
        return joined[1] if parts[::2] == ["", ""] else "".join(map(str, joined))
