"""Planning one call of `run.epochs`, and each pass within it."""

from typing import Any

import msgspec

from onward.checkpoints.manifest import ENDLESS, EpochPosition, LoopPlan
from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader
from onward.dist import world
from onward.run.plan import (
    LoopRequest,
    check_ranks_agree,
    data_has_changed,
    data_is_other,
    data_of,
    first_epoch_and_offset,
    micro_batch_sizes,
    other_kind_of_loop,
    total_is_too_low,
)


def plan_epochs(
    request: LoopRequest,
    previous: LoopPlan | None,
    stored: LoopPlan | None,
    *,
    step: int,
    best_step: int | None,
) -> LoopPlan:
    """Plan a call of `run.epochs`. The arguments are those of `plan_loop`."""
    start, first = (
        (previous.end or 0) if previous else 0,
        first_epoch_and_offset(previous, False, 0)[0],
    )
    total = first + 1 if request.epochs is None else request.epochs
    if previous is not None and total <= first:
        raise total_is_too_low(request, start, first)
    ranks = [1] * world.world_size()
    if stored is None:
        epochs = EpochPosition(total, first, start, has_start=True)
        end = None if total > first else step
        return LoopPlan(start, ENDLESS, first, {}, [], 0, 0, ranks, end, best_step, epochs)
    if not stored.epochs:
        raise other_kind_of_loop("steps")
    has_ended = (
        stored.end is not None and stored.epochs.total == total
    ) or total <= stored.epochs.done
    passes = [] if has_ended else stored.epochs.passes
    # A checkpoint between two epochs is itself the start of the next.
    has_start = stored.epochs.has_start or not passes
    epochs = msgspec.structs.replace(stored.epochs, total=total, passes=passes, has_start=has_start)
    changed = {"total": step, "end": step} if has_ended else {"total": ENDLESS, "end": None}
    return msgspec.structs.replace(stored, epochs=epochs, micro_batches=ranks, **changed)


def plan_pass(
    loader: Loader | None, loop: LoopPlan, start: int, length: int | None, *, exact: bool
) -> LoopPlan:
    """Plan a pass in the current epoch of `loop`. `loader` is None for the script's own."""
    assert loop.epochs
    total, epoch = ENDLESS if length is None else start + length, loop.epochs.done
    plan = msgspec.structs.replace(loop, start=start, total=total, first_epoch=epoch)
    if loader is None:
        return plan
    data, per_epoch = data_of(loader), len(loader)
    check_ranks_agree(data, fingerprint(loader.dataset) if world.is_distributed() else [])
    sizes, offset = micro_batch_sizes(loader, None, exact), epoch * per_epoch - start
    return msgspec.structs.replace(
        plan, data=data, offset=offset, per_epoch=per_epoch, micro_batches=sizes
    )


def check_loaders_are_unchanged(stored: EpochPosition, now: dict[str, list[Any]]) -> None:
    """Both have each loader's length, batch size, checksum of labels and fingerprint, by name."""
    for name in stored.data.keys() & now.keys():
        before, after = stored.data[name], now[name]
        for what, old, new in zip(
            ("The dataset's length", "The batch size"), before, after, strict=False
        ):
            if old != new:
                raise data_has_changed(f"{what} of `{name}`", old, new)
        if before[2] != after[2] or not same_data(before[3], after[3]):
            raise data_is_other(f"The data of `{name}`")
