"""`Run`: what a script holds between `start` and its end."""

import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

from onward import backends
from onward.data.loader import Loader
from onward.dist import world
from onward.errors import OnwardError
from onward.metrics.images import write_image
from onward.metrics.log import Log
from onward.run.ending import Ending, RunState
from onward.run.evaluation import Evaluation
from onward.run.evaluator import Evaluator
from onward.run.loop import COLLECTED, Loop
from onward.run.micro_batches import MicroBatches
from onward.run.parts import Parts
from onward.run.plan import loop_request
from onward.run.resume import Mode
from onward.run.step import Step

Model = TypeVar("Model")


class _Steps:
    """Gives a `for` a generator that nothing else holds, so that `break` closes it at once."""

    def __init__(self, begin: Callable[[], Generator[Step, None, None]]) -> None:
        self._begin = begin
        self._begun: Generator[Step, None, None] | None = None
        self._is_iterated = False

    def __iter__(self) -> Iterator[Step]:
        begun, self._begun, self._is_iterated = self._begun, None, True
        return begun or self._begin()

    def __length_hint__(self) -> int:
        """`list` and its like ask for this after `iter`, and progress bars before."""
        if self._is_iterated:
            raise OnwardError(COLLECTED)
        return NotImplemented  # type: ignore[no-any-return]

    def __next__(self) -> Step:
        self._begun = self._begun or self._begin()
        return next(self._begun)


class Run:
    """An open run, which `start` returns.

    All ranks must call its methods in the same order, unless a method says otherwise.

    Attributes:
        config: The config that was given to `start`. A plain mapping has become a `Config`.
        dir: The run's folder.
        device: This rank's device.
        seed: The seed that the data order and all random draws are derived from.
        resumed: Whether there was a checkpoint to continue from.
        log: Call it with values, on any rank: `run.log(loss=loss)`. See `Log`.

    Examples:
        >>> import onward
        >>> def train(**settings):
        ...     with onward.start(dir="example", framework="none", **settings) as run:
        ...         seen = []
        ...         run.track(seen=seen)
        ...         for step in run.steps(steps=4):
        ...             seen.append(step.index)
        ...     return run.resumed, seen
        >>> train(stop_at=2)  # Saves, and ends the program with status 75.
        Traceback (most recent call last):
        onward.dist.signals.Paused: 75
        >>> train()
        (True, [0, 1, 2, 3])
    """

    def __init__(
        self, config: Any, log: Log, parts: Parts, loop: Loop, evaluator: Evaluator, ending: Ending
    ) -> None:
        self.config = config
        self.dir: Path = parts.attempt.folder
        self.device = parts.context.device
        self.seed: int = parts.context.seeder.seed
        self.resumed: bool = parts.resume.pending is not None
        self.log = log
        self._parts, self._loop, self._evaluator, self._ending = parts, loop, evaluator, ending
        self._track_calls = 0

    def _check_open(self) -> None:
        if self._ending.state is RunState.CLOSED:
            raise OnwardError("This run is closed. Use it inside its `with` block.")
        self._loop.raise_if_interrupted()

    def _check_outside_loop(self, method: str) -> None:
        self._check_open()
        if isinstance(self._loop.state, MicroBatches):
            raise OnwardError(
                f"`run.{method}` was called inside the loop, in a step that a resume may skip. "
                "Call it before the loop, or between two loops. If the script has left the loop, "
                "a variable still holds its iterator: wrap `run.steps` in the `for` line itself."
            )

    def parallel(self, model: Model, *, sync: bool = True) -> Model:
        """Move a model to the device, give all ranks rank 0's weights, and sync its gradients.

        Args:
            model: A `torch.nn.Module` or a `paddle.nn.Layer`. It may be sharded with FSDP.
            sync: With False, the model is only moved to the device, and each rank keeps and saves
                its own weights. That is for a script or an optimizer that exchanges the gradients
                itself, and for ranks that differ on purpose.

        Returns:
            The same model. Nothing wraps it.
        """
        self._check_outside_loop("parallel")
        context, backend = self._parts.context, backends.owner_of_model(model, "run.parallel")
        if backend is not context.backend or context.replicas is None:
            raise OnwardError(
                f"This is a {backend.name} model, and the run did not start with {backend.name}. "
                "Import it before `start`. If the script imports both, set `framework`."
            )
        if not backend.sync.is_sharded(model):
            backend.devices.place(model, self.device)
        context.replicas.add(model, sync=sync)
        return model

    def track(self, **objects: Any) -> None:
        """Save objects in every checkpoint, and restore them at once if the run has one.

        Initialise and load weights before this call.

        Args:
            **objects: Each object under the name of its file. It may be anything with a
                `state_dict`, a tensor, a generator, or a dict or list of those and of plain values.
                All are restored in place.

        Raises:
            CheckpointError: An object cannot be stored without pickle, or does not fit the
                checkpoint.
        """
        self._check_outside_loop("track")
        self._parts.resume.track(objects)
        self._parts.untracked.note_tracked(objects)
        self._track_calls += 1
        seeder = self._parts.context.seeder
        seeder.find_frameworks()
        seeder(f"track/{self._track_calls}")

    def ignore(self, *objects: Any) -> None:
        """Say that objects do not affect the result, or that the script restores them itself.

        The check for untracked state then passes over them, and over all that they hold. It may be
        called anywhere, and on any rank alone.

        Args:
            *objects: Such as a generator that only chooses pictures to show.

        Examples:
            >>> import onward, random
            >>> with onward.start(dir="example", framework="none") as run:
            ...     greetings = random.Random()
            ...     run.ignore(greetings)
            ...     for step in run.steps(steps=3):
            ...         greeting = greetings.choice(["hello", "hi"])
        """
        self._check_open()
        self._parts.untracked.ignore(objects)

    def steps(
        self, loader: Loader | None = None, *, steps: int | None = None, epochs: int | None = None
    ) -> Iterator[Step]:
        """Iterate over the steps that are still to do.

        A step is finished when the loop asks for the next one, and checkpoints are taken only then.
        A `break`, on all ranks, ends the loop for good.

        Args:
            loader: The data. Without it, each rank has one micro-batch, which is None.
            steps: The number of steps that the run will have taken when this loop is done. It
                includes the steps of earlier loops.
            epochs: The same total in epochs. Give either this or `steps`.

        Returns:
            An iterator of `Step` objects.
        """
        self._check_outside_loop("steps")
        request = loop_request(loader, steps, epochs)

        def begin() -> Generator[Step, None, None]:
            self._evaluator.end_workers()
            self._ending.watch(iterator := self._loop.steps(request))
            return iterator

        return _Steps(begin)

    def evaluate(self, name: str, loader: Loader) -> Evaluation:
        """Go through each sample once, in eval mode and without gradients.

        Training then goes on exactly as if there had been no evaluation.

        Args:
            name: The prefix of what the evaluation logs: `loss` is stored as `NAME/loss`.
            loader: The data. The ranks share it out, whatever `shuffle` and `drop_last` say.

        Returns:
            An `Evaluation`, to use in a `with` block.
        """
        self._check_open()
        return self._evaluator.begin(name, loader)

    def log_image(self, name: str, image: Any) -> None:
        """Write a picture of the current step to `media/NAME/`. Only rank 0's is kept.

        Args:
            name: The picture's folder.
            image: A tensor or an array shaped [H, W], [C, H, W] or [H, W, C], or a batch of those,
                which becomes a grid; or a Pillow image or a Matplotlib figure. Floats outside 0 to
                1 are scaled to fit.
        """
        mode = self._parts.resume.mode
        if world.is_main() and mode is not Mode.CATCHING_UP:
            folder = "eval-only" if self.resumed and mode is Mode.EVALUATING else "media"
            write_image(self.dir / folder, name, self.log.step, image)

    def save(self) -> None:
        """Take a checkpoint at the end of this step.

        If only some ranks call, the checkpoint is taken within a few steps.
        """
        self._parts.coordinator.request_save()

    def stop(self, reason: str = "the script asked to") -> None:
        """End training at the end of this step or, if only some ranks call, within a few steps.

        The run counts as finished. Later loops take no step, and the code after them runs.

        Args:
            reason: Why, for the log and for `onward show`.
        """
        self._parts.coordinator.request_stop(
            self._parts.context.scrub(str(reason)) or "the script asked to"
        )

    def close(self) -> None:
        """End the attempt, as leaving `with` does.

        Called in an `except` or `finally` clause, it records the exception as the run's failure.
        """
        self._ending.close(sys.exception())

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._ending.close(error)
