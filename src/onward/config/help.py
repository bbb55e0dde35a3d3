"""The text that a script prints for `--help`."""

import sys
from collections.abc import Mapping
from pathlib import Path

from onward.config.references import resolve
from onward.config.secrets import Secrets
from onward.config.settings import SETTINGS
from onward.config.tree import Section
from onward.config.write import flat


def help_text(tree: Section, aliases: Mapping[str, str]) -> str:
    """List the syntax, the flags, and the config's keys with their values. Secrets are hidden."""
    flags = [
        (f"--{name.replace('_', '-')} {setting.takes}", setting.meaning)
        for name, setting in SETTINGS.items()
    ]
    flags += [(f"{flag} VALUE", f"the same as {key}=VALUE") for flag, key in aliases.items()]
    values = Secrets(resolved := resolve(tree, strict=False)).shown(resolved)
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
