"""`Evaluation`: every sample once, across the ranks, without disturbing training."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader, reader_of
from onward.data.source import to_device
from onward.dist import collectives, mesh, world
from onward.dist.seeding import generators_kept
from onward.errors import OnwardError
from onward.metrics.entries import Entry, EntryBuffer, in_order, means
from onward.metrics.progress import Progress
from onward.run.context import Context

Results = dict[str, Any]


class _RankResults(NamedTuple):
    entries: list[Entry]
    collected: dict[str, list[tuple[int, Any]]]  # Each batch's number and its output, by name.
    places: dict[int, list[Any]]  # By a batch's number, what sorts its samples, if they need that.
    samples: int
    fingerprint: list[Any]


class Evaluation:
    """One pass over a loader, which `run.evaluate` returns.

    Use it in `with`, on all ranks, and iterate it for this rank's batches.

    Attributes:
        is_repeat: Whether the current batch is a repeat, which a sharded model needs only to keep
            the ranks in step. `log` and `collect` ignore such a batch.

    Examples:
        >>> import numpy as np, onward
        >>> with onward.start(dir="example", framework="none") as run:
        ...     with run.evaluate("test", onward.Loader(np.arange(5.0), 2)) as evaluation:
        ...         for x in evaluation:
        ...             evaluation.log(mean=x.mean())
        ...             evaluation.collect(squares=x * x)
        >>> evaluation.results["mean"], evaluation.results["squares"].tolist()
        (2.0, [0.0, 1.0, 4.0, 9.0, 16.0])
    """

    def __init__(
        self,
        context: Context,
        name: str,
        loader: Loader,
        models: list[Any],
        log_results: Callable[[str, Results], Results],
    ) -> None:
        self.is_repeat = False
        self._entries = EntryBuffer(context.position.current_step, context.scrub)
        self._moment = f"evaluation/{name}/{context.position.current_step()}"
        self._context, self._name, self._loader = context, name, loader
        self._models, self._log_results = models, log_results
        self._stack: contextlib.ExitStack | None = None
        self._batch: tuple[int, int] | None = None  # The current one's number and size.
        self._iterated = False
        self._collected: dict[str, list[tuple[int, Any]]] = {}
        self._places: dict[int, list[Any]] = {}
        self._results: Results | None = None

    def __enter__(self) -> "Evaluation":
        context = self._context
        with contextlib.ExitStack() as stack:
            stack.enter_context(context.stopwatch.during("evaluation"))
            stack.enter_context(generators_kept())  # Training must not notice the evaluation.
            if context.backend is not None:
                stack.enter_context(context.backend.training.evaluating(self._models))
            if context.plain_backward is not None:
                stack.enter_context(context.plain_backward.evaluating())
            self._stack = stack.pop_all()
        context.seeder(self._moment)
        return self

    def __iter__(self) -> Iterator[Any]:
        if self._stack is None or self._iterated:
            raise OnwardError(
                "Iterate an evaluation once, inside `with run.evaluate(name, "
                "loader) as evaluation:`."
            )
        self._iterated = True
        return self._stack.enter_context(contextlib.closing(self._batches()))

    def _batch_size(self) -> int:
        loader, ranks, exact = self._loader, mesh.data_size(), self._context.exact
        samples = reader_of(loader).samples
        size = loader.micro_batch_size or -(
            -reader_of(loader).rules.size(0) // (1 if exact else ranks)
        )
        if not exact and ranks <= samples <= size * (ranks - 1):
            return samples // ranks  # Some of torchmetrics crashes on a rank with no batch.
        return size

    def _batches(self) -> Generator[Any]:
        context, reader, size = self._context, reader_of(self._loader), self._batch_size()
        device = context.accelerator
        progress = Progress(self._name, 0, -(-reader.samples // size) or None)
        batches = reader.each_sample_once(
            self._name,
            size,
            device is not None,
            equal_counts=context.in_lockstep,
            exact=context.exact,
        )
        try:
            for number, count, batch, places in batches:
                if places:
                    self._places[number] = places
                self._batch, self.is_repeat = (number, count), not count
                self._entries.enter_micro_batch(number, count)
                context.seeder(f"{self._moment}/{number}")
                yield batch if device is None else to_device(batch, device)
                context.watchdog.note_progress()
                progress.tick(number + 1)
        finally:
            progress.close()
            self._batch, self.is_repeat = None, False
            self._entries.leave_micro_batch()
            context.seeder(f"{self._moment}/after")

    def log(
        self, mapping: Mapping[str, Any] | None = None, /, *, weight: Any = None, **named: Any
    ) -> None:
        """Log means over the current batch. `results` gets their means over the whole dataset.

        Args:
            mapping: Values by name.
            weight: The weight of these values. By default, the number of samples in the batch.
            **named: More values. Each is a number, a tensor with one element, or text.
        """
        self._entries.add(mapping, weight, named)

    def collect(self, mapping: Mapping[str, Any] | None = None, /, **outputs: Any) -> None:
        """Keep outputs of the current batch. `results` gets each whole, in the dataset's order.

        Args:
            mapping: Outputs by name.
            **outputs: More outputs. Each is a tensor, an array or a list, with one item for each
                sample of the batch. It is copied to the host.
        """
        if self._batch is None:
            raise OnwardError("Call `collect` inside `for batch in evaluation:`.")
        number, count = self._batch
        for name, output in {**(mapping or {}), **outputs}.items() if count else ():
            if _length(output) != count:
                raise OnwardError(
                    f"`{name}` must have one item for each of the batch's {count} samples, along "
                    "the first axis of a tensor or in a list. For a mean, use `log`."
                )
            self._collected.setdefault(name, []).append((number, _host_copy(output)))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._stack is not None
        self._stack.close()
        if kind is not None:
            return
        by_rank = self._gather()
        logged = self._log_results(self._name, means(in_order(each.entries for each in by_rank)))
        names = dict.fromkeys(name for each in by_rank for name in each.collected)
        if both := names.keys() & logged.keys():
            raise OnwardError(
                f"`{min(both)}` was both logged and collected. Give each its own name."
            )
        places = {number: keys for each in by_rank for number, keys in each.places.items()}
        self._results = logged | {
            name: _joined(name, _collected_once(name, by_rank), places) for name in names
        }
        self._collected, self._places = {}, {}

    def _gather(self) -> list[_RankResults]:
        reader = reader_of(self._loader)
        compares = world.is_distributed() and reader.stream is None
        of_dataset = fingerprint(self._loader.dataset) if compares else []
        local = _RankResults(
            self._entries.drain(),
            self._collected,
            self._places if self._collected else {},
            reader.samples,
            of_dataset,
        )
        by_rank = collectives.gather(local)
        for other in by_rank:
            if other.samples != local.samples or not same_data(of_dataset, other.fingerprint):
                raise OnwardError(
                    f"The ranks have different data for `{self._name}`. Give each rank the whole "
                    "dataset, and make any random split after `onward.start`."
                )
        return by_rank

    @property
    def results(self) -> Results:
        """The logged means and the collected outputs, by name. They are the same on every rank."""
        if self._results is None:
            raise OnwardError("An evaluation has `results` once its `with` block has ended.")
        return self._results


def _collected_once(name: str, by_rank: list[_RankResults]) -> list[tuple[int, Any]]:
    """Of the peers that have the same batches, the first that has collected this name counts."""
    found: dict[int, list[tuple[int, Any]]] = {}
    for data_rank, each in zip(mesh.current().data_ranks, by_rank, strict=True):
        if name in each.collected:
            found.setdefault(data_rank, each.collected[name])
    return [part for parts in found.values() for part in parts]


def _length(output: Any) -> int | None:
    if backends.tensors_of(output):
        return int(output.shape[0]) if len(output.shape) else None
    return len(output) if isinstance(output, list | tuple) else None


def _host_copy(output: Any) -> Any:
    """A copy on the host, since the script or the model may reuse the memory."""
    if ops := backends.tensors_of(output):
        output = output.full_tensor() if ops.shard(output) else output
        return ops.from_numpy(np.array(ops.to_numpy(output)), ops.dtype(output))
    if type(output) in (list, tuple):
        return type(output)(map(_host_copy, output))
    return (
        {key: _host_copy(item) for key, item in output.items()} if type(output) is dict else output
    )


def _joined(name: str, numbered: list[tuple[int, Any]], places: dict[int, list[Any]]) -> Any:
    numbered = sorted(numbered, key=lambda pair: pair[0])
    joined = _concatenated(name, [part for _, part in numbered])
    if not places:
        return joined
    keys = [key for number, _ in numbered for key in places[number]]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    ops = backends.tensors_of(joined)
    return ops.rows(joined, np.array(order, np.int64)) if ops else [joined[n] for n in order]


def _concatenated(name: str, parts: list[Any]) -> Any:
    if (ops := backends.tensors_of(parts[0])) is None:
        return list(itertools.chain.from_iterable(parts))
    if len({tuple(part.shape)[1:] for part in parts}) > 1:
        raise OnwardError(
            f"`{name}` has another shape in each batch. Collect `list({name})` instead."
        )
    return ops.concatenate(parts)
