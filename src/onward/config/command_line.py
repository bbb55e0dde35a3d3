"""The syntax of a script's command line: which words are files, overrides and settings."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onward.config.read import SUFFIXES
from onward.config.settings import SETTINGS
from onward.config.tree import Section, child, dotted, leaves
from onward.errors import ConfigError, nearest

# A key as it was typed, such as `lr`, `+lr`, `~lr` or `--lr`, and its value. A bare flag has None.
Edit = tuple[str, str | None]


class CommandLine(NamedTuple):
    """The words of a command line, sorted by kind."""

    files: list[Path]
    edits: list[Edit]  # These change the config.
    flags: dict[str, Any]  # These are the run's settings, by name.
    wants_help: bool


def split(argv: Sequence[str], aliases: Mapping[str, str]) -> CommandLine:
    """Sort the words of `argv` by their form alone, without looking at the config."""
    files: list[Path] = []
    edits: list[Edit] = []
    flags: dict[str, Any] = {}
    wants_help = False
    rest = [str(word) for word in reversed(argv)]
    while rest:
        word = rest.pop()
        key, equals, value = word.partition("=")
        name = key.lstrip("-").replace("-", "_")
        if key not in aliases and key in ("-h", "--help"):
            wants_help = True
        elif word == "--" or (name == "local_rank" and word.startswith("--")):
            continue  # `torch.distributed.launch` adds `--local-rank`.
        elif key not in aliases and key.startswith("--") and name in SETTINGS:
            flags[name] = value if equals else _setting_value(key, name, rest, aliases)
        elif word.startswith("-"):
            edits.append((aliases.get(key, key), value if equals else _take_value(rest, aliases)))
        elif _is_removal(word):
            edits.append((word, ""))
        elif equals and not (word.lower().endswith(SUFFIXES) and os.path.isfile(word)):
            edits.append((key, value))
        elif word.lower().endswith(SUFFIXES):
            files.append(Path(word).expanduser())
        else:
            raise ConfigError(
                f"`{word}` is not a config file ({', '.join(SUFFIXES)}), a key=value or a flag. "
                "Put no spaces around `=`, and quote a value that has spaces. See --help."
            )
    return CommandLine(files, edits, flags, wants_help)


def _is_removal(word: str) -> bool:
    return word.startswith("~") and not word.startswith("~/")


def _take_value(rest: list[str], aliases: Mapping[str, str]) -> str | None:
    """Pop the next word off `rest`, unless there is none or it is another flag."""
    if not rest or rest[-1].startswith("--") or rest[-1] in aliases or rest[-1] == "-h":
        return None
    return rest.pop()


def _setting_value(flag: str, name: str, rest: list[str], aliases: Mapping[str, str]) -> str | bool:
    """Take the value of a setting's flag from `rest`. A flag that stands alone gives True."""
    takes = SETTINGS[name].takes
    is_optional = takes.startswith("[")
    if not takes or (is_optional and rest and _is_own_argument(rest[-1])):
        return True
    value = _take_value(rest, aliases)
    if value is None and not is_optional:
        raise ConfigError(f"{flag} needs a value: write {flag} {takes}.")
    return True if value is None else value


def _is_own_argument(word: str) -> bool:
    """Whether `word` is an override or a config file, and so not the folder after `--resume`."""
    looks_so = "=" in word or _is_removal(word) or word.lower().endswith(SUFFIXES)
    return looks_so and not os.path.isdir(word)


def overrides_and_flags(line: CommandLine, tree: Section) -> tuple[list[str], dict[str, Any]]:
    """Spell each edit as `override` takes it, and pass the seed to the config and to the run.

    Returns:
        The overrides, such as `optim.lr=0.1` for `--optim.lr 0.1`, and the settings' flags.
    """
    overrides, flags = [], dict(line.flags)
    for key, value in line.edits:
        if key.startswith("~"):
            overrides.append(key)
        elif key == "seed" and key not in tree and value and key not in flags:
            flags[key] = value  # Every run has a seed, even if its config has no such key.
        else:
            overrides.append(_assignment(tree, key, value))
    if "seed" in flags and any(argument.startswith("seed=") for argument in overrides):
        raise ConfigError("The seed is given twice, by --seed and by seed=. Remove one.")
    seed = os.environ.get("ONWARD_SEED") or flags.get("seed")
    if seed is not None and "seed" in tree:  # The script may read `config.seed` too.
        overrides.append(f"seed={seed}")
    return overrides, flags


def _assignment(tree: Section, key: str, value: str | None) -> str:
    """Spell an edit as `key=value`. A flag without a value sets a boolean to true."""
    if key.startswith("-"):
        key = _key_of_flag(tree, key)
    if value is not None:
        return f"{key}={value}"
    if not any(dotted(path) == key and isinstance(old, bool) for path, old, _ in leaves(tree)):
        raise ConfigError(f"`{key}` needs a value: write {key}=VALUE.")
    return f"{key}=true"


def _key_of_flag(tree: Section, flag: str) -> str:
    """Find the key that a flag names: `--optim.weight-decay` may mean `optim.weight_decay`."""
    key = flag.lstrip("-")
    if child(tree, key.split(".")) is None or "-" in key.partition(".")[2]:
        known = {dotted(path) for path, _, _ in leaves(tree)}
        key = key if key in known else key.replace("-", "_")
    if child(tree, key.split(".")) is None:
        flags = [f"--{name}".replace("_", "-") for name in (*SETTINGS, *tree)]
        flags += [f"--{dotted(path)}" for path, _, _ in leaves(tree)]
        raise ConfigError(f"{flag} is not a flag or a key.{nearest(flag, flags)}")
    return key
