"""Telling `break` from an exception, which look the same from inside a generator."""

import dis
import inspect
from types import FrameType

from onward import user_code

# What a `for` drops its iterator with: at `break` or `return`, or when a wrapper such as `islice`
# has ended. While an exception unwinds, the frame still stands at the instruction that raised.
_ON_PURPOSE = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR")


def was_on_purpose() -> bool:
    """Call while a generator is being closed. In doubt it says no, and then nothing is saved."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and (
        user_code.is_onward(frame.f_code.co_filename) or _is_being_closed(frame)
    ):
        frame = frame.f_back
    return frame is not None and _instruction(frame) in _ON_PURPOSE


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _is_being_closed(frame: FrameType) -> bool:
    """A generator around ours, such as a progress bar's, that only passes the closing on."""
    is_generator = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
    passing_on = ("YIELD_VALUE", "RESUME", "CLEANUP_THROW")
    return is_generator and (
        _instruction(frame) in passing_on or user_code.is_library(frame.f_code.co_filename)
    )
