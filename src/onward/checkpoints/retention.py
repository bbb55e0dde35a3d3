"""Which checkpoints are kept: the latest few, the best, and those that a resume passes through."""

import math
from typing import Any

from onward.checkpoints.manifest import BestScore, Manifest
from onward.config.settings import BestRule


def needed_by(manifest: Manifest) -> set[int]:
    """The steps whose checkpoints are kept beside this one, however old they are.

    They are the best step and, for each earlier loop, its last step and the best step until then.
    The code between two loops may load either when a resumed script runs it again. So may the
    code at the start of an epoch, which needs the state that the epoch began with.
    """
    steps = [step for loop in manifest.loops[1:] for step in (loop.start, loop.best_before)]
    steps.append(manifest.best.step if manifest.best else None)
    if (epochs := manifest.loops[-1].epochs if manifest.loops else None) and epochs.passes:
        steps.append(epochs.start)
    return {step for step in steps if step is not None}


def expired(steps: list[int], keep: int, latest: Manifest) -> set[int]:
    """Those of the `steps`, which are in order, whose checkpoints can be deleted."""
    return set(steps[:-keep]) - needed_by(latest)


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
