"""What a loop's plan holds of its data, and which changes to that data a resume accepts."""

from collections.abc import Mapping
from typing import Any

from onward.checkpoints.manifest import LoopPlan
from onward.config.settings import spelt
from onward.data import split
from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader, batch_size_of, reader_of
from onward.data.mix import Mix, mixture_of, parts_of
from onward.data.shard_stream import ShardStream
from onward.data.stream import Stream
from onward.data.timeline import Anchor, Rules, Timeline
from onward.dist import collectives, mesh
from onward.errors import OnwardError

# The keys of `LoopPlan.data`. Checkpoints hold them, so they must never change.
SAMPLES, BATCH_SIZE, _DROP_LAST = "dataset's length", "batch size", "`drop_last`"
SHARDED, _SHARDS = "sharded", "number of ranks, which the stream shards by"
_SOURCES, _WEIGHTS = "sources", "weights"

_IN_MESSAGES = {
    SAMPLES: "The dataset's length",
    BATCH_SIZE: "The batch size",
    _DROP_LAST: "`drop_last`",
    SHARDED: "`sharded`",
    _SHARDS: "The number of ranks, which the stream shards by,",
    _WEIGHTS: "The list of the mix's weights",
}
_SPLIT_ADVICE = (
    "If it is split or drawn at random, do that after `onward.start`, which seeds the generators; "
    "otherwise test samples would leak into training."
)


def data_of(loader: Loader | None) -> dict[str, Any]:
    if loader is None:
        return {}
    reader, data = reader_of(loader), dict[str, Any]()
    if reader.stream is None:
        data[SAMPLES] = reader.samples
    data[BATCH_SIZE] = batch_size_of(loader)
    if reader.stream is None:
        data[_DROP_LAST] = loader.drop_last
    elif isinstance(reader.stream, Stream) and reader.stream.sharded:
        data |= {SHARDED: True, _SHARDS: mesh.data_size()}
    if isinstance(loader.dataset, Mix) or isinstance(reader.stream, ShardStream):
        data[_SOURCES] = [part.length for part in parts_of(loader.dataset)]
    if isinstance(loader.dataset, Mix):
        mixture = mixture_of(loader.dataset)
        data[_WEIGHTS] = "a function" if mixture.varies else list(map(float, mixture.weights(0)))
    return data


def fingerprint_of(loader: Loader | None) -> list[Any]:
    is_opaque = loader is None or isinstance(reader_of(loader).stream, Stream)
    return [] if loader is None or is_opaque else fingerprint(loader.dataset)


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The keys whose values differ. Format 1 says nothing of a mix."""
    is_unknown = SAMPLES in before and _SOURCES not in before
    keys = [key for key in {**before, **now} if not (is_unknown and key in (_SOURCES, _WEIGHTS))]
    return [key for key in keys if before.get(key) != now.get(key)]


def differs_only_in_pace(before: dict[str, Any], now: dict[str, Any]) -> bool:
    return bool(before and now) and {BATCH_SIZE, _WEIGHTS}.issuperset(differences(before, now))


def described(key: str, before: dict[str, Any], now: dict[str, Any]) -> str:
    if key == _SOURCES:
        old, new = (", ".join(str(n or "Shards") for n in x.get(key, ())) for x in (before, now))
        return f"The sources' lengths were ({old}) and are now ({new})"
    return f"{_IN_MESSAGES[key]} was {before.get(key)} and is now {now.get(key)}"


def _lengths(data: dict[str, Any]) -> list[int]:
    return list(data.get(_SOURCES) or [data.get(SAMPLES, 0)])


def _can_go_on(key: str, before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether each source can go on from where it is, in spite of this difference."""
    if key not in before or key not in now:
        return False
    if key in (SAMPLES, _SOURCES):
        old, new = _lengths(before), _lengths(now)
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(0 < a <= b or a == b for a, b in pairs)
    return key in (BATCH_SIZE, _WEIGHTS)


def check_against_checkpoint(
    stored: LoopPlan, loader: Loader | None, of_dataset: list[Any], *, accepts: bool
) -> None:
    """With `accepts`, the batch size and the weights may change, and datasets may grow."""
    data = data_of(loader)
    changed = differences(stored.data, data)
    for key in changed:
        if not _can_go_on(key, stored.data, data):
            raise data_has_changed(described(key, stored.data, data))
    if loader is not None and not {SAMPLES, _SOURCES}.isdisjoint(changed):
        of_dataset = fingerprint(loader.dataset, _lengths(stored.data))
    if not same_data(stored.fingerprint, of_dataset):
        raise data_is_other("The training data")
    if changed and not accepts:
        raise data_has_changed(described(changed[0], stored.data, data), can_go_on=True)


def way_out() -> str:
    return (
        "Put it back, or start a new run from these weights "
        f"with {spelt('fresh')} or {spelt('name')}, and {spelt('weights')}."
    )


def data_has_changed(change: str, *, can_go_on: bool = False) -> OnwardError:
    go_on = f"To go on from the same place in the data, add {spelt('resume')}. " * can_go_on
    return OnwardError(
        f"{change}, so the steps would no longer hold the same samples. {go_on}{way_out()}"
    )


def data_is_other(what: str) -> OnwardError:
    return OnwardError(f"{what} is not that of the last attempt. {_SPLIT_ADVICE} {way_out()}")


def check_ranks_agree(data: dict[str, Any], of_dataset: list[Any]) -> None:
    for other_data, other_fingerprint in collectives.gather((data, of_dataset)):
        if other_data != data or not same_data(of_dataset, other_fingerprint):
            raise OnwardError(
                f"The ranks have different training data. {_SPLIT_ADVICE} "
                "Give each rank the whole dataset."
            )


def anchor_of(plan: LoopPlan, rules: Rules, step: int) -> Anchor:
    """Where a loop of `run.steps` stands at `step`. In format 1, that follows from the offset."""
    if "" in plan.anchors:
        return Anchor.from_stored(plan.anchors[""])
    lengths = plan.data.get(SAMPLES, 0), *rules.lengths[1:]
    constant = Rules(plan.data[BATCH_SIZE], rules.weights, lengths, rules.drop_last, vary=False)
    return Anchor(constant.first_segment(plan.start, plan.offset), step)


def timeline_of(
    loader: Loader, plan: LoopPlan, step: int, skips: Mapping[int, int] | None = None
) -> Timeline:
    rules = reader_of(loader).rules
    stop = plan.total if plan.end is None else plan.end
    return Timeline(rules, anchor_of(plan, rules, step), offset=plan.offset, stop=stop, skips=skips)


def epochs_begun(plan: LoopPlan) -> int:
    """Those of all loops up to this one, which has ended. An epoch that is half done counts."""
    if plan.epochs:
        return plan.epochs.done
    if not plan.per_epoch:
        return plan.first_epoch
    if "" not in plan.anchors:
        return -(-((plan.end or 0) + plan.offset) // plan.per_epoch)
    place = Anchor.from_stored(plan.anchors[""]).segment.whole_at(plan.end or 0)
    return place.epoch + bool(place.taken)


def micro_batch_sizes(
    loader: Loader | None, size: int, before: list[int] | None, exact: bool
) -> list[int]:
    """Those of a step that has `size` samples, over all ranks."""
    ranks = mesh.data_size()
    if exact and (loader is None or not loader.micro_batch_size):
        raise OnwardError(
            "`exact` needs micro-batches that do not depend on the number of ranks. "
            "Give the Loader a `micro_batch_size`."
        )
    if loader is None:
        return [1] * ranks
    sizes = split.micro_batch_sizes(size, loader.micro_batch_size, ranks, before)
    if exact and sizes != (asked := split.by_size(size, loader.micro_batch_size or 1)):
        raise OnwardError(
            f"`exact` has {len(asked)} micro-batches for {ranks} ranks. Use fewer ranks, or start "
            "a run with a smaller `micro_batch_size`."
        )
    return sizes


def check_fills_batch(loader: Loader, size: int) -> None:
    if (reader := reader_of(loader)).stream is None and reader.samples < size:
        raise OnwardError(
            f"The training set has {reader.samples} samples, fewer than one batch of {size}. Use "
            "a smaller `batch_size`, or check the dataset."
        )
