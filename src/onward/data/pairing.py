"""Refusing two loaders that would pair their samples by accident.

Loaders of equal length that both take the run's seed give the same indices. That is right for
images and their masks, and wrong for two unpaired domains, so the script must say which it means.
"""

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

from onward import active_run
from onward.errors import OnwardError


class _Read(NamedTuple):
    dataset: Hashable
    order: Any  # Equal for loaders that give the same indices.
    position: int


# The process's latest reads of a first or a second batch.
_latest: collections.deque[_Read] = collections.deque(maxlen=16)


def _identity(dataset: Any) -> Hashable:
    """Equal for one dataset, even if the script has written `(x, y)` twice."""
    if type(dataset) in (tuple, dict) and len(dataset) < 100:
        return tuple(map(id, dataset.values() if type(dataset) is dict else dataset))
    return dataset if type(dataset) is range else id(dataset)


def note_read(dataset: Any, samples: int, batch_size: int, position: int) -> None:
    """A loader that shuffles by the default seed is about to give the batch at `position`."""
    if position > 1 or active_run.get().first_format < 2:
        return
    _latest.append(now := _Read(_identity(dataset), (samples, batch_size), position))
    alike = [read for read in _latest if read.order == now.order]
    for other in {read.dataset for read in alike} - {now.dataset}:
        reads = [(r.dataset, r.position) for r in alike if r.dataset in (other, now.dataset)]
        if reads[-4:] == [(other, 0), (now.dataset, 0), (other, 1), (now.dataset, 1)]:
            _latest.clear()
            raise OnwardError(
                f"Two loaders over different datasets of {samples} samples are read side by side. "
                "Both shuffle by the run's seed, so each sample would always meet the same "
                "partner. For unpaired data, give one of them `seed=run.seed + 1`. "
                "If the samples belong together, give one of them `seed=run.seed`."
            )
