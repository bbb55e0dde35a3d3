"""What `parse_args` learned besides the config's values, and how that reaches `start`.

The script passes only the config from `parse_args` to `start`, so the flags are looked up by it.
"""

import atexit
import dataclasses
import logging
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from onward.config.frozen import Config, attach_invocation, attached_invocation, was_read
from onward.config.tree import KeyPath, Section, dotted
from onward.errors import listed


@dataclasses.dataclass(frozen=True, eq=False)
class Invocation:
    """One call of `parse_args`. The defaults describe a script that never called it.

    Attributes:
        flags: The settings that were given as flags, as they were typed: `{"seed": "3"}`.
        name: The stem of the last config file.
        tree: The resolved config with its origins, before the script could change it.
        references: Each value that was written with a `${...}`, by its path.
        removals: The `~key` arguments.
        config: The result, unless it is a dataclass instance.
        overridden: The keys of `config` that the script is expected to read.
    """

    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    name: str | None = None
    tree: Section | None = None
    references: Sequence[tuple[KeyPath, str]] = ()
    removals: Sequence[str] = ()
    config: Config | None = None
    overridden: Sequence[KeyPath] = ()

    @property
    def section(self) -> Any:
        """The config's `onward` section, if the result is a dataclass, which has no such field."""
        return self.tree.get("onward") if self.tree and self.config is None else None

    def unread(self, *, in_run: bool = False) -> str | None:
        """Return a warning about the overrides that the script has not read, if there are any.

        With `in_run`, the `seed` key counts as read, because the run seeds itself from it.
        """
        if self.config is None:  # Reading a dataclass's field leaves no trace.
            return None
        names = {dotted(path) for path in self.overridden if not was_read(self.config, path)}
        # The script may have read a value that refers to it.
        names -= {name for name in names for _, text in self.references if f"${{{name}}}" in text}
        if in_run:
            names.discard("seed")
        if not names:
            return None
        return f"The command line set {listed(sorted(names))}, which the script never read."

    def report_at_exit(self) -> None:
        """Warn of unread overrides, unless an exception ended the script before it read them."""
        if not hasattr(sys, "last_value") and (text := self.unread()):
            logging.getLogger("onward").warning(text)


# The latest parse of this process's own command line, if there was one.
_of_process: list[Invocation] = []
# A dataclass instance may be frozen or unhashable, so its invocation is kept here under its id.
# Beside it is a weak reference to the instance, which removes the entry when the instance dies.
_of_instances: dict[int, tuple[Any, Invocation]] = {}


def remember(config: Any, invocation: Invocation, *, from_command_line: bool) -> None:
    """Note that `invocation` gave `config`, which is a `Config` or a dataclass instance."""
    if isinstance(config, Config):
        attach_invocation(config, invocation)
    else:
        _remember_instance(config, invocation)
    if from_command_line:
        _of_process[:] = [invocation]
        if invocation.overridden:
            atexit.register(invocation.report_at_exit)


def _remember_instance(instance: Any, invocation: Invocation) -> None:
    key, forget = id(instance), _of_instances.pop
    try:
        reference = weakref.ref(instance, lambda _: forget(key, None))
    except TypeError:
        # With `slots=True` there are no weak references. Keep it alive, so its id is not reused.
        reference = instance
    _of_instances[key] = reference, invocation


def invocation_of(config: Any) -> Invocation:
    """Return the call of `parse_args` that gave `config`.

    For any other config, this is the parse of the process's own command line, because the script
    may have copied or changed its config since: `--eval-only` must not be lost in a `to_dict()`.
    """
    if attached := attached_invocation(config):
        return attached
    if id(config) in _of_instances:
        return _of_instances[id(config)][1]
    return _of_process[0] if _of_process else Invocation()


def command_line_was_parsed() -> bool:
    """Whether `parse_args` has read this process's command line, and with it any flags."""
    return bool(_of_process)


def hand_to_run(config: Any) -> Invocation:
    """Return `invocation_of(config)`, and leave it to the run to report unread overrides."""
    invocation = invocation_of(config)
    atexit.unregister(invocation.report_at_exit)
    return invocation
