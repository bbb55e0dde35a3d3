"""Checking what a script gives to `run.batches`, or to `run.steps` within an epoch."""

from typing import Any

from onward.data.loader import Loader, reader_of
from onward.data.own_loader import OwnLoader, own_loader
from onward.errors import OnwardError
from onward.run.context import Context
from onward.run.plan import loop_request


def loader_for_steps(loader: Any, steps: Any, epochs: Any) -> Loader:
    if steps is not None or epochs is not None or loader is None:
        raise OnwardError(
            "Within `run.epochs`, `run.steps(loader)` is one pass, and takes no length. To end the "
            "pass early, use `break`."
        )
    if own_loader(loader):
        raise OnwardError(
            "`run.steps` takes an `onward.Loader`. For a DataLoader, use `run.batches`."
        )
    if isinstance(loader, Loader) and reader_of(loader).stream is not None:
        raise OnwardError(
            "A `Loader` over `Shards` or an iterable dataset has no end, so it makes no pass. Use "
            "`run.steps(loader, steps=...)` without epochs, or give `run.batches` a DataLoader."
        )
    checked = loop_request(loader, None, 1).loader
    assert checked is not None
    return checked


def loader_for_batches(loader: Any, context: Context) -> Loader | OwnLoader | range:
    if context.backend is not None and not context.backend.sync.gradients_are_on():
        raise OnwardError(
            "`run.batches` is for training, and gradients are off here. Each batch would count as "
            "a step. To validate, iterate the loader itself, or use `run.evaluate(name, loader)`."
        )
    if context.exact:
        raise OnwardError(
            "`exact` needs micro-batches and `step.backward`. Use `run.steps(loader)` with an "
            "`onward.Loader`, or turn `exact` off."
        )
    if isinstance(loader, range):
        return loader
    if own := own_loader(loader):
        return own
    if not isinstance(loader, Loader):
        raise OnwardError(
            f"`run.batches` takes a DataLoader, a `Loader` or a range, and this is a "
            f"{type(loader).__name__}. Pass the plain loader, not `loader()`, an "
            "iterator or a subclass with its own `__iter__`. For batches of your own, write "
            "`DataLoader(batches, batch_size=None)`. A progress bar goes around `run.batches`."
        )
    return loader_for_steps(loader, None, None)
