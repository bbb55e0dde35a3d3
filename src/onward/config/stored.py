"""The config that a run stores, and making it one that overrides can work on again."""

import json
import zlib
from pathlib import Path
from typing import Any

from onward.config.layers import Layers
from onward.config.read_yaml import read_yaml
from onward.config.references import resolve
from onward.config.secrets import Secrets
from onward.config.tree import MISSING, Section, at_path, child, dotted, leaves
from onward.config.write import flat, to_yaml
from onward.errors import ConfigError, listed, nearest

CONFIG = "config.yaml"
# What `parse_args` gave, if the script made something else of it. A resume starts from this, or
# the script would derive its values from values that it has derived already.
PARSED = "code/parsed.yaml"
_FOR_ONE_LAUNCH = ("resume", "fresh", "eval_only", "stop_at")


def to_store(used: Secrets, parsed: Section | None) -> dict[str, str]:
    """The text of `CONFIG` and, if it differs, of `PARSED`."""
    config = used.storable()
    given = config if parsed is None else _filled(Secrets(parsed, used).storable(), config)
    trees = {CONFIG: config, **({} if given == config else {PARSED: given})}
    for tree in trees.values():
        for name in _FOR_ONE_LAUNCH:
            (tree.get("onward") or {}).pop(name, None)
    return {name: to_yaml(tree) for name, tree in trees.items()}


def _filled(given: Any, used: Any, key: Any = "") -> Any:
    """A seed or a name that the script filled in, it might not choose again."""
    if isinstance(given, dict) and isinstance(used, dict):
        return {key: _filled(value, used.get(key), key) for key, value in given.items()}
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
    """From a run's folder or URL. What stands for a secret is still unresolved."""
    tree: Section = Layers().over(None, read_yaml(_read(run, name), f"{run}/{name}") or Section())
    return tree


def stored_journal(run: Path | str) -> dict[str, Any]:
    from onward.rundir import metadata

    return metadata.decode(_read(run, metadata.NAME).encode(), f"{run}/{metadata.NAME}")


def config_to_resume(run: Path | str, journal: dict[str, Any], written: Section) -> Section:
    """`written` is what the script's own files give now, which may hold the secrets."""
    # With `PARSED`, the journal has the checksum of what the script made of it.
    if (made := journal.get("parsed")) and made != checksum(_read(run, CONFIG)):
        raise ConfigError(
            f"{run}/{CONFIG} was edited, but the script derives it from {PARSED}, so that would "
            "have no effect. Undo the edit, and pass key=value instead."
        )
    tree = stored_config(run, PARSED if made else CONFIG)
    _restore_secrets(tree, written)
    # With its references back, an override reaches the values that were derived from it.
    references = journal["references"]
    values, linked = resolve(tree, strict=False), Layers().over(None, tree)
    for path, text in references:
        at_path(linked, path[:-1])[path[-1]] = text
    again = resolve(linked, strict=False)
    for path, text in references:  # Unless the stored value has been edited or filled in.
        if json.dumps(at_path(again, path)) == json.dumps(at_path(values, path)):
            at_path(tree, path[:-1])[path[-1]] = text
    return tree


def removals_made(journal: dict[str, Any], tree: Section) -> set[str]:
    """The same command may come again, and a second `~layers.0` would remove a second layer."""
    keys = (path[:n] for path, _, _ in leaves(tree) for n in range(1, len(path) + 1))
    back_again = {f"~{dotted(path)}" for path in keys if isinstance(path[-1], str)}
    return set(journal.get("removals", ())) - back_again


def refuse_ignored(
    run: Path | str, journal: dict[str, Any], files: list[Path], written: Section, tree: Section
) -> None:
    """Raise if one of the `files` is new to the run, and they give values that its `tree` lacks."""
    used = {Path(word).name for attempt in journal["attempts"] for word in attempt["command"]}
    if new := [path for path in files if path.name not in used]:
        theirs, ours = (flat(resolve(each, strict=False)) for each in (written, tree))
        known = (key for key in theirs if theirs[key] != json.dumps(MISSING))
        if ignored := [key for key in known if theirs[key] != ours.get(key)]:
            raise ConfigError(
                f"--resume {run} takes the config stored there, and {new[0]} differs from it in "
                f"{listed(ignored)}. Leave the file out, or to continue with it, write --dir "
                f"{run} --resume."
            )


def _restore_secrets(stored: Any, written: Any) -> None:
    for key in range(len(stored)) if isinstance(stored, list) else list(stored):
        if child(written, [str(key)]) is None:
            continue
        if isinstance(stored[key], dict | list):
            _restore_secrets(stored[key], written[key])
        elif type(stored[key]) is str and stored[key] == MISSING:
            stored[key] = written[key]
