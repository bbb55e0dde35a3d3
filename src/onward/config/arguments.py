"""`parse_args`: a config and the run's settings from the command line.

What only dataclasses, `--resume DIR` or `--help` need is imported where it is used, so that other
scripts do not wait for msgspec.
"""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from onward.config.command_line import CommandLine, overrides_and_flags, split
from onward.config.frozen import Config, tree_of
from onward.config.invocation import Invocation, remember
from onward.config.layers import Layers
from onward.config.overrides import override
from onward.config.references import resolve
from onward.config.settings import read_settings
from onward.config.tree import UNKNOWN, KeyPath, Section, Verbatim, leaves
from onward.errors import ConfigError, OnwardError, if_uncaught

Source = str | os.PathLike[str] | Mapping[Any, Any] | None
Argv = Sequence[str] | None
Aliases = Mapping[str, str] | None


@overload
def parse_args(default: Source = None, argv: Argv = None, *, aliases: Aliases = None) -> Config: ...
@overload
def parse_args[T](default: type[T], argv: Argv = None, *, aliases: Aliases = None) -> T: ...
@overload
def parse_args[T](default: T, argv: Argv = None, *, aliases: Aliases = None) -> T | Config: ...
def parse_args(default: Any = None, argv: Argv = None, *, aliases: Aliases = None) -> Any:
    """Read a config from the command line: `[FILE ...] [key=value ...] [--flags]`.

    The flags of the run's settings, such as `--fresh`, do not appear in the config. They are passed
    on to `start`. Each rank parses for itself, and waits for no other.

    Args:
        default: The config before the command line changes it: a file, a mapping, a dataclass or
            an instance of one. Files on the command line replace a default file, and are merged
            over a mapping or a dataclass. A dataclass also gives the type of each value.
        argv: The words to read. By default, `sys.argv[1:]`.
        aliases: Short flags and the keys that they set, such as `{"--lr": "optim.lr"}`.

    Returns:
        An instance of the dataclass if `default` is one, and otherwise a `Config`.

    Raises:
        ConfigError: If a file cannot be read, a key or a flag is unknown, or a value has the wrong
            type. If the words came from `sys.argv`, the script ends without a traceback.
        SystemExit: After printing the text for `--help`.

    Examples:
        >>> parse_args({"optim": {"lr": 0.1}}, ["--lr", "1e-3"], aliases={"--lr": "optim.lr"})
        Config({'optim': {'lr': 0.001}})
    """
    try:
        config, invocation = _parse(default, sys.argv[1:] if argv is None else argv, aliases or {})
    except OnwardError as error:
        if argv is None:
            if_uncaught(error, f"error: {error}")
        raise
    remember(config, invocation, from_command_line=argv is None)
    return config


def _parse(default: Any, argv: Sequence[str], aliases: Mapping[str, str]) -> tuple[Any, Invocation]:
    line = split(argv, aliases)
    removals = tuple(key for key, _ in line.edits if key.startswith("~"))
    dataclass, defaults, files = _sources(default, line.files)
    tree = _merged(defaults, files)
    _refuse_ambiguous_flags(line, tree)
    if run := _run_to_resume(line):
        tree, line = _resumed(run, tree, line)
    if line.wants_help:
        from onward.config.help import help_text

        print(help_text(tree, aliases))
        raise SystemExit(0)

    overrides, flags = overrides_and_flags(line, tree)
    overridden = [
        path
        for argument in overrides
        if (path := override(tree, argument, typed=dataclass is None))
    ]
    if defaults and files:  # A key that a file adds to the script's defaults may be misspelt.
        overridden += _added_keys(tree, tree_of(defaults), ())
    settings = resolve(tree, strict=False).get("onward") if "onward" in tree else None
    read_settings(settings, "the config's `onward` section")
    read_settings(flags, "the command line")

    name, references = files[-1].stem if files else None, _references(tree)
    if dataclass is not None:
        instance, tree = _instance(dataclass, tree, settings)
        return instance, Invocation(flags, name, tree, references, removals)
    tree = resolve(tree)
    config, to_read = Config(tree), tuple(path for path in overridden if path[0] != "onward")
    return config, Invocation(flags, name, tree, references, removals, config, to_read)


def _sources(default: Any, named: list[Path]) -> tuple[type | None, Mapping[Any, Any], list[Path]]:
    """Return the dataclass if any, the default values, and the files to merge over them."""
    if dataclasses.is_dataclass(default):
        from onward.config.typed import defaults_of

        return default if isinstance(default, type) else type(default), defaults_of(default), named
    if isinstance(default, str | os.PathLike):
        return None, {}, named or [_find_default_file(Path(default).expanduser())]
    if default is not None and not isinstance(default, Mapping):
        raise ConfigError(
            f"`default` must be a file, a mapping or a dataclass, but it is {default!r}."
        )
    return None, default or {}, named


def _find_default_file(path: Path) -> Path:
    """Look in the working folder first, and then beside the script."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    beside = Path(script).parent / path if script else path
    return beside if not path.exists() and beside.exists() else path


def _merged(defaults: Mapping[Any, Any], files: list[Path]) -> Section:
    layers = Layers()
    tree: Section = layers.over(
        None, defaults if isinstance(defaults, Section) else tree_of(defaults)
    )
    for path in files:
        tree = layers.file(tree, path)
    return tree


def _refuse_ambiguous_flags(line: CommandLine, tree: Section) -> None:
    for name in line.flags:
        if name in tree and name != "seed":
            flag = "--" + name.replace("_", "-")
            raise ConfigError(
                f"{flag} is ambiguous, because the config has a key `{name}` too. Write "
                f"{name}=VALUE for that key, or onward.{name}=VALUE for the run's setting."
            )


def _run_to_resume(line: CommandLine) -> Path | str | None:
    """Return the folder or URL that the `resume` setting names, if it names one."""
    edits = {key.removeprefix("onward."): value for key, value in line.edits if "onward." in key}
    asked = os.environ.get("ONWARD_RESUME") or {**edits, **line.flags}.get("resume") or False
    run: bool | Path | str = read_settings({"resume": asked}, "the command line")["resume"]
    return None if isinstance(run, bool) else run


def _resumed(
    run: Path | str, from_files: Section, line: CommandLine
) -> tuple[Section, CommandLine]:
    """Return the config that `run` stored, and `line` without the removals that it already has."""
    from onward.config import stored

    metadata = stored.read_metadata(run)
    tree = stored.config_to_resume(run, metadata, from_files)
    stored.refuse_ignored_files(run, metadata, line.files, from_files, tree)
    done = stored.removals_made(metadata, tree)
    return tree, line._replace(edits=[edit for edit in line.edits if edit[0] not in done])


def _added_keys(tree: Any, defaults: Any, path: KeyPath) -> list[KeyPath]:
    """Return the paths of the keys that `tree` has and `defaults` lacks."""
    if not isinstance(tree, dict) or not isinstance(defaults, dict):
        return []
    added = []
    for key in tree:
        here = (*path, key)
        added += _added_keys(tree[key], defaults[key], here) if key in defaults else [here]
    return added


def _references(tree: Section) -> tuple[tuple[KeyPath, str], ...]:
    return tuple(
        (path, str(value))
        for path, value, _ in leaves(tree)
        if isinstance(value, str) and "${" in value and type(value) is not Verbatim
    )


def _instance(dataclass: type, tree: Section, settings: Any) -> tuple[Any, Section]:
    """Return an instance with the values of `tree`, and the resolved tree with its `settings`."""
    from onward.config import typed

    tree.pop("onward", None)
    resolved = resolve(typed.apply_types(tree, dataclass))
    instance = typed.instantiate(dataclass, resolved)
    if settings is not None:
        resolved.put("onward", settings, UNKNOWN)
    return instance, resolved
