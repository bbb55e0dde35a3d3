"""The errors that a user's mistake raises, and how they reach the screen."""

import sys
from collections.abc import Iterable
from types import TracebackType

from onward import launcher


class OnwardError(Exception):
    """A mistake that the user can fix. The message says what was found, where, and what to do.

    It is the base of the package's other errors, so catching it catches them all.

    Examples:
        >>> import onward
        >>> try:
        ...     onward.warmup_cosine(1.0, steps=100, warmup=0.1)
        ... except onward.OnwardError as error:
        ...     print(error)
        `warmup` is 0.1. It is a number of steps, not a fraction of them.
    """


class ConfigError(OnwardError):
    """A config, an override or a setting cannot be understood.

    Examples:
        >>> import onward
        >>> try:
        ...     onward.parse_args({"lr": 0.1}, ["lr=fast"])
        ... except onward.ConfigError as error:
        ...     print(error)
        `lr` cannot be `fast`. It takes a number.
    """


class CheckpointError(OnwardError):
    """State cannot be stored, or stored state does not fit the objects that should take it.

    Examples:
        >>> import onward
        >>> try:
        ...     onward.save("state.safetensors", {"activation": lambda x: x})
        ... except onward.CheckpointError:
        ...     print("A function is not state.")
        A function is not state.
    """


class DamageError(CheckpointError):
    """A stored file is missing, or no longer has the content that was written."""


def nearest(word: object, known: Iterable[object]) -> str:
    """Return " Did you mean `x`?" for the name in `known` that is close to `word`, or else ""."""
    import difflib

    names = {str(name).lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.6)
    return f" Did you mean `{names[close[0]]}`?" if close else ""


def listed(names: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` of `names` for a message, and count the rest."""
    shown = [f"`{name}`" for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def if_uncaught(error: BaseException, text: str) -> None:
    """If `error` ends the program, print `text` instead of its traceback.

    Under `onward run`, only the first rank to fail prints it.
    """
    previous = sys.excepthook

    def hook(kind: type[BaseException], raised: BaseException, trace: TracebackType | None) -> None:
        if raised is not error:
            previous(kind, raised, trace)
        elif text and launcher.first_to_fail() is not False:
            print(text, file=sys.stderr)

    sys.excepthook = hook
