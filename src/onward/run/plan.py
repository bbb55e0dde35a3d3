"""Planning one call of `run.steps`. Steps and epochs count on through all the loops of a run."""

import contextlib
import operator
from typing import Any, NamedTuple

from onward.checkpoints.manifest import LoopPlan
from onward.config.settings import spelt
from onward.data import split
from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader, reader_of
from onward.dist import collectives, world
from onward.errors import OnwardError

# The keys of `LoopPlan.data`. Checkpoints hold them, so they must never change.
_SAMPLES, _BATCH_SIZE, _DROP_LAST = "dataset's length", "batch size", "`drop_last`"
_SHARDED, _SHARDS = "sharded", "number of ranks, which the stream shards by"

_IN_MESSAGES = {
    _SAMPLES: "The dataset's length",
    _BATCH_SIZE: "The batch size",
    _DROP_LAST: "`drop_last`",
    _SHARDED: "`sharded`",
    _SHARDS: "The number of ranks, which the stream shards by,",
}
_SPLIT_ADVICE = (
    "If it is split or drawn at random, do that after `onward.start`, which seeds the generators; "
    "otherwise test samples would leak into training."
)


class LoopRequest(NamedTuple):
    """The arguments of `run.steps`, checked. One of `steps` and `epochs` is None."""

    loader: Loader | None
    steps: int | None
    epochs: int | None
    by_epochs: bool = False  # Whether it is `run.epochs`. With None for `epochs`, one more epoch.


def epochs_request(epochs: Any) -> LoopRequest:
    if epochs is None:
        raise OnwardError("Tell `run.epochs` the number of epochs.")
    return LoopRequest(None, None, _whole_number("n", epochs), by_epochs=True)


def loop_request(loader: Any, steps: Any, epochs: Any) -> LoopRequest:
    if loader is not None and not isinstance(loader, Loader):
        raise OnwardError(
            f"`run.steps` takes an `onward.Loader`, not a {type(loader).__name__}: the order of "
            "another loader cannot be resumed. Write `onward.Loader(dataset, batch_size)`."
        )
    if (steps is None) == (epochs is None):
        raise OnwardError("Tell `run.steps` the length of the run: either `steps=` or `epochs=`.")
    if epochs is not None and not _has_epochs(loader):
        raise OnwardError("Only a dataset with a length has epochs. Use `steps=`.")
    request = LoopRequest(loader, _whole_number("steps", steps), _whole_number("epochs", epochs))
    if (
        loader is not None
        and _has_epochs(loader)
        and (samples := reader_of(loader).samples) < loader.batch_size
    ):
        raise OnwardError(
            f"The training set has {samples} samples, fewer than one batch of "
            f"{loader.batch_size}. Use a smaller `batch_size`, or check the dataset."
        )
    return request


def _has_epochs(loader: Loader | None) -> bool:
    return loader is not None and reader_of(loader).stream is None


def _whole_number(name: str, value: Any) -> int | None:
    if value is None:
        return None
    with contextlib.suppress(TypeError):
        is_whole_float = isinstance(value, float) and value.is_integer()
        if (number := int(value) if is_whole_float else operator.index(value)) >= 0:
            return number
    raise OnwardError(f"`{name}` is {value!r}. It must be a whole number, 0 or more.")


def plan_loop(
    request: LoopRequest,
    previous: LoopPlan | None,
    stored: LoopPlan | None,
    *,
    step: int,
    best_step: int | None,
    exact: bool,
    previous_dataset: Any = None,
    one_per_rank: bool = False,
) -> LoopPlan:
    """Plan a loop. All ranks must call, since they compare their data.

    Args:
        request: What the script asked for.
        previous: The plan of the loop before this one, which has ended.
        stored: This loop's plan in the checkpoint, if the run is resuming in this loop.
        step: The number of steps that the run has finished.
        best_step: The step with the best score so far.
        exact: The run's setting.
        previous_dataset: The dataset of the loop before this one, if the script still has it.
        one_per_rank: Whether a change of ranks is to give each rank a single micro-batch.
    """
    if stored is not None and stored.epochs:
        raise other_kind_of_loop("epochs")
    loader = request.loader
    data, per_epoch = (
        data_of(loader),
        len(loader) if loader is not None and _has_epochs(loader) else 0,
    )
    start = (previous.end or 0) if previous else 0
    of_dataset = fingerprint(loader.dataset) if loader is not None and per_epoch else []
    is_same_object = loader is not None and loader.dataset is previous_dataset
    goes_on = previous is not None and _has_same_data(previous, data, of_dataset, is_same_object)
    first_epoch, offset = first_epoch_and_offset(previous, goes_on, per_epoch)
    if stored is not None and stored.data == data:
        first_epoch, offset = stored.first_epoch, stored.offset
    total = (request.epochs or 0) * per_epoch - offset if request.steps is None else request.steps
    if previous is not None and _leaves_nothing_to_do(total, previous, goes_on):
        raise total_is_too_low(request, start, first_epoch)
    check_ranks_agree(data, of_dataset)
    end = None
    if stored is not None:
        _check_data_is_unchanged(stored, data, of_dataset)
        # A loop that was left early stays ended, unless it is given another length.
        if (stored.end is not None and stored.total == total) or total <= step:
            end = step
    earlier = stored or (previous if previous and previous.data == data else None)
    sizes = micro_batch_sizes(
        loader, earlier.micro_batches if earlier and not one_per_rank else None, exact
    )
    if stored is not None and data.get(_SHARDED) and sizes != stored.micro_batches:
        raise OnwardError(
            "A sharded stream must keep its micro-batch size, or its position is lost."
        )
    best_before = stored.best_before if stored else best_step
    return LoopPlan(
        start, total, first_epoch, data, of_dataset, offset, per_epoch, sizes, end, best_before
    )


def other_kind_of_loop(was: str) -> OnwardError:
    return OnwardError(
        f"This loop was `run.{was}` when the checkpoint was taken, and is of the other kind now. "
        f"{_way_out()}"
    )


def _way_out() -> str:
    return (
        "Put it back, or start a new run from these weights "
        f"with {spelt('fresh')} or {spelt('name')}, and {spelt('weights')}."
    )


def data_has_changed(what: str, before: Any, now: Any) -> OnwardError:
    return OnwardError(
        f"{what} was {before} and is now {now}, so the steps would no longer hold the same "
        f"samples. {_way_out()}"
    )


def data_is_other(what: str) -> OnwardError:
    return OnwardError(f"{what} is not that of the last attempt. {_SPLIT_ADVICE} {_way_out()}")


def data_of(loader: Loader | None) -> dict[str, Any]:
    if loader is None:
        return {}
    reader = reader_of(loader)
    if reader.stream is None:
        return {
            _SAMPLES: reader.samples,
            _BATCH_SIZE: loader.batch_size,
            _DROP_LAST: loader.drop_last,
        }
    sharding = {_SHARDED: True, _SHARDS: world.world_size()} if reader.stream.sharded else {}
    return {_BATCH_SIZE: loader.batch_size, **sharding}


def _has_same_data(
    previous: LoopPlan, data: dict[str, Any], of_dataset: list[Any], is_same_object: bool
) -> bool:
    """Two objects count as one dataset only if a fingerprint can see into them."""
    is_seen_alike = of_dataset != fingerprint([]) and same_data(previous.fingerprint, of_dataset)
    return previous.data == data and (is_same_object or is_seen_alike)


def first_epoch_and_offset(
    previous: LoopPlan | None, goes_on: bool, per_epoch: int
) -> tuple[int, int]:
    """The same data goes on where the previous loop left it. Other data begins a new epoch."""
    if previous is None:
        return 0, 0
    start = previous.end or 0
    if previous.epochs:
        return previous.epochs.done, previous.epochs.done * per_epoch - start
    epochs_begun = previous.per_epoch and previous.epoch_of(start + previous.per_epoch - 1)
    epoch = epochs_begun or previous.first_epoch
    return epoch, previous.offset if goes_on else epoch * per_epoch - start


def _leaves_nothing_to_do(total: int, previous: LoopPlan, goes_on: bool) -> bool:
    """A loop may be empty if a `break` ended the previous one exactly at this loop's total."""
    start = previous.end or 0
    return total < start or (total == start and (not goes_on or total == previous.total))


def total_is_too_low(request: LoopRequest, steps_done: int, epochs_done: int) -> OnwardError:
    unit, asked, done = "steps", request.steps or 0, steps_done
    if request.epochs is not None:
        unit, asked, done = "epochs", request.epochs, epochs_done
    return OnwardError(
        f"`{unit}={asked}` leaves nothing to do, since it is a total for the whole run and the "
        f"earlier loops have done {done}. For {asked} more, write `{unit}={done + asked}`."
    )


def check_ranks_agree(data: dict[str, Any], of_dataset: list[Any]) -> None:
    for other_data, other_fingerprint in collectives.gather((data, of_dataset)):
        if other_data != data or not same_data(of_dataset, other_fingerprint):
            raise OnwardError(
                f"The ranks have different training data. {_SPLIT_ADVICE} "
                "Give each rank the whole dataset."
            )


def _check_data_is_unchanged(stored: LoopPlan, data: dict[str, Any], of_dataset: list[Any]) -> None:
    for key in {**stored.data, **data}:
        if stored.data.get(key) != data.get(key):
            raise data_has_changed(_IN_MESSAGES[key], stored.data.get(key), data.get(key))
    if not same_data(stored.fingerprint, of_dataset):
        raise data_is_other("The training data")


def micro_batch_sizes(loader: Loader | None, before: list[int] | None, exact: bool) -> list[int]:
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
