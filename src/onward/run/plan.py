"""A phase is one call of `run.steps`. The count of steps, and of epochs, goes on through them."""

import contextlib
import dataclasses
import operator
from typing import Any

from onward.data import split
from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader
from onward.dist import collectives, world
from onward.errors import OnwardError

_SPLIT = (
    "If it is split or drawn at random, do that after `onward.start`, which seeds the generators; "
    "otherwise test samples would leak into training."
)


@dataclasses.dataclass
class Phase:
    start: int
    total: int
    first_epoch: int
    data: dict[str, Any]  # What the samples of a step depend on.
    sketch: list[Any]
    offset: int  # From a step to its position in the loader.
    per_epoch: int  # 0 if there are no epochs.
    micro_batches: list[int]
    end: int | None = None  # Set when the loop has ended, maybe early.
    best_before: int | None = None  # The step that was the best when it began.

    def epoch_of(self, step: int) -> int:
        return (step + self.offset) // self.per_epoch if self.per_epoch else self.first_epoch

    def samples_of(self, loader: Loader | None, step: int) -> list[int] | None:
        if loader is None or loader.stream is not None:
            return None
        return list(loader.indices(step + self.offset).tolist())


def whole_number(name: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        number = (
            int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        )
        if number >= 0:
            return number
    raise OnwardError(f"`{name}` is {value!r}. It must be a whole number, 0 or more.")


def check_call(loader: Any, steps: Any, epochs: Any) -> None:
    if loader is not None and not isinstance(loader, Loader):
        raise OnwardError(
            f"`run.steps` takes an `onward.Loader`, not a {type(loader).__name__}: the order of "
            "another loader cannot be resumed. Write `onward.Loader(dataset, batch_size)`."
        )
    if (steps is None) == (epochs is None):
        raise OnwardError("Tell `run.steps` the length of the run: either `steps=` or `epochs=`.")
    if epochs is not None and (loader is None or loader.stream is not None):
        raise OnwardError("Only a dataset with a length has epochs. Use `steps=`.")
    whole_number(*(("steps", steps) if epochs is None else ("epochs", epochs)))
    if loader is not None and loader.stream is None and loader.samples < loader.batch_size:
        raise OnwardError(
            f"The training set has {loader.samples} samples, fewer than one batch of "
            f"{loader.batch_size}. Use a smaller `batch_size`, or check the dataset."
        )


def plan(
    loader: Loader | None,
    steps: int | None,
    epochs: int | None,
    earlier: list[Phase],
    stored: Phase | None,
    exact: bool,
) -> Phase:
    """The phase that follows the `earlier` ones. `stored` is how it stood in the checkpoint."""
    previous = earlier[-1] if earlier else None
    start = previous.end or 0 if previous else 0
    data, per_epoch = (
        _data_of(loader),
        len(loader) if loader is not None and loader.stream is None else 0,
    )
    epoch, offset = 0, -start
    if previous is not None:
        # Another loader begins an epoch of its own. The same one goes on where it was.
        begun = previous.per_epoch and previous.epoch_of(start + previous.per_epoch - 1)
        epoch = begun or previous.first_epoch
        offset = previous.offset if previous.data == data else epoch * per_epoch - start
    total = int(steps) if steps is not None else int(epochs or 0) * per_epoch - offset
    if (
        previous is not None
        and total <= start
        and (total < start or previous.data != data or total == previous.total)
    ):
        unit, asked, done = ("steps", steps, start) if epochs is None else ("epochs", epochs, epoch)
        raise OnwardError(
            f"`{unit}={asked}` leaves nothing to do, since it is a total for the whole run and the "
            f"earlier loops have done {done}. For {asked} more, "
            f"write `{unit}={done + int(asked or 0)}`."
        )
    sketch = fingerprint(loader.dataset) if loader is not None and loader.stream is None else []
    if not all(
        theirs == data and same_data(sketch, other)
        for theirs, other in collectives.gather((data, sketch))
    ):
        raise OnwardError(
            f"The ranks have different training data. {_SPLIT} Give each the whole dataset."
        )
    if stored is not None:
        _refuse_changes(stored, data, sketch)
    like = stored or (previous if previous and previous.data == data else None)
    sizes = _micro_batches(loader, like.micro_batches if like else None, exact)
    if stored is not None and data.get("sharded") and sizes != stored.micro_batches:
        raise OnwardError(
            "A sharded stream must keep its micro-batch size, or its position is lost."
        )
    # A loop that was left early stays ended, unless it is given a new length.
    end = stored.end if stored is not None and stored.total == total else None
    return Phase(start, total, epoch, data, sketch, offset, per_epoch, sizes, end)


def _data_of(loader: Loader | None) -> dict[str, Any]:
    if loader is None:
        return {}
    if loader.stream is None:
        names = {
            "dataset's length": "samples",
            "batch size": "batch_size",
            "`drop_last`": "drop_last",
        }
        return {label: getattr(loader, name) for label, name in names.items()}
    own = {"sharded": True, "number of ranks, which the stream shards by": world.world_size()}
    return {"batch size": loader.batch_size, **(own if loader.stream.sharded else {})}


def _refuse_changes(stored: Phase, data: dict[str, Any], sketch: list[Any]) -> None:
    way = (
        "Put it back, or start a new run from these weights with --fresh or --name, and --weights."
    )
    for label in {**stored.data, **data}:
        if stored.data.get(label) != data.get(label):
            raise OnwardError(
                f"The {label} was {stored.data.get(label)} and is now {data.get(label)}, so the "
                f"steps would no longer hold the same samples. {way}"
            )
    if not same_data(stored.sketch, sketch):
        raise OnwardError(f"The training data is not that of the last attempt. {_SPLIT} {way}")


def _micro_batches(loader: Loader | None, before: list[int] | None, exact: bool) -> list[int]:
    ranks = world.world_size()
    if exact and (loader is None or not loader.micro_batch_size):
        raise OnwardError(
            "`exact` needs micro-batches that do not depend on the number of ranks. "
            "Give the Loader a `micro_batch_size`."
        )
    if loader is None:
        return [1] * ranks
    sizes = split.micro_batch_sizes(loader.batch_size, loader.micro_batch_size, ranks, before)
    if exact and sizes != (asked := split.by_size(loader.batch_size, loader.micro_batch_size or 1)):
        raise OnwardError(
            f"`exact` has {len(asked)} micro-batches for {ranks} ranks. Use fewer ranks, or start "
            "a run with a smaller `micro_batch_size`."
        )
    return sizes
