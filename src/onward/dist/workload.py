"""`Workload`: finding a rank that keeps the others waiting.

All ranks take equally long for a step, since they wait for each other's gradients. What differs is
how much of that time is a rank's own work. A thread samples that, which costs the steps nothing
and works with any exchange: the run's, FSDP's or the script's own.
"""

import math
import re
import statistics
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from onward import user_code
from onward.dist import mesh

_TICK_SECONDS = 0.04
# The files in which a rank waits for others. A backward pass counts, as it ends with such a wait.
_WAITING = re.compile(
    r"(torch|paddle)/(distributed|autograd|nn/parallel|base/dygraph/tensor_patch)"
)
_LOADING = re.compile(r"onward/(data/|backends/\w+/data)")
_LEAST_GAP = 0.1  # Between two shares of the time.
_STANDARD_ERRORS = 4


class Looks(NamedTuple):
    own: int  # At how many the rank was at its own work.
    all: int


class Workload:
    def __init__(self, is_training: Callable[[], bool]) -> None:
        self.looks = Looks(0, 0)
        self._is_training, self._main_thread = is_training, threading.get_ident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="onward-workload", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            if self._is_training() and (file := self._current_file()):
                is_ours = user_code.is_onward(file) and not _LOADING.search(file)
                is_own = not (is_ours or _WAITING.search(file))
                self.looks = Looks(self.looks.own + is_own, self.looks.all + 1)

    def _current_file(self) -> str | None:
        """No frame is kept, since that would keep the script's variables alive."""
        frame = sys._current_frames().get(self._main_thread)  # noqa: SLF001  It is documented.
        return frame.f_code.co_filename if frame else None

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)


def slow_rank(by_rank: list[Looks]) -> tuple[int, float, float] | None:
    """A rank whose share of own work is above the median of its data axes by more than chance.

    Returns:
        The rank, its share, and that median.
    """
    current, found = mesh.current(), []
    shares = [looks.own / max(1, looks.all) for looks in by_rank]
    for ranks in current.partition(current.data) if current.size(current.data) > 1 else ():
        *others, slowest = sorted(ranks, key=shares.__getitem__)
        usual, looks = (
            statistics.median(shares[n] for n in others),
            min(by_rank[n].all for n in ranks),
        )
        chance = _STANDARD_ERRORS * math.sqrt(2 * 0.25 / max(1, looks))
        if shares[slowest] - usual > max(_LEAST_GAP, chance):
            found.append((slowest, round(shares[slowest], 3), round(usual, 3)))
    return max(found, key=lambda each: each[1] - each[2], default=None)
