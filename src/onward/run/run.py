"""`Run`: what a script holds between `start` and its end."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from onward import backends
from onward.checkpoints.retention import Lifetime
from onward.data.loader import Loader
from onward.dist import mesh, world
from onward.dist.joined import joined
from onward.dist.plain_backward import give_no_sync
from onward.errors import OnwardError
from onward.metrics.images import write_image
from onward.metrics.log import Log
from onward.run import passes
from onward.run.ending import Ending, RunState
from onward.run.epochs import Epochs
from onward.run.evaluation import Evaluation
from onward.run.evaluator import Evaluator
from onward.run.loop import COLLECTED, InStep, Loop
from onward.run.micro_batches import MicroBatches
from onward.run.parts import Parts
from onward.run.plan import epochs_request, loop_request
from onward.run.resume import Mode
from onward.run.step import Step


class _Iterable[Item]:
    """Gives a `for` a generator that nothing else holds, so that `break` closes it at once."""

    def __init__(self, begin: Callable[[], Generator[Item]]) -> None:
        self._begin = begin
        self._begun: Generator[Item] | None = None
        self._is_iterated = False

    def __iter__(self) -> Iterator[Item]:
        begun, self._begun, self._is_iterated = self._begun, None, True
        return begun or self._begin()

    def __length_hint__(self) -> int:
        """`list` and its like ask for this after `iter`, and progress bars before."""
        if self._is_iterated:
            raise OnwardError(COLLECTED)
        return NotImplemented  # type: ignore[no-any-return]

    def __next__(self) -> Item:
        self._begun = self._begun or self._begin()
        return next(self._begun)


class _Pass(_Iterable[Any]):
    """It has the length of its loader, on a resume too."""

    def __init__(self, begin: Callable[[], Generator[Any]], loader: Any) -> None:
        super().__init__(begin)
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)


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
        self,
        config: Any,
        log: Log,
        parts: Parts,
        loop: Loop,
        epochs: Epochs,
        evaluator: Evaluator,
        ending: Ending,
    ) -> None:
        self.config = config
        self.dir: Path = parts.attempt.folder
        self.device = parts.context.device
        self.seed: int = parts.context.seeder.seed
        self.resumed: bool = parts.resume.pending is not None
        self.log = log
        self._parts, self._loop, self._evaluator, self._ending = parts, loop, evaluator, ending
        self._epochs, self._track_calls = epochs, 0

    def _check_open(self) -> None:
        if self._ending.state is RunState.CLOSED:
            raise OnwardError("This run is closed. Use it inside its `with` block.")
        self._loop.raise_if_interrupted()

    def _check_outside_loop(self, method: str) -> None:
        self._check_open()
        if isinstance(self._loop.state, InStep):
            raise OnwardError(
                f"`run.{method}` was called inside the loop, in a step that a resume may skip. "
                "Call it before the loop, or between two loops. If the script has left the loop, "
                "a variable still holds its iterator: wrap that in the `for` line itself."
            )

    def mesh(self, *, data: str | Sequence[str] | None = "dp", **axes: int) -> Any:
        """Arrange the ranks in a grid, for torch's own plans: FSDP, tensor and pipeline parallel.

        Ranks that differ only along axes that are not among `data` are peers. They get the same
        batch and the same random draws. Call this before `parallel` and `track`.

        Args:
            data: The axis or the axes along which the ranks share out each batch.
            **axes: The number of ranks along each axis. One may be -1, for the rest of the ranks.
                Neighbouring ranks lie along the last axis. In a single process, each has one.

        Returns:
            A `torch.distributed.DeviceMesh` with these axes.

        Raises:
            OnwardError: The axes do not fit the number of ranks, or the run is not on torch.
        """
        self._check_outside_loop("mesh")
        is_in_use = bool(self._track_calls or self._parts.context.position.loops_entered)
        return self._parts.meshing.declare(axes, data, is_in_use=is_in_use)

    def parallel[Model](self, model: Model, *, sync: bool = True) -> Model:
        """Move a model to the device, give all ranks rank 0's weights, and sync its gradients.

        Args:
            model: A `torch.nn.Module` or a `paddle.nn.Layer`. It may be sharded with FSDP or
                another plan, or be one stage of a pipeline. Its gradients are then averaged along
                the data axes that the plan leaves out. A model on the meta device is initialised.
            sync: With False, the model is only moved to the device, and each rank keeps and saves
                its own weights. That is for a script or an optimizer that exchanges the gradients
                itself, and for ranks that differ on purpose.

        Returns:
            The same model. Nothing wraps it. Like DDP, it has `no_sync()`, a block in which a plain
            `backward` only accumulates this rank's gradients.
        """
        self._check_outside_loop("parallel")
        context, backend = self._parts.context, backends.owner_of_model(model, "run.parallel")
        if backend is not context.backend or context.replicas is None:
            raise OnwardError(
                f"This is a {backend.name} model, and the run did not start with {backend.name}. "
                "Import it before `start`. If the script imports both, set `framework`."
            )
        self._parts.meshing.prepare(model, sync=sync)
        context.replicas.add(model, sync=sync)
        give_no_sync(model)
        return model

    def track(self, **objects: Any) -> None:
        """Save objects in every checkpoint, and restore them at once if the run has one.

        Initialise and load weights before this call.

        Args:
            **objects: Each object under the name of its file. It may be anything with a
                `state_dict`, a tensor, a generator, an object that is written in Python, or a dict
                or list of those and of plain values. All are restored in place.

        Raises:
            CheckpointError: An object cannot be stored without pickle, or does not fit the
                checkpoint.
        """
        self._check_outside_loop("track")
        self._parts.resume.track(objects)
        self._parts.untracked.note_tracked(objects)
        self._track_calls += 1
        self._parts.context.seeder.find_frameworks()
        self._parts.context.seed_outside_loop(f"track/{self._track_calls}")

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
        A `break`, on all ranks, ends the loop for good. Within `epochs`, give only the loader: that
        is one pass, and `break` ends only the pass.

        Args:
            loader: The data. Without it, each rank has one micro-batch, which is None.
            steps: The number of steps that the run will have taken when this loop is done. It
                includes the steps of earlier loops.
            epochs: The same total in epochs. Give either this or `steps`.

        Returns:
            An iterator of `Step` objects.
        """
        self._check_open()
        if self._epochs.is_in_epoch:
            checked = passes.loader_for_steps(loader, steps, epochs)
            return _Pass(lambda: self._epochs.one_pass(checked, as_steps=True), loader)
        self._check_outside_loop("steps")
        request = loop_request(loader, steps, epochs)
        return _Iterable(lambda: self._begin(self._loop.steps(request)))

    def _begin[Item](self, loop: Generator[Item]) -> Generator[Item]:
        self._evaluator.end_workers()
        self._ending.watch(loop)
        return loop

    def epochs(self, n: int) -> Iterator[int]:
        """Iterate over the numbers of the epochs that are still to do, from the one in progress.

        An epoch may hold any number of passes of `batches` or `steps`. One that holds none is a
        single step. Anywhere in an epoch, a plain `backward` is averaged over the ranks. A `break`,
        on all ranks, ends the loop for good.

        Args:
            n: The number of epochs that the run will have finished when this loop is done. It
                includes the epochs of earlier loops.

        Returns:
            An iterator of the epochs' numbers, which count from 0.

        Examples:
            >>> import onward, torch
            >>> loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2)
            >>> def train(**settings):
            ...     with onward.start(dir="example", framework="torch", **settings) as run:
            ...         return [
            ...             (epoch, i, batch.tolist())
            ...             for epoch in run.epochs(2)
            ...             for i, batch in run.batches(loader)
            ...         ]
            >>> train(stop_at=1)
            Traceback (most recent call last):
            onward.dist.signals.Paused: 75
            >>> train()
            [(0, 1, [2, 3]), (1, 0, [0, 1]), (1, 1, [2, 3])]
        """
        self._check_outside_loop("epochs")
        request = epochs_request(n)
        return _Iterable(lambda: self._begin(self._epochs.numbers(request)))

    def batches(self, loader: Any) -> Iterator[tuple[int, Any]]:
        """Make one pass over a loader, in which each batch is a step. `break` ends only the pass.

        Args:
            loader: A torch or Paddle `DataLoader`, whose batches this rank gets as they are, or a
                `Loader`, whose global batches the ranks share out, or a `range`, whose numbers all
                ranks get.

        Returns:
            An iterator of each batch's number and the batch, as from `enumerate`. After a resume in
            the middle of the pass, the numbers go on from there. It has the loader's length.

        Raises:
            OnwardError: Gradients are off, or the ranks get the same batches or unequal numbers.
        """
        self._check_open()
        checked = passes.loader_for_batches(loader, self._parts.context)
        if self._epochs.is_in_epoch:
            return _Pass(lambda: self._epochs.one_pass(checked, as_steps=False), loader)
        self._check_outside_loop("batches")
        return _Pass(lambda: self._begin(self._epochs.lone_pass(checked)), loader)

    def gather(self, x: Any) -> Any:
        """Join a tensor from all data ranks along its first axis, with gradients.

        A loss of the result, such as a contrastive one, gives the gradient that one process would
        compute on the whole batch. All ranks must call, and all must call `backward`.

        Args:
            x: This rank's part. The ranks' lengths may differ.

        Returns:
            The parts of all ranks, in their order. On a single rank, `x` itself.

        Raises:
            OnwardError: A rank has more than one micro-batch, or this is an evaluation.
        """
        self._check_open()
        context, step = self._parts.context, self._loop.state
        if context.backend is None or not context.backend.tensors.is_tensor(x) or not len(x.shape):
            raise OnwardError("`run.gather` takes a tensor with an axis. See `onward.dist.gather`.")
        is_evaluating = bool(context.plain_backward and context.plain_backward.is_evaluating)
        if is_evaluating:
            raise OnwardError(
                "`run.gather` was called in an evaluation, where the ranks have unequal numbers of "
                "batches. Use `evaluation.collect`."
            )
        if (
            isinstance(step, MicroBatches)
            and step.is_in_pass
            and len(step.layout.sizes) > mesh.data_size()
        ):
            raise OnwardError(
                "`run.gather` would join only one micro-batch of each rank, and not the whole "
                "batch. Leave out `micro_batch_size`, or use more ranks."
            )
        return joined(x, context.backend) if mesh.data_size() > 1 else x

    def evaluate(self, name: str, loader: Any) -> Evaluation:
        """Go through each sample once, in eval mode and without gradients.

        Training then goes on exactly as if there had been no evaluation.

        Args:
            name: The prefix of what the evaluation logs: `loss` is stored as `NAME/loss`.
            loader: A `Loader` or a `DataLoader`. The ranks share its samples out, whatever
                `shuffle`, `drop_last` and a distributed sampler say.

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

    def save(self, *, keep: bool = False) -> None:
        """Take a checkpoint at the end of this step.

        If only some ranks call, the checkpoint is taken within a few steps. After the last loop, it
        stores the tracked objects as they are now, as the run's result.

        Args:
            keep: Whether to keep the checkpoint for good, whatever the `keep` setting says.
        """
        self._parts.coordinator.request_save(Lifetime.KEPT if keep else Lifetime.ROTATED)
        is_after_loop = self._loop.state is None and self._parts.resume.mode is Mode.TRAINING
        if is_after_loop and self._ending.state is RunState.OPEN:
            self._parts.writer.note_final()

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
