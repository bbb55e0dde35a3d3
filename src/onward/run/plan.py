"""Planning one call of `run.steps`. Steps and epochs count on through all the loops of a run."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onward import active_run
from onward.checkpoints.manifest import LoopPlan
from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader, reader_of
from onward.data.mix import Part, parts_of
from onward.data.timeline import Anchor, Timeline
from onward.errors import OnwardError
from onward.run import data_plan
from onward.run.data_plan import BATCH_SIZE, SHARDED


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
    if loader is not None and isinstance(loader.batch_size, int):
        data_plan.check_fills_batch(loader, loader.batch_size)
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
    previous_sources: Sequence[Any] = (),
    one_per_rank: bool = False,
    accepts_changes: bool = False,
    skips: Mapping[int, int] | None = None,
) -> LoopPlan:
    """Plan a loop. All ranks must call, since they compare their data.

    Args:
        request: What the script asked for.
        previous: The plan of the loop before this one, which has ended.
        stored: This loop's plan in the checkpoint, if the run is resuming in this loop.
        step: The number of steps that the run has finished.
        best_step: The step with the best score so far.
        exact: The run's setting.
        previous_sources: The datasets of the loop before this one, or None for those that are gone.
        one_per_rank: Whether a change of ranks is to give each rank a single micro-batch.
        accepts_changes: Whether the user has asked to resume in spite of changes.
        skips: Those of the run's position.
    """
    if stored is not None and stored.epochs:
        raise other_kind_of_loop("epochs")
    loader, start = request.loader, (previous.end or 0) if previous else 0
    data, of_dataset = data_plan.data_of(loader), data_plan.fingerprint_of(loader)
    data_plan.check_ranks_agree(data, of_dataset)
    if stored is not None:
        data_plan.check_against_checkpoint(stored, loader, of_dataset, accepts=accepts_changes)
    goes_on = bool(previous and _has_same_data(previous, loader, of_dataset, previous_sources))
    first_epoch = (
        stored.first_epoch if stored else data_plan.epochs_begun(previous) if previous else 0
    )
    total, size, per_epoch, offset, anchors = request.steps or 0, 0, 0, -start, {}
    if loader is not None:
        rules = reader_of(loader).rules
        per_epoch = stored.per_epoch if stored else rules.steps_per_epoch(start)
        earlier = stored or (previous if goes_on else None)
        offset = earlier.offset if earlier else first_epoch * per_epoch - start
        # A run that format 1 began takes a later loop's place from the offset alone.
        if earlier and (stored or active_run.get().first_format >= 2):
            anchor = data_plan.anchor_of(earlier, rules, step)._replace(end=step)
        else:
            anchor = Anchor(rules.first_segment(start, offset), start)
        if request.epochs is not None:
            total = Timeline(rules, anchor, skips=skips).first_step_of(request.epochs, step)
        size = rules.size(step) if step < total else anchor.segment.batch_size
        anchors = {"": anchor.to_stored()}
    if previous is not None and _leaves_nothing_to_do(total, previous, goes_on):
        raise total_is_too_low(request, start, first_epoch)
    # A loop that was left early stays ended, unless it is given another length.
    has_ended = stored and ((stored.end is not None and stored.total == total) or total <= step)
    alike = stored or (previous if previous and previous.data == data else None)
    before = alike.micro_batches if alike and not one_per_rank else None
    sizes = data_plan.micro_batch_sizes(loader, size, before, exact)
    if (
        stored
        and data.get(SHARDED)
        and size == sum(stored.micro_batches)
        and sizes != stored.micro_batches
    ):
        raise OnwardError(
            "A sharded stream must keep its micro-batch size, or its position is lost."
        )
    return LoopPlan(
        start=start,
        total=total,
        first_epoch=first_epoch,
        data=data,
        fingerprint=of_dataset,
        offset=offset,
        per_epoch=per_epoch,
        micro_batches=sizes,
        end=step if has_ended else None,
        best_before=stored.best_before if stored else best_step,
        anchors=anchors,
    )


def other_kind_of_loop(was: str) -> OnwardError:
    return OnwardError(
        f"This loop was `run.{was}` when the checkpoint was taken, and is of the other kind now. "
        f"{data_plan.way_out()}"
    )


def _has_same_data(
    previous: LoopPlan, loader: Loader | None, of_dataset: list[Any], sources: Sequence[Any]
) -> bool:
    """The same data goes on where the previous loop left it. Other data begins a new epoch.

    Two objects count as one dataset only if a fingerprint can see into them.
    """
    data = data_plan.data_of(loader)
    if loader is None or not data_plan.differs_only_in_pace(previous.data, data):
        return False
    if active_run.get().first_format < 2 and previous.data[BATCH_SIZE] != data[BATCH_SIZE]:
        return False
    if not of_dataset:  # An iterable dataset keeps its own position.
        return True
    parts = parts_of(loader.dataset)
    if len(sources) == 1 and sources[0] is loader.dataset:  # The script may have changed it.
        return True
    earlier = [*sources, *[None] * len(parts)]
    is_alike = same_data(previous.fingerprint, of_dataset)
    return is_alike and all(map(_is_known, parts, earlier))


def _is_known(part: Part, earlier: Any) -> bool:
    """Whether a source is the earlier one, given that their fingerprints agree."""
    if type(part.dataset) is range:
        return type(earlier) is range and part.dataset == earlier
    is_seen = part.kept is not None or fingerprint(part.dataset) != fingerprint([])
    return part.dataset is earlier or part.is_shards or is_seen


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
