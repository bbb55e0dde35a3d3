"""Planning one call of `run.epochs`, and each pass within it."""

import operator
from collections.abc import Mapping
from typing import Any

import msgspec

from onward.checkpoints.manifest import ENDLESS, EpochPosition, LoopPlan
from onward.data.fingerprint import fingerprint, same_data
from onward.data.loader import Loader, reader_of
from onward.data.timeline import Anchor, Place, Rules, Timeline
from onward.dist import mesh, world
from onward.run import data_plan
from onward.run.plan import LoopRequest, other_kind_of_loop, total_is_too_low

_EPOCHS_APART = 1_000_003


def plan_epochs(
    request: LoopRequest,
    previous: LoopPlan | None,
    stored: LoopPlan | None,
    *,
    step: int,
    best_step: int | None,
) -> LoopPlan:
    """Plan a call of `run.epochs`. The arguments are those of `plan_loop`."""
    start, first = (previous.end or 0, data_plan.epochs_begun(previous)) if previous else (0, 0)
    total = first + 1 if request.epochs is None else request.epochs
    if previous is not None and total <= first:
        raise total_is_too_low(request, start, first)
    ranks = [1] * mesh.data_size()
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


def plan_own_pass(loop: LoopPlan, start: int, length: int | None) -> LoopPlan:
    """Plan a pass over the script's own loader, in the current epoch of `loop`."""
    assert loop.epochs
    total = ENDLESS if length is None else start + length
    return msgspec.structs.replace(loop, start=start, total=total, first_epoch=loop.epochs.done)


def plan_pass(
    loader: Loader,
    loop: LoopPlan,
    start: int,
    key: str,
    repeat: int,
    skips: Mapping[int, int],
    *,
    exact: bool,
) -> tuple[LoopPlan, dict[int, int]]:
    """Plan a pass over a `Loader`, whose anchor in `loop` has this `key`, and give its skips.

    `repeat` counts the earlier passes over this loader in the epoch. Each has its own order.
    """
    assert loop.epochs
    data, rules = data_plan.data_of(loader), reader_of(loader).rules
    data_plan.check_ranks_agree(data, fingerprint(loader.dataset) if world.is_distributed() else [])
    epoch, per_epoch = loop.epochs.done + repeat * _EPOCHS_APART, rules.steps_per_epoch(start)
    offset = epoch * per_epoch - start
    anchor = Anchor(segment := rules.first_segment(start, offset), start)
    if key in loop.anchors and _may_follow(last := Anchor.from_stored(loop.anchors[key]), rules):
        if last.end > start:  # The run is resuming within this pass.
            anchor = last
        else:  # The sources of a mix go on from where the last pass left them.
            places = last.segment.sources_at(last.end)
            sources = tuple(map(Place.with_length, places, rules.lengths[1:]))
            segment = segment._replace(start=start, whole=segment.whole_at(start), sources=sources)
            anchor = Anchor(segment, start)
    unskipped = Timeline(rules, anchor).first_step_of(epoch + 1, anchor.end)
    own = skips_in_pass(skips, anchor.end, unskipped)
    total = Timeline(rules, anchor, skips=own).first_step_of(epoch + 1, anchor.end)
    plan = msgspec.structs.replace(
        plan_own_pass(loop, start, total - start),
        data=data,
        offset=offset,
        per_epoch=per_epoch,
        micro_batches=data_plan.micro_batch_sizes(loader, rules.size(start), None, exact),
        anchors={"": anchor.to_stored()},
    )
    return plan, own


def skips_in_pass(skips: Mapping[int, int], start: int, end: int) -> dict[int, int]:
    """Those of a pass that would take the steps from `start` to `end`. Its last batch is left."""
    found = {}
    for step in sorted(skips):
        if start <= step < end - 1:
            found[step] = min(skips[step], end - 1 - step)
            end -= found[step]
    return found


def _may_follow(anchor: Anchor, rules: Rules) -> bool:
    before, now = anchor.segment.lengths, rules.lengths
    return len(before) == len(now) and all(map(operator.le, before, now))


def check_loaders(
    stored: EpochPosition, now: dict[str, list[Any]], flexible: set[str], *, accepts: bool
) -> list[str]:
    """Compare the loaders with the checkpoint's, and describe the changes that are accepted.

    Args:
        stored: Its `data` has what `now` has.
        now: Each loader's length, batch size, checksum of labels and fingerprint, by its name.
        flexible: The names of those that can go on with another batch size or a longer dataset.
        accepts: Whether the user has asked to resume in spite of changes.
    """
    changes = []
    for name in sorted(stored.data.keys() & now.keys()):
        before, after = stored.data[name], now[name]
        can_go_on = name in flexible and (before[0] or 0) <= (after[0] or 0)
        named = zip(("The dataset's length", "The batch size"), before, after, strict=False)
        for what, old, new in (each for each in named if each[1] != each[2]):
            changes.append(f"{what} of `{name}` was {old} and is now {new}")
            if not (can_go_on and accepts):
                raise data_plan.data_has_changed(changes[-1], can_go_on=can_go_on)
        if before[0] == after[0] and (before[2] != after[2] or not same_data(before[3], after[3])):
            raise data_plan.data_is_other(f"The data of `{name}`")
    return changes
