"""`PlainStep`: a step within `run.epochs` in which the script calls `backward` itself."""

from typing import Any

from onward.data.source import to_device, without_count
from onward.dist import mesh
from onward.errors import OnwardError
from onward.run.context import Context
from onward.run.feed import Feed
from onward.run.layout import Layout


def check_equal_shares(layout: Layout) -> None:
    if len(layout.sizes) != (ranks := mesh.data_size()) or len(set(layout.sizes)) > 1:
        raise OnwardError(
            f"`run.batches` gives each rank one equal share of a batch, and {layout.batch_size} "
            f"samples on {ranks} ranks in micro-batches of {max(layout.sizes)} do not allow that. "
            "Use `run.steps(loader)`, whose `step.backward` weights the shares."
        )


class PlainStep:
    """It stands where `MicroBatches` does in a step of `run.steps`.

    Attributes:
        was_used: Whether the script has had the step's batch. An epoch's first step begins before
            that, with the epoch.
    """

    is_in_pass = False

    def __init__(self, context: Context, feed: Feed, index: int, was_used: bool = False) -> None:
        self.index, self.feed, self.was_used = index, feed, was_used
        self._context = context

    def take_batch(self) -> Any:
        context, self.was_used = self._context, True
        if (layout := self.feed.fixed_layout) is None:
            check_equal_shares(layout := self.feed.layout(self.index))
        batch = without_count(self.feed.load(self.index, 0, 1))
        context.recorder.note_batch(batch)
        context.seeder(f"batch/{self.index}/{layout.local[0]}")
        is_moved = self.feed.loader is not None and context.accelerator is not None
        return to_device(batch, context.accelerator) if is_moved else batch

    def finish(self) -> None:
        if (plain := self._context.plain_backward) is not None:
            plain.end_step()

    def abandon(self) -> None:
        """It holds nothing to let go of."""
