"""`onward config`."""

from pathlib import Path

from onward.ground.config.frozen import tree_of
from onward.ground.config.load import load_config
from onward.ground.config.secrets import Secrets
from onward.ground.config.tree import dotted, leaves
from onward.ground.config.write import flat, to_yaml


def resolved(file: Path, overrides: list[str], origins: bool) -> str:
    tree = tree_of(load_config(file, overrides))
    values = Secrets(tree).storable()
    if not origins:
        return to_yaml(values)
    where = {
        dotted(path[:n]): origin for path, _, origin in leaves(tree) for n in range(len(path) + 1)
    }
    lines = {f"{name}: {text}": where[name] for name, text in flat(values).items()}
    width = min(60, max(map(len, lines), default=0))
    return "".join(f"{line:<{width}}  # {origin}\n" for line, origin in lines.items())
