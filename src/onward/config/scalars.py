"""What a bare word means, in a YAML file and on the command line alike."""

import math
import re
from typing import Any

from onward.config.tree import Ambiguous


def _spellings(word: str) -> tuple[str, ...]:
    return word, word.capitalize(), word.upper()


_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "None", *_spellings("null"))),
    **dict.fromkeys(_spellings("true"), True),
    **dict.fromkeys(_spellings("false"), False),
    **{
        spelling: Ambiguous(spelling)
        for word in ("yes", "no", "on", "off")
        for spelling in _spellings(word)
    },
    **{f"{sign}.{w}": float(f"{sign}inf") for sign in ("", "+", "-") for w in _spellings("inf")},
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
}

_DIGITS = "[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(
    rf"[-+]?(?:(?P<whole>{_DIGITS})"
    r"|(?P<prefixed>0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)"
    rf"|(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?)"
)
_LONGEST_NUMBER = 1000


def scalar(text: str) -> Any:
    """Read an unquoted word.

    Examples:
        >>> [scalar(text) for text in ("1e-4", "010", "1:30", "55_000", "None", "none")]
        [0.0001, 10, '1:30', 55000, None, 'none']
    """
    if text in _WORDS:
        return _WORDS[text]
    number = _NUMBER.fullmatch(text) if len(text) < _LONGEST_NUMBER else None
    if number is None:
        return text
    if number.lastgroup is None:
        return float(text)
    return int(text, 10 if number.lastgroup == "whole" else 0)
