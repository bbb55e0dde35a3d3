"""How values look on the screen."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from onward.errors import OnwardError, listed

logger = logging.getLogger("onward")

Declared = Mapping[str, str | None] | Iterable[str] | None


class Columns:
    """The declared columns: the names to show first, and the format of each, such as `.4f`.

    Other names follow in the order in which they were logged.
    """

    def __init__(self, declared: Declared = None) -> None:
        given = declared if isinstance(declared, Mapping) else dict.fromkeys(declared or ())
        self._specs = {name: (spec or "").strip("{}").lstrip(":") for name, spec in given.items()}
        self._reported: set[str] = set()
        for name, spec in self._specs.items():
            if all(_formatted(example, spec) is None for example in (1.0, 1, "")):
                raise OnwardError(
                    f"The column `{name}` has the format `{spec}`, which Python does not accept. "
                    "Use a format such as `.4f` or `d`."
                )

    def check(self, names: Iterable[str]) -> None:
        """Warn once about each name that is logged but not declared, or declared but not logged."""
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
        # Fall back if the format fails, or if it would show a value such as 1e-07 as 0.00.
        if text is None or (value and not text.strip("0.+-% ")):
            return f"{value:.5g}" if type(value) is float else _printable(str(value))
        return text


def _formatted(value: Any, spec: str) -> str | None:
    try:
        return format(round(value) if spec.endswith("d") else value, spec)
    except (ValueError, TypeError, OverflowError):
        return None


def _printable(text: str) -> str:
    """Escape line breaks and control codes, so that logged text cannot disturb the terminal."""
    return text if text.isprintable() else repr(text)
