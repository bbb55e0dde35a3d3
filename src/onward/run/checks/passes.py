"""What a resume within an epoch would get wrong, because it gives a pass fewer batches."""

import gc
import inspect
import itertools
from collections.abc import Hashable
from types import FrameType, GeneratorType

from onward.run.checks.survey import Survey, is_timer

COUNTED = (
    "`run.batches` is wrapped in `{wrapper}`, which would count from 0 again after a resume within "
    "the pass. Use the number that `run.batches` gives with each batch, and `break` to end early."
)

_WRAPPERS = (enumerate, itertools.islice, zip)
_COUNTERS = (type(iter(range(0))), itertools.count)


def counting_wrapper() -> str | None:
    """The name of an iterator around the pass that is beginning, if that counts its items.

    It was made a moment ago, so it is among the garbage collector's young objects.
    """
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            frames.append(frame)
    # Holding any other of those objects could make a cycle, and `break` would not close the pass.
    wrappers = [x for age in (0, 1) for x in gc.get_objects(age) if type(x) in _WRAPPERS]
    for wrapper in wrappers:
        held = gc.get_referents(wrapper)
        held += [x for each in held if type(each) is tuple for x in each]
        is_around = any(type(x) is GeneratorType and x.gi_frame in frames for x in held)
        if is_around and (type(wrapper) is not zip or any(type(x) in _COUNTERS for x in held)):
            return type(wrapper).__name__
    return None


def signatures(survey: Survey) -> dict[str, Hashable]:
    """Of all that the script's untracked variables hold, apart from timers and loop variables."""
    return {
        found.name: survey.signature(found)
        for found in survey.untracked
        if found.name not in survey.code.targets and not is_timer(found.name, found.value)
        if found.kind != "loader" and found.value is not None
    }
