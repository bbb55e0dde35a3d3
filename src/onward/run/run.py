"""`Run`: what a script holds between `start` and the end."""

import contextlib
import logging
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from onward import at_exit, backends
from onward.checkpoints.tracked_state import Keeper
from onward.config.invocation import Invocation
from onward.data.loader import Loader
from onward.dist import collectives, world
from onward.dist.seeding import Seeder
from onward.dist.signals import Paused
from onward.errors import OnwardError
from onward.metrics.images import write_image
from onward.metrics.log import MetricLog
from onward.run import plan
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.run.evaluation import Evaluation
from onward.run.loop import Loop
from onward.run.step import Step

logger = logging.getLogger("onward")

Model = TypeVar("Model")


class _Steps:
    """A `for` gets a generator that only it holds, so that `break` closes that at once."""

    def __init__(self, begin: Callable[[], Generator[Step, None, None]]) -> None:
        self._begin = begin
        self._begun: Generator[Step, None, None] | None = None

    def __iter__(self) -> Iterator[Step]:
        begun, self._begun = self._begun, None
        return begun or self._begin()

    def __next__(self) -> Step:
        self._begun = self._begun or self._begin()
        return next(self._begun)


class Run:
    """A started run. All ranks must call its methods in the same order, except where one says not.

    `resumed` says whether there was a checkpoint to go on from. `log(...)` takes values on any
    rank, weighted by the micro-batch's samples unless given `weight`; it never waits.
    """

    open: ClassVar["Run | None"] = None

    def __init__(
        self,
        config: Any,
        context: Context,
        attempt: Attempt,
        keeper: Keeper,
        loop: Loop,
        invocation: Invocation,
        undo: contextlib.ExitStack,
    ) -> None:
        self.config = config
        self.dir: Path = attempt.folder
        self.device = context.device
        self.seed: int = context.seed.seed
        self.resumed: bool = keeper.checkpoint is not None
        self.log: MetricLog = context.log
        self._context, self._attempt, self._keeper, self._loop = context, attempt, keeper, loop
        self._invocation, self._undo = invocation, undo
        self._steps: weakref.ref[Generator[Step, None, None]] | None = None
        self._evaluated: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._tracks = 0
        Run.open = self
        at_exit.register(self._at_exit)

    def _check_open(self) -> None:
        if Run.open is not self:
            raise OnwardError("This run is closed. Use it inside its `with` block.")
        self._loop.raise_deferred()

    def _check_outside_loop(self, what: str) -> None:
        self._check_open()
        if self._loop.current is not None:
            raise OnwardError(
                f"`run.{what}` was called inside the loop, where a resume would not come to it. "
                "Call it before the loop, or between two loops."
            )

    def parallel(self, model: Model) -> Model:
        """Move a model to the device, give all ranks rank 0's weights, and sync its gradients.

        The same model is returned: nothing wraps it.
        """
        self._check_outside_loop("parallel")
        backend, replicas = backends.owner_of_model(model, "run.parallel"), self._context.replicas
        if backend is not self._context.backend or replicas is None:
            raise OnwardError(
                f"This is a {backend.name} model, and the run did not start with {backend.name}. "
                "Import it before `start`. If the script imports both, set `framework`."
            )
        if not backend.sync.is_sharded(model):
            backend.devices.place(model, self.device)
        replicas.add(model)
        return model

    def track(self, **objects: Any) -> None:
        """Save these from now on, and restore them at once if the run has a checkpoint.

        They may be anything with a `state_dict`, tensors, generators, and dicts or lists of those
        and of plain values. All are restored in place. Initialise and load weights before this.
        """
        self._check_outside_loop("track")
        self._keeper.track(objects, self._loop.in_earlier_loop)
        self._tracks += 1
        self._context.seed = Seeder(self.seed)
        self._context.seed(f"track/{self._tracks}")

    def steps(
        self, loader: Loader | None = None, *, steps: int | None = None, epochs: int | None = None
    ) -> Iterator[Step]:
        """Each step that is still to do. A step commits when the loop asks for the next one.

        `steps` and `epochs` are totals for the run, so a second call goes on where the first ended.
        `break`, on all ranks, ends this loop for good. Without a loader, each rank has one
        micro-batch, which is None.
        """
        self._check_outside_loop("steps")
        plan.check_call(loader, steps, epochs)

        def begin() -> Generator[Step, None, None]:
            self._end_evaluation_workers()
            generator = self._loop.run(loader, steps, epochs)
            self._steps = weakref.ref(generator)
            return generator

        return _Steps(begin)

    def evaluate(self, name: str, loader: Loader) -> Evaluation:
        """Go through each sample once, in eval mode and without gradients, in a `with` block.

        What it logs is stored as `name/key`. Training goes on as if it had not happened.
        """
        self._check_open()
        if self._loop.current is not None and self._loop.current._place is not None:
            raise OnwardError(
                "`run.evaluate` was called inside the micro-batch loop. Call it after."
            )
        if any(each.dataset is getattr(loader, "dataset", None) for each in self._loop.streams):
            raise OnwardError(
                "This is the stream that is being trained on, and an evaluation could move its "
                "position. Make a second dataset object to evaluate."
            )
        if self._loop.current is None:
            self._end_evaluation_workers()
        evaluation = Evaluation(
            self._context, name, loader, self._keeper.models(), self._loop.evaluated
        )
        self._evaluated.add(loader)
        return evaluation

    def _end_evaluation_workers(self) -> None:
        """They hold a copy of their dataset, which the script may change between loops."""
        for loader in self._evaluated:
            loader.close()

    def log_image(self, name: str, image: Any) -> None:
        """Write a picture to `media/NAME/`, under the current step. Only rank 0's is kept.

        It may be [H, W], [C, H, W], [H, W, C] or a batch of those, which becomes a grid; or a
        Pillow image or a Matplotlib figure. Floats outside 0 to 1 are scaled to fit.
        """
        replayed = self._keeper.checkpoint is not None and not self._context.settings.eval_only
        if world.is_main() and not replayed:
            apart = self.resumed and self._context.settings.eval_only
            write_image(self.dir / ("eval-only" if apart else "media"), name, self.log.step, image)

    def save(self) -> None:
        """Take a checkpoint at the end of this step; if only some ranks call, within a few."""
        self._loop.commits.wishes.save = True

    def stop(self, reason: str = "the script asked to") -> None:
        """End training at the end of this step. If only some ranks call, within a few steps.

        The run counts as finished: later loops take no step, and the code after them runs.
        """
        self._loop.commits.wishes.stop = str(reason) or "the script asked to"

    def close(self) -> None:
        """End the attempt, as leaving `with` does. In `finally`, it sees any exception."""
        self._close(sys.exception())

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(error)

    def _at_exit(self) -> None:
        self._close(at_exit.uncaught())

    def _give_way(self) -> None:
        """Another run starts, as when a notebook's cell is run again."""
        self._close(SystemExit() if self._keeper.checkpoint else None)

    def _close(self, error: BaseException | None) -> None:
        if Run.open is not self:
            return
        loop, attempt = self._loop, self._attempt
        if steps := self._steps and self._steps():
            steps.close()
        error = error or loop.commits.paused or attempt.signals.raised
        if error is None and loop.cut_short is not None:
            error = Paused(f"the script left step {loop.cut_short} unfinished")
        # `sys.exit()` after the loop is an ordinary end.
        is_plain_exit = isinstance(error, SystemExit) and not error.code
        if is_plain_exit and loop.cut_short is None and not self._keeper.checkpoint:
            error = None
        try:
            if error is None:
                self._finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            Run.open = None
            at_exit.unregister(self._at_exit)
            with self._undo:
                attempt.signals.deferring = True
                if error is None:
                    outcome = (
                        "evaluated" if self._context.settings.eval_only else "finished",
                        loop.commits.stopped,
                    )
                else:
                    outcome = attempt.report(error, agreed=error is loop.commits.paused)
                loop.close()
                self._end_evaluation_workers()
                attempt.end(*outcome, together=error is None or error is loop.commits.paused)

    def _finish(self) -> None:
        self._loop.finish()
        unread = collectives.gather(self._invocation.unread())
        if world.is_main():
            if all(unread) and not self._context.settings.eval_only:
                logger.warning("%s", unread[0])
            if not self._context.settings.eval_only:
                logger.info(
                    "Finished at step %d. The run is in %s.", self._loop.commits.step, self.dir
                )
