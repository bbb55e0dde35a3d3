"""`ProgramExit`: finding out why the program is ending, for a run that has no `with` block."""

import dis
import sys
import threading
from typing import Any, NoReturn

from onward import at_exit, user_code


class ProgramExit:
    """Python tells exit hooks of an uncaught exception, but not of a `SystemExit`.

    So this notes the calls of `sys.exit` until it is closed, and looks at where the program's
    outermost frame stopped, since the script may have caught that exit.
    """

    def __init__(self) -> None:
        self._exit, self._latest_call = sys.exit, tuple[Any, ...]()
        frame = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
        while frame.f_back is not None:
            frame = frame.f_back
        self._outermost = frame
        sys.exit = self._note_and_exit

    def _note_and_exit(self, status: Any = None, /) -> NoReturn:
        self._latest_call = (status,)
        self._exit(status)

    def cause(self, *, has_trained: bool) -> BaseException | None:
        """The exception that is ending the program, or None if it has simply come to its end."""
        if user_code.is_interactive():
            return None
        if error := at_exit.uncaught():
            return error
        frame = self._outermost
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            return None
        if self._latest_call:
            return SystemExit(*self._latest_call)
        # The status of a `raise SystemExit(...)` cannot be seen.
        return None if has_trained else SystemExit("the script exited before its first loop")

    def close(self) -> None:
        if sys.exit == self._note_and_exit:
            sys.exit = self._exit
