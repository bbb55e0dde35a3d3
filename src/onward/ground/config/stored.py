"""The config that a run has stored, and making it one that overrides can work on again."""

import json
from pathlib import Path
from typing import Any

from onward.ground.config.layers import Layers
from onward.ground.config.read_yaml import read_yaml
from onward.ground.config.references import resolve
from onward.ground.config.tree import MISSING, Section, at_path, child
from onward.ground.errors import ConfigError, nearest


def _read(run: Path | str, name: str) -> str:
    try:
        if isinstance(run, Path):
            return (run / name).read_text("utf-8-sig")
        from onward.ground.storage import Location

        return (Location(run) / name).read().decode("utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        others = run.parent.glob("*/") if isinstance(run, Path) else ()
        raise ConfigError(f"There is no run in {run}.{nearest(run, others)}") from None


def stored_config(run: Path | str) -> Section:
    """From a run's folder or URL. What stands for a secret is still unresolved."""
    written = read_yaml(_read(run, "config.yaml"), f"{run}/config.yaml")
    tree: Section = Layers().over(None, written or Section())
    return tree


def config_to_resume(run: Path | str, written: Section) -> Section:
    """`written` is what the script's own files give now, which may hold the secrets."""
    from onward.ground.folder import journal

    tree = stored_config(run)
    _restore_secrets(tree, written)
    # With its references back, an override reaches the values that were derived from it.
    references = journal.decode(_read(run, journal.NAME).encode(), f"{run}/{journal.NAME}")[
        "references"
    ]
    values, linked = resolve(tree, strict=False), Layers().over(None, tree)
    for path, text in references:
        at_path(linked, path[:-1])[path[-1]] = text
    again = resolve(linked, strict=False)
    for path, text in references:  # Unless the script had changed the value before `start`.
        if json.dumps(at_path(again, path)) == json.dumps(at_path(values, path)):
            at_path(tree, path[:-1])[path[-1]] = text
    return tree


def _restore_secrets(stored: Any, written: Any) -> None:
    for key in range(len(stored)) if isinstance(stored, list) else list(stored):
        if child(written, [str(key)]) is None:
            continue
        if isinstance(stored[key], dict | list):
            _restore_secrets(stored[key], written[key])
        elif type(stored[key]) is str and stored[key] == MISSING:
            stored[key] = written[key]
