"""`parse_args`: a config and the run's settings from the command line."""

import atexit
import dataclasses
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

from onward.config import stored
from onward.config.frozen import Config, tree_of
from onward.config.invocation import Invocation, remember
from onward.config.layers import Layers
from onward.config.overrides import override
from onward.config.read import SUFFIXES
from onward.config.references import resolve
from onward.config.secrets import Secrets
from onward.config.settings import SETTINGS, read_settings
from onward.config.tree import (
    UNKNOWN,
    KeyPath,
    Section,
    Verbatim,
    child,
    dotted,
    leaves,
)
from onward.config.write import flat
from onward.errors import ConfigError, if_uncaught, nearest

T = TypeVar("T")
Source = str | os.PathLike[str] | Mapping[Any, Any] | None
Argv = Sequence[str] | None
Aliases = Mapping[str, str] | None


@overload
def parse_args(default: Source = None, argv: Argv = None, *, aliases: Aliases = None) -> Config: ...
@overload
def parse_args(default: type[T], argv: Argv = None, *, aliases: Aliases = None) -> T: ...
@overload
def parse_args(default: T, argv: Argv = None, *, aliases: Aliases = None) -> T | Config: ...
def parse_args(default: Any = None, argv: Argv = None, *, aliases: Aliases = None) -> Any:
    """Read `[FILE ...] [key=value ...] [--flags]` from `argv`, by default the command line.

    `default` is a file, a mapping or a dataclass. Files that are named take the place of a default
    file, and are laid over a mapping or a dataclass. A dataclass also gives types, and the result
    is then an instance of it. `aliases` maps short flags to keys. The flags of the run's settings
    are passed on to `start`.

    Examples:
        >>> parse_args({"optim": {"lr": 0.1}}, ["--lr", "1e-3"], aliases={"--lr": "optim.lr"})
        Config({'optim': {'lr': 0.001}})
    """
    try:
        config, invocation = _parse(default, sys.argv[1:] if argv is None else argv, aliases or {})
    except ConfigError as error:
        if argv is None:
            if_uncaught(error, f"error: {error}")
        raise
    remember(config, invocation, from_command_line=argv is None)
    if argv is None and invocation.overridden:
        atexit.register(_report_at_exit, invocation)
    return config


def _report_at_exit(invocation: Invocation) -> None:
    if not invocation.in_run and not hasattr(sys, "last_value") and (text := invocation.unread()):
        logging.getLogger("onward").warning(text)


@dataclasses.dataclass
class _Words:
    """The command line, sorted by kind."""

    files: list[Path] = dataclasses.field(default_factory=list)
    edits: list[tuple[str, str | None]] = dataclasses.field(default_factory=list)
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    help: bool = False


def _sort(argv: Sequence[str], aliases: Mapping[str, str]) -> _Words:
    words, rest = _Words(), [str(word) for word in reversed(argv)]
    while rest:
        word = rest.pop()
        flag, equals, value = word.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if flag not in aliases and flag in ("-h", "--help"):
            words.help = True
        elif word == "--" or (name == "local_rank" and word.startswith("--")):
            continue  # `torch.distributed.launch` adds the second.
        elif word.startswith("-"):
            is_setting = flag not in aliases and flag.startswith("--") and name in SETTINGS
            takes = SETTINGS[name].takes if is_setting else "VALUE"
            if not equals and takes and rest and _is_value(rest[-1], aliases, takes):
                equals, value = "=", rest.pop()
            if not is_setting:
                words.edits.append((aliases.get(flag, flag), value if equals else None))
            elif equals or not takes or takes.startswith("["):
                words.flags[name] = value if equals else True
            else:
                raise ConfigError(f"{flag} needs a value: write {flag} {takes}.")
        elif word.startswith("~") and not word.startswith("~/"):
            words.edits.append((word, ""))
        elif equals and not (word.lower().endswith(SUFFIXES) and os.path.isfile(word)):
            words.edits.append((flag, value))
        elif word.lower().endswith(SUFFIXES):
            words.files.append(Path(word).expanduser())
        else:
            raise ConfigError(
                f"`{word}` is not a config file ({', '.join(SUFFIXES)}), a key=value or a flag. "
                "Put no spaces around `=`, and quote a value that has spaces. See --help."
            )
    return words


def _is_value(word: str, aliases: Mapping[str, str], takes: str) -> bool:
    """Whether `word` belongs to the flag before it."""
    if word.startswith("--") or word in aliases or word == "-h":
        return False
    if takes.startswith("["):  # The value is optional.
        removal = word.startswith("~") and not word.startswith("~/")
        return os.path.isdir(word) or not (
            "=" in word or removal or word.lower().endswith(SUFFIXES)
        )
    return True


def _parse(default: Any, argv: Sequence[str], aliases: Mapping[str, str]) -> tuple[Any, Invocation]:
    words = _sort(argv, aliases)
    kind, named = None, list(words.files)
    if dataclasses.is_dataclass(default):
        from onward.config import typed

        kind = default if isinstance(default, type) else type(default)
        default = typed.defaults_of(default)
    elif isinstance(default, str | os.PathLike):
        words.files, default = words.files or [_beside_script(Path(default).expanduser())], None
    elif default is not None and not isinstance(default, Mapping):
        raise ConfigError(f"`default` is a file, a mapping or a dataclass, not {default!r}.")

    removals = [key for key, _ in words.edits if key.startswith("~")]
    tree = _layered(default, words)
    if not isinstance(folder := _resume_setting(words), bool):
        tree = _resumed(folder, tree, words, named)
    if words.help:
        print(_help(tree, aliases))
        raise SystemExit(0)
    overridden = [
        path
        for argument in _overrides(tree, words)
        if (path := override(tree, argument, typed=kind is None))
    ]
    if default and words.files:  # A key that a file adds to the script's own may be a misspelt one.
        overridden += _added(tree, tree_of(default), ())
    overridden = [path for path in overridden if path[0] != "onward"]
    settings = resolve(tree, strict=False).get("onward") if "onward" in tree else None
    read_settings(settings, "the config's `onward` section")
    read_settings(words.flags, "the command line")
    invocation = Invocation(words.flags, words.files[-1].stem if words.files else None)
    invocation.removals = removals
    invocation.references = [
        (path, str(value))
        for path, value, _ in leaves(tree)
        if isinstance(value, str) and "${" in value and type(value) is not Verbatim
    ]
    if kind is None:
        invocation.tree = resolve(tree)
        invocation.config, invocation.overridden = Config(invocation.tree), overridden
        return invocation.config, invocation
    tree.pop("onward", None)
    invocation.tree = resolve(typed.settle(tree, kind))
    invocation.overridden = [typed.as_fields(kind, path) for path in overridden]
    instance = typed.instantiate(kind, invocation.tree)
    if settings is not None:
        invocation.tree.put("onward", settings, UNKNOWN)
    return instance, invocation


def _added(tree: Any, default: Any, path: KeyPath) -> list[KeyPath]:
    if not isinstance(tree, dict) or not isinstance(default, dict):
        return []
    new = [(*path, key) for key in tree if key not in default]
    return new + [
        p for key in tree if key in default for p in _added(tree[key], default[key], (*path, key))
    ]


def _beside_script(path: Path) -> Path:
    """A default file is found from any folder if it lies beside the script."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    beside = Path(script).parent / path if script else path
    return beside if not path.exists() and beside.exists() else path


def _layered(default: Mapping[Any, Any] | None, words: _Words) -> Section:
    layers = Layers()
    tree: Section = layers.over(
        None, default if isinstance(default, Section) else tree_of(default or {})
    )
    for path in words.files:
        tree = layers.file(tree, path)
    for name in words.flags:
        if name in tree and name != "seed":
            flag = "--" + name.replace("_", "-")
            raise ConfigError(
                f"{flag} is ambiguous, because the config has a key `{name}` too. Write "
                f"{name}=VALUE for that key, or onward.{name}=VALUE for the run's setting."
            )
    return tree


def _resume_setting(words: _Words) -> Any:
    given = {key.removeprefix("onward."): value for key, value in words.edits if "onward." in key}
    variables = {"resume": os.environ["ONWARD_RESUME"]} if os.environ.get("ONWARD_RESUME") else {}
    asked = {"resume": {**given, **words.flags, **variables}.get("resume") or False}
    return read_settings(asked, "the command line")["resume"]


def _resumed(folder: Path | str, written: Section, words: _Words, named: list[Path]) -> Section:
    """The stored config takes the place of what the files give."""
    journal = stored.stored_journal(folder)
    tree = stored.config_to_resume(folder, journal, written)
    stored.refuse_ignored(folder, journal, named, written, tree)
    done = stored.removals_made(journal, tree)
    words.edits = [edit for edit in words.edits if edit[0] not in done]
    return tree


def _overrides(tree: Section, words: _Words) -> list[str]:
    """Each edit as `key=value`, whichever way it was spelt."""
    arguments = []
    for key, value in words.edits:
        if key.startswith("~"):
            arguments.append(key)
            continue
        if key == "seed" and key not in tree and value and key not in words.flags:
            words.flags[key] = value  # The run has one, even if its config does not.
            continue
        if key.startswith("-"):
            flag, key = key, key.lstrip("-")
            if child(tree, key.split(".")) is None or "-" in key.partition(".")[2]:
                spelt = {dotted(path) for path, _, _ in leaves(tree)}
                key = key if key in spelt else key.replace("-", "_")
            if child(tree, key.split(".")) is None:
                flags = [f"--{name}".replace("_", "-") for name in (*SETTINGS, *tree)]
                flags += [f"--{dotted(path)}" for path, _, _ in leaves(tree)]
                raise ConfigError(f"{flag} is not a flag or a key.{nearest(flag, flags)}")
        if value is None and not any(
            dotted(path) == key and isinstance(old, bool) for path, old, _ in leaves(tree)
        ):
            raise ConfigError(f"`{key}` needs a value: write {key}=VALUE.")
        arguments.append(f"{key}={'true' if value is None else value}")
    seed = os.environ.get("ONWARD_SEED") or words.flags.get("seed")
    if "seed" in words.flags and any(argument.startswith("seed=") for argument in arguments):
        raise ConfigError("The seed is given twice, by --seed and by seed=. Remove one.")
    if seed is not None and "seed" in tree:  # The script may read it too.
        arguments.append(f"seed={seed}")
    return arguments


def _help(tree: Section, aliases: Mapping[str, str]) -> str:
    flags = [
        (f"--{name.replace('_', '-')} {setting.takes}", setting.meaning)
        for name, setting in SETTINGS.items()
    ]
    flags += [(f"{flag} VALUE", f"the same as {key}=VALUE") for flag, key in aliases.items()]
    values = Secrets(resolve(tree, strict=False)).comparable()
    return "\n".join(
        [
            f"usage: {Path(sys.argv[0]).name} [FILE ...] [key=value ...] [--flags]",
            "",
            "  key=value, --key value    set a key, such as optim.lr=1e-3 or layers.0.size=64",
            "  +key=value, ~key          add a key, remove a key",
            "  key=@FILE                 swap a section for a file",
            "",
            "flags:",
            *(f"  {flag:<25} {meaning}" for flag, meaning in flags),
            "",
            "config:",
            *(f"  {name}={text}" for name, text in flat(values).items()),
        ]
    )
