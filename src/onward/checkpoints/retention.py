"""Which checkpoints are kept: the latest few, the best, and those that a resume passes through."""

import enum
import math
from typing import Any

from onward.checkpoints.manifest import BestScore, Manifest
from onward.config.settings import BestRule

# An interim checkpoint is replaced by the next, except for one in this many seconds.
LASTING_SECONDS = 600.0


class Lifetime(enum.IntEnum):
    """How long a checkpoint is to stay. Of several requests, the longest holds."""

    NO_SAVE = 0
    INTERIM = 1  # Until the next one.
    ROTATED = 2  # Until `keep` later ones have been made.
    KEPT = 3


def start_of_epoch(manifest: Manifest) -> int | None:
    """For a checkpoint from within an epoch, the step on which a resume begins that epoch."""
    epochs = manifest.loops[-1].epochs if manifest.loops else None
    return epochs.start if epochs and epochs.passes else None


def needed_by(manifest: Manifest) -> set[int]:
    """The steps whose checkpoints are kept beside this one, however old they are.

    They are the best step and, for each earlier loop, its last step and the best step until then.
    The code between two loops may load either when a resumed script runs it again. So may the
    code at the start of an epoch, which needs the state that the epoch began with.
    """
    steps = [step for loop in manifest.loops[1:] for step in (loop.start, loop.best_before)]
    steps.append(manifest.best.step if manifest.best else None)
    steps.append(start_of_epoch(manifest))
    return {step for step in steps if step is not None}


def expired(earlier: dict[int, Manifest | None], keep: int, latest: Manifest) -> set[int]:
    """Which checkpoints can go, now that there is the `latest`. None stands for a damaged one.

    Interim checkpoints do not count towards `keep`, so they do not shorten its reach.
    """
    every = {**earlier, latest.step: latest}
    kept = {step: each for step, each in every.items() if each and each.kept}
    rotated = [step for step, each in every.items() if not (each and each.is_interim)]
    staying = {*sorted(rotated)[-keep:], latest.step} if keep > 1 else {latest.step}
    for step in sorted(every, reverse=True):
        staying |= {step} if len(staying) < keep else set()
    starts = map(start_of_epoch, kept.values())
    return set(every) - staying - needed_by(latest) - {*kept, *starts}


def new_best(
    rule: BestRule | None, best: BestScore | None, rows: list[dict[str, Any]], step: int
) -> BestScore | None:
    """The score that the `rows` give `step`, if it beats the `best` so far."""
    if rule is None:
        return None
    mode, name = rule
    scores = [row[name] for row in rows if row["step"] == step and name in row]
    if not scores or isinstance(scores[-1], str) or math.isnan(score := scores[-1]):
        return None
    if best is not None and best.rule == rule:
        old = float(best.value)
        if score <= old if mode == "max" else score >= old:
            return None
    return BestScore((mode, name), step, score if math.isfinite(score) else str(score))
