"""`onward config`: print a config as a run would store it."""

import json
from pathlib import Path

from onward.cli.views.output import print_json
from onward.config.frozen import tree_of
from onward.config.load import load_config
from onward.config.secrets import Secrets
from onward.config.tree import dotted, leaves
from onward.config.write import flat, to_yaml


def show_config(file: Path, overrides: list[str], origins: bool, as_json: bool) -> None:
    tree = tree_of(load_config(file, overrides))
    values = Secrets(tree).storable()
    if not origins:
        print_json(values) if as_json else print(to_yaml(values), end="")
        return
    where = {
        dotted(path[:n]): origin for path, _, origin in leaves(tree) for n in range(len(path) + 1)
    }
    if as_json:
        print_json(
            {
                name: {"value": json.loads(text), "origin": str(where[name])}
                for name, text in flat(values).items()
            }
        )
        return
    lines = {f"{name}: {text}": where[name] for name, text in flat(values).items()}
    width = min(60, max(map(len, lines), default=0))
    for line, origin in lines.items():
        print(f"{line:<{width}}  # {origin}")
