"""Telling `break` from an exception, which look the same from inside a generator."""

import dis
import enum
import gc
import inspect
from types import FrameType, TracebackType

from onward import user_code

_AT_BREAK = ("POP_TOP", "POP_ITER")  # What a `for` drops its iterator with, at `break` or `return`.
# Where a frame stands when a wrapper such as `zip` has ended, but also when that has raised.
_AT_END = ("FOR_ITER", "END_FOR")
_PASSING_ON = ("YIELD_VALUE", "RESUME", "CLEANUP_THROW")


class Leaving(enum.Enum):
    ON_PURPOSE = "By `break` or `return`, or because a wrapper around the loop has ended."
    BY_EXCEPTION = "An exception is unwinding the loop."
    UNKNOWN = "A variable held the iterator, so it is closed some time after the loop was left."


def how(*, thorough: bool) -> Leaving:
    """Call while a generator is being closed.

    Python hides an exception from the generators that it closes, but has already made its
    traceback. That is nearly always among the collector's young objects, which are quick to search.
    With `thorough`, all are searched.
    """
    frame: FrameType | None = inspect.currentframe()
    wrappers = []
    while frame is not None:
        if _is_wrapper(frame):
            wrappers.append(frame)
        elif not user_code.is_onward(frame.f_code.co_filename):
            break
        frame = frame.f_back
    if frame is None:
        return Leaving.UNKNOWN
    if _instruction(frame) in _AT_BREAK:
        return Leaving.ON_PURPOSE
    frames = [frame, *(each for each in wrappers if _instruction(each) not in _PASSING_ON)]
    objects = gc.get_referrers(*frames) if thorough else gc.get_objects(0) + gc.get_objects(1)
    tracebacks = (each for each in objects if type(each) is TracebackType)
    if any(
        each.tb_frame in frames and each.tb_lasti == each.tb_frame.f_lasti for each in tracebacks
    ):
        return Leaving.BY_EXCEPTION
    return Leaving.ON_PURPOSE if _instruction(frame) in _AT_END else Leaving.UNKNOWN


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _is_wrapper(frame: FrameType) -> bool:
    """A generator around ours, such as a progress bar's, that only passes the closing on."""
    file = frame.f_code.co_filename
    if not frame.f_code.co_flags & inspect.CO_GENERATOR or user_code.is_onward(file):
        return False
    return _instruction(frame) in _PASSING_ON or user_code.is_library(file)
