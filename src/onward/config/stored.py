"""The config that a run stores, and how `--resume DIR` reads it back for new overrides."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from onward.config.layers import Layers
from onward.config.read_yaml import read_yaml
from onward.config.references import resolve
from onward.config.secrets import Secrets, is_sealed, sealed
from onward.config.tree import MISSING, KeyPath, Section, at_path, child, dotted, leaves
from onward.config.write import flat, to_yaml
from onward.errors import ConfigError, OnwardError, listed, nearest
from onward.version import FORMAT

CONFIG = "config.yaml"
# What `parse_args` returned, stored only if the script changed it before `start`. A resume starts
# from this file. Otherwise a script that doubles `lr` would double it again in each attempt.
PARSED = "code/parsed.yaml"
_METADATA = "run.json"
_FOR_ONE_LAUNCH = ("resume", "fresh", "eval_only", "stop_at")  # Settings that are never stored.


class _Attempt(msgspec.Struct, frozen=True):
    command: list[str]


class _Identity(msgspec.Struct, frozen=True):
    config: dict[str, str]


class ConfigMetadata(msgspec.Struct, frozen=True):
    """The fields of `run.json` that are needed to read the stored config back.

    Attributes:
        format: The version of the run's stored format.
        references: The path and the text of each value that was written with a `${...}`.
        attempts: Each attempt's command line.
        identity: Its `config` has what is compared of each hidden value.
        parsed: The checksum of `CONFIG` if the script derived it from `PARSED`, and else false.
        removals: The `~key` arguments of all attempts.
    """

    format: int
    references: list[tuple[list[Any], str]]
    attempts: list[_Attempt]
    identity: _Identity = msgspec.field(default_factory=lambda: _Identity({}))
    parsed: str | bool | None = False
    removals: list[str] = msgspec.field(default_factory=list)


def to_store(used: Secrets, parsed: Section | None) -> dict[str, str]:
    """Return the text of `CONFIG` and, if it differs, of `PARSED`, each under its file name.

    `used` holds the config that was passed to `start`, and `parsed` is what `parse_args` returned.
    """
    config = used.storable()
    trees = {CONFIG: config}
    if parsed is not None:
        given = _keep_filled_in(Secrets(parsed, used.in_config).storable(), config)
        if given != config:
            trees[PARSED] = given
    for tree in trees.values():
        for name in _FOR_ONE_LAUNCH:
            (tree.get("onward") or {}).pop(name, None)
    return {name: to_yaml(tree) for name, tree in trees.items()}


def _keep_filled_in(given: Any, used: Any, key: Any = "") -> Any:
    """Return `given` with the seeds and the text that the script filled in.

    A script may replace `seed: -1` with a random seed, or `name: null` with the date. It would
    choose other values in the next attempt, so the first choice is stored as if it had been given.
    """
    if isinstance(given, dict) and isinstance(used, dict):
        return {key: _keep_filled_in(value, used.get(key), key) for key, value in given.items()}
    if "seed" in str(key).lower() and type(used) is int:
        return used if given is None or (type(given) is int and given < 0) else given
    return used if given in (None, "") and isinstance(used, str) else given


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def _read(run: Path | str, name: str) -> str:
    try:
        if isinstance(run, Path):
            return (run / name).read_text("utf-8-sig")
        from onward.storage import Location

        return (Location(run) / name).read().decode("utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        others = run.parent.glob("*/") if isinstance(run, Path) else ()
        raise ConfigError(f"There is no run in {run}.{nearest(run, others)}") from None


def stored_config(run: Path | str, name: str = CONFIG) -> Section:
    """Read a config from a run's folder or URL. Each secret is still a `???` or a reference."""
    tree: Section = Layers().over(None, read_yaml(_read(run, name), f"{run}/{name}") or Section())
    return tree


def read_metadata(run: Path | str) -> ConfigMetadata:
    """Read `run.json` from a run's folder or URL."""
    source = f"{run}/{_METADATA}"
    try:
        # msgspec's own decoder refuses the NaN that a run stores if its loss has diverged.
        entries = json.loads(_read(run, _METADATA))
        if entries["format"] > FORMAT:  # Checked first, as a newer format may have other fields.
            raise OnwardError(
                f"{source} has format {entries['format']}. Upgrade onward to read it."
            )
        return msgspec.convert(entries, ConfigMetadata)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        raise OnwardError(
            f"{source} is damaged. Put back a copy, or start again with --fresh."
        ) from None


def config_to_resume(run: Path | str, metadata: ConfigMetadata, from_files: Section) -> Section:
    """Return the stored config with its secrets and its references put back.

    The secrets are taken from `from_files`, which is what the script's defaults and files give.
    """
    if metadata.parsed and metadata.parsed != checksum(_read(run, CONFIG)):
        raise ConfigError(
            f"{run}/{CONFIG} was edited, but the script derives that file from {PARSED}, so the "
            "edit would have no effect. Undo the edit, and pass key=value instead."
        )
    tree = stored_config(run, PARSED if metadata.parsed else CONFIG)
    comparable = flat(Secrets(resolve(from_files, strict=False)).comparable())

    def fits(name: str) -> bool:
        """What is hidden may count in the result, as the path in a signed URL does."""
        before, now = metadata.identity.config.get(name), comparable.get(name)
        if before is None or now is None or before in (now, json.dumps(MISSING)):
            return True
        return is_sealed(before) and before == sealed(name, now)

    _restore_secrets(tree, from_files, (), fits)
    _restore_references(tree, metadata.references)
    return tree


def _restore_secrets(
    stored: Any, from_files: Any, path: KeyPath, fits: Callable[[str], bool]
) -> None:
    for key in range(len(stored)) if isinstance(stored, list) else list(stored):
        if child(from_files, [str(key)]) is None:
            continue
        if isinstance(stored[key], dict | list):
            _restore_secrets(stored[key], from_files[key], (*path, key), fits)
        elif type(stored[key]) is str and stored[key] == MISSING and fits(dotted((*path, key))):
            stored[key] = from_files[key]


def _restore_references(tree: Section, references: list[tuple[list[Any], str]]) -> None:
    """Put `${root}/train` back for `/data/train`, so that a new `root=` changes that value too.

    A value stays as it is if its reference gives something else, because it was then edited by
    hand or filled in by the script.
    """
    values, linked = resolve(tree, strict=False), Layers().over(None, tree)
    for path, text in references:
        at_path(linked, path[:-1])[path[-1]] = text
    derived = resolve(linked, strict=False)
    for path, text in references:
        if json.dumps(at_path(derived, path)) == json.dumps(at_path(values, path)):
            at_path(tree, path[:-1])[path[-1]] = text


def removals_made(metadata: ConfigMetadata, tree: Section) -> set[str]:
    """Return the `~key` arguments that the stored `tree` already reflects.

    They must be skipped when the same command is run again, or `~layers.0` would remove a second
    layer. A key that was added again since can be removed again.
    """
    keys = (path[:n] for path, _, _ in leaves(tree) for n in range(1, len(path) + 1))
    present = {f"~{dotted(path)}" for path in keys if isinstance(path[-1], str)}
    return set(metadata.removals) - present


def refuse_ignored_files(
    run: Path | str, metadata: ConfigMetadata, files: list[Path], from_files: Section, tree: Section
) -> None:
    """Raise if one of `files` is new to the run, and they give values that its `tree` lacks."""
    used = {Path(word).name for attempt in metadata.attempts for word in attempt.command}
    if new := [path for path in files if path.name not in used]:
        given, stored = (flat(resolve(each, strict=False)) for each in (from_files, tree))
        known = (key for key in given if given[key] != json.dumps(MISSING))
        if ignored := [key for key in known if given[key] != stored.get(key)]:
            raise ConfigError(
                f"--resume {run} takes the config stored there, and {new[0]} differs from it in "
                f"{listed(ignored)}. Leave the file out. To continue with the file's values, write "
                f"--dir {run} --resume."
            )
