"""`Resume`: bringing a script that runs from its top back to where its checkpoint was taken.

Until the script reaches the loop that the checkpoint belongs to, it is catching up. Earlier loops
take no step and leave the state that they ended with, and what the script logs is dropped, because
the file already has it. `docs/architecture.md` has a diagram.
"""

import contextlib
import enum
import logging
from pathlib import Path
from typing import Any

from onward.checkpoints import manifest as manifests
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.tracked_state import TrackedState, weights_in
from onward.checkpoints.verification import verified
from onward.checkpoints.weights import Weights
from onward.config.settings import Settings, spelt
from onward.dist import mesh, world
from onward.errors import CheckpointError, DamageError, OnwardError, listed, nearest
from onward.run.initial_weights import InitialWeights
from onward.run.position import Position

logger = logging.getLogger("onward")


class Mode(enum.Enum):
    CATCHING_UP = "The script has not yet reached the loop of its checkpoint."
    TRAINING = "Loops take steps, and what is logged is written."
    EVALUATING = "`eval_only` is set. The state is restored, and no loop takes a step."


class LoopRole(enum.Enum):
    """What a loop that the script has come to is to do."""

    SKIP = "It ended before the checkpoint was taken, and the state is now as it left it."
    TRAIN = "It takes the steps that are still to do."
    IDLE = "It takes no step, because of `run.stop` or `eval_only`."


class Resume:
    """All ranks must call each method that restores."""

    def __init__(
        self,
        settings: Settings,
        position: Position,
        tracked: TrackedState,
        checkpoint: Checkpoint | None,
        weights: Weights | None,
        has_findings: bool,
    ) -> None:
        # The checks advise tracking more objects, so then the script may bring new names.
        checks = checkpoint.manifest.checks if checkpoint else None
        self._may_track_more = has_findings or bool(checks and checks.counters)
        self._settings, self._position, self._tracked = settings, position, tracked
        self._first_weights = InitialWeights(weights)
        # Where tracked objects get their state from. It is None once the script has reached the
        # checkpoint's loop or, in a new run, its first loop.
        self._source: Checkpoint | InitialWeights | None = checkpoint or self._first_weights
        self._skipped_to: int | None = None  # The step at which the last skipped loop ended.

    @property
    def pending(self) -> Checkpoint | None:
        """The checkpoint, until the script has reached its loop."""
        return self._source if isinstance(self._source, Checkpoint) else None

    @property
    def mode(self) -> Mode:
        if self._settings.eval_only:
            return Mode.EVALUATING
        return Mode.CATCHING_UP if self.pending else Mode.TRAINING

    def last_visible_step(self, folder: Path) -> int | None:
        """Between skipped loops, the script must not see the checkpoints of its own future."""
        if (
            self.pending
            and self.pending.path.parent.resolve() == (folder / "checkpoints").resolve()
        ):
            return self._skipped_to
        return None

    def track(self, objects: dict[str, Any]) -> None:
        """Track objects, and give them the checkpoint's state or the initial weights."""
        for tracked in [self._tracked.add(name, obj) for name, obj in objects.items()]:
            if isinstance(self._source, Checkpoint):
                self._restore_early(tracked.name, self._source)
                continue
            self._tracked.forget_weights(tracked.name)
            if self._source is not None:
                self._source.give_to(tracked)

    def _restore_early(self, name: str, checkpoint: Checkpoint) -> None:
        """Restore at `track`, for the code before the loop. The loop's start restores again."""
        if name not in checkpoint.kinds and self._may_track_more:
            if world.is_main():
                logger.warning("`%s` is not in the checkpoint, so it starts anew.", name)
            return
        if name not in checkpoint.kinds:
            raise CheckpointError(
                f"`{name}` is tracked, but {checkpoint.path} has only "
                f"{listed(checkpoint.kinds)}.{nearest(name, checkpoint.kinds)} "
                f"To start a new run from its weights, use {spelt('weights')}."
            )
        if self._skipped_to is not None:
            return  # The code between two loops must see what it saw the first time.
        if checkpoint.manifest.loops[0].is_within_first_epoch and self.mode is Mode.CATCHING_UP:
            self._first_weights.give_to(self._tracked.objects[name])  # The epoch begins on those.
            return
        # The object may get its final shape only in a later loop, or gain parameter groups.
        may_not_fit = len(checkpoint.manifest.loops) > 1 or name in checkpoint.manifest.groups
        with contextlib.suppress(*([CheckpointError] if may_not_fit else [])):
            self._tracked.restore(name, checkpoint)

    def enter_loop(self, number: int, *, is_again: bool) -> LoopRole:
        """The script has come to a loop. For `TRAIN`, call `arrive` once the loop is planned.

        `is_again` says that a notebook's cell goes on with the loop that was interrupted.
        """
        loops = self._position.loops
        if not is_again:
            self._tracked.begin_loop()
        if number < len(loops) - 1:
            self._skip_loop(number, loops[number + 1].start)
            return LoopRole.SKIP
        if self._position.stopped and number >= len(loops):
            return LoopRole.IDLE
        if self.mode is Mode.EVALUATING:
            self.arrive()
            return LoopRole.IDLE
        return LoopRole.TRAIN

    def _skip_loop(self, number: int, end: int) -> None:
        """Restore the state with which a loop ended, for the code that follows the loop.

        With a later state, that code might decide otherwise, and would overwrite the files that it
        saved the first time.
        """
        latest, self._skipped_to = self.pending, end
        assert latest is not None
        at_end = self._checkpoint_of(end, latest)
        # If this loop took no step, `at_end` belongs to the loop before it, and is already
        # restored. If it belongs to a later loop, it stands in for a lost one and may not fit yet.
        if (loops := len(at_end.manifest.loops)) > number:
            self._tracked.restore_all(at_end, strict=loops == number + 1)

    def go_to_start_of_epoch(self) -> None:
        """The checkpoint is from within an epoch. Restore the state with which that one began."""
        latest = self.pending
        assert latest is not None
        plan = latest.manifest.loops[-1]
        if plan.epochs and not plan.is_within_first_epoch:
            self._skipped_to = step = plan.epochs.start if plan.epochs.has_start else latest.step
            at_start = self._checkpoint_of(step, latest)
            self._tracked.restore_all(at_start, strict=False)

    def _checkpoint_of(self, step: int, latest: Checkpoint) -> Checkpoint:
        if step == latest.step:
            return latest
        try:
            return verified(latest.path.with_name(manifests.folder_name(step)))
        except DamageError as error:
            problem = (
                f"{error} It was the end of a loop or an epoch. Without it, the code after that "
                f"sees the state of step {latest.step}, and saves that in any file that it writes."
            )
            if not self._settings.resume:
                way_out = f"Put it back, or accept that with {spelt('resume')}."
                raise DamageError(f"{problem} {way_out}") from None
            if world.is_main():
                logger.warning("%s", problem)
            return latest

    def arrive(self) -> None:
        """Give the tracked objects the state for the next step. This ends any catching up."""
        source = self._source
        if isinstance(source, Checkpoint):
            self._restore_everything(source)
        elif source is not None:
            source.check_source_was_used()
        for name, tracked in self._tracked.objects.items():
            if name not in self._tracked.finite_weights:
                weights = weights_in(tracked)
                if isinstance(source, InitialWeights):
                    source.check_unchanged(name, weights)
                self._tracked.watch_weights(name, weights)
        self._source = None

    def _restore_everything(self, checkpoint: Checkpoint) -> None:
        missing = [name for name in checkpoint.kinds if name not in self._tracked.objects]
        if missing and self.mode is not Mode.EVALUATING:
            raise CheckpointError(
                f"{checkpoint.path} has {listed(missing)}, which nothing tracks now, so the run "
                "would go on without it. Track it before the loop, "
                f"or start a new run with {spelt('weights')}."
            )
        self._tracked.restore_all(checkpoint, strict=True)
        if checkpoint.manifest.data_size == mesh.data_size() or not world.is_main():
            return
        for name in filter(checkpoint.has_rank_files, checkpoint.kinds):
            has_stages = any(checkpoint.stages_of(name).of_ranks)
            if not has_stages and not checkpoint.files_of(name, verify=False)[0].is_sharded:
                logger.warning(
                    "`%s` differed between the ranks. The number of ranks has changed, so "
                    "all take rank 0's.",
                    name,
                )

    def check_script_is_done(self) -> None:
        """The script has reached its end."""
        position = self._position
        if self.mode is Mode.CATCHING_UP:
            raise OnwardError(
                f"The script ended after {position.loops_entered} loops, and the checkpoint is "
                f"from loop {len(position.loops)}, so the run did not go on. To only evaluate, "
                f"use {spelt('eval_only')}."
            )
        if self.mode is Mode.EVALUATING and not position.loops_entered:
            self.arrive()
