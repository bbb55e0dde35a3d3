"""Learning rates as functions of the step."""

from onward.ground.schedules import (
    Schedule,
    warmup_constant,
    warmup_cosine,
    warmup_linear,
    warmup_stable_decay,
    warmup_step,
)

__all__ = [
    "Schedule",
    "warmup_constant",
    "warmup_cosine",
    "warmup_linear",
    "warmup_stable_decay",
    "warmup_step",
]
