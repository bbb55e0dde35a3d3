"""`dist.print`: printing once, not once for each rank."""

import builtins
import contextlib
import sys
from typing import Any, Protocol, runtime_checkable

from onward.dist import world


@runtime_checkable
class _RecordedStream(Protocol):
    """A standard stream that copies its text to the log files, and may keep it off the console."""

    def showing(self, shown: bool) -> contextlib.AbstractContextManager[None]: ...


def print(*values: Any, force: bool = False, **options: Any) -> None:
    """Print on rank 0 only. No other rank needs to call.

    In a run, what the other ranks print goes to their own log files.

    Args:
        *values: What to print.
        force: Print to the console from this rank, whichever it is.
        **options: `sep`, `end`, `file` and `flush`, as for the built-in `print`.

    Examples:
        >>> print("epoch", 1)
        epoch 1
    """
    stream, shown = options.get("file") or sys.stdout, force or world.is_main()
    if isinstance(stream, _RecordedStream):
        with stream.showing(shown):
            builtins.print(*values, **options)
    elif shown:
        builtins.print(*values, **options)
