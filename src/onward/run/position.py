"""`Position`: how far the run has come. Only the loop advances it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from onward.checkpoints.manifest import LoopPlan, Manifest


class Position:
    def __init__(self, manifest: Manifest | None, skips: Mapping[int, int]) -> None:
        self.skips = skips  # By a step's index, the steps' worth of data to pass over before it.
        self.step = manifest.step if manifest else 0  # The number of finished steps.
        self.loops: list[LoopPlan] = list(manifest.loops) if manifest else []
        self.stopped = manifest.stopped if manifest else None  # The reason given to `run.stop`.
        # How many loops the script has come to in this attempt. On a resume it starts behind.
        self.loops_entered = 0
        self._is_in_step = False

    def current_step(self) -> int:
        """The step in progress, counted from 1. Between steps, the last one that was finished."""
        return self.step + self._is_in_step

    @property
    def plan(self) -> LoopPlan:
        """That of the latest loop."""
        return self.loops[-1]

    def enter_loop(self, *, is_again: bool) -> int:
        """The script has come to its next loop, or to its last again. Return its number, from 0."""
        self.loops_entered += not is_again
        return self.loops_entered - 1

    def set_plan(self, plan: LoopPlan) -> None:
        """Plan the loop that was just entered. If it has steps to take, `stopped` is lifted."""
        self.loops[self.loops_entered - 1 :] = [plan]
        if plan.end is None:
            self.stopped = None

    def update_epochs(self, **fields: Any) -> None:
        """Change fields of the latest loop's `EpochPosition`."""
        assert self.plan.epochs
        epochs = msgspec.structs.replace(self.plan.epochs, **fields)
        self.loops[-1] = msgspec.structs.replace(self.plan, epochs=epochs)

    def note_anchor(self, key: str, anchor: dict[str, Any]) -> None:
        """Where one of the latest loop's loaders stands."""
        anchors = self.plan.anchors | {key: anchor}
        self.loops[-1] = msgspec.structs.replace(self.plan, anchors=anchors)

    def set_total(self, total: int) -> None:
        self.loops[-1] = msgspec.structs.replace(self.plan, total=total)

    def go_to(self, step: int) -> None:
        """Stand where so many steps are finished, as when a resume runs part of an epoch again."""
        self.step = step

    def begin_step(self) -> None:
        self._is_in_step = True

    def end_step(self, *, finished: bool = True) -> None:
        self.step += finished
        self._is_in_step = False

    def end_loop(self, step: int, stopped: str | None) -> None:
        """The ranks have agreed that the loop ends with `step` steps finished."""
        self.step, self.stopped = step, stopped
        self.loops[-1] = msgspec.structs.replace(self.plan, end=step)
