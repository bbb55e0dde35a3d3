"""What `parse_args` learned besides the config's values, kept for `start`."""

import dataclasses
from typing import Any

from onward import user_code
from onward.config.frozen import Config, was_read
from onward.config.tree import KeyPath, Section, dotted
from onward.errors import listed


@dataclasses.dataclass
class Invocation:
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    name: str | None = None  # The config file's stem.
    config: Config | None = None
    overridden: list[KeyPath] = dataclasses.field(default_factory=list)
    tree: Section | None = None  # As it was parsed, with its origins.
    references: list[tuple[KeyPath, str]] = dataclasses.field(default_factory=list)
    removals: list[str] = dataclasses.field(default_factory=list)
    in_run: bool = False

    @property
    def section(self) -> Any:
        """The `onward` section of a dataclass instance, which has no place for it."""
        return self.tree.get("onward") if self.tree and self.config is None else None

    def unread(self) -> str | None:
        """A warning about the overrides that the script has not read, if there are any."""
        config = self.config
        if config is not None:
            paths = [path for path in self.overridden if not was_read(config, path)]
        else:  # Reads of a dataclass leave no trace, but the code has to name what it reads.
            named = user_code.attributes_named() if self.overridden else None
            paths = [path for path in self.overridden if named and not named.issuperset(path)]
        names = sorted({dotted(path) for path in paths if not (self.in_run and path == ("seed",))})
        if not names:
            return None
        return f"The command line set {listed(names)}, which the script never read."


_of_instances: dict[int, tuple[Any, Invocation]] = {}
_of_process: list[Invocation] = []


def remember(config: Any, invocation: Invocation, *, from_command_line: bool) -> None:
    if isinstance(config, Config):
        config.__dict__["_invocation"] = invocation
    else:
        _of_instances[id(config)] = config, invocation  # Held, so that the id is not reused.
    if from_command_line:
        _of_process[:] = [invocation]


def invocation_of(config: Any) -> Invocation:
    """How `config` was asked for.

    Flags typed on the real command line also hold for a config that the script has copied or
    changed since: `--eval-only` must not be lost in a `to_dict()`.
    """
    found = vars(config).get("_invocation") if isinstance(config, Config) else None
    if id(config) in _of_instances:
        found = _of_instances[id(config)][1]
    return found or (_of_process[0] if _of_process else Invocation())
