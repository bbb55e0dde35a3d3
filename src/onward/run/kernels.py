"""The `deterministic` setting: choosing the mode, and applying it to the framework."""

import contextlib
import logging

from onward.config.settings import Determinism, Settings, spelt
from onward.dist import world
from onward.run.context import Context

logger = logging.getLogger("onward")


def chosen_mode(settings: Settings, stored: Determinism | None) -> Determinism:
    """A stored run keeps the mode that it began with, unless the user resumes it with another."""
    given = settings.deterministic
    if stored is None or (settings.resume and given is not None):
        return True if given is None else given
    if given not in (None, stored) and world.is_main():
        logger.warning(
            "This run began with `deterministic` %s, and keeps that. To change it, add %s.",
            *(str(stored).lower(), spelt("resume")),
        )
    return stored


def apply(context: Context, mode: Determinism, cleanup: contextlib.ExitStack) -> None:
    """Closing `cleanup` puts the framework's flags back."""
    if context.backend is None:
        return
    devices, is_accelerator = context.backend.devices, context.accelerator is not None

    def report(operation: str) -> None:
        message = (
            f"`{operation}` has no deterministic kernel on this device, so a resume may give other "
            "bits than an unbroken run. To make that an error, set `deterministic` to `strict`."
        )
        context.findings.notice("kernel", operation, message, stops=False)

    is_strict = mode == "strict" or (context.exact and is_accelerator)
    if mode or context.exact:
        overrule = is_strict or context.settings.deterministic is not None
        cleanup.enter_context(
            devices.deterministic_kernels(context.device, is_strict, overrule, report)
        )
    if world.is_main():
        level = logging.INFO if is_accelerator or mode is not True else logging.DEBUG
        logger.log(
            level,
            "Kernels: %s.",
            _described(mode, is_strict, devices.is_deterministic(context.device)),
        )


def _described(mode: Determinism, is_strict: bool, is_deterministic: bool) -> str:
    if is_strict:
        return "deterministic, and an operation that has none is an error"
    if not mode:
        return "the fastest, which need not repeat their results"
    if is_deterministic:
        return "deterministic wherever there are any"
    return "not all deterministic, because of flags that the script has set"
