"""`BackwardGuard`: noticing a loop whose gradients would not be those of the whole batch."""

from typing import Any

from onward import backends
from onward.checkpoints.kinds import weights_of
from onward.checkpoints.shards import local_shard
from onward.dist import mesh, world
from onward.errors import OnwardError
from onward.run.context import Context
from onward.run.feed import Feed
from onward.run.layout import Layout


class BackwardGuard:
    """It watches one loop until that has called `step.backward`."""

    def __init__(self, context: Context, feed: Feed) -> None:
        self.has_seen_backward = False
        self._context = context
        self._is_needed = any(map(self._needs_step_backward, feed.layouts.foreseen))
        # A resume, or an earlier loop, may have left gradients that are nobody's mistake.
        self._gradients_at_start = self._gradient_sizes() if self._is_needed else []
        self._weights_at_start = list(map(_size, self._parameters())) if self._is_needed else []
        self._has_gradients = False

    def _needs_step_backward(self, layout: Layout) -> bool:
        sizes, replicas = layout.sizes, self._context.replicas
        has_one_each = len(sizes) == mesh.data_size() and not self._context.exact
        return (
            layout.is_divided
            and replicas is not None
            and not (has_one_each and replicas.allows_plain_backward(len(set(sizes)) == 1))
        )

    def note_first_backward(self) -> None:
        context = self._context
        if not context.parallel_models and (world.is_distributed() or context.exact):
            raise OnwardError(
                "No model was given to `run.parallel`, so no gradient would be synced. "
                "Write `model = run.parallel(model)` before the loop."
            )
        self.has_seen_backward = True

    def look_for_gradients(self) -> None:
        """A micro-batch has ended, and `step.backward` has never been called."""
        if self._is_needed and not self._has_gradients:
            sizes = zip(self._gradient_sizes(), self._gradients_at_start, strict=False)
            self._has_gradients = any(now > 0 and now != before for now, before in sizes)

    def end_step(self) -> None:
        """A plain backward pass for an attack or a saliency map is fine. One that trains is not."""
        if self._has_gradients and list(map(_size, self._parameters())) != self._weights_at_start:
            raise OnwardError(
                "There are gradients, but `step.backward` was never called, so they are not those "
                "of the whole batch. Write `step.backward(loss)` in place of `loss.backward()`."
            )

    def _parameters(self) -> list[Any]:
        return [p for model in self._context.parallel_models for p in weights_of(model)]

    def _gradient_sizes(self) -> list[float]:
        assert self._context.backend is not None
        return list(map(_size, map(self._context.backend.training.gradient, self._parameters())))


def _size(gradient: Any) -> float:
    """The sum of magnitudes in this rank's shard. A sparse gradient counts as 1."""
    if (ops := backends.tensors_of(gradient)) is None or not ops.is_dense(gradient):
        return float(gradient is not None)
    return float(ops.cast(local_shard(gradient), "float32").abs().sum())
