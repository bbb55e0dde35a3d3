"""The run's settings as options of `onward run`, for a script that parses its own arguments."""

from onward.config.settings import SETTINGS, read_settings
from onward.errors import ConfigError

_WITHOUT_VALUE = ("--slurm", "--help")  # Of the options that `onward run` has itself.


def split_off(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The settings that stand before the script, as environment variables, and the other words."""
    given: dict[str, str] = {}
    others, rest = list[str](), words[::-1]
    while rest and rest[-1].startswith("-") and rest[-1] != "-m":
        flag, equals, value = (word := rest.pop()).partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if name in SETTINGS:
            given[name] = value if equals else _value_of(flag, SETTINGS[name].takes, rest)
            continue
        others.append(word)
        is_whole = equals or word in _WITHOUT_VALUE or (word[1:2] != "-" and len(word) > 2)
        others += [] if is_whole or not rest else [rest.pop()]
    read_settings(given, "the options of `onward run`")
    return {f"ONWARD_{name.upper()}": text for name, text in given.items()}, others + rest[::-1]


def _value_of(flag: str, takes: str, rest: list[str]) -> str:
    has_value = bool(takes and rest) and not (rest[-1].startswith("-") or rest[-1].endswith(".py"))
    if not has_value and takes and not takes.startswith("["):
        raise ConfigError(f"{flag} needs a value: write {flag} {takes}.")
    return rest.pop() if has_value else "true"
