"""The errors that a user's mistake raises, and how they reach the screen."""

import sys
from collections.abc import Iterable
from types import TracebackType

from onward import launcher


class OnwardError(Exception):
    """A mistake that the user can fix. The message says what was found and what to do."""


class ConfigError(OnwardError):
    """A config, an override or a setting cannot be understood."""


class CheckpointError(OnwardError):
    """State cannot be stored, or what is stored does not fit the objects that should take it."""


class DamageError(CheckpointError):
    """A stored file is not what was written."""


def nearest(word: object, known: Iterable[object]) -> str:
    """A sentence that suggests the closest of `known`, with a leading space, or nothing."""
    import difflib

    names = {str(name).lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.6)
    return f" Did you mean `{names[close[0]]}`?" if close else ""


def listed(names: Iterable[object], limit: int = 10) -> str:
    """The first few of `names`, for a message."""
    shown = [f"`{name}`" for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def if_uncaught(error: BaseException, text: str) -> None:
    """Should `error` end the program, print `text` in place of its traceback."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], raised: BaseException, trace: TracebackType | None) -> None:
        if raised is not error:
            previous(kind, raised, trace)
        elif text and launcher.first_to_fail() is not False:
            print(text, file=sys.stderr)

    sys.excepthook = hook
