"""What the run that is open in this process tells the pieces that also work without a run.

A run takes over the process's signal handlers, standard streams and global generators, so a process
has at most one. `Loader` and `open_run` are not handed the run, and ask here instead.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from onward.version import FORMAT


class SecretNames(Protocol):
    """What `config/secret_names.py` does for stored state. It is false if there is no secret."""

    def split(self, value: str | int, path: tuple[Any, ...]) -> list[str] | None: ...

    def join(self, parts: list[str]) -> Any: ...


class ActiveRun(NamedTuple):
    """The defaults hold while no run is open."""

    # "torch", "paddle" or "none".
    framework: str | None = None
    # The seed of loaders that were given none.
    seed: int = 0
    # Given a run's folder, the last step whose checkpoint the script may see, or None for no limit.
    # While a resume catches up, "best" and "last" must mean what they meant in the first attempt.
    last_visible_step: Callable[[Path], int | None] = lambda folder: None
    # The format that the run began with. An older run goes on reading its data as it did then.
    first_format: int = FORMAT
    # How the script can be given a setting, for the advice in messages.
    settings_by: Literal["flag", "variable", "keyword"] = "flag"
    # Keeps the run's secrets out of stored state.
    secret_names: SecretNames | None = None
    # What `run.mesh` has made: a `Mesh` of `dist/mesh.py`. Loaders follow it.
    mesh: Any = None
    # Closes the run, so that another can start.
    close: Callable[[], None] = lambda: None


_active = ActiveRun()


def get() -> ActiveRun:
    return _active


@contextlib.contextmanager
def declaring(**facts: Any) -> Iterator[None]:
    """Set fields of `ActiveRun` for the length of the block."""
    global _active
    before, _active = _active, _active._replace(**facts)
    try:
        yield
    finally:
        _active = before
