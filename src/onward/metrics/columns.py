"""How values look on the screen."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from onward.errors import OnwardError, listed

logger = logging.getLogger("onward")

Declared = Mapping[str, str | None] | Iterable[str] | None


class Columns:
    """The names to show first and their formats. Without any, all names show in their own order."""

    def __init__(self, declared: Declared = None) -> None:
        given = declared if isinstance(declared, Mapping) else dict.fromkeys(declared or ())
        self._specs = {name: (spec or "").strip("{}").lstrip(":") for name, spec in given.items()}
        self._reported: set[str] = set()
        for name, spec in self._specs.items():
            if all(_formatted(example, spec) is None for example in (1.0, 1, "")):
                raise OnwardError(f"`{spec}`, the format of `{name}`, is not one like `.4f`.")

    def check(self, names: Iterable[str]) -> None:
        """Say once which names were not declared, and which were declared and not logged."""
        logged = dict.fromkeys(names if self._specs else ())
        for these, those, problem in (
            (logged, self._specs, "logged, but not declared as a column"),
            (self._specs, logged, "declared as a column, but not logged"),
        ):
            if new := [name for name in these if name not in those and name not in self._reported]:
                self._reported.update(new)
                logger.warning("%s: %s.", listed(new), problem)

    def line(self, values: Mapping[str, Any]) -> str:
        names = [name for name in {**self._specs, **values} if values.get(name) is not None]
        return "  ".join(f"{name} {self._text(name, values[name])}" for name in names)

    def _text(self, name: str, value: Any) -> str:
        text = _formatted(value, self._specs[name]) if self._specs.get(name) else None
        if text is None or (value and not text.strip("0.+-% ")):
            return f"{value:.5g}" if type(value) is float else _printable(str(value))
        return text


def _formatted(value: Any, spec: str) -> str | None:
    try:
        return format(round(value) if spec.endswith("d") else value, spec)
    except (ValueError, TypeError, OverflowError):
        return None


def _printable(text: str) -> str:
    """Logged text stays on its line, and cannot drive the terminal."""
    return text if text.isprintable() else repr(text)
