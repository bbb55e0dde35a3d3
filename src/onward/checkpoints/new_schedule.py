"""Giving the first step after a change of config the rate of the new schedule.

A checkpoint holds the result of the `scheduler.step()` that chose the next step's rate, by the old
schedule. If a cool-down is to begin right there, that call has to be made again.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from onward.backends.protocol import Backend
from onward.checkpoints import hyperparameters, shards
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.kinds import state_access
from onward.checkpoints.tracked import Tracked
from onward.dist import collectives


def follow(objects: Mapping[str, Tracked], checkpoint: Checkpoint, backend: Backend) -> None:
    """Call it on all ranks, once the objects are restored and have the new hyperparameters."""
    by_id = {id(x): (name, x) for name, x in _schedulers(objects, backend) if checkpoint.has(name)}
    drivers = collections.Counter(id(getattr(x, "optimizer", x)) for _, x in by_id.values())
    alone = {n: x for n, x in by_id.values() if drivers[id(getattr(x, "optimizer", x))] == 1}
    names = collectives.decided_by_main(
        lambda: [name for name, x in alone.items() if _can_step_again(x, name, checkpoint, backend)]
    )
    for name in alone.keys() & names:
        backend.training.step_again(alone[name])


def _schedulers(objects: Mapping[str, Tracked], backend: Backend) -> Iterator[tuple[str, Any]]:
    for name, tracked in objects.items():
        if tracked.kind == "scheduler":
            yield name, tracked.obj
        elif tracked.kind == "optimizer" and (inner := backend.training.scheduler_in(tracked.obj)):
            yield name, inner


def _can_step_again(scheduler: Any, name: str, checkpoint: Checkpoint, backend: Backend) -> bool:
    """Whether the old schedule's last step did not build on the rate, or left that as it was.

    Otherwise the rate before that step is lost, and the new schedule holds from the step after.
    """
    saved = shards.state_of(checkpoint.files_of(name, verify=False), backend.tensors, copy=False)
    saved.pop(hyperparameters.KEY, None)
    with contextlib.suppress(Exception):  # Such as a scheduler that needs a metric.
        access: Any = state_access(old := backend.training.detached_scheduler(scheduler))
        access.put(saved["scheduler"] if checkpoint.kinds[name] == "optimizer" else saved)
        states = []
        for _ in range(2):
            backend.training.step_again(old)
            states.append(repr(access.get()))
        return states[0] == states[1]
    return False
