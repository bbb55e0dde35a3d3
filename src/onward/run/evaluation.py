"""`Evaluation`: every sample once, across the ranks, without disturbing training."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from onward import backends
from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader
from onward.data.source import to_device
from onward.dist import collectives, world
from onward.dist.seeding import generators_kept
from onward.errors import OnwardError
from onward.metrics.entries import Recorder, in_order, means
from onward.metrics.progress import Progress
from onward.run.context import Context

Results = dict[str, Any]


class Evaluation:
    """Use it in `with`, on all ranks, and iterate it for this rank's batches.

    `log(...)` takes means over a batch, and weights them by its samples unless given `weight`.
    `is_repeat` is true for a batch that a sharded model needs only to keep the ranks in step;
    `log` and `collect` ignore it.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        loader: Loader,
        models: list[Any],
        done: Callable[[str, Results], Results],
    ) -> None:
        if not isinstance(name, str) or not isinstance(loader, Loader):
            raise OnwardError("`run.evaluate` takes a name and an `onward.Loader`, in that order.")
        self.log = Recorder(context.log.scrub)
        self.is_repeat = False
        self._context, self._name, self._loader = context, name, loader
        self._models, self._done = models, done
        self._stack: contextlib.ExitStack | None = None
        self._batch: tuple[int, int] | None = None  # The current one's number and size.
        self._iterated = False
        self._collected: dict[str, list[tuple[int, Any]]] = {}
        self._results: Results | None = None

    def __enter__(self) -> "Evaluation":
        context = self._context
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                generators_kept()
            )  # So that training goes on as if there were none.
            if context.backend is not None:
                stack.enter_context(context.backend.training.evaluating(self._models))
            self._stack = stack.pop_all()
        context.seed(f"evaluation/{self._name}/{context.log.step}")
        return self

    def __iter__(self) -> Iterator[Any]:
        if self._stack is None or self._iterated:
            raise OnwardError(
                "Iterate an evaluation once, inside `with run.evaluate(name, "
                "loader) as evaluation:`."
            )
        self._iterated = True
        return self._stack.enter_context(contextlib.closing(self._batches()))

    def _batches(self) -> Generator[Any, None, None]:
        context, loader, ranks = self._context, self._loader, world.world_size()
        moment = f"evaluation/{self._name}/{context.log.step}"
        size = loader.micro_batch_size or -(-loader.batch_size // (1 if context.exact else ranks))
        if not context.exact and ranks <= loader.samples <= size * (ranks - 1):
            size = loader.samples // ranks  # Some of torchmetrics crashes on a rank with no batch.
        progress = Progress(self._name, 0, -(-loader.samples // size) or None)
        batches = loader.once(
            self._name, size, context.accelerator is not None, context.in_lockstep
        )
        try:
            for number, count, batch in batches:
                self._batch, self.log.place, self.log.weight = (number, count), number, count
                self.is_repeat = self.log.muted = not count
                context.seed(f"{moment}/{number}")
                yield (
                    batch if context.accelerator is None else to_device(batch, context.accelerator)
                )
                context.watch.progress += 1
                progress.tick(number + 1)
        finally:
            progress.close()
            self._batch, self.log.place, self.log.weight = None, 0, 1
            self.is_repeat = self.log.muted = False
            context.seed(f"{moment}/after")

    def collect(self, mapping: Mapping[str, Any] | None = None, /, **outputs: Any) -> None:
        """Keep tensors, arrays or lists that have one item for each sample of the batch.

        Afterwards `results` has each whole, on the host, in the dataset's order.
        """
        if self._batch is None:
            raise OnwardError("Call `collect` inside `for batch in evaluation:`.")
        number, count = self._batch
        for name, output in {**(mapping or {}), **outputs}.items() if count else ():
            ops = backends.tensors_of(output)
            length = (
                tuple(output.shape)[:1]
                if ops
                else isinstance(output, list | tuple) and (len(output),)
            )
            if length != (count,):
                raise OnwardError(
                    f"`{name}` must have one item for each of the batch's {count} samples, along "
                    "the first axis of a tensor or in a list. For a mean, use `log`."
                )
            self._collected.setdefault(name, []).append((number, _kept(output)))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._stack is not None
        self._stack.close()
        if kind is not None:
            return
        loader = self._loader
        sketch = (
            fingerprint(loader.dataset) if world.is_distributed() and loader.stream is None else []
        )
        everyone = collectives.gather((self.log.drain(), self._collected, loader.samples, sketch))
        if not all(n == loader.samples and same_data(sketch, other) for _, _, n, other in everyone):
            raise OnwardError(
                f"The ranks have different data for `{self._name}`. Give each the whole dataset, "
                "and make any random split after `onward.start`."
            )
        logged = self._done(self._name, means(in_order(theirs[0] for theirs in everyone)))
        names = dict.fromkeys(name for theirs in everyone for name in theirs[1])
        if both := names.keys() & logged.keys():
            raise OnwardError(
                f"`{min(both)}` was both logged and collected. Give each its own name."
            )
        self._results = logged | {
            name: _joined(name, [part for theirs in everyone for part in theirs[1].get(name, ())])
            for name in names
        }
        self._collected = {}

    @property
    def results(self) -> Results:
        """The logged means and the collected outputs, by name. They are the same on every rank."""
        if self._results is None:
            raise OnwardError("An evaluation has `results` once its `with` block has ended.")
        return self._results


def _kept(output: Any) -> Any:
    """A copy on the host, since the script or the model may reuse the memory."""
    if ops := backends.tensors_of(output):
        return ops.from_numpy(np.array(ops.to_numpy(output)), ops.dtype(output))
    if type(output) in (list, tuple):
        return type(output)(map(_kept, output))
    return {key: _kept(item) for key, item in output.items()} if type(output) is dict else output


def _joined(name: str, numbered: list[tuple[int, Any]]) -> Any:
    parts = [part for _, part in sorted(numbered, key=lambda pair: pair[0])]
    if (ops := backends.tensors_of(parts[0])) is None:
        return list(itertools.chain.from_iterable(parts))
    if len({tuple(part.shape)[1:] for part in parts}) > 1:
        raise OnwardError(
            f"`{name}` has another shape in each batch. Collect `list({name})` instead."
        )
    return ops.concatenate(parts)
